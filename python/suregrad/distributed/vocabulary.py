"""The loss over a head whose vocabulary is split among ranks.

Each rank takes the statistics of a softmax over its own entries, and a few numbers a token join
them. Autograd carries the gradient back through that join, to the local backend's coefficients.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch import distributed as dist
from torch.nn import functional as F

from suregrad import torch_private
from suregrad.backends.interface import Stats, Wanted
from suregrad.distributed import world
from suregrad.losses import checks, loss_operator, operands, schedule, stats_operator
from suregrad.losses.labels import Tokens, Weighting, ordered_sum, select_tokens

_NO_ENTRY = 2**62


class Shard(NamedTuple):
    """This rank's rows of the head, from `start` on."""

    weight: Tensor
    bias: Tensor | None
    start: int
    vocab: int
    group: Any
    sums_gradient: bool = True  # False leaves this rank's part of the hidden states' gradient


class _Summed(torch.autograd.Function):
    """Every rank goes on with the same sum, so each one's upstream gradient is the whole."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, group: Any) -> Tensor:
        return world.reduced(values, group)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        return upstream, None


class _Shared(torch.autograd.Function):
    """Every rank uses these values, so their gradient is the sum of all ranks'."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, group: Any) -> Tensor:
        ctx.group = group
        return values.view_as(values)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        return world.reduced(upstream, ctx.group), None


def _agreed_tokens(
    shard: Shard, target: Tensor, ignore_index: int | None, shift: int, weighting: Weighting
) -> Tokens:
    """Raises on every rank if the labels are bad on one, or are not the same on all."""
    tokens, failure, facts = None, None, target.new_zeros(2, dtype=torch.int64)
    try:
        ignored, shift = checks.ignore_index(ignore_index), checks.shift(shift, target)
        tokens = select_tokens(target, shard.vocab, ignored, shift, weighting)
        places = torch.arange(1, target.numel() + 1, device=target.device)
        facts[0], facts[1] = target.numel(), (tokens.labels * places).sum()
    except (IndexError, ValueError) as error:
        failure = error
    failed = facts.new_tensor([-1 if failure is None else dist.get_rank()])
    rank, *ends = world.reduced(torch.cat([failed, facts, -facts]), shard.group, "MAX").tolist()
    if failure is not None:
        raise failure
    if tokens is None or rank >= 0:
        raise IndexError(f"Rank {rank} has a bad label or token weight. Its error says which.")
    if ends[:2] != [-each for each in ends[2:]]:
        raise ValueError(
            "The ranks that share the vocabulary have different labels. Give each the whole "
            "target, and pass sequence-parallel hidden states as a DTensor."
        )
    return tokens


def _local_stats(
    hidden: Tensor,
    shard: Shard,
    labels: Tensor,
    classes: Tensor | None,
    wanted: Wanted,
    **options: Any,
) -> tuple[Stats, Tensor]:
    """And each token's largest logit. A label of another rank is replaced by the first entry."""
    checks.check_head(hidden, shard.weight, shard.bias)
    round_to = checks.autocast_dtype(hidden, shard.weight, shard.bias)
    if hidden.element_size() == 2:
        # The ranks' parts of its gradient may cancel, so they are summed before they are rounded.
        hidden, round_to = hidden.float(), round_to or hidden.dtype
    hidden = hidden.reshape(-1, hidden.shape[-1])
    hidden = _Shared.apply(hidden, shard.group) if shard.sums_gradient else hidden
    head = operands.head((hidden, shard.weight, shard.bias), classes, round_to, **options)
    offsets = labels - shard.start
    own = torch.where((offsets >= 0) & (offsets < len(shard.weight)), offsets, labels.clamp(max=0))
    given = stats_operator.Options(own, -1, 0, any(schedule.needs_of(head)), wanted.smooth)
    logprob, entropy, logsumexp, argmax, smooth = stats_operator.compute(head, given)
    top = torch.zeros_like(logprob)
    if wanted.argmax:
        with torch.no_grad(), torch_private.autocast_off():
            best = argmax.clamp(min=0)
            rows, bias = shard.weight[best], None if shard.bias is None else shard.bias[best]
            x, w, b = (
                0 if t is None else t.to(round_to or t.dtype).to(top.dtype)
                for t in (hidden, rows, bias)
            )
            top = ((x * w).sum(-1) + b) * head.logit_scale  # type: ignore[union-attr]
    return Stats(-logprob, logsumexp, smooth, entropy, argmax), top


