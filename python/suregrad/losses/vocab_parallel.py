"""The loss over a head whose vocabulary is split among ranks.

Each rank takes the statistics of a softmax over its own entries, and a few numbers a token join
them. Autograd carries the gradient back through that join, to the local backend's coefficients.

Whatever can fail on one rank alone comes before the join, inside an `Agreement`.
"""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from suregrad._core import torch_private
from suregrad.backends import devices
from suregrad.backends.audit import audited
from suregrad.backends.interface import Head, Stats, Wanted
from suregrad.distributed import world
from suregrad.losses import arguments, checks, loss_operator, stats_operator
from suregrad.losses.agreement import Agreement
from suregrad.losses.labels import CheckedLabels, LabelScan, Weighting, ordered_sum
from suregrad.losses.signatures import StatsOptions

_NO_ENTRY = 2**62
_MASK = 1e20  # a bias of this size masks its entry, and a logit scale may take it to infinity


class Shard(NamedTuple):
    """This rank's rows of the head, from `start` on."""

    weight: Tensor
    bias: Tensor | None
    start: int
    vocab: int
    group: Any
    sums_gradient: bool = True  # False leaves this rank's part of the hidden states' gradient


class _Summed(torch.autograd.Function):
    """An all-reduce in forward. Every rank then computes the same loss, so backward needs none."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, group: Any) -> Tensor:
        return world.reduced(values, group)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        return upstream, None


class _Shared(torch.autograd.Function):
    """An all-reduce in backward, for values that every rank has and uses for its own entries."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, group: Any) -> Tensor:
        ctx.group = group
        return values.view_as(values)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        return world.reduced(upstream, ctx.group), None


class _Lowered(torch.autograd.Function):
    """`bias - mask`, with 0 for an infinity less itself. Such an entry still gets its gradient."""

    @staticmethod
    def forward(ctx: Any, bias: Tensor, rounded: Tensor, mask: Tensor) -> Tensor:
        """`rounded` is the bias as autocast will round it. A `mask` of 0 changes nothing."""
        return torch.where(mask == 0, bias, (rounded - mask).masked_fill(rounded == mask, 0))

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        return upstream, None, None


def _unmasked(head: Head) -> tuple[Head, Tensor | None]:
    """A softmax over entries that are all masked is NaN. So a mask that they share is taken out.

    The second result is what to add to this rank's logits again: a 0-d tensor, or one a token.
    """
    bias = head.linear_bias
    if bias is None or head.softcap:
        return head, None
    rounded = bias.detach().to(head.round_to or bias.dtype).to(bias.dtype)
    least = rounded.gather(0, rounded.abs().argmin(0, keepdim=True))[0]
    mask = least.masked_fill(~(least.abs().to(head.result_dtype) > _MASK), 0)
    scale = head.logit_scale if head.token_scale is None else head.token_scale
    lowered = _Lowered.apply(bias, rounded, mask)
    return head._replace(linear_bias=lowered), mask.to(head.result_dtype) * scale


def _own_head(hidden: Tensor, shard: Shard, **options: Any) -> Head:
    """This rank's entries, and the hidden states as [tokens, D]."""
    checks.check_head(hidden, shard.weight, shard.bias)
    round_to = checks.autocast_dtype(hidden, shard.weight, shard.bias)
    if hidden.element_size() == 2:
        # The ranks' parts of its gradient may cancel, so they are summed before they are rounded.
        hidden, round_to = hidden.float(), round_to or hidden.dtype
    token_scale, scale = checks.scales(options.pop("logit_scale", 1.0), hidden)
    options["logit_scale"] = scale if token_scale is None else token_scale
    hidden = hidden.reshape(-1, hidden.shape[-1])
    hidden = _Shared.apply(hidden, shard.group) if shard.sums_gradient else hidden
    return arguments.head(hidden, shard.weight, shard.bias, None, round_to, **options)


def _agreed_tokens(
    agreement: Agreement, head: Head, scan: LabelScan, classes: Tensor | None, *options: Any
) -> CheckedLabels:
    scan.check_scale("logit_scale", head.token_scale)
    scales = None if head.token_scale is None else head.token_scale.masked_fill(scan.labels < 0, 0)
    needs = arguments.needs_of(head)
    form = head.input.shape[-1], head.input.dtype, head.round_to, needs[0], any(needs)
    options = (*options, *form, head.logit_scale, head.softcap)
    return agreement.checked_labels(scan, [classes, scales], options)


def _top_logits(head: Head, argmax: Tensor) -> Tensor:
    """Each token's largest logit on this rank, before any softcap."""

    def operand(tensor: Tensor) -> Tensor:
        return tensor.to(head.round_to or tensor.dtype).to(head.result_dtype)

    assert head.linear_weight is not None
    with torch.no_grad(), torch_private.autocast_off():
        best = argmax.clamp(min=0)
        top = (operand(head.input) * operand(head.linear_weight[best])).sum(-1)
        if head.linear_bias is not None:
            top += operand(head.linear_bias[best])
        return top * (head.logit_scale if head.token_scale is None else head.token_scale)


