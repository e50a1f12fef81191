"""Finds detours round faulty operations, on the very calls that go wrong.

A call that gives a wrong result is run again by each detour, the cheapest first. The first one
whose result is right stays, and the step goes on with that result. So one pass cures several
faults in turn, and a script need not be run twice. The caller then checks whole steps again.
"""

import math
import time
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from suregrad._core import torch_private
from suregrad._core.text import first_line
from suregrad.doctor import detours, host, scan
from suregrad.doctor.checks import Check, Review
from suregrad.doctor.checks.wrong_result import WrongResult
from suregrad.doctor.detours import routes
from suregrad.doctor.reference.check import Checker, Verdict
from suregrad.doctor.report import CURES, DOES_NOT_CURE, ERROR, Detour, Finding, Report
from suregrad.doctor.trace.events import OperationCall, tensors_in
from suregrad.doctor.trace.randomness import RandomState

# An operation may make a NaN or Inf rightly, as in an overflow. So many such calls are tried.
_MOST_VAIN_TRIES = 8
_TIMINGS, _TIMING_SECONDS = 5, 0.2  # a call is timed so often, or for so long


def _summaries(tensors: list[Tensor]) -> list[scan.Summary]:
    return [scan.scan(each) for each in tensors if scan.is_scannable(each)]


class _Repeatable:
    """A call, with what it takes to run it again."""

    def __init__(self, call: OperationCall) -> None:
        self.call = call
        changed = filter(host.has_data, routes.changed_by(call.operation, call.given))
        self._saved = {id(tensor): (tensor, host.copy(tensor)) for tensor in changed}
        devices = [tensor.device for tensor in call.inputs]
        self._random = RandomState(devices) if call.about.random else None
        self._waits = [getattr(getattr(torch, x.type, None), "synchronize", None) for x in devices]

    def rewind(self) -> None:
        with torch_private.unobserved():
            for tensor, saved in self._saved.values():
                if tensor.shape == saved.shape:  # or else it is an out= that was resized
                    host.overwrite(tensor, saved)
            if self._random:
                self._random.restore()

    def run(self) -> Any:
        return self.call.operation(*self.call.given.args, **self.call.given.kwargs)

    def outputs(self, result: Any) -> list[Tensor]:
        changed = [tensor for tensor, _ in self._saved.values()]
        return [*filter(host.has_data, tensors_in(result)), *changed]

    def new_non_finite(self, result: Any) -> str:
        """The word NaN or Inf, if the result holds one that no argument accounts for."""
        made = _summaries(self.outputs(result))
        if all(each.finite for each in made):
            return ""
        read = _summaries([self._saved.get(id(x), (x, x))[1] for x in self.call.inputs])
        numbers = [x for _, x in self.call.given.items() if isinstance(x, float)]
        if any(x.nans for x in read) or any(map(math.isnan, numbers)):
            return ""
        if any(each.nans for each in made):
            return "NaN"
        return "Inf" if all(x.finite for x in read) and all(map(math.isfinite, numbers)) else ""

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
        for synchronize in set(filter(None, self._waits)):
            synchronize()


def _are_same(first: list[Tensor], second: list[Tensor]) -> bool:
    return all(
        x.dtype == y.dtype and np.array_equal(host.bits(x), host.bits(y))
        for x, y in zip(first, second, strict=False)
    )


class _Found(NamedTuple):
    detour: Detour
    finding: Finding  # the fault, for a report in which the detour does not stay


