"""The operator `suregrad::token_stats`: a backend's statistics of each token, unreduced."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from suregrad.backends.audit import audited
from suregrad.backends.interface import Coefficients, Head, Wanted
from suregrad.backends.planner import job as jobs
from suregrad.losses import operators, passes, usage
from suregrad.losses.labels import LabelScan, Weighting
from suregrad.losses.signatures import StatsOptions, StatsOutputs, parse


def _request(options: StatsOptions) -> passes.Request:
    needs_logits = jobs.MAYBE if options.with_smooth or options.with_entropy else jobs.NEVER
    tokens = options.target.numel()
    return passes.Request(tokens, options.needs, jobs.PER_STATISTIC, needs_logits, options.compiled)


def _run(head: Head, options: StatsOptions) -> tuple[Tensor | None, ...]:
    target, request = options.target, _request(options)
    usage.note_head(head.linear_weight)
    head = passes.started(head, target=target)
    weighting = Weighting(passes.stats_dtype(head))
    scan = LabelScan(target, head.vocab, options.ignore_index, options.shift, weighting)
    scan.check_scale("logit_scale", head.token_scale)
    checked, job = passes.read_labels(head, request, scan, options.live)
    wanted = Wanted(options.with_smooth, options.with_entropy, options.with_argmax)
    stats, state, _ = passes.forward(head, request, job, checked.labels, wanted, Coefficients())
    floats = [
        x if x is None else (x * checked.factor).to(head.result_dtype)
        for x in (0 - stats.nll, stats.entropy, stats.logsumexp, stats.smooth)
    ]
    results = [x if x is None else x.view(target.shape).clone() for x in (*floats, stats.argmax)]
    return *results, *state, checked.factor


def _fake(head: Head, options: StatsOptions) -> tuple[Tensor | None, ...]:
    target = options.target

    def new(wanted: bool, dtype: torch.dtype = head.result_dtype) -> Tensor | None:
        return target.new_empty(target.shape, dtype=dtype) if wanted else None

    floats = map(new, (True, options.with_entropy, True, options.with_smooth))
    state, _ = passes.fake_forward(head, _request(options))
    factor = target.new_empty(target.numel(), dtype=passes.stats_dtype(head))
    return *floats, new(options.with_argmax, torch.int64), *state, factor


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    (head, options), outputs = parse(StatsOptions, inputs), StatsOutputs(*output)
    for_backward = [outputs.labels, outputs.saved_plan, outputs.saved, outputs.factor]
    operators.save(ctx, head, [None] * (len(outputs) - len(for_backward)) + for_backward)
    extras = (outputs.entropy, options.with_entropy), (outputs.smooth, options.with_smooth)
    unwanted = [result for result, wanted in extras if not wanted]
    ctx.mark_non_differentiable(*unwanted, outputs.argmax, *for_backward)
    ctx.within = contextlib.nullcontext


def run_backward_within(
    outputs: StatsOutputs, context: Callable[[], contextlib.AbstractContextManager[None]]
) -> None:
    """Has the backward of the call that gave `outputs` run inside `context()`."""
    node: Any = outputs.logprob.grad_fn  # it is the call's ctx
    if node is not None:
        node.within = context


def _backward(ctx: Any, *upstreams: Any) -> tuple[Tensor | None, ...]:
    with ctx.within():
        return _gradients(ctx, StatsOutputs(*upstreams))


@audited
def _coefficients(factor: Tensor, upstreams: list[Tensor | None]) -> Coefficients:
    logprob, entropy, logsumexp, smooth = (
        x if x is None else x.reshape(-1) * factor for x in upstreams
    )
    nll = None if logprob is None else -logprob
    return Coefficients(nll=nll, smooth=smooth, logsumexp=logsumexp, entropy=entropy)


def _gradients(ctx: Any, upstream: StatsOutputs) -> tuple[Tensor | None, ...]:
    given: list[Tensor | None] = [
        upstream.logprob,
        upstream.entropy,
        upstream.logsumexp,
        upstream.smooth,
    ]
    if all(each is None for each in given):
        return operators.for_every_input(ctx)
    head, forward = operators.restore(ctx, StatsOutputs, given)
    coefficients = _coefficients(forward.factor, given)
    needs = operators.needs_in_backward(ctx)
    return operators.for_every_input(
        ctx, operators.compute_gradients(head, needs, forward, coefficients)
    )


_OPERATOR = operators.define(
    "token_stats",
    StatsOptions,
    StatsOutputs,
    run=_run,
    fake=_fake,
    backward=_backward,
    setup_context=_setup_context,
)


def compute(head: Head, options: StatsOptions) -> StatsOutputs:
    return StatsOutputs(*_OPERATOR(*head, *options))
