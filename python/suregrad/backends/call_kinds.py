"""Sorts calls into kinds. Calls of one kind are likely to take the same code through a kernel."""

import functools
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

_AS_THEY_ARE = frozenset([type(None), bool, str, torch.dtype, torch.device])


@functools.lru_cache(maxsize=4096)
def _magnitude(number: int) -> int:
    """Each power of two is a class, as is the range up to the next: kernels' limits lie there."""
    size = abs(number)
    return (size.bit_length() + (size - 1).bit_length()) * (number > 0 or -(number < 0))


@functools.lru_cache(maxsize=4096)
def _layout(shape: torch.Size, strides: tuple[int, ...]) -> Hashable:
    """The sizes' magnitudes, and in the order of memory what each dimension does there."""
    steps, dense = [], 1
    for stride, dim in sorted((x, dim) for dim, x in enumerate(strides) if shape[dim] > 1):
        steps.append((dim, "repeats" if stride == 0 else "dense" if stride == dense else "skips"))
        dense = stride * shape[dim] or dense
    return *map(_magnitude, (*shape, shape.numel())), *steps


def kind_of(value: Any) -> Any:
    """Of an argument, or of a sequence of them. A tensor's values are no part of it."""
    kind: Any = type(value)
    if kind in _AS_THEY_ARE:
        return value
    if (kind is Tensor or kind is nn.Parameter) and value.layout is torch.strided:
        if value.is_nested:
            return kind
        layout, has_offset = _layout(value.shape, value.stride()), value.storage_offset() > 0
        return value.dtype, value.device, layout, has_offset, value.requires_grad
    if kind is int:
        return _magnitude(value)
    if kind is float:
        return value if value in (0, 1) else kind
    if kind is slice:
        return kind_of((value.start, value.stop))
    if kind is dict:
        return kind_of(list(value.items()))
    if isinstance(value, (tuple, list)):
        return tuple([x if type(x) in _AS_THEY_ARE else kind_of(x) for x in value])
    return kind


def first_tensor(values: Sequence[Any]) -> Tensor | None:
    for value in values:
        found = first_tensor(value) if isinstance(value, (tuple, list)) else value
        if isinstance(found, Tensor):
            return found
    return None
