"""Functions of matrices that have one right result: solutions, inverses, determinants.

A stable kernel gives the exact result for slightly different matrices. So the tolerance is how far
NumPy's result moves when the matrices are disturbed a little.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from suregrad.doctor.host import Array
from suregrad.doctor.reference.rules import Arguments, axes_for, rule
from suregrad.doctor.reference.sampling import Split
from suregrad.doctor.reference.values import Value, precision, rounded, squares

_TRIALS = 3
_LINEAR = 0.05  # a result that moves by a larger share is not determined at this precision
MATRIX = (-2, -1)


def adjoint(a: Array) -> Array:
    return a.swapaxes(-1, -2).conj()


def largest(a: Array) -> Array:
    """The largest magnitude in each matrix."""
    result: Array = np.abs(a).max(MATRIX, keepdims=True, initial=0)
    return result


def hermitian(a: Array, upper: bool) -> Array:
    """The matrix that one triangle stands for."""
    half = np.triu(a, 1) if upper else np.tril(a, -1)
    return np.asarray(half + adjoint(half) + a.real * np.eye(a.shape[-1]))


def conditioned(function: Callable[..., Array], *operands: Value) -> Value:
    """The function takes batches of matrices, and gives one."""
    generator, now = np.random.default_rng(0), precision()
    value = function(*(x.value for x in operands))

    def disturbed(x: Value) -> Array:
        usual = np.sqrt(squares(x.value).mean(MATRIX, keepdims=True))
        step = (now.unit + now.product) / 8 * (np.abs(x.value) + usual) + x.error
        result: Array = x.value + step * generator.standard_normal(x.shape)
        return result

    trials = (function(*map(disturbed, operands)) for _ in range(_TRIALS))
    gap, size = np.max([largest(each - value) for each in trials], 0), largest(value)
    return rounded(value, np.where(gap <= _LINEAR * size, 8 * gap + now.unit * size, np.inf))


def on_matrices(names: str, ranks: Sequence[int] = (2,), **options: Any) -> Callable[[Any], Any]:
    """Registers a formula. `ranks` has the dimensions that each result adds to the batch's."""

    def splits(given: Arguments) -> list[Split]:
        batch = given.args[0].shape[:-2]
        if any(x.shape[:-2] != batch or x.ndim != len(batch) + 2 for _, x in given.tensors()):
            return []
        axes = axes_for(batch)
        results = {number: [*axes, *[None] * rank] for number, rank in enumerate(ranks)}
        return [Split({key: [*axes, None, None] for key, _ in given.tensors()}, results)]

    def register(formula: Callable[..., Any]) -> Callable[..., Any]:
        def where_defined(*args: Any, **kwargs: Any) -> Any:
            tensors = [x for x in args if isinstance(x, Value)]
            if not all(x.value.size for x in tensors):
                return {}
            try:
                if all(np.isfinite(x.value).all() for x in tensors):
                    return formula(*args, **kwargs)
            except np.linalg.LinAlgError:  # it is singular, or not positive definite
                pass
            return Value(np.nan)

        rule(names, splits, product="matmul", **options)(where_defined)
        return formula

    return register


def status(result: Value) -> Value:
    """LAPACK's `info`, which is 0 for a matrix that is clearly regular."""
    is_sure = np.isfinite(result.errors).all(MATRIX)
    return Value(np.zeros(is_sure.shape, np.int64), np.where(is_sure, 0.0, np.inf))


def solved(a: Array, b: Array, left: bool = True) -> Array:
    return (
        np.linalg.solve(a, b)
        if left
        else np.linalg.solve(a.swapaxes(-1, -2), b.swapaxes(-1, -2)).swapaxes(-1, -2)
    )


def triangle(a: Array, upper: bool, unit: bool = False) -> Array:
    half = np.triu(a, int(unit)) if upper else np.tril(a, -int(unit))
    return half + np.eye(*a.shape[-2:]) if unit else half


@on_matrices("linalg_inv_ex", (2, 0))
def _inverse(a: Value, check_errors: bool = False) -> list[Value]:
    found = conditioned(np.linalg.inv, a)
    return [found, status(found)]


