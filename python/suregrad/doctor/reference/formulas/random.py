"""Random numbers. They must lie in their distribution's range, and follow its CDF.

The test is Kolmogorov's, with a threshold that a healthy kernel passes all but once in 10^12 calls.
It tells a wrong scale or shift from a few thousand draws, and a constant from about sixty.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from suregrad.doctor import host
from suregrad.doctor.host import Array
from suregrad.doctor.reference.formulas.elementwise import erf, pointwise
from suregrad.doctor.reference.rules import Refuted, along, costly, elementwise, rule, written
from suregrad.doctor.reference.values import Operand, Value, lift, precision, rounded, where

_FALSE_ALARMS = 1e-12
_MOST_DRAWS = 1 << 14  # that are held to the CDF
_DEVIATIONS = 10  # the farthest that a normal draw may lie from its mean


def _require_uniform(below: Array, up_to: Array, name: str) -> None:
    """Each draw has the probabilities of a smaller one, and of one that is no larger."""
    count = below.size
    if not count:
        return
    shares = np.arange(count) / count
    gap = max((np.sort(below, None) - shares).max(), (shares - np.sort(up_to, None)).max())
    # A 16-bit generator may draw as few random bits as its dtype has digits.
    allowed = math.sqrt(math.log(2 / _FALSE_ALARMS) / (2 * count)) + 2 * precision().unit
    if gap > allowed:
        raise Refuted(
            f"gave numbers that are not {name}: the CDF of {count:,} of them is off by {gap:.2f}, "
            f"where chance explains {allowed:.2f}"
        )


def _draws(
    drawn: Value, name: str, cdf: Callable[..., Array], bounds: Any, *parameters: Operand
) -> Value:
    """`cdf` takes points and the parameters. The result is what was drawn, if that is possible."""
    x, now, (low, high) = drawn.value + 0.0, precision(), bounds
    at = host.spread(x.size, _MOST_DRAWS)
    points, *known = (
        np.broadcast_to(each, x.shape).flat[at]
        for each in (x, *(lift(p).value for p in parameters))
    )
    slack = (
        np.nan_to_num(now.unit * (np.abs(points) + sum(map(np.abs, known))), posinf=0) + now.tiny
    )
    below, up_to = cdf(points - slack, *known), cdf(points + slack, *known)
    defined = ~np.isnan(below + up_to) & (np.abs(points) < now.limit)
    _require_uniform(below[defined], up_to[defined], name)
    possible = np.clip(np.where(np.isnan(x), 0.0, x), low, high)
    if not drawn.is_float:
        return Value(np.where(possible == x, drawn.value, possible.astype(np.int64)))
    possible = np.clip(possible, -now.limit, now.limit)  # an infinity passes only as an overflow
    return Value(possible, now.unit * np.abs(possible) + now.tiny)


def _whole(drawn: Value, found: Value) -> Value:
    return Value(np.rint(found.value), found.error) if drawn.is_float else found


def _normal_cdf(z: Array) -> Array:
    return 0.5 + 0.5 * erf(Value(z / math.sqrt(2))).value


def _normal(drawn: Value, mean: Operand = 0.0, std: Operand = 1.0) -> Value:
    centre, reach = lift(mean).value, _DEVIATIONS * lift(std).value
    bounds = centre - reach, centre + reach
    return _draws(drawn, "normal", lambda x, m, s: _normal_cdf((x - m) / s), bounds, mean, std)


def _log_normal(drawn: Value, mean: float = 1.0, std: float = 2.0) -> Value:
    def cdf(x: Array) -> Array:
        return _normal_cdf((np.log(np.maximum(x, 0)) - mean) / std)

    return _draws(drawn, "log-normal", cdf, np.exp(mean + _DEVIATIONS * std * np.array([-1, 1])))


def _uniform(drawn: Value, low: float = 0.0, high: float = 1.0) -> Value:
    name = f"uniform from {low:g} to {high:g}"
    return _draws(drawn, name, lambda x, a, b: (x - a) / (b - a), (low, high), low, high)


def _integers(drawn: Value, low: int, end: int) -> Value:
    def cdf(x: Array) -> Array:
        return np.asarray((np.floor(x) + 1 - low) / (end - low))

    name = f"uniform from {low} to {end - 1}"
    return _whole(drawn, _draws(drawn, name, cdf, (float(low), float(end - 1))))


def _exponential(drawn: Value, rate: float = 1.0) -> Value:
    return _draws(drawn, "exponential", lambda x: -np.expm1(-rate * x), (0, 100 / rate))


def _geometric(drawn: Value, p: float) -> Value:
    found = _draws(drawn, "geometric", lambda x: 1 - (1 - p) ** np.floor(x), (0, 100 / p))
    return _whole(drawn, found)


def _cauchy(drawn: Value, median: float = 0.0, scale: float = 1.0) -> Value:
    def cdf(x: Array, centre: Array) -> Array:
        return np.asarray(0.5 + np.arctan((x - centre) / scale) / np.pi)

    return _draws(drawn, "Cauchy", cdf, (-np.inf, np.inf), median)


def _filling(names: str, formula: Callable[..., Value]) -> None:
    """The formula takes what was drawn, and then the operation's positional arguments."""

    def checked(*args: Any, results: list[Value], **placement: Any) -> Value:
        return formula(results[0], *args)

    rule(names, fills=True, sees_results=True, barely_read=(0,))(checked)


