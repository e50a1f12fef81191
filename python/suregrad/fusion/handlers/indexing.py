"""`logits[index]`, which may choose tokens, entries of the vocabulary, or both."""

from typing import Any

import torch
from torch import Tensor

from suregrad.fusion.calls import Call
from suregrad.fusion.expression import Expression
from suregrad.fusion.handlers import picks, rowwise, views
from suregrad.fusion.handlers.registry import handles


def _dims_indexed(item: Any) -> int | None:
    """How many dimensions one item of an index uses up. None for a kind that is not handled."""
    if item is None or item is Ellipsis:
        return 0
    if type(item) is Tensor and item.dtype == torch.bool:
        return item.ndim or None
    if isinstance(item, slice):
        return 1
    return 1 if type(item) is int or (type(item) is Tensor and item.element_size() > 1) else None


def _plain_item(item: Any) -> Any:
    if isinstance(item, (list, range)) and item and {type(x) for x in item} <= {int, bool}:
        return torch.tensor(item)
    is_number = type(item) is Tensor and item.ndim == 0 and item.dtype in (torch.int32, torch.int64)
    return int(item) if is_number else item


def full_index(index: Any, expr: Expression) -> tuple[list[Any], int] | None:
    """The index with a `:` for each dimension that it left out, and where the vocabulary's item is.

    That place is past the end for a single column. None for an index that is not handled.
    """
    items = list(map(_plain_item, index if isinstance(index, tuple) else [index]))
    indexed = list(map(_dims_indexed, items))
    ellipses = [place for place, item in enumerate(items) if item is Ellipsis]
    if None in indexed or len(ellipses) > 1:
        return None
    gap = ellipses[0] if ellipses else len(items)
    # The `...` stays. Even for no dimension, it separates two index tensors, which changes the
    # order of the result's dimensions.
    items[gap:gap] = [slice(None)] * (expr.meta.ndim - sum(filter(None, indexed)))
    dims = 0
    for place, item in enumerate(items):
        dims += _dims_indexed(item) or 0
        if expr.row_dim is not None and dims > expr.row_dim:
            return items, place
    return items, len(items)


def _chosen_tokens(expr: Expression, items: list[Any], place: int) -> Any:
    """Tensors index the tokens, and a slice the vocabulary."""
    sliced = views.viewed(expr, lambda x: x[(*[slice(None)] * expr.vocab_dim, items[place])])
    if sliced is None or sliced.row_dim is None:
        return None
    index = *items[:place], slice(None), *items[place + 1 :]
    doubled = sliced.rows.expand([2 if d == sliced.row_dim else -1 for d in range(expr.meta.ndim)])
    rows, wider = sliced.rows[index], doubled[index]
    dim = next(dim for dim in range(rows.ndim) if rows.shape[dim] != wider.shape[dim])
    shape = *rows.shape[:dim], sliced.vocab, *rows.shape[dim + 1 :]
    return sliced.moved(torch.empty(shape, dtype=expr.meta.dtype, device="meta"), dim, rows)


def _chosen_columns(expr: Expression, items: list[Any], place: int) -> Any:
    """One list of entries for every token."""
    view = views.viewed(expr, lambda x: x[(*items[:place], slice(None), *items[place + 1 :])])
    if view is None or view.row_dim is None:
        return None
    columns = torch.arange(expr.vocab, device=expr.device)[items[place]]
    if 2 * len(columns) > expr.vocab:
        select = torch.ops.aten.index_select.default
        return rowwise.general(Call(select, (view, view.row_dim, columns), {}))
    return view.unflattened(picks.gathered(view, columns.expand(view.rows.numel(), -1)))


def _chosen_logits(expr: Expression, index: tuple[Any, ...]) -> Tensor | None:
    """Any other index. Each logit that it chooses has a row and a column."""
    none = torch.empty((), dtype=torch.bool, device=expr.device).expand(expr.meta.shape)
    if expr.row_dim is not None and 16 * none[index].numel() > max(expr.meta.numel(), 1 << 16):
        return None  # their row and column numbers would be larger than the logits
    rows, columns = (each[index] for each in views.rows_and_columns(expr))
    shape = rows.shape
    one_token = rows.ndim and rows.numel() and bool((rows == rows[..., :1]).all())
    width = shape[-1] if one_token else 1  # the last dimension often runs over one token's entries
    rows, columns = rows.reshape(-1, width)[:, :1], columns.reshape(-1, width)
    meta = torch.empty(len(rows), expr.vocab, dtype=expr.meta.dtype, device="meta")
    return picks.gathered(expr.moved(meta, 1, rows.clone()), columns).reshape(shape)


@handles("__getitem__", column=True)
def _getitem(expr: Expression, call: Call) -> Any:
    if (found := full_index(call.args[1], expr)) is None:
        return None
    items, place = found
    tensors = [n for n, item in enumerate(items) if isinstance(item, Tensor)]
    if not tensors:
        return views.viewed(expr, lambda x: x[tuple(items if ... in items else [*items, ...])])
    result = None
    if place < len(items) and isinstance(items[place], slice):
        result = _chosen_tokens(expr, items, place)
    elif tensors == [place] and items[place].ndim == 1:
        result = _chosen_columns(expr, items, place)
    return _chosen_logits(expr, tuple(items)) if result is None else result
