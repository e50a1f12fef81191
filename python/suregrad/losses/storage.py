"""Memory: refusing tensors that have lost theirs, and allocating the large buffers."""

import contextlib
import mmap
import sys
from collections.abc import Iterator

import torch
from torch import Tensor

_LAZY_ZEROS_BYTES = 4 << 20


def check_storage(**tensors: Tensor | None) -> None:
    """Refuses a tensor whose storage does not cover it, before anything reads through it."""
    for name, tensor in tensors.items():
        if tensor is None or tensor.numel() == 0:
            continue
        reach = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        needed = (int(tensor.storage_offset()) + reach + 1) * tensor.element_size()
        try:
            held = tensor.untyped_storage().nbytes()
        except (RuntimeError, NotImplementedError):
            continue  # the device hides its storage, so only its own operations ever read it
        if held < needed:
            raise ValueError(
                f"{name} has shape {tuple(tensor.shape)}, but its storage holds {held} of the "
                f"{needed} bytes that needs. FSDP or ZeRO-3 has probably freed it: keep it "
                "gathered for the loss and its backward."
            )


def lazy_zeros(length: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Zeros that, on the CPU, take memory only where they are overwritten."""
    size = length * dtype.itemsize
    if device.type != "cpu" or size < _LAZY_ZEROS_BYTES:
        return torch.zeros(length, dtype=dtype, device=device)
    try:
        if sys.platform == "win32":
            pages = mmap.mmap(-1, size)
        else:
            pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    except (OSError, OverflowError) as error:
        raise MemoryError(
            f"Could not allocate {size} bytes to keep logits in. Lower memory_budget."
        ) from error
    return torch.frombuffer(pages, dtype=dtype)


@contextlib.contextmanager
def memory_errors() -> Iterator[None]:
    """Turns torch's failure to allocate on the CPU, a plain RuntimeError, into MemoryError."""
    try:
        yield
    except RuntimeError as error:
        if "DefaultCPUAllocator" not in str(error):
            raise
        raise MemoryError(str(error)) from error
