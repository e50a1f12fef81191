"""Turns the arguments that every loss takes into a checked `Head` and `Weighting`."""

import torch
from torch import Tensor

from suregrad import backends
from suregrad.backends.interface import Head
from suregrad.losses import checks
from suregrad.losses.labels import LargestLabel, Weighting


def head(
    input: Tensor,
    linear_weight: Tensor | None,
    linear_bias: Tensor | None,
    weight: Tensor | None,
    round_to: torch.dtype | None,
    *,
    logit_scale: float | Tensor = 1.0,
    softcap: float | None = None,
    memory_budget: int | None = None,
    backend: str = "auto",
) -> Head:
    made = Head(
        checks.within_dimension_limit(input),
        linear_weight,
        linear_bias,
        weight,
        *checks.scales(logit_scale, input),
        checks.softcap(softcap),
        round_to,
        checks.memory_budget(memory_budget),
        backends.resolve_for_losses(backend, input.device, input.dtype),
    )
    if weight is not None:
        vocab = input.shape[-1] if linear_weight is None else linear_weight.shape[0]
        checks.check_per_entry("weight", weight, vocab, input.device)
        checks.check_constant("weight", weight)
    return made


def needs_of(head: Head, *others: Tensor | None) -> list[bool]:
    """Which of the input, the weight, the bias and `others` want a gradient."""
    enabled = torch.is_grad_enabled()
    operands = head.input, head.linear_weight, head.linear_bias, *others
    return [enabled and x is not None and x.requires_grad for x in operands]


def weighting(
    hidden: Tensor,
    vocab: int,
    target: Tensor,
    reduction: str,
    weight: Tensor | None,
    token_weight: Tensor | None,
    divisor: float | Tensor | None,
) -> Weighting:
    """For the chunked and vocabulary-parallel losses, which reduce the tokens themselves."""
    checks.check_reduction(reduction)
    if token_weight is not None:
        checks.check_token_weight(token_weight, target)
    if weight is not None:
        checks.check_per_entry("weight", weight, vocab, target.device)
        checks.check_constant("weight", weight)
    LargestLabel.check(divisor, vocab)
    dtype = torch.promote_types(hidden.dtype, torch.float32)
    given = checks.divisor_tensor(divisor, reduction)
    return Weighting(dtype, reduction == "mean", weight, token_weight, given)
