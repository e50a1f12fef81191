"""Finds detours round faulty operations, on the very calls that go wrong.

A call that gives a wrong result is run again by each detour, the cheapest first. The first one
whose result is right stays, and the step goes on with that result. So one pass cures several
faults in turn, and a script need not be run twice. The caller then checks whole steps again.
"""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from suregrad._core import torch_private
from suregrad._core.text import first_line
from suregrad.doctor import detours
from suregrad.doctor.checks import Check, Review
from suregrad.doctor.checks.shared.review import TRY_A_CURE
from suregrad.doctor.checks.wrong_result import WrongResult
from suregrad.doctor.cure.trial import Trial
from suregrad.doctor.detours import routes
from suregrad.doctor.reference.check import Verdict
from suregrad.doctor.report import CURES, DOES_NOT_CURE, ERROR, Detour, Finding, Report
from suregrad.doctor.trace.events import OperationCall

# An operation may make a NaN or Inf rightly, as in an overflow. So many such calls are tried.
_MOST_VAIN_TRIES = 8


class Found(NamedTuple):
    detour: Detour
    finding: Finding  # the fault, for a report in which the detour does not stay


class Cure:
    """The detours found so far, which are installed. One search may span several traces."""

    def __init__(self, known: Sequence[Found] = ()) -> None:
        """`known` were found in another process, and are installed at once."""
        self.changes = 0  # how often a detour has been installed
        self._found: dict[str, Found] = {}  # by op
        self._tried: dict[str, dict[str, str]] = {}  # by op: what came of each detour
        self._hopeless: set[str] = set()
        self._vain: Counter[str] = Counter()  # tries on a NaN or Inf, by op
        self._mending: set[str] = set()
        for described, finding in known:
            self._install(described, finding)

    def _install(self, described: Detour, finding: Finding) -> None:
        made = detours.detour(described.op, described.via)
        made.fault, made.cost = described.fault, described.cost
        self._found[made.op] = Found(made, finding)
        self.changes += 1

    def __enter__(self) -> "Cure":
        return self

    def __exit__(self, kind: type[BaseException] | None, *rest: object) -> None:
        if kind is not None:
            self.remove()

    @property
    def detours(self) -> list[Detour]:
        return [each.detour for each in self._found.values()]

    @property
    def found(self) -> list[Found]:
        return list(self._found.values())

    def among(self, checks: list[Check]) -> list[Check]:
        """These checks, with one that cures wrong results in place of the one that reports them."""
        return [_Detouring(self) if isinstance(each, WrongResult) else each for each in checks]

    def run_eagerly(self, fault: Finding) -> bool:
        """Installs the detour round torch.compile. False if it is there already."""
        if detours.COMPILE in self._found:
            return False
        self._install(Detour(detours.COMPILE, detours.EAGER, fault=fault.message), fault)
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
            if finding.op in self._hopeless:
                finding.fix = finding.fix.replace(TRY_A_CURE, "No detour cures it, so")
        reported = {finding.op for finding in report.errors}
        cured = [x for op, x in self._found.items() if op not in reported]
        for made, finding in cured:
            finding.cures.update(self._tried.get(made.op, {}))
            finding.fix = f"Mend the other errors. Then this is cured by {made.line}."
        report.findings[:0] = [each.finding for each in cured if each.finding.severity == ERROR]

    def mend(self, trial: Trial, verdict: Verdict) -> Verdict:
        """If the call went wrong and a detour is right, replaces its result. Gives the verdict."""
        op = str(trial.call.operation)
        if op in self._mending or op in self._hopeless:
            return verdict
        if not (fault := trial.fault(verdict, self._vain[op] < _MOST_VAIN_TRIES)):
            return verdict
        self._mending.add(op)
        try:
            better = self._search(trial, f"{op} {fault}.")
        finally:
            self._mending.remove(op)
        if better is None:
            self._vain[op] += 1
            self._hopeless.update([op] if verdict.mismatch else [])
            trial.give_up()
            return verdict
        trial.rewind()
        trial.call.result = trial.run()
        return better

    def _search(self, trial: Trial, fault: str) -> Verdict | None:
        earlier = self._found.get(str(trial.call.operation))
        present = earlier.detour.via if earlier else None
        ways = routes.WAYS[routes.WAYS.index(present) + 1 :] if present else routes.WAYS
        for via in ways:
            if verdict := self._attempt(trial, via, fault):
                return verdict
        # The fault may lie in an operation that the kernel calls, or that a detour calls.
        for way in (present, *filter(trial.is_changed_by, ways)):
            known = self.changes
            trial.look_inside(way, self.mend)
            if self.changes == known:
                continue
            if way is None or way == present:
                verdict = trial.verdict_if_right()
            else:
                verdict = self._attempt(trial, way, fault)
            if verdict:
                return verdict
        return None

    def _attempt(self, trial: Trial, via: str, fault: str) -> Verdict | None:
        op = str(trial.call.operation)
        tried, name = self._tried.setdefault(op, {}), f"the detour via {via}"
        try:
            if not trial.is_changed_by(via):
                return None
            with detours.detour(op, via):
                verdict = trial.verdict_if_right()
                seconds = trial.seconds() if verdict else 0.0
        except Exception as error:
            tried[name] = f"could not be tried ({first_line(error)})"
            return None
        if verdict:
            tried.update({each: DOES_NOT_CURE for each in tried if tried[each] == CURES})
            self._adopt(trial, via, fault, seconds)
        tried[name] = CURES if verdict else DOES_NOT_CURE
        return verdict

    def _adopt(self, trial: Trial, via: str, fault: str, seconds: float) -> None:
        op = str(trial.call.operation)
        if earlier := self._found.pop(op, None):
            earlier.detour.remove()
        cost = max(seconds - trial.seconds(), 0.0)
        review, site = Review(trial.call.trace), trial.call.site
        names, where = review.affected_by(site), review.located(site, blame_function=False)
        finding = Finding("wrong_result", ERROR, fault, "", names, **where)
        self._install(Detour(op, via, fault=fault, cost=cost), finding)

    def count_calls(self, calls: Counter[str], steps: int) -> None:
        for each in self.detours:
            each.calls = math.ceil(calls[each.op] / max(steps, 1))


class _Detouring(WrongResult):
    def __init__(self, cure: Cure) -> None:
        super().__init__()
        self._cure = cure
        self._calls: Counter[str] = Counter()

    def before_kernel(self, call: OperationCall) -> None:
        super().before_kernel(call)
        call.notes[self] = call.notes[self], Trial(call)

    def mend_result(self, call: OperationCall) -> None:
        judge: Callable[[Any], Verdict]
        judge, trial = call.notes[self]
        self._calls[str(call.operation)] += 1
        with torch_private.unobserved():
            verdict = judge(call.result)
        verdict = verdict if call.about.is_view else self._cure.mend(trial, verdict)
        call.notes[self] = lambda result: verdict

    def find_causes(self, review: Review) -> None:
        super().find_causes(review)
        steps = max(review.trace.optimizer.steps.values(), default=review.trace.backward.passes)
        self._cure.count_calls(self._calls, steps)
