"""An operation gives a wrong result.

Observes:  the inputs and the result of every operation.
Concludes: `wrong_result`, if they disagree with the operation's float64 formula in reference/. It
           also reports the faults that other checks have added to the trace.
Excuses:   rounding, within the formula's tolerance; results that the inputs leave undetermined.
"""

from suregrad._core import torch_private
from suregrad._core.text import counted
from suregrad.doctor.checks import Check, Review
from suregrad.doctor.checks.shared.review import KERNEL_FIX
from suregrad.doctor.reference.check import Checker, Mismatch
from suregrad.doctor.report import BACKWARD, ERROR, OPTIMIZER, WARNING, Finding
from suregrad.doctor.trace import places
from suregrad.doctor.trace.events import OperationCall

_UNDETERMINED = "its inputs leave its result undetermined"


def _add_fault(call: OperationCall, mismatch: Mismatch) -> None:
    trace, site, call.is_wrong = call.trace, call.site, True
    site.inputs = places.describe_tensors(mismatch.tensors)
    if site.capture:
        site.capture.mismatch = mismatch
    if site.place.phase == OPTIMIZER:
        site.parameters = trace.inventory.parameters_using(mismatch.tensors)
    elif site.place.phase == BACKWARD and site.op not in trace.operations.faults:
        site.parameters = places.leaves_from([torch_private.running_node()])
    trace.operations.add_fault(site, mismatch.description, KERNEL_FIX)


class WrongResult(Check):
    order = 10

    def __init__(self) -> None:
        self._checker = Checker()

    def before_kernel(self, call: OperationCall) -> None:
        call.notes[self] = self._checker.begin(call.operation, call.given)

    def after_kernel(self, call: OperationCall) -> None:
        verdict = call.notes.pop(self)(call.result)
        operations, name = call.trace.operations, str(call.operation)
        if verdict.mismatch is not None:
            _add_fault(call, verdict.mismatch)
        if verdict.mismatch or (verdict.compared and not verdict.unverifiable):
            operations.verified[name] += 1
        elif verdict.unverifiable or verdict.undetermined:
            operations.skipped[name, verdict.unverifiable or _UNDETERMINED] += 1

    def find_causes(self, review: Review) -> None:
        trace, operations = review.trace, review.trace.operations
        for fault in operations.faults.values():
            if (site := fault.site) is trace.provenance.origin:
                continue  # its wrong result was a NaN or Inf, which non_finite.py reports
            message = f"{site.op} {fault.description}."
            message += f" {fault.calls} of its calls were wrong." if fault.calls > 1 else ""
            severity, names = ERROR if fault.certain else WARNING, review.affected_by(site)
            where = review.located(site, blame_function=False)
            finding = Finding("wrong_result", severity, message, fault.fix, names, **where)
            review.add_cause(finding, site)
        review.report.verified["operation"] = operations.verified.total()
        for (name, reason), calls in operations.skipped.items():
            # Such calls go unmentioned if others were verified, or if an error explains them.
            explained = operations.verified[name] or trace.has_numeric_error
            if reason != _UNDETERMINED or not explained:
                review.report.unchecked.append(f"{name} ({counted(calls, 'call')}): {reason}")
