"""torch's heads with extra dimensions, [V, d1, ..., dK, D]: one head a position in those."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from suregrad._core import argument_checks, torch_private
from suregrad.backends import devices
from suregrad.backends.audit import audited
from suregrad.losses import arguments, checks
from suregrad.losses.labels import LabelScan

_LEAST_SHARE_OF_BUDGET = 1 << 20


def _check_shapes(input: Tensor, linear_weight: Tensor, linear_bias: Tensor | None) -> None:
    if linear_weight.numel() == 0 or input.shape[-1:] != linear_weight.shape[-1:]:
        raise ValueError(
            f"input has shape {tuple(input.shape)} and linear_weight {tuple(linear_weight.shape)}, "
            "but they must be [..., D] and [V, D], or [V, d1, ..., D] with no size of 0."
        )
    if linear_bias is not None:
        argument_checks.check_floats("linear_bias", linear_bias, input.device)
        if linear_bias.shape != linear_weight.shape[:-1]:
            raise ValueError(
                f"linear_bias has shape {tuple(linear_bias.shape)}, but must have shape "
                f"{tuple(linear_weight.shape[:-1])}: linear_weight's, less its last dimension."
            )


@torch_private.graph_break
@audited
def cross_entropy(
    score: Callable[..., Tensor],
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None,
    reduction: str,
    token_weight: Tensor | None,
    divisor: float | Tensor | None,
    logit_scale: float | Tensor,
    memory_budget: int | None,
    **options: Any,
) -> Tensor:
    """`score` is the loss of one [V, D] head. The other arguments are `linear_cross_entropy`'s."""
    argument_checks.check_floats("input", input)
    argument_checks.check_floats("linear_weight", linear_weight, input.device)
    _check_shapes(input, linear_weight, linear_bias)
    if options["shift"]:
        raise ValueError(
            f"shift is {options['shift']!r}, but linear_weight has extra dimensions, so target's "
            "last one is not time. Shift input and target yourself."
        )
    leading, (vocab, *extra, width) = input.shape[:-1], linear_weight.shape
    shape, count = (*leading, *extra), torch.Size(extra).numel()
    if checks.holds_probabilities(target, (*leading, vocab, *extra), input.device):
        targets, labels = target.reshape(*leading, vocab, count), input.new_zeros(shape).long()
        classes, ignored = None, -1
    else:
        checks.check_target(target, shape, input.device)
        targets, labels = target.reshape(*leading, count), target
        classes, ignored = options["weight"], checks.ignore_index(options["ignore_index"])
    weighting = arguments.weighting(input, vocab, labels, reduction, classes, token_weight, divisor)
    checked, _ = LabelScan(labels, vocab, ignored, 0, weighting).read()

    round_to = checks.autocast_dtype(input, linear_weight, linear_bias)
    if input.element_size() == 2:  # so that the heads' parts of its gradient are summed in float32
        input, round_to = input.float(), round_to or input.dtype
    token_scale, scale = checks.scales(logit_scale, input.new_empty(()).expand(*shape, 1))
    budget = checks.memory_budget(memory_budget)
    budget = devices.default_budget(input.device) if budget is None else budget

    def of_each_head(tensor: Tensor | None, *front: int) -> Any:
        return [None] * count if tensor is None else tensor.reshape(*front, count).unbind(-1)

    losses = [
        score(
            (input, weight, bias),
            own_target,
            round_to,
            reduction="none" if reduction == "none" else "sum",
            token_weight=factor,
            logit_scale=scale if own_scale is None else own_scale,
            memory_budget=max(budget // count, min(budget, _LEAST_SHARE_OF_BUDGET)),
            **options,
        )
        for weight, bias, own_target, factor, own_scale in zip(
            linear_weight.reshape(vocab, count, width).unbind(1),
            of_each_head(linear_bias, vocab),
            targets.unbind(-1),
            of_each_head(checked.factor, *leading),
            of_each_head(token_scale, *leading),
            strict=True,
        )
    ]
    return torch.stack(losses, -1).view(shape) if reduction == "none" else torch.stack(losses).sum()
