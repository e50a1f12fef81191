"""Soft targets on the `native` and `reference` backends."""

from typing import Any

from torch import Tensor

from suregrad._core import memory
from suregrad.backends import library
from suregrad.backends.native import CProblem, call_with_workspace, doubles, pointer
from suregrad.backends.soft import KINDS, SoftCoefficients, SoftGradients, SoftProblem, SoftStats


def _stats(stats: SoftStats) -> library.SoftStats:
    top_k = stats.top_ids.shape[1]
    arrays = {name: pointer(x) for name, x in stats._asdict().items() if x.numel()}
    if top_k:
        arrays["top_logprobs"] = arrays.pop("logprobs", None)
    return library.SoftStats(**arrays, top_k=top_k)


def _gradients(given: SoftCoefficients, out: SoftGradients) -> tuple[Any, Any]:
    coefficients = library.SoftCoefficients(*map(doubles, given))
    return coefficients, library.Gradients(*map(library.view, out))


class CSoftBackend:
    def __init__(self, code: int) -> None:
        self._code = code

    def forward(self, problem: SoftProblem, stats: SoftStats, saved: Tensor | None) -> None:
        size = 0 if saved is None else saved.numel()
        context = self._call("sg_soft_forward", problem, _stats(stats), pointer(saved), size)
        if saved is not None:
            memory.clear_unused(saved, context.saved_unused)

    def backward(
        self, problem: SoftProblem, saved: Tensor, given: SoftCoefficients, out: SoftGradients
    ) -> None:
        gradients = _gradients(given, out)
        self._call("sg_soft_backward", problem, saved.data_ptr(), saved.numel(), *gradients)

    def forward_backward(
        self, problem: SoftProblem, stats: SoftStats, given: SoftCoefficients, out: SoftGradients
    ) -> None:
        self._call("sg_soft_forward_backward", problem, _stats(stats), *_gradients(given, out))

    def _call(self, function: str, problem: SoftProblem, *arguments: Any) -> library.Context:
        # These hold any copies of the tensors, which must live until the call ends.
        student = CProblem(problem.head, problem.labels)
        teacher = problem.teacher and CProblem(problem.teacher, problem.labels)
        probabilities = memory.aligned(problem.probabilities)
        target = library.SoftTarget(
            ids=pointer(problem.ids),
            id_count=0 if problem.ids is None else problem.ids.shape[1],
            probabilities=library.view(probabilities),
            label_smoothing=problem.label_smoothing,
            z_loss=problem.z_loss,
            teacher=teacher.pointer if teacher else None,
            divergence=KINDS.index(problem.kind),
            beta=problem.beta,
        )
        context = library.Context(backend=self._code, memory_budget=problem.plan.budget)
        call_with_workspace(function, context, student.pointer, target, *arguments)
        return context
