"""What is recorded about optimizer steps: which parameters moved, and why the others did not."""

import enum
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from suregrad.doctor import host
from suregrad.doctor.host import Array
from suregrad.doctor.trace.backward import BackwardRecord
from suregrad.doctor.trace.inventory import Group

# A GradScaler halves its scale at each overflow. After this many in a row, the scale has fallen
# from 65536 to well below 1, so it is not what makes the gradients overflow.
MOST_OVERFLOWS = 20

_SAMPLE, _SMALLEST_SAMPLE = 1024, 64


def learning_rate(group: Group) -> float | None:
    rate = group.get("lr")
    return None if rate is None else float(rate)


def stated_peak(group: Group) -> float:
    """The highest learning rate that a scheduler has noted in the group, or else 0."""
    return max(float(group.get(key) or 0) for key in ("initial_lr", "max_lr"))


def is_rate_low(group: Group) -> bool:
    """Whether the learning rate is 0 or under half its peak, as in a warm-up or late in a decay."""
    rate = learning_rate(group)
    return rate is not None and (rate == 0 or rate < 0.5 * stated_peak(group))


def _nonzero_positions(gradient: Tensor) -> Array:
    """A sample of the flat positions at which the gradient is not zero."""
    positions = host.spread(gradient.numel(), _SAMPLE)
    found: Array = positions[host.take(gradient, positions) != 0]
    if len(found) >= min(_SMALLEST_SAMPLE, len(positions)):
        return found
    # The gradient is mostly zeros, as an embedding's is, so search all of it.
    if gradient.is_cpu:
        found = np.flatnonzero(host.raw(gradient) != 0)
    else:
        found = host.values(gradient.detach().reshape(-1).ne(0).nonzero()).reshape(-1)
    return found[host.spread(len(found), _SAMPLE)]


class Movement(NamedTuple):
    share: float  # of the sampled elements, that moved by more than weight decay
    finite: bool  # all of them are still finite


class WeightSample:
    """Some elements of a parameter that have a nonzero gradient, read before an optimizer step."""

    def __init__(self, parameter: Tensor, group: Group) -> None:
        assert parameter.grad is not None
        self._parameter = parameter
        gradient = parameter.grad.to_dense() if parameter.grad.is_sparse else parameter.grad
        self._positions = _nonzero_positions(host.local(gradient))
        self._before = self._read()
        self.rate, self.rate_low = learning_rate(group), is_rate_low(group)
        self._decay = (self.rate or 0.0) * float(group.get("weight_decay") or 0.0)

    @staticmethod
    def is_possible(parameter: Tensor) -> bool:
        return parameter.grad is not None and host.is_readable(host.local(parameter))

    def _read(self) -> Array:
        return host.take(host.local(self._parameter), self._positions)

    def share_moved_by(self, change: Callable[[Array], Array]) -> float:
        """The share that rounding would let move, if each changed by `change` of its gradient."""
        assert self._parameter.grad is not None
        gradient = self._parameter.grad
        dense = host.local(gradient.to_dense() if gradient.is_sparse else gradient)
        # Half the gap to the next smaller magnitude, which is the nearer neighbour.
        _, exponents = np.frexp(np.nextafter(np.abs(self._before), 0))
        half_gaps = np.ldexp(torch.finfo(self._parameter.dtype).eps, exponents - 2)
        moves = change(host.take(dense, self._positions)) >= half_gaps * (self._before != 0)
        return int(moves.sum()) / max(moves.size, 1)

    def movement(self) -> Movement:
        before, after = self._before, self._read()
        moved = after != before
        if self._decay:
            epsilon = torch.finfo(self._parameter.dtype).eps
            rounding = (epsilon / 2 + min(epsilon, 2.0**-23)) * np.abs(before)
            moved &= ~(np.abs(after - before * (1 - self._decay)) <= rounding)
        return Movement(int(moved.sum()) / max(moved.size, 1), bool(np.isfinite(after).all()))


