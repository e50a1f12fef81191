"""Reductions over groups that an index or some offsets choose, as in `embedding_bag`."""

import functools
import math
from typing import Any

import numpy as np

from suregrad.doctor.host import Array
from suregrad.doctor.reference.formulas.indexing import beside, gathered, positions_in, scattered
from suregrad.doctor.reference.rules import Arguments, along, rule
from suregrad.doctor.reference.running_sums import RunningSum
from suregrad.doctor.reference.sampling import Axis, Split
from suregrad.doctor.reference.values import Value, lift, precision, rounded, total, where

_NEUTRAL = {"sum": 0, "mean": 0, "prod": 1, "amax": -np.inf, "amin": np.inf}
_BAG_MODES = ("sum", "mean", "amax")


def _folded(function: Any, start: Any, targets: Array, terms: Array) -> Array:
    result = np.array(start, order="C")
    function.at(result.reshape(-1), targets.ravel(), terms.ravel())
    return result


def _products(base: Value, targets: Array, source: Value) -> Value:
    def product(change: Any) -> Array:
        return _folded(np.multiply, change(base), targets, change(source))

    value, now = product(lambda x: x.value), precision()
    if not base.is_float:
        return Value(value)
    bound = product(lambda x: np.abs(x.value) * (1 + now.unit) + x.error)
    # A partial product can leave the dtype's range, although the whole does not.
    largest = product(lambda x: np.maximum(np.abs(x.value), 1))
    lost = np.where(largest > now.limit, np.inf, largest * now.tiny)
    return rounded(value, bound - np.abs(value) + lost)


def _settled(x: Value) -> Value:
    """A 16-bit running sum that is used further needs all the error that rounding explains."""
    return x.in_any_order() if isinstance(x, RunningSum) and precision().digits < 24 else x


