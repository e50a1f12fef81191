"""Checks on arguments that need no tensor's data. torch.compile traces all of this."""

import numbers
from typing import Any

import torch
from torch import Tensor

from suregrad import torch_private
from suregrad.backends.library import MAX_DIMS, MAX_SIZE

FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
DEFAULT_BUDGET = 256 << 20
_FLOAT32_MAX = 3.4028234e38
_INT64_MAX = 2**63 - 1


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
    # A comparison would constrain the dynamic shapes of compiled code.
    if not torch.compiler.is_compiling() and size > limit:
        raise ValueError(f"{name} is {size}, but the limit is {limit}.")


def check_constant(name: str, tensor: Tensor) -> None:
    if tensor.requires_grad and torch.is_grad_enabled():
        raise NotImplementedError(
            f"{name} requires grad, but the loss gives it no gradient. Pass {name}.detach(), or "
            'use reduction="none" and apply it yourself.'
        )


def check_per_entry(name: str, tensor: Any, vocab: int, device: torch.device) -> None:
    check_floats(name, tensor, device)
    if tensor.ndim != 1 or tensor.shape[0] != vocab:
        raise ValueError(
            f"{name} has shape {tuple(tensor.shape)}, but must have shape ({vocab},): one value "
            "for each entry of the vocabulary."
        )


def check_head(input: Tensor, linear_weight: Tensor, linear_bias: Tensor | None) -> None:
    check_floats("input", input)
    check_floats("linear_weight", linear_weight, input.device)
    if linear_weight.numel() == 0:
        raise ValueError(
            f"linear_weight has shape {tuple(linear_weight.shape)}, so it has no storage. If "
            "ZeRO-3 or FSDP has sharded it, gather it around the loss."
        )
    if input.ndim < 1 or linear_weight.ndim != 2 or input.shape[-1] != linear_weight.shape[1]:
        raise ValueError(
            f"input has shape {tuple(input.shape)} and linear_weight {tuple(linear_weight.shape)}, "
            "but they must be [..., D] and [V, D], as for torch.nn.functional.linear."
        )
    check_limit("The vocabulary's size", linear_weight.shape[0])
    check_limit("The hidden size", linear_weight.shape[1])
    if linear_bias is not None:
        check_per_entry("linear_bias", linear_bias, linear_weight.shape[0], input.device)


def active_autocast(kind: str) -> torch.dtype | None:
    # Old compilers cannot trace is_autocast_available, so the usual devices do without it.
    available = kind in ("cpu", "cuda") or torch.amp.is_autocast_available(kind)
    return torch.get_autocast_dtype(kind) if available and torch.is_autocast_enabled(kind) else None


def autocast_dtype(
    input: Tensor, linear_weight: Tensor, linear_bias: Tensor | None
) -> torch.dtype | None:
    """What autocast rounds the operands to. Raises unless they then have one dtype."""
    round_to = active_autocast(input.device.type)
    if input.dtype == torch.float64 or round_to not in (torch.bfloat16, torch.float16):
        round_to = None
    for name, tensor in (("linear_weight", linear_weight), ("linear_bias", linear_bias)):
        if tensor is None or tensor.dtype == input.dtype:
            continue
        if round_to is None or tensor.dtype == torch.float64:
            raise TypeError(
                f"{name} has dtype {tensor.dtype}, but input has {input.dtype}. Cast one of them, "
                "or use torch.autocast."
            )
    return round_to


def check_target(
    target: Any, shape: tuple[int, ...], logits_shape: tuple[int, ...], device: torch.device
) -> None:
    check_tensor("target", target, device)
    if target.is_floating_point() and tuple(target.shape) == logits_shape:
        raise NotImplementedError(
            "target holds class probabilities, which suregrad does not support. Pass class "
            "indices, or use torch.nn.functional.cross_entropy."
        )
    if target.is_floating_point() or target.is_complex() or target.dtype == torch.bool:
        raise TypeError(
            f"target has dtype {target.dtype}, but must hold integer labels. Pass target.long()."
        )
    if tuple(target.shape) != shape:
        raise ValueError(
            f"target has shape {tuple(target.shape)}, but input calls for {shape}: one label for "
            "each token."
        )
    check_limit("The number of tokens", target.numel())


def check_target_of(hidden: Tensor, vocab: int, target: Any) -> None:
    """One label for each of the hidden states."""
    leading = tuple(hidden.shape[:-1])
    check_target(target, leading, (*leading, vocab), hidden.device)


