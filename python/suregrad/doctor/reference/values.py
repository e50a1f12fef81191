"""Float64 arrays that know how far a healthy kernel may stray from them.

Each arithmetic step adds the working dtype's rounding, with a margin, to the error of its operands.
A tolerance thus follows the operation's conditioning: it is wide after a cancellation, and zero for
a copy. An error that is not finite means that any result is acceptable.
"""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple, Union

import numpy as np
import torch
from torch import Tensor

from suregrad.doctor import host
from suregrad.doctor.host import Array

Operand = Union["Value", float, int, bool]
Axes = int | Sequence[int] | None
_TERMS_AT_ONCE = 1 << 15  # so a product over a whole vocabulary holds little of it in float64


class Precision(NamedTuple):
    unit: float  # the relative error allowed for one step
    wide: float  # the same in accumulators, which have at least 32 bits
    tiny: float  # the absolute error of underflow
    limit: float  # the largest finite value
    digits: int  # the bits of the significand
    product: float = 0.0  # for operands of matrix products, where TF32 or the like is allowed


_FLOAT64 = Precision(2.0**-43, 2.0**-43, 1e-300, torch.finfo(torch.float64).max, 53)
_FLOAT32 = Precision(2.0**-17, 2.0**-17, 1e-30, torch.finfo(torch.float32).max, 24)
# From the finest to the coarsest.
PRECISIONS = {
    torch.float64: _FLOAT64,
    torch.complex128: _FLOAT64,
    torch.float32: _FLOAT32,
    torch.complex64: _FLOAT32,
    torch.float16: _FLOAT32._replace(unit=2.0**-9, tiny=2.0**-22, limit=65504.0, digits=11),
    torch.bfloat16: _FLOAT32._replace(
        unit=2.0**-6, limit=torch.finfo(torch.bfloat16).max, digits=8
    ),
}
_precision = ContextVar("precision", default=_FLOAT32)
precision = _precision.get


@contextlib.contextmanager
def working_in(chosen: Precision) -> Iterator[None]:
    token = _precision.set(chosen)
    try:
        with np.errstate(all="ignore"):
            yield
    finally:
        _precision.reset(token)


def in_accumulators() -> contextlib.AbstractContextManager[None]:
    """For the steps that every kernel takes in 32 bits or more, whatever its tensors hold."""
    now = precision()
    return working_in(_FLOAT32._replace(product=now.product) if now.unit > now.wide else now)


class Value:
    """A float64 array and its absolute error: a number, or an array that broadcasts to it.

    The array may also be complex, and the error is then a radius.
    """

    __array_ufunc__ = None

    def __init__(self, value: Any, error: Any = 0.0) -> None:
        self._value, self.error = np.asarray(value), error

    @property
    def value(self) -> Array:
        return self._value

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self._value.shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def exact(self) -> bool:
        return isinstance(self.error, float) and self.error == 0

    @property
    def is_float(self) -> bool:
        return self.value.dtype.kind in "fc"

    @property
    def errors(self) -> Array:
        if isinstance(self.error, np.ndarray) and self.error.shape == self.shape:
            return self.error
        return np.broadcast_to(self.error, self.shape)

    def moved(self, move: Callable[[Array], Array]) -> "Value":
        """After a function that only selects or rearranges elements, or pads with zeros."""
        return Value(move(self.value), 0.0 if self.exact else move(self.errors))

    def loosened(self, extra: Any) -> "Value":
        return Value(self.value, self.error + extra)

    def as_float(self) -> "Value":
        return self if self.is_float else Value(self.value.astype(np.float64), self.error)

    def reshape(self, *shape: int) -> "Value":
        return self.moved(lambda array: array.reshape(shape))

    def broadcast_to(self, shape: Sequence[int]) -> "Value":
        if self.shape == tuple(shape):
            return self
        return self.moved(lambda array: np.broadcast_to(array, shape))

    @property
    def mT(self) -> "Value":
        return self.moved(lambda array: array.swapaxes(-1, -2))

    def __getitem__(self, index: Any) -> "Value":
        return self.moved(lambda array: array[index])

    def __neg__(self) -> "Value":
        return Value(-self.value, self.error)

    def __abs__(self) -> "Value":
        size = np.abs(self.value)
        return rounded(size, self.error) if np.iscomplexobj(self.value) else Value(size, self.error)

    def __add__(self, other: Operand) -> "Value":
        other = lift(other)
        return rounded(self.value + other.value, self.error + other.error)

    def __sub__(self, other: Operand) -> "Value":
        other = lift(other)
        return rounded(self.value - other.value, self.error + other.error)

    def __mul__(self, other: Operand) -> "Value":
        other = lift(other)
        error: Any = 0.0 if other.exact else (np.abs(self.value) + self.error) * other.error
        if not self.exact:
            error = error + np.abs(other.value) * self.error
        return rounded(self.value * other.value, error)

    def __truediv__(self, other: Operand) -> "Value":
        other = lift(other)
        quotient = self.value / other.value
        if self.exact and other.exact:
            return rounded(quotient)
        room = np.maximum(np.abs(other.value) - other.error, 0.0)
        return rounded(quotient, (self.error + np.abs(quotient) * other.error) / room)

    def __rsub__(self, other: Operand) -> "Value":
        return lift(other) - self

    def __rtruediv__(self, other: Operand) -> "Value":
        return lift(other) / self

    __radd__, __rmul__ = __add__, __mul__

    def __matmul__(self, other: "Value") -> "Value":
        terms = self.shape[-1]
        if terms <= _TERMS_AT_ONCE:
            return contract(np.matmul, self, other, terms)
        runs = [slice(at, at + _TERMS_AT_ONCE) for at in range(0, terms, _TERMS_AT_ONCE)]
        pairs = ((self[..., x], other[..., x, :] if other.ndim > 1 else other[x]) for x in runs)
        return _sum_of_products(np.matmul, pairs, terms)


