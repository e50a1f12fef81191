"""A trainable parameter gets no gradient at all.

Observes:  calls of `.detach()`, reentrant checkpoints, and custom Functions that give None.
Concludes: `no_gradient`, with the reason, for parameters whose `.grad` stayed None.
Excuses:   experts that got no token. A warning is all for a branch that only some batches use, a
           last layer or pooler whose output is dropped, a template beside its copies, layers that
           are in no optimizer either, and a step that takes its gradients with torch.func.
"""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from suregrad.doctor.checks import Check, Review
from suregrad.doctor.checks.shared import healthy
from suregrad.doctor.checks.shared.dataflow import Dataflow
from suregrad.doctor.checks.shared.review import FREEZE, grouped
from suregrad.doctor.checks.shared.spare_parts import SpareParts
from suregrad.doctor.report import BACKWARD, ERROR, FORWARD, WARNING, Finding
from suregrad.doctor.trace import places
from suregrad.doctor.trace.events import FunctionCall, OperationCall
from suregrad.doctor.trace.places import Site

# For each reason: what to say of the parameters, and the fix.
_REASONS = {
    "checkpoint": (
        "no gradient, because they are inside a reentrant checkpoint none of whose inputs "
        "requires grad, as behind a frozen embedding.",
        "Pass use_reentrant=False to checkpoint(); in transformers, "
        'gradient_checkpointing_kwargs={"use_reentrant": False}. Or call '
        "model.enable_input_require_grads().",
    ),
    "no_grad": (
        "no gradient, because they are used only while gradients are off.",
        f"Take their use out of torch.no_grad() or inference_mode(). {FREEZE}",
    ),
    "cut": (
        "no gradient, although forward uses them. What they compute does not reach the loss.",
        "Look for .data, .item(), torch.tensor(...), an integer dtype or an unused "
        f"output. {FREEZE}",
    ),
    "unused": (
        "no gradient, because forward never uses them.",
        f"Use them in forward. {FREEZE}",
    ),
    "optional": (
        "no gradient, because this batch does not use them.",
        f"Nothing, if other batches do. {FREEZE}",
    ),
    "dropped": (
        "no gradient, because the loss makes no use of what they compute.",
        f"If it should, add their output to the loss. {FREEZE}",
    ),
    "template": (
        "no gradient, because forward uses only the copies of this layer.",
        "If it is only their template, keep it in a local variable, and not in the model.",
    ),
}
_MAY_BE_MEANT = "optional", "dropped", "template"


@dataclass
class _Seen:
    flow: Dataflow = field(default_factory=Dataflow)
    detaches: dict[Site, list[Tensor]] = field(default_factory=dict)  # with what each cuts off
    given_none: dict[Tensor, Site] = field(default_factory=dict)  # by a custom Function's backward
    frozen_checkpoint: bool = False
    functional: bool = False  # gradients were taken without backward(), as torch.func takes them
    wrote_weights: bool = False


class _Reasons:
    """Why each parameter has no gradient: the call that cuts it off, or a key of _REASONS."""

    def __init__(self, review: Review, seen: _Seen) -> None:
        self._review, self._seen, self._forward = review, seen, review.trace.forward
        inventory, has_gradient = review.inventory, review.has_gradient
        self._as_used = SpareParts(inventory, has_gradient, self._forward.first_use)
        self._as_declared = SpareParts(inventory, has_gradient, inventory.parameters.values())
        self._routed = healthy.routed(review.idle, review.trace)
        # Blame the detach that cuts off the most. The others may be only for logging.
        by_size = sorted(seen.detaches.items(), key=lambda x: (len(x[1]), -x[0].order))
        self._detaches = {parameter: site for site, cut in by_size for parameter in cut}

    def of(self, parameter: Tensor) -> Site | str:
        forward, review = self._forward, self._review
        if parameter in forward.first_use and parameter not in forward.used_with_grad:
            return "checkpoint" if self._seen.frozen_checkpoint else "no_grad"
        if site := self._seen.given_none.get(parameter) or self._detaches.get(parameter):
            return site
        if parameter in forward.first_use:
            is_spare = self._as_used.is_last(parameter) or self._as_used.is_pooler(parameter)
            return "dropped" if is_spare and parameter in self._seen.flow.dropped else "cut"
        spare = self._as_declared
        if spare.is_template(parameter):
            return "template"
        if parameter in review.idle or healthy.is_optional(
            review.inventory, parameter, forward.modules
        ):
            return "optional"
        is_spare = spare.is_pooler(parameter) or spare.is_beside_used_parts(
            parameter, forward.modules
        )
        return "optional" if is_spare else "unused"

    def got_no_token(self, parameter: Tensor) -> bool:
        branch = self._review.idle.get(parameter)
        if branch is None or parameter not in self._forward.first_use:
            return parameter in self._routed
        # It ran. That fits only a model that runs all its experts and then picks some outputs.
        return branch.is_expert and self.of(parameter) in ("cut", "dropped")