def _reduced(base: Value, targets: Array, source: Value, how: str, with_base: bool) -> Value:
    """Reduces each element of `source` into the row-major position that `targets` gives it."""
    source = source.reshape(*targets.shape)
    hits = np.bincount(targets.ravel(), minlength=base.value.size).reshape(base.shape)
    if not with_base:
        neutral = _NEUTRAL[how]
        if not base.is_float and math.isinf(neutral):
            neutral = source.value.min(initial=0) if neutral < 0 else source.value.max(initial=0)
        base = where(hits > 0, Value(np.asarray(neutral, base.value.dtype)), base)
    if how == "prod":
        return _products(base, targets, source)
    if how in ("amax", "amin"):
        extreme = np.maximum if how == "amax" else np.minimum
        errors = _folded(np.maximum, base.errors, targets, source.errors)
        return Value(_folded(extreme, base.value, targets, source.value), errors)
    sums = scattered(base, targets, source, accumulate=True)
    if how == "sum":
        return sums
    counts = np.maximum(hits + with_base, 1)
    if not base.is_float:
        return Value(sums.value // counts)
    # The count, too, may be kept in the working dtype, where it stops growing.
    return _settled(sums) / Value(counts, np.maximum(counts - 2.0 ** precision().digits, 0))


@rule("scatter_reduce", along(1))
def _scatter_reduce(
    x: Value, dim: int, index: Value, source: Value, how: str, include_self: bool = True
) -> Value:
    if index.value.size == 0:
        return x
    targets = gathered(positions_in(x), dim, index.value)
    source = source.moved(np.atleast_1d)[tuple(map(slice, targets.shape))]
    return _reduced(x, targets, source, how, include_self)


@rule("scatter.reduce scatter.value_reduce", along(1))
def _scatter_with(x: Value, dim: int, index: Value, source: Any, *, reduce: str) -> Value:
    if not isinstance(source, Value):
        source = lift(float(source) if x.is_float else int(source)).broadcast_to(index.shape)
    return _scatter_reduce(x, dim, index, source, "sum" if reduce == "add" else "prod")


@rule("index_reduce", beside(0, 3))
def _index_reduce(
    x: Value, dim: int, index: Value, source: Value, how: str, include_self: bool = True
) -> Value:
    targets = np.take(np.atleast_1d(positions_in(x)), index.value.ravel(), dim)
    return _reduced(x, targets, source, how, include_self)


def _segments(data: Value, options: dict[str, Any]) -> tuple[tuple[int, ...], Array, Array]:
    """The result's shape, which elements are in a segment, and each one's place in the result."""
    if options.get("offsets") is not None:
        bounds = options["offsets"].value
    else:
        ends = options["lengths"].value.cumsum(-1)
        bounds = np.concatenate([np.zeros((*ends.shape[:-1], 1), np.int64), ends], -1)
    axis, count = bounds.ndim - 1, bounds.shape[-1] - 1
    shape, places = (
        (*data.shape[:axis], count, *data.shape[axis + 1 :]),
        np.arange(data.shape[axis]),
    )
    ids = np.apply_along_axis(np.searchsorted, -1, bounds, places, "right") - 1
    ids = np.broadcast_to(ids.reshape(ids.shape + (1,) * (data.ndim - ids.ndim)), data.shape)
    positions = np.arange(math.prod(shape)).reshape(shape)
    live = (ids >= 0) & (ids < count)
    return shape, live, np.take_along_axis(positions, np.clip(ids, 0, count - 1), axis)[live]


@rule("segment_reduce")
def _segment_reduce(data: Value, how: str, **options: Any) -> Value:
    how, initial = {"max": "amax", "min": "amin"}.get(how, how), options.get("initial")
    shape, live, targets = _segments(data, options)
    base = lift(float(_NEUTRAL[how] if initial is None else initial)).broadcast_to(shape)
    if how != "mean":
        return _reduced(base, targets, data[live], how, True)
    counts = np.bincount(targets, minlength=math.prod(shape)).reshape(shape)
    sums = _settled(_reduced(base, targets, data[live], "sum", True))
    return sums / Value(counts if initial is None else np.maximum(counts, 1))


@rule("_segment_reduce_backward")
def _segment_backward(upstream: Value, result: Value, data: Value, how: str, **options: Any) -> Any:
    _, live, targets = _segments(data, options)
    slopes, reduced = upstream.reshape(-1)[targets], result.reshape(-1)[targets]
    if how == "mean":
        slopes = slopes / Value(np.bincount(targets)[targets])
    elif how == "prod":
        slopes = slopes * reduced / data[live]
    elif how != "sum":  # equal extremes share the gradient, but not on every device
        is_best = data.value[live] == reduced.value
        is_tied = is_best & (np.bincount(targets, is_best)[targets] > 1)
        slopes = where(is_best, slopes, 0.0).loosened(np.where(is_tied, np.inf, 0.0))
    return scattered(Value(np.zeros(data.shape)), np.flatnonzero(live), slopes, accumulate=False)


def _bag_of(indices: Value, offsets: Value) -> Array:
    return np.searchsorted(offsets.value, np.arange(indices.value.size), "right") - 1


def _bag_axes(given: Arguments) -> list[Split]:
    width = Axis(given.args[0].shape[1])
    results = {0: [width], 1: [], 2: [], 3: [width]}
    return [Split({0: [width]}, results, [([width], given.args[1].numel())], barely_read=(0,))]


def _rows_of_maxima(
    best: Value, terms: Value, tokens: Array, targets: Array, chosen: Value
) -> Value:
    """Any row of the bag that holds its maximum will do."""
    holds = terms.value == best.value.ravel()[targets]
    rows = np.full(best.shape, -1)
    for matches in (holds, holds & (tokens[:, None] == chosen.value.ravel()[targets])):
        rows.reshape(-1)[targets[matches]] = tokens[np.nonzero(matches)[0]]
    return Value(rows, np.where(rows < 0, np.inf, 0.0))


@rule(
    "_embedding_bag _embedding_bag_forward_only",
    _bag_axes,
    sees_results=True,
    results_optional=True,
)
def _embedding_bag(
    weight: Value, indices: Value, offsets: Value, *options: Any, results: Any
) -> dict[int, Value]:
    defaults: Any = False, 0, False, None, False, -1
    _, mode, _, factors, has_end, padding = options + defaults[len(options) :]
    bags, count, width = _bag_of(indices, offsets), offsets.value.size - has_end, weight.shape[1]
    live = (indices.value != padding) & (bags >= 0) & (bags < count)
    tokens, targets = indices.value[live], bags[live, None] * width + np.arange(width)
    terms = weight[tokens] if factors is None else weight[tokens] * factors[live, None]
    found = {0: _reduced(Value(np.zeros((count, width))), targets, terms, _BAG_MODES[mode], False)}
    # Devices disagree on whether indices beyond the last offset belong to the last bag.
    doubt = np.where((np.arange(count) == count - 1) & (bags >= count).any(), np.inf, 0.0)
    found[0] = found[0].loosened(doubt[:, None])
    # The other results serve backward, and each device fills in only those that it needs.
    if results and results[1].shape == bags.shape and count:
        found[1] = Value(bags, np.where(live, 0.0, np.inf))
    if results and mode and results[2].shape == (count,):
        found[2] = Value(np.bincount(bags[live], minlength=count), doubt)
    if results and mode == 2 and results[3].shape == (count, width):
        rows = _rows_of_maxima(found[0], terms, tokens, targets, results[3])
        found[3] = rows.loosened(doubt[:, None])
    return found


def _bag_backward_axes(maxima_at: int, given: Arguments) -> list[Split]:
    count, _, mode = given.args[maxima_at + 1 : maxima_at + 4]
    rows, width = Axis(count), Axis(given.args[0].shape[1])
    arguments = {0: [width], maxima_at: [width] if mode == 2 else []}
    work = [([width], given.args[1].numel())]
    return [Split(arguments, {0: [rows, width]}, work, {"rows": rows})]


@rule("_embedding_bag_backward", functools.partial(_bag_backward_axes, 5), speed=4)
def _embedding_bag_backward(
    upstream: Value, indices: Value, offsets: Value, *rest: Any, rows: Array
) -> Value:
    bags = Value(_bag_of(indices, offsets))
    return _dense_backward(upstream, indices, bags, *rest[1:6], *rest[7:], rows=rows)


@rule("_embedding_bag_dense_backward", functools.partial(_bag_backward_axes, 4), speed=4)
def _dense_backward(
    upstream: Value, indices: Value, bag_of: Value, *rest: Any, rows: Array
) -> Value:
    sizes, maxima, _, by_frequency, mode, factors = rest[:6]
    padding = rest[6] if rest[6:] else -1
    (count, width), bags, tokens = upstream.shape, bag_of.value, indices.value
    zeros, live = (
        Value(np.zeros((len(rows), width))),
        (tokens != padding) & (bags >= 0) & bool(count),
    )
    beyond = np.isin(rows, tokens[live & (bags >= count)])
    bags = np.minimum(bags, count - 1)
    if mode == 2:
        filled = np.isin(np.arange(count), bags[live])[:, None] & np.isin(maxima.value, rows)
        targets = np.searchsorted(rows, maxima.value) * width + np.arange(width)
        return scattered(zeros, targets[filled], upstream[filled], accumulate=True)
    live &= np.isin(tokens, rows)
    terms = upstream[bags[live]] if factors is None else upstream[bags[live]] * factors[live, None]
    if mode == 1:
        terms = terms / sizes[bags[live], None]
    if by_frequency:
        terms = terms / Value(np.bincount(tokens)[tokens[live], None])
    targets = np.searchsorted(rows, tokens[live])[:, None] * width + np.arange(width)
    return scattered(zeros, targets, terms, True).loosened(np.where(beyond, np.inf, 0.0)[:, None])


def _sample_weight_axes(given: Arguments) -> list[Split]:
    tokens = Axis(given.args[2].numel())
    work = [([tokens], 2 * given.args[1].shape[1])]
    return [Split({}, {0: [tokens]}, work, {"chosen": tokens}, barely_read=(0, 1))]


@rule("_embedding_bag_per_sample_weights_backward", _sample_weight_axes)
def _sample_weights_backward(
    upstream: Value, weight: Value, indices: Value, *rest: Any, chosen: Array
) -> Value:
    offsets, padding = rest[0], rest[3] if rest[3:] else -1
    bags, tokens = _bag_of(indices, offsets)[chosen], indices.value[chosen]
    products = total(upstream[np.minimum(bags, upstream.shape[0] - 1)] * weight[tokens], 1)
    doubt = np.where(bags < upstream.shape[0], 0.0, np.inf)
    return where(tokens != padding, products, 0.0).loosened(doubt)
