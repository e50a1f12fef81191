"""A nonzero gradient does not move its parameter.

Observes:  a sample of each parameter's elements, before and after the optimizer's step.
Concludes: `update_lost`, if they moved by no more than weight decay. A Monitor waits for `patience`
           checks in a row, and raises `non_finite` if the step made a sampled weight NaN or Inf.
Excuses:   a low learning rate, and a gradient that is only rounding noise. It is a warning while
           most of the weights do move.
"""

import math
from collections import Counter

from torch import Tensor

from suregrad.doctor.checks import Check, MonitoredStep, Review
from suregrad.doctor.checks.shared import healthy
from suregrad.doctor.checks.shared.monitored import DIAGNOSE
from suregrad.doctor.checks.shared.review import grouped
from suregrad.doctor.report import ERROR, OPTIMIZER, WARNING
from suregrad.doctor.trace.optimizer import Update, WeightSample, is_rate_low

# If a step moves less than this share of the 16-bit weights, rounding is taking most of it.
_FEW = 0.1
# At each check a Monitor samples this share of the parameters, in turn, up to a limit.
_SHARE_SAMPLED, _MOST_SAMPLES = 1 / 4, 8

_UNCHECKED = {
    Update.LOW_RATE: "they did not move, but their learning rate is 0 or still warming up",
    Update.UNSEEN: "their weights cannot be read, so their updates were not seen",
    Update.REPLACED: "their gradient was zero whenever their optimizer ran",
}
# What to say of the parameters, and the fix.
_REASONS = {
    Update.CLEARED: (
        "their gradient was cleared between backward and the optimizer's step.",
        "Call zero_grad() before backward or after the step, and check the clipping.",
    ),
    Update.NOT_STEPPED: (
        "they have a gradient, but optimizer.step() never ran.",
        "Call optimizer.step() after backward. The doctor does it only for a step() that returns "
        "its loss.",
    ),
}


def _rounding_fix(parameters: list[Tensor]) -> str:
    if any(parameter.element_size() < 4 for parameter in parameters):
        return (
            "The updates are too small for 16-bit weights to show. Keep these parameters in "
            "float32 and use torch.autocast, or use an optimizer with master weights or stochastic "
            "rounding."
        )
    return (
        "The updates are too small to change the weights. Check the learning rate and the loss's "
        "scale."
    )


def _warn_of_rounding(review: Review, parameters: list[Tensor]) -> bool:
    """Reports 16-bit parameters that move only in the few elements that are close to zero."""
    updates = review.updates
    stepped = [x for x in parameters if updates[x].update == Update.STEPPED]
    halves = [x for x in stepped if x.element_size() <= 2]
    total = sum(x.numel() for x in halves)
    moved = sum(x.numel() * updates[x].share_moved for x in halves)
    if moved >= _FEW * total or not moved:
        return False
    what = (
        f"a step moved only about {100 * moved / total:.1f}% of their elements, and left the "
        f"rest as they were (learning rate {updates[halves[0]].rate})."
    )
    # Stochastic rounding, Kahan summation and master weights look the same over a few steps.
    review.add(
        "update_lost", halves, what, _rounding_fix(halves), severity=WARNING, phase=OPTIMIZER
    )
    return True


class UpdateLost(Check):
    order = 90

    def __init__(self) -> None:
        self._expected: list[Tensor] = []  # the parameters that the monitored step should move
        self._samples: dict[Tensor, WeightSample] = {}
        self._unmoved: Counter[Tensor] = Counter()  # checks in a row

    def conclude(self, review: Review) -> None:
        if review.root is not None:
            return
        updates, optimized = review.updates, review.inventory.optimized
        trained = [x for x in review.parameters if review.has_gradient(x) and x in optimized]
        expected = healthy.above_noise({x: review.gradients[x].size for x in trained})
        groups = grouped([x for x in expected if not updates[x].moved], lambda x: updates[x].update)
        for update, why in _UNCHECKED.items():
            review.leave_unchecked(groups.pop(update, []), why)
        lost = [x for group in groups.values() for x in group]
        severity = ERROR if healthy.is_most(lost, trained) else WARNING
        if severity == WARNING and _warn_of_rounding(review, trained):
            groups[Update.STEPPED] = [x for x in groups[Update.STEPPED] if x.element_size() > 2]
        for update, group in groups.items():
            rate = updates[group[0]].rate if group else None
            what = (
                f"a nonzero gradient left them unmoved, weight decay aside (learning rate {rate})."
            )
            what, fix = _REASONS.get(update, (what, _rounding_fix(group)))
            review.add("update_lost", group, what, fix, severity=severity, phase=OPTIMIZER)

    def monitor_gradients(self, step: MonitoredStep) -> None:
        """Samples a few parameters in turn, or all of them while one is failing to move."""
        above_noise = healthy.above_noise(step.local_sizes)
        self._expected = chosen = [x for x in above_noise if not is_rate_low(step.groups[x])]
        if chosen and step.warned.issuperset(self._unmoved):
            count = min(math.ceil(len(chosen) * _SHARE_SAMPLED), _MOST_SAMPLES)
            start = step.checks * count % len(chosen)
            chosen = (chosen + chosen)[start : start + count]
        possible = filter(WeightSample.is_possible, chosen)
        self._samples = {x: WeightSample(x, step.groups[x]) for x in possible}

    def monitor_weights(self, step: MonitoredStep) -> None:
        if not (movements := {x: sample.movement() for x, sample in self._samples.items()}):
            return
        if non_finite := [x for x, movement in movements.items() if not movement.finite]:
            what = "became NaN or Inf in the optimizer, from a finite gradient."
            step.stop(step.finding("non_finite", non_finite, what, DIAGNOSE, OPTIMIZER))
        for parameter, movement in movements.items():
            self._unmoved[parameter] = 0 if movement.share else self._unmoved[parameter] + 1
        self._unmoved = Counter({x: self._unmoved[x] for x in self._expected if self._unmoved[x]})
        if not (overdue := [x for x, checks in self._unmoved.items() if checks >= step.patience]):
            return
        most = healthy.is_most(self._unmoved, self._expected)
        lost = list(self._unmoved) if most else overdue
        if most and len(movements) < len(self._expected):
            step.warned -= set(lost)  # so that the next check samples every parameter
        elif most or not step.warned.issuperset(lost):
            what = "had a nonzero gradient, but did not move, weight decay aside."
            finding = step.finding("update_lost", lost, what, _rounding_fix(lost), OPTIMIZER)
            if most:
                step.stop(finding)
            step.warn(finding, lost)