class Stored(Value):
    """Elements of a tensor. They are widened only when read, so a few can be taken from many."""

    def __init__(self, stored: Array, dtype: torch.dtype, whole: Tensor | None = None) -> None:
        super().__init__(stored)
        self.dtype, self.whole = dtype, whole
        self._widened: Array | None = None

    @classmethod
    def of(cls, tensor: Tensor) -> "Stored":
        fetched = host.fetch(tensor)
        return cls(host.raw(fetched), tensor.dtype, fetched)

    @property
    def value(self) -> Array:
        if self._widened is None:
            self._widened = host.widen(self._value, self.dtype)
        return self._widened

    @property
    def is_float(self) -> bool:
        return self.dtype.is_floating_point or self.dtype.is_complex

    def moved(self, move: Callable[[Array], Array]) -> Value:
        return Stored(move(self._value), self.dtype)


def lift(operand: Operand) -> Value:
    """A number as a Value. It gets a rounding error, unless every float dtype holds it exactly."""
    if isinstance(operand, Value):
        return operand
    if isinstance(operand, complex):
        return rounded(np.asarray(operand))
    if not isinstance(operand, float) or not math.isfinite(operand) or operand == 0:
        return Value(operand)
    short = (math.frexp(operand)[0] * 256).is_integer() and 1e-4 < abs(operand) < 6e4
    return Value(operand) if short else rounded(np.asarray(operand))


def rounded(value: Array, error: Any = 0.0) -> Value:
    """The result of one step. An infinity is exact, and anything may follow an overflow."""
    if value.dtype.kind not in "fc":
        return Value(value, error)
    now = precision()
    size = np.abs(value)
    slack = size * now.unit
    slack += now.tiny
    if not size.max(initial=0) <= now.limit:
        slack = np.where(size == np.inf, 0.0, np.where(size > now.limit, np.inf, slack))
    return Value(value, slack if isinstance(error, float) and error == 0 else slack + error)


def evaluate(function: Callable[..., Any], *operands: Operand, rounds: bool = True) -> Value:
    """An elementwise function. Each operand is tried at both ends of its range."""
    values = [lift(operand) for operand in operands]
    arrays = [each.value for each in values]
    result = np.asarray(function(*arrays))
    error: Any = 0.0
    for place, each in enumerate(values):
        if each.exact:
            continue
        gaps = []
        for end in (each.value - each.error, each.value + each.error):
            other = function(*arrays[:place], end, *arrays[place + 1 :])
            gap = np.abs(other - result) if result.dtype.kind in "fc" else np.inf
            gaps.append(np.where(other == result, 0.0, gap))
        error = error + np.where(np.isfinite(each.error), np.fmax(*gaps), np.inf)
    return rounded(result, error) if rounds else Value(result, error)


