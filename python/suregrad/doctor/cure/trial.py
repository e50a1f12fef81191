"""One call that may have gone wrong: runs it again, judges it, times it, and looks inside it."""

import contextlib
import dataclasses
import math
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from suregrad._core import torch_private
from suregrad.backends.devices import wait_for
from suregrad.doctor import host, scan
from suregrad.doctor.detours import routes
from suregrad.doctor.reference import operations
from suregrad.doctor.reference.check import Checker, Verdict
from suregrad.doctor.reference.rules import Arguments
from suregrad.doctor.report import BACKWARD, Detour
from suregrad.doctor.trace.events import OperationCall, tensors_in
from suregrad.doctor.trace.randomness import RandomState

Mend = Callable[["Trial", Verdict], Verdict]
_TIMINGS, _TIMING_SECONDS = 5, 0.2  # a call is timed so often, or for so long


def _summaries(tensors: list[Tensor]) -> list[scan.Summary]:
    return [scan.scan(each) for each in tensors if scan.is_scannable(each)]


def _are_same(first: list[Tensor], second: list[Tensor]) -> bool:
    return all(
        x.dtype == y.dtype and np.array_equal(host.bits(x), host.bits(y))
        for x, y in zip(first, second, strict=False)
    )


class Trial:
    """A call, with what it takes to run it again."""

    def __init__(self, call: OperationCall) -> None:
        self.call = call
        self._wrong: list[Tensor] = []  # copies of the outputs of the faulty kernel
        changed = filter(host.has_data, routes.changed_by(call.operation, call.given))
        self._saved = {id(tensor): (tensor, host.copy(tensor)) for tensor in changed}
        devices = [tensor.device for tensor in call.inputs]
        self._random = RandomState(devices) if call.about.random else None

    def rewind(self) -> None:
        with torch_private.unobserved():
            for tensor, saved in self._saved.values():
                if tensor.shape == saved.shape:  # or else it is an out= that was resized
                    host.overwrite(tensor, saved)
            if self._random:
                self._random.restore()

    def run(self) -> Any:
        return self.call.operation(*self.call.given.args, **self.call.given.kwargs)

    def run_and_check(self) -> tuple[Any, Verdict]:
        with torch_private.unobserved():
            judge = Checker().begin(self.call.operation, self.call.given)
        result = self.run()
        with torch_private.unobserved():
            return result, judge(result)

    def _outputs(self, result: Any) -> list[Tensor]:
        changed = [tensor for tensor, _ in self._saved.values()]
        return [*filter(host.has_data, tensors_in(result)), *changed]

    def _new_non_finite(self, result: Any) -> str:
        """The word NaN or Inf, if the result holds one that no argument accounts for."""
        is_half = any(x.dtype == torch.float16 for x in self.call.inputs)
        if is_half and self.call.place.phase == BACKWARD:
            return ""  # a GradScaler provokes such overflows, and skips their steps
        made = _summaries(self._outputs(result))
        if all(each.finite for each in made):
            return ""
        read = _summaries([self._saved.get(id(x), (x, x))[1] for x in self.call.inputs])
        numbers = [x for _, x in self.call.given.items() if isinstance(x, float)]
        if any(x.nans for x in read) or any(map(math.isnan, numbers)):
            return ""
        if any(each.nans for each in made):
            return "NaN"
        return "Inf" if all(x.finite for x in read) and all(map(math.isfinite, numbers)) else ""

    def fault(self, verdict: Verdict, suspects_nan: bool) -> str:
        """Completes "The operation ...", if the call's own result is wrong. That result is kept."""
        with torch_private.unobserved():
            found = verdict.mismatch.description if verdict.mismatch else ""
            if not found and suspects_nan and (made := self._new_non_finite(self.call.result)):
                found = f"gave {made}, which its inputs do not explain"
            if found:
                self._wrong = list(map(host.copy, self._outputs(self.call.result)))
        return found

    def give_up(self) -> None:
        """The step goes on with what the kernel gave."""
        with torch_private.unobserved():
            for tensor, saved in zip(self._outputs(self.call.result), self._wrong, strict=True):
                host.overwrite(tensor, saved)

    def is_changed_by(self, via: str) -> bool:
        self.rewind()
        with torch_private.unobserved():
            return routes.applies(via, self.call.operation, self.call.given)

    def verdict_if_right(self) -> Verdict | None:
        """Runs the call again, with the detours that are installed now."""
        self.rewind()
        result, verdict = self.run_and_check()
        with torch_private.unobserved():
            # The new samples may miss the wrong elements, so the result must also have changed.
            is_unchanged = _are_same(self._outputs(result), self._wrong)
            is_wrong = verdict.mismatch or self._new_non_finite(result) or is_unchanged
        return None if is_wrong else verdict

    def look_inside(self, via: str | None, mend: Mend) -> None:
        """Gives `mend` each operation that this way, or else the kernel itself, calls."""
        operation, given = self.call.operation, self.call.given
        self.rewind()
        with _Inside(self.call, mend), contextlib.suppress(Exception):  # its trial has the error
            if via is None:
                torch_private.call_kernel(operation, *given)
            else:
                routes.run(Detour(str(operation), via), operation, given)

    def seconds(self) -> float:
        times: list[float] = []
        while len(times) < _TIMINGS and sum(times) < _TIMING_SECONDS:
            self.rewind()
            self._wait()
            start = time.perf_counter()
            self.run()
            self._wait()
            times.append(time.perf_counter() - start)
        return min(times)

    def _wait(self) -> None:
        for device in {tensor.device for tensor in self.call.inputs}:
            wait_for(device)


class _Inside(torch_private.DispatchMode):
    """Many kernels call other operations, which a trace does not see and which may be at fault."""

    def __init__(self, outer: OperationCall, mend: Mend) -> None:
        super().__init__()
        self._outer, self._mend = outer, mend

    def __torch_dispatch__(
        self, operation: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        given, about = Arguments(args, kwargs or {}), operations.describe(operation)
        inputs = [tensor for _, tensor in given.tensors()]
        if not (routes.computes_values(about) and all(map(host.has_data, inputs))):
            return operation(*args, **given.kwargs)
        if operation.namespace == "prims":  # the steps of torch's decompositions, which call aten
            with self:
                return torch_private.call_kernel(operation, *given)
        own = {"operation": operation, "about": about, "given": given, "inputs": inputs}
        call = dataclasses.replace(self._outer, **own)
        run_and_mend(call, self._mend)
        return call.result


def run_and_mend(call: OperationCall, mend: Mend) -> Verdict:
    """Runs and checks a call that is in no trace. Gives the verdict on its final result."""
    with torch_private.unobserved():
        trial = Trial(call)
    call.result, verdict = trial.run_and_check()
    return mend(trial, verdict)
