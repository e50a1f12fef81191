"""Lets meta tensors carry `Value`s, through views and through writes to views.

A value belongs to the tensor's storage. It is laid out there element by element only once a view
reads or writes it.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from suregrad._core import storage
from suregrad.doctor.host import Array
from suregrad.doctor.reference.rules import Unverifiable
from suregrad.doctor.reference.running_sums import RunningSum
from suregrad.doctor.reference.values import Stored, Value

Layout = tuple[tuple[int, ...], tuple[int, ...], int]  # shape, strides and offset


def layout_of(tensor: Tensor) -> Layout:
    return tuple(tensor.shape), tuple(tensor.stride()), int(tensor.storage_offset())


def window(flat: Array, layout: Layout) -> Array:
    shape, strides, offset = layout
    steps = [stride * flat.itemsize for stride in strides]
    return np.ndarray(shape, flat.dtype, flat.data, min(offset, flat.size) * flat.itemsize, steps)


class _Memory:
    def __init__(self, layout: Layout, value: Value) -> None:
        self._whole: tuple[Layout, Value] | None = layout, value
        self._values, self._errors = np.zeros(0, value.value.dtype), np.zeros(0)

    def _windows(self, tensor: Tensor) -> list[Array]:
        length = tensor.untyped_storage().nbytes() // tensor.element_size()
        if (more := length - len(self._values)) > 0:  # what was never written may be anything
            self._values = np.pad(self._values, (0, more))
            self._errors = np.pad(self._errors, (0, more), constant_values=np.inf)
        if self._whole is not None:
            (layout, value), self._whole = self._whole, None
            window(self._values, layout)[...] = value.value
            window(self._errors, layout)[...] = value.error
        return [window(each, layout_of(tensor)) for each in (self._values, self._errors)]

    def read(self, tensor: Tensor) -> Value:
        if self._whole is not None and self._whole[0] == layout_of(tensor):
            return self._whole[1]
        values, errors = self._windows(tensor)
        return Value(values.copy(), errors.copy() if errors.any() else 0.0)

    def write(self, tensor: Tensor, value: Value) -> None:
        if self._whole is not None and self._whole[0] == layout_of(tensor):
            self._whole = self._whole[0], value
        else:
            values, errors = self._windows(tensor)
            values[...], errors[...] = value.value, value.error


def write(tensor: Tensor, value: Value) -> None:
    if tensor.is_complex():
        raise Unverifiable("it computes with complex numbers")
    if isinstance(value, RunningSum):  # the steps that follow could not give it a second look
        value = value.in_any_order()
    kind: Any = np.int64 if tensor.dtype != torch.bool else bool
    kind = float if tensor.is_floating_point() else kind
    value = Value(value.value.astype(kind, copy=False), value.error)
    if value.value.size == tensor.numel():
        value = value if value.shape == tensor.shape else value.reshape(*tensor.shape)
    value, notes = value.broadcast_to(tensor.shape), storage.notes_of(tensor)
    if "reference" in notes:
        notes["reference"].write(tensor, value)
    else:
        notes["reference"] = _Memory(layout_of(tensor), value)


def has_value(tensor: Tensor) -> bool:
    return not tensor.is_meta or "reference" in storage.notes_of(tensor)


def read(tensor: Tensor) -> Value:
    if not tensor.is_meta:
        return Stored.of(tensor)
    if not has_value(tensor):
        raise Unverifiable("its decomposition reads a tensor that it never wrote")
    memory: _Memory = storage.notes_of(tensor)["reference"]
    return memory.read(tensor)
