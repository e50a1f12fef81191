"""Matrix products."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from suregrad.doctor.reference.rules import Arguments, Splitter, axes_for, rule
from suregrad.doctor.reference.running_sums import RunningSum, one_by_one
from suregrad.doctor.reference.sampling import Axis, Split, product_work
from suregrad.doctor.reference.values import Value, joined, lift, total


def _axes(first: int) -> Splitter:
    def splits(given: Arguments) -> list[Split]:
        a, b = given.args[first : first + 2]
        batch, rows = axes_for(a.shape[:-2]), Axis(a.shape[-2])
        columns = [Axis(b.shape[-1])] if b.ndim > 1 else []
        result = [*batch, rows, *columns]
        operands = {first: [*batch, rows, None], first + 1: [*batch, None, *columns]}
        return [Split({0: result, **operands}, {0: result}, [product_work(result, a.shape[-1])])]

    return splits


def _product(names: str, splits: Splitter | None = None) -> Callable[[Any], Any]:
    return rule(names, splits, product="matmul", speed=16)


_product("mm bmm mv", _axes(0))(lambda a, b, out_dtype=None: a @ b)
_product("dot vdot")(lambda a, b: a @ b)


def _added(x: Value, product: Value, beta: float, alpha: float) -> Value:
    return product * alpha if beta == 0 else x * beta + product * alpha


@_product("addmm baddbmm addmv", _axes(1))
def _addmm(x: Value, a: Value, b: Value, *dtype: Any, beta: float = 1, alpha: float = 1) -> Value:
    return _added(x, a @ b, beta, alpha)


@_product("addbmm")
def _addbmm(x: Value, a: Value, b: Value, beta: float = 1, alpha: float = 1) -> Value:
    """The CPU rounds the result after each product."""
    products = a @ b
    result = _added(x, total(products, 0), beta, alpha)
    start = np.broadcast_to(x.value * beta if beta else 0.0, result.shape)
    return RunningSum(result, lambda: one_by_one(products.value * alpha, start), result.error)


def _grouped_axes(given: Arguments) -> list[Split]:
    """Whichever of rows and columns the offsets do not run along."""
    a, b = given.args[:2]
    rows = Axis(a.shape[-2]) if (a.ndim, b.ndim) != (2, 3) else None
    columns = Axis(b.shape[-1]) if (a.ndim, b.ndim) != (3, 2) else None
    return [Split({0: [rows, None], 1: [None, columns]}, {0: [rows, columns]})]


@_product("_grouped_mm", _grouped_axes)
def _grouped(
    a: Value, b: Value, offs: Value | None = None, bias: None = None, dtype: Any = None
) -> Value:
    if offs is None:
        return a @ b
    groups = [slice(*ends) for ends in itertools.pairwise([0, *offs.value])]
    if a.ndim == b.ndim:
        return joined(np.stack, [a[:, group] @ b[group] for group in groups])
    if a.ndim == 3:
        return lift(_grouped(b.mT, a.mT, offs)).mT
    parts = [a[group] @ b[number] for number, group in enumerate(groups)]
    unwritten = Value(np.zeros((a.shape[0] - offs.value[-1], b.shape[-1])), np.inf)
    return joined(np.concatenate, [*parts, unwritten])
