"""Calls that change deferred logits in place. Each is recorded as the call that makes a copy."""

import dataclasses
import numbers
from typing import Any

import torch
from torch import Tensor

from suregrad._core import torch_private
from suregrad._core.argument_checks import FLOATS
from suregrad.fusion.calls import Call
from suregrad.fusion.expression import Expression
from suregrad.fusion.handlers import arithmetic, indexing, rowwise
from suregrad.fusion.handlers.registry import Written, handles, run_handlers


def copying_form(call: Call) -> Call | None:
    """Such as `div` for `div_`. None unless an operator writes new values to its first argument."""
    function = torch_private.out_of_place(call.function) if call.operator else None
    return None if function is None else call._replace(function=function)


def written(call: Call) -> Written | None:
    """`call` is the copying form."""
    expr = call.args[0]
    if not isinstance(expr, Expression) or expr.row_dim is None:
        return None
    # With gradients off, autograd would not see the write. An expanded tensor cannot take one.
    repeats = any(
        n > 1 and not step for n, step in zip(expr.meta.shape, expr.meta.stride(), strict=True)
    )
    if repeats or (expr.differentiable and not torch.is_grad_enabled()):
        return None
    after = run_handlers(call) or rowwise.general(call)
    if not isinstance(after, Expression) or after.meta.shape != expr.meta.shape:
        return None
    if after.differentiable and not expr.differentiable:
        return None  # every view of the same memory would have to start requiring a gradient
    if after.meta.dtype != expr.meta.dtype:
        floats = {after.meta.dtype, expr.meta.dtype} <= set(FLOATS)
        after = arithmetic.cast(after, expr.meta.dtype) if floats else None
    return after and Written(dataclasses.replace(after, meta=expr.meta))


def _mask_of(expr: Expression, index: Any) -> Tensor | Expression | None:
    """What an index chooses, as a mask that broadcasts. None if that would be a large new one."""
    is_mask = isinstance(index, (Tensor, Expression)) and _meta(index).dtype == torch.bool
    if is_mask and _meta(index).shape == expr.meta.shape:
        return index  # type: ignore[no-any-return]
    if (found := indexing.full_index(index, expr)) is None:
        return None
    items, place = found
    others = [x for n, x in enumerate(items) if n != place and x is not None and x is not Ellipsis]
    if isinstance(items[place], slice) and items[place] == slice(None):
        shape = list(expr.rows.shape)
    elif all(isinstance(each, slice) and each == slice(None) for each in others):
        shape = [expr.vocab if dim == expr.vocab_dim else 1 for dim in range(expr.meta.ndim)]
        if (
            isinstance(items[place], Tensor)
            and items[place].dtype == torch.bool
            and items[place].ndim > 1
        ):
            return None
    else:
        return None
    mask = torch.zeros(shape, dtype=torch.bool, device=expr.device)
    mask[tuple(items)] = True
    return mask


def _meta(tensor: Tensor | Expression) -> Tensor:
    return tensor.meta if isinstance(tensor, Expression) else tensor


@handles("__setitem__")
def _setitem(expr: Expression, call: Call) -> Any:
    """One number for some entries of every token, for some tokens, or under a mask."""
    _, index, value = call.args
    is_number = isinstance(value, numbers.Real) or (isinstance(value, Tensor) and value.ndim == 0)
    if not is_number or (mask := _mask_of(expr, index)) is None:
        return None
    fill = torch.ops.aten.masked_fill
    return written(
        Call(fill.Tensor if isinstance(value, Tensor) else fill.Scalar, (expr, mask, value), {})
    )
