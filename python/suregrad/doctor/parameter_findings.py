"""Findings about parameters: no gradient, a gradient of zeros, no optimizer, a lost update."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

from torch import Tensor

from suregrad.distributed import world
from suregrad.doctor import branches, host, places, scan, updates
from suregrad.doctor.evidence import Evidence
from suregrad.doctor.numeric_findings import caller, located
from suregrad.doctor.places import BACKWARD, OPTIMIZER, Site
from suregrad.doctor.report import ERROR, WARNING, Finding, Report
from suregrad.doctor.subject import Subject, grouped, owner_of
from suregrad.text import counted, listed

_FREEZE = "If that is meant, freeze them with requires_grad_(False)."
# What to say of parameters without a gradient, and the fix.
_WHY_MISSING = {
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
        "no gradient, although forward uses them. What they compute does not reach the loss.",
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


def _why_unmoved(why: str, parameters: list[Tensor], rate: float | None) -> tuple[str, str]:
    if why == updates.CLEARED:
        return (
            "their gradient was cleared between backward and the optimizer's step.",
            "Call zero_grad() before backward or after the step, and check the clipping.",
        )
    if why == updates.UNSTEPPED:
        return (
            "they have a gradient, but optimizer.step() never ran.",
            "Call optimizer.step() after backward. The doctor does it only for a step() that "
            "returns its loss.",
        )
    what = f"a nonzero gradient left them unmoved, weight decay aside (learning rate {rate})."
    return what, updates.advice(parameters)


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
        branch, history = self._idle.get(parameter), self._evidence.history(parameter)
        if branch is None:
            return False
        if history.used_at is not None and not history.had_gradient:
            # It ran, so no router passed it over, unless all experts run and some are picked.
            return branch.is_named_expert and self._why_missing(parameter) == "cut"
        zeros = history.zeros
        routed = branch.is_named_expert or branches.has_router(
            self._subject, branch, self._evidence.routers
        )
        return routed or (zeros is not None and zeros.empty)

    def _bystanders(self, held: set[Tensor]) -> set[Tensor]:
        """Of the models, such as a teacher, that run beside the one that is being trained."""
        found: set[Tensor] = set()
        for model in self._subject.models:
            own = [x for x in model.parameters() if x.requires_grad]
            if not any(x in held or self._evidence.history(x).had_gradient for x in own):
                found.update(own)
        trains = any(x in held and self._is_alive(x) for x in self._subject.trainable)
        return found if trains and len(self._subject.models) > 1 else set()

    def run(self) -> None:
        held = {x for optimizer in self._subject.optimizers for _, x in grouped(optimizer)}
        bystanders = self._bystanders(held)
        self._leave_unchecked(list(bystanders), "their model has no gradient and no optimizer")
        trainable = [x for x in self._subject.trainable if x.numel() and x not in bystanders]
        dead = [x for x in trainable if not self._is_alive(x)]
        if self._evidence.arrival is not None:
            dead = [x for x in dead if not self._evidence.history(x).had_gradient]
        unrouted = set(filter(self._is_unrouted, dead))
        self._leave_unchecked(list(unrouted), "no token of this batch was routed to them")
        dead = [x for x in dead if x not in unrouted]
        self._review_missing([x for x in dead if not self._evidence.history(x).had_gradient])
        self._review_zeros([x for x in dead if self._evidence.history(x).had_gradient])
        self._review_optimizers(trainable, held)
        self._review_strangers(held)
        if self._root is None:
            alive = list(filter(self._is_alive, trainable))
            self._leave_unchecked(
                [x for x in alive if self._evidence.history(x).ended_at_zero],
                "their gradient had become zero by the last step; a Monitor tells if it stays so",
            )
            self._review_updates([x for x in alive if x in held])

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
        cuts = (cut for cut in evidence.detachments if any(x is parameter for x in cut[1]))
        if history.used_at is not None and not history.used_with_grad:
            return "checkpoint" if evidence.frozen_checkpoint else "no_grad"
        if history.dropped_by:
            return history.dropped_by
        # The one that cuts most off explains the others, which may be for logging or autograd's.
        if cut := max(cuts, key=lambda cut: len(cut[1]), default=None):
            return cut[0]
        if history.used_at is not None:
            return "cut"
        name = self._subject.name_of(parameter) or ""
        optional = parameter in self._idle or branches.is_optional(
            self._subject, name, evidence.ran
        )
        return "optional" if optional else "unused"

    def _review_missing(self, parameters: list[Tensor]) -> None:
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
                self._add("no_gradient", group, *_WHY_MISSING[why], severity, source=source)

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
        if not self._evidence.all_shards and any(map(self._is_alive, self._subject.trainable)):
            shards = list(filter(world.is_dtensor, parameters))
            self._leave_unchecked(shards, "this rank's shard of their gradient is zero")
            parameters = [x for x in parameters if not world.is_dtensor(x)]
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
            where = located(self._subject, zeros.site) if zeros else {}
            self._add("zero_gradient", group, what, fix, **where)

    # ---- Optimizers ------------------------------------------------------------------------------

    def _review_optimizers(self, trainable: list[Tensor], held: set[Tensor]) -> None:
        subject, history = self._subject, self._evidence.history
        if not subject.optimizers:
            self._report.unchecked.append("weight updates: no optimizer was given, and none ran")
            return
        # One that moves anyway has a master copy in the optimizer, or is updated by hand.
        missing = [x for x in trainable if x not in held and not history(x).moved]
        if any(self._is_alive(x) and x not in self._evidence.leaves for x in held):
            self._leave_unchecked(
                [x for x in missing if history(x).copied_into],
                "they are copied from master weights, which have not moved far enough to show",
            )
            missing = [x for x in missing if not history(x).copied_into]
        missing = [x for x in missing if history(x).had_gradient or history(x).used_with_grad]
        stale = [
            x
            for x in held
            if x.requires_grad and subject.name_of(x) is None and not history(x).had_gradient
        ]
        of_stale = (
            f"The optimizer holds {counted(len(stale), 'tensor')} that the model no longer has."
        )
        fix = "Build the optimizer after the last change to the model's layers, dtype or wrapping."
        if missing:
            what = "in no group of the optimizer, so never updated."
            what += f" {of_stale}" if stale else ""
            if not stale:
                fix = "Add them to a group, or build the optimizer after adding or unfreezing them."
            self._add("not_in_optimizer", missing, what, f"{fix} {_FREEZE}", phase=OPTIMIZER)
        elif stale:
            self._report.findings.append(
                Finding("not_in_optimizer", ERROR, of_stale, fix, phase=OPTIMIZER)
            )

    def _review_strangers(self, held: set[Tensor]) -> None:
        """Parameters that gather a gradient, but belong to neither the model nor an optimizer."""
        subject, evidence = self._subject, self._evidence
        if not subject.optimizers or evidence.communications:  # sharding makes such stand-ins
            return
        strangers = [
            (x, place)
            for x, history in evidence.histories.items()
            if (place := history.used_at) is not None and x in evidence.leaves
            if x not in held and subject.name_of(x) is None and x.grad is not None
        ]
        owners = [subject.first_name(place.modules) for _, place in strangers]
        for inside in (True, False):
            group = [at for at, owner in enumerate(owners) if (owner is not None) == inside]
            if not group:
                continue
            first, place = strangers[group[0]]
            message = (
                f"{counted(len(group), 'trainable parameter')} (the first has shape "
                f"{list(first.shape)}): used {'in forward' if inside else 'by the loss'}, but in "
                "neither model.parameters() nor the optimizer, so never updated."
            )
            fix = (
                "Keep layers in an nn.ModuleList or nn.ModuleDict, not in a plain list or dict, "
                "and create them in __init__."
                if inside
                else "Add them to the optimizer."
            )
            severity = ERROR if inside else WARNING
            finding = Finding("not_in_optimizer", severity, message, f"{fix} {_FREEZE}")
            finding.module, finding.phase = owners[group[0]], OPTIMIZER
            finding.source = places.describe_lines(place)
            self._report.findings.append(finding)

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
        self._leave_unchecked(
            groups.pop(updates.REPLACED, []), "their gradient was zero whenever their optimizer ran"
        )
        lost = sum(x.numel() for group in groups.values() for x in group)
        severity = ERROR if 2 * lost > sum(x.numel() for x in parameters) else WARNING
        if severity == WARNING and self._review_rounding(parameters):
            groups[updates.ROUNDED] = [x for x in groups[updates.ROUNDED] if x.element_size() > 2]
        for why, group in groups.items():
            if not group:
                continue
            what, fix = _why_unmoved(why, group, history(group[0]).rate)
            self._add("update_lost", group, what, fix, severity, phase=OPTIMIZER)

    def _review_rounding(self, parameters: list[Tensor]) -> bool:
        """Reports 16-bit parameters that move only in the few elements that are close to zero."""
        history = self._evidence.history
        halves = [
            x
            for x in parameters
            if x.element_size() <= 2 and history(x).unmoved_because == updates.ROUNDED
        ]
        total = sum(x.numel() for x in halves)
        moved = sum(x.numel() * history(x).share_moved for x in halves)
        if moved >= updates.FEW * total or not moved:
            return False
        what = (
            f"a step moved only about {100 * moved / total:.1f}% of their elements, and left the "
            f"rest as they were (learning rate {history(halves[0]).rate})."
        )
        # Stochastic rounding, Kahan summation and master weights look the same over a few steps.
        self._add("update_lost", halves, what, updates.advice(halves), WARNING, phase=OPTIMIZER)
        return True
