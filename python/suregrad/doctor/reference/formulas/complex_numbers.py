"""Fourier transforms, and the arithmetic that their gradients and rotary embeddings need."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from suregrad.doctor.host import Array
from suregrad.doctor.reference.formulas import (  # noqa: F401 (they fill RULES)
    indexing,
    movement,
    products,
    reductions,
)
from suregrad.doctor.reference.formulas.elementwise import pointwise
from suregrad.doctor.reference.rules import RULES, along, rule
from suregrad.doctor.reference.values import Value, evaluate, precision, rounded, squares, where


def _transformed(
    transform: Callable[..., Array], x: Value, dims: Sequence[int], sizes: Any, scaling: int
) -> Value:
    """Every element adds its error to every frequency, and a peak adds more to some."""
    axes, now = tuple(dims), precision()
    scale = math.prod(sizes) ** (-scaling / 2)  # by 1, the root of the length, or the length
    value = transform(x.value, sizes, axes) * scale if axes else x.value
    energy = squares(x.value).sum(axes, keepdims=True)
    peak = np.abs(value).max(axes, keepdims=True, initial=0)
    carried = 2 * x.errors.sum(axes, keepdims=True)
    return rounded(value, scale * (now.unit * np.sqrt(energy) + carried) + now.unit / 8 * peak)


@rule("_fft_r2c", along(1))
def _real_to_complex(x: Value, dims: Sequence[int], scaling: int, onesided: bool) -> Value:
    transform = np.fft.rfftn if onesided else np.fft.fftn
    return _transformed(transform, x, dims, [x.shape[dim] for dim in dims], scaling)


@rule("_fft_c2c", along(1))
def _complex_to_complex(x: Value, dims: Sequence[int], scaling: int, forward: bool) -> Value:
    transform: Any = np.fft.fftn if forward else functools.partial(np.fft.ifftn, norm="forward")
    return _transformed(transform, x, dims, [x.shape[dim] for dim in dims], scaling)


@rule("_fft_c2r", along(1))
def _complex_to_real(x: Value, dims: Sequence[int], scaling: int, length: int) -> Value:
    sizes = [*(x.shape[dim] for dim in dims[:-1]), length]
    return _transformed(functools.partial(np.fft.irfftn, norm="forward"), x, dims, sizes, scaling)


@pointwise("complex")
def _complex(real: Value, imaginary: Value) -> Value:
    return Value(real.value + 1j * imaginary.value, real.error + imaginary.error)


pointwise("polar")(lambda size, angle: size * evaluate(lambda x: np.exp(1j * x), angle))
pointwise("_conj_physical conj_physical")(lambda x: Value(x.value.conj(), x.error))
_real_sign = RULES["sign"].formula


@pointwise("sgn")
def _sgn(x: Value) -> Any:
    return where(x.value == 0, 0.0, x / abs(x)) if np.iscomplexobj(x.value) else _real_sign(x)


@pointwise("angle")
def _angle(x: Value) -> Value:
    """The angle of a real -0.0 is 0."""
    return evaluate(np.angle, x if np.iscomplexobj(x.value) else Value(x.value + 0.0, x.error))


# Any other formula might lack a conjugate, or compare its operands.
_ALSO_COMPLEX = """
    _fft_r2c _fft_c2c _fft_c2r complex polar _conj_physical conj_physical sgn angle abs
    add sub rsub mul div neg reciprocal exp eq ne where.self masked_fill sum mean mm bmm mv dot
    _to_copy clone copy zeros zeros_like new_zeros zero ones ones_like new_ones fill full
    scalar_tensor cat stack slice_backward select_backward slice_scatter select_scatter
    diagonal_backward diagonal_scatter constant_pad_nd tril triu flip roll repeat
    index.Tensor index_select gather
"""
for _name in _ALSO_COMPLEX.split():
    RULES[_name] = dataclasses.replace(RULES[_name], takes_complex=True)
