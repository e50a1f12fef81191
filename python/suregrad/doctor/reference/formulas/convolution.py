"""Convolution and pooling, in any number of dimensions."""

import functools
import itertools
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from suregrad.doctor.host import Array
from suregrad.doctor.reference.formulas.indexing import scattered
from suregrad.doctor.reference.rules import Arguments, Splitter, axes_for, rule
from suregrad.doctor.reference.running_sums import RunningSum, Tally, one_by_one, relative_error
from suregrad.doctor.reference.sampling import Axis, Split, TensorAxes
from suregrad.doctor.reference.values import Value, contract, precision, rounded, total


def _each(values: Sequence[int] | int, dims: int) -> list[int]:
    listed = [values] if isinstance(values, int) else list(values)
    return listed * dims if len(listed) == 1 else listed


class _Windows(NamedTuple):
    """How a kernel slides over the `large` side to give the `small` one."""

    large: Sequence[int]
    small: Sequence[int]
    kernel: Sequence[int]
    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]

    def taps(self) -> Iterator[tuple[tuple[Any, ...], tuple[Any, ...], tuple[Any, ...]]]:
        """For each element of the kernel: its index, and the parts of both sides that it joins."""
        for tap in itertools.product(*map(range, self.kernel)):
            large, small = [], []
            for dim, offset in enumerate(tap):
                step, start = self.stride[dim], offset * self.dilation[dim] - self.padding[dim]
                first = max(-(start // step), 0)
                end = max(min(self.small[dim], -((start - self.large[dim]) // step)), first)
                small.append(slice(first, end))
                large.append(slice(start + first * step, start + end * step, step))
            yield (..., *tap), (..., *large), (..., *small)


def _by_group(x: Array, groups: int) -> Array:
    """[batch, channel, ...] as [batch, group, channel, position]."""
    return x.reshape(x.shape[0], groups, x.shape[1] // groups, math.prod(x.shape[2:]))


def _slide(windows: _Windows, groups: int, large: Array, weight: Array) -> Array:
    result = np.zeros((large.shape[0], weight.shape[0], *windows.small))
    for tap, source, target in windows.taps():
        part = weight[tap].reshape(groups, -1, weight.shape[1]) @ _by_group(large[source], groups)
        result[target] += part.reshape(result[target].shape)
    return result


def _spread(windows: _Windows, groups: int, small: Array, weight: Array) -> Array:
    result = np.zeros((small.shape[0], weight.shape[1] * groups, *windows.large))
    for tap, target, source in windows.taps():
        matrices = weight[tap].reshape(groups, -1, weight.shape[1]).swapaxes(1, 2)
        part = matrices @ _by_group(small[source], groups)
        result[target] += part.reshape(result[target].shape)
    return result


def _correlate(windows: _Windows, groups: int, small: Array, large: Array) -> Array:
    result = np.zeros((small.shape[1], large.shape[1] // groups, *windows.kernel))
    for tap, in_large, in_small in windows.taps():
        a, b = _by_group(small[in_small], groups), _by_group(large[in_large], groups)
        result[tap] = (a @ b.swapaxes(2, 3)).sum(0).reshape(result.shape[:2])
    return result


def _convolved(
    function: Callable[..., Array], windows: _Windows, groups: int, *pair: Value
) -> Value:
    """Winograd and FFT kernels spread their error over the neighbouring results."""
    a, b = pair
    sums = a.shape[0] * math.prod(windows.small) if function is _correlate else b.value.size
    result = contract(functools.partial(function, windows, groups), a, b, sums)
    spatial = tuple(range(2, result.ndim))
    errors = np.nan_to_num(result.errors, nan=np.inf)
    return Value(result.value, errors + errors.mean(spatial, keepdims=True) if errors.size else 0.0)


def _weight_gradient(windows: _Windows, groups: int, small: Value, large: Value) -> Value:
    """Without oneDNN, the CPU rounds it after each sample of the batch."""
    result = _convolved(_correlate, windows, groups, small, large)

    def replay() -> Tally:
        pairs = zip(small.value[:, None], large.value[:, None], strict=True)
        parts = (_correlate(windows, groups, *pair) for pair in pairs)
        return one_by_one(parts, np.zeros(result.shape))

    return RunningSum(result, replay, result.error)


def _windows(x: Any, weight: Any, options: Sequence[Any]) -> _Windows:
    dims = weight.ndim - 2
    stride, padding, dilation, extra = (_each(options[at], dims) for at in (0, 1, 2, 4))
    given, other = x.shape[2:], []
    for dim, size in enumerate(given):
        reach = dilation[dim] * (weight.shape[2 + dim] - 1) + 1 - 2 * padding[dim]
        transposed = (size - 1) * stride[dim] + reach + extra[dim]
        other.append(transposed if options[3] else (size - reach) // stride[dim] + 1)
    sides = (other, given) if options[3] else (given, other)
    return _Windows(sides[0], sides[1], weight.shape[2:], stride, padding, dilation)


class _Channels(NamedTuple):
    """TensorAxes for a convolution's tensors, where `into` and `out` are channel axes or None."""

    dims: int
    transposed: bool
    grouped: bool

    def data(self, batch: Axis | None, channel: Axis | None) -> TensorAxes:
        return [batch, channel, *[None] * self.dims]

    def weight(self, into: Axis | None, out: Axis | None) -> TensorAxes:
        pair = (into, None) if self.grouped else (into, out) if self.transposed else (out, into)
        return [*pair, *[None] * self.dims]


def _conv_axes(x: Any, weight: Any, transposed: bool, groups: int) -> tuple[Any, ...]:
    channels = _Channels(weight.ndim - 2, transposed, groups > 1)
    if groups > 1:
        group = Axis(groups)
        return channels, Axis(x.shape[0]), group, group, group
    return channels, Axis(x.shape[0]), Axis(x.shape[1]), Axis(weight.shape[int(transposed)]), None


def _forward_axes(given: Arguments) -> list[Split]:
    x, weight = given.args[:2]
    channels, batch, _, out, group = _conv_axes(x, weight, given.args[6], given.args[8])
    arguments: Any = {0: channels.data(batch, group), 1: channels.weight(group, out), 2: [out]}
    return [Split(arguments, {0: channels.data(batch, out)})]


def _backward_axes(given: Arguments) -> list[Split]:
    x, weight = given.args[1:3]
    channels, batch, into, out, group = _conv_axes(x, weight, given.args[7], given.args[9])
    to_input: Any = [
        channels.data(batch, group),
        channels.data(batch, into),
        channels.weight(into, group),
    ]
    to_weight: Any = [
        channels.data(None, out),
        channels.data(None, into),
        channels.weight(into, out),
    ]
    return [
        Split(dict(enumerate(to_input)), {0: to_input[1]}),
        Split(dict(enumerate(to_weight)), {1: to_weight[2], 2: [out]}),
    ]


def _groups_in_sample(x: Value, weight: Value, options: Sequence[Any], upstream: Any = None) -> int:
    if options[5] == 1:
        return 1
    if not options[3]:
        return x.shape[1] // weight.shape[1]
    return int(upstream.shape[1] // weight.shape[1])


@rule("convolution _convolution", _forward_axes, product="conv", sees_results=True)
def _convolution(x: Value, weight: Value, bias: Value | None, *options: Any, results: Any) -> Value:
    windows = _windows(x, weight, options)
    groups = _groups_in_sample(x, weight, options, results[0] if results else None)
    result = _convolved(_spread if options[3] else _slide, windows, groups, x, weight)
    return result if bias is None else result + bias.reshape(-1, *[1] * (x.ndim - 2))


@rule("convolution_backward", _backward_axes, product="conv", knows_wanted=True)
def _convolution_backward(
    upstream: Value, x: Value, weight: Value, bias: Any, *options: Any, wanted: Collection[int]
) -> dict[int, Value]:
    windows, groups = _windows(x, weight, options), _groups_in_sample(x, weight, options, upstream)
    transposed, mask, found = options[3], options[6], {}
    if 0 in wanted and mask[0]:
        found[0] = _convolved(_slide if transposed else _spread, windows, groups, upstream, weight)
    if 1 in wanted and mask[1]:
        pair = (x, upstream) if transposed else (upstream, x)
        found[1] = _weight_gradient(windows, groups, *pair)
    if 2 in wanted and mask[2]:
        sums = total(upstream, (0, *range(2, x.ndim)))
        found[2] = sums.loosened(sums.error * (1 + precision().product / precision().unit))
    return found


def _planes(dims: int) -> Splitter:
    def splits(given: Arguments) -> list[Split]:
        axes = [*axes_for(given.args[0].shape[:-dims]), *[None] * dims]
        return [Split({key: axes for key, _ in given.tensors()}, {0: axes, 1: axes})]

    return splits


def _pool_windows(large: Value, small: Value, dims: int, *options: Any) -> _Windows:
    kernel, stride, padding, dilation = (*options, *((), 0, 1)[len(options) - 1 :])[:4]
    each = (_each(option, dims) for option in (kernel, stride or kernel, padding, dilation))
    return _Windows(large.shape[-dims:], small.shape[-dims:], *each)


def _largest(x: Value, windows: _Windows) -> Array:
    best = np.full((*x.shape[: -len(windows.small)], *windows.small), -np.inf)
    for _, source, target in windows.taps():
        best[target] = np.maximum(best[target], x.value[source])
    return best


@rule("max_pool2d", _planes(2), sees_results=True)
def _max_pool_without_indices(x: Value, *options: Any, results: list[Value]) -> Value:
    return Value(_largest(x, _pool_windows(x, results[0], 2, *options[:4])))


@rule("max_pool2d_backward", _planes(2))
def _max_pool_backward_without_indices(upstream: Value, x: Value, *options: Any) -> Value:
    """MPS's. Where several elements tie, each may get any share of the window's gradient."""
    windows = _pool_windows(x, upstream, 2, *options[:4])
    best, ties = _largest(x, windows), np.zeros(upstream.shape)
    for _, source, target in windows.taps():
        ties[target] += x.value[source] == best[target]
    share = np.where(ties == 1, upstream.value, upstream.value / 2)
    doubt = np.abs(upstream.value) * (relative_error(math.prod(windows.kernel)) + (ties > 1) / 2)
    value, error = np.zeros(x.shape), np.zeros(x.shape)
    for _, source, target in windows.taps():
        holds_best = x.value[source] == best[target]
        value[source] += np.where(holds_best, share[target], 0)
        error[source] += np.where(holds_best, doubt[target], 0)
        error[source] += np.where(np.isfinite(best[target]), 0, np.inf)
    return rounded(value, error)


def _max_pool(dims: int, x: Value, *options: Any, results: list[Value]) -> list[Value]:
    best = _largest(x, _pool_windows(x, results[0], dims, *options[:4]))
    planes = x.value.reshape(*x.shape[:-dims], -1)
    chosen = np.clip(results[1].value.reshape(*x.shape[:-dims], -1), 0, planes.shape[-1] - 1)
    holds_best = np.take_along_axis(planes, chosen, -1).reshape(best.shape) == best
    indices = np.where(holds_best, results[1].value, -1)
    return [Value(best), Value(indices, np.where(np.isfinite(best), 0.0, np.inf))]


def _max_pool_backward(dims: int, upstream: Value, x: Value, *options: Any) -> Value:
    planes = np.arange(math.prod(x.shape[:-dims])).reshape(*x.shape[:-dims], *[1] * dims)
    targets = planes * math.prod(x.shape[-dims:]) + options[-1].value
    return scattered(Value(np.zeros(x.shape)), targets, upstream, accumulate=True)


def _averages(large: int, small: int, window: Sequence[int] | None, count_padding: bool) -> Array:
    """A [small, large] matrix of one dimension's weights. Without a window, pooling is adaptive."""
    places, positions = np.arange(small)[:, None], np.arange(large)
    if window is None:
        start, end = places * large // small, -(-(places + 1) * large // small)
    else:
        kernel, stride, padding = window
        start = places * stride - padding
        end = np.minimum(start + kernel, large + padding)
    inside = (positions >= start) & (positions < end)
    weights: Array = inside / ((end - start) if count_padding else inside.sum(1, keepdims=True))
    return weights


def _nonzeros_in_turn(matrix: Array) -> list[tuple[Array, Array]]:
    """The column and the value of each row's first nonzero element, then its second, and so on."""
    columns = np.argsort(matrix == 0, 1, kind="stable")[:, : np.count_nonzero(matrix, 1).max()]
    return list(zip(columns.T, np.take_along_axis(matrix, columns, 1).T, strict=True))


def _pooled(x: Value, matrices: Sequence[Array], divides_last: bool) -> Value:
    """x after one matrix of weights for each of its last dimensions.

    Forward adds and then divides, and backward divides first. Their sums stall at other values.
    """

    def apply(array: Array, each: Sequence[Array]) -> Array:
        for dim, matrix in enumerate(each, -len(each)):
            array = np.moveaxis(np.tensordot(array, matrix, (dim, 1)), -1, dim)
        return array

    def replay() -> Tally:
        tally = Tally.starting_at(np.zeros(value.shape))
        last = math.prod(np.ix_(*(matrix.max(1) for matrix in matrices))) if divides_last else 1.0
        for turn in itertools.product(*map(_nonzeros_in_turn, matrices)):
            columns, weights = (np.ix_(*each) for each in zip(*turn, strict=True))
            tally.add(x.value[(..., *columns)] * (math.prod(weights) / last))
        return tally.scaled(last)

    terms = math.prod(np.ix_(*(np.count_nonzero(matrix, 1) for matrix in matrices)))
    value, squared = apply(x.value, matrices), [np.square(matrix) for matrix in matrices]
    norm = np.sqrt(apply(np.square(x.value), squared))
    noise = precision().unit * norm + (0.0 if x.exact else apply(x.errors, matrices))
    result = rounded(value, noise + relative_error(terms) * (np.abs(value) + norm))
    return RunningSum(result, replay, noise)


def _average(dims: int, x: Value, large: Value, small: Value, options: Sequence[Any]) -> Value:
    """Takes x from one side to the other. Adaptive pooling has no options."""
    windows = _pool_windows(large, small, dims, *options[:3]) if options else None
    count_padding, divisor = (*options, *(None,) * 6)[4:6]
    matrices = []
    for dim in range(-dims, 0):
        window = windows and (windows.kernel[dim], windows.stride[dim], windows.padding[dim])
        weights = _averages(large.shape[dim], small.shape[dim], window, count_padding is not False)
        weights = (weights > 0) * 1.0 if divisor else weights
        matrices.append(weights if x is large else weights.T)
    terms = Value(x.value / divisor, x.error) if divisor else x.as_float()
    return _pooled(terms, matrices, divides_last=x is large)


def _register_pools(dims: int) -> None:
    def pooling(name: str, formula: Callable[..., Any], **options: Any) -> None:
        rule(name.format(dims), _planes(dims), **options)(formula)

    def average(x: Value, *options: Any, results: list[Value]) -> Value:
        return _average(dims, x, x, results[0], options)

    def average_backward(upstream: Value, x: Value, *options: Any) -> Value:
        return _average(dims, upstream, x, upstream, options)

    pooling("max_pool{}d_with_indices", functools.partial(_max_pool, dims), sees_results=True)
    pooling("max_pool{}d_with_indices_backward", functools.partial(_max_pool_backward, dims))
    pooling("adaptive_max_pool{}d_backward", functools.partial(_max_pool_backward, dims))
    pooling("avg_pool{}d", average, sees_results=True)
    pooling(
        "_adaptive_avg_pool{}d",
        lambda x, size, results: average(x, results=results),
        sees_results=True,
    )
    pooling("avg_pool{0}d_backward _adaptive_avg_pool{0}d_backward", average_backward)


_register_pools(2)
_register_pools(3)
