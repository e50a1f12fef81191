"""Checks the arguments that every kind of loss takes, and bundles them."""

import torch
from torch import Tensor

from suregrad import backends
from suregrad.losses import checks
from suregrad.losses.labels import LargestLabel, Weighting
from suregrad.losses.operators import Head


def head(
    operands: tuple[Tensor, Tensor | None, Tensor | None],
    weight: Tensor | None,
    round_to: torch.dtype | None,
    *,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    memory_budget: int | None = None,
    backend: str = "auto",
) -> Head:
    input, linear_weight, linear_bias = operands
    made = Head(
        checks.within_dimension_limit(input),
        linear_weight,
        linear_bias,
        weight,
        checks.logit_scale(logit_scale),
        checks.softcap(softcap),
        round_to,
        checks.memory_budget(memory_budget),
        backends.resolve(backend, input.device, input.dtype),
    )
    if weight is not None:
        vocab = input.shape[-1] if linear_weight is None else linear_weight.shape[0]
        checks.check_per_entry("weight", weight, vocab, input.device)
        checks.check_constant("weight", weight)
    return made


def weighting(
    hidden: Tensor,
    vocab: int,
    target: Tensor,
    reduction: str,
    weight: Tensor | None,
    token_weight: Tensor | None,
    divisor: float | Tensor | None,
) -> Weighting:
    """For a loss that is put together outside the operator."""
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
