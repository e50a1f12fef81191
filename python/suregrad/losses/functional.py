"""The loss functions that users call."""

import torch
from torch import Tensor

from suregrad import backends
from suregrad.backends.library import MAX_DIMS
from suregrad.losses import checks, loss_operator, schedule  # noqa: F401  (registers the operator)


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int | None = -100,
    label_smoothing: float = 0.0,
    token_weight: Tensor | None = None,
    divisor: float | Tensor | None = None,
    shift: int = 0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    memory_budget: int | None = None,
    backend: str = "auto",
) -> Tensor:
    """The cross-entropy of ``F.linear(input, linear_weight, linear_bias)``, without the logits."""
    checks.check_head(input, linear_weight, linear_bias)
    round_to = checks.autocast_dtype(input, linear_weight, linear_bias)
    vocab = linear_weight.shape[0]
    leading = tuple(input.shape[:-1])
    checks.check_target(target, leading, (*leading, vocab), input.device)
    if weight is not None:
        checks.check_per_entry("weight", weight, vocab, input.device)
        checks.check_constant("weight", weight)
    if token_weight is not None:
        checks.check_token_weight(token_weight, target)
    checks.check_reduction(reduction)
    backend = backends.resolve(backend, input.device, input.dtype)
    softcap = checks.softcap(softcap)
    budget = checks.memory_budget(memory_budget)
    needs = schedule.needs_of(input, linear_weight, linear_bias)
    plan = schedule.choose(
        needs=needs,
        scalar_loss=reduction != "none",
        tokens=target.numel(),
        linear_weight=linear_weight,
        linear_bias=linear_bias,
        logit_bytes=backends.kept_logit_bytes(backend, round_to or input.dtype, softcap),
        memory_budget=budget,
    )
    if input.ndim > MAX_DIMS:
        input = input.flatten(0, -2)
    loss: Tensor = torch.ops.suregrad.loss(
        input, linear_weight, linear_bias, weight, checks.logit_scale(logit_scale), softcap, round_to, budget, backend,
        target, token_weight, checks.divisor_tensor(divisor, reduction), reduction, checks.ignore_index(ignore_index),
        checks.shift(shift, target), checks.label_smoothing(label_smoothing), checks.z_loss(z_loss), needs, plan,
    )[0]
    return loss
