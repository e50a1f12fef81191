"""Picks a backend by name, device and dtype."""

import contextlib
import functools
import warnings
from typing import Any

import torch

from suregrad._core import version
from suregrad._core.errors import BackendError
from suregrad.backends import devices, library, openmp, rebuild
from suregrad.backends.gpu import KernelPasses, runtime
from suregrad.backends.gpu.soft import SoftKernelPasses
from suregrad.backends.interface import Backend
from suregrad.backends.native import CBackend
from suregrad.backends.native_soft import CSoftBackend
from suregrad.backends.portable import PortableBackend
from suregrad.backends.portable.soft import PortableSoftBackend
from suregrad.backends.soft import SoftBackend

BACKENDS: dict[str, Backend] = {
    "native": CBackend(library.NATIVE),
    "reference": CBackend(library.REFERENCE),
    "portable": PortableBackend(),
    "gpu": PortableBackend(KernelPasses),
}
SOFT_BACKENDS: dict[str, SoftBackend] = {
    "native": CSoftBackend(library.NATIVE),
    "reference": CSoftBackend(library.REFERENCE),
    "portable": PortableSoftBackend(),
    "gpu": PortableSoftBackend(SoftKernelPasses),
}
NAMES = ("auto", *BACKENDS)

# Read once, because code that torch.compile traces cannot call into C. It only tunes the schedule.
_MULTIPLIES_BFLOAT16 = False
with contextlib.suppress(BackendError):
    _MULTIPLIES_BFLOAT16 = library.info().isa in (b"avx512bf16", b"amx", b"neonbf16")


def check_name(name: str) -> None:
    if name not in NAMES:
        raise ValueError(f"backend is {name!r}, but must be one of {', '.join(NAMES)}.")


def check_gpu(device: torch.device, dtype: torch.dtype) -> None:
    if not version.TORCH_IS_RECENT:
        raise BackendError(
            f'backend="gpu" needs torch {version.RECENT_TORCH} or newer, but this is '
            f'{torch.__version__}. Use backend="portable".'
        )
    if device.type not in runtime.LAUNCHERS:
        raise BackendError(
            f'backend="gpu" needs NVIDIA or AMD, but input is on {device}. Use backend="auto".'
        )
    if dtype == torch.float64:
        raise TypeError(
            'input is float64, which backend="gpu" would round. Use backend="portable".'
        )


def resolve(name: str, device: torch.device, dtype: torch.dtype) -> str:
    """The backend that `name` stands for. A named one that cannot run raises."""
    check_name(name)
    if name == "portable" or (name == "auto" and (device.type != "cpu" or library.LOAD_ERROR)):
        return "portable"
    if name == "auto":
        return "reference" if dtype == torch.float64 else "native"
    if name == "gpu":
        check_gpu(device, dtype)
        return name
    if library.LOAD_ERROR:
        raise BackendError(f'backend="{name}" cannot run. {library.LOAD_ERROR}')
    if device.type != "cpu":
        raise ValueError(
            f'backend="{name}" runs on the CPU, but input is on {device}. Use backend="auto".'
        )
    if name == "native" and dtype == torch.float64:
        raise TypeError(
            'input is float64, which backend="native" would round. Use backend="reference".'
        )
    return name


def resolve_for_losses(name: str, device: torch.device, dtype: torch.dtype) -> str:
    """On NVIDIA "auto" stays as it is, until the first-use check has said whether `gpu` works."""
    if name == "auto" and devices.is_nvidia(device) and dtype != torch.float64:
        return name
    return resolve(name, device, dtype)


_warned: set[str] = set()


@functools.cache
def _why_one_thread() -> str:
    if openmp.borrows(library.require()):
        return (
            "This build of torch has no OpenMP runtime that suregrad can share, so suregrad's C "
            'library runs on one thread. Use the torch from PyPI, or try backend="portable".'
        )
    return (
        "suregrad's C library was built without OpenMP, so it runs on one thread. Build it again "
        f"with:\n    {rebuild.command()}"
    )


def warn_if_degraded(name: str, device: torch.device) -> None:
    """Says, once, that the installation makes the CPU slower than it need be."""
    if device.type == "cpu" and library.LOAD_ERROR:
        message = f'{library.LOAD_ERROR}Until then it uses the slower "portable" backend.'
    elif name == "native" and torch.get_num_threads() > 1 and not library.info().openmp:
        message = _why_one_thread()
    else:
        return
    if message not in _warned:
        _warned.add(message)
        warnings.warn(message, RuntimeWarning, stacklevel=2)


def multiplies_16_bits(name: str, device: torch.device, dtype: torch.dtype) -> bool:
    """Whether the backend multiplies operands of `dtype` without widening them to float32."""
    if name in ("native", "reference"):
        return name == "native" and _MULTIPLIES_BFLOAT16 and dtype == torch.bfloat16
    return dtype in (torch.bfloat16, torch.float16) and devices.multiplies_16_bits(device, dtype)


def backend_info() -> dict[str, Any]:
    """What a call on the CPU would use now.

    Returns:
        ``isa``, the kernel set, or None without the C library; ``available_isas``, all that this
        CPU can run; ``threads``; ``openmp``, False for a build that runs on one thread;
        ``backends``, those that can be named; and ``library_error``, why the C library is missing.
    """
    info = None if library.LOAD_ERROR else library.info()
    usable = ["native", "reference", "portable"] if info else ["portable"]
    if version.TORCH_IS_RECENT and torch.cuda.is_available():
        usable.append("gpu")
    return {
        "isa": info.isa.decode() if info else None,
        "available_isas": library.available_isas() if info else [],
        "threads": info.threads if info else torch.get_num_threads(),
        "openmp": bool(info and info.openmp),
        "backends": usable,
        "library_error": library.LOAD_ERROR or None,
    }
