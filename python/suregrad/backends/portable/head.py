"""The source of tiles for the linear losses: hidden states times the head."""

import functools

import torch
from torch import Tensor

from suregrad.backends.interface import Gradients, Problem
from suregrad.backends.portable import matmul
from suregrad.backends.portable.block import Block
from suregrad.backends.portable.head_gradients import HeadGradients
from suregrad.backends.portable.rows import LiveTokens
from suregrad.backends.portable.softmax import RunningStats
from suregrad.backends.portable.tiles import GradientTile, Scratch

_SAMPLED_ROWS = 32


def sample_rows(weight: Tensor) -> Tensor:
    return weight[:: -(-len(weight) // _SAMPLED_ROWS)]


def common_part(sample: Tensor) -> Tensor:
    """The mean of some rows of the head, in those columns where it outweighs their spread.

    An offset that all logits share cancels in the input's gradient, but the error of summing it
    would remain. So this part is subtracted from the rows first, which is called centring them.
    """
    mean = sample.mean(0)
    return mean.masked_fill(~(2 * mean * mean > (sample * sample).mean(0)), 0)


def has_offset(weight: Tensor) -> Tensor:
    """Whether 16-bit products need centring: the common part is over 4 times the rest."""
    sample = sample_rows(weight).float()
    mean = sample.mean(0)
    return 17 * (mean * mean).sum() > 16 * (sample * sample).mean(0).sum()


class LinearHead:
    def __init__(
        self, problem: Problem, live: LiveTokens, gradients: Gradients, scratch: Scratch
    ) -> None:
        assert problem.head.linear_weight is not None
        self._problem, self._live, self._scratch = problem, live, scratch
        self._weight, self._input_gradient = problem.head.linear_weight, gradients.input
        self._operand_dtype = problem.operand_dtype
        self._dtype = torch.promote_types(problem.operand_dtype, torch.float32)
        self._head_gradients = HeadGradients(problem, gradients)
        self._entries = slice(0, 0)
        self._label_products: dict[Block, Tensor] = {}

    def _read(self, values: Tensor, dtype: torch.dtype) -> Tensor:
        """Rounds `values` as autocast would, and converts them to `dtype`."""
        return values.to(self._problem.head.round_to or values.dtype).to(dtype)

    @functools.cached_property
    def _centre(self) -> Tensor:
        return common_part(self._read(sample_rows(self._weight), self._dtype)).to(
            self._operand_dtype
        )

    @functools.cached_property
    def _rows(self) -> Tensor:
        """[entries, D]"""
        return self._read(self._weight[self._entries], self._operand_dtype)

    @functools.cached_property
    def _centred_rows(self) -> Tensor:
        return self._rows - self._centre if self._problem.centred else self._rows

    def start_block(self, block: Block) -> None:
        hidden = self._live.read(self._problem.head.input, block.part)
        block.hidden = block.masked(self._read(hidden, self._operand_dtype))

    def start_entries(self, entries: slice) -> Tensor | None:
        self._entries = entries
        self.forget_rows()
        bias = self._problem.head.linear_bias
        return None if bias is None else self._read(bias[entries], self._dtype)

    def forget_rows(self) -> None:
        for name in ("_rows", "_centred_rows"):
            vars(self).pop(name, None)

    def tile_values(self, block: Block, out: Tensor | None) -> Tensor:
        if out is None:
            out = self._scratch.take("values", (len(block), len(self._rows)), self._dtype)
        return matmul.multiply(block.hidden, self._rows.t(), out)

    def precise_label_product(self, block: Block) -> Tensor:
        """[tokens, 1]: each hidden state times its label's row of the head, plus the bias.

        Its absolute error becomes a confident token's relative error. So it is computed as a
        pairwise sum, which is more accurate than a matrix product.
        """
        if block not in self._label_products:
            rows = self._read(self._weight.index_select(0, block.labels), self._dtype)
            products = rows.mul_(block.hidden).sum(1, keepdim=True)
            if self._problem.head.linear_bias is not None:
                bias = self._problem.head.linear_bias.index_select(0, block.labels)
                products += self._read(bias, self._dtype)[:, None]
            self._label_products[block] = products
        return self._label_products[block]

    def label_product(self, block: Block, running: RunningStats) -> Tensor:
        precise = self.precise_label_product(block)
        del self._label_products[block]
        if self._operand_dtype == self._dtype:
            return precise
        # Matrix units truncate their sums. That bias cancels between logits of like size, so the
        # tile's own product is the better one unless the label leads.
        leads = block.activation.apply(precise.clone()) > running.max
        return torch.where(leads, precise, running.label_product)

    def gradient_place(self, block: Block) -> Tensor | None:
        return None

    def add_to_input_sums(self, block: Block, values: Tensor) -> None:
        block.input_sums = matmul.accumulate(block.input_sums, values, self._centred_rows)

    def propagate(self, block: Block, tile: GradientTile) -> None:
        if self._input_gradient is not None:
            if self._problem.head.softcap:
                block.exact = block.exact + tile.exact()
            if block.gradients.input_factor is not None:
                block.rounded = block.rounded + tile.rounded()
        self.multiply_out(block, tile.values)

    def multiply_out(self, block: Block, values: Tensor) -> None:
        """Multiplies a tile of the logits' gradient by the head, and by the hidden states."""
        if self._input_gradient is not None:
            self.add_to_input_sums(block, values)
        self._head_gradients.add(block, self._entries, values)

    def finish_entries(self) -> None:
        self._head_gradients.finish_entries(self._entries)

    def finish_block(self, block: Block) -> None:
        """Writes the input's gradient."""
        self._head_gradients.finish_block(block)
        sums, block.input_sums = block.input_sums, None
        if sums is None or self._input_gradient is None:
            return
        gradients, centred = block.gradients, self._problem.centred
        factor, total = gradients.input_factor, gradients.total
        if self._problem.head.softcap:
            others = block.exact - gradients.terms.label_value
            total = gradients.label + (others if factor is None else factor * others)
        if factor is not None:
            # The label's row makes up whatever the rounded tiles lack of the gradients' true sum.
            # An offset that all rows share therefore cancels exactly.
            sums = sums * factor
            rows = self._read(self._weight.index_select(0, block.labels), self._operand_dtype)
            rows = rows.to(self._dtype).sub_(self._centre) if centred else rows
            sums.addcmul_(total - factor * block.rounded, rows)
        if centred:
            sums.addcmul_(total, self._centre.to(self._dtype))
        self._live.write(self._input_gradient, block.part, sums)
