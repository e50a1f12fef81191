"""Calls that choose or rearrange tokens. They are done to the rows' numbers instead."""

import contextlib
import math
import operator
from typing import Any

import torch
from torch import Tensor

from suregrad.fusion.calls import Call, handles
from suregrad.fusion.recipe import Recipe


def _on_twin(recipe: Recipe, call: Call) -> Any:
    """None where torch refuses the call, so that the real logits raise its own error."""
    if any(isinstance(each, Recipe) for each in (*call.args, *call.kwargs.values())):
        return None
    with contextlib.suppress(RuntimeError, TypeError, IndexError, ValueError):
        return call.on(recipe.twin)
    return None


def _widened(recipe: Recipe, vocab: int) -> Tensor:
    return recipe.rows.expand([vocab if d == recipe.axis else -1 for d in range(recipe.rows.ndim)])


@handles("view reshape view_as reshape_as flatten unflatten squeeze unsqueeze contiguous clone")
def _reshaped(recipe: Recipe, call: Call) -> Any:
    twin = _on_twin(recipe, call)
    if twin is recipe.twin:
        return recipe
    if twin is None or twin.dtype != recipe.twin.dtype:
        return None
    if call.function.__name__ == "clone" and not torch.is_grad_enabled():
        return None  # a copy made like this is meant to be kept
    before = math.prod(recipe.twin.shape[: recipe.axis])
    for axis in reversed(range(twin.ndim)):
        if twin.shape[axis] == recipe.vocab and math.prod(twin.shape[:axis]) == before:
            rows = recipe.rows.reshape(*twin.shape[:axis], 1, *twin.shape[axis + 1 :])
            return recipe.child(call.on, twin=twin, axis=axis, rows=rows)
    return None


def _layout(twin: Tensor, rows: Tensor, vocab: int, width: int) -> dict[str, Any] | None:
    """`rows` had `width` entries in the vocabulary's place. It shows where that has gone."""
    if twin.ndim != rows.ndim:
        return None
    apart = [dim for dim in range(twin.ndim) if twin.shape[dim] != rows.shape[dim]]
    if len(apart) != 1 or (twin.shape[apart[0]], rows.shape[apart[0]]) != (vocab, width):
        return None
    return {"twin": twin, "axis": apart[0], "rows": rows.narrow(apart[0], 0, 1), "in_order": False}


@handles(
    "transpose permute movedim moveaxis swapaxes swapdims t T mT select narrow split chunk unbind"
)
def _moved(recipe: Recipe, call: Call) -> Any:
    twins, width = _on_twin(recipe, call), recipe.vocab + 1
    if twins is None or any(isinstance(x, Tensor) for x in (*call.args, *call.kwargs.values())):
        return None
    single = isinstance(twins, Tensor)
    try:
        moved = call.on(_widened(recipe, width))
        pairs = [(twins, moved)] if single else list(zip(twins, moved, strict=True))
    except (RuntimeError, ValueError):
        return None
    layouts = [found for pair in pairs if (found := _layout(*pair, recipe.vocab, width))]
    if len(layouts) < len(pairs):
        return None
    if single:
        return recipe.child(call.on, **layouts[0])
    parts = recipe.child(call.on)
    return tuple(parts.child(operator.itemgetter(n), **each) for n, each in enumerate(layouts))


def _dims_taken(item: Any) -> int | None:
    """None for an index that is not understood here."""
    if item is None or item is Ellipsis:
        return 0
    if type(item) is Tensor and item.dtype == torch.bool:
        return item.ndim or None
    if isinstance(item, slice):
        return 1
    return 1 if type(item) is int or (type(item) is Tensor and item.element_size() > 1) else None


def _frozen(item: Any) -> Any:
    """The caller may change a mask before the call is replayed."""
    if isinstance(item, slice):
        ends = (x if x is None else operator.index(x) for x in (item.start, item.stop, item.step))
        return slice(*ends)
    if type(item) is list and item and len({type(x) for x in item} | {int, bool}) == 2:
        return torch.tensor(item)
    return item.clone() if type(item) is Tensor else item


def _spelt_out(index: tuple[Any, ...], recipe: Recipe) -> tuple[list[Any], int] | None:
    """The index with an item for each dimension, and the place of the vocabulary's."""
    items = list(index)
    taken = list(map(_dims_taken, items))
    dots = [place for place, item in enumerate(items) if item is Ellipsis]
    if None in taken or len(dots) > 1:
        return None
    gap = dots[0] if dots else len(items)
    # The dots stay, because even an empty one separates two index tensors.
    items[gap:gap] = [slice(None)] * (recipe.twin.ndim - sum(filter(None, taken)))
    dim = 0
    for place, item in enumerate(items):
        dim += _dims_taken(item) or 0
        if dim > recipe.axis:
            return (items, place) if isinstance(item, slice) else None
    return None


@handles("__getitem__")
def _indexed(recipe: Recipe, call: Call) -> Any:
    given = call.args[0]
    index = tuple(map(_frozen, given if isinstance(given, tuple) else [given]))
    if (found := _spelt_out(index, recipe)) is None:
        return None
    items, place = found
    entries, whole = items[place], (*items[:place], slice(None), *items[place + 1 :])
    try:
        vocab = torch.empty(recipe.vocab, device="meta")[entries].numel()
        rows, wider = recipe.rows[whole], _widened(recipe, 2)[whole]
    except (IndexError, RuntimeError, ValueError):
        return None
    axis = next(dim for dim in range(rows.ndim) if rows.shape[dim] != wider.shape[dim])
    if any(isinstance(item, Tensor) and item.ndim for item in items):
        shape = *rows.shape[:axis], vocab, *rows.shape[axis + 1 :]
        twin = torch.empty(shape, dtype=recipe.twin.dtype, device="meta")
    else:
        twin = recipe.twin[tuple(int(x) if isinstance(x, Tensor) else x for x in items)]
    all_rows = rows.numel() == recipe.rows.numel() and not any(map(torch.is_tensor, items))
    layout = {"twin": twin, "axis": axis, "rows": rows, "in_order": recipe.in_order and all_rows}
    replay = operator.itemgetter(index)
    if vocab == recipe.vocab:
        return recipe.child(replay, None, **layout)
    return recipe.child(replay, lambda values: values[:, entries], form=None, **layout)


@handles("detach")
def _detached(recipe: Recipe, call: Call) -> Any:
    return recipe.child(call.on, Tensor.detach, differentiable=False)
