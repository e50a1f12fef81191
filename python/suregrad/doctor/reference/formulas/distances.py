"""Distances between rows: `cdist` and `pdist`."""

from typing import Any

import numpy as np

from suregrad.doctor.host import Array
from suregrad.doctor.reference.formulas.elementwise import compare, power, sqrt
from suregrad.doctor.reference.formulas.reductions import norm
from suregrad.doctor.reference.rules import Arguments, axes_for, rule
from suregrad.doctor.reference.sampling import Axis, Split
from suregrad.doctor.reference.values import Value, precision, sum_unit, total, where

_LARGEST_DIRECT = 25  # with more rows than this, torch may take a matrix product


def _distances(differences: Value, p: float) -> Value:
    """The CPU adds the terms one by one, which loses more than a norm's kernel does."""
    found = norm(differences, p, -1)
    return found.loosened(sum_unit(differences.shape[-1]) * found.value)


def _slopes(differences: Value, distance: Value, p: float) -> Value:
    """Of a distance, by each of its differences."""
    signs, size = Value(np.sign(differences.value)), abs(differences)
    if p in (0, 1):
        return signs * p
    if p == np.inf:
        largest = compare(np.greater_equal, size.loosened(size.error), distance)
        near = largest.value | (largest.errors != 0)
        return Value(signs.value * near, near * (near.sum(-1, keepdims=True) > 1) * 1.0)
    slopes = signs * (size / distance if p == 2 else power(size / distance, p - 1))
    return where((distance.value == 0) | (differences.value == 0), 0.0, slopes)


def _pair_axes(first: int, given: Arguments) -> tuple[list[Any], Axis, Axis]:
    a, b = given.args[first : first + 2]
    batch = axes_for(np.broadcast_shapes(a.shape[:-2], b.shape[:-2]))
    return batch, Axis(a.shape[-2]), Axis(b.shape[-2])


def _cdist_axes(given: Arguments) -> list[Split]:
    batch, rows, columns = _pair_axes(0, given)
    arguments, result = {0: [*batch, rows, None], 1: [*batch, columns, None]}, [rows, columns]
    work = [([*batch, *result], 2 * given.args[0].shape[-1])]
    return [Split(arguments, {0: [*batch, *result]}, work, {"rows": rows, "columns": columns})]


@rule("_cdist_forward", _cdist_axes, product="matmul")
def _cdist(a: Value, b: Value, p: float, mode: int | None, **positions: Array) -> Value:
    a, b = a[..., :, None, :], b[..., None, :, :]
    # A sample holds the last row and the last column.
    most = max([a.shape[-3], b.shape[-2], *(x.max(initial=0) + 1 for x in positions.values())])
    if p != 2 or mode == 2 or (not mode and most <= _LARGEST_DIRECT):
        return _distances(a - b, p)
    return _by_product(a, b)


def _by_product(a: Value, b: Value) -> Value:
    """|a|^2 + |b|^2 - 2 a.b cancels where the rows are close."""
    sizes = total(a * a, -1) + total(b * b, -1)
    doubt = sizes.error + (precision().product + precision().unit) * sizes.value
    squares = total((a - b) * (a - b), -1).loosened(doubt)
    return sqrt(compare(np.maximum, squares, 0))


@rule("_euclidean_dist", _cdist_axes, product="matmul")
def _euclidean(a: Value, b: Value, **positions: Array) -> Value:
    return _by_product(a[..., :, None, :], b[..., None, :, :])


def _cdist_backward_axes(given: Arguments) -> list[Split]:
    batch, rows, columns = _pair_axes(1, given)
    by_row = [*batch, rows, None]
    arguments = {0: by_row, 1: by_row, 2: [*batch, None, None], 4: by_row}
    work = [([*batch, rows], 4 * columns.size * given.args[1].shape[-1])]
    return [Split(arguments, {0: by_row}, work)]


@rule("_cdist_backward", _cdist_backward_axes)
def _cdist_backward(upstream: Value, a: Value, b: Value, p: float, distances: Value) -> Value:
    if not upstream.value.size:
        return Value(0)
    slopes = _slopes(a[..., :, None, :] - b[..., None, :, :], distances[..., None], p)
    return _all_errors_summed(upstream[..., None] * slopes, -2)


def _all_errors_summed(terms: Value, dim: int) -> Value:
    """A tie's doubt is no random error, so those of several terms do not cancel."""
    return total(Value(terms.value), dim).loosened(terms.errors.sum(dim))


def _pdist_axes(given: Arguments) -> list[Split]:
    rows, width = given.args[0].shape
    pairs = Axis(rows * (rows - 1) // 2)
    return [Split({}, {0: [pairs]}, [([pairs], 4 * width)], {"pairs": pairs}, barely_read=(0,))]


def _first_pair(row: Any, rows: int) -> Any:
    """The number of the pair (row, row + 1)."""
    return row * (2 * rows - row - 1) // 2


@rule("_pdist_forward", _pdist_axes)
def _pdist(x: Value, p: float = 2, *, pairs: Array | None = None) -> Value:
    rows = x.shape[0]
    pairs = np.arange(rows * (rows - 1) // 2) if pairs is None else pairs
    first = np.searchsorted(_first_pair(np.arange(rows), rows), pairs, "right") - 1
    return _distances(x[first] - x[pairs - _first_pair(first, rows) + first + 1], p)


def _pdist_backward_axes(given: Arguments) -> list[Split]:
    x = given.args[1]
    rows = Axis(x.shape[0])
    work = [([rows], 4 * x.numel())]
    return [Split({}, {0: [rows, None]}, work, {"rows": rows}, barely_read=(0, 3))]


@rule("_pdist_backward", _pdist_backward_axes)
def _pdist_backward(upstream: Value, x: Value, p: float, distances: Value, *, rows: Array) -> Value:
    if x.shape[0] < 2:
        return Value(0)
    first, second = (f.outer(rows, np.arange(x.shape[0])) for f in (np.minimum, np.maximum))
    # A row's difference from itself is zero, so any pair's number will do there.
    pairs = np.maximum(_first_pair(first, x.shape[0]) + second - first - 1, 0)[..., None]
    slopes = _slopes(x[rows, None] - x, distances[pairs], p)
    return _all_errors_summed(upstream[pairs] * slopes, 1)
