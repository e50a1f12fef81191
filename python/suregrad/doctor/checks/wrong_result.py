"""An operation gives a wrong result.

Observes:  the inputs and the result of every operation.
Concludes: `wrong_result`, if they disagree with the operation's float64 formula in reference/. It
           is a warning if a long sum is far off only because the kernel rounds it at every term.
           It also reports the faults that other checks have added to the trace.
Excuses:   rounding, within the formula's tolerance; results that the inputs leave undetermined.
"""

from collections.abc import Sequence

from torch import Tensor

from suregrad._core import torch_private
from suregrad._core.text import counted
from suregrad.doctor.checks import Check, Review
from suregrad.doctor.checks.shared.review import KERNEL_FIX
from suregrad.doctor.reference.check import Checker, Mismatch
from suregrad.doctor.report import BACKWARD, ERROR, OPTIMIZER, WARNING, Finding
from suregrad.doctor.trace import places
from suregrad.doctor.trace.events import OperationCall
from suregrad.doctor.trace.operations import Fault
from suregrad.doctor.trace.places import Site

_UNDETERMINED = "its inputs leave its result undetermined"
_PRECISION_FIX = (
    "Give this operation wider inputs. Keep the parameters behind it in float32, and use "
    "torch.autocast for the rest of the model; or call .float() on its inputs."
)


def _located(call: OperationCall, tensors: Sequence[Tensor], is_first: bool) -> Site:
    """The call's site, with its inputs and the parameters that it harms."""
    site = call.site
    site.inputs = places.describe_tensors(tensors)
    if site.place.phase == OPTIMIZER:
        site.parameters = call.trace.inventory.parameters_using(tensors)
    elif site.place.phase == BACKWARD and is_first:
        site.parameters = places.leaves_from([torch_private.running_node()])
    return site


def _add_fault(call: OperationCall, mismatch: Mismatch) -> None:
    operations, call.is_wrong = call.trace.operations, True
    site = _located(call, mismatch.tensors, call.site.op not in operations.faults)
    if site.capture:
        site.capture.mismatch = mismatch
    operations.add_fault(site, mismatch.description, KERNEL_FIX)


class WrongResult(Check):
    order = 10

    def __init__(self) -> None:
        self._checker = Checker()
        self._imprecise: dict[str, Fault] = {}  # by Site.op. These are no faults of the kernel.

    def before_kernel(self, call: OperationCall) -> None:
        call.notes[self] = self._checker.begin(call.operation, call.given)

    def after_kernel(self, call: OperationCall) -> None:
        verdict = call.notes.pop(self)(call.result)
        operations, name = call.trace.operations, str(call.operation)
        if verdict.mismatch is not None:
            _add_fault(call, verdict.mismatch)
        elif verdict.lost_precision:
            self._note_lost_precision(call, verdict.lost_precision)
        if verdict.mismatch or (verdict.compared and not verdict.unverifiable):
            operations.verified[name] += 1
        elif verdict.unverifiable or verdict.undetermined:
            operations.skipped[name, verdict.unverifiable or _UNDETERMINED] += 1

    def _note_lost_precision(self, call: OperationCall, description: str) -> None:
        site = _located(call, call.inputs, is_first=True)
        call.trace.operations.imprecise.update(site.parameters)
        if known := self._imprecise.get(site.op):
            known.calls += 1
            known.site.parameters += site.parameters
        else:
            self._imprecise[site.op] = Fault(site, description, _PRECISION_FIX, certain=False)

    def find_causes(self, review: Review) -> None:
        trace, operations = review.trace, review.trace.operations
        for fault in (self._imprecise | operations.faults).values():
            if (site := fault.site) is trace.provenance.origin:
                continue  # its wrong result was a NaN or Inf, which non_finite.py reports
            message = f"{site.op} {fault.description}."
            message += f" {fault.calls} of its calls were wrong." if fault.calls > 1 else ""
            severity, names = ERROR if fault.certain else WARNING, review.affected_by(site)
            where = review.located(site, blame_function=False)
            finding = Finding("wrong_result", severity, message, fault.fix, names, **where)
            review.add_cause(finding, site)
        verified = review.report.verified["operation"] = operations.verified.total()
        missed = 0
        for (name, reason), calls in operations.skipped.items():
            # Such calls go unmentioned if others were verified, or if an error explains them.
            explained = operations.verified[name] or trace.has_numeric_error
            if reason != _UNDETERMINED or not explained:
                review.report.unchecked.append(f"{name} ({counted(calls, 'call')}): {reason}")
                missed += calls
        review.report.share = verified / (verified + missed) if verified + missed else None
