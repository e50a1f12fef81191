"""Lends the float64 formulas to the losses, which audit the first call of each kind with them.

See `backends/audit.py`. The losses lie below the doctor, so they cannot import it themselves.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from suregrad._core import torch_private
from suregrad.backends import audit
from suregrad.doctor import host
from suregrad.doctor.reference import meta, operations
from suregrad.doctor.reference.check import Checker, Verdict
from suregrad.doctor.reference.rules import Arguments
from suregrad.doctor.reference.sampling import Budget
from suregrad.doctor.trace import dispatch

# Enough for every row and every column of a tile, and within the losses' bound on memory.
_BUDGET = Budget(1 << 16, 1 << 16, piece=1 << 15, in_place=1 << 18)
_DIAGNOSING = tuple(f"suregrad.doctor.{x}" for x in ("diagnose", "replay", "trace"))
_TESTS = "eq", "ne", "lt", "le", "gt", "ge", "any", "all", "isinf", "isnan", "logical_not"
_POSITIONS = "arange", "argmax", "argmin"


def _usual_dtype(name: str, given: Arguments) -> torch.dtype | None:
    """What most operations give. Where a result has another dtype, torch's meta kernel is asked."""
    if asked := given.kwargs.get("dtype"):
        return asked  # type: ignore[no-any-return]
    if name in _TESTS:
        return torch.bool
    tensors = [x for _, x in given.tensors()]
    dtypes = [x.dtype for x in [x for x in tensors if x.ndim] or tensors]
    if name in _POSITIONS or (name == "sum" and dtypes == [torch.bool]):
        return torch.int64
    return functools.reduce(torch.promote_types, dtypes) if dtypes else None


def _wrong_kind(operation: Any, given: Arguments, result: Tensor) -> str | None:
    try:
        on_meta = meta.run(operation, given.mapped(lambda _, x: meta.like(x)))
    except Exception:  # meta kernels raise whatever they like
        return None
    right = operations.flat_results(on_meta)[0]
    if (result.dtype, result.shape) == (right.dtype, right.shape):
        return None
    found, due = (f"{x.dtype} of shape {list(x.shape)}" for x in (result, right))
    return f"returned {found}, but must return {due}"


def _selected_exactly(result: Tensor, x: Tensor, dim: int, index: Tensor) -> bool:
    """The formula for index_select copies whole columns, which for a head are too large."""
    if result.dtype != x.dtype or not (x.ndim and index.ndim and host.has_data(x)):
        return False
    at: Any = (*[slice(None)] * (dim % x.ndim), host.raw(index))
    return np.array_equal(host.bits(result), host.bits(x)[at])


class _Judge(Checker):
    """It takes small samples, and asks a meta kernel only about a result that looks odd.

    The first meta kernel to run imports the compiler, which takes a second.
    """

    def is_diagnosing(self) -> bool:
        if any(isinstance(x, dispatch.OperationTracer) for x in torch_private.running_modes()):
            return True
        # Inside an operator the tracer is off the stack of modes, and replays run without one.
        frame: Any = sys._getframe()
        while (frame := frame.f_back) is not None:
            if str(frame.f_globals.get("__name__")).startswith(_DIAGNOSING):
                return True
        return False

    def watch(self, operation: Any, args: Any, kwargs: Any) -> Callable[[Any], str | None]:
        about, given = operations.describe(operation), Arguments(args, kwargs)
        if about.leaves_garbage or about.reshapes_in_place or about.name == "promote_types":
            return lambda result: None
        verdict, calls = Verdict(), list[Any]()
        # In place, a fill would be compared whole. Its old values do not matter to it.
        fills = about.rule is not None and about.rule.fills
        judged = (fills and torch_private.out_of_place(operation)) or operation
        self._guarded(verdict, lambda: calls.extend(self._plan(judged, given, _BUDGET, verdict)))

        def fault(result: Any) -> str | None:
            if about.name == "index_select" and _selected_exactly(result, *args):
                return None
            results = operations.flat_results(result)
            if isinstance(result, (bool, int, float)):
                dtype = torch.float64 if isinstance(result, float) else None
                results = [torch.tensor(result, dtype=dtype, device="cpu")]
            for call in calls:
                self._guarded(verdict, functools.partial(call.finish, results, self._generator))
            first = next(iter(results), None)
            if first is not None and not (about.written or isinstance(result, (int, float))):
                is_odd = verdict.unverifiable or first.dtype != _usual_dtype(about.name, given)
                if is_odd and (wrong := _wrong_kind(operation, given, first)):
                    return wrong
            return verdict.mismatch.description if verdict.mismatch else None

        return fault


audit.appoint(_Judge())
