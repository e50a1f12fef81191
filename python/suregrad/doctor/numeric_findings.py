"""Findings about operations: wrong results, NaNs and infinities, and a batch without labels."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor

from suregrad.doctor import places
from suregrad.doctor.evidence import Arrival, Evidence, Fault
from suregrad.doctor.observer import MOST_OVERFLOWS
from suregrad.doctor.places import FORWARD, OPTIMIZER, Site
from suregrad.doctor.report import ERROR, WARNING, Finding
from suregrad.doctor.subject import Subject, owner_of

_KERNEL_FIX = (
    "The kernel is at fault, not your model. Avoid this operation or its layout (try "
    ".contiguous(), or an equivalent formula), or change the version of torch or of the device's "
    "backend. To report it, save a reproducer with save_to= (or --save-to)."
)
_FUNCTION_FIX = (
    "Mend this Function's backward, or use the plain torch operations that it replaces. If it "
    "calls a library, check that call's status."
)


def located(subject: Subject, site: Site, blame_function: bool = True) -> dict[str, Any]:
    """The fields of a Finding that say where a call was."""
    module = subject.first_name(site.place.modules)
    if module is None and site.place.phase == OPTIMIZER:
        module = owner_of(subject.names_of(site.parameters))
    return {
        "op": (blame_function and site.place.function) or site.op,
        "module": module,
        "phase": site.place.phase,
        "inputs": site.inputs,
        "source": places.describe_lines(site.place),
    }


def caller(site: Site) -> str:
    """The operation as the subject of a sentence."""
    function = site.place.function
    return f"{site.op}, inside {function}," if function and function != site.op else site.op


def _affected(subject: Subject, site: Site, others: Iterable[Tensor] = ()) -> list[str]:
    """A fault in forward reaches every gradient."""
    own = subject.trainable if site.place.phase == FORWARD else site.parameters
    return subject.names_of([*own, *others])


def _wrong_result(subject: Subject, fault: Fault) -> Finding:
    site = fault.site
    message = f"{site.op} {fault.description}."
    message += f" {fault.calls} of its calls were wrong." if fault.calls > 1 else ""
    fix = _FUNCTION_FIX if site.op == site.place.function else _KERNEL_FIX
    if not fault.certain:
        fix = f"Nothing, if the Function is meant to do that. Otherwise: {fix}"
    severity, where = ERROR if fault.certain else WARNING, located(subject, site, False)
    return Finding("wrong_result", severity, message, fix, _affected(subject, site), **where)


def _non_finite_fix(arrival: Arrival) -> str:
    origin = arrival.origin
    assert origin is not None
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


def _non_finite(subject: Subject, evidence: Evidence, arrival: Arrival) -> Finding:
    origin, names = arrival.origin, subject.names_of(arrival.parameters)
    if origin is None:
        message = (
            f"NaN or Inf reached {arrival.reached} from code that the dispatcher does not see."
        )
        fix = "Check extensions, hooks and communication that write to these tensors directly."
        return Finding("non_finite", ERROR, message, fix, names)
    site, fault = origin.site, evidence.faults.get(origin.site.op)
    at_fault = fault is not None and fault.site is site
    verb = "was the first to read" if origin.given else "made"
    message = f"{caller(site)} {verb} the {origin.what} that reached {arrival.reached}."
    message += f" It {fault.description}." if fault and at_fault else f" {origin.remark}"
    if evidence.overflows >= MOST_OVERFLOWS:
        message += f" The GradScaler skipped {evidence.overflows} steps in a row."
    fix = _KERNEL_FIX if at_fault else _non_finite_fix(arrival)
    names = names or _affected(subject, site)
    return Finding(
        "non_finite", ERROR, message.strip(), fix, names, **located(subject, site, not at_fault)
    )


def _no_labels(subject: Subject, site: Site) -> Finding:
    message = "Every label of the batch is ignored, so the loss is 0 or NaN and nothing is learnt."
    fix = (
        "Check the masking of the labels, and whether truncation cuts every answer off. Raise the "
        "maximum length, or drop the examples that have no answer left."
    )
    names = subject.names_of(subject.trainable)
    return Finding("no_labels", ERROR, message, fix, names, **located(subject, site, False))


def _lacks_labels(evidence: Evidence) -> bool:
    """Another micro-batch's labels make up for it, unless its mean was 0 / 0."""
    site, arrival = evidence.unlabelled, evidence.arrival
    if site is None:
        return False
    origin = arrival.origin if arrival else None
    if evidence.saw_labels:
        return origin is not None and origin.site is site
    if origin is not None:
        return origin.site.order >= site.order
    return not site.op.startswith(("aten.ne.", "aten.eq.")) or not any(
        history.had_nonzero_gradient for history in evidence.histories.values()
    )


def find(subject: Subject, evidence: Evidence) -> list[tuple[Finding, Site | None]]:
    """In the order in which they happened. A NaN that follows from another finding is none."""
    arrival = evidence.arrival
    origin = arrival.origin.site if arrival and arrival.origin else None
    found: list[tuple[Finding, Site | None]] = [
        (_wrong_result(subject, fault), fault.site)
        for fault in evidence.faults.values()
        if fault.site is not origin
    ]
    if _lacks_labels(evidence):
        assert evidence.unlabelled is not None
        found.append((_no_labels(subject, evidence.unlabelled), evidence.unlabelled))
    found.sort(key=lambda pair: (pair[0].severity != ERROR, pair[1].order if pair[1] else 0))
    if arrival is None:
        return found
    first, site = found[0] if found else (None, None)
    came_first = site is not None and (origin is None or site.order <= origin.order)
    if first is None or first.severity != ERROR or not came_first:
        found.insert(0, (_non_finite(subject, evidence, arrival), origin))
    elif first.kind != "no_labels":
        first.message += f" Later, NaN or Inf reached {arrival.reached}."
    return found
