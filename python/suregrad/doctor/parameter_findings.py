"""Findings about parameters: no gradient, a gradient of zeros, no optimizer, a lost update."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

from torch import Tensor

from suregrad.doctor import branches, host, places, scan, updates
from suregrad.doctor.evidence import Evidence
from suregrad.doctor.numeric_findings import caller, located
from suregrad.doctor.places import BACKWARD, OPTIMIZER, Site
from suregrad.doctor.report import ERROR, WARNING, Finding, Report
from suregrad.doctor.subject import Subject, grouped, owner_of
from suregrad.text import counted, listed

_FREEZE = "If that is meant, freeze them with requires_grad_(False)."


def _grouped_by(pairs: Iterable[tuple[Hashable, Tensor]]) -> dict[Any, list[Tensor]]:
    groups = defaultdict(list)
    for key, parameter in pairs:
        groups[key].append(parameter)
    return groups


class ParameterReview:
    """Adds to a report that holds the findings about operations already."""

    def __init__(
        self, subject: Subject, evidence: Evidence, report: Report, root: Site | None
    ) -> None:
        self._subject, self._evidence, self._report = subject, evidence, report
        self._root = root  # of the first of those findings, if it is an error
        self._idle = branches.idle_branches(subject, self._is_alive)

    def _is_alive(self, parameter: Tensor) -> bool:
        return self._evidence.history(parameter).had_nonzero_gradient

    def _add(
        self,
        kind: str,
        parameters: Sequence[Tensor],
        what: str,
        fix: str,
        severity: str = ERROR,
        **where: Any,
    ) -> None:
        names = self._subject.names_of(parameters)
        message = f"{counted(len(parameters), 'trainable parameter')}: {what}"
        where = {"phase": BACKWARD, "module": owner_of(names), **where}
        self._report.findings.append(Finding(kind, severity, message, fix, names, **where))

    def _leave_unchecked(self, parameters: Sequence[Tensor], why: str) -> None:
        if parameters:
            self._report.unchecked.append(f"{listed(self._subject.names_of(parameters), 2)}: {why}")

    def _is_unrouted(self, parameter: Tensor) -> bool:
        branch, zeros = self._idle.get(parameter), self._evidence.history(parameter).zeros
        if branch is None:
            return False
        routed = branch.is_named_expert or branches.has_router(
            self._subject, branch, self._evidence.routers
        )
        return routed or (zeros is not None and zeros.empty)

    def run(self) -> None:
        dead = [x for x in self._subject.trainable if not self._is_alive(x)]
        if self._evidence.arrival is not None:
            dead = [x for x in dead if not self._evidence.history(x).had_gradient]
        unrouted = set(filter(self._is_unrouted, dead))
        self._leave_unchecked(list(unrouted), "no token of this batch was routed to them")
        dead = [x for x in dead if x not in unrouted]
        self._review_missing([x for x in dead if not self._evidence.history(x).had_gradient])
        self._review_zeros([x for x in dead if self._evidence.history(x).had_gradient])
        held = self._review_optimizers()
        if self._root is None:
            self._review_updates(
                [x for x in self._subject.trainable if x in held and self._is_alive(x)]
            )

    def _blame_root(self, parameters: Sequence[Tensor], consequence: str) -> None:
        root = self._report.findings[0]
        if parameters and root.kind != "no_labels":
            root.message += (
                f" As a result, {counted(len(parameters), 'parameter')} had {consequence}."
            )
            named = {*root.parameters, *self._subject.names_of(parameters)}
            root.parameters = [name for name in self._subject.parameters if name in named]

    # ---- Gradients -------------------------------------------------------------------------------

    def _why_missing(self, parameter: Tensor) -> Hashable:
        evidence, history = self._evidence, self._evidence.history(parameter)
        cuts = (
            site for site, behind in evidence.detachments if any(x is parameter for x in behind)
        )
        if history.used_at is not None and not history.used_with_grad:
            return "checkpoint" if evidence.frozen_checkpoint else "no_grad"
        if site := history.dropped_by or next(cuts, None):
            return site
        if history.used_at is not None:
            return "cut"
        name = self._subject.name_of(parameter) or ""
        optional = parameter in self._idle or branches.is_optional(
            self._subject, name, evidence.ran
        )
        return "optional" if optional else "unused"

    def _review_missing(self, parameters: list[Tensor]) -> None:
        explanations = {
            "checkpoint": (
                "no gradient, because they are inside a reentrant checkpoint none of whose inputs "
                "requires grad, as behind a frozen embedding.",
                "Pass use_reentrant=False to checkpoint(); in transformers, "
                'gradient_checkpointing_kwargs={"use_reentrant": False}. Or call '
                "model.enable_input_require_grads().",
            ),
            "no_grad": (
                "no gradient, because they are used only while gradients are off.",
                f"Take their use out of torch.no_grad() or inference_mode(). {_FREEZE}",
            ),
            "cut": (
                "no gradient, although forward uses them. What they compute does not reach "
                "the loss.",
                "Look for .data, .item(), torch.tensor(...), an integer dtype or an unused "
                f"output. {_FREEZE}",
            ),
            "unused": (
                "no gradient, because forward never uses them.",
                f"Use them in forward. {_FREEZE}",
            ),
            "optional": (
                "no gradient, because this batch does not use them.",
                f"Nothing, if other batches do. {_FREEZE}",
            ),
        }
        for why, group in _grouped_by((self._why_missing(x), x) for x in parameters).items():
            if why == "cut" and self._root is not None and self._evidence.faults:
                self._blame_root(group, "no gradient")
            elif isinstance(why, Site):
                what = f"no gradient, because {why.op} cuts them off from the loss."
                fix = f"Let the gradient pass there. {_FREEZE}"
                self._add("no_gradient", group, what, fix, **located(self._subject, why))
            else:
                used_at = self._evidence.history(group[0]).used_at
                source = places.describe_lines(used_at) if used_at else []
                severity = WARNING if why == "optional" else ERROR
                self._add("no_gradient", group, *explanations[why], severity, source=source)

    def _waiting(self, parameters: list[Tensor]) -> set[Tensor]:
        """Those whose gradient is zero only because of a zero parameter that will move (LoRA)."""
        moving = set(filter(self._is_alive, self._subject.trainable))
        causes = {x: self._evidence.history(x).zeros for x in parameters}
        if self._evidence.communications and any(scan.scan(host.local(x)).all_zero for x in moving):
            return set(parameters)  # marks do not survive communication
        while (
            found := {x for x, zeros in causes.items() if zeros and zeros.waits_for & moving}
            - moving
        ):
            moving |= found
        return moving & causes.keys()

    def _review_zeros(self, parameters: list[Tensor]) -> None:
        waiting = self._waiting(parameters) - set(self._root.parameters if self._root else ())
        self._leave_unchecked(
            list(waiting), "their gradient is zero until a parameter that starts at zero has moved"
        )
        causes = {x: self._evidence.history(x).zeros for x in parameters if x not in waiting}
        if self._root is not None and self._root.place.phase != OPTIMIZER:
            self._blame_root(list(causes), "a gradient of zeros")
            return
        groups = _grouped_by(
            (zeros and (zeros.site.op, zeros.site.place.lines), x) for x, zeros in causes.items()
        )
        for group in groups.values():
            zeros, what = causes[group[0]], "the gradient is exactly zero."
            fix = (
                "Check what zeroes it there: a factor or a mask of zeros, units that are all dead, "
                f"weights that all start at zero, rounding, or underflow in float16. {_FREEZE}"
            )
            if zeros is not None:
                what += f" The zeros come from {caller(zeros.site).rstrip(',')}."
            self._add(
                "zero_gradient",
                group,
                what,
                fix,
                **located(self._subject, zeros.site) if zeros else {},
            )

    # ---- Optimizers ------------------------------------------------------------------------------

    def _review_optimizers(self) -> set[Tensor]:
        """Returns the parameters that some optimizer holds."""
        subject, history = self._subject, self._evidence.history
        held = {x for optimizer in subject.optimizers for _, x in grouped(optimizer)}
        if not subject.optimizers:
            self._report.unchecked.append("weight updates: no optimizer was given, and none ran")
            return held
        # One that moves anyway has a master copy in the optimizer, or is updated by hand.
        missing = [x for x in subject.trainable if x not in held and not history(x).moved]
        missing = [x for x in missing if history(x).had_gradient or history(x).used_with_grad]
        stale = [
            x
            for x in held
            if x.requires_grad and subject.name_of(x) is None and not history(x).had_gradient
        ]
        what = f"The optimizer holds {counted(len(stale), 'tensor')} that the model no longer has."
        fix = "Build the optimizer after the last change to the model's layers, dtype or wrapping."
        if missing:
            what = f"in no group of the optimizer, so never updated. {what * bool(stale)}".strip()
            self._add("not_in_optimizer", missing, what, f"{fix} {_FREEZE}", phase=OPTIMIZER)
        elif stale:
            self._report.findings.append(
                Finding("not_in_optimizer", ERROR, what, fix, phase=OPTIMIZER)
            )
        return held

    def _review_updates(self, parameters: list[Tensor]) -> None:
        history = self._evidence.history
        loudest = max((history(x).gradient_size for x in parameters), default=0.0)
        unmoved = [
            x
            for x in parameters
            if not history(x).moved and history(x).gradient_size > updates.NOISE * loudest
        ]
        groups = _grouped_by((history(x).unmoved_because, x) for x in unmoved)
        slow = groups.pop(updates.RATE_LOW, [])
        self._leave_unchecked(
            slow, "they did not move, but their learning rate is 0 or still warming up"
        )
        self._leave_unchecked(
            groups.pop("", []), "their weights cannot be read, so their updates were not seen"
        )
        lost = sum(x.numel() for group in groups.values() for x in group)
        severity = ERROR if 2 * lost > sum(x.numel() for x in parameters) else WARNING
        for why, group in groups.items():
            what, fix = {
                updates.ROUNDED: (
                    "a nonzero gradient left them unmoved, weight decay aside (learning rate "
                    f"{history(group[0]).rate}).",
                    updates.advice(group),
                ),
                updates.CLEARED: (
                    "their gradient was cleared between backward and the optimizer's step.",
                    "Call zero_grad() before backward or after the step, and check the clipping.",
                ),
                updates.UNSTEPPED: (
                    "they have a gradient, but optimizer.step() never ran.",
                    "A step that returns None must call optimizer.step() itself. Or return "
                    "the loss.",
                ),
            }[why]
            self._add("update_lost", group, what, fix, severity, phase=OPTIMIZER)
