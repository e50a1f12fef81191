"""A nonzero gradient does not move its parameter.

Observes:  a sample of each parameter's elements, before and after the optimizer's step.
Concludes: `update_lost`, if they moved by no more than weight decay. A Monitor waits for `patience`
           checks in a row, and raises `non_finite` if the step made a sampled weight NaN or Inf.
           During a warm-up, 16-bit weights are judged by the update that the peak rate will give.
Excuses:   a low learning rate, and a gradient that is only rounding noise. It is a warning while
           most of the weights do move, and in a warm-up of an optimizer that is not torch's own.
"""

import math
from collections import Counter

from torch import Tensor
from torch.optim import Optimizer

from suregrad._core import torch_private
from suregrad.doctor.checks import Check, MonitoredStep, Review
from suregrad.doctor.checks.shared import healthy
from suregrad.doctor.checks.shared.forecast import Forecaster
from suregrad.doctor.checks.shared.monitored import DIAGNOSE
from suregrad.doctor.checks.shared.review import grouped
from suregrad.doctor.report import ERROR, OPTIMIZER, WARNING
from suregrad.doctor.trace.inventory import groups_of
from suregrad.doctor.trace.optimizer import (
    Forecast,
    Update,
    UpdateHistory,
    WeightSample,
    is_rate_low,
    learning_rate,
)
from suregrad.doctor.trace.record import Trace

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
        "Call optimizer.step() after backward, and zero_grad() only after that. The doctor calls "
        "the optimizer only for a step() that returns its loss.",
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


def _is_certain(forecast: Forecast | None) -> bool:
    return forecast is None or forecast.is_certain


def _at_peak(history: UpdateHistory) -> UpdateHistory:
    """The history as it will be once a warm-up is over."""
    forecast = history.forecast
    if forecast is None:
        return history
    moves_more = history.update == Update.STEPPED and forecast.share > history.share_moved
    if not (moves_more or history.update == Update.LOW_RATE):
        return history
    share = max(history.share_moved, forecast.share)
    return UpdateHistory(Update.STEPPED, forecast.rate, history.moved or share > 0, share, forecast)


def _rate(history: UpdateHistory | Forecast) -> str:
    forecast = history if isinstance(history, Forecast) else history.forecast
    if forecast is None or forecast.rate != history.rate:
        return f"learning rate {history.rate}"
    return f"worked out for the warm-up's peak learning rate of {forecast.rate:g}"


