"""Tests whether the gradients of a backward pass are the slope of its loss.

The weights are moved a little along a direction, both ways, and the loss is played back from the
tape at each end. The gradients predict how much it changes. Each direction has a part along the
gradient, which shows a wrong size, and a random part across it, which shows a missing term.
"""

import itertools
import math
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from suregrad._core import storage
from suregrad.backends.interface import Head
from suregrad.doctor import host, scan
from suregrad.doctor.host import Array
from suregrad.doctor.progress import Progress
from suregrad.doctor.reference.rules import Unverifiable
from suregrad.doctor.replay.playback import Playback, values_of
from suregrad.doctor.trace import passes
from suregrad.doctor.trace.tape import BackwardPass, Entry, Ref

# Steps relative to each weight's size, in the order in which they are tried. Curvature distorts
# large ones and rounding small ones. Not every device or operation has float64. Where some
# operation lacks it, it still spares the loss itself its rounding.
_STEPS, _TINY_STEPS = (2.0**-8, 2.0**-5, 2.0**-11), (2.0**-19, 2.0**-22)
_OWN_LOSSES = ("suregrad::loss", "suregrad::token_stats", "suregrad::soft")
_NOISE_PERIOD = 65_537  # a prime, so that no two rows of a weight get the same noise
_SIZE_AT_ZERO = 0.01  # of a weight that starts at zero


class Slope(NamedTuple):
    """Along one direction, in units of the slope that the gradients predict."""

    measured: float
    doubt: float = 0.0

    def exceeds(self, tolerance: float) -> bool:
        return not abs(self.measured - 1) <= tolerance + self.doubt


class _Shift(NamedTuple):
    """One leaf's part of a direction. Being as large as the leaf, it is made anew for each use."""

    gradient: Tensor
    seed: int
    of_noise: float
    of_gradient: float

    def noise(self) -> Array:
        count = min(self.gradient.numel(), _NOISE_PERIOD)
        return np.resize(
            np.random.default_rng(self.seed).standard_normal(count), self.gradient.shape
        )

    def values(self) -> Tensor:
        values = self.of_noise * self.noise() + self.of_gradient * host.values(self.gradient)
        return torch.from_numpy(np.asarray(values, np.float32))


class _Moved(Playback):
    """Kinks stay on the side that they were on, so that the loss is smooth round the weights."""

    shifts: dict[Tensor, _Shift]
    step = 0.0

    def leaf(self, ref: Ref, values: Tensor) -> Tensor:
        if ref.leaf not in self.shifts or not self.step:
            return values
        # In the order of memory, since a device's strided operations are the ones that go wrong.
        layout, memory = (values.shape, values.stride()), ((storage.span(values),), (1,))
        shift = self.shifts[ref.leaf].values()
        if not values.is_contiguous():
            laid_out = torch.zeros(memory[0], dtype=shift.dtype, device="cpu")
            host.raw(laid_out.as_strided(*layout))[...] = host.raw(shift)
            shift = laid_out
        moved = values.as_strided(*memory).clone()
        return moved.add_(shift.reshape(-1).to(values.device), alpha=self.step).as_strided(*layout)

    def instead(self, entry: Entry, args: list[Any]) -> Tensor | None:
        if self.dtype == torch.float64 and entry.name in _OWN_LOSSES:
            args[Head._fields.index("backend")] = "portable"  # the others take no float64
        if entry.name == "embedding" and len(args) > 2 and args[2] >= 0:
            return self._without_padding(entry, *args[:3])
        if (choice := entry.choice) is None:
            return None
        x: Tensor = args[0]
        if entry.name == "native_dropout":
            return x * choice / (1 - args[1]) if args[2] is not False and args[1] < 1 else None
        if entry.name == "max_pool2d_with_indices":
            return x.flatten(-2).gather(-1, choice.flatten(-2)).view(choice.shape)
        leak = 0.0 if entry.name == "relu" else args[1] if len(args) > 1 else 0.01
        return torch.where(choice, x, x * leak)

    def _without_padding(self, entry: Entry, table: Tensor, ids: Tensor, padding: int) -> Tensor:
        """The padding's row is meant to get no gradient from a lookup, so it must not move."""
        ref, rows = entry.args[0], table[ids]
        while ref.kept is None and ref.writer.name == "_to_copy":
            ref = ref.writer.args[0]
        if ref.kept is None or ref.kept.tensor.shape != table.shape:
            return rows
        return torch.where(ids[..., None] == padding, ref.kept.tensor[padding].to(rows), rows)


def _size(weight: Tensor) -> float:
    summary = scan.scan(weight)
    return max(summary.norm / math.sqrt(summary.elements), _SIZE_AT_ZERO * summary.all_zero, 1e-6)


