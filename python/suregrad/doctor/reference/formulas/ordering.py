"""Order statistics, running extremes, searching and unique elements."""

import functools
from typing import Any

import numpy as np
import torch

from suregrad.doctor.host import Array
from suregrad.doctor.reference.formulas.elementwise import promoted
from suregrad.doctor.reference.formulas.indexing import exactly, scattered
from suregrad.doctor.reference.rules import Arguments, Unverifiable, along, axes_for, reducing, rule
from suregrad.doctor.reference.sampling import Split
from suregrad.doctor.reference.values import Operand, Value, lift, precision, rounded

_choosing = functools.partial(rule, sees_results=True, results_optional=True)


def _rows(x: Value, dim: int) -> Array:
    return np.moveaxis(np.atleast_1d(exactly(x)), dim, -1)


def _with_indices(x: Value, best: Array, dim: int, keepdim: bool, results: Any) -> list[Value]:
    """`best` holds one element of each row. Among equals, the kernel's own choice stands."""
    rows = _rows(x, dim)
    matches = rows == best
    places = matches.argmax(-1, keepdims=True)
    known = matches.any(-1, keepdims=True)
    if results:
        given = np.clip(results[1].value.reshape(places.shape), 0, rows.shape[-1] - 1)
        places = np.where(np.take_along_axis(matches, given, -1), given, places)
    else:
        known = matches.sum(-1, keepdims=True) == 1
    found = Value(best), Value(places, np.where(known, 0.0, np.inf))
    if keepdim and x.ndim:
        return [each.moved(lambda array: np.moveaxis(array, -1, dim)) for each in found]
    return [each[..., 0] for each in found]


def _one_dimension(position: int) -> Any:
    def splits(given: Arguments) -> Any:
        args = [given.args[0], given.get(position, "dim", -1), given.get(position + 1, "keepdim")]
        return reducing(1)(Arguments(args, {}))

    return splits


@_choosing("kthvalue", _one_dimension(2))
def _kthvalue(x: Value, k: int, dim: int = -1, keepdim: bool = False, *, results: Any) -> Any:
    return _with_indices(x, np.sort(_rows(x, dim))[..., k - 1 : k], dim, keepdim, results)


