"""Soft targets on the `portable` backend, and with other passes over a tile on `gpu`."""

import torch
from torch import Tensor

from suregrad._core import memory
from suregrad.backends.planner.soft import SAVED_STATS, kept_start, row_pitch
from suregrad.backends.planner.tiling import slices
from suregrad.backends.portable.soft.loop import RowLoop
from suregrad.backends.portable.soft.passes import RowStats, SoftPasses, TorchPasses
from suregrad.backends.soft import SoftCoefficients, SoftGradients, SoftProblem, SoftStats


def _as_rows(problem: SoftProblem, flat: Tensor, tokens: int) -> Tensor:
    """[heads, tokens, vocab]"""
    heads, vocab = len(problem.plan.operand_dtypes), problem.head.vocab
    pitch = row_pitch(vocab)
    return flat[: heads * tokens * pitch].view(heads, tokens, pitch)[..., :vocab]


def _new_rows(problem: SoftProblem, tokens: int) -> Tensor:
    plan = problem.plan
    length = len(plan.operand_dtypes) * tokens * row_pitch(problem.head.vocab)
    return _as_rows(problem, memory.scratch(length, plan.dtype, problem.labels.device), tokens)


def _parts_of_saved(problem: SoftProblem, saved: Tensor, computed: int) -> tuple[RowStats, Tensor]:
    """The statistics of the computed tokens, and the rows that are kept."""
    dtype, start = problem.plan.dtype, kept_start(len(problem.labels))
    table = saved[:start].view(dtype)[: SAVED_STATS * computed].view(SAVED_STATS, computed, 1)
    stats, index = RowStats(*table), torch.int64 if dtype == torch.float64 else torch.int32
    stats = stats._replace(top=stats.top.view(index), teacher_top=stats.teacher_top.view(index))
    return stats, _as_rows(problem, saved[start:].view(dtype), problem.plan.kept)


def _clear(problem: SoftProblem, out: SoftGradients, computed: int) -> None:
    """The head's gradients are sums. The others are written, but not for ignored tokens."""
    unwritten = (out.input, out.probabilities) if computed < len(problem.labels) else ()
    for gradient in (out.linear_weight, out.linear_bias, *unwritten):
        if gradient is not None:
            gradient.zero_()


class PortableSoftBackend:
    def __init__(self, passes: type[SoftPasses] = TorchPasses) -> None:
        self._passes = passes

    def _loop(self, problem: SoftProblem) -> RowLoop:
        """A kernel takes float32 only, so float64 is always left to torch's operations."""
        return RowLoop(
            TorchPasses if problem.plan.dtype == torch.float64 else self._passes, problem
        )

    def forward(self, problem: SoftProblem, stats: SoftStats, saved: Tensor | None) -> None:
        loop, plan = self._loop(problem), problem.plan
        count, table, kept = loop.tokens.count, None, _new_rows(problem, 0)
        if saved is not None:
            table, kept = _parts_of_saved(problem, saved, count)
        # The tokens that are not kept come first, so they can borrow the room of those that are.
        needed = min(plan.chunk, count - plan.kept)
        scratch = kept if needed <= plan.kept else _new_rows(problem, needed)
        for chunk in slices(plan.kept, count, plan.chunk) + slices(0, plan.kept, max(plan.kept, 1)):
            rows = kept if chunk.start < plan.kept else scratch[:, : chunk.stop - chunk.start]
            loop.fill(chunk, rows)
            found = loop.summarize(chunk, rows, stats)
            for column, values in zip(table or (), found, strict=False):
                column[chunk].copy_(values)

    def backward(
        self, problem: SoftProblem, saved: Tensor, given: SoftCoefficients, out: SoftGradients
    ) -> None:
        loop = self._loop(problem)
        _clear(problem, out, count := loop.tokens.count)
        if count:
            table, kept = _parts_of_saved(problem, saved, count)
            table = table._replace(top=table.top.long(), teacher_top=table.teacher_top.long())
            loop.differentiate(slice(0, count), kept, table, given, out)

    def forward_backward(
        self, problem: SoftProblem, stats: SoftStats, given: SoftCoefficients, out: SoftGradients
    ) -> None:
        loop = self._loop(problem)
        _clear(problem, out, count := loop.tokens.count)
        scratch = _new_rows(problem, min(problem.plan.chunk, count))
        for chunk in slices(0, count, problem.plan.chunk):
            rows = scratch[:, : chunk.stop - chunk.start]
            loop.fill(chunk, rows)
            loop.differentiate(chunk, rows, loop.summarize(chunk, rows, stats), given, out)
