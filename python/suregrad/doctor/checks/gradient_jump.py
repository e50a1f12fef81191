"""Gradients suddenly become far larger, and stay so. It takes several steps to tell.

Observes:  the largest magnitude in each gradient at each step, without a GradScaler's factor.
Concludes: one `wrong_gradient` warning, if some are over 100 times their recent size for
           `patience` checks in a row, as when a kernel goes wrong at a new batch size.
Excuses:   a spike; gradual growth; and a gradient that grows only to a size that the model's
           gradients have had before, as LoRA's A does when B leaves zero.
"""

import math
import statistics
from collections import defaultdict, deque
from typing import NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from suregrad._core import torch_private
from suregrad.doctor import host
from suregrad.doctor.checks import Check, MonitoredStep, Review
from suregrad.doctor.checks.shared.monitored import largest, loss_scale
from suregrad.doctor.report import WARNING
from suregrad.doctor.trace.inventory import groups_of
from suregrad.doctor.trace.record import Trace

_KIND = "wrong_gradient"
_RECENT = 5  # a usual size is the median of so many checks
_JUMP = 100  # times the parameter's own usual size
_ABOVE_ALL = 3  # times the highest usual size of the model's largest gradient
_SHORTEST, _TRACED_PATIENCE = 2, 3  # in checks
_FIX = (
    "Look for what changed at that step: the batch's shape, the data, or the loss's reduction or "
    "scale. If the loss stayed as it was, a backward kernel may be wrong for the new shape: run "
    "suregrad.diagnose on this batch."
)


class _Jump(NamedTuple):
    parameters: list[Tensor]
    what: str


class _History:
    """The recent gradients of one optimizer. A check without a jump costs one `max`."""

    def __init__(self) -> None:
        self._recent: deque[dict[Tensor, float]] = deque(maxlen=_RECENT)
        self._largest: deque[float] = deque(maxlen=_RECENT)
        self._ceiling = 0.0
        self._streak = 0  # checks in a row with a jump

    def _factors(self, sizes: dict[Tensor, float]) -> dict[Tensor, float]:
        """How many times its usual size each gradient is that has jumped."""
        high = [x for x, size in sizes.items() if size > _ABOVE_ALL * self._ceiling]
        usual = {x: statistics.median_high(y.get(x, 0.0) for y in self._recent) for x in high}
        return {x: sizes[x] / usual[x] for x in high if 0 < _JUMP * usual[x] < sizes[x]}

    def add(self, sizes: dict[Tensor, float], scale: float, patience: int) -> _Jump | None:
        if scale != 1:
            sizes = {x: size / scale for x, size in sizes.items()}
        if not 0 < (top := max(sizes.values(), default=0.0)) < math.inf:
            return None
        factors = self._factors(sizes) if 0 < _ABOVE_ALL * self._ceiling < top else {}
        self._streak = self._streak + 1 if factors else 0
        if not factors:
            self._recent.append(sizes)
            self._largest.append(top)
            if len(self._recent) >= _SHORTEST:
                self._ceiling = max(self._ceiling, statistics.median_high(self._largest))
        if self._streak < max(patience, _SHORTEST):
            return None
        what = (
            f"had a gradient that jumped to about {statistics.median(factors.values()):,.0f} times "
            f"its usual size, and stayed there for {self._streak} checks in a row."
        )
        self._recent.clear()  # the new size is the usual one from now on
        self._largest.clear()
        self._ceiling, self._streak = 0.0, 0
        return _Jump(list(factors), what)


class GradientJump(Check):
    order = 95

    def __init__(self) -> None:
        self._histories: defaultdict[Optimizer, _History] = defaultdict(_History)
        self._first: _Jump | None = None  # in the traced steps

    def before_optimizer_step(self, trace: Trace, optimizer: Optimizer) -> None:
        with torch_private.unobserved():
            gradients = {x: host.local(x.grad) for x in groups_of(optimizer) if x.grad is not None}
            sizes, scale = largest(gradients), loss_scale(optimizer)
        jump = self._histories[optimizer].add(sizes, scale, _TRACED_PATIENCE)
        self._first = self._first or jump

    def conclude(self, review: Review) -> None:
        if self._first is not None and review.root is None:
            review.add(_KIND, *self._first, _FIX, severity=WARNING)

    def monitor_gradients(self, step: MonitoredStep) -> None:
        (optimizer,) = step.inventory.optimizers
        if step.is_excused:
            return
        if jump := self._histories[optimizer].add(step.sizes, loss_scale(optimizer), step.patience):
            step.warn(step.finding(_KIND, *jump, _FIX))
