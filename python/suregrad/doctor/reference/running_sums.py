"""Sums that a kernel may keep in the working dtype, rounding after every term.

torch does so in the gradients of embeddings, indexing and layer norms, among others. While the
terms are few, their rounding errors add up like a random walk. But a bfloat16 sum stops growing at
about 256 times its terms, and a tolerance that allowed for this would pass any result at all.

So a `RunningSum` has the tolerance of a short sum. A result outside it gets a second look: the
terms are added again here, with the same rounding, which shows what rounding can explain.
"""

import itertools
import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from suregrad.doctor.host import Array
from suregrad.doctor.reference.values import Value, precision, rounded

_MOST_DRIFT = 2.0**-4  # a larger relative error always needs the second look
_DEVIATIONS = 6
_MANY = 16  # elements that are enough to be judged as a whole


class Tally(NamedTuple):
    """Sums that are rounded after every term, and what that has cost each of them."""

    sums: Array
    terms: Array  # how many
    sizes: Array  # the terms' magnitudes, added up
    drift: Array  # the rounding errors, added up
    losses: Array  # their magnitudes
    squares: Array  # their squares

    @classmethod
    def starting_at(cls, start: Array) -> "Tally":
        return cls(start.astype(float), *(np.zeros(start.shape) for _ in range(5)))

    def scaled(self, factor: Any) -> "Tally":
        sums, terms, *errors, squares = self
        sizes, drift, losses = (each * factor for each in errors)
        return Tally(sums * factor, terms, sizes, drift, losses, squares * np.square(factor))

    def add(self, terms: Array, at: Any = ...) -> None:
        """No element may be named twice in `at`."""
        exact = self.sums[at] + terms
        scaled = exact * (2.0 ** (53 - precision().digits) + 1)
        self.sums[at] = kept = scaled - (scaled - exact)  # Veltkamp's way to drop the low digits
        error = kept - exact
        self.terms[at] += 1
        self.sizes[at] += np.abs(terms)
        self.drift[at] += error
        self.losses[at] += np.abs(error)
        self.squares[at] += error * error


def one_by_one(parts: Iterable[Array], start: Array) -> Tally:
    """Adds whole arrays."""
    tally = Tally.starting_at(start)
    for part in parts:
        tally.add(part)
    return tally


def by_target(terms: Array, targets: Array, start: Array) -> Tally:
    """Adds each term to the row-major position that `targets` gives it."""
    order = np.argsort(targets, axis=None, kind="stable")
    terms, targets = terms.ravel()[order], targets.ravel()[order]
    turns = np.arange(len(targets)) - np.searchsorted(targets, targets)
    order = np.argsort(turns, kind="stable")
    terms, targets = terms[order], targets[order]
    tally = Tally.starting_at(start.ravel())
    for first, end in itertools.pairwise([0, *np.cumsum(np.bincount(turns))]):
        tally.add(terms[first:end], targets[first:end])
    return Tally._make(each.reshape(start.shape) for each in tally)


def every_prefix(terms: Array, dim: int) -> Tally:
    """As a cumulative sum does."""
    terms = np.moveaxis(terms, dim, 0)
    tally, history = Tally.starting_at(np.zeros(terms.shape[1:])), np.empty((6, *terms.shape))
    for place, part in enumerate(terms):
        tally.add(part)
        history[:, place] = tally
    return Tally._make(np.moveaxis(each, 0, dim) for each in history)


class Reach(NamedTuple):
    """Where rounding can take some sums, in whatever order their terms are added."""

    low: Array
    high: Array
    deviation: Array  # of the random part of the error, which comes on top
    size: Array  # the lesser of the exact and the rounded sum's magnitudes

    def allowed(self, actual: Array) -> Value:
        """The range for each element. Chance is no excuse if the result is far off as a whole."""
        beyond = np.maximum(np.maximum(self.low - actual, actual - self.high), 0)
        known = np.isfinite(beyond + self.deviation)
        miss, usual, size = (np.linalg.norm(x[known]) for x in (beyond, self.deviation, self.size))
        as_a_whole = np.count_nonzero(known) >= _MANY and miss > max(usual, size / 2)
        half = (self.high - self.low) / 2
        return Value(self.low + half, half if as_a_whole else half + _DEVIATIONS * self.deviation)


class RunningSum(Value):
    """`replay` adds the terms again, in the working dtype. `noise` is the error they came with."""

    def __init__(self, of: Value, replay: Callable[[], Tally], noise: Any = 0.0) -> None:
        super().__init__(of.value, of.error)
        self.replay, self.noise = replay, noise

    def loosened(self, extra: Any) -> "RunningSum":
        return RunningSum(super().loosened(extra), self.replay, self.noise + extra)

    def in_any_order(self) -> Value:
        """A plain Value, with all the error that rounding can explain."""
        reach = self.reach()
        furthest = np.maximum(reach.high - self.value, self.value - reach.low)
        return Value(self.value, np.fmax(self.error, furthest + _DEVIATIONS * reach.deviation))

    def reach(self) -> Reach:
        """From the exact sum to the replayed one, since threads that share the terms lose less."""
        tally, now = self.replay(), precision()
        ends = np.stack([self.value, tally.sums.reshape(self.shape)])
        # Another order loses about the same share of each term, in either direction.
        share = np.fmin(tally.losses / (tally.sizes + now.tiny), 0.5).reshape(self.shape)
        margins = np.abs(ends) * (share + now.unit) + self.noise + now.tiny
        variance = tally.squares - np.square(tally.drift) / np.maximum(tally.terms, 1)
        deviation = np.sqrt(np.maximum(variance, 0)).reshape(self.shape)
        low, high = (ends - margins).min(0), (ends + margins).max(0)
        return Reach(low, high, deviation, np.abs(ends).min(0))


def relative_error(terms: Any) -> Any:
    """What a sum of so many terms may be off without a second look. `terms` may be an array."""
    now = precision()
    return now.unit + np.minimum(terms * math.ldexp(0.5, -now.digits), _MOST_DRIFT)


def accumulated(
    add: Callable[[Array], Array],
    x: Value,
    terms: Any,
    replay: Callable[[], Tally],
    base: Value | None = None,
) -> Value:
    """After a function that adds `terms` elements into each of its results."""
    start = Value(0) if base is None else base
    value = add(x.value) + start.value
    if not x.is_float:
        return Value(value)
    noise = start.error
    if not x.exact:
        # The terms' own errors all go one way only as far as the terms themselves do.
        alike = np.fmin(np.abs(value - start.value) / add(np.abs(x.value)), 1)
        noise = noise + np.sqrt(add(np.square(x.errors))) + alike * add(x.errors)
    size = np.abs(value) + np.sqrt(add(np.square(x.value)) + np.square(start.value))
    return RunningSum(rounded(value, noise + relative_error(terms) * size), replay, noise)