class Update(enum.Enum):
    """What became of a parameter's nonzero gradient."""

    UNSEEN = enum.auto()  # its weights cannot be read
    STEPPED = enum.auto()  # the optimizer applied it
    LOW_RATE = enum.auto()  # the same, but only ever at a low learning rate
    CLEARED = enum.auto()  # it was zeroed or set to None before the optimizer ran
    REPLACED = enum.auto()  # a later backward pass left zeros, as when two losses take turns
    NOT_STEPPED = enum.auto()  # no optimizer ran on it


class Forecast(NamedTuple):
    """What an update will do at the peak learning rate, worked out during a warm-up."""

    rate: float
    share: float  # of the sampled elements, that it will move
    is_certain: bool  # the peak is known, and the optimizer keeps nothing that rounding takes


@dataclass
class UpdateHistory:
    """One parameter's updates over all the traced steps."""

    update: Update = Update.UNSEEN
    rate: float | None = None  # the learning rate of that update
    moved: bool = False
    share_moved: float = 0.0  # the largest Movement.share of any step
    forecast: Forecast | None = None  # the one that moves the most

    def add_forecast(self, forecast: Forecast | None) -> None:
        if forecast is not None and (self.forecast is None or forecast.share > self.forecast.share):
            self.forecast = forecast


class OptimizerRecord:
    def __init__(self, backward: BackwardRecord) -> None:
        self._backward = backward
        self.steps: Counter[Optimizer] = Counter()
        self.updates: defaultdict[Tensor, UpdateHistory] = defaultdict(UpdateHistory)
        self.has_scaler = False  # a GradScaler scales the loss
        self.overflows = 0  # steps in a row that the GradScaler has skipped
        self.stepped_on_non_finite = False  # a NaN or Inf was there when the last step began
        self._awaiting_step: set[Tensor] = set()
        self._first_samples: dict[Tensor, WeightSample] = {}  # from each one's first gradient
        self._samples: dict[Tensor, WeightSample] = {}  # from the start of the running step

    def note_gradients(self, nonzero: set[Tensor]) -> None:
        self._awaiting_step |= nonzero
        for parameter in filter(WeightSample.is_possible, nonzero - self._first_samples.keys()):
            self._first_samples[parameter] = WeightSample(parameter, {})

    def before_step(self, groups: dict[Tensor, Group], nonzero: set[Tensor], closure: bool) -> None:
        """With a `closure`, the gradients are made during the step, so none is missing yet."""
        for parameter, group in groups.items():
            if parameter in nonzero:
                if WeightSample.is_possible(parameter):
                    self._samples[parameter] = WeightSample(parameter, group)
            elif parameter in self._awaiting_step and not closure:
                ended_at_zero = self._backward.gradients[parameter].ended_at_zero
                replaced = ended_at_zero and parameter.grad is not None
                self.updates[parameter].update = Update.REPLACED if replaced else Update.CLEARED

    def after_step(self, optimizer: Optimizer, groups: dict[Tensor, Group]) -> None:
        for parameter, sample in self._samples.items():
            history = self.updates[parameter]
            history.share_moved = max(history.share_moved, sample.movement().share)
            history.moved |= history.share_moved > 0
            if not sample.rate_low or history.update != Update.STEPPED:
                history.update = Update.LOW_RATE if sample.rate_low else Update.STEPPED
                history.rate = sample.rate
        self._samples = {}
        self._awaiting_step.difference_update(groups)
        self.overflows = 0
        self.steps[optimizer] += 1

    def finish(self) -> None:
        """Finds the parameters that moved without an optimizer, as with a hand-written update."""
        for parameter, sample in self._first_samples.items():
            history = self.updates[parameter]
            if history.update in (Update.CLEARED, Update.REPLACED):
                history.moved = False
            elif history.update in (Update.UNSEEN, Update.NOT_STEPPED):
                history.update, history.moved = Update.NOT_STEPPED, sample.movement().share > 0
