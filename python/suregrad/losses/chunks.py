"""Computes over tokens a chunk at a time, for heads that the fused kernels cannot take."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from suregrad import torch_private
from suregrad.distributed import world
from suregrad.losses import checks, operands
from suregrad.losses.functional import cross_entropy
from suregrad.losses.labels import ordered_sum, select_tokens

# Takes a chunk's tokens, and stand-ins for the tensors that all chunks read.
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


class _Collector(torch.autograd.Function):
    """A float32 tensor that holds nothing. Autograd adds up the chunks' gradients at its node."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        dtype = torch.promote_types(tensor.dtype, torch.float32)
        if world.is_dtensor(tensor):
            return tensor.to(dtype, copy=True)
        return tensor.new_zeros((), dtype=dtype).expand(tensor.shape)

    @staticmethod
    def backward(ctx: Any, total: Tensor) -> Tensor:
        return total


class _StandIn(torch.autograd.Function):
    """A tensor's values for one chunk. Their gradient goes to its collector."""

    @staticmethod
    def forward(ctx: Any, collector: Tensor, values: list[Tensor]) -> Tensor:
        ctx.dtype = collector.dtype
        return values[0].detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient.to(ctx.dtype), None


def by_chunks(
    function: ChunkFunction,
    chunks: list[slice],
    shared: Sequence[Tensor],
    also_read: Sequence[Tensor | None] = (),
) -> list[Tensor]:
    """Each chunk's result. Backward computes one chunk at a time again, so none is kept.

    `also_read` holds what `function` reads besides the stand-ins, such as labels.
    """
    if not torch.is_grad_enabled():
        return [function(chunk, shared) for chunk in chunks]
    watched = [x for x in (*shared, *also_read) if x is not None]
    versions: list[int] = []  # filled after forward, so only backward compares them

    def run(chunk: slice, *collectors: Tensor | None) -> Tensor:
        for tensor, version in zip(watched, versions, strict=False):
            if torch_private.version(tensor) != version:
                raise RuntimeError(
                    f"A tensor of shape {list(tensor.shape)} that the loss read was changed in "
                    "place before backward, which reads it again. Change a copy of it instead."
                )
        pairs = zip(collectors, shared, strict=True)
        stand_ins = [x.detach() if c is None else _StandIn.apply(c, [x]) for c, x in pairs]
        return function(chunk, stand_ins)

    collectors = [_Collector.apply(x) if x.requires_grad else None for x in shared]
    results = [checkpoint(run, chunk, *collectors, use_reentrant=False) for chunk in chunks]
    versions += map(torch_private.version, watched)
    return results


def cross_entropy_by_chunks(
    logits_of: Callable[[Tensor, Sequence[Tensor]], Tensor],
    shared: Sequence[Tensor],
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
    weighting = operands.weighting(
        shared[0], vocab, target, reduction, weight, token_weight, divisor
    )
    ignored, shift = checks.ignore_index(ignore_index), checks.shift(shift, target)
    tokens = select_tokens(target, vocab, ignored, shift, weighting)
    live = (tokens.labels >= 0).nonzero()[:, 0]

    def score(chunk: slice, stand_ins: Sequence[Tensor]) -> Tensor:
        logits, labels = logits_of(live[chunk], stand_ins), tokens.labels[live[chunk]]
        return cross_entropy(logits, labels, weight, reduction="none", **options)

    chunks = chunks_within(memory_budget, tokens.live, vocab)
    parts = by_chunks(score, chunks, shared, [tokens.labels, weight])
    losses = torch.cat(parts) * tokens.factor[live]
    if reduction != "none":
        return ordered_sum(losses)
    return losses.new_zeros(target.numel()).index_copy(0, live, losses).view(target.shape)
