"""Tells whether an optimizer step moved a parameter by more than its weight decay."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from suregrad.doctor import host
from suregrad.doctor.host import Array

# Why a parameter with a nonzero gradient stayed where it was.
ROUNDED, CLEARED, UNSTEPPED, RATE_LOW = "rounded", "cleared", "unstepped", "rate low"
REPLACED = "replaced"  # by the zeros of a later backward pass, as when two losses take turns

# A gradient this far below the largest is rounding noise, such as that of a bias before a norm.
NOISE = 1e-5

# If a step moves less than this share of the 16-bit weights, rounding is taking most of it.
FEW = 0.1

_SAMPLE, _ENOUGH = 1024, 64


def _live_positions(gradient: Tensor) -> Array:
    positions = host.spread(gradient.numel(), _SAMPLE)
    live: Array = positions[host.take(gradient, positions) != 0]
    if len(live) >= min(_ENOUGH, len(positions)):
        return live
    # Such as an embedding, of which a batch touches few rows.
    if gradient.is_cpu:
        live = np.flatnonzero(host.raw(gradient) != 0)
    else:
        live = host.values(gradient.detach().reshape(-1).ne(0).nonzero()).reshape(-1)
    return live[host.spread(len(live), _SAMPLE)]


def rate_of(group: dict[str, Any]) -> float | None:
    rate = group.get("lr")
    return None if rate is None else float(rate)


def is_rate_low(group: dict[str, Any]) -> bool:
    """During a warm-up, or late in a decay, updates may be meant to vanish."""
    rate = rate_of(group)
    return rate is not None and (rate == 0 or rate < 0.5 * float(group.get("initial_lr", 0)))


class Probe:
    """A sample of a parameter's elements that have a nonzero gradient, taken before a step."""

    def __init__(self, parameter: Tensor, group: dict[str, Any]) -> None:
        assert parameter.grad is not None
        self._parameter = parameter
        gradient = parameter.grad.to_dense() if parameter.grad.is_sparse else parameter.grad
        self._positions = _live_positions(host.local(gradient))
        self._before = self._read()
        self.rate, self.rate_low = rate_of(group), is_rate_low(group)
        self._decay = (self.rate or 0.0) * float(group.get("weight_decay") or 0.0)

    def _read(self) -> Array:
        return host.take(host.local(self._parameter), self._positions)

    def outcome(self) -> tuple[float, bool]:
        """The share of the sampled elements that have moved, and whether all are finite."""
        before, after = self._before, self._read()
        moved = after != before
        if self._decay:
            dtype = self._parameter.dtype
            unit = torch.finfo(dtype).eps / 2 + min(torch.finfo(dtype).eps, 2.0**-23)
            moved &= ~(np.abs(after - before * (1 - self._decay)) <= unit * np.abs(before))
        return int(moved.sum()) / max(moved.size, 1), bool(np.isfinite(after).all())


def can_probe(parameter: Tensor) -> bool:
    return parameter.grad is not None and host.is_readable(host.local(parameter))


def advice(parameters: list[Tensor]) -> str:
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
