"""A gradient dies during training. Only a Monitor sees enough steps to tell.

Observes:  which gradients are zero or None at each checked step.
Concludes: `zero_gradient` or `no_gradient`, after `patience` checks in a row.
Excuses:   a gradient that has always been zero while a trained weight is still all zeros, as with
           LoRA in a warm-up. Idle experts, dropped layers and optional branches give one warning.
           So do a bias that cancels, and a pooler, template or last layer that never had one.
           A step that the user has excused does not count.
"""

from collections import Counter

from torch import Tensor

from suregrad._core.text import counted
from suregrad.doctor import host
from suregrad.doctor.checks import Check, MonitoredStep, Review
from suregrad.doctor.checks.shared import healthy
from suregrad.doctor.checks.shared.monitored import DIAGNOSE, largest
from suregrad.doctor.checks.shared.spare_parts import SpareParts
from suregrad.doctor.report import Finding
from suregrad.doctor.trace.inventory import ancestors

_FIX = f"{DIAGNOSE} If they are not meant to train, freeze them with requires_grad_(False)."


def _findings(step: MonitoredStep, parameters: list[Tensor], fix: str) -> list[Finding]:
    since = f"for {counted(step.patience, 'check')} in a row."
    kinds = [
        ("zero_gradient", "a gradient of exactly zero", [x for x in parameters if x in step.sizes]),
        ("no_gradient", "no gradient", [x for x in parameters if x not in step.sizes]),
    ]
    return [step.finding(kind, x, f"had {what} {since}", fix) for kind, what, x in kinds if x]


class DeadGradient(Check):
    order = 80

    def __init__(self) -> None:
        self._dead: Counter[Tensor] = Counter()  # checks in a row with no nonzero gradient
        self._had_gradient: set[Tensor] = set()
        self._came_back: set[Tensor] = set()  # had one again after a gap, as under LayerDrop

    def conclude(self, review: Review) -> None:
        if review.root is None:
            trained = filter(review.has_gradient, review.parameters)
            why = "their gradient had become zero by the last step; a Monitor tells if it stays so"
            review.leave_unchecked([x for x in trained if review.gradients[x].ended_at_zero], why)

    def monitor_gradients(self, step: MonitoredStep) -> None:
        if step.is_excused:
            return
        nonzero = set(step.nonzero)
        self._came_back |= nonzero & self._had_gradient & self._dead.keys()
        self._had_gradient |= nonzero
        dead = [x for x in step.groups if x not in nonzero and x.numel()]
        self._dead = Counter({x: self._dead[x] + 1 for x in dead})
        overdue = [x for x in dead if self._dead[x] >= step.patience]
        if not overdue or (nonzero and step.warned.issuperset(overdue)):
            return
        always_zero = [x for x in overdue if x not in self._had_gradient and x.grad is not None]
        if always_zero and 0 in largest({x: host.local(x) for x in step.nonzero}).values():
            self._dead.subtract(dict.fromkeys(always_zero, step.patience))
            overdue = [x for x in overdue if self._dead[x] >= step.patience]
        excused = self._excused(step, overdue)
        if findings := _findings(step, [x for x in overdue if x not in excused], _FIX):
            step.stop(*findings)
        new, fix = (
            list(excused - step.warned),
            "Nothing, if these batches are not meant to use them.",
        )
        for finding in _findings(step, new, fix):
            step.warn(finding, new)

    def _excused(self, step: MonitoredStep, dead: list[Tensor]) -> set[Tensor]:
        inventory = step.inventory
        has_gradient = set(step.nonzero).__contains__
        idle = healthy.idle_branches(inventory, has_gradient)
        spare = SpareParts(inventory, has_gradient, inventory.parameters.values())
        zero = [x for x in self._dead if x.grad is not None]
        biases = healthy.lone_biases(inventory, zero) if step.nonzero else set()
        is_minor = not healthy.is_most(dead, step.groups)
        # Nothing is traced, so the modules that ran are told from the gradients.
        names = {each for name in inventory.names_of(step.nonzero) for each in ancestors(name)}
        ran = {module for name, module in inventory.modules.items() if name in names}

        def is_excused(x: Tensor) -> bool:
            if x in idle and (idle[x].is_expert or not idle[x].is_leading or x in self._came_back):
                return True
            if x.grad is not None or x in self._had_gradient:
                return x in biases
            # Whether a last layer's output is dropped or cut off cannot be seen from here.
            is_spare = spare.is_pooler(x) or spare.is_template(x) or (is_minor and spare.is_last(x))
            return is_spare or healthy.is_optional(inventory, x, ran)

        return set(filter(is_excused, dead))
