"""Operations that fill tensors, or rearrange their elements in a fixed pattern."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from suregrad.doctor.host import Array
from suregrad.doctor.reference.rules import Arguments, along, axes_for, rule
from suregrad.doctor.reference.sampling import Split
from suregrad.doctor.reference.values import Operand, Value, joined, lift, precision, rounded, where


def _constant(value: Operand, dtype: Any = None, **placement: Any) -> Value:
    if isinstance(value, Value):
        return rounded(value.value, value.error)
    large = isinstance(value, int) and abs(value) > 256
    return lift(float(value) if large and (dtype is None or dtype.is_floating_point) else value)


def _fill(names: str, formula: Any) -> None:
    rule(names, fills=True, barely_read=(0,))(formula)


_fill("zeros zeros_like new_zeros zero", lambda *given, **placement: Value(0))
_fill("ones ones_like new_ones", lambda *given, **placement: Value(1))
_fill("full full_like new_full fill scalar_tensor", lambda *given, **kw: _constant(given[-1], **kw))


@rule("arange")
def _arange(*bounds: float, dtype: Any = None, **placement: Any) -> Value:
    start, end, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    steps = np.arange(max(math.ceil((end - start) / step), 0))
    if dtype is not None and not dtype.is_floating_point:
        return Value(int(start) + steps * int(step))
    values = start + steps * step
    if dtype is None and values.dtype.kind == "i":
        return Value(values)
    return rounded(values.astype(float), precision().unit * (abs(start) + abs(step) * steps))


@rule("cat", along(1, default=0))
def _cat(parts: Sequence[Value], dim: int = 0) -> Value:
    kept = [part for part in parts if part.shape != (0,)] or parts
    return joined(lambda arrays: np.concatenate(arrays, dim), kept)


def _with_new_dimension(source: Any, dim: int) -> list[Split]:
    axes = axes_for(source.shape)
    dim %= source.ndim + 1
    return [Split({0: axes}, {0: [*axes[:dim], None, *axes[dim:]]})]


@rule("stack", lambda given: _with_new_dimension(given.args[0][0], given.get(1, "dim", 0)))
def _stack(parts: Sequence[Value], dim: int = 0) -> Value:
    return joined(lambda arrays: np.stack(arrays, dim), parts)


def _at(dim: int, index: Any, ndim: int) -> tuple[Any, ...]:
    return (*[slice(None)] * (dim % ndim), index)


def _placed(base: Value, index: tuple[Any, ...], source: Value) -> Value:
    def place(arrays: list[Array]) -> Array:
        result = np.array(arrays[0], np.result_type(*arrays))
        result[index] = arrays[1]
        return result

    return joined(place, [base, source])


@rule("slice_backward", along(2))
def _slice_backward(upstream: Value, sizes: Sequence[int], dim: int, *bounds: int) -> Value:
    shape = list(upstream.shape)
    shape[dim] = sizes[dim]
    return _placed(Value(np.zeros(shape)), _at(dim, slice(*bounds), len(sizes)), upstream)


@rule("select_backward", lambda given: _with_new_dimension(given.args[0], given.args[2]))
def _select_backward(upstream: Value, sizes: Sequence[int], dim: int, index: int) -> Value:
    shape = list(upstream.shape)
    shape.insert(dim % len(sizes), sizes[dim])
    return _placed(Value(np.zeros(shape)), _at(dim, index, len(sizes)), upstream)


@rule("slice_scatter", along(2, default=0))
def _slice_scatter(
    x: Value, source: Value, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Value:
    return _placed(x, _at(dim, slice(start, end, step), x.ndim), source)


@rule("select_scatter")
def _select_scatter(x: Value, source: Value, dim: int, index: int) -> Value:
    return _placed(x, _at(dim, index, x.ndim), source)


@rule("diagonal_scatter")
def _diagonal_scatter(x: Value, source: Value, offset: int = 0, a: int = 0, b: int = 1) -> Value:
    positions = np.arange(math.prod(x.shape)).reshape(x.shape).diagonal(offset, a, b)
    return _placed(x.reshape(-1), (positions,), source).reshape(*x.shape)


@rule("diagonal_backward")
def _diagonal_backward(upstream: Value, sizes: Sequence[int], *diagonal: int) -> Value:
    return _diagonal_scatter(Value(np.zeros(sizes)), upstream, *diagonal)


def _unpadded(given: Arguments) -> list[Split]:
    x, pad = given.args[:2]
    padded = [x.ndim - 1 - place // 2 for place, width in enumerate(pad) if width]
    axes = axes_for(x.shape, padded)
    return [Split({0: axes}, {0: axes})]


@rule("constant_pad_nd", _unpadded)
def _pad(x: Value, pad: Sequence[int], value: float = 0) -> Value:
    pairs = [(0, 0)] * (x.ndim - len(pad) // 2) + list(zip(pad[::2], pad[1::2], strict=True))[::-1]
    kept = tuple(slice(max(-before, 0), min(after, 0) or None) for before, after in pairs)

    def move(array: Array) -> Array:
        return np.pad(array, np.maximum(pairs, 0))[kept] if pairs else array

    return where(move(np.ones(x.shape, bool)), x.moved(move), value if x.is_float else int(value))


def _matrices(given: Arguments) -> list[Split]:
    axes = [*axes_for(given.args[0].shape[:-2]), None, None]
    return [Split({0: axes}, {0: axes})]


rule("tril", _matrices)(lambda x, diagonal=0: x.moved(lambda array: np.tril(array, diagonal)))
rule("triu", _matrices)(lambda x, diagonal=0: x.moved(lambda array: np.triu(array, diagonal)))
rule("flip", along(1))(lambda x, dims: x.moved(lambda a: np.flip(a, tuple(dims)) if a.ndim else a))
rule("repeat")(lambda x, repeats: x.moved(lambda array: np.tile(array, repeats)))


@rule("roll", along(2))
def _roll(x: Value, shifts: Sequence[int], dims: Sequence[int] = ()) -> Value:
    return x.moved(lambda array: np.roll(array, shifts, tuple(dims) or None))