def where(condition: Value | Array, yes: Operand, no: Operand) -> Value:
    chosen = condition if isinstance(condition, Value) else Value(condition)
    yes, no = lift(yes), lift(no)
    value = np.where(chosen.value, yes.value, no.value)
    error = 0.0 if yes.exact and no.exact else np.where(chosen.value, yes.error, no.error)
    return Value(value, error if chosen.exact else np.where(chosen.error == 0, error, np.inf))


def joined(join: Callable[[list[Array]], Array], parts: Sequence[Value]) -> Value:
    """After a function that only rearranges the elements of several arrays."""
    exact = all(part.exact for part in parts)
    error = 0.0 if exact else join([part.errors for part in parts])
    return Value(join([part.value for part in parts]), error)


def sum_unit(terms: int) -> float:
    """The relative error allowed for a sum of this many terms.

    Rounding errors grow with the square root of the count while they are random. In a very long sum
    of similar terms they all go the same way, and grow with the count itself.
    """
    now = precision()
    return now.unit + now.wide * max(math.sqrt(terms) / 8, terms / 8192)


def squares(array: Array) -> Array:
    result: Array = np.square(np.abs(array) if array.dtype.kind == "c" else array)
    return result


def _variance(x: Value, unit: float) -> Array:
    result: Array = squares(x.value) * (unit * unit)
    return result if x.exact else result + np.square(x.error)


def axes_of(x: Value | Tensor, dims: Axes) -> tuple[int, ...]:
    """As torch reads them: None and an empty list mean all."""
    listed = [dims] if isinstance(dims, int) else dims
    return tuple(sorted(dim % x.ndim for dim in listed) if listed and x.ndim else range(x.ndim))


def count(x: Value, dims: Axes) -> int:
    return math.prod(x.shape[axis] for axis in axes_of(x, dims))


def summed(add: Callable[[Array], Array], x: Value, terms: int) -> Value:
    """After a function that adds up to `terms` elements into each of its results."""
    value = np.asarray(add(x.value))
    if not x.is_float:
        return Value(value, 0.0 if x.exact else add(x.errors))
    unit = sum_unit(terms)
    return rounded(value, np.sqrt(add(_variance(x, unit))) + unit * np.abs(value))


def total(x: Value, dims: Axes = None, keep: bool = False) -> Value:
    axes = axes_of(x, dims)
    return summed(lambda array: array.sum(axes, keepdims=keep), x, count(x, dims))


def mean(x: Value, dims: Axes = None, keep: bool = False) -> Value:
    with in_accumulators():
        result = total(x.as_float(), dims, keep) / count(x, dims)
    spread = np.sqrt(squares(x.value).sum(axes_of(x, dims), keepdims=keep)) / count(x, dims)
    return rounded(result.value, result.error + precision().unit * spread)


def contract(multiply: Callable[[Array, Array], Array], a: Value, b: Value, terms: int) -> Value:
    """After a function that is linear in both arrays, and adds up to `terms` of their products."""
    return _sum_of_products(multiply, [(a, b)], terms)


def _sum_of_products(
    multiply: Callable[[Array, Array], Array], pairs: Iterable[tuple[Value, Value]], terms: int
) -> Value:
    now = precision()
    # Vendors' libraries round partial sums to the working dtype.
    unit = sum_unit(terms) + now.unit + now.product
    value: Any = None
    variance: Any = 0.0
    for a, b in pairs:
        part = multiply(a.value, b.value)
        value = np.asarray(part if value is None else value + part)
        if value.dtype.kind in "fc":
            first, second = squares(a.value), squares(b.value)
            variance += multiply(first, second) * (unit * unit)
            if not a.exact:
                variance += multiply(np.square(a.errors), second)
            if not b.exact:
                variance += multiply(first, np.square(b.errors))
    if value.dtype.kind not in "fc":
        return Value(value)
    return rounded(value, np.sqrt(variance) + (unit - now.unit) * np.abs(value))