class Cure:
    """The detours found so far, which are installed. One search may span several traces."""

    def __init__(self) -> None:
        self.changes = 0  # how often a detour has been installed
        self._found: dict[str, _Found] = {}  # by op
        self._tried: dict[str, dict[str, str]] = {}  # by op: what came of each detour
        self._vain: Counter[str] = Counter()

    def __enter__(self) -> "Cure":
        return self

    def __exit__(self, kind: type[BaseException] | None, *rest: object) -> None:
        if kind is not None:
            self.remove()

    @property
    def detours(self) -> list[Detour]:
        return [each.detour for each in self._found.values()]

    def among(self, checks: list[Check]) -> list[Check]:
        """These checks, with one that cures wrong results in place of the one that reports them."""
        return [_Detouring(self) if isinstance(each, WrongResult) else each for each in checks]

    def run_eagerly(self, fault: Finding) -> bool:
        """Installs the detour round torch.compile. False if it is there already."""
        if detours.COMPILE in self._found:
            return False
        made = detours.detour(detours.COMPILE, detours.EAGER)
        made.fault = fault.message
        self._found[made.op] = _Found(made, fault)
        self.changes += 1
        return True

    def remove(self) -> None:
        for each in reversed(self.detours):
            each.remove()

    def conclude(self, report: Report) -> None:
        """Lists the detours if the report is ok. If not, removes them and lists their faults."""
        if report.ok:
            report.detours = self.detours
            return
        self.remove()
        for finding in report.errors:
            finding.cures = {**self._tried.get(finding.op or "", {}), **finding.cures}
        reported = {finding.op for finding in report.errors}
        cured = [x for op, x in self._found.items() if op not in reported]
        for made, finding in cured:
            finding.cures.update(self._tried.get(made.op, {}))
            finding.fix = f"Mend the other errors. Then this is cured by {made.line}."
        report.findings[:0] = [each.finding for each in cured if each.finding.severity == ERROR]

    def mend(self, again: _Repeatable, verdict: Verdict) -> Verdict:
        """If the call went wrong and a detour is right, replaces its result. Gives the verdict."""
        call, op = again.call, str(again.call.operation)
        with torch_private.unobserved():
            fault = verdict.mismatch.description if verdict.mismatch else ""
            if not fault and (made := again.new_non_finite(call.result)):
                fault = f"made a {made} that its inputs do not explain"
            if not fault or self._vain[op] >= _MOST_VAIN_TRIES:
                return verdict
            wrong = list(map(host.copy, again.outputs(call.result)))
        earlier = self._found.get(op)
        tried = dict(self._tried.get(op, {}))
        ways = routes.WAYS[routes.WAYS.index(earlier.detour.via) + 1 :] if earlier else routes.WAYS
        if earlier:
            tried[_name(earlier.detour.via)] = DOES_NOT_CURE
        for via in ways:
            if (attempt := _attempt(again, via, wrong)) is None:
                continue
            tried[_name(via)] = attempt.outcome
            if attempt.detour is not None:
                self._adopt(again, attempt.detour, f"{op} {fault}.")
                self._tried[op] = tried
                again.rewind()
                call.result = again.run()
                return attempt.verdict
        self._vain[op] += _MOST_VAIN_TRIES if verdict.mismatch else 1
        self._tried[op] = tried if verdict.mismatch or not earlier else self._tried[op]
        with torch_private.unobserved():  # the step goes on with what the kernel gave
            for tensor, saved in zip(again.outputs(call.result), wrong, strict=True):
                host.overwrite(tensor, saved)
        return verdict

    def _adopt(self, again: _Repeatable, trial: Detour, fault: str) -> None:
        with trial:
            by_detour = again.seconds()
        if earlier := self._found.pop(trial.op, None):
            earlier.detour.remove()
        cost = max(by_detour - again.seconds(), 0.0)
        made = detours.detour(trial.op, trial.via)
        made.fault, made.cost = fault, cost
        review, site = Review(again.call.trace), again.call.site
        names, where = review.affected_by(site), review.located(site, blame_function=False)
        finding = Finding("wrong_result", ERROR, fault, "", names, **where)
        self._found[made.op] = _Found(made, finding)
        self.changes += 1

    def count_calls(self, calls: Counter[str], steps: int) -> None:
        for each in self.detours:
            each.calls = math.ceil(calls[each.op] / max(steps, 1))


def _name(via: str) -> str:
    return f"the detour via {via}"


class _Attempt(NamedTuple):
    outcome: str
    detour: Detour | None = None  # still installed, if it cures the call
    verdict: Verdict = Verdict()


def _attempt(again: _Repeatable, via: str, wrong: list[Tensor]) -> _Attempt | None:
    """None if this way would change nothing."""
    call, made = again.call, None
    try:
        again.rewind()
        with torch_private.unobserved():
            if not routes.applies(via, call.operation, call.given):
                return None
            judge = Checker().begin(call.operation, call.given)
        made = detours.detour(str(call.operation), via)
        result = again.run()
        with torch_private.unobserved():
            verdict = judge(result)
            # The new samples may miss the wrong elements, so the result must also have changed.
            is_unchanged = _are_same(again.outputs(result), wrong)
            if verdict.mismatch or again.new_non_finite(result) or is_unchanged:
                return _Attempt(DOES_NOT_CURE)
        attempt, made = _Attempt(CURES, made, verdict), None
    except Exception as error:
        return _Attempt(f"could not be tried ({first_line(error)})")
    finally:
        if made is not None:
            made.remove()
    return attempt


class _Detouring(WrongResult):
    def __init__(self, cure: Cure) -> None:
        super().__init__()
        self._cure = cure
        self._calls: Counter[str] = Counter()

    def before_kernel(self, call: OperationCall) -> None:
        super().before_kernel(call)
        call.notes[self] = call.notes[self], _Repeatable(call)

    def mend_result(self, call: OperationCall) -> None:
        judge: Callable[[Any], Verdict]
        judge, again = call.notes[self]
        self._calls[str(call.operation)] += 1
        with torch_private.unobserved():
            verdict = judge(call.result)
        verdict = verdict if call.about.is_view else self._cure.mend(again, verdict)
        call.notes[self] = lambda result: verdict

    def find_causes(self, review: Review) -> None:
        super().find_causes(review)
        steps = max(review.trace.optimizer.steps.values(), default=review.trace.backward.passes)
        self._cure.count_calls(self._calls, steps)
