"""Keeps glibc's heap from growing under a loop that allocates and frees large tensors.

Blocks of up to 32 MiB come from that heap. Torch asks for aligned ones, and the hole that a freed
block leaves is a little too small for the next aligned block of the same size. So the heap grows
by dozens of blocks, and their pages stay resident until it is trimmed.
"""

import ctypes
import functools
import mmap
import sys
from pathlib import Path
from typing import Any

import torch

_SLACK_BYTES = 12 << 20
_SIZES = Path("/proc/self/statm")


@functools.cache
def _malloc_trim() -> Any:
    if sys.platform != "linux" or not _SIZES.exists():
        return None
    return getattr(ctypes.CDLL(None), "malloc_trim", None)


def _resident_bytes() -> int:
    return int(_SIZES.read_bytes().split()[1]) * mmap.PAGESIZE


class Trimmer:
    """It does nothing for an accelerator, or with another C library."""

    def __init__(self, device: torch.device) -> None:
        self._trim = _malloc_trim() if device.type == "cpu" else None
        self._floor = _resident_bytes() if self._trim else 0

    def trim_if_grown(self) -> None:
        """Gives free pages back, if the process has grown since they last were."""
        if self._trim is None:
            return
        resident = _resident_bytes()
        if resident > self._floor + _SLACK_BYTES:
            self._trim(0)
            self._floor = _resident_bytes()
        else:
            self._floor = min(self._floor, resident)
