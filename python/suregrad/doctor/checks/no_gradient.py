"""A trainable parameter gets no gradient at all.

Observes:  calls of `.detach()`, reentrant checkpoints, and custom Functions that give None.
Concludes: `no_gradient`, with the reason, for parameters whose `.grad` stayed None.
Excuses:   experts that got no token. A branch that only some batches use is a warning.
"""

from typing import Any

from torch import Tensor

from suregrad.doctor.checks import Check, Review
from suregrad.doctor.checks.shared import healthy
from suregrad.doctor.checks.shared.review import FREEZE, grouped
from suregrad.doctor.report import ERROR, FORWARD, WARNING, Finding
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
}


class NoGradient(Check):
    order = 50

    def __init__(self) -> None:
        self._detaches: dict[Site, list[Tensor]] = {}  # with the parameters that each cuts off
        self._given_none: dict[Tensor, Site] = {}  # by a custom Function's backward
        self._frozen_checkpoint = False

    def on_operation(self, call: OperationCall) -> None:
        place, inputs = call.place, call.inputs
        if call.about.name != "detach" or place.phase != FORWARD or not place.lines:
            return
        # torch also detaches tensors for its own purposes, so look at the line of source.
        if inputs[0].requires_grad and "detach" in places.source_text(place.lines[0]):
            site = call.trace.new_site("aten.detach.default", place, inputs)
            self._detaches[site] = places.leaves_from([inputs[0].grad_fn]) or list(inputs)

    def on_checkpoint(self, needs_grad: bool) -> None:
        self._frozen_checkpoint |= not needs_grad

    def after_function_backward(self, call: FunctionCall, gradients: Any, edges: Any) -> None:
        cut = [edge for gradient, edge in zip(gradients, edges, strict=True) if gradient is None]
        for leaf in places.leaves_from(cut):
            self._given_none[leaf] = call.backward_site

    def _reason(self, review: Review, parameter: Tensor) -> Site | str:
        """The call that cuts the parameter off, or else a key of _REASONS."""
        trace = review.trace
        if parameter in trace.forward.first_use and parameter not in trace.forward.used_with_grad:
            return "checkpoint" if self._frozen_checkpoint else "no_grad"
        if parameter in self._given_none:
            return self._given_none[parameter]
        # Blame the detach that cuts off the most. The others may be only for logging.
        detaches = [x for x, cut in self._detaches.items() if any(y is parameter for y in cut)]
        if detaches:
            return max(detaches, key=lambda site: len(self._detaches[site]))
        if parameter in trace.forward.first_use:
            return "cut"
        optional = healthy.is_optional(review.inventory, parameter, trace.forward.modules)
        return "optional" if optional or parameter in review.idle else "unused"

    def _got_no_token(self, review: Review, parameter: Tensor) -> bool:
        branch = review.idle.get(parameter)
        if branch is None or parameter not in review.trace.forward.first_use:
            return healthy.is_routed(branch, review.trace)
        # It ran. That fits only a model that runs all its experts and then picks some outputs.
        return branch.is_expert and self._reason(review, parameter) == "cut"

    def conclude(self, review: Review) -> None:
        trace, report, trainable = review.trace, review.report, review.inventory.trainable
        if not trainable:
            message, fix = "The model has no trainable parameter.", "Unfreeze what should learn."
            report.findings.append(Finding("no_gradient", ERROR, message, fix))
        elif review.trained:
            report.verified["parameter"] = len(trainable)
        elif review.complete:
            message = "The step ran no backward pass, so no parameter got a gradient."
            fix = "Return the loss from the step, or call backward() and the optimizer in it."
            names = review.inventory.names_of(trainable)
            report.findings.append(Finding("no_gradient", ERROR, message, fix, names))
        gradients = review.gradients
        missing = [
            x for x in review.parameters if not (gradients[x].present or gradients[x].nonzero)
        ]
        no_token = grouped(missing, lambda x: self._got_no_token(review, x))
        review.leave_unchecked(no_token[True], healthy.NOT_ROUTED)
        for reason, group in grouped(no_token[False], lambda x: self._reason(review, x)).items():
            if reason == "cut" and review.root is not None and trace.operations.faults:
                review.blame_root(group, "no gradient")
            elif isinstance(reason, Site):
                what = f"no gradient, because {reason.op} cuts them off from the loss."
                fix = f"Let the gradient pass there. {FREEZE}"
                review.add("no_gradient", group, what, fix, **review.located(reason))
            else:
                place = trace.forward.first_use.get(group[0])
                source = places.describe_lines(place) if place else []
                severity = WARNING if reason == "optional" else ERROR
                review.add(
                    "no_gradient", group, *_REASONS[reason], severity=severity, source=source
                )
