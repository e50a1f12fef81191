"""Sums, extremes, norms, sorting and the softmax."""

import functools
import math
from typing import Any

import numpy as np

from suregrad.doctor import scan
from suregrad.doctor.host import Array
from suregrad.doctor.reference.formulas.elementwise import compare, converted, exp, log, power, sqrt
from suregrad.doctor.reference.rules import Arguments, Unverifiable, along, reducing, rule
from suregrad.doctor.reference.running_sums import accumulated, every_prefix
from suregrad.doctor.reference.sampling import Split
from suregrad.doctor.reference.values import (
    Axes,
    Stored,
    Value,
    axes_of,
    count,
    in_accumulators,
    lift,
    mean,
    precision,
    rounded,
    sum_unit,
    total,
    where,
)


@rule("sum", reducing(1), speed=4)
def _sum(x: Value, dim: Axes = None, keepdim: bool = False, dtype: Any = None) -> Value:
    return total(converted(x, dtype), dim, keepdim)


@rule("mean", reducing(1), speed=2)
def _mean(x: Value, dim: Axes = None, keepdim: bool = False, dtype: Any = None) -> Value:
    return mean(converted(x, dtype), dim, keepdim)


@rule("prod", reducing(1))
def _prod(x: Value, dim: Axes = None, keepdim: bool = False, dtype: Any = None) -> Value:
    x, axes = converted(x, dtype), axes_of(x, dim)
    value = x.value.prod(axes, keepdims=keepdim)
    if not x.is_float:
        return Value(value)
    size = np.abs(x.value)
    bound = (size * (1 + precision().unit) + x.error).prod(axes, keepdims=keepdim)
    # A partial product can leave the dtype's range, although the whole does not.
    largest, least = (f(size, 1).prod(axes, keepdims=keepdim) for f in (np.maximum, np.minimum))
    lost = np.where(
        largest > precision().limit, np.inf, (least < 1e-3) * largest * precision().tiny
    )
    return rounded(value, bound - np.abs(value) + lost)


@rule("cumsum", along(1))
def _cumsum(x: Value, dim: int, dtype: Any = None) -> Value:
    """The CPU adds in 32 bits or more, but other devices may not."""
    x = converted(x, dtype).moved(np.atleast_1d)
    replay = functools.partial(every_prefix, x.value, dim)
    return accumulated(lambda array: np.cumsum(array, dim), x, x.shape[dim], replay)


@rule("cumprod", along(1))
def _cumprod(x: Value, dim: int, dtype: Any = None) -> Value:
    x, now = converted(x, dtype).moved(np.atleast_1d), precision()
    value, size = np.cumprod(x.value, dim), np.abs(x.value)
    if not x.is_float:
        return Value(value)
    bound = np.cumprod(size * (1 + now.unit) + x.error, dim)
    # A parallel scan multiplies any run of neighbours, which can leave the dtype's range.
    logs = np.cumsum(np.log(np.maximum(size, now.tiny)), dim)
    rise = np.exp(np.maximum.accumulate(logs - np.fmin(np.minimum.accumulate(logs, dim), 0), dim))
    return rounded(
        value, bound - np.abs(value) + np.where(rise > now.limit, np.inf, rise * now.tiny)
    )


@rule("logcumsumexp _logcumsumexp", along(1))
def _logcumsumexp(x: Value, dim: int) -> Value:
    """The CPU adds in 32 bits or more. Each step rounds the running result."""
    x, now = x.moved(np.atleast_1d), precision()
    value = np.logaddexp.accumulate(x.value, dim)
    drift = sum_unit(x.shape[dim]) * (1 + np.nan_to_num(np.abs(value), posinf=0))
    drift += now.unit * math.log(x.shape[dim] + 1)
    return rounded(value, drift + np.maximum.accumulate(x.errors, dim))


def _truth(function: Any, x: Value, dim: Any = None, keepdim: bool = False) -> Value:
    axes = () if dim == [] else axes_of(x, dim)
    return Value(function(x.value, axes, keepdims=keepdim), x.errors.sum(axes, keepdims=keepdim))


rule("any", reducing(1))(functools.partial(_truth, np.any))
rule("all", reducing(1))(functools.partial(_truth, np.all))
rule("_is_any_true")(functools.partial(_truth, np.any))
rule("_is_all_true")(functools.partial(_truth, np.all))
rule("equal")(lambda a, b: Value(np.array_equal(a.value, b.value)))


