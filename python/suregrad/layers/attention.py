"""Scaled dot-product attention without dropout."""

from typing import Any

import torch
from torch import Tensor

from suregrad.layers import again, known_answers, operators


def formula(
    query: Tensor, key: Tensor, value: Tensor, mask: Any, scale: float, causal: bool
) -> Tensor:
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    scores = scale * query @ key.mT + (0 if mask is None else mask)
    if causal:
        scores = scores + scores.new_full(scores.shape[2:], -torch.inf).triu(1)
    unseeing = (scores == -torch.inf).all(-1, keepdim=True)
    return scores.masked_fill(unseeing, 0).softmax(-1).masked_fill(unseeing, 0) @ value


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *call: Any) -> Tensor:
        output, statistics = operators.attention(*call)
        ctx.save_for_backward(*call[:4], output, statistics)
        ctx.options = call[4:]
        return output

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        *tensors, output, statistics = ctx.saved_tensors
        if again.is_needed(upstream):
            needs = ctx.needs_input_grad[:4]
            found = again.gradients(lambda *x: formula(*x, *ctx.options), tensors, needs, upstream)
            return *found, None, None
        call = *tensors, *ctx.options, output, statistics, upstream
        return *operators.attention_gradients(*call), None, None, None


def attention(call: operators.Attention) -> Tensor:
    """The mask is added to the scores. It broadcasts to them, and gets no gradient."""
    known_answers.ensure(call.query.dtype)
    if call.mask is not None:
        call = call._replace(mask=call.mask.expand(*call.query.shape[:3], call.key.shape[2]))
    return _Attention.apply(*call)  # type: ignore[no-any-return]
