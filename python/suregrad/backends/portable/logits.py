"""The source of tiles for `cross_entropy`: logits that exist already."""

import torch
from torch import Tensor

from suregrad.backends.interface import Problem
from suregrad.backends.portable.block import Block
from suregrad.backends.portable.rows import LiveTokens
from suregrad.backends.portable.softmax import RunningStats
from suregrad.backends.portable.tiles import GradientTile, Scratch


class GivenLogits:
    """With `in_place`, tiles are views of the logits and of their gradient, where strides allow."""

    def __init__(
        self,
        problem: Problem,
        live: LiveTokens,
        gradient: Tensor | None,
        scratch: Scratch,
        in_place: bool,
    ) -> None:
        self._logits, self._live, self._gradient = problem.head.input, live, gradient
        self._scratch, self._in_place = scratch, in_place
        self._entries = slice(0)

    def start_block(self, block: Block) -> None:
        pass

    def start_entries(self, entries: slice) -> Tensor | None:
        self._entries = entries
        return None

    def tile_values(self, block: Block, out: Tensor | None) -> Tensor:
        view = self._live.view(self._logits, block.part, self._entries)
        if self._in_place and view is not None:
            return view
        values = self._live.read(self._logits, block.part, self._entries)
        dtype = torch.promote_types(values.dtype, torch.float32)
        copy = self._scratch.take("values", values.shape, dtype).copy_(values)
        return copy if block.ignored is None else copy.masked_fill_(block.ignored, 0)

    def label_product(self, block: Block, running: RunningStats) -> Tensor:
        return running.label_product

    def gradient_place(self, block: Block) -> Tensor | None:
        assert self._gradient is not None
        return (
            self._live.view(self._gradient, block.part, self._entries) if self._in_place else None
        )

    def propagate(self, block: Block, tile: GradientTile) -> None:
        assert self._gradient is not None
        if self.gradient_place(block) is None:
            self._live.write(self._gradient, block.part, tile.values, self._entries)

    def finish_entries(self) -> None:
        pass

    def finish_block(self, block: Block) -> None:
        pass
