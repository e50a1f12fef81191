"""The unfused formulas in float64, with gradients from torch's autograd."""

import torch


def logits_of(input, linear_weight, linear_bias=None, logit_scale=1.0, softcap=None):
    logits = input if linear_weight is None else input @ linear_weight.T
    if isinstance(logit_scale, torch.Tensor):
        logit_scale = logit_scale.double()[..., None]
    logits = logit_scale * (logits if linear_bias is None else logits + linear_bias)
    return softcap * torch.tanh(logits / softcap) if softcap else logits


def shifted(values, shift, fill):
    if not shift:
        return values
    return torch.cat([values[..., shift:], torch.full_like(values[..., :shift], fill)], dim=-1)


def _of_live(live, options):
    scale = options.get("logit_scale")
    if not isinstance(scale, torch.Tensor):
        return options
    return {**options, "logit_scale": scale.expand(live.shape)[live]}


def _times(weight, log):
    """0 * log(0) is 0, in the gradient too."""
    return weight * log.masked_fill(weight == 0, 0)


def live_logprobs(input, linear_weight, target, ignore_index, shift, **logit_options):
    """The live mask, and for the live tokens their labels, logits and log-probabilities."""
    labels = shifted(target.long(), shift, ignore_index)
    live = labels != ignore_index
    logits = logits_of(input[live], linear_weight, **_of_live(live, logit_options))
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


def token_logprobs(input, linear_weight, ids, *, ignore_index=-100, memory_budget=None, **options):
    wanted = ids != ignore_index
    live = wanted.any(-1)
    logprobs = logits_of(input[live], linear_weight, **_of_live(live, options)).log_softmax(-1)
    chosen = logprobs.gather(-1, ids.long().masked_fill(~wanted, 0)[live])
    zeros = torch.zeros(ids.shape, dtype=torch.float64)
    return zeros.masked_scatter(wanted, chosen[wanted[live]])


def _reduced(losses, reduction, denominator):
    if reduction == "none":
        return losses
    return losses.sum() / (denominator if reduction == "mean" and denominator else 1)


def cross_entropy_of_probabilities(
    input,
    linear_weight,
    target,
    *,
    weight=None,
    reduction="mean",
    label_smoothing=0.0,
    token_weight=None,
    divisor=None,
    shift=0,
    z_loss=0.0,
    memory_budget=None,
    **logit_options,
):
    logits = logits_of(input, linear_weight, **logit_options)
    target = target.roll(-shift, -2) if shift else target
    target = (1 - label_smoothing) * target + label_smoothing / target.shape[-1]
    target = target if weight is None else target * weight.double()
    tokens = torch.ones(target.shape[:-1]) if token_weight is None else token_weight
    tokens, logprobs = shifted(tokens.double(), shift, 0), logits.log_softmax(-1)
    logprobs = logprobs.masked_fill((target == 0) & logprobs.isinf(), 0)
    losses = z_loss * logits.logsumexp(-1) ** 2 - (target * logprobs).sum(-1)
    return _reduced(tokens * losses, reduction, tokens.sum() if divisor is None else divisor)


def linear_divergence(
    input,
    linear_weight,
    teacher_input,
    teacher_weight,
    *,
    kind="kl",
    beta=0.5,
    temperature=1.0,
    mask=None,
    reduction="mean",
    divisor=None,
    teacher_bias=None,
    teacher_logit_scale=1.0,
    teacher_softcap=None,
    memory_budget=None,
    **options,
):
    live = torch.ones(input.shape[:-1], dtype=torch.bool) if mask is None else mask
    other = {"linear_bias": teacher_bias, "logit_scale": teacher_logit_scale}
    other["softcap"] = teacher_softcap
    student = logits_of(input[live], linear_weight, **_of_live(live, options))
    teacher = logits_of(teacher_input[live], teacher_weight, **_of_live(live, other)).detach()
    log_s, log_t = ((z / temperature).log_softmax(-1) for z in (student, teacher))
    s, t = log_s.exp(), log_t.exp()
    if kind == "kl":
        terms = _times(t, log_t - log_s)
    elif kind == "reverse_kl":
        terms = _times(s, log_s - log_t)
    else:
        m = beta * t + (1 - beta) * s
        log_m = m.masked_fill(m == 0, 1).log()
        terms = beta * _times(t, log_t - log_m) + (1 - beta) * _times(s, log_s - log_m)
    losses = torch.zeros(live.shape, dtype=torch.float64).masked_scatter(live, terms.sum(-1))
    return _reduced(losses, reduction, live.sum() if divisor is None else divisor)
