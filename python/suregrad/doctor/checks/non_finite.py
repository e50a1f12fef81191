"""A NaN or an Inf does harm.

Observes:  the first that reached the loss, a gradient or a weight, and the call that made it (see
           trace/provenance.py); the buffers after the steps. A Monitor sees each gradient.
Concludes: `non_finite`. If an earlier call was at fault, that call's finding gets a note instead.
Excuses:   those that reach nothing, such as a mask's -inf, and overflows that a GradScaler skips.
           A NaN that is only in a buffer is a warning.
"""

import math

from suregrad._core.text import counted
from suregrad.doctor import scan
from suregrad.doctor.checks import Check, MonitoredStep, Review
from suregrad.doctor.checks.shared.monitored import DIAGNOSE
from suregrad.doctor.checks.shared.review import KERNEL_FIX, Cause
from suregrad.doctor.report import ERROR, OPTIMIZER, WARNING, Finding, owner_of
from suregrad.doctor.trace.optimizer import MOST_OVERFLOWS
from suregrad.doctor.trace.provenance import Arrival, NonFinite


def _fix(origin: NonFinite) -> str:
    half = any(each.startswith("float16") for each in origin.site.inputs)
    if origin.given:
        return (
            "Look for it in the batch, the loaded weights and the buffers, or for a torch.empty "
            "that is never filled."
        )
    if origin.site.place.function:
        return "Check this Function's kernel, or use the plain torch operations that it replaces."
    if half and origin.site.place.phase == OPTIMIZER:
        return (
            "Keep the weights in float32 and use torch.autocast: float16 cannot hold the "
            "optimizer's state."
        )
    if half and origin.what == "Inf":
        return "float16 ends at 65504. Compute this part in bfloat16 or float32."
    return (
        "Keep this operation's inputs where it is defined and does not overflow: no 0 / 0, no "
        "logarithm or root at 0 or below, no row that is masked throughout."
    )


def _finding(review: Review, arrival: Arrival) -> Finding:
    origin, names = arrival.origin, review.inventory.names_of(arrival.parameters)
    if origin is None:
        source = "code that the dispatcher does not see"
        message = f"NaN or Inf reached {arrival.reached} from {source}."
        fix = "Check extensions, hooks and communication that write to these tensors directly."
        return Finding("non_finite", ERROR, message, fix, names)
    site, fault = origin.site, review.trace.operations.faults.get(origin.site.op)
    is_wrong = fault is not None and fault.site is site
    verb = "was the first to read" if origin.given else "made"
    message = f"{site.described} {verb} the {origin.what} that reached {arrival.reached}."
    message += f" It {fault.description}." if fault and is_wrong else f" {origin.remark}"
    if (overflows := review.trace.optimizer.overflows) >= MOST_OVERFLOWS:
        message += f" The GradScaler skipped {overflows} steps in a row."
    fix, names = KERNEL_FIX if is_wrong else _fix(origin), names or review.affected_by(site)
    where = review.located(site, blame_function=not is_wrong)
    return Finding("non_finite", ERROR, message.strip(), fix, names, **where)


class NonFiniteValue(Check):
    order = 40

    def find_causes(self, review: Review) -> None:
        arrival, origin = review.trace.provenance.arrival, review.trace.provenance.origin
        if arrival is None:
            return
        first, site = review.causes[0] if review.causes else (None, None)
        came_first = site is not None and (origin is None or site.order <= origin.order)
        if first is None or first.severity != ERROR or not came_first:
            review.causes.insert(0, Cause(_finding(review, arrival), origin))
        elif first.kind != "no_labels":
            first.message += f" Later, NaN or Inf reached {arrival.reached}."

    def screen_gradients(self, step: MonitoredStep) -> None:
        if found := [x for x, size in step.sizes.items() if not math.isfinite(size)]:
            what = "had NaN or Inf in the gradient. The weights have not been changed."
            step.stop(step.finding("non_finite", found, what, DIAGNOSE))


class NanInBuffer(Check):
    """A NaN in running statistics does no harm to training, but it ruins evaluation."""

    order = 95

    def conclude(self, review: Review) -> None:
        if review.trace.has_numeric_error:
            return
        names = [
            name
            for prefix, module in review.inventory.modules.items()
            for name, buffer in module.named_buffers(prefix, recurse=False)
            if scan.is_scannable(buffer) and scan.scan(buffer).nans
        ]
        if names:
            what = "NaN, which these steps' loss does not show."
            message = f"{counted(len(names), 'buffer')}: {what}"
            fix = "Reset them or load them again, if evaluation or a later step reads them."
            finding = Finding("non_finite", WARNING, message, fix, names, module=owner_of(names))
            review.report.findings.append(finding)
