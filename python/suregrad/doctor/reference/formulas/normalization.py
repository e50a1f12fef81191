"""Layer, RMS, batch and group normalisation."""

import functools
import math
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import torch

from suregrad.doctor.reference.formulas.elementwise import lerp, rsqrt
from suregrad.doctor.reference.formulas.reductions import moments
from suregrad.doctor.reference.rules import Arguments, Splitter, axes_for, rule, written
from suregrad.doctor.reference.running_sums import accumulated, one_by_one
from suregrad.doctor.reference.sampling import Axis, Split, TensorAxes
from suregrad.doctor.reference.values import Value, count, mean, precision, total


def centred(x: Value, centre: Value) -> Value:
    """Kernels scale x and its mean first, and subtract afterwards."""
    return (x - centre).loosened(precision().wide * np.abs(centre.value))


def affine(x: Value, weight: Value | None, bias: Value | None) -> Value:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _input_gradient(scaled: Value, normal: Value, rstd: Value, dims: Sequence[int]) -> Value:
    """`scaled` is the upstream gradient times the weight."""
    along_normal = normal * mean(scaled * normal, dims, keep=True)
    return (scaled - mean(scaled, dims, keep=True) - along_normal) * rstd


def _over_rows(x: Value, dims: int) -> Value:
    """The CPU keeps these sums in the working dtype."""
    rows = x.reshape(math.prod(x.shape[: x.ndim - dims]), *x.shape[x.ndim - dims :])
    replay = functools.partial(one_by_one, rows.value, np.zeros(rows.shape[1:]))
    return accumulated(lambda array: array.sum(0), rows, rows.shape[0], replay)


def _row_axes(x: Any, shape: Sequence[int]) -> TensorAxes:
    return axes_for(x.shape, range(x.ndim - len(shape), x.ndim))


def _rows(given: Arguments) -> list[Split]:
    rows = _row_axes(*given.args[:2])
    return [Split({0: rows}, dict.fromkeys(range(3), rows))]


def _rows_then_columns(*statistics: int) -> Splitter:
    def splits(given: Arguments) -> list[Split]:
        rows, columns = _row_axes(*given.args[1:3]), axes_for(given.args[2])
        return [
            Split(dict.fromkeys((0, 1, *statistics), rows), {0: rows}),
            Split({0: columns, 1: columns}, {1: columns, 2: columns}),
        ]

    return splits


@rule("native_layer_norm", _rows)
def _layer_norm(x: Value, shape: Sequence[int], weight: Any, bias: Any, eps: float) -> Any:
    centre, variance = moments(x, range(-len(shape), 0))
    rstd = rsqrt(variance + eps)
    return affine(centred(x, centre) * rstd, weight, bias), centre, rstd


@rule("native_layer_norm_backward", _rows_then_columns(3, 4), knows_wanted=True)
def _layer_norm_backward(
    upstream: Value, x: Value, shape: Sequence[int], *rest: Any, wanted: Collection[int]
) -> dict[int, Value]:
    centre, rstd, weight, _, mask = rest
    normal, found = centred(x, centre) * rstd, {}
    if 0 in wanted and mask[0]:
        scaled = affine(upstream, weight, None)
        found[0] = _input_gradient(scaled, normal, rstd, range(-len(shape), 0))
    for number, terms in ((1, upstream * normal), (2, upstream)):
        if number in wanted and mask[number]:
            found[number] = _over_rows(terms, len(shape))
    return found


@rule("_fused_rms_norm", _rows)
def _rms_norm(x: Value, shape: Sequence[int], weight: Any, eps: float | None) -> Any:
    if eps is None:
        eps = torch.finfo(torch.float64 if precision().wide < 1e-9 else torch.float32).eps
    rstd = rsqrt(mean(x * x, range(-len(shape), 0), keep=True) + eps)
    return affine(x * rstd, weight, None), rstd


@rule("_fused_rms_norm_backward", _rows_then_columns(3), knows_wanted=True)
def _rms_norm_backward(
    upstream: Value, x: Value, shape: Sequence[int], *rest: Any, wanted: Collection[int]
) -> dict[int, Value]:
    rstd, weight, mask = rest
    normal, found = x * rstd, {}
    if 0 in wanted and mask[0]:
        scaled = affine(upstream, weight, None)
        found[0] = (scaled - normal * mean(scaled * normal, range(-len(shape), 0), True)) * rstd
    if 1 in wanted and mask[1]:
        found[1] = _over_rows(upstream * normal, len(shape))
    return found


