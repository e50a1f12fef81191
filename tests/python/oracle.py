"""The unfused formulas in float64, with gradients from torch's autograd."""

import torch


def logits_of(input, linear_weight, linear_bias=None, logit_scale=1.0, softcap=None):
    logits = input if linear_weight is None else input @ linear_weight.T
    logits = logit_scale * (logits if linear_bias is None else logits + linear_bias)
    return softcap * torch.tanh(logits / softcap) if softcap else logits


def shifted(values, shift, fill):
    if not shift:
        return values
    return torch.cat([values[..., shift:], torch.full_like(values[..., :shift], fill)], dim=-1)


def live_logprobs(input, linear_weight, target, ignore_index, shift, **logit_options):
    """The live mask, and for the live tokens their labels, logits and log-probabilities."""
    labels = shifted(target.long(), shift, ignore_index)
    live = labels != ignore_index
    logits = logits_of(input[live], linear_weight, **logit_options)
    return live, labels[live], logits, logits.log_softmax(-1)


def token_stats(
    input, linear_weight, target, *, ignore_index=-100, shift=0, memory_budget=None, **logit_options
):
    live, labels, logits, logprobs = live_logprobs(
        input, linear_weight, target, ignore_index, shift, **logit_options
    )
    finite = logprobs.masked_fill(logprobs == -torch.inf, 0)
    floats = (
        logprobs.gather(1, labels[:, None])[:, 0],
        -(logprobs.exp() * finite).sum(-1),
        logits.logsumexp(-1),
    )
    zeros = torch.zeros(target.shape, dtype=torch.float64)
    argmax = torch.full(target.shape, -1).masked_scatter(live, logits.argmax(-1))
    return (*(zeros.masked_scatter(live, values) for values in floats), argmax)


def linear_cross_entropy(
    input,
    linear_weight,
    target,
    *,
    weight=None,
    reduction="mean",
    ignore_index=-100,
    label_smoothing=0.0,
    token_weight=None,
    divisor=None,
    shift=0,
    z_loss=0.0,
    memory_budget=None,
    **logit_options,
):
    live, labels, logits, logprobs = live_logprobs(
        input, linear_weight, target, ignore_index, shift, **logit_options
    )
    vocab = logits.shape[-1]
    classes = torch.ones(vocab, dtype=torch.float64) if weight is None else weight.double()
    tokens = torch.ones(target.shape) if token_weight is None else token_weight
    tokens = shifted(tokens.double(), shift, 0)[live]
    losses = -(1 - label_smoothing) * classes[labels] * logprobs.gather(1, labels[:, None])[:, 0]
    if label_smoothing:
        losses = losses - label_smoothing / vocab * (logprobs * classes).sum(-1)
    losses = tokens * (losses + z_loss * logits.logsumexp(-1) ** 2)
    if reduction == "none":
        return torch.zeros(target.shape, dtype=torch.float64).masked_scatter(live, losses)
    if reduction == "sum":
        return losses.sum()
    denominator = (tokens * classes[labels]).sum() if divisor is None else divisor
    return losses.sum() / denominator if denominator != 0 else losses.sum() * 0
