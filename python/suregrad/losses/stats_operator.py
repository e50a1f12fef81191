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


def _run(head: Head, *arguments: Any) -> tuple[Tensor, ...]:
    target, ignore_index, shift, keep = Options(*arguments)
    backend = head.start(target=target)
    tokens = select_tokens(target, head.vocab, ignore_index, shift, Weighting(head.stats_dtype))
    saved = head.new_saved(target.numel()) if keep else None
    wanted = Wanted(entropy=True, argmax=True)
    stats = backend.forward(head.problem(tokens.labels, tokens.live), wanted, saved)
    assert stats.entropy is not None
    assert stats.argmax is not None
    floats = (0 - stats.nll, stats.entropy, stats.logsumexp)
    results = [values.to(head.result_dtype) for values in floats] + [stats.argmax]
    state = (tokens.labels, operators.live_count(tokens.live), saved)
    return head.present((*(values.view(target.shape).clone() for values in results), *state))


def _fake(head: Head, *arguments: Any) -> tuple[Tensor, ...]:
    target, _, _, keep = Options(*arguments)
    dtypes = (*[head.result_dtype] * 3, torch.int64)
    results = [target.new_empty(target.shape, dtype=dtype) for dtype in dtypes]
    return head.present((*results, *head.fake_state(target.numel(), keep)))


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    operators.save(ctx, inputs, output[4:])
    ctx.mark_non_differentiable(*output[3:])


def _backward(ctx: Any, *upstreams: Tensor | None) -> tuple[Tensor | None, ...]:
    logprob, entropy, logsumexp = (x if x is None else x.reshape(-1) for x in upstreams[:3])
    if logprob is None and entropy is None and logsumexp is None:
        return operators.for_every_input(ctx)
    head, state = operators.restore(ctx, *upstreams)
    nll = None if logprob is None else -logprob
    coefficients = Coefficients(nll=nll, logsumexp=logsumexp, entropy=entropy)
    needs = operators.needs_in_backward(ctx)
    return operators.for_every_input(
        ctx, operators.compute_gradients(head, needs, state, coefficients)
    )


_OPERATOR = operators.define(
    "token_stats",
    "Tensor target, int ignore_index, int shift, bool keep",
    7,
    run=_run,
    fake=_fake,
    backward=_backward,
    setup_context=_setup_context,
)


def compute(head: Head, options: Options) -> tuple[Tensor, ...]:
    """Log-probability, entropy, logsumexp and argmax."""
    return tuple(_OPERATOR(*head, *options)[:4])