def _warn_of_rounding(review: Review, updates: dict[Tensor, UpdateHistory]) -> bool:
    """Reports 16-bit parameters that move only in the few elements that are close to zero."""
    stepped = [x for x in updates if updates[x].update == Update.STEPPED]
    halves = [x for x in stepped if x.element_size() <= 2]
    total = sum(x.numel() for x in halves)
    moved = sum(x.numel() * updates[x].share_moved for x in halves)
    if moved >= _FEW * total or not moved:
        return False
    what = (
        f"a step moved only about {100 * moved / total:.1f}% of their elements, and left the "
        f"rest as they were ({_rate(updates[halves[0]])})."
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
        self._forecaster = Forecaster()
        self._forecasts: dict[Tensor, Forecast] = {}  # for the monitored step
        self._highest: dict[int, float] = {}  # each group's learning rate so far, by its id

    def before_optimizer_step(self, trace: Trace, optimizer: Optimizer) -> None:
        groups, gradients = groups_of(optimizer), trace.backward.gradients
        self._forecaster.note_zero_gradients([x for x in groups if not gradients[x].nonzero])
        with torch_private.unobserved():
            for parameter, group in groups.items():
                history = trace.optimizer.updates[parameter]
                forecast = self._forecaster.forecast(optimizer, parameter, group)
                history.add_forecast(forecast)

    def conclude(self, review: Review) -> None:
        if review.root is not None:
            return
        optimized = review.inventory.optimized
        trained = [x for x in review.parameters if review.has_gradient(x) and x in optimized]
        updates = {x: _at_peak(review.updates[x]) for x in trained}
        expected = healthy.above_noise({x: review.gradients[x].size for x in trained})
        groups = grouped([x for x in expected if not updates[x].moved], lambda x: updates[x].update)
        for update, why in _UNCHECKED.items():
            review.leave_unchecked(groups.pop(update, []), why)
        lost = [x for group in groups.values() for x in group]
        certain = [
            x for x in lost if updates[x] is review.updates[x] or _is_certain(updates[x].forecast)
        ]
        severity = ERROR if healthy.is_most(certain, trained) else WARNING
        if severity == WARNING and _warn_of_rounding(review, updates):
            groups[Update.STEPPED] = [x for x in groups[Update.STEPPED] if x.element_size() > 2]
        for update, group in groups.items():
            rate = _rate(updates[group[0]]) if group else None
            what = f"a nonzero gradient left them unmoved, weight decay aside ({rate})."
            what, fix = _REASONS.get(update, (what, _rounding_fix(group)))
            review.add("update_lost", group, what, fix, severity=severity, phase=OPTIMIZER)

    def _warming_up(self, optimizer: Optimizer) -> set[int]:
        """The ids of the groups whose learning rate is rising, or has not left 0 yet."""
        found = set()
        for group in optimizer.param_groups:
            rate, highest = learning_rate(group) or 0.0, self._highest.get(id(group), 0.0)
            if rate > highest or rate == highest == 0:
                self._highest[id(group)] = rate
                found.add(id(group))
        return found

    def monitor_gradients(self, step: MonitoredStep) -> None:
        """Samples a few parameters in turn, or all of them while one is failing to move."""
        above_noise = healthy.above_noise(step.local_sizes)
        (optimizer,) = step.inventory.optimizers
        warming_up = self._warming_up(optimizer)
        self._forecaster.note_zero_gradients([x for x, size in step.sizes.items() if not size])

        def can_be_judged(x: Tensor) -> bool:
            group = step.groups[x]
            if not is_rate_low(group):
                return True
            return id(group) in warming_up and self._forecaster.applies(optimizer, x, group)

        self._expected = chosen = list(filter(can_be_judged, above_noise))
        if chosen and step.warned.issuperset(self._unmoved):
            count = min(math.ceil(len(chosen) * _SHARE_SAMPLED), _MOST_SAMPLES)
            start = step.checks * count % len(chosen)
            chosen = (chosen + chosen)[start : start + count]
        possible = filter(WeightSample.is_possible, chosen)
        self._samples = {x: WeightSample(x, step.groups[x]) for x in possible}
        forecasts = {x: self._forecaster.forecast(optimizer, x, step.groups[x]) for x in chosen}
        self._forecasts = {x: each for x, each in forecasts.items() if each is not None}

    def monitor_weights(self, step: MonitoredStep) -> None:
        if not (movements := {x: sample.movement() for x, sample in self._samples.items()}):
            return
        if non_finite := [x for x, movement in movements.items() if not movement.finite]:
            what = "became NaN or Inf in the optimizer, from a finite gradient."
            step.stop(step.finding("non_finite", non_finite, what, DIAGNOSE, OPTIMIZER))
        for parameter, movement in movements.items():
            forecast = self._forecasts.get(parameter)
            moves = movement.share or (forecast and forecast.share)
            self._unmoved[parameter] = 0 if moves else self._unmoved[parameter] + 1
        self._unmoved = Counter({x: self._unmoved[x] for x in self._expected if self._unmoved[x]})
        if not (overdue := [x for x, checks in self._unmoved.items() if checks >= step.patience]):
            return
        most = healthy.is_most(self._unmoved, self._expected)
        most = most and all(map(_is_certain, self._forecasts.values()))
        lost = list(self._unmoved) if most else overdue
        if most and len(movements) < len(self._expected):
            step.warned -= set(lost)  # so that the next check samples every parameter
        elif most or not step.warned.issuperset(lost):
            forecast = self._forecasts.get(lost[0])
            rate = f" ({_rate(forecast)})" if forecast else ""
            what = f"had a nonzero gradient, but did not move, weight decay aside{rate}."
            finding = step.finding("update_lost", lost, what, _rounding_fix(lost), OPTIMIZER)
            if most:
                step.stop(finding)
            step.warn(finding, lost)