_filling("rand rand_like", lambda drawn, shape: _uniform(drawn))
_filling("randn randn_like", lambda drawn, shape: _normal(drawn))
_filling("normal.float_float", lambda drawn, mean, std, size: _normal(drawn, mean, std))
_filling("randint", lambda drawn, *args: _integers(drawn, *(0, *args[:-1])[-2:]))
_filling(
    "randint_like",
    lambda drawn, x, *ends: _integers(drawn, *(int(lift(n).value) for n in (0, *ends)[-2:])),
)
for _name, _formula in {
    "uniform": _uniform,
    "normal.": _normal,
    "log_normal": _log_normal,
    "exponential": _exponential,
    "geometric": _geometric,
    "cauchy": _cauchy,
}.items():
    _filling(_name, lambda drawn, x, *parameters, formula=_formula: formula(drawn, *parameters))


@rule(
    "normal.Tensor_float normal.float_Tensor normal.Tensor_Tensor", elementwise, sees_results=True
)
def _normal_of(*parameters: Operand, results: list[Value], generator: Any = None) -> Value:
    return _normal(results[0], *parameters)


def _coins(drawn: Value, p: Value) -> Value:
    """By Hoeffding's bound on the number of ones, among the likely and among the unlikely."""
    chances, ones = np.broadcast_to(p.value, drawn.shape), drawn.value != 0
    for group in (chances <= 0.5, chances > 0.5):
        count, found, usual = group.sum(), ones[group].sum(), chances[group].sum()
        allowed = math.sqrt(count * math.log(4 / _FALSE_ALARMS) / 2) + count * precision().unit
        if abs(found - usual) > allowed:
            raise Refuted(
                f"gave {found:,} ones in {count:,} draws, where {usual:,.0f} are expected"
            )
    return Value(np.where(chances == 0, False, ones))


@rule("bernoulli. bernoulli.Tensor", elementwise, sees_results=True)
def _bernoulli(*tensors: Value, results: list[Value], generator: Any = None) -> Value:
    return _coins(results[0], tensors[-1])


@rule("randperm", sees_results=True)
def _randperm(count: int, *, results: list[Value], **placement: Any) -> Value:
    order = results[0].value
    if count > 20 and (np.diff(order) > 0).all():
        raise Refuted(f"left {count:,} numbers in order")
    return Value(np.argsort(np.argsort(order, kind="stable")))


@rule("multinomial", along(3, default=-1), sees_results=True)
def _multinomial(
    weights: Value, count: int, replacement: bool = False, *, results: Any, generator: Any = None
) -> Value:
    shares = weights.value / weights.value.sum(-1, keepdims=True)
    drawn = np.clip(results[0].value, 0, shares.shape[-1] - 1)
    own, up_to = (np.take_along_axis(x, drawn, -1) for x in (shares, shares.cumsum(-1)))
    # Without replacement, torch goes on to impossible categories once the others are used up.
    if ((own == 0) & (replacement | (np.count_nonzero(shares, -1, keepdims=True) >= count))).any():
        raise Refuted("drew a category whose probability is zero")
    if not replacement and (np.diff(np.sort(drawn)) == 0).any():
        raise Refuted("drew a category twice, though without replacement")
    independent = (..., slice(None if replacement else 1))
    if precision().digits >= 24:  # a 16-bit sum of the probabilities stalls
        _require_uniform((up_to - own)[independent], up_to[independent], "drawn by their weights")
    return Value(drawn)


def _drawn_mask(mask: Value, share: float) -> Value:
    """Any zeros and ones will do, if the share of ones is within seven deviations."""
    size = mask.value.size
    plausible = (
        abs(mask.value.sum() - share * size) <= 7 * math.sqrt(share * (1 - share) * size) + 7
    )
    if plausible:
        return Value(mask.value != 0)
    return Value(np.arange(size).reshape(mask.shape) < share * size)


@rule("bernoulli.float bernoulli.p", costly(1), sees_results=True, barely_read=(0,))
def _bernoulli_of(
    x: Value, p: float = 0.5, *, results: list[Value], generator: Any = None
) -> Value:
    return _drawn_mask(results[0], p)


@rule("native_dropout", elementwise, sees_results=True)
def _dropout(x: Value, p: float, train: bool | None, *, results: list[Value]) -> list[Value]:
    kept = 1.0 if train is False else 1 - p
    mask = _drawn_mask(results[1], kept)
    return [x * mask * (1 / kept if kept else 0.0), mask]


pointwise("native_dropout_backward")(lambda upstream, mask, scale: upstream * mask * scale)


@rule("rrelu_with_noise", elementwise, sees_results=True)
def _rrelu(x: Value, noise: Value, *options: Any, results: list[Value]) -> dict[int, Value]:
    """By now `noise` holds the slopes that were drawn."""
    low, high, training = (*options, *(1 / 8, 1 / 3, False)[len(options) :])[:3]
    if not training:
        return {0: where(x.value > 0, x, x * ((low + high) / 2))}
    negative = x.value < 0
    _uniform(noise[negative], low, high)
    slopes = rounded(np.where(negative, np.clip(noise.value, low, high), 1.0))
    return {0: x * slopes, written(1): slopes.loosened(np.where(x.value == 0, np.inf, 0.0))}
