"""`grid_sample`, in two and three dimensions."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from suregrad.doctor.host import Array
from suregrad.doctor.reference.formulas.indexing import scattered
from suregrad.doctor.reference.formulas.resampling import cubic, triangle
from suregrad.doctor.reference.rules import Arguments, axes_for, rule
from suregrad.doctor.reference.sampling import Axis, Split
from suregrad.doctor.reference.values import Value, precision, total

_BILINEAR, _NEAREST, _BICUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)
_KERNELS: dict[int, Callable[[Array], Array]] = {
    _BILINEAR: triangle,
    _NEAREST: lambda d: (np.abs(d) <= 0.5) * 1.0,
    _BICUBIC: cubic,
}
_STEP = 1e-5  # of the central differences that give a weight's slope, in pixels


class _Tap(NamedTuple):
    """One neighbour of each point, along one dimension."""

    place: Array
    weight: Value
    slope: Value  # of the weight, by the grid's coordinate


def _padded(at: Array, size: int, padding: int, align: bool) -> Array:
    if padding == _REFLECTION:
        low, span = (0.0, size - 1) if align else (-0.5, size)
        at = low + span - np.abs(np.abs(at - low) % max(2 * span, 1) - span)
    return at if padding == _ZEROS else np.clip(at, 0, size - 1)


def _around(function: Callable[[Array], Array], at: Array, doubt: Array) -> Value:
    """A function that may jump or bend, anywhere near these points."""
    value = function(at)
    gaps = [np.abs(function(at + share * doubt) - value) for share in (-1, -0.5, 0.5, 1)]
    return Value(value, np.max(gaps, 0))


def _taps(grid: Value, size: int, mode: int, padding: int, align: bool) -> list[_Tap]:
    scale, now = (size - 1 if align else size) / 2, precision()
    centre = grid.value * scale + (size - 1) / 2
    if padding != _REFLECTION:  # beyond this, it does not matter how far out a point lies
        centre = np.clip(centre, -4 - size / 8, size + 4 + size / 8)
    # The CPU computes the coordinates in the tensors' own dtype.
    extent = np.abs(centre) + (size if padding == _REFLECTION else 1)
    doubt = 2.0 ** (2 - now.digits) * extent + now.wide / 32 * size + grid.error * scale
    unknown = np.where(doubt < 1, 0.0, np.inf)
    centre, doubt = np.where(doubt < 1, centre, 0.0), np.fmin(doubt, 1)

    def moved(at: Array) -> Array:
        return at if mode == _BICUBIC else _padded(at, size, padding, align)

    def tap(place: Array) -> _Tap:
        source = _padded(place, size, padding, align) if mode == _BICUBIC else place
        inside = (source >= 0) & (source < size)

        def weight(at: Array) -> Array:
            result: Array = _KERNELS[mode](place - moved(at)) * inside
            return result

        def slope(at: Array) -> Array:
            change = (weight(at + _STEP) - weight(at - _STEP)) * (mode != _NEAREST)
            return np.asarray(change * (scale / (2 * _STEP)))

        found, change = _around(weight, centre, doubt), _around(slope, centre, doubt + 2 * _STEP)
        if mode == _NEAREST:  # half way between two pixels, either may be taken
            found = found.loosened(inside * (np.abs(np.abs(place - moved(centre)) - 0.5) <= doubt))
        # The cubic's coefficients cancel, so its error does not shrink with the weight.
        slack = _matters(found) * (6 * now.unit if mode == _BICUBIC else now.unit / 4) + unknown
        change = change.loosened(scale * (slack + 1e-8 * (change.value != 0)))
        return _Tap(np.clip(source, 0, size - 1).astype(np.int64), found.loosened(slack), change)

    reach, first = 3 if mode == _BICUBIC else 2, np.floor(moved(centre))
    return [tap(first + offset) for offset in range(1 - reach, reach + 1)]


def _matters(weight: Value) -> Array:
    result: Array = (weight.value != 0) | (weight.errors != 0)
    return result


class _Corner(NamedTuple):
    """One neighbour of the points for which it matters."""

    points: Array  # their numbers, over the whole batch
    samples: Array
    pixels: Array  # in a flattened plane
    taps: list[_Tap]  # in the order of the grid's coordinates

    def read(self, x: Value) -> Value:
        """As [point, channel]."""
        at = np.unravel_index(self.pixels, x.shape[2:])
        return x[(self.samples, slice(None), *at)]

    def weight(self, slope_along: int | None = None) -> Value:
        factors = (x.slope if dim == slope_along else x.weight for dim, x in enumerate(self.taps))
        return functools.reduce(operator.mul, factors)[:, None]


def _corners(x: Value, grid: Value, options: Sequence[Any]) -> Iterator[_Corner]:
    sizes, flat = x.shape[:1:-1], grid.reshape(-1, grid.shape[-1])
    each = [
        [(tap, _matters(tap.weight) | _matters(tap.slope)) for tap in _taps(at, size, *options)]
        for at, size in ((flat[:, dim], size) for dim, size in enumerate(sizes))
    ]
    for pairs in itertools.product(*each):
        points = np.flatnonzero(np.all([matters for _, matters in pairs], 0))
        if points.size:
            taps = [_Tap(t.place[points], t.weight[points], t.slope[points]) for t, _ in pairs]
            pixels = np.ravel_multi_index([tap.place for tap in taps], sizes, order="F")
            yield _Corner(points, points // math.prod(grid.shape[1:-1]), pixels, taps)


def _add(sums: Array, at: Any, terms: Value) -> None:
    """`sums` holds values and errors. A doubt about a neighbour is not random, so they add up."""
    sums[0][at] += terms.value
    sums[1][at] += terms.error + precision().unit * np.abs(sums[0][at])


def _forward_axes(given: Arguments) -> list[Split]:
    x, grid = given.args[:2]
    batch, *points = axes_for(grid.shape[:-1])
    result = [batch, Axis(x.shape[1]), *points]
    arguments = {0: [*result[:2], *[None] * len(points)], 1: [batch, *points, None]}
    work = [([each for each in result if each], 16)]
    return [Split(arguments, {0: result}, work, barely_read=(0,))]


@rule("grid_sampler_2d grid_sampler_3d", _forward_axes)
def _sample(x: Value, grid: Value, *options: Any) -> Value:
    sums = np.zeros((2, math.prod(grid.shape[:-1]), x.shape[1]))
    for corner in _corners(x, grid, options):
        _add(sums, corner.points, corner.read(x) * corner.weight())
    return Value(*sums).reshape(*grid.shape[:-1], -1).moved(lambda array: np.moveaxis(array, -1, 1))


def _backward_axes(given: Arguments) -> list[Split]:
    x, grid = given.args[1:3]
    batch, *points = axes_for(grid.shape[:-1])
    whole, on_grid = [None] * len(points), [batch, *points, None]
    plane = [batch, Axis(x.shape[1]), *whole]
    arguments, planes = {0: plane, 1: plane, 2: [batch, *whole, None]}, [x for x in plane if x]
    to_input = Split(arguments, {0: plane}, [(planes, 4 * math.prod(grid.shape[1:-1]))])
    to_grid = {0: [batch, None, *points], 1: [batch, None, *whole], 2: on_grid}
    work = [([each for each in on_grid if each], 32 * x.shape[1])]
    return [to_input, Split(to_grid, {1: on_grid}, work, barely_read=(1,))]


def _input_gradient(upstream: Value, x: Value, grid: Value, options: Sequence[Any]) -> Value:
    starts = np.arange(0, math.prod(x.shape), math.prod(x.shape[2:])).reshape(x.shape[:2])
    targets, terms, doubts = [np.zeros(0, np.int64)], [np.zeros(0)], np.zeros(x.shape)
    for corner in _corners(x, grid, options):
        term = upstream[corner.points] * corner.weight()
        targets.append((starts[corner.samples] + corner.pixels[:, None]).ravel())
        terms.append(term.value.ravel())
        doubts += np.bincount(targets[-1], term.errors.ravel(), doubts.size).reshape(x.shape)
        # A point whose place rounding decides may have landed anywhere.
        doubts[np.unique(corner.samples[~np.isfinite(corner.weight().errors[:, 0])])] = np.inf
    zeros, source = Value(np.zeros(x.shape)), Value(np.concatenate(terms))
    return scattered(zeros, np.concatenate(targets), source, accumulate=True).loosened(doubts)


def _grid_gradient(upstream: Value, x: Value, grid: Value, options: Sequence[Any]) -> Value:
    sums = np.zeros((2, upstream.shape[0], grid.shape[-1]))
    for corner in _corners(x, grid, options):
        terms = upstream[corner.points] * corner.read(x)
        # The CPU adds the channels in the tensors' own dtype.
        drift = 2.0 ** (1 - precision().digits) * np.abs(terms.value).sum(1, keepdims=True)
        along = total(terms, 1, keep=True).loosened(drift)
        for dim in range(grid.shape[-1]):
            _add(sums, (corner.points, dim), (along * corner.weight(dim))[:, 0])
    return Value(*sums).reshape(*grid.shape)


@rule("grid_sampler_2d_backward grid_sampler_3d_backward", _backward_axes, knows_wanted=True)
def _sample_backward(
    upstream: Value, x: Value, grid: Value, *rest: Any, wanted: Collection[int]
) -> dict[int, Value]:
    *options, mask = rest
    upstream = upstream.moved(lambda array: np.moveaxis(array, 1, -1)).reshape(-1, x.shape[1])
    return {
        number: gradient(upstream, x, grid, options)
        for number, gradient in enumerate((_input_gradient, _grid_gradient))
        if number in wanted and mask[number]
    }
