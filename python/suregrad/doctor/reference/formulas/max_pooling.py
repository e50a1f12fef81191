"""Adaptive and fractional max pooling, whose windows are not evenly spaced, and unpooling."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from suregrad.doctor.host import Array
from suregrad.doctor.reference.formulas.indexing import exactly, scattered
from suregrad.doctor.reference.rules import Arguments, axes_for, planes, rule
from suregrad.doctor.reference.sampling import Split
from suregrad.doctor.reference.values import Value, precision

Bounds = tuple[Array, Array]  # where each window starts and ends, along one dimension


def _along(vector: Array, dim: int, dims: int) -> Array:
    """Turns the last dimension into the `dim`th of `dims` spatial ones."""
    return vector.reshape(*vector.shape[:-1], *(-1 if at == dim else 1 for at in range(dims)))


def _largest(x: Value, windows: Sequence[Bounds], results: Any, doubt: Any = 0.0) -> list[Value]:
    """The maxima, and their indices. Among equals, the kernel's own choice stands."""
    dims, best = len(windows), x.value
    windows = [(_along(a, dim, dims), _along(b, dim, dims)) for dim, (a, b) in enumerate(windows)]
    for dim, (start, end) in enumerate(windows, -dims):
        places = (np.minimum(start + step, end - 1) for step in range((end - start).max()))
        shape = (1,) * (x.ndim - start.ndim) + start.shape
        parts = (np.take_along_axis(best, each.reshape(shape), dim) for each in places)
        best = functools.reduce(np.maximum, parts)
    found = Value(best, doubt + x.errors.max(initial=0))
    if not results:
        return [found, Value(0, np.inf)]
    flat, given = x.value.reshape(*x.shape[:-dims], -1), results[1].value
    chosen = np.clip(given, 0, flat.shape[-1] - 1)
    held = np.take_along_axis(flat, chosen.reshape(*flat.shape[:-1], -1), -1)
    is_right = held.reshape(best.shape) == best
    for at, (start, end) in zip(np.unravel_index(chosen, x.shape[-dims:]), windows, strict=True):
        is_right &= (at >= start) & (at < end)
    other = np.where(given == -1, 0, -1)
    undecided = np.where(np.isfinite(best), doubt, np.inf)
    return [found, Value(np.where(is_right, chosen, other), undecided)]


def _adaptive(x: Value, sizes: Sequence[int], *, results: Any) -> list[Value]:
    windows = []
    for large, small in zip(x.shape[-len(sizes) :], sizes, strict=True):
        places = np.arange(small)
        windows.append((places * large // small, -(-(places + 1) * large // small)))
    return _largest(x, windows, results)


def _fractional(
    x: Value, kernel: Sequence[int], sizes: Sequence[int], samples: Value, *, results: Any
) -> list[Value]:
    dims, windows, doubt = len(sizes), [], np.zeros(())
    draws = samples.value.reshape(*x.shape[:-dims], dims)
    draws = draws[..., ::-1] if dims == 2 else draws  # in two dimensions, the width's comes first
    for dim, (width, small) in enumerate(zip(kernel, sizes, strict=True)):
        last = x.shape[dim - dims] - width
        edges = (np.arange(small) + draws[..., dim, None]) * (last / max(small - 1, 1))
        start = np.clip(np.floor(edges) - np.floor(edges[..., :1]), 0, last).astype(np.int64)
        unsure = np.abs(edges - np.rint(edges)) < 2.0 ** (2 - precision().digits) * edges
        unsure = unsure | unsure[..., :1] | (np.floor(draws[..., dim, None]) != 0)
        start[..., -1], unsure[..., -1] = last, False
        windows.append((start, start + width))
        doubt = doubt + _along(np.where(unsure, np.inf, 0.0), dim, dims)
    return _largest(x, windows, results, doubt)


def _fractional_axes(given: Arguments) -> list[Split]:
    dims = len(given.args[2])
    axes = axes_for(given.args[0].shape[:-dims])
    plane = [*axes, *[None] * dims]
    return [Split({0: plane, 3: [*axes, None]}, {0: plane, 1: plane})]


def _placed(x: Value, at: Value, sizes: Sequence[int], accumulate: bool) -> Value:
    """Puts each element where its index says, in a plane of zeros of these sizes."""
    leading = x.shape[: -len(sizes)]
    starts = np.arange(math.prod(leading)).reshape(*leading, *[1] * len(sizes)) * math.prod(sizes)
    return scattered(Value(np.zeros((*leading, *sizes))), starts + exactly(at), x, accumulate)


def _fractional_backward(upstream: Value, x: Value, kernel: Any, sizes: Any, at: Value) -> Value:
    return _placed(upstream, at, x.shape[-len(sizes) :], accumulate=True)


def _unpooled(x: Value, at: Value, sizes: Sequence[int], *window: Any) -> Value:
    return _placed(x, at, sizes, accumulate=False)


for _dims in (2, 3):
    _choosing = functools.partial(rule, sees_results=True, results_optional=True)
    _choosing(f"adaptive_max_pool{_dims}d", planes(_dims))(_adaptive)
    _choosing(f"fractional_max_pool{_dims}d", _fractional_axes)(_fractional)
    rule(f"fractional_max_pool{_dims}d_backward", planes(_dims))(_fractional_backward)
    rule(f"max_unpool{_dims}d", planes(_dims))(_unpooled)
