"""Large scratch buffers on the CPU, and failures to allocate.

Fresh pages are dear: on a virtual machine, faulting in 200 MiB can take a fifth of a whole loss.
So the last large buffer is held for the next call. It is marked as free meanwhile, and the
operating system takes it back whenever it needs the memory.
"""

import collections
import contextlib
import mmap
import sys
import weakref
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

# Below this, the C allocator reuses its own heap.
LARGE_BYTES = 32 << 20

_MARK_FREE = getattr(mmap, "MADV_FREE", None)
_spare: collections.deque[mmap.mmap] = collections.deque(maxlen=1)


def release_spare() -> None:
    _spare.clear()


def _hold(pages: mmap.mmap) -> None:
    if _MARK_FREE is not None and all(len(other) <= len(pages) for other in tuple(_spare)):
        with contextlib.suppress(OSError):
            pages.madvise(_MARK_FREE)
            _spare.append(pages)


def _map(size: int) -> mmap.mmap:
    with contextlib.suppress(IndexError):
        spare = _spare.pop()
        if len(spare) >= size:
            return spare
        del spare
    try:
        if sys.platform == "win32":
            pages = mmap.mmap(-1, size)
        else:
            pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    except (OSError, OverflowError) as error:
        raise MemoryError(f"Could not allocate {size} bytes. Lower memory_budget.") from error
    if hasattr(mmap, "MADV_HUGEPAGE"):
        with contextlib.suppress(OSError):
            pages.madvise(mmap.MADV_HUGEPAGE)
    return pages


def scratch(length: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A flat buffer. A large one on the CPU takes memory only where it has been written."""
    size = length * dtype.itemsize
    if size < LARGE_BYTES:
        # Zeros make an operator's outputs repeatable in full, which torch.library.opcheck checks.
        return torch.zeros(length, dtype=dtype, device=device)
    if device.type != "cpu":
        return torch.empty(length, dtype=dtype, device=device)
    pages = _map(size)
    owner = np.frombuffer(pages, dtype=np.uint8, count=size)
    weakref.finalize(owner, _hold, pages).atexit = False
    return torch.frombuffer(owner, dtype=dtype)


@contextlib.contextmanager
def memory_errors() -> Iterator[None]:
    """Turns torch's failure to allocate on the CPU, a plain RuntimeError, into MemoryError."""
    try:
        yield
    except RuntimeError as error:
        if "DefaultCPUAllocator" not in str(error):
            raise
        raise MemoryError(str(error)) from error
