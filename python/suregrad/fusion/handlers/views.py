"""Views, and copies that only select or rearrange tokens. None of them computes anything.

Each call is run on the expression's meta tensor, for the new shape and strides, and on its `rows`,
to learn which hidden state each token comes from. The vocabulary has to stay a single dimension.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from suregrad.fusion.calls import Call
from suregrad.fusion.expression import Expression
from suregrad.fusion.handlers.registry import handles, is_vocab_dim, on_metas


def rows_and_columns(expr: Expression) -> tuple[Tensor, Tensor]:
    """For each logit, its row of the step and its column. They are expanded, and take no memory."""
    shape = expr.meta.shape
    sizes = [expr.vocab if dim == expr.row_dim else 1 for dim in range(len(shape))]
    columns = torch.arange(expr.vocab, device=expr.device).view(sizes)
    return expr.rows.expand(shape), columns.expand(shape)


@handles(
    "view reshape view_as reshape_as flatten unflatten contiguous clone",
    aten="view _unsafe_view _reshape_alias clone",
    column=True,
)
def _reshape(expr: Expression, call: Call) -> Any:
    meta = on_metas(call)
    if meta is expr.meta:
        return expr
    if meta is None or meta.dtype != expr.meta.dtype or call.writes():
        return None
    if call.name == "clone" and not (call.operator or torch.is_grad_enabled()):
        return None  # this is how users keep logits past the optimizer's step, so it must be real
    if expr.row_dim is None:
        return expr.moved(meta, None, expr.rows.reshape(meta.shape))
    # The vocabulary survives in a dimension of its size with as many positions in front of it.
    in_front = math.prod(expr.meta.shape[: expr.row_dim])
    for dim in reversed(range(meta.ndim)):
        if meta.shape[dim] == expr.vocab and math.prod(meta.shape[:dim]) == in_front:
            if dim == expr.row_dim and meta.shape == expr.meta.shape:
                return expr.moved(meta, dim, expr.rows)
            return expr.moved(
                meta, dim, expr.rows.reshape(*meta.shape[:dim], 1, *meta.shape[dim + 1 :])
            )
    return None


def _view_of(expr: Expression, meta: Tensor, rows: Tensor, columns: Tensor) -> Expression | None:
    """The same view was taken of the meta tensor and of `rows_and_columns`."""
    if meta.numel() == 0 and expr.row_dim is not None:
        varying = [d for d in range(meta.ndim) if columns.stride(d) and meta.shape[d] == expr.vocab]
    else:
        varying = [d for d in range(meta.ndim) if columns.stride(d) and meta.shape[d] > 1]
    if len(varying) > 1 or any(rows.stride(dim) for dim in varying):
        return None
    dim = varying[0] if varying else None
    start, width = int(columns.storage_offset()), 1 if dim is None else meta.shape[dim]
    view = expr.moved(meta, dim, rows if dim is None else rows.narrow(dim, 0, 1))
    if width == expr.vocab:
        return view
    stride = 1 if dim is None else columns.stride(dim)
    start = min(start, expr.vocab - 1)  # an empty view may begin past the end
    chosen = slice(start, start + stride * width, stride)
    return view.then(lambda logits: logits[:, chosen], meta)


def viewed(expr: Expression, view: Callable[[Tensor], Any]) -> Any:
    """`view` gives a view of a tensor, or several. None if one mixes tokens and vocabulary."""
    try:
        metas, (rows, columns) = view(expr.meta), map(view, rows_and_columns(expr))
    except (RuntimeError, TypeError, ValueError):  # an IndexError is the same on real logits
        return None
    if isinstance(metas, Tensor):
        return expr if metas is expr.meta else _view_of(expr, metas, rows, columns)
    views = [_view_of(expr, *each) for each in zip(metas, rows, columns, strict=True)]
    return None if None in views else type(metas)(views)


_VIEWS = "transpose permute t select split unbind squeeze unsqueeze expand unfold diagonal"


@handles(
    f"{_VIEWS} movedim moveaxis swapaxes swapdims T mT narrow chunk",
    aten=f"{_VIEWS} slice split_with_sizes alias",
    column=True,
)
def _view(expr: Expression, call: Call) -> Any:
    return None if call.has_argument((Tensor, Expression)) else viewed(expr, call.on)


@handles("detach", aten="detach", column=True)
def _detach(expr: Expression, call: Call) -> Any:
    return expr.moved(expr.meta.detach(), expr.row_dim, expr.rows).detached()


@handles(aten="index_select flip roll repeat gather")
def _move_tokens(expr: Expression, call: Call) -> Any:
    named, dim = call.named(), expr.vocab_dim
    if call.has_argument(Expression) or call.writes() or (meta := on_metas(call)) is None:
        return None
    if call.name == "repeat":
        dim += meta.ndim - expr.meta.ndim
    else:
        dims = named["dims"] if "dims" in named else [named["dim"]]
        if not dims or any(is_vocab_dim(expr, each) for each in dims):
            return None
    if meta.shape[dim] != expr.vocab:
        return None
    if call.name == "gather":  # of whole rows, with an index that was expanded along them
        if named["index"].stride(dim):
            return None
        call = call.changed(index=named["index"].narrow(dim, 0, 1))
    return expr.moved(meta, dim, call.on(expr.rows))