@rule("allclose")
def _allclose(a: Value, b: Value, rtol: float = 1e-5, atol: float = 1e-8, nan: bool = False) -> Any:
    same = (a.value == b.value) | (nan & np.isnan(a.value) & np.isnan(b.value))
    near = compare(np.less_equal, abs(a - b), abs(b) * rtol + atol)
    close = where(same, True, where(np.isfinite(a.value - b.value), near, False))
    surely_not = (~close.value & (close.errors == 0)).any()
    return Value(close.value.all(), 0.0 if surely_not else close.errors.sum())


def extreme(function: Any, x: Value, dim: Axes = None, keepdim: bool = False) -> Value:
    axes = axes_of(x, dim)
    error = 0.0 if x.exact else x.errors.max(axes, keepdims=keepdim)
    return Value(function(x.value, axes, keepdims=keepdim), error)


rule("amax max. _foreach_max", reducing(1))(functools.partial(extreme, np.max))
rule("amin min.", reducing(1))(functools.partial(extreme, np.min))


def _ranked(x: Value, dim: int, k: int, largest: bool, chosen: Value | None) -> list[Value]:
    """The first k in order, and their indices. Among equals, the kernel's own choice stands."""
    if not x.exact:
        raise Unverifiable("rounding decides which elements it takes")
    data = np.atleast_1d(x.value)
    order = np.argsort(data, dim, kind="stable")
    order = np.take(np.flip(order, dim) if largest else order, np.arange(k), dim)
    best = np.take_along_axis(data, order, dim)
    if chosen is not None:
        given = np.clip(chosen.value.reshape(order.shape), 0, data.shape[dim] - 1)
        distinct = (np.diff(np.sort(given, dim), axis=dim) != 0).all(dim, keepdims=True)
        order = np.where(distinct & (np.take_along_axis(data, given, dim) == best), given, order)
    doubt = np.where(np.isnan(data).any(dim, keepdims=True), np.inf, 0.0)
    if chosen is not None:
        return [Value(best, doubt), Value(order, doubt)]
    ordered = np.sort(data, dim)
    ordered = np.moveaxis(np.flip(ordered, dim) if largest else ordered, dim, 0)
    equal = np.pad(ordered[1:] == ordered[:-1], [(1, 1)] + [(0, 0)] * (data.ndim - 1))
    is_tied = np.moveaxis((equal[1:] | equal[:-1])[:k], 0, dim)
    return [Value(best, doubt), Value(order, np.where(is_tied, np.inf, doubt))]


def _best(largest: bool, x: Value, dim: Any = None, keepdim: bool = False, *, results: Any) -> Any:
    x, dim = (x.reshape(-1), 0) if dim is None else (x, dim)
    found = _ranked(x, dim, 1, largest, results[-1] if results else None)
    return found if keepdim else [each.moved(lambda array: array.squeeze(dim)) for each in found]


rule("max.dim", reducing(1), sees_results=True, results_optional=True)(
    functools.partial(_best, True)
)
rule("min.dim", reducing(1), sees_results=True, results_optional=True)(
    functools.partial(_best, False)
)
rule("argmax", reducing(1), sees_results=True, results_optional=True)(
    lambda *a, **kw: _best(True, *a, **kw)[1]
)
rule("argmin", reducing(1), sees_results=True, results_optional=True)(
    lambda *a, **kw: _best(False, *a, **kw)[1]
)


@rule("topk", along(2, default=-1), sees_results=True, results_optional=True)
def _topk(
    x: Value, k: int, dim: int = -1, largest: bool = True, sorted: bool = True, *, results: Any
) -> list[Value]:
    if sorted or not results:
        return _ranked(x, dim, k, largest, results[1] if results else None)
    order = np.argsort(np.atleast_1d(results[0].value), dim)
    order = np.flip(order, dim) if largest else order
    chosen = results[1].moved(lambda array: np.take_along_axis(np.atleast_1d(array), order, dim))
    back = np.argsort(order, dim)
    found = _ranked(x, dim, k, largest, chosen)
    return [each.moved(lambda array: np.take_along_axis(array, back, dim)) for each in found]


@rule("sort", along(1, default=-1), sees_results=True, results_optional=True)
def _sort(
    x: Value, dim: int = -1, descending: bool = False, *, results: Any, stable: Any = None
) -> Any:
    chosen = results[1] if results else None
    if stable:  # equal elements keep their order, in either direction
        data = np.atleast_1d(x.value)
        order = np.argsort(np.flip(data, dim) if descending else data, dim, kind="stable")
        chosen = Value(data.shape[dim] - 1 - np.flip(order, dim) if descending else order)
    return _ranked(x, dim, count(x, dim), descending, chosen)


