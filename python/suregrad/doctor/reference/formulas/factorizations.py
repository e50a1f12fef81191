"""Factorizations of matrices. Signs, pivots and bases are the kernel's to choose.

So its own factors must have the right form, and must multiply back to the matrix.
"""

import functools
import math
from typing import Any

import numpy as np

from suregrad.doctor.host import Array
from suregrad.doctor.reference.formulas.linear_algebra import (
    MATRIX,
    adjoint,
    conditioned,
    hermitian,
    largest,
    on_matrices,
    reflected,
    solved,
    status,
    triangle,
)
from suregrad.doctor.reference.rules import Refuted, rule
from suregrad.doctor.reference.values import Value, precision, rounded, squares

_factorization = functools.partial(on_matrices, sees_results=True)


def _tolerance(size: Any, order: int) -> Any:
    """Iterative methods, such as Jacobi's on GPUs, lose more as the order grows."""
    now = precision()
    return (now.unit + now.product) * (2 + math.sqrt(order) + order / 16) * size + now.tiny


def _require(found: Array, right: Array, size: Any, claim: str) -> None:
    gaps = np.abs(found - right)
    allowed = np.broadcast_to(_tolerance(size, max(gaps.shape[-2:])), gaps.shape)
    if (wrong := ~(gaps <= allowed)).any():
        gap, tolerance = gaps[wrong].max(), allowed[wrong].max()
        raise Refuted(
            f"gave factors for which {claim} fails by {gap:.3g} (tolerance {tolerance:.1g})"
        )


def _require_orthonormal(columns: Array, name: str) -> None:
    _require(adjoint(columns) @ columns, np.eye(columns.shape[-1]), 1.0, f"{name}^T {name} = I")


def _size(a: Value) -> Array:
    """The longest column or row. An error that the matrix came with counts as a share of it."""
    lengths = [np.sqrt(largest(squares(a.value).sum(dim, keepdims=True))) for dim in MATRIX]
    result: Array = np.maximum(*lengths) + largest(a.errors) / precision().unit
    return result


def _ran(results: list[Value]) -> bool:
    """Inside a decomposition no kernel has run, and only what is unique can be known."""
    return bool(results) and results[0].exact


def _spectrum(values: Array, a: Value) -> Value:
    """By Weyl's inequality, these move no further than the matrix does."""
    size = np.abs(values).max(-1, keepdims=True) + _size(a)[..., 0]
    return Value(values, _tolerance(size, max(a.shape[-2:])))


@_factorization("_linalg_svd", (2, 1, 2))
def _svd(
    a: Value, full: bool = False, vectors: bool = True, *, results: Any, driver: Any = None
) -> Any:
    if not (vectors and _ran(results)):
        return {1: _spectrum(np.linalg.svd(a.value, compute_uv=False), a)}
    left, values, right = (each.value for each in results)
    _require_orthonormal(left, "U")
    _require_orthonormal(adjoint(right), "V")
    rank = values.shape[-1]
    product = (left[..., :rank] * values[..., None, :]) @ right[..., :rank, :]
    _require(product, a.value, _size(a), "U S V^T = A")
    return [results[0], Value(-np.sort(-np.abs(values))), results[2]]


@_factorization("_linalg_eigh", (1, 2))
def _eigh(a: Value, half: str = "L", vectors: bool = True, *, results: Any) -> Any:
    a = Value(hermitian(a.value, upper=half.upper() == "U"), a.error)
    if not (vectors and _ran(results)):
        return _spectrum(np.linalg.eigvalsh(a.value), a)
    values, basis = (each.value for each in results)
    _require_orthonormal(basis, "V")
    _require((basis * values[..., None, :]) @ adjoint(basis), a.value, _size(a), "V L V^T = A")
    return [Value(np.sort(values)), results[1]]


@_factorization("linalg_eig", (1, 2), takes_complex=True)
def _eig(a: Value, *, results: Any) -> Any:
    if not _ran(results):
        return {}
    values, basis, size = results[0].value[..., None, :], results[1].value, _size(a)
    _require(squares(basis).sum(-2, keepdims=True), np.ones(()), 1.0, "|v| = 1")
    _require(a.value @ basis, basis * values, size * math.sqrt(a.shape[-1]), "A V = V L")
    trace = np.trace(a.value, axis1=-2, axis2=-1)[..., None, None]
    _require(values.sum(-1, keepdims=True), trace, size * a.shape[-1], "sum(L) = trace(A)")
    return results


@_factorization("linalg_qr", (2, 2))
def _qr(a: Value, mode: str = "reduced", *, results: Any) -> Any:
    if not _ran(results):
        return {}
    q, r = (each.value for each in results)
    if mode == "r":
        _require(adjoint(r) @ r, adjoint(a.value) @ a.value, _size(a) ** 2, "R^T R = A^T A")
        return {1: Value(np.triu(r))}
    _require_orthonormal(q, "Q")
    _require(q @ r, a.value, _size(a), "Q R = A")
    return [results[0], Value(np.triu(r))]


@_factorization("geqrf", (2, 1))
def _geqrf(a: Value, *, results: Any) -> Any:
    if not _ran(results):
        return {}
    packed, scales = (each.value for each in results)
    _require(reflected(packed, scales[..., None, :], np.triu(packed)), a.value, _size(a), "Q R = A")
    return results


def _permutation(pivots: Array, rows: int) -> Array:
    """The matrix P of A = P L U, from LAPACK's row swaps, which count from 1."""
    order = np.broadcast_to(np.arange(rows), (*pivots.shape[:-1], rows)).copy()
    for step in range(pivots.shape[-1]):
        other, own = pivots[..., step, None] - 1, order[..., step, None].copy()
        order[..., step, None] = np.take_along_axis(order, other, -1)
        np.put_along_axis(order, other, own, -1)
    result: Array = (np.arange(rows)[:, None] == order[..., None, :]) * 1.0
    return result


