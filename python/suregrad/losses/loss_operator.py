"""The operator `suregrad::loss`: the cross-entropy as a weighted sum of a backend's statistics.

Forward:
1. Check the labels, and work out each token's factor: its weight over the mean's denominator.
2. Turn the factors and the options into the coefficients of the statistics.
3. Run the backend. If the plan says so, it computes the gradients too, for an upstream of 1.

Backward multiplies those gradients by the upstream gradient. If forward has none, it multiplies the
coefficients instead, and calls `suregrad::gradients`.
"""

from typing import Any

from torch import Tensor

from suregrad.backends.audit import audited
from suregrad.backends.interface import Coefficients, Head, Stats, Wanted
from suregrad.backends.planner import job as jobs
from suregrad.losses import operators, passes, usage
from suregrad.losses.labels import LabelScan, LargestLabel, Weighting, ordered_sum
from suregrad.losses.signatures import LossOptions, LossOutputs, parse


def coefficients_of(
    factor: Tensor, label_factor: Tensor, vocab: int, label_smoothing: float, z_loss: float
) -> Coefficients:
    return Coefficients(
        nll=label_factor * (1 - label_smoothing) if label_smoothing else label_factor,
        smooth=factor * (label_smoothing / vocab) if label_smoothing else None,
        logsumexp_squared=factor * z_loss if z_loss else None,
    )


def token_losses(stats: Stats, coefficients: Coefficients) -> Tensor:
    """[tokens]"""
    assert coefficients.nll is not None
    losses = coefficients.nll * stats.nll
    if coefficients.smooth is not None and stats.smooth is not None:
        losses += coefficients.smooth * stats.smooth
    if coefficients.logsumexp_squared is not None:
        losses += coefficients.logsumexp_squared * stats.logsumexp * stats.logsumexp
    return losses


def request_of(options: LossOptions) -> passes.Request:
    upstream = jobs.PER_TOKEN if options.reduction == "none" else jobs.SCALAR
    needs_logits = jobs.ALWAYS if options.label_smoothing else jobs.NEVER
    tokens = options.target.numel()
    return passes.Request(tokens, options.needs, upstream, needs_logits, options.compiled)


def _run(head: Head, options: LossOptions) -> tuple[Tensor | None, ...]:
    target, token_weight, divisor = options.target, options.token_weight, options.divisor
    usage.note_head(head.linear_weight)
    head = passes.started(head, target=target, token_weight=token_weight, divisor=divisor)
    # Logits with other labels may be an auxiliary loss's, of few classes, that shares the divisor.
    if head.linear_weight is not None or LargestLabel.has_seen(divisor, target):
        LargestLabel.check(divisor, head.vocab)
    mean, request = options.reduction == "mean", request_of(options)
    weighting = Weighting(passes.stats_dtype(head), mean, head.class_weight, token_weight, divisor)
    scan = LabelScan(target, head.vocab, options.ignore_index, options.shift, weighting)
    scan.check_scale("logit_scale", head.token_scale)
    checked, job = passes.read_labels(head, request, scan, options.live)
    factors = checked.factor, checked.label_factor
    coefficients = coefficients_of(*factors, head.vocab, options.label_smoothing, options.z_loss)
    wanted = Wanted(smooth=coefficients.smooth is not None)
    found = passes.forward(head, request, job, checked.labels, wanted, coefficients)

    losses = token_losses(found.stats, coefficients)
    loss = losses.view(target.shape) if options.reduction == "none" else ordered_sum(losses)
    return loss.to(head.result_dtype, copy=True), *found.state, *factors, *found.gradients


def _fake(head: Head, options: LossOptions) -> tuple[Tensor | None, ...]:
    target = options.target
    shape = target.shape if options.reduction == "none" else ()
    state, gradients = passes.fake_forward(head, request_of(options))
    factors = [target.new_empty(target.numel(), dtype=passes.stats_dtype(head)) for _ in range(2)]
    return target.new_empty(shape, dtype=head.result_dtype), *state, *factors, *gradients


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    head, options = parse(LossOptions, inputs)
    _, *for_backward = output
    operators.save(ctx, head, [None, *for_backward])
    ctx.mark_non_differentiable(*for_backward)
    ctx.loss_options = options.label_smoothing, options.z_loss
    ctx.computed_in_forward = [not operators.is_absent(x) for x in LossOutputs(*output).gradients]


@audited
def _times_upstream(
    upstream: Tensor, labels: Tensor, factor: Tensor, label_factor: Tensor, *options: Any
) -> Coefficients:
    per_token = operators.per_token(upstream, labels)
    return coefficients_of(factor * per_token, label_factor * per_token, *options)


def _backward(ctx: Any, upstream: Tensor | None, *unused: None) -> tuple[Tensor | None, ...]:
    if upstream is None:
        return operators.for_every_input(ctx)
    head, forward = operators.restore(ctx, LossOutputs, [upstream])
    needs = operators.needs_in_backward(ctx)
    if operators.can_scale_forward_gradients(ctx):
        gradients = operators.scale_forward_gradients(ctx, head, forward, upstream)
    else:
        tokens = forward.labels, forward.factor, forward.label_factor
        coefficients = _times_upstream(upstream, *tokens, head.vocab, *ctx.loss_options)
        gradients = operators.compute_gradients(head, needs, forward, coefficients)
    return operators.for_every_input(ctx, gradients)


_OPERATOR = operators.define(
    "loss",
    LossOptions,
    LossOutputs,
    run=_run,
    fake=_fake,
    backward=_backward,
    setup_context=_setup_context,
)


def compute(head: Head, options: LossOptions) -> LossOutputs:
    return LossOutputs(*_OPERATOR(*head, *options))
