"""Checks on a loss's arguments that need no tensor's data. torch.compile traces all of this."""

from typing import Any

import torch
from torch import Tensor

from suregrad._core.argument_checks import (
    INT64_MAX,
    active_autocast,
    check_floats,
    check_limit,
    check_tensor,
    integer,
    is_number,
    number,
)
from suregrad.backends.audit import audited
from suregrad.backends.library import MAX_DIMS

_FLOAT32_MAX = 3.4028234e38
_OPERANDS = "input", "linear_weight", "linear_bias"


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


def check_head(
    input: Tensor, weight: Tensor, bias: Tensor | None, names: tuple[str, str, str] = _OPERANDS
) -> None:
    input_name, weight_name, bias_name = names
    check_floats(input_name, input)
    check_floats(weight_name, weight, input.device)
    if weight.numel() == 0:
        raise ValueError(
            f"{weight_name} has shape {tuple(weight.shape)}, so it has no storage. If "
            "ZeRO-3 or FSDP has sharded it, gather it around the loss."
        )
    if input.ndim < 1 or weight.ndim != 2 or input.shape[-1] != weight.shape[1]:
        raise ValueError(
            f"{input_name} has shape {tuple(input.shape)} and {weight_name} {tuple(weight.shape)}, "
            "but they must be [..., D] and [V, D], as for torch.nn.functional.linear."
        )
    check_limit("The vocabulary's size", weight.shape[0])
    check_limit("The hidden size", weight.shape[1])
    if bias is not None:
        check_per_entry(bias_name, bias, weight.shape[0], input.device)


def autocast_dtype(
    input: Tensor, weight: Tensor, bias: Tensor | None, names: tuple[str, str, str] = _OPERANDS
) -> torch.dtype | None:
    """What autocast rounds the operands to. Raises unless they then have one dtype."""
    round_to = active_autocast(input.device.type)
    if input.dtype == torch.float64 or round_to not in (torch.bfloat16, torch.float16):
        round_to = None
    for name, tensor in ((names[1], weight), (names[2], bias)):
        if tensor is None or tensor.dtype == input.dtype:
            continue
        if round_to is None or tensor.dtype == torch.float64:
            raise TypeError(
                f"{name} has dtype {tensor.dtype}, but {names[0]} has {input.dtype}. Cast one of "
                "them, or use torch.autocast."
            )
    return round_to


def holds_probabilities(target: Any, logits_shape: tuple[int, ...], device: torch.device) -> bool:
    """As in torch, a floating target of the logits' shape does."""
    check_tensor("target", target, device)
    if not target.is_floating_point() or tuple(target.shape) != logits_shape:
        return False
    check_floats("target", target)
    return True


def check_target(target: Any, shape: tuple[int, ...], device: torch.device) -> None:
    check_tensor("target", target, device)
    if target.is_floating_point() or target.is_complex() or target.dtype == torch.bool:
        raise TypeError(
            f"target has dtype {target.dtype}, but must hold integer labels. Pass target.long(), "
            "or class probabilities in the logits' shape."
        )
    if tuple(target.shape) != shape:
        raise ValueError(
            f"target has shape {tuple(target.shape)}, but input calls for {shape}: one label for "
            "each token."
        )
    check_limit("The number of tokens", target.numel())


def check_target_of(hidden: Tensor, target: Any) -> None:
    """One label for each of the hidden states."""
    check_target(target, tuple(hidden.shape[:-1]), hidden.device)


def check_ids(ids: Any, hidden: Tensor) -> None:
    check_tensor("ids", ids, hidden.device)
    if ids.is_floating_point() or ids.is_complex() or ids.dtype == torch.bool:
        raise TypeError(f"ids has dtype {ids.dtype}, but must hold integers. Pass ids.long().")
    if ids.ndim != hidden.ndim or ids.shape[:-1] != hidden.shape[:-1]:
        raise ValueError(
            f"ids has shape {tuple(ids.shape)}, but must be [..., K] with input's leading "
            f"dimensions, {tuple(hidden.shape[:-1])}. For one id a position, pass ids[..., None]."
        )


def check_mask(mask: Any, hidden: Tensor) -> None:
    check_tensor("mask", mask, hidden.device)
    if mask.dtype != torch.bool:
        raise TypeError(f"mask has dtype {mask.dtype}, but must be boolean. Pass mask.bool().")
    if mask.shape != hidden.shape[:-1]:
        raise ValueError(
            f"mask has shape {tuple(mask.shape)}, but must have one value for each position, "
            f"{tuple(hidden.shape[:-1])}."
        )


