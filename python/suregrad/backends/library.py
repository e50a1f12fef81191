"""Loads libsuregrad and mirrors the structs of suregrad.h.

The library is plain C that knows nothing of Python or torch, so ctypes is the whole binding. It
releases the GIL during a call.
"""

import ctypes
import sys
from collections.abc import Sequence
from ctypes import POINTER, c_char, c_char_p, c_double, c_int, c_int32, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any, ClassVar

import torch

from suregrad._core.errors import BackendError
from suregrad.backends import openmp, rebuild

MAX_DIMS, MAX_TERMS, MAX_LSTM_WIDTH = 8, 4, 2**24
DTYPES = {
    torch.float32: 1,
    torch.bfloat16: 2,
    torch.float16: 3,
    torch.float64: 4,
    torch.int32: 5,
    torch.int64: 6,
}
NATIVE, REFERENCE = 0, 1
SAVED_HEADER_BYTES, SAVED_TOKEN_BYTES, SOFT_SAVED_TOKEN_BYTES = 256, 48, 128
_LSTM_PARTS = "input", "kernel", "recurrent_kernel", "bias", "h0", "c0"

ERRORS: dict[int, type[Exception]] = {
    1: ValueError,
    2: TypeError,
    3: IndexError,
    4: ValueError,
    5: MemoryError,
    6: ValueError,
    7: BackendError,
}

Cancel = ctypes.CFUNCTYPE(c_int, c_void_p)


class View(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("dtype", c_int32),
        ("ndim", c_int32),
        ("shape", c_int64 * MAX_DIMS),
        ("strides", c_int64 * MAX_DIMS),
    )


def view(tensor: torch.Tensor | None) -> View:
    if tensor is None:
        return View()
    layout = tensor.ndim, tuple(tensor.shape), tensor.stride()
    return View(tensor.data_ptr(), DTYPES[tensor.dtype], *layout)


class Sized(ctypes.Structure):
    """A struct that starts with its own size."""

    _fields_: ClassVar[Sequence[Any]] = (("struct_size", c_size_t),)

    def __init__(self, *values: Any, **fields: Any) -> None:
        super().__init__(ctypes.sizeof(type(self)), *values, **fields)


class Context(Sized):
    _fields_ = (
        ("backend", c_int32),
        ("threads", c_int32),
        ("isa", c_char_p),
        ("memory_budget", c_int64),
        ("workspace", c_void_p),
        ("workspace_size", c_int64),
        ("cancel", Cancel),
        ("cancel_data", c_void_p),
        ("dry_run", c_int64),
        ("workspace_needed", c_int64),
        ("least_budget", c_int64),
        ("message", c_char * 256),
        # It stays 0. Autograd pairs each backward with its forward, and a compiler or a hook on
        # saved tensors may round an activation differently in between.
        ("check_values", c_int64),
        ("saved_unused", c_int64),
    )


class Problem(Sized):
    _fields_ = (
        ("input", View),
        ("weight", View),
        ("bias", View),
        ("target", View),
        ("class_weight", View),
        ("ignore_index", c_int64),
        ("shift", c_int64),
        ("logit_scale", c_double),
        ("softcap", c_double),
        ("round_to", c_int64),
        ("token_scale", View),
    )


class Gradients(Sized):
    _fields_ = tuple((name, View) for name in ("input", "weight", "bias", "probabilities"))


class TokenStats(Sized):
    _fields_ = tuple(
        (name, c_void_p) for name in ("nll", "smooth", "logsumexp", "entropy", "argmax")
    )


class Coefficients(Sized):
    _fields_ = tuple(
        (name, c_void_p) for name in ("nll", "smooth", "logsumexp", "logsumexp_squared", "entropy")
    )


class SoftTarget(Sized):
    _fields_ = (
        ("ids", c_void_p),
        ("id_count", c_int64),
        ("probabilities", View),
        ("label_smoothing", c_double),
        ("z_loss", c_double),
        ("teacher", POINTER(Problem)),
        ("divergence", c_int64),
        ("beta", c_double),
    )


class SoftStats(Sized):
    _fields_ = (
        *((name, c_void_p) for name in ("loss", "entropy", "mean_logit", "log_sum_squares")),
        ("argmax", c_void_p),
        ("logprobs", c_void_p),
        ("top_k", c_int64),
        ("top_ids", c_void_p),
        ("top_logprobs", c_void_p),
    )


class SoftCoefficients(Sized):
    _fields_ = tuple((name, c_void_p) for name in ("loss", "entropy", "logprobs"))


class LstmGradients(Sized):
    _fields_ = tuple((name, View) for name in _LSTM_PARTS)


class Lstm(Sized):
    _fields_ = tuple((name, View) for name in (*_LSTM_PARTS, "update"))


class Product(Sized):
    _fields_ = (
        ("left", View * MAX_TERMS),
        ("right", View * MAX_TERMS),
        ("bias", View),
        ("scale", c_double),
        ("round_to", c_int64),
    )


class Units(Sized):
    _fields_ = (("activation", c_int64), ("gate", View), ("up", View), ("hidden", View))


class Norm(Sized):
    _fields_ = (
        *((name, View) for name in ("input", "weight", "bias")),
        ("epsilon", c_double),
        ("weight_offset", c_double),
        ("centred", c_int64),
    )


