"""Operations that move elements where an index tensor says."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from suregrad.doctor.host import Array
from suregrad.doctor.reference.rules import Arguments, Unverifiable, along, axes_for, rule
from suregrad.doctor.reference.running_sums import Tally, accumulated, by_target
from suregrad.doctor.reference.sampling import Axis, Split
from suregrad.doctor.reference.values import Operand, Value, lift, precision, where


def _index(indices: Sequence[Value | None]) -> tuple[Any, ...]:
    if any(each is not None and np.any(each.error) for each in indices):
        raise Unverifiable("rounding decides which elements it takes")
    return tuple(slice(None) if each is None else each.value for each in indices)


def _adder(shape: Sequence[int], targets: Array) -> Callable[[Array], Array]:
    """Adds each element to the row-major position that `targets` gives it."""

    def add(array: Array) -> Array:
        weights = np.broadcast_to(array, targets.shape).ravel()
        sums = np.bincount(targets.ravel(), weights, math.prod(shape)).reshape(shape)
        return sums if array.dtype.kind == "f" else sums.astype(np.int64)

    return add


def _added_at(shape: Sequence[int], targets: Array, x: Value, base: Value | None = None) -> Value:
    def replay() -> Tally:
        return by_target(x.value, targets, np.zeros(shape) if base is None else base.value)

    add = _adder(shape, targets)
    return accumulated(add, x, add(np.ones(())), replay, base)


def _positions(x: Value) -> Array:
    return np.arange(math.prod(x.shape)).reshape(x.shape)


def scattered(base: Value, targets: Array, source: Value, accumulate: bool) -> Value:
    extra = max(source.ndim - targets.ndim, 0)
    source = source.reshape(*source.shape[extra:]).broadcast_to(targets.shape)
    if accumulate:
        return _added_at(base.shape, targets, source.as_float() if base.is_float else source, base)
    chosen = np.zeros(base.shape, np.int64)
    chosen.reshape(-1)[targets.ravel()] = np.arange(targets.size)
    hits = _adder(base.shape, targets)(np.ones((), np.int64))
    if not targets.size:
        return base
    result = where(hits > 0, source.reshape(-1)[chosen], base)
    # Of several elements for one place, a kernel may keep any.
    return result.loosened(np.where(hits > 1, np.inf, 0.0))


def _trailing_axes(given: Arguments) -> list[Split]:
    x, indices = given.args[:2]
    masks = [each.ndim if each is not None and each.element_size() == 1 else 1 for each in indices]
    axes = axes_for(x.shape[sum(masks) :])
    return [Split({0: axes, 2: axes}, {0: axes})]


@rule("index.Tensor _unsafe_index", _trailing_axes, barely_read=(0,))
def _take(x: Value, indices: Sequence[Value | None]) -> Value:
    return x[_index(indices)]


@rule("index_put _index_put_impl _unsafe_index_put", _trailing_axes)
def _put(
    x: Value, indices: Sequence[Value | None], source: Value, accumulate: bool = False, *unsafe: Any
) -> Value:
    return scattered(x, np.asarray(_positions(x)[_index(indices)]), source, accumulate)


def _beside(*tensors: int) -> Callable[[Arguments], list[Split]]:
    def splits(given: Arguments) -> list[Split]:
        x, dim = given.args[:2]
        axes = axes_for(x.shape, [dim % max(x.ndim, 1)])
        return [Split(dict.fromkeys(tensors, axes), {0: axes})]

    return splits


@rule("index_select", _beside(0), barely_read=(0,))
def _index_select(x: Value, dim: int, index: Value) -> Value:
    return x.moved(lambda array: np.take(np.atleast_1d(array), index.value.ravel(), dim))


@rule("index_add", _beside(0, 3))
def _index_add(x: Value, dim: int, index: Value, source: Value, alpha: float = 1) -> Value:
    targets = np.take(np.atleast_1d(_positions(x)), index.value.ravel(), dim)
    return scattered(x, targets, source if alpha == 1 else source * alpha, accumulate=True)


def _gathered(array: Array, dim: int, index: Array) -> Array:
    array, index = np.atleast_1d(array, index)
    if index.size == 0:
        return np.zeros(index.shape, array.dtype)
    bounds = [slice(None) if d == dim % array.ndim else slice(n) for d, n in enumerate(index.shape)]
    return np.take_along_axis(array[tuple(bounds)], index, dim)


@rule("gather", along(1), barely_read=(0,))
def _gather(x: Value, dim: int, index: Value, sparse_grad: bool = False) -> Value:
    return x.moved(lambda array: _gathered(array, dim, index.value))


@rule("scatter", along(1))
def _scatter(x: Value, dim: int, index: Value, source: Operand, reduce: str | None = None) -> Value:
    if reduce not in (None, "add"):
        raise Unverifiable(f"it has no float64 reference for reduce={reduce!r}")
    source = lift(source if isinstance(source, Value) or x.is_float else int(source))
    if index.value.size == 0:
        return x
    if source.ndim:
        source = source[tuple(map(slice, index.shape))]
    return scattered(x, _gathered(_positions(x), dim, index.value), source, reduce == "add")


rule("scatter_add", along(1))(lambda x, dim, index, source: _scatter(x, dim, index, source, "add"))


def _embedding_axes(given: Arguments) -> list[Split]:
    tokens = axes_for(given.args[1].shape)
    return [Split({1: tokens}, {0: [*tokens, None]})]


@rule("embedding", _embedding_axes, barely_read=(0,))
def _embedding(weight: Value, indices: Value, *options: Any) -> Value:
    return weight[indices.value]


def _embedding_backward_axes(given: Arguments) -> list[Split]:
    rows, width = Axis(given.args[2]), Axis(given.args[0].shape[-1])
    return [Split({0: [width]}, {0: [rows, width]}, positions={"rows": rows})]


@rule("embedding_dense_backward", _embedding_backward_axes, speed=4)
def _embedding_backward(
    upstream: Value, indices: Value, count: int, padding: int, by_frequency: bool, *, rows: Array
) -> Value:
    tokens, width = indices.value.ravel(), upstream.shape[-1]
    live = np.isin(tokens, rows) & (tokens != padding)
    source = upstream.reshape(tokens.size, width)[live]
    if by_frequency:
        source = source / Value(np.bincount(tokens)[tokens[live], None])
    targets = np.searchsorted(rows, tokens[live])[:, None] * width + np.arange(width)
    return _added_at((len(rows), width), targets, source)


rule("nonzero")(lambda x: Value(np.argwhere(x.value)))


@rule("masked_select")
def _masked_select(x: Value, mask: Value) -> Value:
    shape = np.broadcast_shapes(x.shape, mask.shape)
    return x.broadcast_to(shape)[np.broadcast_to(mask.value, shape)]


@rule("masked_scatter")
def _masked_scatter(x: Value, mask: Value, source: Value) -> Value:
    x = x.broadcast_to(np.broadcast_shapes(x.shape, mask.shape))
    targets = np.flatnonzero(np.broadcast_to(mask.value, x.shape))
    return scattered(x, targets, source.reshape(-1)[: len(targets)], accumulate=False)


@rule("bincount")
def _bincount(x: Value, weights: Value | None = None, minlength: int = 0) -> Value:
    length = max(minlength, int(x.value.max(initial=-1)) + 1)
    source = Value(np.ones(x.shape, np.int64)) if weights is None else weights
    return _added_at((length,), x.value, source)


@rule("histc")
def _histogram(x: Value, bins: int = 100, min: float = 0, max: float = 0) -> Value:
    if min == max:
        raise Unverifiable("it has no float64 reference for a range that the data sets")
    inside = x.value[(x.value >= min) & (x.value <= max)]
    places = (inside - min) * bins / (max - min)
    now = precision()
    doubt = 1e-2 + now.unit * places
    is_near = np.abs(places - np.rint(places)) < doubt
    is_near &= (inside % 1 != 0) | (now.unit > now.wide)  # 32 bits place whole numbers exactly
    at_edge = np.bincount(np.rint(places[is_near]).astype(np.int64), minlength=bins + 1)
    reach = math.ceil(doubt.max(initial=1))  # how many bins an element may stray
    near_edge = np.convolve(at_edge, np.ones(2 * reach))[reach : reach + bins]
    ones = Value(np.ones(inside.shape, float if x.is_float else np.int64))
    counts = _added_at((bins,), np.minimum(places.astype(np.int64), bins - 1), ones)
    return counts.loosened(near_edge)