def _is_whole_l2(x: Any, order: float, dim: Axes) -> bool:
    return order == 2 and len(axes_of(x, dim)) == x.ndim


def _norm_axes(given: Arguments) -> Any:
    if _is_whole_l2(given.args[0], given.get(1, "ord", 2), given.get(2, "dim")):
        return [Split({}, {0: ()}, barely_read=(0,))]
    return reducing(2)(given)


@rule("linalg_vector_norm", _norm_axes)
def norm(
    x: Value, ord: float = 2, dim: Axes = None, keepdim: bool = False, dtype: Any = None
) -> Value:
    if isinstance(x, Stored) and x.whole is not None and _is_whole_l2(x, ord, dim):
        found = scan.scan(x.whole)
        with in_accumulators():
            squares = rounded(np.asarray(found.norm**2 if found.finite else np.nan))
            squares = squares.loosened(found.elements * precision().tiny)
        return sqrt(squares.loosened(2 * sum_unit(found.elements) * squares.value))
    if math.isinf(ord):
        return extreme(np.max if ord > 0 else np.min, abs(x), dim, keepdim)
    if ord == 0:
        return total(Value(x.value != 0).as_float(), dim, keepdim)
    return lift(power(total(power(abs(x), ord), dim, keepdim), 1 / ord))


rule("_foreach_norm", lambda given: _norm_axes(Arguments(given.args[:2], {})))(
    lambda x, ord=2, dtype=None: norm(x, ord)
)


def moments(x: Value, dim: Axes) -> tuple[Value, Value]:
    """The mean and the biased variance, which a kernel may take as a difference of two means."""
    with in_accumulators():
        centre = mean(x, dim, keep=True)
        variance = mean((x - centre) * (x - centre), dim, keep=True)
        variance = variance.loosened(precision().wide / 8 * np.square(centre.value))
    return rounded(centre.value, centre.error), rounded(variance.value, variance.error)


@rule("var_mean.correction", reducing(1))
def _var_mean(x: Value, dim: Axes = None, correction: Any = None, keepdim: bool = False) -> Any:
    centre, variance = moments(x, dim)
    terms = count(x, dim)
    variance = variance * (Value(terms) / max(terms - (1 if correction is None else correction), 0))
    squeezed = () if keepdim else axes_of(x, dim)
    return [each.moved(lambda array: array.squeeze(squeezed)) for each in (variance, centre)]


rule("var.correction", reducing(1))(lambda *given, **options: _var_mean(*given, **options)[0])


def softmax_parts(x: Value, dim: Axes) -> tuple[Value, Value, Value]:
    """x less its maximum, the exponentials of that, and their sum."""
    top: Array = x.value.max(axes_of(x, dim), keepdims=True, initial=-np.inf)
    shifted = x - Value(np.where(np.isfinite(top), top, 0.0))
    terms = exp(shifted)
    # Far below the maximum the term is 0, even if the subtraction overflowed.
    terms = where((shifted.value < -800) & (x.errors < -shifted.value / 2), 0.0, terms)
    return shifted, terms, total(terms, dim, keep=True)


@rule("_softmax", along(1))
def _softmax(x: Value, dim: int, half_to_float: bool = False) -> Value:
    _, terms, sum_exp = softmax_parts(x, dim)
    return terms / sum_exp


@rule("_safe_softmax", along(1))
def _safe_softmax(x: Value, dim: int, dtype: Any = None) -> Value:
    masked = (x.value == -np.inf).all(axes_of(x, dim), keepdims=True)
    return where(masked, 0.0, _softmax(converted(x, dtype), dim))


@rule("_log_softmax", along(1))
def _log_softmax(x: Value, dim: int, half_to_float: bool = False) -> Value:
    shifted, _, sum_exp = softmax_parts(x, dim)
    return shifted - log(sum_exp)


@rule("_softmax_backward_data", along(2))
def _softmax_backward(upstream: Value, y: Value, dim: int, dtype: Any) -> Value:
    weighted = upstream * y
    return weighted - y * total(weighted, dim, keep=True)


@rule("_log_softmax_backward_data", along(2))
def _log_softmax_backward(upstream: Value, y: Value, dim: int, dtype: Any) -> Value:
    return upstream - exp(y) * total(upstream, dim, keep=True)