class Rotary(Sized):
    _fields_ = (
        *((name, View) for name in ("input", "cos", "sin")),
        ("interleaved", c_int32),
        ("transposed", c_int32),
    )


class Attention(Sized):
    _fields_ = (
        *((name, View) for name in ("query", "key", "value", "mask")),
        ("scale", c_double),
        ("causal", c_int64),
    )


class AttentionGradients(Sized):
    _fields_ = tuple((name, View) for name in ("query", "key", "value"))


class Summary(Sized):
    _fields_ = (
        *((name, c_int64) for name in ("count", "nans", "infinities", "zeros")),
        ("largest", c_double),
        ("norm", c_double),
        ("different", c_int64),
        ("largest_error", c_double),
        ("error_norm", c_double),
    )


class Info(Sized):
    _fields_ = (("isa", c_char_p), ("threads", c_int32), ("openmp", c_int32))


_VIEW = POINTER(View)
_SOFT_PROBLEM = POINTER(Problem), POINTER(SoftTarget)
_SOFT_GRADIENTS = POINTER(SoftCoefficients), POINTER(Gradients)
# The arguments of each function that returns a status, less its context.
_ARGUMENTS: dict[str, tuple[Any, ...]] = {
    "sg_forward": (POINTER(Problem), POINTER(TokenStats), c_void_p, c_int64),
    "sg_backward": (POINTER(Problem), c_void_p, c_int64, POINTER(Coefficients), POINTER(Gradients)),
    "sg_forward_backward": (
        POINTER(Problem),
        POINTER(TokenStats),
        POINTER(Coefficients),
        POINTER(Gradients),
    ),
    "sg_soft_forward": (*_SOFT_PROBLEM, POINTER(SoftStats), c_void_p, c_int64),
    "sg_soft_backward": (*_SOFT_PROBLEM, c_void_p, c_int64, *_SOFT_GRADIENTS),
    "sg_soft_forward_backward": (*_SOFT_PROBLEM, POINTER(SoftStats), *_SOFT_GRADIENTS),
    "sg_lstm_forward": (POINTER(Lstm), POINTER(View), POINTER(View), c_void_p, c_int64),
    "sg_lstm_backward": (
        POINTER(Lstm),
        POINTER(View),
        POINTER(View),
        c_void_p,
        c_int64,
        POINTER(LstmGradients),
    ),
    "sg_multiply": (POINTER(Product), _VIEW),
    "sg_activation_forward": (POINTER(Product), POINTER(Units)),
    "sg_activation_backward": (POINTER(Product), POINTER(Units), _VIEW, _VIEW),
    "sg_norm_forward": (POINTER(Norm), _VIEW),
    "sg_norm_backward": (POINTER(Norm), _VIEW, POINTER(Gradients)),
    "sg_rotate": (POINTER(Rotary), _VIEW),
    "sg_attention_forward": (POINTER(Attention), _VIEW, _VIEW),
    "sg_attention_backward": (POINTER(Attention), *[_VIEW] * 3, POINTER(AttentionGradients)),
    "sg_scan": (POINTER(View), POINTER(View), POINTER(Summary)),
    "sg_get_info": (POINTER(Info),),
    "sg_measure_peak": (c_int, c_double, POINTER(c_double)),
}


def _load() -> ctypes.CDLL:
    name = "libsuregrad" + {"win32": ".dll", "darwin": ".dylib"}.get(sys.platform, ".so")
    # An editable install keeps built files in a second folder of the package.
    folders = sys.modules["suregrad"].__path__
    paths = [path for folder in folders if (path := Path(folder, "lib", name)).exists()]
    if not paths:
        raise OSError(f"{name} was not built when suregrad was installed")
    loaded = ctypes.CDLL(str(paths[0]))
    for function, arguments in _ARGUMENTS.items():
        getattr(loaded, function).argtypes = (*arguments, POINTER(Context))
    loaded.sg_available_isa.restype = c_char_p
    openmp.share_with(loaded)
    return loaded


_library: ctypes.CDLL | None
try:
    _library, LOAD_ERROR = _load(), ""
except (OSError, AttributeError) as error:
    _library = None
    LOAD_ERROR = (
        f"suregrad's C library is not available: {error}. Install a C compiler, and then build "
        f"the library with:\n    {rebuild.command()}\n"
    )


def require() -> ctypes.CDLL:
    if _library is None:
        raise BackendError(LOAD_ERROR)
    return _library


def call(function: str, context: Context, *arguments: Any) -> None:
    """Calls a function on torch's number of threads, and raises what its status stands for."""
    context.threads = torch.get_num_threads()
    status = getattr(require(), function)(*arguments, context)
    if status != 0:
        raise ERRORS.get(status, RuntimeError)(context.message.decode(errors="replace"))


def info() -> Info:
    result = Info()
    call("sg_get_info", Context(), result)
    return result


def available_isas() -> list[str]:
    """The kernel sets that this CPU can run, best first."""
    names: list[str] = []
    while name := require().sg_available_isa(len(names)):
        names.append(name.decode())
    return names


def measure_peak(dtype: torch.dtype, seconds: float) -> float:
    """Operations a second of a bare multiply-add loop on all threads."""
    flops = c_double()
    call("sg_measure_peak", Context(), DTYPES[dtype], seconds, flops)
    return flops.value
