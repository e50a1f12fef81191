"""The operator `suregrad::token_stats`: a backend's statistics as they are."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from suregrad.backends.interface import Coefficients, Wanted
from suregrad.losses import operators
from suregrad.losses.labels import Weighting, select_tokens
from suregrad.losses.operators import Head


class Options(NamedTuple):
    """The operator's arguments after its head."""

    target: Tensor
    ignore_index: int
    shift: int
    keep: bool  # a backward may follow
    smooth: bool  # the sum of -log p over the vocabulary is wanted too


def _run(head: Head, *arguments: Any) -> tuple[Tensor, ...]:
    target, ignore_index, shift, keep, smooth = Options(*arguments)
    backend = head.start(target=target)
    tokens = select_tokens(target, head.vocab, ignore_index, shift, Weighting(head.stats_dtype))
    saved = head.new_saved(target.numel()) if keep else None
    wanted = Wanted(smooth, entropy=True, argmax=True)
    stats = backend.forward(head.problem(tokens.labels, tokens.live), wanted, saved)
    assert stats.entropy is not None
    assert stats.argmax is not None
    floats = (0 - stats.nll, stats.entropy, stats.logsumexp)
    results = [values.to(head.result_dtype) for values in floats] + [stats.argmax]
    state = (tokens.labels, operators.live_count(tokens.live), saved)
    sums = None if stats.smooth is None else stats.smooth.to(head.result_dtype)
    shaped = [x if x is None else x.view(target.shape).clone() for x in (*results, sums)]
    return head.present((*shaped[:4], *state, shaped[4]))


def _fake(head: Head, *arguments: Any) -> tuple[Tensor, ...]:
    target, _, _, keep, smooth = Options(*arguments)
    dtypes = (*[head.result_dtype] * 3, torch.int64)
    results = [target.new_empty(target.shape, dtype=dtype) for dtype in dtypes]
    sums = torch.empty_like(results[0]) if smooth else None
    return head.present((*results, *head.fake_state(target.numel(), keep), sums))


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    operators.save(ctx, inputs, output[4:7])
    ctx.mark_non_differentiable(*output[3 : 7 if inputs[-1] else 8])


def _backward(ctx: Any, *upstreams: Tensor | None) -> tuple[Tensor | None, ...]:
    given = [x if x is None else x.reshape(-1) for x in (*upstreams[:3], upstreams[7])]
    if all(each is None for each in given):
        return operators.for_every_input(ctx)
    logprob, entropy, logsumexp, smooth = given
    head, state = operators.restore(ctx, *upstreams)
    nll = None if logprob is None else -logprob
    coefficients = Coefficients(nll=nll, smooth=smooth, logsumexp=logsumexp, entropy=entropy)
    needs = operators.needs_in_backward(ctx)
    return operators.for_every_input(
        ctx, operators.compute_gradients(head, needs, state, coefficients)
    )


_OPERATOR = operators.define(
    "token_stats",
    "Tensor target, int ignore_index, int shift, bool keep, bool smooth",
    8,
    run=_run,
    fake=_fake,
    backward=_backward,
    setup_context=_setup_context,
)


def compute(head: Head, options: Options) -> tuple[Tensor, ...]:
    """Log-probability, entropy, logsumexp, argmax, and the sum that `smooth` asks for."""
    results = _OPERATOR(*head, *options)
    return (*results[:4], results[7])
