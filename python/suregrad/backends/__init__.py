"""Picks a backend by name, device and dtype."""

import contextlib
from typing import Any

import torch

from suregrad.backends import library
from suregrad.backends.interface import Backend
from suregrad.backends.native import CBackend
from suregrad.errors import BackendError

BACKENDS: dict[str, Backend] = {
    "native": CBackend(library.NATIVE),
    "reference": CBackend(library.REFERENCE),
}
NAMES = ("auto", "native", "reference", "portable", "gpu")

# Read once, because code that torch.compile traces cannot call into C. It only tunes the schedule.
_KEEPS_BFLOAT16 = False
with contextlib.suppress(BackendError):
    _KEEPS_BFLOAT16 = library.info().isa == b"avx512bf16"


def resolve(name: str, device: torch.device, dtype: torch.dtype) -> str:
    """The backend that `name` stands for. A named one that cannot run raises."""
    if name not in NAMES:
        raise ValueError(f"backend is {name!r}, but must be one of {', '.join(NAMES)}.")
    if name == "auto":
        name = "reference" if dtype == torch.float64 else "native"
    if name not in BACKENDS:
        raise BackendError(f'This version of suregrad has no "{name}" backend. Use backend="auto".')
    if device.type != "cpu":
        raise ValueError(f'backend="{name}" runs on the CPU, but input is on {device}.')
    if name == "native" and dtype == torch.float64:
        raise TypeError(
            'input is float64, which backend="native" would round. Use backend="reference" or "auto".'
        )
    return name


def kept_logit_bytes(name: str, dtype: torch.dtype, softcap: float) -> int:
    """The room that one logit takes between forward and backward."""
    halves = name == "native" and _KEEPS_BFLOAT16 and dtype == torch.bfloat16 and not softcap
    return 2 if halves else 4


def backend_info() -> dict[str, Any]:
    """What a call on the CPU would use now.

    Returns:
        ``isa``, the kernel set; ``available_isas``, all that this CPU can run; ``threads``;
        and ``openmp``, which is False for a build that runs on one thread.
    """
    info = library.info()
    return {
        "isa": info.isa.decode(),
        "available_isas": library.available_isas(),
        "threads": info.threads,
        "openmp": bool(info.openmp),
    }
