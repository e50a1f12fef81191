"""Special functions, from their series, integrals and recurrences.

Where one of these methods is not accurate it gives NaN, and then any result is accepted.
"""

import contextlib
import functools
import math
import statistics
from collections.abc import Callable
from typing import Any

import numpy as np

from suregrad.doctor.host import Array
from suregrad.doctor.reference.rules import costly, rule
from suregrad.doctor.reference.values import (
    Operand,
    Value,
    evaluate,
    in_accumulators,
    lift,
    precision,
    rounded,
)

_ACCURACY = 1e-7  # of torch's own approximations, some of which gain nothing from float64
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66)  # B2, B4, ...
_SHIFT = 32  # terms that are added up before an asymptotic series takes over
_costly = costly(128)
_NODES, _HIGHEST_DEGREE, _TERMS = 96, 128, 256


def _special(
    names: str, function: Callable[..., Array], floor: float = 0.0
) -> Callable[..., Value]:
    """Kernels approximate the function to a share of its value plus `floor`."""

    def formula(*operands: Operand) -> Value:
        with in_accumulators():
            given = [lift(each).as_float() for each in operands]
            # Whole numbers stay exact, because orders and poles are among them.
            given = [x.loosened(rounded(x.value).error * (x.value % 1 != 0)) for x in given]
            found = evaluate(lambda *arrays: function(*np.broadcast_arrays(*arrays)), *given)
        size = np.abs(found.value) + floor
        return rounded(found.value, found.error + max(precision().wide, _ACCURACY) * size)

    return rule(names, _costly)(formula)


def _each(function: Callable[[float], float]) -> Callable[[Array], Array]:
    def guarded(x: float) -> float:
        with contextlib.suppress(ValueError, OverflowError):
            return function(x)
        return math.nan

    return np.vectorize(guarded, otypes=[float])


_lgamma, _erfc, _ndtri = map(_each, (math.lgamma, math.erfc, statistics.NormalDist().inv_cdf))


def _zeta(s: Array, q: Array) -> Array:
    """Hurwitz's, by the Euler-Maclaurin formula."""
    far = q + _SHIFT
    result = sum((q + k) ** -s for k in range(_SHIFT)) + far ** (1 - s) / (s - 1) + far**-s / 2
    factor = s * far ** (-s - 1) / 2
    for k, number in enumerate(_BERNOULLI, 1):
        result = result + number * factor
        factor = factor * (s + 2 * k - 1) * (s + 2 * k) / (far * far * (2 * k + 1) * (2 * k + 2))
    return np.where((s > 1) & (far > 10) & np.isfinite(result), result, np.nan)


def _digamma(x: Array) -> Array:
    far = np.where(x < 0, 1 - x, x) + _SHIFT
    result = np.log(far) - 0.5 / far - sum(1 / (far - _SHIFT + k) for k in range(_SHIFT))
    result -= sum(number / (2 * k * far ** (2 * k)) for k, number in enumerate(_BERNOULLI, 1))
    result -= np.where(x < 0, np.pi / np.tan(np.pi * (x % 1)), 0)
    return np.where(np.isfinite(result) & (np.abs(x) > 1e-15), result, np.nan)


def _polygamma(n: Array, x: Array) -> Array:
    order = int(n.flat[0]) if n.size else 0
    return _zeta(n + 1, x) * (-1) ** (order + 1) * math.gamma(order + 1) if order else _digamma(x)


def _igamma(a: Array, x: Array) -> Array:
    term = result = np.exp(a * np.log(x) - x - _lgamma(a + 1))
    for k in range(1, _TERMS):
        term = term * x / (a + k)
        result = result + term
    return np.where((a > 0) & (term <= 1e-12 * result) & (x < a + _TERMS / 2), result, np.nan)


def _erfcx(x: Array) -> Array:
    inverse = 0.5 / (x * x)
    series = (1 - inverse * (1 - 3 * inverse * (1 - 5 * inverse))) / (x * math.sqrt(math.pi))
    return np.asarray(np.where(x < 25, np.exp(x * x) * _erfc(x), series))


_special("lgamma", _lgamma, floor=1)
_special("digamma", _digamma, floor=1)
_of_order = _special("polygamma", _polygamma, floor=1)
# In place, it takes the tensor first.
rule("polygamma", _costly)(
    lambda a, b: _of_order(b, a) if isinstance(a, Value) else _of_order(a, b)
)
_special("special_zeta", _zeta)
_special("igamma", _igamma, floor=1)
_special("igammac", lambda a, x: 1 - _igamma(a, x), floor=1)
_special("special_erfcx", _erfcx)
_special("special_ndtri", _ndtri, floor=0.1)
_special("erfinv", lambda x: -np.sign(x) * _ndtri((1 - np.abs(x)) / 2) / math.sqrt(2), floor=0.1)
_special("special_spherical_bessel_j0", lambda x: np.sinc(x / np.pi), floor=0.1)


@functools.cache
def _gauss_legendre() -> tuple[Array, Array]:
    return np.polynomial.legendre.leggauss(_NODES)


def _integral(integrand: Callable[[Array, Array], Array], x: Array, end: Any) -> Array:
    """Over t from 0 to `end`, divided by pi. The integrand takes x and t."""
    nodes, weights = _gauss_legendre()
    points = np.multiply.outer(np.broadcast_to(end, x.shape), (nodes + 1) / 2)
    result: Array = integrand(x[..., None], points) @ weights * end / (2 * np.pi)
    return result