def _median(skips_nan: bool, x: Value, dim: Any = None, keepdim: bool = False, **seen: Any) -> Any:
    rows = np.sort(_rows(x.reshape(-1), 0) if dim is None else _rows(x, dim))
    if not rows.shape[-1]:
        return Value(np.nan)
    numbers = np.count_nonzero(rows == rows, -1, keepdims=True)
    middle = np.where(skips_nan | (numbers == rows.shape[-1]), (numbers - 1) // 2, -1)
    best = np.take_along_axis(rows, middle, -1)
    return Value(best[0]) if dim is None else _with_indices(x, best, dim, keepdim, seen["results"])


_choosing("median", reducing(1))(functools.partial(_median, False))
_choosing("nanmedian", reducing(1))(functools.partial(_median, True))


@_choosing("mode", _one_dimension(1))
def _mode(x: Value, dim: int = -1, keepdim: bool = False, *, results: Any) -> list[Value]:
    """Any of the most frequent values will do."""
    rows = np.sort(_rows(x, dim))
    places, starts = np.arange(rows.shape[-1]), rows != np.roll(rows, 1, -1)
    runs = places + 1 - np.maximum.accumulate(places * starts, -1)
    best = np.take_along_axis(rows, runs.argmax(-1, keepdims=True), -1)
    if results:
        given = results[0].value.reshape(best.shape)
        is_frequent = (rows == given).sum(-1, keepdims=True) == runs.max(-1, keepdims=True)
        best = np.where(is_frequent, given, best)
    if x.is_float:
        best = np.where(np.isnan(rows[..., -1:]), np.nan, best)
    return _with_indices(x, best, dim, keepdim, results)


def _running(extreme: Any, x: Value, dim: int, *, results: Any) -> list[Value]:
    rows = _rows(x, dim)
    best, places = extreme.accumulate(rows, -1), np.arange(rows.shape[-1])
    latest = np.maximum.accumulate(places * (rows == best), -1)
    if results:
        given = np.clip(_rows(results[1], dim), 0, places)
        latest = np.where(np.take_along_axis(rows, given, -1) == best, given, latest)
    found = Value(best), Value(latest, np.where(best == best, 0.0, np.inf))
    return [each.moved(lambda array: np.moveaxis(array, -1, dim)) for each in found]


_choosing("cummax", along(1))(functools.partial(_running, np.maximum))
_choosing("cummin", along(1))(functools.partial(_running, np.minimum))


def _unique(x: Value, dim: int | None, consecutive: bool, wanted: Any, results: Any) -> Any:
    """`wanted` says if the order must be sorted, and if the inverse and counts are asked for."""
    items = x.reshape(-1, 1) if dim is None else x.moved(lambda array: np.moveaxis(array, dim, 0))
    rows = exactly(items).reshape(items.shape[0], -1 if items.value.size else 0)
    if x.is_float and np.isnan(rows).any():
        raise Unverifiable("each device has its own way with NaN")
    order = np.arange(len(rows)) if consecutive or not rows.size else np.lexsort(rows.T[::-1])
    is_new = np.ones(len(rows), bool)
    is_new[1:] = (rows[order[1:]] != rows[order[:-1]]).any(1)
    firsts, inverse = order[is_new], (np.cumsum(is_new) - 1)[np.argsort(order)]
    if results and not wanted[0] and dim is None and results[0].shape == firsts.shape:
        ranks = np.argsort(results[0].value, kind="stable")  # the kernel's own order stands
        firsts, inverse = firsts[np.argsort(ranks)], ranks[inverse]
    kept = items[firsts]
    return [
        kept.reshape(-1) if dim is None else kept.moved(lambda array: np.moveaxis(array, 0, dim)),
        Value(inverse.reshape(x.shape) if dim is None else inverse) if wanted[1] else None,
        Value(np.bincount(inverse)) if wanted[2] else None,
    ]


@_choosing("_unique _unique2")
def _unique_elements(x: Value, sorted: bool = True, *wanted: bool, results: Any) -> Any:
    return _unique(x, None, False, (sorted, *wanted, False, False), results)


@rule("unique_dim")
def _unique_slices(x: Value, dim: int, sorted: bool = True, *wanted: bool) -> Any:
    return _unique(x, dim, False, (True, *wanted, False, False), None)


@rule("unique_consecutive")
def _unique_runs(x: Value, inverse: bool = False, counts: bool = False, dim: Any = None) -> Any:
    return _unique(x, dim, True, (True, inverse, counts), None)


def _search_axes(haystack: int, given: Arguments) -> list[Split]:
    needles = given.args[1 - haystack]
    if given.args[haystack].ndim != 1 or not isinstance(needles, torch.Tensor):
        return []
    axes = axes_for(needles.shape)
    return [Split({1 - haystack: axes}, {0: axes})]


@rule("searchsorted", functools.partial(_search_axes, 0))
def _searchsorted(sequence: Value, needles: Operand, **options: Any) -> Value:
    side = "right" if options.get("right") or options.get("side") == "right" else "left"
    floats = sequence.is_float or lift(needles).is_float
    sequence, needles = (lift(promoted(x, floats)) for x in (sequence, needles))
    if options.get("sorter") is not None:
        order = options["sorter"].value
        sequence = sequence.moved(lambda array: np.take_along_axis(array, order, -1))

    def places(rows: Array, values: Array) -> Array:
        found = np.zeros(values.shape, np.int64)
        for row in np.ndindex(rows.shape[:-1]):
            found[row] = np.searchsorted(rows[row], values[row], side)  # type: ignore[call-overload]
        return found

    found = places(sequence.value, needles.value)
    is_sure = (sequence.value[..., 1:] >= sequence.value[..., :-1]).all() & (
        needles.value == needles.value
    )
    for sign in () if sequence.exact and needles.exact else (-1, 1):
        moved = sequence.value - sign * sequence.error, needles.value + sign * needles.error
        is_sure &= places(*map(np.asarray, moved)) == found
    return Value(found, np.where(is_sure, 0.0, np.inf))


@rule("bucketize", functools.partial(_search_axes, 1))
def _bucketize(x: Operand, boundaries: Value, **options: Any) -> Value:
    return _searchsorted(boundaries, x, **options)


@rule("isin")
def _isin(x: Operand, among: Operand, assume_unique: bool = False, invert: bool = False) -> Value:
    floats = lift(x).is_float or lift(among).is_float
    x, among = (lift(promoted(each, floats)) for each in (x, among))
    found = np.isin(x.value, among.value, invert=invert)
    is_sure = x.exact and among.exact
    if assume_unique:  # a broken promise leaves the result to the kernel's method
        is_sure &= all(np.unique(each.value).size == each.value.size for each in (x, among))
    return Value(found, 0.0 if is_sure else np.inf)


@rule("histogram", sees_results=True)
def _histogram(x: Value, bins: Any = 100, *, results: Any, **options: Any) -> list[Value]:
    """The elements are counted between the kernel's own edges."""
    data, edges = exactly(x).ravel(), results[1].value
    if not isinstance(bins, Value):
        low, high = options.get("range") or ((data.min(), data.max()) if data.size else (0, 1))
        low, high = (low - 0.5, high + 0.5) if low == high else (low, high)
        bins = Value(np.linspace(low, high, bins + 1), precision().unit * max(-low, high))
    if np.isnan(edges).any() or (np.diff(edges) < 0).any():
        return [Value(np.nan), bins]
    inside = (data >= edges[0]) & (data <= edges[-1])
    targets = np.minimum(np.searchsorted(edges, data[inside], "right"), len(edges) - 1) - 1
    weights = options.get("weight") or Value(np.ones(data.shape))
    counts = scattered(Value(np.zeros(len(edges) - 1)), targets, weights.reshape(-1)[inside], True)
    if options.get("density"):
        whole = Value(counts.value.sum(), counts.errors.sum())
        counts = counts / whole / rounded(np.diff(edges))
    return [counts, bins]
