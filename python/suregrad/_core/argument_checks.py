"""Checks on arguments that any layer or loss may make. torch.compile traces all of this."""

import numbers
from typing import Any

import torch
from torch import Tensor

from suregrad._core import torch_private

MAX_SIZE = 2**31 - 1  # of a dimension, as SG_MAX_SIZE in suregrad.h
FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
HALVES = (torch.bfloat16, torch.float16)
INT64_MAX = 2**63 - 1


def check_tensor(name: str, tensor: Any, device: torch.device | None = None) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, but is a {type(tensor).__name__}.")
    # Old compilers cannot trace hasattr. Compiled, a DTensor is refused by torch itself.
    if not torch.compiler.is_compiling() and hasattr(tensor, "placements"):
        raise TypeError(
            f"{name} is a DTensor, and this rank may hold only a part of it. Pass "
            f"{name}.full_tensor(), or give the sharded head to LinearCrossEntropyLoss."
        )
    if tensor.layout != torch.strided or tensor.is_nested:
        raise TypeError(f"{name} is sparse or nested. Pass a dense tensor.")
    if tensor.device.type == "meta":
        raise ValueError(
            f"{name} is on the meta device, so it has no storage. Materialise it first."
        )
    if device is not None and tensor.device != device:
        raise ValueError(
            f"{name} is on {tensor.device}, but input is on {device}. Move them to one device."
        )
    check_no_tangent(name, tensor)


def check_no_tangent(name: str, tensor: Tensor) -> None:
    if torch_private.has_tangent(tensor):
        raise NotImplementedError(
            f"{name} has a forward-mode tangent, which suregrad does not support. Use backward."
        )


def check_floats(name: str, tensor: Any, device: torch.device | None = None) -> None:
    check_tensor(name, tensor, device)
    if tensor.dtype not in FLOATS:
        raise TypeError(
            f"{name} has dtype {tensor.dtype}, but must be float32, bfloat16, float16 or float64."
        )


def check_limit(name: str, size: int, limit: int = MAX_SIZE) -> None:
    # A comparison would constrain the dynamic shapes of compiled code. Its operators check instead.
    if not torch.compiler.is_compiling() and size > limit:
        raise ValueError(f"{name} is {size}, but the limit is {limit}.")


def active_autocast(kind: str) -> torch.dtype | None:
    # Old compilers cannot trace is_autocast_available, so the usual devices do without it.
    available = kind in ("cpu", "cuda") or torch.amp.is_autocast_available(kind)
    return torch.get_autocast_dtype(kind) if available and torch.is_autocast_enabled(kind) else None


def is_number(value: Any) -> bool:
    if isinstance(value, (int, float)):
        return not isinstance(value, bool)
    return isinstance(value, numbers.Real)


def number(name: str, value: Any, low: float, high: float, rule: str) -> float:
    if not is_number(value) or not low <= value <= high:
        raise ValueError(f"{name} is {value!r}, but must be {rule}.")
    return float(value)


def integer(name: str, value: Any, low: int, rule: str) -> int:
    if not is_number(value) or not low <= value <= INT64_MAX or value != int(value):
        raise ValueError(f"{name} is {value!r}, but must be {rule}.")
    return int(value)
