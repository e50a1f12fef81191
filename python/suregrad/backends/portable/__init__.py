"""The `portable` backend: the plainest torch operations, on any device, with gradients by hand.

It needs no float64, never calls nll_loss or log_softmax, and never waits for the device. The `gpu`
backend is the same, with its own passes over a tile.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from suregrad._core import memory
from suregrad.backends.interface import Coefficients, Gradients, Problem, Stats, Wanted
from suregrad.backends.planner import Tiling
from suregrad.backends.planner.schedule import EXPONENTIALS, INPUT_SUMS, kept_start
from suregrad.backends.portable.loop import TileLoop
from suregrad.backends.portable.softmax import SavedStats
from suregrad.backends.portable.tiles import TilePasses, TorchPasses

_NO_GRADIENTS = Gradients(None, None, None)


def _tiling(problem: Problem) -> Tiling:
    assert problem.tiling is not None
    return problem.tiling


class _Saved(NamedTuple):
    """The parts of saved state. Each has a row for every computed token, in their order."""

    saved_stats: Tensor  # [fields of SavedStats, tokens, 1]
    kept: Tensor  # flat

    @staticmethod
    def of(problem: Problem, saved: Tensor) -> "_Saved":
        fields, tokens = len(SavedStats._fields), problem.labels.numel()
        kept = saved[kept_start(tokens) :]
        if _tiling(problem).kept == EXPONENTIALS:
            kept = kept.view(problem.operand_dtype)
        return _Saved(saved[: fields * tokens].view(fields, tokens, 1), kept)

    def input_sums(self, problem: Problem, part: slice) -> Tensor:
        hidden = problem.head.input.shape[-1]
        return self.kept[part.start * hidden : part.stop * hidden].view(-1, hidden)


def _zero_what_is_not_written(problem: Problem, gradients: Gradients) -> None:
    tokens = _tiling(problem).tokens
    if tokens < problem.labels.numel() and gradients.input is not None:
        gradients.input.zero_()
    for gradient in gradients[1:]:
        if tokens == 0 and gradient is not None:
            gradient.zero_()


class PortableBackend:
    def __init__(self, passes: type[TilePasses] = TorchPasses) -> None:
        self._passes = passes

    def stats_dtype(self, input_dtype: torch.dtype) -> torch.dtype:
        return torch.promote_types(input_dtype, torch.float32)

    def scale_gradient(self, gradient: Tensor, factor: Tensor) -> None:
        if gradient.element_size() == 2:
            self._passes.scale_rows(gradient, factor)
        else:
            gradient.mul_(factor)

    def forward(self, problem: Problem, wanted: Wanted, saved: Tensor | None) -> Stats:
        parts = None if saved is None else _Saved.of(problem, saved)
        kept = problem.head.input.new_empty(0) if parts is None else parts.kept
        loop = TileLoop(self._passes, problem, _NO_GRADIENTS, kept)
        stats = loop.new_stats(wanted)
        for blocks in loop.chunks():
            for block, block_stats in zip(blocks, loop.summarize(wanted, stats), strict=True):
                if parts is not None:
                    parts.saved_stats[:, block.part].copy_(torch.stack(block_stats))
                if parts is not None and block.input_sums is not None:
                    parts.input_sums(problem, block.part).copy_(block.input_sums)
                    block.input_sums = None
        return stats

    def backward(
        self, problem: Problem, saved: Tensor, coefficients: Coefficients, gradients: Gradients
    ) -> None:
        _zero_what_is_not_written(problem, gradients)
        parts = _Saved.of(problem, saved)
        loop = TileLoop(self._passes, problem, gradients, parts.kept)
        for blocks in loop.chunks():
            for block in blocks:
                if _tiling(problem).kept == INPUT_SUMS:
                    block.input_sums = parts.input_sums(problem, block.part)
            saved_stats = [
                SavedStats(*parts.saved_stats[:, block.part].unbind()) for block in blocks
            ]
            loop.differentiate(saved_stats, coefficients)

    def forward_backward(
        self, problem: Problem, wanted: Wanted, coefficients: Coefficients, gradients: Gradients
    ) -> Stats:
        tiling, dtype = _tiling(problem), self.stats_dtype(problem.head.input.dtype)
        kept_dtype = problem.operand_dtype if tiling.kept == EXPONENTIALS else dtype
        length = tiling.chunk * tiling.kept_entries + 1
        kept = memory.scratch(length, kept_dtype, problem.head.input.device)
        summed = gradients
        if tiling.sums_head:
            wide = (
                x if x is None or x.itemsize > 2 else x.new_empty(x.shape, dtype=dtype)
                for x in gradients[1:]
            )
            summed = Gradients(gradients.input, *wide)
        _zero_what_is_not_written(problem, summed)
        loop = TileLoop(self._passes, problem, summed, kept)
        stats = loop.new_stats(wanted)
        for _ in loop.chunks():
            loop.differentiate(loop.summarize(wanted, stats), coefficients)
        for gradient, sums in zip(gradients, summed, strict=True):
            if gradient is not None and sums is not None and sums is not gradient:
                gradient.copy_(sums)
        return stats