def _local_stats(
    head: Head, shard: Shard, tokens: CheckedLabels, wanted: Wanted
) -> tuple[Stats, Tensor | None]:
    """The statistics of a softmax over this rank's entries, and for an argmax its top logits.

    A label that belongs to another rank is replaced by this rank's first entry.
    """
    labels, (unmasked, offset) = tokens.labels, _unmasked(head)
    entries = labels - shard.start
    own = torch.where((entries >= 0) & (entries < len(shard.weight)), entries, labels.clamp(max=0))
    given = StatsOptions(own, -1, 0, *wanted, arguments.needs_of(head), False, tokens.live)
    found = stats_operator.compute(unmasked, given)
    # Backward never waits for the device, so it votes only in a group that can use the CPU.
    if devices.is_cpu(world.device_for(shard.group, torch.device("cpu"))):
        together = functools.partial(world.raising_together, shard.group)
        stats_operator.run_backward_within(found, together)
    logsumexp = found.logsumexp
    if offset is not None:
        logsumexp = logsumexp + offset.expand_as(labels).masked_fill(labels < 0, 0)
    top = _top_logits(head, found.argmax) if wanted.argmax else None
    return Stats(-found.logprob, logsumexp, found.smooth, found.entropy, found.argmax), top


def _joined_stats(
    local: Stats,
    top: Tensor | None,
    shard: Shard,
    labels: Tensor,
    classes: Tensor | None,
    wanted: Wanted,
) -> Stats:
    """The statistics over the whole vocabulary, [tokens] each. An ignored token's are arbitrary."""
    entries = slice(shard.start, shard.start + len(shard.weight))
    own_classes = None if classes is None else classes[entries]
    mine = (labels >= entries.start) & (labels < entries.stop)
    own_peaks = [local.logsumexp] if top is None else [local.logsumexp, top]
    peaks = world.reduced(torch.stack(own_peaks), shard.group, "MAX")
    gap = local.logsumexp - peaks[0]
    sum_exp = gap.exp()
    # The label's rank is kept out of the sum. A confident token's loss is then log1p of the other
    # ranks' sum, and not the difference of two nearly equal logarithms.
    parts = [sum_exp * ~mine, gap.masked_fill(~mine, 0), local.nll.masked_fill(~mine, 0)]
    if wanted.smooth and local.smooth is not None:
        own_total = len(shard.weight) if own_classes is None else own_classes.sum(dtype=gap.dtype)
        parts.append(local.smooth - gap * own_total)
    if wanted.entropy and local.entropy is not None:
        parts.append(sum_exp * (local.entropy - gap.masked_fill(sum_exp == 0, 0)))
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
    if top is not None and local.argmax is not None:
        claims = (local.argmax + shard.start).masked_fill(top < peaks[1], _NO_ENTRY)
        argmax = world.reduced(claims, shard.group, "MIN").masked_fill(labels < 0, -1)
    nll = own_nll + F.softplus(odds, threshold=40)
    return Stats(nll, peaks[0] + log_total, smooth, entropy, argmax)


@audited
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
    """No argument is a DTensor. The result is the same on every rank."""
    agreement = Agreement(shard.group, shard.weight.device)
    with agreement.reached():
        head = _own_head(hidden, shard, **head_options)
        if checks.holds_probabilities(target, (*hidden.shape[:-1], shard.vocab), hidden.device):
            raise NotImplementedError(
                "target holds class probabilities, which a vocabulary-parallel head does not take. "
                "Pass linear_weight.full_tensor(), or class indices."
            )
        checks.check_target_of(hidden, target)
        weighting = arguments.weighting(
            hidden, shard.vocab, target, reduction, weight, token_weight, divisor
        )
        if weight is not None:
            head = head._replace(class_weight=weight[shard.start :][: len(shard.weight)])
        smoothing, z_loss = checks.label_smoothing(label_smoothing), checks.z_loss(z_loss)
        ignored, shift = checks.ignore_index(ignore_index), checks.shift(shift, target)
        scan = LabelScan(target, shard.vocab, ignored, shift, weighting)
        options = shard.vocab, reduction, smoothing, z_loss
        tokens = _agreed_tokens(agreement, head, scan, weight, *options)
        wanted = Wanted(smooth=smoothing > 0)
        local = _local_stats(head, shard, tokens, wanted)
    stats = _joined_stats(*local, shard, tokens.labels, weight, wanted)
    factors = loss_operator.coefficients_of(
        tokens.factor, tokens.label_factor, shard.vocab, smoothing, z_loss
    )
    losses = loss_operator.token_losses(stats, factors).masked_fill(tokens.labels < 0, 0)
    return losses.view(target.shape) if reduction == "none" else ordered_sum(losses)


@audited
def token_stats(
    hidden: Tensor,
    shard: Shard,
    target: Tensor,
    *,
    ignore_index: int | None,
    shift: int,
    **head_options: Any,
) -> list[Any]:
    agreement = Agreement(shard.group, shard.weight.device)
    wanted = Wanted(entropy=True, argmax=True)
    with agreement.reached():
        head = _own_head(hidden, shard, **head_options)
        checks.check_target_of(hidden, target)
        ignore_index, shift = checks.ignore_index(ignore_index), checks.shift(shift, target)
        scan = LabelScan(target, shard.vocab, ignore_index, shift, Weighting(torch.float32))
        tokens = _agreed_tokens(agreement, head, scan, None, shard.vocab)
        local = _local_stats(head, shard, tokens, wanted)
    found, ignored = _joined_stats(*local, shard, tokens.labels, None, wanted), tokens.labels < 0
    # The factor is 1, unless a bad label in a CUDA graph has made it NaN.
    floats: list[Any] = [-found.nll, found.entropy, found.logsumexp]
    results: list[Any] = [(each * tokens.factor).masked_fill(ignored, 0) for each in floats]
    results.append(found.argmax)
    return [each.view(target.shape) for each in results]
