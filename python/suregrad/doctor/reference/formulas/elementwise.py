"""Operations on each element alone."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from suregrad.doctor.host import Array
from suregrad.doctor.reference.rules import elementwise, rule
from suregrad.doctor.reference.values import (
    PRECISIONS,
    Operand,
    Stored,
    Value,
    evaluate,
    lift,
    precision,
    rounded,
    where,
)


def promoted(operand: Any, floats: bool) -> Any:
    """Type promotion rounds a wider or an integer operand before the arithmetic."""
    if isinstance(operand, Stored) and operand.dtype in PRECISIONS:
        wider = PRECISIONS[operand.dtype].unit < precision().unit
        return rounded(operand.value) if wider else operand
    if floats and isinstance(operand, Value) and operand.value.dtype.kind == "i":
        small = np.abs(operand.value).max(initial=0) <= 256
        return operand.as_float() if small else rounded(operand.as_float().value, operand.error)
    return float(operand) if floats and type(operand) is int else operand


def pointwise(names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(formula: Callable[..., Any]) -> Callable[..., Any]:
        def promoting(*args: Any, **kwargs: Any) -> Any:
            floats = any(x.is_float if isinstance(x, Value) else type(x) is float for x in args)
            first = [promoted(x, floats) for x in args]
            return formula(lift(first[0]), *first[1:], **kwargs)

        rule(names, elementwise)(promoting)
        return formula

    return register


def _of_floats(function: Callable[..., Any]) -> Callable[..., Value]:
    return lambda *operands: evaluate(function, *(lift(x).as_float() for x in operands))


def _bounded(function: Callable[[Array], Array]) -> Callable[[Value], Value]:
    """Approximations of these are accurate beside 1, and not always beside their result."""
    return lambda x: evaluate(function, x.as_float()).loosened(precision().wide / 8)


def _from_math(function: Callable[[float], float]) -> Callable[[Array], Array]:
    return lambda x: np.fromiter(map(function, x.ravel().tolist()), float, x.size).reshape(x.shape)


exp, log, sqrt, log1p, expm1 = map(_of_floats, (np.exp, np.log, np.sqrt, np.log1p, np.expm1))
rsqrt = _of_floats(lambda x: 1 / np.sqrt(x))
tanh, erf = _bounded(np.tanh), _bounded(_from_math(math.erf))
sigmoid = _bounded(lambda x: 1 / (1 + np.exp(-x)))


def _logaddexp(a: Value, b: Operand) -> Value:
    """Kernels add up to log(2) to the larger operand, which can cancel it."""
    result = evaluate(np.logaddexp, a.as_float(), lift(b).as_float())
    added = np.nan_to_num(result.value - np.maximum(a.value, lift(b).value))
    return result.loosened(precision().unit * added)


_FUNCTIONS: dict[str, Callable[..., Value]] = {
    "exp": exp,
    "log": log,
    "sqrt": sqrt,
    "rsqrt": rsqrt,
    "log1p": log1p,
    "expm1": expm1,
    "tanh": tanh,
    "erf": erf,
    "sigmoid": sigmoid,
    "erfc": _bounded(_from_math(math.erfc)),
    "sin": _bounded(np.sin),
    "cos": _bounded(np.cos),
    "reciprocal": lambda x: 1 / x,
    "neg": lambda x: -x,
    "abs": abs,
    "mul": lambda a, b: a * b,
    **{name: _of_floats(getattr(np, name)) for name in ("exp2", "log2", "log10", "tan", "sinh")},
    **{name: _of_floats(getattr(np, name)) for name in ("cosh", "hypot")},
    "logaddexp": _logaddexp,
    **{f"a{name}": _of_floats(getattr(np, f"arc{name}")) for name in ("sin", "cos", "tan", "tan2")},
    **{f"a{name}": _of_floats(getattr(np, f"arc{name}")) for name in ("sinh", "cosh", "tanh")},
}


def _whole(function: Callable[[Array], Array]) -> Callable[[Array], Array]:
    return lambda x: function(x) if x.dtype.kind == "f" else x


# These give an exact result for exact operands.
_EXACT: dict[str, Callable[..., Any]] = {
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "maximum clamp_min": np.maximum,
    "minimum clamp_max": np.minimum,
    "fmax": np.fmax,
    "fmin": np.fmin,
    "relu": lambda x: np.maximum(x, 0),
    "sign": lambda x: (x > 0).astype(np.int64) - (x < 0),
    "floor": _whole(np.floor),
    "ceil": _whole(np.ceil),
    "trunc": _whole(np.trunc),
    "round.": _whole(np.rint),
    "isposinf": lambda x: x == np.inf,
    "isneginf": lambda x: x == -np.inf,
    **{name: getattr(np, name) for name in ("isnan", "isinf", "isfinite", "signbit")},
    **{f"logical_{name}": getattr(np, f"logical_{name}") for name in ("not", "and", "or", "xor")},
}


def _equality(function: Callable[..., Any], a: Operand, b: Operand) -> Value:
    """Both ends of a range can differ from a value that lies inside it."""
    a, b = lift(a), lift(b)
    if a.exact and b.exact:
        return Value(function(a.value, b.value))
    doubt = a.error + b.error
    unsure = (doubt != 0) & ~(np.abs(a.value - np.float64(1) * b.value) > doubt)
    return Value(function(a.value, b.value), np.where(unsure, np.inf, 0.0))


def compare(function: Callable[..., Any], *operands: Operand) -> Value:
    if function in (np.equal, np.not_equal):
        return _equality(function, *operands)
    return evaluate(function, *operands, rounds=False)


for _names, _function in _FUNCTIONS.items():
    pointwise(_names)(_function)
for _names, _function in _EXACT.items():
    pointwise(_names)(functools.partial(compare, _function))


def _bitwise(function: Callable[..., Any], *operands: Operand) -> Value:
    values = [lift(each) for each in operands]
    return Value(function(*(x.value for x in values)), sum(x.error for x in values))


for _names, _function in {
    "bitwise_not": np.invert,
    "bitwise_and and iand": np.bitwise_and,
    "bitwise_or or ior": np.bitwise_or,
    "bitwise_xor xor": np.bitwise_xor,
}.items():
    pointwise(_names)(functools.partial(_bitwise, _function))


def _scaled(x: Operand, factor: Operand) -> Value:
    return lift(x) if not isinstance(factor, Value) and factor == 1 else lift(x) * factor


@pointwise("add")
def _add(a: Value, b: Operand, alpha: float = 1) -> Value:
    return a + _scaled(b, alpha)


@pointwise("sub")
def _sub(a: Value, b: Operand, alpha: float = 1) -> Value:
    return a - _scaled(b, alpha)


@pointwise("rsub")
def _rsub(a: Value, b: Operand, alpha: float = 1) -> Value:
    return lift(b) - _scaled(a, alpha)


@pointwise("div true_divide")
def _div(a: Value, b: Operand, rounding_mode: str | None = None) -> Value:
    b = lift(b)
    if rounding_mode is None:
        return a / b
    if a.is_float or b.is_float:
        whole = evaluate(np.floor if rounding_mode == "floor" else np.trunc, a / b)
        return whole.loosened(np.where(np.isfinite(b.value), 0.0, np.inf))
    towards_zero = np.fmod(a.value, b.value) if rounding_mode == "trunc" else 0
    return Value((a.value - towards_zero) // b.value)


pointwise("floor_divide")(lambda a, b: _div(a, b, "floor"))


def _remainder(mode: str, a: Value, b: Operand) -> Value:
    return a - lift(_div(a, b, mode)) * b


pointwise("remainder")(functools.partial(_remainder, "floor"))
pointwise("fmod")(functools.partial(_remainder, "trunc"))


@pointwise("pow")
def power(base: Value, exponent: Operand) -> Value:
    if isinstance(exponent, (int, float)) and exponent == 2:
        return base * base
    result = evaluate(np.power, base, exponent)
    # Kernels take exp(exponent * log(base)), whose error grows with that product.
    size = np.abs(result.value)
    growth = np.nan_to_num(size * np.abs(np.log(size)), posinf=0.0) * precision().wide
    return result.loosened(growth / 8) if result.is_float else result


@pointwise("addcmul")
def _addcmul(x: Value, a: Value, b: Value, value: Operand = 1) -> Value:
    return x + _scaled(a, value) * b


@pointwise("addcdiv")
def _addcdiv(x: Value, a: Value, b: Value, value: Operand = 1) -> Value:
    return x + _scaled(a, value) / b


@pointwise("lerp")
def lerp(start: Value, end: Value, weight: Operand) -> Value:
    return start + (end - start) * weight


@pointwise("clamp")
def clamp(x: Value, min: Operand | None = None, max: Operand | None = None) -> Value:
    x = x if min is None else compare(np.maximum, x, min)
    return x if max is None else compare(np.minimum, x, max)


pointwise("where.self where.self_out where.ScalarSelf where.ScalarOther where.Scalar")(where)


@pointwise("masked_fill")
def _masked_fill(x: Value, mask: Value, value: Operand) -> Value:
    return where(mask, value, x)


@pointwise("nan_to_num")
def _nan_to_num(x: Value, nan: Any = None, posinf: Any = None, neginf: Any = None) -> Value:
    top = precision().limit
    x = where(np.isnan(x.value), nan or 0.0, x)
    x = where(x.value == np.inf, top if posinf is None else posinf, x)
    return where(x.value == -np.inf, -top if neginf is None else neginf, x)


@pointwise("threshold_backward")
def _threshold_backward(upstream: Value, x: Value, threshold: float) -> Value:
    return where(compare(np.less_equal, x, threshold), 0.0, upstream)


@pointwise("hardshrink_backward softshrink_backward")
def _hardshrink_backward(upstream: Value, x: Value, threshold: float) -> Value:
    return where(compare(np.less_equal, abs(x), threshold), 0.0, upstream)


pointwise("sigmoid_backward")(lambda upstream, y: upstream * (1 - y) * y)
pointwise("tanh_backward")(lambda upstream, y: upstream * (1 - y * y))
pointwise("silu")(lambda x: x * sigmoid(x))


@pointwise("silu_backward")
def _silu_backward(upstream: Value, x: Value) -> Value:
    gate = sigmoid(x)
    return upstream * gate * (1 + x * (1 - gate))


_GELU_SCALE, _GELU_CUBIC = math.sqrt(2 / math.pi), 0.044715


def _gelu_gate(x: Value, approximate: str) -> Value:
    if approximate == "tanh":
        return tanh(_GELU_SCALE * (x + _GELU_CUBIC * x * x * x))
    return erf(x * math.sqrt(0.5))


@pointwise("gelu")
def _gelu(x: Value, approximate: str = "none") -> Value:
    return 0.5 * x * (1 + _gelu_gate(x, approximate))


@pointwise("gelu_backward")
def _gelu_backward(upstream: Value, x: Value, approximate: str = "none") -> Value:
    gate = _gelu_gate(x, approximate)
    if approximate == "tanh":
        slope = (1 - gate * gate) * _GELU_SCALE * (1 + 3 * _GELU_CUBIC * x * x)
    else:
        slope = _GELU_SCALE * exp(-0.5 * x * x)
    return upstream * 0.5 * (1 + gate + x * slope)


@pointwise("frexp")
def _frexp(x: Value) -> list[Value]:
    doubt = np.where((x.errors == 0) & np.isfinite(x.value), 0.0, np.inf)
    return [Value(part, doubt) for part in np.frexp(x.value)]


@pointwise("nextafter")
def _nextafter(x: Value, towards: Value) -> Value:
    """The step is a unit of the last digit, or half of one from a power of two towards zero."""
    fraction, exponent = np.frexp(x.value)
    direction = np.sign(towards.value - x.value)
    step = np.ldexp(direction, exponent - precision().digits - (fraction * direction == -0.5))
    is_normal = np.abs(x.value) > 2.0 ** precision().digits * precision().tiny
    doubt = np.where(is_normal, 0.0, precision().tiny + precision().unit * np.abs(x.value))
    is_sure = np.isfinite(x.value) & (x.errors + towards.errors == 0)
    return Value(x.value + step * (x.value != 0), np.where(is_sure, doubt, np.inf))


def converted(x: Value, dtype: torch.dtype | None) -> Value:
    if dtype is None or dtype == getattr(x, "dtype", None):
        return x
    if dtype == torch.bool:
        return compare(np.not_equal, x, 0)
    if np.iscomplexobj(x.value) and not dtype.is_complex:
        x = Value(x.value.real, x.error)
    if dtype.is_floating_point or dtype.is_complex:
        kept, given = PRECISIONS[dtype], PRECISIONS.get(getattr(x, "dtype", torch.int64))
        widens = given is not None and given.unit > kept.unit and given.limit <= kept.limit
        return x.loosened(1e-37) if widens else rounded(x.as_float().value, x.error)
    if not x.is_float:
        return x
    whole, limits = compare(np.trunc, x), torch.iinfo(dtype)
    doubt = np.where((x.value >= limits.min) & (x.value <= limits.max), 0.0, np.inf)
    return Value(whole.value.astype(np.int64), whole.error + doubt)


@rule("_to_copy clone lift_fresh_copy _local_scalar_dense", elementwise)
def _copy(x: Value, dtype: torch.dtype | None = None, **placement: Any) -> Value:
    return converted(x, dtype)


@rule("copy", elementwise, barely_read=(0,))
def _copy_into(x: Value, source: Value, non_blocking: bool = False) -> Value:
    dtype = getattr(x, "dtype", torch.float32 if x.is_float else None)
    source = converted(lift(source), dtype)
    return source if source.value.size in (1, math.prod(x.shape)) else source.broadcast_to(x.shape)
