"""The operator `suregrad::loss`: the cross-entropy as a weighted sum of a backend's statistics."""

import dataclasses
from typing import Any, NamedTuple

import torch
from torch import Tensor

from suregrad import torch_private
from suregrad.backends.interface import Coefficients, Gradients, Stats, Wanted
from suregrad.losses import operators, schedule
from suregrad.losses.labels import Weighting, ordered_sum, select_tokens
from suregrad.losses.operators import Head


class Options(NamedTuple):
    """The operator's arguments after its head."""

    target: Tensor
    token_weight: Tensor | None
    divisor: Tensor | None
    reduction: str
    ignore_index: int
    shift: int
    label_smoothing: float
    z_loss: float
    needs: list[bool]
    schedule: str


_SCHEMA = (
    "Tensor target, Tensor? token_weight, Tensor? divisor, str reduction, int ignore_index, "
    "int shift, float label_smoothing, float z_loss, bool[] needs, str schedule"
)


def coefficients_of(
    factor: Tensor, label_factor: Tensor, vocab: int, label_smoothing: float, z_loss: float
) -> Coefficients:
    return Coefficients(
        nll=label_factor * (1 - label_smoothing) if label_smoothing else label_factor,
        smooth=factor * (label_smoothing / vocab) if label_smoothing else None,
        logsumexp_squared=factor * z_loss if z_loss else None,
    )


def token_losses(stats: Stats, coefficients: Coefficients) -> Tensor:
    assert coefficients.nll is not None
    losses = coefficients.nll * stats.nll
    if coefficients.smooth is not None and stats.smooth is not None:
        losses += coefficients.smooth * stats.smooth
    if coefficients.logsumexp_squared is not None:
        losses += coefficients.logsumexp_squared * stats.logsumexp * stats.logsumexp
    return losses


def _early_buffers(head: Head, options: Options) -> Gradients:
    early = options.schedule == schedule.EARLY
    return head.new_gradients([early and needed for needed in options.needs], at_least_float32=True)


def _run(head: Head, *arguments: Any) -> tuple[Tensor, ...]:
    options = Options(*arguments)
    target = options.target
    backend = head.start(target=target, token_weight=options.token_weight, divisor=options.divisor)
    mean = options.reduction == "mean"
    weighting = Weighting(
        head.stats_dtype, mean, head.class_weight, options.token_weight, options.divisor
    )
    tokens = select_tokens(target, head.vocab, options.ignore_index, options.shift, weighting)
    coefficients = coefficients_of(
        tokens.factor, tokens.label_factor, head.vocab, options.label_smoothing, options.z_loss
    )
    problem = head.problem(tokens.labels, tokens.live)
    wanted = Wanted(smooth=coefficients.smooth is not None)

    saved, early = None, _early_buffers(head, options)
    if options.schedule == schedule.EARLY:
        sums = schedule.early_sum_bytes(head, options.needs)
        problem = dataclasses.replace(problem, memory_budget=head.memory_budget - sums)
        stats = backend.forward_backward(problem, wanted, coefficients, early)
    else:
        if options.schedule == schedule.KEEP:
            saved = head.new_saved(target.numel())
        stats = backend.forward(problem, wanted, saved)

    losses = token_losses(stats, coefficients)
    loss = losses.view(target.shape) if options.reduction == "none" else ordered_sum(losses)
    state = (tokens.labels, operators.live_count(tokens.live), saved)
    shares = (tokens.factor, tokens.label_factor)
    return head.present((loss.to(head.result_dtype, copy=True), *state, *shares, *early))


def _fake(head: Head, *arguments: Any) -> tuple[Tensor, ...]:
    options = Options(*arguments)
    target, tokens = options.target, options.target.numel()
    loss = target.new_empty(
        target.shape if options.reduction == "none" else (), dtype=head.result_dtype
    )
    state = head.fake_state(tokens, options.schedule == schedule.KEEP)
    shares = [target.new_empty(tokens, dtype=head.stats_dtype) for _ in range(2)]
    return head.present((loss, *state, *shares, *_early_buffers(head, options)))


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    options = Options(*inputs[operators.HEAD_LENGTH :])
    operators.save(ctx, inputs, output[1:])
    ctx.mark_non_differentiable(*output[1:])
    ctx.loss_options = options.label_smoothing, options.z_loss
    ctx.early_needs = list(options.needs) if options.schedule == schedule.EARLY else None


def _per_token(upstream: Tensor, labels: Tensor) -> Tensor:
    """Whatever comes back for an ignored position, even NaN, is not read."""
    return upstream.reshape(-1).expand_as(labels).masked_fill(labels < 0, 0)


def _finish_early(
    ctx: Any, head: Head, early: list[Tensor], upstream: Tensor, labels: Tensor
) -> list[Tensor | None]:
    """Applies the upstream gradient in float32, and only then rounds."""
    needs = ctx.early_needs
    in_place = torch_private.is_plain(upstream) and torch_private.is_plain(early[0])
    if in_place:
        ctx.early_needs = None  # the buffers are given away, so a second backward recomputes
    unit = in_place and upstream.ndim == 0 and head.backend == "native" and upstream.item() == 1
    # Without a live token the gradients are zeros, even if the caller divided the loss by 0.
    shared = upstream.masked_fill((labels < 0).all(), 0)
    scales = (_per_token(upstream, labels).view(*head.input.shape[:-1], 1), shared, shared)
    gradients: list[Tensor | None] = []
    for needed, operand, gradient, scale in zip(needs, head.operands, early, scales, strict=True):
        if not needed or operand is None:
            gradients.append(None)
        elif in_place:
            # .data has a version counter of its own, which leaves the saved tensor usable.
            gradients.append(
                (gradient.data if unit else gradient.data.mul_(scale)).to(operand.dtype)
            )
        else:
            gradients.append((gradient * scale).to(operand.dtype))
    return gradients


def _backward(ctx: Any, upstream: Tensor | None, *unused: None) -> tuple[Tensor | None, ...]:
    if upstream is None:
        return operators.for_every_input(ctx)
    head, (labels, live, saved, factor, label_factor, *early) = operators.restore(ctx, upstream)
    needs = operators.needs_in_backward(ctx)
    # With create_graph, only the operator can refuse a later double backward.
    if ctx.early_needs == needs and not torch.is_grad_enabled():
        return operators.for_every_input(ctx, _finish_early(ctx, head, early, upstream, labels))
    per_token = _per_token(upstream, labels)
    coefficients = coefficients_of(
        factor * per_token, label_factor * per_token, head.vocab, *ctx.loss_options
    )
    gradients = operators.compute_gradients(head, needs, (labels, live, saved), coefficients)
    return operators.for_every_input(ctx, gradients)


_OPERATOR = operators.define(
    "loss", _SCHEMA, 9, run=_run, fake=_fake, backward=_backward, setup_context=_setup_context
)


def compute(head: Head, options: Options) -> Tensor:
    return _OPERATOR(*head, *options)[0]
