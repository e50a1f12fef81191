"""Judges a sample of one result by the values and tolerances that its formula gave."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from suregrad.doctor import host
from suregrad.doctor.reference import sampling, values
from suregrad.doctor.reference.rules import Unverifiable, written
from suregrad.doctor.reference.running_sums import RunningSum
from suregrad.doctor.reference.sampling import Sample, TensorAxes
from suregrad.doctor.reference.values import Value

_LOST = 0.1  # the relative error from which the rounding of a sum is worth a warning


@dataclass(frozen=True)
class Mismatch:
    """`description` completes "The operation ...". `tensors` are the arguments involved."""

    description: str
    tensors: Sequence[Tensor] = ()
    # What the reproducer tests: result number, position, and the value with its tolerance.
    witness: tuple[int, list[int], complex, float] | None = None
    expected_kind: tuple[str, list[int]] | None = None  # or else the dtype and shape
    item: int | None = None  # of a foreach operation's lists
    number: int = 0  # of the result that `expected_kind` is for


@dataclass
class Verdict:
    compared: int = 0  # elements for which the formula gives a value and a finite tolerance
    undetermined: int = 0  # elements for which any result is acceptable, as after an overflow
    mismatch: Mismatch | None = None
    lost_precision: str = ""  # completes "The operation ...", if rounding alone took a sum far off
    unverifiable: str = ""


class Expected(NamedTuple):
    number: int
    dims: TensorAxes
    sample: Sample
    value: Value
    precision: values.Precision


def _disagreement(actual: host.Array, expected: Value, dtype: torch.dtype) -> tuple[Any, Any]:
    """Two masks: the elements that are wrong, and those that the formula can judge at all."""
    value, error = expected.value, expected.error
    if not (dtype.is_floating_point or dtype.is_complex):
        certain = np.asarray(error == 0) & np.isfinite(value)
        return certain & (actual != value.astype(host.numpy_type(dtype))), certain
    certain = np.isfinite(error) & ~np.isnan(value)
    wrong = certain & ~(np.abs(actual - value) <= error) & (actual != value)
    if wrong.any():
        wrong &= ~(np.isinf(actual) & (np.abs(value) + error >= values.PRECISIONS[dtype].limit))
    return wrong, certain


def _describe(actual: host.Array, expected: Value, wrong: host.Array, at: tuple[Any, ...]) -> str:
    share = f"{int(wrong.sum()):,} of {wrong.size:,} values compared"
    if not actual.any():
        return f"gave only zeros, wrong in {share}"
    if not np.isfinite(actual[at]):
        return f"gave {'NaN' if np.isnan(actual[at]) else 'Inf'} for {share}"
    ratios = actual[wrong] / (expected.value[wrong] + 0.0)
    alike = ratios.size > 3 and np.isfinite(ratios).all() and not np.iscomplexobj(ratios)
    if alike and ratios.std() < min(0.01 * abs(ratios.mean()), 0.5 * abs(ratios.mean() - 1)):
        return f"gave {ratios.mean():.4g} times the right result in {share}"
    return f"was wrong in {share}"


def _worst(actual: host.Array, value: Value, among: host.Array) -> tuple[Any, ...]:
    gaps = np.nan_to_num(np.abs(actual + 0.0 - value.value), nan=np.inf)
    return tuple(np.unravel_index(np.argmax(np.where(among, gaps, -1)), actual.shape))


def _number(element: Any) -> complex:
    return complex(element) if np.iscomplexobj(element) else float(element)


def _element(expected: Expected, whole: list[int], actual: complex, right: complex) -> str:
    name = f"argument {written(expected.number)}" if expected.number < 0 else "result"
    name += f" {expected.number}" if expected.number > 0 else ""
    return f"{name}{whole or ''} is {actual:.6g}, where float64 gives {right:.6g}"


def _lost_precision(expected: Expected, result: Tensor, actual: host.Array, value: Value) -> str:
    """For a sum whose error rounding explains. It is judged as a whole."""
    known = np.isfinite(actual) & np.isfinite(value.value)
    error, size = (np.linalg.norm(x[known]) for x in (actual - value.value, value.value))
    if not error > _LOST * size:
        return ""
    at = _worst(actual, value, known)
    whole = sampling.position_in_whole(at, result.shape, expected.dims, expected.sample)
    return (
        f"lost precision, because it rounds its running sums to {result.dtype} after every term: "
        + _element(expected, whole, float(actual[at]), float(value.value[at]))
    )


def _shaped_like(actual: host.Array, value: Value) -> Value:
    if value.ndim and value.shape != actual.shape:
        if value.value.size != actual.size:
            raise Unverifiable(f"its reference has shape {value.shape} for {actual.shape}")
        return value.reshape(*actual.shape)
    return value.broadcast_to(actual.shape)


def compare(expected: Expected, result: Tensor, stored: host.Array, verdict: Verdict) -> None:
    """Adds to the verdict. `stored` holds the elements of the whole result."""
    actual = host.widen(sampling.select(stored, expected.dims, expected.sample), result.dtype)
    value = allowed = _shaped_like(actual, expected.value)
    wrong, certain = _disagreement(actual, value, result.dtype)
    compared = int(np.count_nonzero(certain))
    verdict.compared += compared
    verdict.undetermined += actual.size - compared
    if not wrong.any():
        return
    if isinstance(expected.value, RunningSum) and result.is_floating_point():
        reach = expected.value.reach()
        allowed = _shaped_like(actual, reach.allowed(actual.reshape(reach.low.shape)))
        wrong = wrong & _disagreement(actual, allowed, result.dtype)[0]
        if not wrong.any():
            lost = _lost_precision(expected, result, actual, value)
            verdict.lost_precision = verdict.lost_precision or lost
            return
    at = _worst(actual, value, wrong)
    whole = sampling.position_in_whole(at, result.shape, expected.dims, expected.sample)
    description = (
        f"{_describe(actual, value, np.asarray(wrong), at)}: "
        f"{_element(expected, whole, _number(actual[at]), _number(value.value[at]))} "
        f"(tolerance {float(value.errors[at]):.1g})"
    )
    witness = expected.number, whole, _number(allowed.value[at]), float(allowed.errors[at])
    verdict.mismatch = Mismatch(description, witness=witness)
