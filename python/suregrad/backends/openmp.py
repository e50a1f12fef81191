"""Lends torch's OpenMP runtime to the C library, which in a wheel links none of its own.

A second runtime would spin against torch's threads, and on macOS and Windows can end the process
as it starts. Linking torch's by name is no way out: its name and place change with torch's version.
"""

import contextlib
import ctypes
import sys
from collections.abc import Iterator

from suregrad._core.torch_private import extension_path

# PyPI's torch has Intel's on Windows. Other builds have LLVM's.
_WINDOWS_NAMES = "libiomp5md.dll", "libomp140.x86_64.dll", "libomp140.aarch64.dll", "libomp.dll"

_Find = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p)


def _candidates() -> Iterator[ctypes.CDLL]:
    """The places where torch itself would find OpenMP's functions, in the same order."""
    if sys.platform == "win32":
        # Windows does not search a DLL's dependencies. This finds a DLL only if it is loaded.
        find_loaded = ctypes.WinDLL("kernel32").GetModuleHandleW
        find_loaded.restype = ctypes.c_void_p
        for name in _WINDOWS_NAMES:
            if handle := find_loaded(name):
                yield ctypes.CDLL(name, handle=handle)
    else:
        if sys.platform != "darwin":
            yield ctypes.CDLL(None)  # a runtime in LD_PRELOAD takes the place of torch's own
        yield ctypes.CDLL(extension_path())
        if sys.platform == "linux":
            # This torch has no OpenMP, so the system's is not a second one.
            yield ctypes.CDLL("libgomp.so.1")


def lend(library: ctypes.CDLL, runtime: ctypes.CDLL) -> bool:
    """Whether `runtime` had all that `library` needs to start threads."""

    def find(name: bytes) -> int | None:
        function = getattr(runtime, name.decode(), None)
        return None if function is None else ctypes.cast(function, ctypes.c_void_p).value

    return bool(library.sg_borrow_openmp(_Find(find)))


def borrows(library: ctypes.CDLL) -> bool:
    """False for a library that was built with a runtime of its own, or without threads."""
    return hasattr(library, "sg_borrow_openmp")


def share_with(library: ctypes.CDLL) -> None:
    """Without a runtime the library runs on one thread, which its first call warns of."""
    if not borrows(library):
        return
    with contextlib.suppress(OSError):
        for runtime in _candidates():
            if lend(library, runtime):
                return
