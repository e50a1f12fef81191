"""The `gpu` backend: the portable backend's loops and products, with rows.cu between them."""

import torch
from torch import Tensor

from suregrad.backends.gpu import runtime
from suregrad.backends.interface import Problem
from suregrad.backends.portable.gradients import TileTerms
from suregrad.backends.portable.softmax import RunningStats, headroom
from suregrad.backends.portable.tiles import GradientTile, Scratch, Tile, TorchPasses

_DTYPES = torch.float32, torch.bfloat16, torch.float16  # in the order of batches.h


def _matrix(values: Tensor | None) -> tuple[runtime.Argument, int, int]:
    """As a kernel takes one: its first row, its dtype, and the distance between its rows."""
    if values is None:
        return None, 0, 0
    return values[0], _DTYPES.index(values.dtype), values.stride(0)


class KernelPasses:
    reads_in_place = True

    def __init__(self, problem: Problem, scratch: Scratch) -> None:
        self._problem, self._scratch = problem, scratch
        # Each block's terms as the table that the kernel reads, made at the block's first tile.
        self._tables: dict[int, tuple[TileTerms, Tensor]] = {}

    def _launch(self, name: str, tile: Tile, out: Tensor | None, *own: runtime.Argument) -> None:
        rows, width = tile.values.shape
        vectors = (
            x if x is None else x.contiguous() for x in (tile.bias, tile.classes, tile.labels)
        )
        scale, softcap = tile.activation
        scales = (scale, 1.0) if isinstance(scale, Tensor) else (None, float(scale))
        options = *scales, float(softcap)
        place = rows, width, tile.entries.start
        arguments = *_matrix(tile.values), *vectors, *place, *options, *_matrix(out), *own
        runtime.launch(tile.values.device, name, rows, arguments)

    def _summarize(
        self, tile: Tile, running: RunningStats, out: Tensor | None, shrinks: Tensor | None
    ) -> None:
        wanted = running.wanted.entropy + 2 * running.wanted.smooth + 4 * running.wanted.argmax
        room = headroom(self._problem.operand_dtype)
        self._launch("summarize", tile, out, running.table, running.argmax, wanted, room, shrinks)

    def summarize(self, tile: Tile, running: RunningStats) -> None:
        self._summarize(tile, running, None, None)

    def exponentiate(
        self, tile: Tile, running: RunningStats, out: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        if out is None:
            out = self._scratch.take("operand", tile.values.shape, self._problem.operand_dtype)
        shrinks = torch.empty_like(running.max)
        self._summarize(tile, running, out, shrinks)
        return out, shrinks

    def _table(self, terms: TileTerms) -> Tensor:
        if id(terms) not in self._tables:
            zeros = torch.zeros_like(terms.offset)
            self._tables[id(terms)] = terms, torch.stack([zeros if x is None else x for x in terms])
        return self._tables[id(terms)][1]

    def differentiate(
        self, tile: Tile, terms: TileTerms, dtype: torch.dtype, out: Tensor | None
    ) -> GradientTile:
        if out is None:
            out = self._scratch.take("operand", tile.values.shape, dtype)
        sums = terms.offset.new_empty(2, len(out), 1)
        self._launch("differentiate", tile, out, self._table(terms), sums)
        return GradientTile(out, lambda: sums[0], lambda: sums[1])

    @staticmethod
    def scale_rows(values: Tensor, factors: Tensor) -> None:
        if not values.is_contiguous():
            TorchPasses.scale_rows(values, factors)
            return
        rows, width = values.shape
        arguments = values, _DTYPES.index(values.dtype), width, factors, min(factors.ndim, 1)
        runtime.launch(values.device, "scale_rows", rows, arguments)