@on_matrices("linalg_solve_triangular", takes_complex=True)
def _solve_triangular(
    a: Value, b: Value, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> Value:
    a = a.moved(np.triu if upper else np.tril)
    return conditioned(lambda a, b: solved(triangle(a, upper, unitriangular), b, left), a, b)


@on_matrices("triangular_solve", (2, 2))
def _triangular_solve(
    b: Value, a: Value, upper: bool = True, transpose: bool = False, unitriangular: bool = False
) -> list[Value]:
    used = a.mT if transpose else a
    found = _solve_triangular(used, b, upper=upper != transpose, unitriangular=unitriangular)
    return [found, a.broadcast_to((*found.shape[:-2], *a.shape[-2:]))]


@on_matrices("linalg_cholesky_ex", (2, 0))
def _cholesky(a: Value, upper: bool = False, check_errors: bool = False) -> list[Value]:
    found = conditioned(lambda a: np.linalg.cholesky(hermitian(a, upper)), a)
    return [found.mT if upper else found, status(found)]


def _cholesky_solved(b: Array, factor: Array, upper: bool) -> Array:
    lower = np.tril(adjoint(factor) if upper else factor)
    return solved(adjoint(lower), solved(lower, b))


@on_matrices("cholesky_solve")
def _cholesky_solve(b: Value, factor: Value, upper: bool = False) -> Value:
    return conditioned(lambda b, factor: _cholesky_solved(b, factor, upper), b, factor)


@on_matrices("cholesky_inverse")
def _cholesky_inverse(factor: Value, upper: bool = False) -> Value:
    identity = np.broadcast_to(np.eye(factor.shape[-1]), factor.shape)
    return conditioned(lambda factor: _cholesky_solved(identity, factor, upper), factor)


def _rank(a: Array, atol: Any, rtol: Any) -> tuple[Array, Array]:
    """Which singular values count, and whether rounding cannot change that, as [..., 1, 1]."""
    values, epsilon = np.linalg.svd(a, compute_uv=False), 2.0 ** (1 - precision().digits)
    atol, rtol = (x.value[..., None] if isinstance(x, Value) else x for x in (atol, rtol))
    if rtol is None:
        rtol = np.where(atol is not None and atol > 0, 0.0, epsilon * max(a.shape[-2:]))
    top = values[..., :1]
    threshold = np.maximum(0.0 if atol is None else atol, rtol * top)
    doubt = 2 * epsilon * top + np.minimum(threshold / 2, precision().unit * top)
    is_sure = (np.abs(values - threshold) >= doubt).all(-1)
    return values > threshold, is_sure[..., None, None]


def _pseudoinverse(a: Array, kept: Array) -> Array:
    left, values, right = np.linalg.svd(a, full_matrices=False)
    return np.asarray(adjoint(right) @ (np.where(kept, 1 / values, 0.0)[..., None] * adjoint(left)))


@on_matrices("linalg_pinv.atol_rtol_tensor")
def _pinv(a: Value, atol: Any = None, rtol: Any = None, **options: bool) -> Value:
    if options.get("hermitian"):
        a = Value(hermitian(a.value, upper=False), a.error)
    kept, is_sure = _rank(a.value, atol, rtol)
    return conditioned(lambda a: _pseudoinverse(a, kept), a).loosened(np.where(is_sure, 0, np.inf))


@on_matrices("linalg_lstsq", (2, 1, 0, 1), sees_results=True)
def _least_squares(
    a: Value, b: Value, rcond: Any = None, *, results: Any, driver: Any = None
) -> Any:
    """Each of LAPACK's drivers has its own way with a matrix that lacks full rank."""
    values = np.linalg.svd(a.value, compute_uv=False)
    least = max(4 * a.shape[-1] * (rcond or 0), precision().unit * max(a.shape[-2:]) / 16)
    doubt = np.where(values[..., -1] > least * values[..., 0], 0.0, np.inf)
    is_vector = results[0].ndim < a.ndim
    b = b[..., None] if is_vector else b
    x = conditioned(lambda a, b: _pseudoinverse(a, np.array(True)) @ b, a, b)
    x = x.loosened(doubt[..., None, None])
    misfit = a @ x - b
    found = [
        x[..., 0] if is_vector else x,
        Value(squares(misfit.value).sum(-2), 2 * (misfit * misfit).errors.sum(-2)),
        Value(np.full(doubt.shape, values.shape[-1]), doubt),
        Value(values, 8 * precision().unit * values[..., :1]),
    ]
    pairs = zip(found, results, strict=True)
    return (
        [x] if not results[0].value.size else [x if x.shape == y.shape else None for x, y in pairs]
    )


def _exponential(a: Array) -> Array:
    """Taylor's series for a small multiple of the matrix, squared back."""
    halvings = max(math.frexp(float(np.abs(a).sum(-1).max()))[1], 0)
    small, result = a / 2.0**halvings, np.eye(a.shape[-1])
    for k in range(18, 0, -1):
        result = np.eye(a.shape[-1]) + small @ result / k
    for _ in range(halvings):
        result = result @ result
    return result


@on_matrices("linalg_matrix_exp")
def _matrix_exp(a: Value) -> Value:
    """Each squaring doubles the relative error."""
    found, size = conditioned(_exponential, a), largest(np.abs(a.value).sum(-1, keepdims=True))
    share = (precision().unit + precision().product) * size
    return found.loosened(np.where(share <= _LINEAR, share * largest(found.value), np.inf))


def _square_root(a: Array) -> Array:
    values, vectors = np.linalg.eigh(a)
    return np.asarray((vectors * np.sqrt(values)[..., None, :]) @ adjoint(vectors))


on_matrices("linalg_matrix_sqrth")(lambda a: conditioned(_square_root, a))


@on_matrices("linalg_polar", (2, 2))
def _polar(a: Value) -> list[Value]:
    def rotation(a: Array) -> Array:
        left, _, right = np.linalg.svd(a, full_matrices=False)
        result: Array = left @ right
        return result

    return [conditioned(rotation, a), conditioned(lambda a: adjoint(rotation(a)) @ a, a)]


def reflected(reflectors: Array, scales: Array, x: Array, transpose: bool = False) -> Array:
    """Q @ x, for the product Q of Householder reflections that `geqrf` describes."""
    vectors, steps = triangle(reflectors, upper=False, unit=True), range(scales.shape[-1])
    for k in steps if transpose else reversed(steps):
        v = vectors[..., k : k + 1]
        x = x - scales[..., k : k + 1] * v * (adjoint(v) @ x)
    return x


@on_matrices("linalg_householder_product")
def _householder_product(a: Value, tau: Value) -> Value:
    return conditioned(
        lambda a, tau: reflected(a, tau, np.eye(*a.shape[-2:])), a, tau[..., None, :]
    )


@on_matrices("ormqr")
def _ormqr(a: Value, tau: Value, x: Value, left: bool = True, transpose: bool = False) -> Value:
    def product(a: Array, tau: Array, x: Array) -> Array:
        return reflected(a, tau, x, transpose == left)

    found = conditioned(product, a, tau[..., None, :], x if left else x.mT)
    return found if left else found.mT
