"""Tests the gradient that a custom Function gave against finite differences of its own forward."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from suregrad.doctor import host
from suregrad.doctor.host import Array
from suregrad.doctor.reference.rules import Unverifiable

# Step sizes relative to the input, by the dtype's bytes. Curvature distorts large steps, and
# rounding distorts small ones.
_STEPS = {2: (2.0**-2, 2.0**-4, 2.0**-6), 4: (2.0**-5, 2.0**-7, 2.0**-9, 2.0**-11)}
_SHARE = {2: 0.08, 4: 0.01}  # of the slope, by which a healthy gradient may differ

Forward = Callable[[Tensor], Sequence[Array]]


class Disagreement(NamedTuple):
    claimed: float
    measured: float
    tolerance: float
    ends: tuple[Tensor, Tensor]  # the inputs between which the slope was measured
    step: float


class _Slope(NamedTuple):
    """The slope of sum(upstream * outputs) along one direction, at one step size."""

    terms: Array  # what each output element adds to the central difference
    curvature: Array  # what each adds to the second difference, which is large at a kink
    rounding: float
    claimed: float  # the slope according to backward
    spread: float  # how large that would be along a random direction
    ends: tuple[Tensor, Tensor]
    step: float

    @property
    def measured(self) -> float:
        return float(self.terms.sum())


def _norm(array: Array) -> float:
    return float(np.linalg.norm(array.reshape(-1)))


def _uncertainty(terms: Array) -> float:
    return _norm(terms) + abs(float(terms.sum()))


class SlopeTest:
    """Its methods take a `forward`, which gives the outputs when the input `x` is replaced."""

    def __init__(self, upstream: Sequence[Array], outputs: Sequence[Array], epsilon: float) -> None:
        self._upstream, self._centre = upstream, self._weighted(upstream, outputs)
        self._epsilon = epsilon  # of the coarsest dtype that the Function uses
        self._bytes = 2 if self._epsilon > 1e-5 else 4
        self._generator = np.random.default_rng(0)

    @staticmethod
    def _weighted(upstream: Sequence[Array], outputs: Sequence[Array]) -> Array:
        pairs = zip(upstream, outputs, strict=True)
        return np.concatenate([np.where(u != 0, u * y, 0.0).reshape(-1) for u, y in pairs])

    def _slope(
        self, forward: Forward, x: Tensor, gradient: Array, shift: Array, step: float
    ) -> _Slope:
        centre = host.values(x)
        ends = [
            torch.from_numpy(np.asarray(centre + s * step * shift)).to(x.dtype) for s in (1, -1)
        ]
        above, below = (self._weighted(self._upstream, forward(end)) for end in ends)
        moved = np.nan_to_num(host.values(ends[0]) - host.values(ends[1]), nan=0.0)
        parts, width = gradient * moved / (2 * step), 2 * step
        return _Slope(
            (above - below) / width,
            (above + below - 2 * self._centre) / width,
            self._epsilon * _norm(self._centre) / width,
            float(parts.sum()),
            _norm(parts),
            (ends[0], ends[1]),
            step,
        )

    def _along(self, measure: Callable[[float], _Slope]) -> Disagreement | None:
        steps, share = _STEPS[self._bytes], _SHARE[self._bytes]
        slopes = {steps[-2]: (first := measure(steps[-2]))}
        if abs(first.measured - first.claimed) <= share * (abs(first.claimed) + first.spread):
            return None
        at_each_step = [slopes.get(step) or measure(step) for step in steps]
        if not any(slope.terms.any() for slope in at_each_step):
            raise Unverifiable("its forward is flat here, as under a straight-through estimator")
        verdicts = []
        for large, small in itertools.pairwise(at_each_step):
            change = large.terms - small.terms
            if not _norm(change) < 0.4 * _norm(small.terms):
                continue
            noise = 3 * (_uncertainty(change) + _uncertainty(small.curvature) + small.rounding)
            tolerance = noise + share * (abs(small.claimed) + small.spread)
            found = small.claimed, small.measured, tolerance, small.ends, small.step
            verdicts.append(Disagreement(*found))
        if not verdicts:
            raise Unverifiable("its forward is too rough for finite differences, as rounding is")
        best = min(verdicts, key=lambda verdict: verdict.tolerance)
        if abs(best.measured - best.claimed) > best.tolerance:
            return best
        if best.tolerance > 0.3 * (max(abs(best.claimed), abs(best.measured)) + first.spread):
            raise Unverifiable("finite differences are too noisy in its dtype")
        return None

    def check(self, forward: Forward, x: Tensor, gradient: Array) -> Disagreement | None:
        """Moves along the gradient, to show a wrong size, and at random, to show a missing term."""
        values = np.nan_to_num(host.values(x), nan=0.0, posinf=0.0, neginf=0.0)
        typical = float(np.median(np.abs(values[values != 0]))) if values.any() else 2.0**-4
        size = np.where(values != 0, np.abs(values), typical) / 2 + min(typical, 1e30) / 2
        directions = [np.sign(gradient)] if gradient.any() else []
        directions += [self._generator.choice([-1.0, 1.0], x.shape) for _ in range(2)]
        failures = []
        for direction in directions:
            try:
                shift = direction * size
                found = self._along(functools.partial(self._slope, forward, x, gradient, shift))
            except Unverifiable as failure:
                failures.append(failure)
            else:
                if found and math.isfinite(found.measured):
                    return found
        if len(failures) == len(directions):
            raise failures[0]
        return None
