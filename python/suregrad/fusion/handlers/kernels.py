"""Hands deferred logits to the fused kernels, where those can do the recorded arithmetic."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from suregrad.backends.interface import Wanted
from suregrad.fusion.epilogue import Epilogue
from suregrad.fusion.expression import Expression
from suregrad.fusion.head_call import Operands
from suregrad.losses import usage
from suregrad.losses.functional import chosen_token_stats
from suregrad.losses.signatures import StatsOutputs

NO_LABEL_IS_IGNORED = -(2**63)


def options_of(expr: Expression, epilogue: Epilogue | None) -> dict[str, Any] | None:
    """None if the kernels cannot compute these logits."""
    if not (options := epilogue and epilogue.kernel_options()) or not expr.vocab:
        return None
    settings = expr.settings
    return {**options, "memory_budget": settings.memory_budget, "backend": settings.backend}


def sharing_budget(expr: Expression, options: dict[str, Any]) -> dict[str, Any]:
    """For a result that is likely to meet the logits again, as in `z - z.logsumexp(-1, True)`.

    A kernel keeps logits for backward, up to its budget. The chunks that follow need room beside
    those. An accelerator's default stays as it is, because only that is planned again if it fails.
    """
    if options["memory_budget"] is None and expr.device.type != "cpu":
        return options
    hidden = expr.step.sources()[0].tensors()[0]
    enough = (4 << 20) + (10 << 10) * hidden.shape[-1]  # for any backend's smallest tile
    budget = expr.memory_budget
    return {**options, "memory_budget": max(budget // 4, min(budget, enough))}


@contextlib.contextmanager
def operands_of(expr: Expression) -> Iterator[Operands]:
    """Gives the head's operands for the expression's tokens, and restores the head's autocast."""
    (source,) = expr.step.sources()
    with expr.reading(), source.state.restored_for_reading(), usage.unnoted():
        hidden, weight, bias = Operands(*source.tensors())
        width = hidden.shape[-1]
        hidden = hidden.reshape(-1, width)  # [all the head's tokens, hidden]
        if not expr.rows_in_order:
            hidden = hidden.index_select(0, expr.rows.reshape(-1))  # [tokens, hidden]
        hidden = hidden.reshape(*expr.token_shape, width)
        yield Operands(hidden, weight, expr.added_bias if bias is None else bias)


def token_stats(
    expr: Expression, options: dict[str, Any], target: Tensor | None = None, **extra: bool
) -> StatsOutputs:
    """Without a target, the result's `logprob` means nothing. `extra` is as for `Wanted`.

    Label smoothing that is written by hand gathers from a log_softmax, and then sums it. So after
    a log_softmax that sum is computed too, and cached, and one pass serves both calls.
    """
    is_log_softmax = expr.epilogue is not None and expr.epilogue.log_softmax_scale is not None
    differentiable = torch.is_grad_enabled() and expr.differentiable
    if target is None and not extra and is_log_softmax and differentiable in expr.cached_stats:
        return expr.cached_stats[differentiable]  # type: ignore[no-any-return]
    live = expr.rows.numel() if target is None else None
    target = expr.rows.new_zeros(expr.token_shape) if target is None else target
    wanted = Wanted(smooth=is_log_softmax, **extra)
    with operands_of(expr) as operands:
        stats = chosen_token_stats(
            operands, target, wanted, ignore_index=NO_LABEL_IS_IGNORED, live=live, **options
        )
    if is_log_softmax:
        expr.cached_stats[differentiable] = stats
    return stats
