"""The `native` and `reference` backends: tensors handed to C as pointers and strides."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from suregrad import memory
from suregrad.backends import library
from suregrad.backends.interface import Coefficients, Gradients, Problem, Stats, Wanted
from suregrad.backends.interrupt import interruptible


def _pointer(tensor: Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()


def _problem(problem: Problem, operands: Sequence[Tensor | None]) -> library.Problem:
    input, weight, bias, class_weight = map(library.view, operands)
    return library.Problem(
        input=input,
        weight=weight,
        bias=bias,
        target=library.view(problem.labels.view(problem.input.shape[:-1])),
        class_weight=class_weight,
        ignore_index=-1,
        logit_scale=problem.logit_scale,
        softcap=problem.softcap,
        round_to=library.DTYPES[problem.round_to] if problem.round_to else 0,
    )


def _new_stats(problem: Problem, wanted: Wanted) -> tuple[Stats, library.TokenStats]:
    def new(wanted: bool, dtype: torch.dtype = torch.float64) -> Tensor | None:
        return torch.empty_like(problem.labels, dtype=dtype) if wanted else None

    stats = Stats(
        nll=torch.empty_like(problem.labels, dtype=torch.float64),
        logsumexp=torch.empty_like(problem.labels, dtype=torch.float64),
        smooth=new(wanted.smooth),
        entropy=new(wanted.entropy),
        argmax=new(wanted.argmax, torch.int64),
    )
    pointers = {name: _pointer(array) for name, array in stats._asdict().items()}
    return stats, library.TokenStats(**pointers)


def _coefficients(coefficients: Coefficients) -> library.Coefficients:
    return library.Coefficients(*map(_pointer, coefficients))


def call_with_workspace(function: str, context: library.Context, *arguments: Any) -> None:
    """A large workspace comes from the pool, and Ctrl-C ends the call."""
    context.dry_run = 1
    library.call(function, context, *arguments)
    if context.workspace_needed >= memory.LARGE_BYTES:
        workspace = memory.scratch(context.workspace_needed, torch.uint8, torch.device("cpu"))
        context.workspace, context.workspace_size = workspace.data_ptr(), workspace.numel()
    with interruptible() as cancel:
        context.cancel, context.dry_run = cancel, 0
        library.call(function, context, *arguments)


class CBackend:
    def __init__(self, code: int) -> None:
        self._code = code

    def stats_dtype(self, input_dtype: torch.dtype) -> torch.dtype:
        return torch.float64

    def saved_layout(
        self, input: Tensor, tokens: int, kept_logits: int, memory_budget: int
    ) -> tuple[int, torch.dtype]:
        # Pages of it that are never written take no memory, so an upper bound will do.
        kept = min(4 * kept_logits, memory_budget) if self._code == library.NATIVE else 0
        return library.SAVED_HEADER_BYTES + library.SAVED_TOKEN_BYTES * tokens + kept, torch.uint8

    def forward(self, problem: Problem, wanted: Wanted, saved: Tensor | None) -> Stats:
        stats, arrays = _new_stats(problem, wanted)
        size = 0 if saved is None else saved.numel()
        self._call("sg_forward", problem, arrays, _pointer(saved), size)
        return stats

    def backward(
        self, problem: Problem, saved: Tensor, coefficients: Coefficients, gradients: Gradients
    ) -> None:
        outputs = library.Gradients(*map(library.view, gradients))
        arrays = _coefficients(coefficients)
        self._call("sg_backward", problem, saved.data_ptr(), saved.numel(), arrays, outputs)

    def forward_backward(
        self, problem: Problem, wanted: Wanted, coefficients: Coefficients, gradients: Gradients
    ) -> Stats:
        stats, arrays = _new_stats(problem, wanted)
        outputs = library.Gradients(*map(library.view, gradients))
        self._call("sg_forward_backward", problem, arrays, _coefficients(coefficients), outputs)
        return stats

    def _call(self, function: str, problem: Problem, *arguments: Any) -> None:
        context = library.Context(backend=self._code, memory_budget=problem.memory_budget)
        given = problem.input, problem.linear_weight, problem.linear_bias, problem.class_weight
        operands = list(map(memory.aligned, given))  # a copy must live until the call ends
        call_with_workspace(function, context, _problem(problem, operands), *arguments)