def check_logits(input: Tensor, target: Tensor) -> Tensor:
    """Checks the shapes of F.cross_entropy, and returns the target with one label a token."""
    check_floats("input", input)
    if input.ndim == 0 or input.shape[min(1, input.ndim - 1)] == 0:
        raise ValueError(
            f"input has shape {tuple(input.shape)}, but must be [C], [N, C] or [N, C, d1, ...] "
            "with at least one class."
        )
    check_limit("The number of classes", input.shape[min(1, input.ndim - 1)])
    check_tensor("target", target, input.device)
    if input.ndim == 1 and target.shape == (1,) and not target.is_floating_point():
        target = target[0]
    shape = (input.shape[0], *input.shape[2:]) if input.ndim > 1 else ()
    check_target(target, shape, tuple(input.shape), input.device)
    return target


def within_dimension_limit(input: Tensor) -> Tensor:
    """Backends count tokens in row-major order, so they need not see every leading dimension."""
    return input.flatten(0, -2) if input.ndim > MAX_DIMS else input


def check_token_weight(token_weight: Any, target: Tensor) -> None:
    check_tensor("token_weight", token_weight, target.device)
    if token_weight.is_complex():
        raise TypeError(f"token_weight has dtype {token_weight.dtype}, but must be real.")
    if token_weight.shape != target.shape:
        raise ValueError(
            f"token_weight has shape {tuple(token_weight.shape)}, but must have target's shape, "
            f"{tuple(target.shape)}."
        )
    check_constant("token_weight", token_weight)


def check_reduction(reduction: Any) -> None:
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f'reduction is {reduction!r}, but must be "mean", "sum" or "none".')


def divisor_tensor(divisor: Any, reduction: str) -> Tensor | None:
    """The divisor as a tensor, so that compiled code is not specialised on its value."""
    if divisor is None:
        return None
    if reduction != "mean":
        raise ValueError(
            f'divisor replaces the denominator of reduction="mean", but reduction is '
            f"{reduction!r}. Drop one of the two."
        )
    if isinstance(divisor, Tensor) and divisor.ndim == 0 and not divisor.is_complex():
        check_tensor("divisor", divisor)
        check_constant("divisor", divisor)
        return divisor
    if isinstance(divisor, Tensor):
        raise ValueError(
            f"divisor has shape {tuple(divisor.shape)} and dtype {divisor.dtype}, but must be a "
            "number or a real 0-d tensor."
        )
    if not _is_number(divisor):
        raise ValueError(f"divisor is {divisor!r}, but must be a number or a 0-d tensor.")
    return torch.ones((), dtype=torch.float64, device="cpu").mul(divisor)


def _is_number(value: Any) -> bool:
    if isinstance(value, (int, float)):
        return not isinstance(value, bool)
    return isinstance(value, numbers.Real)


def number(name: str, value: Any, low: float, high: float, rule: str) -> float:
    if not _is_number(value) or not low <= value <= high:
        raise ValueError(f"{name} is {value!r}, but must be {rule}.")
    return float(value)


def integer(name: str, value: Any, low: int, rule: str) -> int:
    if not _is_number(value) or not low <= value <= _INT64_MAX or value != int(value):
        raise ValueError(f"{name} is {value!r}, but must be {rule}.")
    return int(value)


def label_smoothing(value: Any) -> float:
    return number("label_smoothing", value, 0.0, 1.0, "a number from 0 to 1")


def z_loss(value: Any) -> float:
    return number("z_loss", value, 0.0, _FLOAT32_MAX, "a finite number, 0 or more")


def logit_scale(value: Any) -> float:
    return number("logit_scale", value, -_FLOAT32_MAX, _FLOAT32_MAX, "a finite number")


def softcap(value: Any) -> float:
    if value is None or (_is_number(value) and value == 0):
        return 0.0
    # Beyond these, logit / softcap would leave the range of float32.
    return number("softcap", value, 1e-20, 1e20, "a number from 1e-20 to 1e20, or None")


def ignore_index(value: Any) -> int:
    # None is the default of torch's own linear_cross_entropy, where it means -100.
    return -100 if value is None else integer("ignore_index", value, -_INT64_MAX - 1, "an integer")


def shift(value: Any, target: Tensor) -> int:
    checked = integer("shift", value, 0, "an integer, 0 or more")
    if checked and target.ndim == 0:
        raise ValueError(f"shift is {value}, but target is a single label. Pass a sequence.")
    return checked


def memory_budget(value: Any) -> int:
    if value is None:
        return DEFAULT_BUDGET
    return integer("memory_budget", value, -_INT64_MAX, "a whole number of bytes, or None")