def _scaled_bessel_i(n: int, x: Array) -> Array:
    end = np.minimum(np.pi, 16 / np.sqrt(np.abs(x)))
    found = _integral(lambda x, t: np.exp(np.abs(x) * (np.cos(t) - 1)) * np.cos(n * t), x, end)
    return np.where(np.abs(x) < 1e6, found * np.sign(x) ** n, np.nan)


def _bessel_i(n: int, x: Array) -> Array:
    """Kernels take the exponential first, so they overflow a little early."""
    growth = np.exp(np.abs(x))
    return np.where(growth < precision().limit, _scaled_bessel_i(n, x) * growth, np.nan)


def _scaled_bessel_k(n: int, x: Array) -> Array:
    end = np.arccosh(1 + 40 / x)
    found = _integral(lambda x, t: np.exp(x * (1 - np.cosh(t))) * np.cosh(n * t), x, end)
    return np.where((x > 1e-6) & (x < 1e6), np.pi * found, np.nan)


def _bessel_k(n: int, x: Array) -> Array:
    return _scaled_bessel_k(n, x) * np.exp(-x)


def _bessel_j(n: int, x: Array) -> Array:
    found = _integral(lambda x, t: np.cos(n * t - x * np.sin(t)), x, np.pi)
    return np.where(np.abs(x) < _NODES / 2, found, np.nan)


def _bessel_y(n: int, x: Array) -> Array:
    def decaying(x: Array, t: Array) -> Array:
        return np.asarray((np.exp(n * t) + (-1) ** n * np.exp(-n * t)) * np.exp(-x * np.sinh(t)))

    found = _integral(lambda x, t: np.sin(x * np.sin(t) - n * t), x, np.pi)
    found = found - _integral(decaying, x, np.arcsinh(40 / x))
    return np.where((x > 1e-6) & (x < _NODES / 2), found, np.nan)


for _n in (0, 1):
    for _names, _function, _floor in (
        (f"special_modified_bessel_i{_n} {'special_i1' if _n else 'i0'}", _bessel_i, 1e-6),
        (f"special_i{_n}e", _scaled_bessel_i, 1e-6),
        (f"special_modified_bessel_k{_n}", _bessel_k, 0.0),
        (f"special_scaled_modified_bessel_k{_n}", _scaled_bessel_k, 0.0),
        (f"special_bessel_j{_n}", _bessel_j, 10.0),
        (f"special_bessel_y{_n}", _bessel_y, 10.0),
    ):
        _special(_names, functools.partial(_function, _n), _floor)

Step = Callable[
    [Array, int, Array, Array], Array
]  # x, k, and the polynomials k and k - 1 give k + 1


def _polynomial(name: str, first: Callable[[Array], Array], step: Step, shifted: bool) -> None:
    def value(largest: bool, x: Array, degree: Array) -> Array:
        x, degree = np.broadcast_arrays(2 * x - 1 if shifted else x, np.trunc(degree))
        before, now = np.ones(x.shape), first(x)
        result = np.where(degree <= _HIGHEST_DEGREE, (degree >= 0) * 1.0, np.nan)
        for k in range(1, int(np.fmin(degree, _HIGHEST_DEGREE).max(initial=0)) + 1):
            reached = np.maximum(result, np.abs(now)) if largest else now
            result = np.where((degree >= k) & (degree <= _HIGHEST_DEGREE), reached, result)
            before, now = now, step(x, k, now, before)
        return result

    def formula(x: Operand, degree: Operand) -> Value:
        x, degree = lift(x).as_float(), lift(degree).as_float()
        found = evaluate(functools.partial(value, False), rounded(x.value, x.error), degree)
        largest = value(True, x.value, degree.value) * (np.abs(degree.value) + 1)
        return found.loosened(
            np.where(largest < precision().limit, largest, np.inf) * precision().unit
        )

    rule(f"special_{'shifted_' * shifted}{name}", _costly)(formula)


for _kind, (_slope, _offset) in {"t": (1, 0), "u": (2, 0), "v": (2, -1), "w": (2, 1)}.items():
    for _shifted in (False, True):
        _polynomial(
            f"chebyshev_polynomial_{_kind}",
            functools.partial(np.polyval, (_slope, _offset)),
            lambda x, k, now, before: 2 * x * now - before,
            _shifted,
        )
_RECURRENCES: dict[str, tuple[Callable[[Array], Array], Step]] = {
    "hermite_polynomial_h": (lambda x: 2 * x, lambda x, k, p, q: 2 * (x * p - k * q)),
    "hermite_polynomial_he": (lambda x: x, lambda x, k, p, q: x * p - k * q),
    "laguerre_polynomial_l": (
        lambda x: 1 - x,
        lambda x, k, p, q: ((2 * k + 1 - x) * p - k * q) / (k + 1),
    ),
    "legendre_polynomial_p": (
        lambda x: x,
        lambda x, k, p, q: ((2 * k + 1) * x * p - k * q) / (k + 1),
    ),
}
for _name, _recurrence in _RECURRENCES.items():
    _polynomial(_name, *_recurrence, shifted=False)
