"""Keeps backward from reading other values than forward saw.

Autograd notices only the writes that torch counts. It misses these:

- `tensor.data = other` swaps a tensor's memory. Saving an alias keeps the old memory.
- NumPy, or `tensor.data.copy_`, writes the memory itself. On the CPU, forward takes fingerprints of
  the tensors that are open to that, and backward compares them.
"""

import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor, nn

from suregrad._core import storage, torch_private

_NONE = -1  # in the place of a fingerprint
_PIECE = 1 << 18  # elements
# Multiples of the golden ratio spread evenly, and never fall in step with a tensor's rows.
_SAMPLE = np.sort(np.arange(256) * (5**0.5 - 1) / 2 % 1)


def _is_ordinary(tensor: Any) -> bool:
    return type(tensor) is nn.Parameter or (tensor is not None and torch_private.is_plain(tensor))


def aliases(tensors: Sequence[Tensor | None]) -> list[Tensor | None]:
    """For `save_for_backward`. They stay in the graph, so that a double backward still finds it."""
    with torch_private.recording():
        return [x[...] if x is not None and _is_ordinary(x) else x for x in tensors]


def is_borrowed(tensor: Tensor | None) -> bool:
    """Whether something other than torch has the memory of a CPU tensor, as NumPy may."""
    if tensor is None or not _is_ordinary(tensor) or not tensor.is_cpu:
        return False
    return not tensor.untyped_storage().resizable()


def _is_watched(tensor: Tensor) -> bool:
    """An activation is not, because a compiler may compute it again with other roundings.

    Nor is shared memory, which other processes write on purpose, as in Hogwild.
    """
    if not _is_ordinary(tensor) or not tensor.is_cpu or not tensor.numel() or tensor.is_shared():
        return False
    owner = torch_private.base_of(tensor)
    is_weight = isinstance(owner, nn.Parameter) or (owner.requires_grad and owner.is_leaf)
    return is_weight or is_borrowed(tensor)


def _fingerprint(name: str, tensor: Tensor | None) -> int:
    """Borrowed memory is read in full. A sample does for the rest, and for a large weight.

    Such a weight is often a mapped file, and reading it all would cost a good part of the call.
    """
    if tensor is None or not _is_watched(tensor):
        return _NONE
    values = storage.numpy_view(tensor, f"u{tensor.element_size()}")
    is_large_weight = name.endswith(("weight", "kernel")) and values.size > _PIECE
    if is_large_weight or not (is_borrowed(tensor) or values.size <= len(_SAMPLE)):
        return zlib.crc32(values.flat[(_SAMPLE * values.size).astype(np.int64)].data)
    checksum = 0
    flat = values.reshape(-1) if values.flags.c_contiguous else values.flat
    for start in range(0, values.size, _PIECE):
        checksum = zlib.crc32(flat[start : start + _PIECE].data, checksum)
    return checksum


def fingerprints(tensors: Mapping[str, Tensor | None], needed: bool = True) -> list[int]:
    """One number for each tensor. They are `needed` if there may be a backward."""
    return [_fingerprint(name, x if needed else None) for name, x in tensors.items()]


class Samples:
    """For tensors that backward reads again without having saved them.

    One that an engine has freed or sharded, at either time, is passed over.
    """

    def __init__(self, tensors: Sequence[Tensor] = ()) -> None:
        self._taken = [(x, x.shape, self._of(x)) for x in tensors]

    @staticmethod
    def _of(tensor: Tensor) -> int:
        is_there = _is_ordinary(tensor) and not storage.missing_bytes(tensor)
        return _fingerprint("weight", tensor if is_there else None)

    def check(self) -> None:
        for tensor, shape, then in self._taken:
            if then != _NONE and tensor.shape == shape and self._of(tensor) not in (then, _NONE):
                raise _changed(f"A tensor of shape {list(shape)}")


def _changed(name: str) -> RuntimeError:
    return RuntimeError(
        f"{name} has changed since forward, by a write that autograd does not see, as through "
        "NumPy or .data. Its gradients would be wrong. Change it after backward, or pass a clone."
    )


def check_unchanged(tensors: Mapping[str, Tensor | None], before: Sequence[int]) -> None:
    for (name, tensor), then in zip(tensors.items(), before, strict=True):
        if then != _NONE and _fingerprint(name, tensor) not in (then, _NONE):
            raise _changed(name)
