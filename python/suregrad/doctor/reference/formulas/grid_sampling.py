"""`grid_sample`, in two and three dimensions."""

import functools
import itertools
import operator
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from suregrad.doctor.host import Array
from suregrad.doctor.reference.formulas.indexing import scattered
from suregrad.doctor.reference.formulas.resampling import cubic, triangle
from suregrad.doctor.reference.rules import Arguments, axes_for, rule
from suregrad.doctor.reference.sampling import Axis, Split
from suregrad.doctor.reference.values import Value, joined, precision, total

_BILINEAR, _NEAREST, _BICUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)
_KERNELS = {_BILINEAR: triangle, _NEAREST: lambda d: (np.abs(d) <= 0.5) * 1.0, _BICUBIC: cubic}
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
            return change * (scale / (2 * _STEP))

        found, change = _around(weight, centre, doubt), _around(slope, centre, doubt + 2 * _STEP)
        if mode == _NEAREST:  # half way between two pixels, either may be taken
            found = found.loosened(inside * (np.abs(np.abs(place - moved(centre)) - 0.5) <= doubt))
        # The cubic's coefficients cancel, so its error does not shrink with the weight.
        slack = (found.value != 0) * (2 * now.unit if mode == _BICUBIC else now.unit / 4) + unknown
        change = change.loosened(scale * (slack + 1e-8 * (change.value != 0)))
        return _Tap(np.clip(source, 0, size - 1).astype(np.int64), found.loosened(slack), change)

    reach, first = 3 if mode == _BICUBIC else 2, np.floor(moved(centre))
    return [tap(first + offset) for offset in range(1 - reach, reach + 1)]


def _matters(weight: Value) -> Array:
    result: Array = (weight.value != 0) | (weight.errors != 0)
    return result


def _corners(x: Value, grid: Value, options: Sequence[Any]) -> Iterator[tuple[Array, list[_Tap]]]:
    """Each neighbour's positions in x's flattened planes, and its taps in the order of the grid."""
    sizes, points = x.shape[:1:-1], grid.reshape(grid.shape[0], 1, -1, grid.shape[-1])
    each = [_taps(points[..., dim], size, *options) for dim, size in enumerate(sizes)]
    each = [[x for x in taps if (_matters(x.weight) | _matters(x.slope)).any()] for taps in each]
    for taps in itertools.product(*each):
        yield np.ravel_multi_index([tap.place for tap in taps], sizes, order="F"), list(taps)


def _product(factors: Sequence[Value]) -> Value:
    return functools.reduce(operator.mul, factors)


def _read(x: Value, places: Array) -> Value:
    return x.moved(lambda array: np.take_along_axis(array.reshape(*x.shape[:2], -1), places, 2))


def _forward_axes(given: Arguments) -> list[Split]:
    x, grid = given.args[:2]
    batch, *points = axes_for(grid.shape[:-1])
    result = [batch, Axis(x.shape[1]), *points]
    arguments = {0: [*result[:2], *[None] * len(points)], 1: [batch, *points, None]}
    work = [([each for each in result if each], 16)]
    return [Split(arguments, {0: result}, work, barely_read=(0,))]


@rule("grid_sampler_2d grid_sampler_3d", _forward_axes)
def _sample(x: Value, grid: Value, *options: Any) -> Value:
    result = Value(np.zeros((*x.shape[:2], grid.value[0, ..., 0].size)))
    for places, taps in _corners(x, grid, options):
        result = result + _read(x, places) * _product([tap.weight for tap in taps])
    return result.reshape(*x.shape[:2], *grid.shape[1:-1])


def _backward_axes(given: Arguments) -> list[Split]:
    x, grid = given.args[1:3]
    batch, *points = axes_for(grid.shape[:-1])
    whole, on_grid = [None] * len(points), [batch, *points, None]
    plane = [batch, Axis(x.shape[1]), *whole]
    to_input = Split({0: plane, 1: plane, 2: [batch, *whole, None]}, {0: plane})
    to_grid = {0: [batch, None, *points], 1: [batch, None, *whole], 2: on_grid}
    work = [([each for each in on_grid if each], 32 * x.shape[1])]
    return [to_input, Split(to_grid, {1: on_grid}, work, barely_read=(1,))]


def _input_gradient(upstream: Value, x: Value, grid: Value, options: Sequence[Any]) -> Value:
    starts = np.arange(0, x.value.size, x.value[0, 0].size).reshape(*x.shape[:2], 1)
    targets, terms = [np.zeros(0, np.int64)], [Value(np.zeros(0))]
    doubts = np.zeros(x.value.size)
    for places, taps in _corners(x, grid, options):
        live = functools.reduce(operator.and_, (_matters(tap.weight) for tap in taps))
        live = np.broadcast_to(live, upstream.shape)
        weights = _product([tap.weight.broadcast_to(live.shape)[live] for tap in taps])
        term = upstream[live] * weights
        targets.append((starts + places)[live])
        terms.append(Value(term.value))
        doubts += np.bincount(targets[-1], term.errors, len(doubts))
    zeros, source = Value(np.zeros(x.shape)), joined(np.concatenate, terms)
    return scattered(zeros, np.concatenate(targets), source, True).loosened(doubts.reshape(x.shape))


def _grid_gradient(upstream: Value, x: Value, grid: Value, options: Sequence[Any]) -> Value:
    parts = [Value(np.zeros((x.shape[0], 1, upstream.shape[2])))] * grid.shape[-1]
    for places, taps in _corners(x, grid, options):
        terms = upstream * _read(x, places)
        # The CPU adds the channels in the tensors' own dtype.
        drift = 2.0 ** -precision().digits * np.abs(terms.value).sum(1, keepdims=True)
        along = total(terms, 1, keep=True).loosened(2 * drift)
        for dim in range(len(parts)):
            factors = [tap.slope if at == dim else tap.weight for at, tap in enumerate(taps)]
            parts[dim] = parts[dim] + along * _product(factors)
    return joined(lambda arrays: np.stack(arrays, -1), parts).reshape(*grid.shape)


@rule("grid_sampler_2d_backward grid_sampler_3d_backward", _backward_axes, knows_wanted=True)
def _sample_backward(
    upstream: Value, x: Value, grid: Value, *rest: Any, wanted: Collection[int]
) -> dict[int, Value]:
    *options, mask = rest
    upstream = upstream.reshape(*x.shape[:2], -1)
    return {
        number: gradient(upstream, x, grid, options)
        for number, gradient in enumerate((_input_gradient, _grid_gradient))
        if number in wanted and mask[number]
    }
