"""Matrix products."""

import itertools
import math
from collections.abc import Callable, Collection, Sequence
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


def _linear_axes(given: Arguments) -> list[Split]:
    """A weight may be a vector, and the result then has no last dimension for it."""
    x, weight = given.args[:2]
    rows, outputs = axes_for(x.shape[:-1]), axes_for(weight.shape[:-1])
    result = [*rows, *outputs]
    arguments = {0: [*rows, None], 1: [*outputs, None], 2: result}
    return [Split(arguments, {0: result}, [product_work(result, x.shape[-1])])]


@_product("linear", _linear_axes)
def _linear(x: Value, weight: Value, bias: Value | None = None) -> Value:
    rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    product = rows @ (weight.mT if weight.ndim > 1 else weight)
    product = product.reshape(*x.shape[:-1], *weight.shape[:-1])
    return product if bias is None else product + bias


def _linear_backward_axes(given: Arguments) -> list[Split]:
    x, _, weight, mask = given.args
    rows, outputs, inputs = axes_for(x.shape[:-1]), axes_for(weight.shape[:-1]), Axis(x.shape[-1])
    to_x, to_weight = [*rows, inputs], [*outputs, inputs]
    by_row = Split(
        {1: [*rows, *[None] * len(outputs)], 2: [inputs]},
        {0: to_x},
        [product_work(to_x, math.prod(weight.shape[:-1]))],
        barely_read=(0,),
    )
    by_output = Split(
        {0: [inputs], 1: outputs},
        {1: to_weight},
        [product_work(to_weight, math.prod(x.shape[:-1]))],
        barely_read=(2,),
    )
    of_bias = Split({1: outputs}, {2: outputs}, barely_read=(0, 2))
    return list(itertools.compress((by_row, by_output, of_bias), mask))


@rule("linear_backward", _linear_backward_axes, knows_wanted=True, product="matmul", speed=16)
def _linear_backward(
    x: Value, upstream: Value, weight: Value, mask: Sequence[bool], *, wanted: Collection[int]
) -> dict[int, Value]:
    by_output = upstream if weight.ndim > 1 else upstream[..., None]
    rows = by_output.reshape(math.prod(by_output.shape[:-1]), by_output.shape[-1])
    found = {}
    if 0 in wanted and mask[0]:
        to_rows = rows @ (weight if weight.ndim > 1 else weight[None])
        found[0] = to_rows.reshape(*by_output.shape[:-1], weight.shape[-1])
    if 1 in wanted and mask[1]:
        to_weight = rows.mT @ x.reshape(rows.shape[0], x.shape[-1])
        found[1] = to_weight if weight.ndim > 1 else to_weight[0]
    if 2 in wanted and mask[2]:
        found[2] = total(rows, 0)
    return found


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