def _joined_stats(
    hidden: Tensor,
    shard: Shard,
    labels: Tensor,
    classes: Tensor | None,
    wanted: Wanted,
    **options: Any,
) -> Stats:
    """What they hold for an ignored token means nothing."""
    entries = slice(shard.start, shard.start + len(shard.weight))
    own_classes = None if classes is None else classes[entries]
    local, top = _local_stats(hidden, shard, labels, own_classes, wanted, **options)
    mine = (labels >= entries.start) & (labels < entries.stop)
    own_peaks = [local.logsumexp, top] if wanted.argmax else [local.logsumexp]
    peaks = world.reduced(torch.stack(own_peaks), shard.group, "MAX")
    gap = local.logsumexp - peaks[0]
    mass = gap.exp()
    # The label's shard is kept apart, so that a confident token's loss is no difference of logs.
    parts = [mass * ~mine, gap * mine, local.nll.masked_fill(~mine, 0)]
    if wanted.smooth and local.smooth is not None:
        own_total = len(shard.weight) if own_classes is None else own_classes.sum(dtype=gap.dtype)
        parts.append(local.smooth - gap * own_total)
    if wanted.entropy and local.entropy is not None:
        parts.append(mass * (local.entropy - gap))
    others, own_gap, own_nll, *rest = _Summed.apply(torch.stack(parts), shard.group)
    odds = others.clamp(min=torch.finfo(others.dtype).tiny).log() - own_gap
    total = others + own_gap.exp()
    log_total = total.log()
    smooth = entropy = argmax = None
    if wanted.smooth:
        class_total = shard.vocab if classes is None else classes.sum(dtype=gap.dtype)
        smooth = rest[0] + log_total * class_total
    if wanted.entropy:
        entropy = rest[-1] / total + log_total
    if wanted.argmax and local.argmax is not None:
        claims = (local.argmax + shard.start).masked_fill(top < peaks[1], _NO_ENTRY)
        argmax = world.reduced(claims, shard.group, "MIN").masked_fill(labels < 0, -1)
    nll = own_nll + F.softplus(odds, threshold=40)
    return Stats(nll, peaks[0] + log_total, smooth, entropy, argmax)


def cross_entropy(
    hidden: Tensor,
    shard: Shard,
    target: Tensor,
    *,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int | None = -100,
    label_smoothing: float = 0.0,
    token_weight: Tensor | None = None,
    divisor: float | Tensor | None = None,
    shift: int = 0,
    z_loss: float = 0.0,
    **head_options: Any,
) -> Tensor:
    """All tensors are plain. The result is the same on every rank."""
    checks.check_target_of(hidden, shard.vocab, target)
    weighting = operands.weighting(
        hidden, shard.vocab, target, reduction, weight, token_weight, divisor
    )
    smoothing, z_loss = checks.label_smoothing(label_smoothing), checks.z_loss(z_loss)
    tokens = _agreed_tokens(shard, target, ignore_index, shift, weighting)
    stats = _joined_stats(
        hidden, shard, tokens.labels, weight, Wanted(smooth=smoothing > 0), **head_options
    )
    factors = loss_operator.coefficients_of(
        tokens.factor, tokens.label_factor, shard.vocab, smoothing, z_loss
    )
    losses = loss_operator.token_losses(stats, factors).masked_fill(tokens.labels < 0, 0)
    return losses.view(target.shape) if reduction == "none" else ordered_sum(losses)


def token_stats(
    hidden: Tensor,
    shard: Shard,
    target: Tensor,
    *,
    ignore_index: int | None,
    shift: int,
    **head_options: Any,
) -> list[Any]:
    checks.check_target_of(hidden, shard.vocab, target)
    tokens = _agreed_tokens(shard, target, ignore_index, shift, Weighting(torch.float32))
    wanted, ignored = Wanted(entropy=True, argmax=True), tokens.labels < 0
    found = _joined_stats(hidden, shard, tokens.labels, None, wanted, **head_options)
    floats: list[Any] = [-found.nll, found.entropy, found.logsumexp]
    results: list[Any] = [*(each.masked_fill(ignored, 0) for each in floats), found.argmax]
    return [each.view(target.shape) for each in results]
