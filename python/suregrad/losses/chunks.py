"""Computes over tokens a chunk at a time, for heads that the fused kernels cannot take."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from suregrad.losses import checks
from suregrad.losses.functional import cross_entropy
from suregrad.losses.labels import Weighting, ordered_sum, select_tokens

# Takes a chunk's tokens and stand-ins for the operands. Its result has a row for each token.
ChunkFunction = Callable[[slice, Sequence[Tensor]], Tensor]

# A chunk's logits, their gradient, and two temporaries of the head's, in float32.
_BYTES_PER_LOGIT = 16


def chunks_within(memory_budget: int | None, tokens: int, vocab: int) -> list[slice]:
    """At least one, so that a result over no token is still connected to the graph."""
    budget, least = checks.memory_budget(memory_budget), _BYTES_PER_LOGIT * max(vocab, 1)
    if budget < least:
        raise ValueError(
            f"memory_budget is {budget} bytes, and the least that would do is {least}."
        )
    size = budget // least
    return [slice(start, start + size) for start in range(0, max(tokens, 1), size)]


class GradientSums:
    """Adds up the gradients of chunks, in float32 at least."""

    def __init__(self, operands: Sequence[Tensor], needs: Sequence[bool]) -> None:
        self.stand_ins = [
            x.detach().requires_grad_(n) for x, n in zip(operands, needs, strict=True)
        ]
        self.sums: list[Tensor | None] = [None] * len(operands)

    def add(self, result: Tensor, upstream: Tensor | None) -> None:
        places = [at for at, x in enumerate(self.stand_ins) if x.requires_grad]
        if not places or not result.requires_grad:
            return
        wanted = [self.stand_ins[at] for at in places]
        found = torch.autograd.grad(result, wanted, upstream, allow_unused=True)
        for at, gradient in zip(places, found, strict=True):
            if gradient is not None and (total := self.sums[at]) is not None:
                total.add_(gradient)
            elif gradient is not None:
                wide = torch.promote_types(gradient.dtype, torch.float32)
                self.sums[at] = gradient.to(wide, memory_format=torch.contiguous_format, copy=True)


def gradients_by_chunks(
    function: ChunkFunction,
    chunks: Sequence[slice],
    operands: Sequence[Tensor],
    needs: Sequence[bool],
    upstream: Tensor,
) -> list[Tensor | None]:
    """Autograd rounds each to its operand's dtype."""
    found = GradientSums(operands, needs)
    for chunk in chunks:
        with torch.enable_grad():
            result = function(chunk, found.stand_ins)
        found.add(result, upstream[chunk])
    return found.sums


class _ByChunks(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, function: ChunkFunction, chunks: list[slice], *operands: Tensor
    ) -> Tensor:
        ctx.work = function, chunks
        ctx.save_for_backward(*operands)
        stand_ins = [each.detach() for each in operands]
        return torch.cat([function(chunk, stand_ins) for chunk in chunks])

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        function, chunks = ctx.work
        needs = ctx.needs_input_grad[2:]
        return (
            None,
            None,
            *gradients_by_chunks(function, chunks, ctx.saved_tensors, needs, upstream),
        )


def by_chunks(function: ChunkFunction, chunks: list[slice], operands: Sequence[Tensor]) -> Tensor:
    """Joins the chunks' results. Backward computes each chunk again, so none is kept."""
    result: Tensor = _ByChunks.apply(function, chunks, *operands)
    return result


def cross_entropy_by_chunks(
    logits_of: Callable[[Tensor, Sequence[Tensor]], Tensor],
    operands: Sequence[Tensor],
    vocab: int,
    target: Tensor,
    *,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int | None = -100,
    token_weight: Tensor | None = None,
    divisor: float | Tensor | None = None,
    shift: int = 0,
    memory_budget: int | None = None,
    **options: Any,
) -> Tensor:
    """`logits_of` takes the flat positions of live tokens. The rest is `linear_cross_entropy`'s."""
    checks.check_reduction(reduction)
    if token_weight is not None:
        checks.check_token_weight(token_weight, target)
    if weight is not None:
        checks.check_per_entry("weight", weight, vocab, target.device)
    dtype = torch.promote_types(operands[0].dtype, torch.float32)
    given = checks.divisor_tensor(divisor, reduction)
    weighting = Weighting(dtype, reduction == "mean", weight, token_weight, given)
    ignored, shift = checks.ignore_index(ignore_index), checks.shift(shift, target)
    tokens = select_tokens(target, vocab, ignored, shift, weighting)
    live = (tokens.labels >= 0).nonzero()[:, 0]

    def score(chunk: slice, stand_ins: Sequence[Tensor]) -> Tensor:
        logits, labels = logits_of(live[chunk], stand_ins), tokens.labels[live[chunk]]
        return cross_entropy(logits, labels, weight, reduction="none", **options)

    chunks = chunks_within(memory_budget, tokens.live, vocab)
    losses = by_chunks(score, chunks, operands) * tokens.factor[live]
    if reduction != "none":
        return ordered_sum(losses)
    return losses.new_zeros(target.numel()).index_copy(0, live, losses).view(target.shape)
