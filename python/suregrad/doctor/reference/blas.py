"""Keeps NumPy's matrix products from competing with torch for the cores.

OpenBLAS has its own pool of threads, which spin for a while after each product. Between torch's
operations they would take the cores from torch's threads, and both would run at half speed.
"""

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any

from threadpoolctl import ThreadpoolController

_lock = threading.Lock()


@functools.cache
def pools() -> list[Any]:
    """A build with OpenMP is left out, because it shares torch's threads."""
    found = ThreadpoolController().select(internal_api="openblas").lib_controllers
    return [pool for pool in found if pool.threading_layer == "pthreads"]


@contextlib.contextmanager
def with_few_threads(long_products: bool) -> Iterator[None]:
    """One thread, or half of them for long products.

    The count is the whole process's, so only the thread that changed it changes it back.
    """
    if not _lock.acquire(blocking=False):
        yield
        return
    before = [(pool, pool.get_num_threads()) for pool in pools()]
    try:
        for pool, count in before:
            pool.set_num_threads(max(count // 2, 1) if long_products else 1)
        yield
    finally:
        for pool, count in before:
            pool.set_num_threads(count)
        _lock.release()
