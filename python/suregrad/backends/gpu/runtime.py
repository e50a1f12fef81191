"""Compiles the kernels for the device at hand, with NVRTC or hipRTC, and launches them.

torch finds and loads the libraries. Its own compile and launch are not used: the first needs a CUDA
toolkit's headers, and the second passes integers as 32 bits.
"""

import ctypes
import functools
from collections.abc import Callable, Sequence
from importlib import resources
from typing import Any

import torch
from torch import Tensor

from suregrad._core import torch_private
from suregrad._core.errors import BackendError

GROUP = 256
KERNELS = (
    *("summarize", "differentiate", "scale_rows"),
    *("soft_moments", "soft_cross_entropy", "soft_divergence", "soft_gradient"),
)
_SOURCES = "dialects.h", "batches.h", "rows.cu", "soft.cu"
Argument = Tensor | int | float | None


def source(group: int = GROUP) -> str:
    folder = resources.files("suregrad.backends.gpu")
    parts = ((folder / name).read_text(encoding="utf-8") for name in _SOURCES)
    return "\n".join([f"#define SG_GROUP {group}", *parts])


def packed(argument: Argument) -> Any:
    """As the kernels take it: a pointer to contiguous values, a 64-bit integer or a float."""
    if isinstance(argument, Tensor):
        if not argument.is_contiguous():
            raise BackendError("A kernel was given a tensor that is not contiguous.")
        return ctypes.c_void_p(argument.data_ptr())
    if argument is None:
        return ctypes.c_void_p()
    return ctypes.c_float(argument) if isinstance(argument, float) else ctypes.c_int64(argument)


def compiled(options: Sequence[str]) -> tuple[bytes, str]:
    """The machine code, and the compiler's log."""
    try:
        compiler = torch_private.gpu_compiler()
    except OSError as error:
        raise BackendError(f'backend="gpu" cannot load its compiler: {error}') from error
    program = ctypes.c_void_p()
    prefix, code = ("hiprtc", "Code") if torch.version.hip else ("nvrtc", "CUBIN")

    def call(name: str, *arguments: Any) -> None:
        if status := getattr(compiler, prefix + name)(*arguments):
            raise BackendError(f"The GPU compiler's {name} failed with status {status}.")

    def fetch(what: str) -> bytes:
        size = ctypes.c_size_t()
        call(f"Get{what}Size", program, ctypes.byref(size))
        call(f"Get{what}", program, buffer := ctypes.create_string_buffer(size.value))
        return buffer.raw

    call("CreateProgram", ctypes.byref(program), source().encode(), b"rows.cu", 0, None, None)
    try:
        flags = (ctypes.c_char_p * len(options))(*(each.encode() for each in options))
        status = getattr(compiler, f"{prefix}CompileProgram")(program, len(options), flags)
        log = fetch("ProgramLog").rstrip(b"\0").decode(errors="replace")
        if status:
            raise BackendError(f"The GPU kernels did not compile with {' '.join(options)}: {log}")
        return fetch(code), log
    finally:
        call("DestroyProgram", ctypes.byref(program))


def _drive(name: str, *arguments: Any) -> None:
    if status := getattr(torch_private.gpu_driver(), name)(*arguments):
        raise BackendError(
            f'The GPU driver\'s {name} failed with status {status}. Use backend="portable".'
        )


@functools.cache
def _kernels(device: torch.device) -> dict[str, ctypes.c_void_p]:
    card = torch.cuda.get_device_properties(device)
    target = (
        f"--offload-arch={card.gcnArchName}"
        if torch.version.hip
        else f"--gpu-architecture=sm_{card.major}{card.minor}"
    )
    code, module = compiled([target])[0], ctypes.c_void_p()
    _drive("cuModuleLoadData", ctypes.byref(module), code)
    kernels = {name: ctypes.c_void_p() for name in KERNELS}
    for name, kernel in kernels.items():
        _drive("cuModuleGetFunction", ctypes.byref(kernel), module, name.encode())
    return kernels


def _launch(device: torch.device, name: str, groups: int, arguments: Sequence[Argument]) -> None:
    values = list(map(packed, arguments))
    pointers = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
    with torch.cuda.device(device):
        stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
        _drive(
            "cuLaunchKernel",
            _kernels(device)[name],
            groups,
            1,
            1,
            GROUP,
            1,
            1,
            0,
            stream,
            pointers,
            None,
        )


# By device type. ROCm's is "cuda" too.
LAUNCHERS: dict[str, Callable[[torch.device, str, int, Sequence[Argument]], None]] = {
    "cuda": _launch
}


def launch(device: torch.device, name: str, groups: int, arguments: Sequence[Argument]) -> None:
    """Runs a kernel on the current stream, with one work-group for each row."""
    LAUNCHERS[device.type](device, name, groups, arguments)
