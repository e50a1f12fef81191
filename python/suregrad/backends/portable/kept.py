"""The tiles that a chunk keeps between the pass for its statistics and that for its gradients."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor

from suregrad.backends.planner import Tiling
from suregrad.backends.planner.tiling import aligned_entries
from suregrad.backends.portable.block import Block


class KeptTiles:
    """The buffer holds a contiguous [chunk's tokens, entries] matrix for each run of entries."""

    def __init__(self, buffer: Tensor, tiling: Tiling, vocab: int, chunk: slice) -> None:
        """`buffer` is flat, and one element longer than the tiles."""
        self._buffer, self._tiling, self._vocab = buffer, tiling, vocab
        self._first_token, self._tokens = chunk.start, chunk.stop - chunk.start

    def tile(self, block: Block, entries: slice) -> Tensor | None:
        if entries.stop > self._tiling.kept_entries:
            return None
        width = entries.stop - entries.start
        start = entries.start * self._tokens + (block.part.start - self._first_token) * width
        return self._buffer[start : start + len(block) * width].view(len(block), width)

    def holds_label(self, block: Block) -> Tensor:
        """[tokens, 1]"""
        return (block.labels < self._tiling.kept_entries)[:, None]

    @contextlib.contextmanager
    def with_label_values(self, blocks: list[Block]) -> Iterator[None]:
        """For a while, the labels' places in tiles of exponentials hold their values, and not 0."""
        labels = torch.cat([block.labels for block in blocks])
        values = torch.cat([block.gradients.terms.label_value[:, 0] for block in blocks])
        # Each label's tile, as planner.tiling.tile_entries cuts them.
        aligned, width = aligned_entries(self._vocab), self._tiling.width
        at_the_end = labels >= aligned
        first = (labels - labels % width).masked_fill(at_the_end, aligned)
        stop = (first + width).clamp(max=aligned).masked_fill(at_the_end, self._vocab)
        rows = torch.arange(len(labels), device=labels.device)
        places = first * self._tokens + rows * (stop - first) + (labels - first)
        places = places.masked_fill(labels >= self._tiling.kept_entries, len(self._buffer) - 1)
        # .data has a version counter of its own, so autograd still accepts the saved state.
        buffer = self._buffer.data
        buffer.scatter_(0, places, values.to(buffer.dtype))
        try:
            yield
        finally:
            buffer.scatter_(0, places, 0)