def check_logits(input: Tensor, target: Tensor) -> Tensor:
    """Checks F.cross_entropy's shapes. Returns a label a token, or [..., C] probabilities."""
    check_floats("input", input)
    if input.ndim == 0 or input.shape[min(1, input.ndim - 1)] == 0:
        raise ValueError(
            f"input has shape {tuple(input.shape)}, but must be [C], [N, C] or [N, C, d1, ...] "
            "with at least one class."
        )
    check_limit("The number of classes", input.shape[min(1, input.ndim - 1)])
    if holds_probabilities(target, tuple(input.shape), input.device):
        return target.movedim(1, -1) if input.ndim > 2 else target
    if input.ndim == 1 and target.shape == (1,) and not target.is_floating_point():
        target = target[0]
    shape = (input.shape[0], *input.shape[2:]) if input.ndim > 1 else ()
    check_target(target, shape, input.device)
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
    if not is_number(divisor):
        raise ValueError(f"divisor is {divisor!r}, but must be a number or a 0-d tensor.")
    if torch.compiler.is_compiling():
        return torch.ones((), dtype=torch.float64, device="cpu").mul(divisor)
    return torch.tensor(divisor, dtype=torch.float64, device="cpu")


def label_smoothing(value: Any) -> float:
    return number("label_smoothing", value, 0.0, 1.0, "a number from 0 to 1")


def z_loss(value: Any) -> float:
    return number("z_loss", value, 0.0, _FLOAT32_MAX, "a finite number, 0 or more")


def logit_scale(value: Any, name: str = "logit_scale") -> float:
    return number(name, value, -_FLOAT32_MAX, _FLOAT32_MAX, "a finite number, or a tensor")


class _TrainedScaleError(NotImplementedError, ValueError):
    """Unsupported, like every option that requires grad. Release 0.1 raised ValueError for it."""


def scales(value: Any, hidden: Tensor, name: str = "logit_scale") -> tuple[Tensor | None, float]:
    """A logit scale as a Head has it: a flat one for each token, and one for all."""
    if not isinstance(value, Tensor):
        return None, logit_scale(value, name)
    check_tensor(name, value, hidden.device if value.ndim else None)
    if value.is_complex() or value.dtype == torch.bool:
        raise TypeError(f"{name} has dtype {value.dtype}, but must hold real numbers.")
    if value.requires_grad and torch.is_grad_enabled():
        raise _TrainedScaleError(
            f"{name} requires grad, but the loss gives it no gradient. Pass {name}.detach(), or "
            "multiply the hidden states by it yourself."
        )
    shape = tuple(hidden.shape[:-1])
    fits = value.ndim <= len(shape)
    for dim in range(-value.ndim if fits else 0, 0):
        fits = fits and value.shape[dim] in (1, shape[dim])
    if not fits:
        raise ValueError(
            f"{name} has shape {tuple(value.shape)}, but must broadcast to one value for each "
            f"position, {shape}. For one value a sequence, pass {name}[:, None]."
        )
    dtype = torch.promote_types(hidden.dtype, torch.float32)
    return _flat(value.detach(), hidden.device, dtype, shape), 1.0


@audited
def _flat(value: Tensor, device: torch.device, dtype: torch.dtype, shape: Any) -> Tensor:
    return value.to(device, dtype).expand(shape).reshape(-1).contiguous()


def softcap(value: Any, name: str = "softcap") -> float:
    if value is None or (is_number(value) and value == 0):
        return 0.0
    # Beyond these, logit / softcap would leave the range of float32.
    return number(name, value, 1e-20, 1e20, "a number from 1e-20 to 1e20, or None")


def ignore_index(value: Any) -> int:
    # None is the default of torch's own linear_cross_entropy, where it means -100.
    return -100 if value is None else integer("ignore_index", value, -INT64_MAX - 1, "an integer")


def check_no_ignore_index(value: Any) -> None:
    if ignore_index(value) >= 0:
        raise ValueError(
            f"ignore_index is {value}, but target holds class probabilities, which have no index "
            "to ignore. Leave it out, and give such positions a token_weight of 0."
        )


def shift(value: Any, target: Tensor) -> int:
    checked = integer("shift", value, 0, "an integer, 0 or more")
    if checked and target.ndim == 0:
        raise ValueError(f"shift is {value}, but target is a single label. Pass a sequence.")
    return checked


def memory_budget(value: Any) -> int | None:
    if value is None:
        return None
    return integer("memory_budget", value, -INT64_MAX, "a whole number of bytes, or None")