class SlopeTest:
    def __init__(
        self,
        backward: BackwardPass,
        leaves: Collection[Tensor],
        progress: Progress,
        seeds: Iterator[int],
    ) -> None:
        self._backward, self._progress = backward, progress
        self._seeds = seeds
        self.playbacks, self._lacks_float64 = 0, False
        # How far each leaf moves, and how much that would change the loss along its gradient.
        kept = {ref.leaf: ref.kept for x in backward.entries for ref in x.refs if ref.kept}
        self._sizes = {x: _size(values_of(kept[x])) for x in leaves}
        self.effects = {x: self._sizes[x] * scan.scan(backward.gradients[x]).norm for x in leaves}
        # A few large gradients must not drown the others. Small ones may be only rounding noise.
        typical = float(np.median([x for x in self.effects.values() if x] or [0.0]))
        self._most = max(typical, 0.03 * max(self.effects.values(), default=0.0))
        self._centres: dict[torch.dtype | None, float] = {}

    def _direction(self, leaves: Collection[Tensor]) -> tuple[dict[Tensor, _Shift], float]:
        """A shift of each leaf, and the slope that the gradients predict along them."""
        effects = {x: min(self.effects[x], self._most) for x in leaves}
        predicted, shifts = math.hypot(*effects.values()), {}
        for leaf, effect in effects.items():
            gradient, size = self._backward.gradients[leaf], self._sizes[leaf]
            shift = _Shift(gradient, next(self._seeds), size, 0.0)
            if effect:
                # Takes out what the noise has along the gradient, and puts in this leaf's share.
                norm = self.effects[leaf] / size
                own = float(np.vdot(shift.noise(), host.values(gradient))) / norm
                size *= effect / self.effects[leaf]
                shift = _Shift(gradient, shift.seed, size, size * (effect / predicted - own) / norm)
            shifts[leaf] = shift
        return shifts, predicted

    def loss(self, dtype: torch.dtype | None, shifts: Any = None, step: float = 0.0) -> float:
        if not step and dtype in self._centres:
            return self._centres[dtype]
        playback = _Moved(self._backward.losses, dtype, self._progress)
        playback.shifts, playback.step = shifts or {}, step
        self.playbacks += 1
        total = passes.total(playback.run(), self._backward.seeds)
        self._lacks_float64 |= dtype == torch.float64 and playback.was_narrowed
        return total if step else self._centres.setdefault(dtype, total)

    def _ladder(
        self, dtype: torch.dtype, steps: Any, shifts: Any, predicted: float, tolerance: float
    ) -> Iterator[Slope]:
        """First a slope that agrees, if any step gives one. Else those of neighbouring steps."""
        ends = {}
        for step in steps:
            above, below = ends[step] = [self.loss(dtype, shifts, x) for x in (step, -step)]
            if not (slope := Slope((above - below) / (2 * step * predicted))).exceeds(tolerance):
                yield slope
                return
        for large, small in itertools.pairwise(sorted(ends, reverse=True)):
            slopes = [(ends[x][0] - ends[x][1]) / (2 * x * predicted) for x in (large, small)]
            # Divided by the step, this shrinks with the step, unless the weights sit on a kink.
            bends = [
                (sum(ends[x]) - 2 * self.loss(dtype)) / (x * predicted) for x in (large, small)
            ]
            kink = abs(bends[1] - bends[0] * small / large)
            # A loss near 0 may be the difference of larger terms, and no more exact than they.
            size = max(abs(self.loss(dtype)), 1.0)
            rounding = torch.finfo(dtype).eps * size / (small * predicted)
            if dtype == torch.float64:  # it can resolve gradients that were only rounding noise
                rounding += self._rounding_as_recorded() / predicted
            if not all(slopes) and self._lacks_float64:
                continue  # the steps may have vanished in rounding
            yield Slope(slopes[1], 2 * (abs(slopes[0] - slopes[1]) + kink + rounding))

    def _rounding_as_recorded(self) -> float:
        """A bound on how much the step's own rounding changes the loss."""
        precise = self.loss(torch.float64)
        if all(x.layout.dtype == torch.float64 for x in self._backward.losses):
            return 0.0
        return 8 * abs(self.loss(torch.float32) - precise) + 2.0**-21 * max(abs(precise), 1.0)

    def _ladders(self) -> Iterator[tuple[torch.dtype, tuple[float, ...]]]:
        yield torch.float32, _STEPS
        try:
            self.loss(torch.float64)
        except Unverifiable:
            return
        yield torch.float64, _STEPS if self._lacks_float64 else _TINY_STEPS

    def _along_new_direction(self, leaves: Collection[Tensor], tolerance: float) -> Slope | None:
        shifts, predicted = self._direction(leaves)
        if not predicted:
            raise Unverifiable("the gradients are all zero")
        for dtype, steps in self._ladders():
            slopes = self._ladder(dtype, steps, shifts, predicted, tolerance)
            finite = [x for x in slopes if math.isfinite(x.measured + x.doubt)]
            best = min(finite, key=lambda slope: slope.doubt, default=None)
            if best and best.doubt <= max(tolerance, abs(best.measured - 1) / 2):
                return best
        return None

    def measure(self, leaves: Collection[Tensor], tolerance: float, directions: int) -> list[Slope]:
        """Moves these leaves along new directions. Raises `Unverifiable` if none shows anything."""
        slopes = [self._along_new_direction(leaves, tolerance) for _ in range(directions)]
        if not any(slopes):
            raise Unverifiable("the loss is too rough or too noisy for finite differences")
        return list(filter(None, slopes))