def _without_backward(review: Review, seen: _Seen) -> Finding:
    names = review.inventory.names_of(review.inventory.trainable)
    if seen.functional and (seen.wrote_weights or not review.inventory.optimizers):
        message = (
            "The step takes its gradients with torch.func or torch.autograd.grad, and leaves none "
            "in .grad. Its operations were checked, but not whether each parameter learns."
        )
        fix = "Nothing. To have the parameters checked too, store each gradient in .grad."
        return Finding("no_gradient", WARNING, message, fix, names)
    message = "The step ran no backward pass, so no parameter got a gradient."
    fix = (
        "Call backward() on the loss and then the optimizer, or return the loss from a step that "
        "the doctor calls. The loss of a transformers model is None unless it is given labels."
    )
    return Finding("no_gradient", ERROR, message, fix, names)


def _add_finding(review: Review, reason: Site | str, group: list[Tensor], left_out: bool) -> None:
    trace = review.trace
    if reason == "cut" and review.root is not None and trace.operations.faults:
        review.blame_root(group, "no gradient")
        return
    if isinstance(reason, Site):
        what = f"no gradient, because {reason.op} cuts them off from the loss."
        fix, where = f"Let the gradient pass there. {FREEZE}", review.located(reason)
    else:
        place = trace.forward.first_use.get(group[0])
        what, fix = _REASONS[reason]
        where = {"source": places.describe_lines(place) if place else []}
    if left_out:
        what += " No optimizer holds them either, so they may be meant to stay as they are."
    is_meant = reason in _MAY_BE_MEANT or (left_out and reason != "checkpoint")
    review.add("no_gradient", group, what, fix, severity=WARNING if is_meant else ERROR, **where)


class NoGradient(Check):
    order = 50

    def __init__(self) -> None:
        self._seen = _Seen()

    def on_operation(self, call: OperationCall) -> None:
        place, inputs, seen, trace = call.place, call.inputs, self._seen, call.trace
        seen.flow.on_operation(call)
        seen.functional |= place.phase == BACKWARD and not trace.backward.passes
        if seen.functional and not seen.wrote_weights:
            written = (x for key, x in call.given.tensors() if key in call.about.written)
            seen.wrote_weights = any(
                trace.inventory.parameter_behind(x) is not None for x in written
            )
        if call.about.name != "detach" or place.phase != FORWARD or not place.lines:
            return
        # torch also detaches tensors for its own purposes, so look at the line of source.
        if inputs[0].requires_grad and "detach" in places.source_text(place.lines[0]):
            site = trace.new_site("aten.detach.default", place, inputs)
            seen.detaches[site] = places.leaves_from([inputs[0].grad_fn]) or list(inputs)

    def after_kernel(self, call: OperationCall) -> None:
        self._seen.flow.after_kernel(call)

    def on_checkpoint(self, needs_grad: bool) -> None:
        self._seen.frozen_checkpoint |= not needs_grad

    def after_function_backward(self, call: FunctionCall, gradients: Any, edges: Any) -> None:
        cut = [edge for gradient, edge in zip(gradients, edges, strict=True) if gradient is None]
        for leaf in places.leaves_from(cut):
            self._seen.given_none[leaf] = call.backward_site

    def conclude(self, review: Review) -> None:
        report, trainable = review.report, review.inventory.trainable
        if not trainable:
            message, fix = "The model has no trainable parameter.", "Unfreeze what should learn."
            if any(hasattr(model, "peft_config") for model in review.inventory.models):
                fix += " PEFT loads an adapter frozen, unless you pass is_trainable=True."
            severity = WARNING if self._seen.functional else ERROR  # torch.func needs no such flag
            report.findings.append(Finding("no_gradient", severity, message, fix))
        elif review.trained:
            report.verified["parameter"] = len(trainable)
        elif review.complete:
            report.findings.append(_without_backward(review, self._seen))
        gradients = review.gradients
        missing = [
            x for x in review.parameters if not (gradients[x].present or gradients[x].nonzero)
        ]
        if not missing:
            return
        reasons, left_out = _Reasons(review, self._seen), healthy.left_out(review.trace)
        no_token = grouped(missing, reasons.got_no_token)
        review.leave_unchecked(no_token[True], healthy.NOT_ROUTED)
        for reason, group in grouped(no_token[False], reasons.of).items():
            _add_finding(review, reason, group, left_out.issuperset(group))
