"""Foretells, during a warm-up, whether 16-bit weights will move at the peak learning rate."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer, lr_scheduler

from suregrad.doctor.host import Array
from suregrad.doctor.replay.state import live_instances
from suregrad.doctor.trace.inventory import Group
from suregrad.doctor.trace.optimizer import (
    Forecast,
    WeightSample,
    is_rate_low,
    learning_rate,
    stated_peak,
)

# The steps at which a schedule is read: the first hundred, and then every 5% up to a million.
_STEPS = [*range(100), *(int(100 * 1.05**power) for power in range(190))]


def _highest_factor(factor_at: Callable[[int], float]) -> float:
    """1 for a schedule that rises without end, or cannot be read ahead."""
    try:
        factors = [float(factor_at(step)) for step in _STEPS]
    except Exception:
        return 1.0
    return max(factors) if factors[-1] <= factors[-2] or factors[-1] < max(factors) else 1.0


def _peak(scheduler: Any, index: int, group: Group) -> float:
    if isinstance(scheduler, lr_scheduler.LambdaLR) and index < len(scheduler.lr_lambdas):
        return stated_peak(group) * _highest_factor(scheduler.lr_lambdas[index])
    if isinstance(scheduler, lr_scheduler.CyclicLR) and index < len(scheduler.max_lrs):
        return float(scheduler.max_lrs[index])
    return stated_peak(group)


def _is_torchs_own(optimizer: Optimizer) -> bool:
    """Any other may have master weights, Kahan summation or stochastic rounding."""
    return str(inspect.unwrap(type(optimizer).step).__module__).startswith("torch.optim.")


class Forecaster:
    def __init__(self) -> None:
        self._peaks: dict[Optimizer, dict[int, float]] = {}  # by the id of a group
        self._has_been_zero: set[Tensor] = set()

    def note_zero_gradients(self, parameters: list[Tensor]) -> None:
        """These may wait for other weights to grow, as LoRA's A does, so their size says little."""
        self._has_been_zero.update(parameters)

    def _scheduled_peak(self, optimizer: Optimizer, group: Group) -> float:
        if id(group) not in self._peaks.get(optimizer, ()):
            everyone = live_instances(lr_scheduler.LRScheduler)
            own = [x for x in everyone if getattr(x, "optimizer", None) is optimizer]
            self._peaks[optimizer] = {
                id(each): max((_peak(x, index, each) for x in own), default=stated_peak(each))
                for index, each in enumerate(optimizer.param_groups)
            }
        return self._peaks[optimizer][id(group)]

    def _rate(self, optimizer: Optimizer, group: Group) -> float:
        """A warm-up written by hand most likely ends at the rate given to the optimizer."""
        return self._scheduled_peak(optimizer, group) or float(optimizer.defaults.get("lr") or 0)

    def applies(self, optimizer: Optimizer, parameter: Tensor, group: Group) -> bool:
        """Whether the weights have 16 bits, the rate is low, and the update's size can be told."""
        if parameter.element_size() != 2:
            return False
        # A schedule may also rise far above the rate that is noted in the group.
        peak = self._scheduled_peak(optimizer, group) if "initial_lr" in group else 0.0
        if not (is_rate_low(group) or (learning_rate(group) or 0.0) < peak / 2):
            return False
        is_sgd = isinstance(optimizer, torch.optim.SGD) and parameter not in self._has_been_zero
        return (is_sgd or "betas" in group) and self._rate(optimizer, group) > 0

    def forecast(self, optimizer: Optimizer, parameter: Tensor, group: Group) -> Forecast | None:
        """Call it before the step."""
        if not (self.applies(optimizer, parameter, group) and WeightSample.is_possible(parameter)):
            return None
        rate, scheduled = self._rate(optimizer, group), self._scheduled_peak(optimizer, group)

        def change(gradient: Array) -> Array:
            if isinstance(optimizer, torch.optim.SGD):
                return rate * np.abs(gradient) / max(1 - float(group["momentum"]), 1e-3)
            return np.full_like(gradient, rate)  # Adam and its kin divide by the gradient's size

        share = WeightSample(parameter, group).share_moved_by(change)
        return Forecast(rate, share, bool(scheduled) and _is_torchs_own(optimizer))
