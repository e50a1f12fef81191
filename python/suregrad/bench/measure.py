"""Time, peak memory and error."""

import contextlib
import ctypes
import gc
import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor

from suregrad._core import memory
from suregrad.backends.devices import wait_for

Result = TypeVar("Result")

# Some peers take minutes in bfloat16 on a CPU. One that is slower than this is run only once.
SLOW_SECONDS = 8.0


def seconds(function: Callable[[], Any], device: torch.device) -> float:
    wait_for(device)
    start = time.perf_counter()
    result = function()
    wait_for(device)
    elapsed = time.perf_counter() - start
    del result  # freeing the gradients is not part of the pass
    return elapsed


def _status_bytes(field: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(field))


def peak_bytes(function: Callable[[], Result], device: torch.device) -> tuple[Result, int | None]:
    """How far a call raises the process's resident size (Linux), or a card's allocated bytes.

    Memory that earlier calls left with an allocator is given back first, so none is hidden.
    The peak is None where the system or the device does not count it.
    """
    gc.collect()
    if device.type != "cpu":
        module: Any = getattr(torch, device.type, None)
        if not hasattr(module, "reset_peak_memory_stats"):
            return function(), None
        module.reset_peak_memory_stats(device)
        before = module.memory_allocated(device)
        return function(), module.max_memory_allocated(device) - before
    memory.release_spares()
    with contextlib.suppress(AttributeError, OSError, TypeError):
        ctypes.CDLL(None).malloc_trim(0)
    try:
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    except OSError:
        return function(), None
    before = _status_bytes("VmRSS")
    return function(), _status_bytes("VmHWM") - before


def relative_error(actual: Tensor, expected: Tensor) -> float:
    """In the L2 norm, a piece at a time so that no third copy of a gradient is needed."""
    pieces = zip(
        actual.reshape(-1).split(1 << 22), expected.reshape(-1).split(1 << 22), strict=True
    )
    error = math.hypot(*(float((mine.double() - exact).norm()) for mine, exact in pieces))
    size = float(expected.norm())
    return error / size if size else error
