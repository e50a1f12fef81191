"""Stands for a device on which one operation is faulty, inside suregrad's operators too."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from suregrad._core import torch_private

_KERNEL = torch._C.DispatchKey.CompositeExplicitAutograd
_COMPUTE_NOTHING = "empty", "view", "set_", "detach"
LARGE = 64  # elements


def _zeros(result):
    return result.zero_()


def _a_factor(result):
    return result.mul_(1.05) if result.is_floating_point() else None


def _one_row(result):
    row = result[len(result) * 2 // 3] if result.ndim else result
    if row.dtype == torch.bool:
        row.logical_not_()
    else:
        row.add_(row.abs() * 0.5 + 1 if row.is_floating_point() else 1)
    return result


def _other_places(result):
    return result.copy_(result.roll(1, 0)) if result.ndim else None


def _a_narrower_dtype(result):
    return result.to(torch.bool if result.dtype != torch.bool else torch.uint8)


class Fault(NamedTuple):
    spoil: Callable  # takes the result, and gives the wrong one, or None if it does not apply
    shows: Callable = lambda tensors: True


FAULTS = {
    "zeros": Fault(_zeros),
    "a factor": Fault(_a_factor),
    "one wrong row": Fault(_one_row),
    "wrong places": Fault(_other_places),
    "wrong dtype": Fault(_a_narrower_dtype),
    "strided only": Fault(
        _one_row, lambda tensors: any(not x.is_contiguous() or x.storage_offset() for x in tensors)
    ),
    "large only": Fault(_one_row, lambda tensors: any(x.numel() > LARGE for x in tensors)),
}


class Spoiling(torch_private.QuietMode):
    """Whatever is entered later sees only its results. `seen` lists the operations that compute."""

    def __init__(self, name="", fault=FAULTS["zeros"]):
        super().__init__()
        self.name, self.fault, self.seen, self.spoiled = name, fault, {}, 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if operation.namespace == "suregrad":
            with self:
                return operation._op_dk(_KERNEL, *args, **kwargs)
        if definition := torch_private.composite_on(operation, torch.device("cpu")):
            with self:
                return definition(*args, **kwargs)
        result = operation(*args, **kwargs)
        first = result[0] if isinstance(result, (tuple, list)) and result else result
        idle = operation.is_view or any(x in operation.__name__ for x in _COMPUTE_NOTHING)
        if idle or not isinstance(first, torch.Tensor) or not first.numel():
            return result
        self.seen[str(operation)] = None
        if str(operation) != self.name:
            return result
        tensors = [x for x in torch_private.leaves((args, kwargs, first)) if torch.is_tensor(x)]
        wrong = self.fault.spoil(first) if self.fault.shows(tensors) else None
        if wrong is None or (wrong is not first and operation._schema.is_mutable):
            return result
        self.spoiled += 1
        return wrong if first is result else (wrong, *result[1:])
