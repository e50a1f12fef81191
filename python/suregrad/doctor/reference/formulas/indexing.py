"""Operations that move elements where an index tensor says."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from suregrad.doctor.host import Array
from suregrad.doctor.reference.formulas.elementwise import compare
from suregrad.doctor.reference.formulas.reductions import norm
from suregrad.doctor.reference.rules import Arguments, Unverifiable, along, axes_for, rule
from suregrad.doctor.reference.running_sums import Tally, accumulated, by_target
from suregrad.doctor.reference.sampling import Axis, Split
from suregrad.doctor.reference.values import Operand, Stored, Value, lift, precision, where


def exactly(x: Value) -> Array:
    """For values that decide which elements are taken."""
    if np.any(x.error):
        raise Unverifiable("rounding or a tie decides which elements it takes")
    return x.value


def _index(indices: Sequence[Value | None]) -> tuple[Any, ...]:
    return tuple(slice(None) if each is None else exactly(each) for each in indices)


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


def positions_in(x: Value) -> Array:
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
    return scattered(x, np.asarray(positions_in(x)[_index(indices)]), source, accumulate)


def beside(*tensors: int) -> Callable[[Arguments], list[Split]]:
    def splits(given: Arguments) -> list[Split]:
        x, dim = given.args[:2]
        axes = axes_for(x.shape, [dim % max(x.ndim, 1)])
        return [Split(dict.fromkeys(tensors, axes), {0: axes})]

    return splits


@rule("index_select", beside(0), barely_read=(0,))
def _index_select(x: Value, dim: int, index: Value) -> Value:
    return x.moved(lambda array: np.take(np.atleast_1d(array), exactly(index).ravel(), dim))


@rule("index_add", beside(0, 3))
def _index_add(x: Value, dim: int, index: Value, source: Value, alpha: float = 1) -> Value:
    targets = np.take(np.atleast_1d(positions_in(x)), index.value.ravel(), dim)
    return scattered(x, targets, source if alpha == 1 else source * alpha, accumulate=True)


def gathered(array: Array, dim: int, index: Array) -> Array:
    array, index = np.atleast_1d(array, index)
    if index.size == 0:
        return np.zeros(index.shape, array.dtype)
    bounds = [slice(None) if d == dim % array.ndim else slice(n) for d, n in enumerate(index.shape)]
    return np.take_along_axis(array[tuple(bounds)], index, dim)


@rule("gather", along(1), barely_read=(0,))
def _gather(x: Value, dim: int, index: Value, sparse_grad: bool = False) -> Value:
    return x.moved(lambda array: gathered(array, dim, exactly(index)))


@rule("scatter.src scatter.value", along(1))
def _scatter(x: Value, dim: int, index: Value, source: Operand, adds: bool = False) -> Value:
    source = lift(source if isinstance(source, Value) or x.is_float else int(source))
    if index.value.size == 0:
        return x
    if source.ndim:
        source = source[tuple(map(slice, index.shape))]
    return scattered(x, gathered(positions_in(x), dim, exactly(index)), source, adds)


rule("scatter_add", along(1))(lambda x, dim, index, source: _scatter(x, dim, index, source, True))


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


@rule("embedding_renorm", barely_read=(0,))
def _embedding_renorm(weight: Value, indices: Value, most: float, p: float) -> Value:
    rows = np.unique(indices.value)
    lengths = norm(weight[rows], p, 1, keepdim=True)
    shrunk = weight[rows] * compare(np.minimum, most / (lengths + 1e-7), 1.0)
    return scattered(weight, positions_in(weight)[rows], shrunk, accumulate=False)


rule("take", barely_read=(0,))(lambda x, index: x.reshape(-1)[exactly(index)])


@rule("put")
def _put_flat(x: Value, index: Value, source: Value, accumulate: bool = False) -> Value:
    targets = positions_in(x).ravel()[exactly(index).ravel()]
    return scattered(x, targets, source.reshape(-1), accumulate)


def _nonzero(x: Value) -> Value:
    return Value(np.argwhere(exactly(compare(np.not_equal, x, 0)) if not x.exact else x.value))


# It takes no longer than the kernel does, so it is checked whole at any size.
rule("nonzero", lambda given: [Split({}, {0: ()}, bounded=True)])(_nonzero)


@rule("nonzero_static")
def _nonzero_static(x: Value, size: int, fill_value: int = -1) -> Value:
    found = _nonzero(x).value[:size]
    return Value(np.pad(found, [(0, size - len(found)), (0, 0)], constant_values=fill_value))


@rule("repeat_interleave.Tensor")
def _repeat_interleave(repeats: Value, output_size: int | None = None) -> Value:
    places = np.repeat(np.arange(repeats.shape[0]), exactly(repeats))
    return Stored(places, getattr(repeats, "dtype", torch.int64))


@rule("masked_select")
def _masked_select(x: Value, mask: Value) -> Value:
    shape = np.broadcast_shapes(x.shape, mask.shape)
    return x.broadcast_to(shape)[np.broadcast_to(exactly(mask), shape)]


@rule("masked_scatter")
def _masked_scatter(x: Value, mask: Value, source: Value) -> Value:
    x = x.broadcast_to(np.broadcast_shapes(x.shape, mask.shape))
    targets = np.flatnonzero(np.broadcast_to(mask.value, x.shape))
    return scattered(x, targets, source.reshape(-1)[: len(targets)], accumulate=False)


@rule("masked_scatter_backward")
def _masked_scatter_backward(upstream: Value, mask: Value, sizes: Sequence[int]) -> Value:
    taken = _masked_select(upstream, mask)
    return taken.moved(lambda array: np.pad(array, (0, math.prod(sizes) - len(array)))).reshape(
        *sizes
    )


@rule("bincount")
def _bincount(x: Value, weights: Value | None = None, minlength: int = 0) -> Value:
    length = max(minlength, int(x.value.max(initial=-1)) + 1)
    source = Value(np.ones(x.shape, np.int64)) if weights is None else weights.as_float()
    return _added_at((length,), x.value, source)


@rule("histc")
def _histogram(x: Value, bins: int = 100, min: float = 0, max: float = 0) -> Value:
    if min == max and x.value.size:
        min, max = x.value.min(), x.value.max()
    if min == max:
        min, max = min - 1, max + 1
    inside = x.value[(x.value >= min) & (x.value <= max)]
    places = (inside - min) * bins / (max - min)
    now = precision()
    doubt = 1e-2 + now.unit * places
    is_near = np.abs(places - np.rint(places)) < doubt
    is_near &= (inside % 1 != 0) | (now.unit > now.wide)  # 32 bits place whole numbers exactly
    at_edge = np.bincount(np.rint(places[is_near]).astype(np.int64), minlength=bins + 1)
    reach = math.ceil(doubt.max(initial=1))  # how many bins an element may stray
    near_edge = np.convolve(at_edge, np.ones(2 * reach))[reach : reach + bins]
    for end, bound in ((0, min), (-1, max)):  # the kernel may round the range itself
        near_edge[end] += np.sum((x.value != bound) & np.isclose(x.value, bound, now.unit, 0))
    ones = Value(np.ones(inside.shape, float if x.is_float else np.int64))
    counts = _added_at((bins,), np.minimum(places.astype(np.int64), bins - 1), ones)
    return counts.loosened(near_edge)
