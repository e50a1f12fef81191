"""Large buffers on the CPU, and failures to allocate.

Fresh pages are dear: on a virtual machine, faulting in 200 MiB can take a fifth of a whole loss.
So when a large scratch buffer or a large gradient is dropped, its pages are held for the next
call, one buffer of each kind. They are marked as free meanwhile, and the operating system takes
them back whenever it needs the memory.
"""

import contextlib
import functools
import heapq
import itertools
import mmap
import os
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

# Below this, the C allocator reuses its own heap.
LARGE_BYTES = 32 << 20

_MARK_FREE = (
    None if os.environ.get("SUREGRAD_HOLD_MEMORY") == "0" else getattr(mmap, "MADV_FREE", None)
)


class _Pages(mmap.mmap):
    """Both numbers count bytes from the start. Beyond the larger, there are only zeros."""

    stale = 0  # what earlier buffers may have written
    written = 0  # what the present one may
    can_be_marked = False  # as free, which old kernels and locked memory refuse


# By address: the pages in use, and the weak reference that tells when their buffer is dropped.
_lent: dict[int, tuple[_Pages, Any]] = {}


def _map(size: int) -> _Pages:
    try:
        if sys.platform == "win32":
            pages = _Pages(-1, size)
        else:
            pages = _Pages(-1, size, flags=mmap.MAP_PRIVATE)
    except (OSError, OverflowError) as error:
        raise MemoryError(f"Could not allocate {size} bytes.") from error
    if hasattr(mmap, "MADV_HUGEPAGE"):
        with contextlib.suppress(OSError):
            pages.madvise(mmap.MADV_HUGEPAGE)
    if _MARK_FREE is not None:
        with contextlib.suppress(OSError):
            pages.madvise(_MARK_FREE)
            pages.can_be_marked = True
    return pages


class _Pool:
    """It needs no lock, which a finalizer could not safely take: a heap's functions are atomic."""

    def __init__(self) -> None:
        # A heap of one (size, time of release, pages), so the largest and latest pages stay.
        self._spare: list[tuple[int, int, _Pages | None]] = [(0, 0, None)]
        self._clock = itertools.count()

    def take(self, length: int, dtype: torch.dtype) -> Tensor:
        size = length * dtype.itemsize
        pages = self._reuse(size) or _map(size)
        owner = np.frombuffer(pages, dtype=np.uint8, count=size)
        pages.stale, pages.written = max(pages.stale, pages.written), size
        address = owner.ctypes.data
        _lent[address] = pages, weakref.ref(owner, self._finalizer(pages, address))
        return torch.frombuffer(owner, dtype=dtype)

    def pop_spare(self) -> _Pages | None:
        return heapq.heapreplace(self._spare, (0, 0, None))[2]

    def _reuse(self, size: int) -> _Pages | None:
        pages = self.pop_spare()
        return pages if pages is not None and len(pages) >= size else None

    def _finalizer(self, pages: _Pages, address: int) -> Callable[[Any], Any]:
        """It is made of built-in functions alone, and `map` puts off each call until it runs.

        A Python function would receive a pending Ctrl-C, and what a finalizer raises is discarded.
        """
        steps: list[Iterator[Any]] = [map(_lent.pop, [address], [None])]
        if _MARK_FREE is not None and pages.can_be_marked:
            entry = zip([len(pages)], self._clock, [pages], strict=False)
            steps += [
                map(pages.madvise, [_MARK_FREE]),
                map(heapq.heappushpop, [self._spare], entry),
            ]
        return functools.partial(next, zip(*steps, strict=False))


_scratch, _gradients, _saved = _Pool(), _Pool(), _Pool()


def release_spares() -> None:
    for pool in (_scratch, _gradients, _saved):
        pool.pop_spare()


def saved_state(length: int, dtype: torch.dtype) -> Tensor:
    """A large buffer on the CPU that lives from forward to backward, beside their scratch."""
    return _saved.take(length, dtype)


def is_aligned(tensor: torch.Tensor) -> bool:
    """C reads only such tensors. One that is mapped from an older safetensors file may not be."""
    return tensor.data_ptr() % tensor.element_size() == 0


def aligned(tensor: torch.Tensor | None) -> torch.Tensor | None:
    """The tensor, or else a copy, whose values lie in memory as C reads them.

    Those of a lazily negated view do not. Nor do the zeros without memory that autograd gives as
    the gradient of a function such as `sgn`.
    """
    if tensor is None:
        return None
    has_memory = tensor.data_ptr() > tensor.storage_offset() * tensor.element_size()
    return tensor if has_memory and is_aligned(tensor) and not tensor.is_neg() else tensor.clone()


def scratch(length: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A flat buffer. A large one on the CPU takes memory only where it has been written."""
    if length * dtype.itemsize < LARGE_BYTES:
        # Zeros make an operator's outputs repeatable in full, which torch.library.opcheck checks.
        return torch.zeros(length, dtype=dtype, device=device)
    if device.type != "cpu":
        return torch.empty(length, dtype=dtype, device=device)
    return _scratch.take(length, dtype)


def clear_unused(buffer: Tensor, unused: int) -> None:
    """Makes the last `unused` bytes of a buffer from `scratch` zeros. Nothing may write them later.

    Only what earlier buffers left there is touched, so a loop of like calls pays nothing.
    """
    pages, _ = _lent.get(buffer.data_ptr(), (None, None))
    if pages is not None:
        used, end = buffer.nbytes - unused, min(pages.stale, buffer.nbytes)
        np.frombuffer(pages, dtype=np.uint8)[used:end] = 0
        pages.stale, pages.written = pages.stale if pages.stale > end else 0, used


def gradient_like(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """`torch.empty_like`, from the pool if it is large."""
    if not tensor.is_cpu or _MARK_FREE is None or tensor.numel() * dtype.itemsize < LARGE_BYTES:
        return torch.empty_like(tensor, dtype=dtype)
    strides = torch.empty_like(tensor, device="meta").stride()
    # Autograd adds a tied embedding's gradient in place only if nothing else holds the storage.
    # A view would hold it, and so would the object that `untyped_storage()` makes.
    return _gradients.take(tensor.numel(), dtype).as_strided_(tensor.shape, strides)


def is_out_of_memory(error: BaseException) -> bool:
    """MPS, cuBLAS and torch's allocator for the CPU raise a plain RuntimeError."""
    if isinstance(error, (MemoryError, torch.cuda.OutOfMemoryError)):
        return True
    signs = "out of memory", "DefaultCPUAllocator", "BLAS_STATUS_ALLOC_FAILED"
    return any(sign in str(error) for sign in signs)


@contextlib.contextmanager
def memory_errors() -> Iterator[None]:
    """Turns torch's failure to allocate on the CPU, a plain RuntimeError, into MemoryError."""
    try:
        yield
    except RuntimeError as error:
        if "DefaultCPUAllocator" not in str(error):
            raise
        raise MemoryError(str(error)) from error
