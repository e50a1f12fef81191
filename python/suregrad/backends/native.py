"""The `native` and `reference` backends: tensors handed to C as pointers and strides."""

import ctypes
from typing import Any

import torch
from torch import Tensor

from suregrad._core import memory
from suregrad._core.errors import BackendError
from suregrad.backends import library
from suregrad.backends.audit import audited
from suregrad.backends.interface import Coefficients, Gradients, Head, Problem, Stats, Wanted
from suregrad.backends.interrupt import interruptible


def pointer(tensor: Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()


def doubles(tensor: Tensor | None) -> int | None:
    """For an array that C takes as float64. It would read past the end of a narrower one."""
    if tensor is not None and tensor.dtype != torch.float64:
        raise BackendError(
            f"One of torch's operations gave {tensor.dtype} where float64 was due. Run "
            "`suregrad selftest` to find it."
        )
    return pointer(tensor)


@audited
def _multiply(gradient: Tensor, factor: Tensor) -> None:
    gradient.mul_(factor)


class CProblem:
    """An `sg_problem`, with the aligned copies of tensors that it may point to."""

    def __init__(self, head: Head, labels: Tensor) -> None:
        given = *head.operands, head.class_weight, head.token_scale
        self._tensors = list(map(memory.aligned, given))
        input, weight, bias, class_weight, token_scale = map(library.view, self._tensors)
        problem = library.Problem(
            input=input,
            weight=weight,
            bias=bias,
            target=library.view(labels.view(head.input.shape[:-1])),
            class_weight=class_weight,
            ignore_index=-1,
            logit_scale=head.logit_scale,
            softcap=head.softcap,
            round_to=library.DTYPES[head.round_to] if head.round_to else 0,
            token_scale=token_scale,
        )
        self.pointer = ctypes.pointer(problem)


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
    pointers = {name: pointer(array) for name, array in stats._asdict().items()}
    return stats, library.TokenStats(**pointers)


def _coefficients(coefficients: Coefficients) -> library.Coefficients:
    return library.Coefficients(*map(doubles, coefficients))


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

    def scale_gradient(self, gradient: Tensor, factor: Tensor) -> None:
        if factor.item() != 1:
            _multiply(gradient, factor)

    def forward(self, problem: Problem, wanted: Wanted, saved: Tensor | None) -> Stats:
        stats, arrays = _new_stats(problem, wanted)
        size = 0 if saved is None else saved.numel()
        context = self._call("sg_forward", problem, arrays, pointer(saved), size)
        if saved is not None:
            memory.clear_unused(saved, context.saved_unused)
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

    def _call(self, function: str, problem: Problem, *arguments: Any) -> library.Context:
        context = library.Context(backend=self._code, memory_budget=problem.budget)
        given = CProblem(problem.head, problem.labels)  # it must live until the call ends
        call_with_workspace(function, context, given.pointer, *arguments)
        return context