def _channels(full_results: int) -> Splitter:
    def splits(given: Arguments) -> list[Split]:
        x = given.args[0]
        channel = Axis(x.shape[1])
        full = [channel, *[None] * (x.ndim - 2)]
        arguments = {key: full if each.ndim > 1 else [channel] for key, each in given.tensors()}
        results = dict.fromkeys((1, 2, written(3), written(4)), (channel,))
        return [Split(arguments, {**results, **dict.fromkeys(range(full_results), full)})]

    return splits


def per_channel(x: Value, *vectors: Value | None) -> list[Any]:
    shape = -1, *[1] * (x.ndim - 2)
    return [None if each is None else each.reshape(*shape) for each in vectors]


@rule("native_batch_norm cudnn_batch_norm miopen_batch_norm", _channels(1), writes=(3, 4))
def _batch_norm(x: Value, *rest: Any) -> dict[int, Value]:
    weight, bias, old_mean, old_variance = per_channel(x, *rest[:4])
    training, momentum, eps = rest[4:]
    if not training:
        return {0: affine(centred(x, old_mean) * rsqrt(old_variance + eps), weight, bias)}
    dims = (0, *range(2, x.ndim))
    centre, variance = moments(x, dims)
    rstd = rsqrt(variance + eps)
    found = {0: affine(centred(x, centre) * rstd, weight, bias), 1: centre, 2: rstd}
    if old_mean is not None:
        unbiased = variance * (Value(count(x, dims)) / (count(x, dims) - 1))
        found[written(3)] = lerp(old_mean, centre, momentum)
        found[written(4)] = lerp(old_variance, unbiased, momentum)
    return found


@rule("native_batch_norm_backward", _channels(1))
def _batch_norm_backward(upstream: Value, x: Value, *rest: Any) -> list[Value | None]:
    training, eps, mask = rest[5:]
    weight, centre, variance = per_channel(x, *rest[:3])
    centre, rstd = per_channel(x, *rest[3:5]) if training else (centre, rsqrt(variance + eps))
    dims = (0, *range(2, x.ndim))
    normal, scaled = centred(x, centre) * rstd, affine(upstream, weight, None)
    to_input = _input_gradient(scaled, normal, rstd, dims) if training else scaled * rstd
    found = to_input, total(upstream * normal, dims), total(upstream, dims)
    return [each if needed else None for each, needed in zip(found, mask, strict=True)]


@rule("cudnn_batch_norm_backward miopen_batch_norm_backward", _channels(1))
def _vendor_batch_norm_backward(x: Value, upstream: Value, *rest: Any) -> list[Value | None]:
    return _batch_norm_backward(upstream, x, *rest[:5], True, rest[5], [True] * 3)


def _groups(groups_at: int, given: Arguments) -> list[Split]:
    x, group = given.args[0], Axis(given.args[groups_at])
    full = [group, *[None] * (x.ndim - 2)]
    full_at = (0,) if groups_at == 6 else (0, 1)
    arguments = {key: full if key in full_at else [group] for key, _ in given.tensors()}
    return [Split(arguments, {0: full, 1: [group], 2: [group]})]


def _grouped(x: Value, per_group: int, *vectors: Value | None) -> list[Any]:
    """x as [batch, group, channel, position], and vectors over the channels to match."""
    shaped = [None if each is None else each.reshape(-1, per_group, 1) for each in vectors]
    positions = math.prod(x.shape[2:])
    return [x.reshape(x.shape[0], x.shape[1] // per_group, per_group, positions), *shaped]


@rule("native_group_norm", functools.partial(_groups, 6))
def _group_norm(x: Value, weight: Any, bias: Any, *sizes: Any) -> Any:
    _, channels, _, groups, eps = sizes
    grouped, weight, bias = _grouped(x, channels // groups, weight, bias)
    centre, variance = moments(grouped, (2, 3))
    rstd = rsqrt(variance + eps)
    return affine(centred(grouped, centre) * rstd, weight, bias).reshape(*x.shape), centre, rstd


@rule("native_group_norm_backward", functools.partial(_groups, 8))
def _group_norm_backward(upstream: Value, x: Value, *rest: Any) -> list[Value | None]:
    centre, rstd, weight, _, channels, _, groups, mask = rest
    grouped, weight = _grouped(x, channels // groups, weight)
    upstream, rstd = upstream.reshape(*grouped.shape), rstd[..., None, None]
    normal = centred(grouped, centre[..., None, None]) * rstd
    to_input = _input_gradient(affine(upstream, weight, None), normal, rstd, (2, 3))
    found = to_input.reshape(*x.shape), total(upstream * normal, (0, 3)), total(upstream, (0, 3))
    return [each if needed else None for each, needed in zip(found, mask, strict=True)]
