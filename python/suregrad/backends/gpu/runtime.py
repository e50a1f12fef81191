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


def _compiler_function(name: str) -> Any:
    try:
        compiler = torch_private.gpu_compiler()
    except OSError as error:
        raise BackendError(f'backend="gpu" cannot load its compiler: {error}') from error
    return getattr(compiler, ("hiprtc" if torch.version.hip else "nvrtc") + name)


def _call_compiler(name: str, *arguments: Any) -> None:
    if status := _compiler_function(name)(*arguments):
        raise BackendError(f"The GPU compiler's {name} failed with status {status}.")


def compiled(options: Sequence[str], form: str = "CUBIN") -> tuple[bytes, str]:
    """The code, and the compiler's log. `form` is NVRTC's "CUBIN" or "PTX", or hipRTC's "Code"."""
    program = ctypes.c_void_p()

    def fetch(what: str) -> bytes:
        size = ctypes.c_size_t()
        _call_compiler(f"Get{what}Size", program, ctypes.byref(size))
        _call_compiler(f"Get{what}", program, buffer := ctypes.create_string_buffer(size.value))
        return buffer.raw

    text = source().encode()
    _call_compiler("CreateProgram", ctypes.byref(program), text, b"rows.cu", 0, None, None)
    try:
        flags = (ctypes.c_char_p * len(options))(*(each.encode() for each in options))
        status = _compiler_function("CompileProgram")(program, len(options), flags)
        log = fetch("ProgramLog").rstrip(b"\0").decode(errors="replace")
        if status:
            raise BackendError(f"The GPU kernels did not compile with {' '.join(options)}: {log}")
        return fetch(form), log
    finally:
        _call_compiler("DestroyProgram", ctypes.byref(program))


def _known_architectures() -> list[int]:
    """Those of NVRTC, such as 86 for compute capability 8.6."""
    count = ctypes.c_int()
    _call_compiler("GetNumSupportedArchs", ctypes.byref(count))
    _call_compiler("GetSupportedArchs", known := (ctypes.c_int * count.value)())
    return list(known)


def _code_for(card: Any) -> bytes:
    if torch.version.hip:
        return compiled([f"--offload-arch={card.gcnArchName}"], "Code")[0]
    own, known = 10 * card.major + card.minor, _known_architectures()
    if own in known or own < min(known):
        return compiled([f"--gpu-architecture=sm_{own}"])[0]
    # Torch also runs on cards that are newer than its NVRTC. Their driver finishes the compilation.
    nearest = max(each for each in known if each < own)
    return compiled([f"--gpu-architecture=compute_{nearest}"], "PTX")[0]


def _drive(name: str, *arguments: Any) -> None:
    driver = torch_private.gpu_driver()
    if status := getattr(driver, name)(*arguments):
        # The driver's "out of memory" tells callers that the backend itself is not at fault.
        # HIP's function under CUDA's name takes other arguments.
        describe = driver.hipDrvGetErrorString if torch.version.hip else driver.cuGetErrorString
        describe(status, ctypes.byref(text := ctypes.c_char_p()))
        cause = (text.value or b"unknown error").decode()
        raise BackendError(
            f'The GPU driver\'s {name} failed: {cause} (status {status}). Use backend="portable".'
        )


def _ensure_context(device: torch.device) -> None:
    """A thread has no CUDA context until torch launches a kernel of its own on that thread."""
    context, card = ctypes.c_void_p(), ctypes.c_int()
    _drive("cuCtxGetCurrent", ctypes.byref(context))
    if not context:
        _drive("cuDeviceGet", ctypes.byref(card), device.index)
        _drive("cuDevicePrimaryCtxRetain", ctypes.byref(context), card)  # the one that torch uses
        _drive("cuCtxSetCurrent", context)


@functools.cache
def _kernels(device: torch.device) -> dict[str, ctypes.c_void_p]:
    code, module = _code_for(torch.cuda.get_device_properties(device)), ctypes.c_void_p()
    _drive("cuModuleLoadData", ctypes.byref(module), code)
    kernels = {name: ctypes.c_void_p() for name in KERNELS}
    for name, kernel in kernels.items():
        _drive("cuModuleGetFunction", ctypes.byref(kernel), module, name.encode())
    return kernels


def _launch(device: torch.device, name: str, groups: int, arguments: Sequence[Argument]) -> None:
    values = list(map(packed, arguments))
    pointers = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
    grid, group, shared_bytes = (groups, 1, 1), (GROUP, 1, 1), 0
    with torch.cuda.device(device):
        if not torch.version.hip:
            _ensure_context(device)
        kernel = _kernels(device)[name]
        stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
        _drive("cuLaunchKernel", kernel, *grid, *group, shared_bytes, stream, pointers, None)


# By device type. ROCm's is "cuda" too.
LAUNCHERS: dict[str, Callable[[torch.device, str, int, Sequence[Argument]], None]] = {
    "cuda": _launch
}


def launch(device: torch.device, name: str, groups: int, arguments: Sequence[Argument]) -> None:
    """Runs a kernel on the current stream, with one work-group for each row."""
    LAUNCHERS[device.type](device, name, groups, arguments)
