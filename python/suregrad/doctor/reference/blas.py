"""Keeps NumPy's matrix products from competing with torch for the cores.

OpenBLAS has its own pool of threads, which spin for a while after each product. Between torch's
operations they would take the cores from torch's threads, and both would run at half speed.
"""

import contextlib
import ctypes
import functools
import itertools
import sys
import threading
from collections.abc import Callable, Iterator
from typing import NamedTuple

_NUMPY_CORES = "numpy._core._multiarray_umath", "numpy.core._multiarray_umath"
_OWN_POOL = 1  # from openblas_get_parallel. A build with OpenMP shares torch's threads instead.
_lock = threading.Lock()


class Threads(NamedTuple):
    get: Callable[[], int]
    set: Callable[[int], None]


@functools.cache
def threads() -> Threads | None:
    """OpenBLAS's thread count, or None if NumPy has no such pool or does not show it."""
    paths = (getattr(sys.modules.get(name), "__file__", None) or "" for name in _NUMPY_CORES)
    try:
        numpy = ctypes.CDLL(next(path for path in paths if path.endswith(".so")))
    except (OSError, StopIteration):
        return None
    for prefix, suffix in itertools.product(("scipy_", ""), ("64_", "")):
        names = "get_parallel", "get_num_threads", "set_num_threads"
        with contextlib.suppress(AttributeError):
            kind, get, change = (getattr(numpy, f"{prefix}openblas_{x}{suffix}") for x in names)
            return Threads(get, change) if kind() == _OWN_POOL else None
    return None


@contextlib.contextmanager
def with_few_threads(long_products: bool) -> Iterator[None]:
    """One thread, or half of them for long products.

    The count is the whole process's, so only the thread that changed it changes it back.
    """
    pool = threads()
    if pool is None or not _lock.acquire(blocking=False):
        yield
        return
    before = pool.get()
    try:
        pool.set(max(before // 2, 1) if long_products else 1)
        yield
    finally:
        pool.set(before)
        _lock.release()
