"""Reads tensors on the host without running any of torch's CPU kernels, which may be at fault."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from suregrad._core import storage, torch_private

Array = np.ndarray[Any, Any]

# NumPy has no bfloat16, so its bits are held as integers.
_TYPES = {
    torch.float64: "f8",
    torch.float32: "f4",
    torch.float16: "f2",
    torch.bfloat16: "u2",
    torch.int64: "i8",
    torch.int32: "i4",
    torch.int16: "i2",
    torch.int8: "i1",
    torch.uint8: "u1",
    torch.uint64: "u8",  # flash attention's random state
    torch.bool: "b1",
}
# Only the formulas read these. `is_readable` keeps them from the checks that expect real numbers.
COMPLEX_TYPES = {torch.complex128: "c16", torch.complex64: "c8"}


def numpy_type(dtype: torch.dtype) -> np.dtype[Any]:
    return np.dtype(_TYPES[dtype])


def local(tensor: Tensor) -> Tensor:
    """This rank's part of a DTensor, the values of a sparse tensor, or else the tensor itself."""
    if hasattr(tensor, "placements"):
        with torch.no_grad():
            return tensor.to_local()  # type: ignore[attr-defined, no-any-return]
    return tensor.detach().coalesce().values() if tensor.layout == torch.sparse_coo else tensor


def is_wrapper(tensor: Tensor) -> bool:
    """Whether the tensor is a subclass that implements operations itself, such as a DTensor."""
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def has_data(tensor: Tensor) -> bool:
    """Whether the tensor is dense, and backed by memory."""
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_meta or tensor.is_quantized:
        return False
    return not is_wrapper(tensor) and storage.missing_bytes(tensor) == 0


def is_readable(tensor: Tensor) -> bool:
    return tensor.dtype in _TYPES and has_data(tensor)


def fetch(tensor: Tensor) -> Tensor:
    """The tensor itself if it is on the CPU, or else a copy there."""
    if torch_private.is_zero_tensor(tensor):
        memory = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
        bits(memory).reshape(-1).view(np.uint8)[...] = 0
        return memory
    if tensor.is_neg():
        tensor = tensor.detach().resolve_neg()
    if tensor.is_cpu:
        return tensor
    tensor = tensor.detach()
    span = storage.span(tensor)
    if tensor.is_contiguous() or span > 4 * tensor.numel():
        return tensor.cpu()
    # A plain transfer of the memory trusts none of the device's strided copies.
    try:
        memory = tensor.as_strided((span,), (1,)).cpu()
    except (RuntimeError, NotImplementedError):
        return tensor.cpu()
    return memory.as_strided(tensor.shape, tensor.stride())


def _view(tensor: Tensor, code: str) -> Array:
    if tensor.numel() == 0:
        return np.empty(tuple(tensor.shape), code)
    return storage.numpy_view(tensor, code)


def raw(tensor: Tensor) -> Array:
    """The elements as they are stored. On the CPU this is a view."""
    tensor = fetch(tensor)
    if tensor.dtype in _TYPES:
        return _view(tensor, _TYPES[tensor.dtype])
    stored = _view(tensor, COMPLEX_TYPES[tensor.dtype])
    return np.asarray(stored.conj()) if tensor.is_conj() else stored


def bits(tensor: Tensor) -> Array:
    """The same for any dtype, as opaque elements."""
    size = tensor.element_size()
    return _view(fetch(tensor), f"u{size}" if size <= 8 else f"V{size}")


def widen(stored: Array, dtype: torch.dtype) -> Array:
    """A new array of float64, complex128, int64 or bool."""
    if dtype.is_complex:
        return stored.astype(np.complex128)
    if dtype == torch.bfloat16:
        wide = stored.astype(np.uint32)
        wide <<= 16
        return wide.view(np.float32).astype(np.float64)
    if dtype == torch.bool:
        return np.asarray(stored.view(np.uint8) != 0)
    return stored.astype(np.float64 if dtype.is_floating_point else np.int64)


def values(tensor: Tensor) -> Array:
    with np.errstate(invalid="ignore"):
        return widen(raw(tensor), tensor.dtype)


def spread(length: int, wanted: int) -> Array:
    """About so many positions over a whole range, at a stride that rows are unlikely to share."""
    return np.arange(0, length, max(length // wanted, 1) | 1)


def take(tensor: Tensor, positions: Array) -> Array:
    """The values at positions in row-major order. Only those leave the device."""
    if not tensor.is_cpu:
        return values(tensor.detach().reshape(-1)[torch.from_numpy(positions).to(tensor.device)])
    stored = raw(tensor)
    flat = stored.reshape(-1) if stored.flags.c_contiguous else stored.flat
    return widen(np.asarray(flat[positions]), tensor.dtype)


def copy(tensor: Tensor) -> Tensor:
    """A copy on the CPU, which shares nothing with the tensor."""
    if not tensor.is_cpu or torch_private.is_zero_tensor(tensor):
        return fetch(tensor)
    result = torch.empty_like(tensor, requires_grad=False, pin_memory=False)
    np.copyto(bits(result), bits(tensor))
    return result


def copy_with_strides(tensor: Tensor, device: torch.device | str = "cpu") -> Tensor:
    """A copy that also keeps gaps and overlaps, on which a fault may depend."""
    if torch_private.is_zero_tensor(tensor):
        return fetch(tensor).to(device)
    memory = copy(tensor.detach().as_strided((storage.span(tensor),), (1,)))
    return memory.to(device).as_strided(tensor.shape, tensor.stride())


def overwrite(tensor: Tensor, saved: Tensor) -> None:
    """Gives `tensor` the bits of its `copy`. If it has them already, nothing is written."""
    if np.array_equal(bits(tensor), bits(saved)):
        return
    if tensor.is_cpu:
        np.copyto(bits(tensor), bits(saved))
    else:
        tensor.data.copy_(saved)