def _unpacked(packed: Array) -> tuple[Array, Array]:
    rank = min(packed.shape[-2:])
    return triangle(packed[..., :rank], upper=False, unit=True), np.triu(packed[..., :rank, :])


def _require_lu(a: Array, p: Array, lower: Array, upper: Array) -> None:
    _require(p @ lower @ upper, a, largest(np.abs(lower) @ np.abs(upper)), "P L U = A")


def _packed_lu(a: Value, packed: Value, pivots: Value, or_transposed: bool = False) -> list[Value]:
    """Some versions of torch factor the transposed matrix, where that saves a copy."""
    if ((pivots.value < 1) | (pivots.value > a.shape[-2])).any():
        raise Refuted(f"gave pivots that are not rows from 1 to {a.shape[-2]}")
    factors = _permutation(pivots.value, a.shape[-2]), *_unpacked(packed.value)
    try:
        _require_lu(a.value, *factors)
    except Refuted:
        if not or_transposed:
            raise
        _require_lu(a.mT.value, *factors)
    return [packed, pivots]


@_factorization("linalg_lu_factor_ex", (2, 1, 0))
def _lu_factor(a: Value, pivot: bool = True, *, results: Any, check_errors: bool = False) -> Any:
    if not _ran(results):
        return {}
    if not (pivot or np.isfinite(results[0].value).all()):
        return Value(np.nan)
    zeros = np.diagonal(results[0].value, axis1=-2, axis2=-1) == 0
    info = Value(np.where(zeros.any(-1), zeros.argmax(-1) + 1, 0))
    return [*_packed_lu(a, *results[:2]), info]


@_factorization("linalg_lu", (2, 2, 2))
def _lu(a: Value, pivot: bool = True, *, results: Any) -> Any:
    if not _ran(results):
        return {}
    p, lower, upper = (each.value for each in results)
    if not (pivot or np.isfinite(lower).all()):
        return {1: Value(np.nan)}
    p = p if pivot else np.eye(a.shape[-2])
    _require_orthonormal(p, "P")
    _require_lu(a.value, p, lower, upper)
    forms = triangle(lower, upper=False, unit=True), np.triu(upper)
    return [Value(p > 0.5) if pivot else None, *map(Value, forms)]


@rule("lu_unpack")
def _lu_unpack(packed: Value, pivots: Value, data: bool = True, swaps: bool = True) -> Any:
    factors = [Value(x, largest(packed.errors)) for x in _unpacked(packed.value)] if data else []
    if not swaps or not pivots.exact:
        return [None, *factors]
    return [Value(_permutation(pivots.value, packed.shape[-2])), *factors]


@on_matrices("linalg_lu_solve", takes_complex=True)
def _lu_solve(packed: Value, pivots: Value, b: Value, left: bool = True, **options: bool) -> Value:
    if not pivots.exact:
        return Value(np.nan)
    p = _permutation(pivots.value, packed.shape[-1])

    def solution(packed: Array, b: Array) -> Array:
        a = p @ np.matmul(*_unpacked(packed))
        return solved(adjoint(a) if options.get("adjoint") else a, b, left)

    return conditioned(solution, packed, b)


def _saved_lu(a: Value, saved: list[Value]) -> list[Any]:
    """Backward solves with these factors."""
    if not _ran(saved) or saved[0].shape != a.shape:
        return [None, None]
    return _packed_lu(a, saved[0], saved[1], or_transposed=True)


@_factorization("_linalg_solve_ex", (2, 2, 1, 0), takes_complex=True)
def _solve(
    a: Value, b: Value, left: bool = True, *, results: Any, check_errors: bool = False
) -> Any:
    is_vector = b.ndim == 1 or b.shape == a.shape[:-1]
    x = conditioned(functools.partial(solved, left=left), a, b[..., None] if is_vector else b)
    info = status(x) if x.shape[:-2] == a.shape[:-2] else None
    return [x[..., 0] if is_vector else x, *_saved_lu(a, results[1:3]), info]


def _determinant(a: Value) -> tuple[Value, Value]:
    """Its sign, and the logarithm of its size. That moves by the trace of A^-1 times A's change."""
    sign, logarithm = np.linalg.slogdet(a.value)
    change = precision().unit * (np.abs(a.value) + largest(a.value)) + a.error
    doubt = np.sqrt(squares(np.linalg.inv(a.value).swapaxes(-1, -2) * change).sum(MATRIX))
    doubt = np.where(doubt < 0.25, doubt + precision().unit * a.shape[-1], np.inf)
    return Value(sign, np.where(np.isfinite(doubt), 0.0, np.inf)), rounded(logarithm, doubt)


@_factorization("_linalg_slogdet", (0, 0, 2, 1))
def _slogdet(a: Value, *, results: Any) -> Any:
    return [*_determinant(a), *_saved_lu(a, results[2:])]


@_factorization("_linalg_det", (0, 2, 1))
def _det(a: Value, *, results: Any) -> Any:
    sign, logarithm = _determinant(a)
    size = np.exp(logarithm.value)
    # A partial product of the pivots can leave the dtype's range, although the whole does not.
    widest = a.shape[-1] * np.abs(np.log(_size(a)[..., 0, 0])) + np.abs(logarithm.value)
    lost = np.where(widest < math.log(precision().limit), 0.0, np.inf)
    found = rounded(sign.value * size, size * np.expm1(logarithm.error) + lost)
    return [found, *_saved_lu(a, results[1:])]
