"""The gradients of a head's weight and bias, summed over blocks and chunks of tokens."""

import torch
from torch import Tensor

from suregrad.backends.interface import Gradients, Problem
from suregrad.backends.planner.tiling import is_direct
from suregrad.backends.portable import matmul
from suregrad.backends.portable.block import Block


class HeadGradients:
    def __init__(self, problem: Problem, gradients: Gradients) -> None:
        assert problem.tiling is not None
        self._weight, self._bias = gradients.linear_weight, gradients.linear_bias
        self._chunk = problem.tiling.chunk
        self._one_block = problem.tiling.block >= problem.tiling.chunk
        self._first_chunk = True
        # In float32, over the blocks of a chunk: [entries, D] and [entries].
        self._weight_sums: Tensor | None = None
        self._bias_sums: Tensor | None = None
        self._scaled_hidden: dict[Block, Tensor] = {}

    def add(self, block: Block, entries: slice, tile: Tensor) -> None:
        """`tile` is [tokens, entries], and lacks the block's head_factor."""
        self._first_chunk = block.part.start < self._chunk
        if self._weight is not None:
            self._add_to_weight(block, self._weight[entries], tile)
        if self._bias is not None:
            sums = _column_sums(tile, block.gradients.head_factor)
            self._bias_sums = sums if self._bias_sums is None else self._bias_sums.add_(sums)

    def _add_to_weight(self, block: Block, rows: Tensor, tile: Tensor) -> None:
        factor = block.gradients.head_factor
        if factor is not None and factor.ndim == 0:
            # float16 has one factor a block, which would take the hidden states out of its range.
            sums = matmul.multiply(tile.t(), block.hidden).mul_(factor)
            self._weight_sums = sums if self._weight_sums is None else self._weight_sums.add_(sums)
            return
        left, right = tile.t(), block.hidden if factor is None else self._scaled(block, factor)
        starts, wide = block.part.start == 0, rows.element_size() > 2 and rows.is_contiguous()
        # Such a product sums in float32, the earlier chunks' result too, and rounds once.
        direct = rows.dtype == tile.dtype == torch.bfloat16 and self._one_block
        direct = direct and is_direct(*rows.shape)
        if wide and starts:
            matmul.multiply(left, right, rows)
        elif wide:
            matmul.accumulate(rows, left, right)
        elif direct and starts:
            torch.mm(left, right, out=rows)
        elif direct:
            torch.addmm(rows, left, right, out=rows)
        else:
            self._weight_sums = matmul.accumulate(self._weight_sums, left, right)

    def _scaled(self, block: Block, factor: Tensor) -> Tensor:
        if block not in self._scaled_hidden:
            scaled = block.hidden.new_empty(block.hidden.shape)
            self._scaled_hidden[block] = torch.mul(block.hidden, factor, out=scaled)
        return self._scaled_hidden[block]

    def finish_entries(self, entries: slice) -> None:
        for gradient, sums in ((self._weight, self._weight_sums), (self._bias, self._bias_sums)):
            if gradient is None or sums is None:
                continue
            if self._first_chunk:
                gradient[entries].copy_(sums)
            else:
                gradient[entries].add_(sums)
        self._weight_sums = self._bias_sums = None

    def finish_block(self, block: Block) -> None:
        self._scaled_hidden.pop(block, None)


def _column_sums(tile: Tensor, factor: Tensor | None) -> Tensor:
    """Of the tile times the factors of its rows."""
    if factor is None:
        return tile.sum(0)
    if factor.ndim == 0:
        return tile.sum(0, dtype=factor.dtype).mul_(factor)
    # A product takes the factors in two 16-bit parts, padded to the width that matrix units want.
    parts = tile.new_zeros(len(tile), 8)
    parts[:, :1] = factor
    parts[:, 1:2] = factor - parts[:, :1]
    return matmul.multiply(tile.t(), parts).sum(1)
