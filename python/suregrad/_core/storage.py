"""A tensor's memory: shows it to NumPy, and refuses a tensor that has lost it."""

from typing import Any

import numpy as np
from torch import Tensor


class _Memory:
    """Shows NumPy a tensor's memory, and keeps it alive."""

    def __init__(self, tensor: Tensor, code: str) -> None:
        self._tensor = tensor
        size = tensor.element_size()
        self.__array_interface__ = {
            "version": 3,
            "data": (tensor.data_ptr(), False),
            "shape": tuple(tensor.shape),
            "strides": tuple(stride * size for stride in tensor.stride()),
            "typestr": "=" + code,
        }


def numpy_view(tensor: Tensor, code: str) -> np.ndarray[Any, Any]:
    """Unlike `Tensor.numpy`, it runs no operation, and FSDP can still free the storage."""
    return np.asarray(_Memory(tensor, code))


def notes_of(tensor: object) -> dict[str, Any]:
    """A dict that all aliases of a tensor share. For what has no storage it is a new, empty one."""
    try:
        return vars(tensor.untyped_storage()) if isinstance(tensor, Tensor) else {}
    except (RuntimeError, NotImplementedError):
        return {}


def span(tensor: Tensor) -> int:
    """The elements of storage from the tensor's first to its last."""
    if tensor.numel() == 0:
        return 0
    if tensor.is_contiguous():
        return tensor.numel()
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return 1 + sum((size - 1) * stride for size, stride in steps)


def _needed_bytes(tensor: Tensor) -> int:
    return (int(tensor.storage_offset()) + span(tensor)) * tensor.element_size()


def missing_bytes(tensor: Tensor) -> int:
    """How far the tensor reaches beyond its storage."""
    if tensor.numel() == 0:
        return 0
    try:
        return max(_needed_bytes(tensor) - tensor.untyped_storage().nbytes(), 0)
    except (RuntimeError, NotImplementedError):
        return 0  # the device hides its storage, so only its own operations ever read it


def check_storage(**tensors: Tensor | None) -> None:
    """Refuses a tensor whose storage does not cover it, before anything reads through it."""
    for name, tensor in tensors.items():
        if tensor is not None and (missing := missing_bytes(tensor)):
            needed = _needed_bytes(tensor)
            raise ValueError(
                f"{name} has shape {tuple(tensor.shape)}, but its storage holds "
                f"{needed - missing} of the {needed} bytes that needs. FSDP or ZeRO-3 has probably "
                "freed it: keep it gathered for the loss and its backward."
            )
