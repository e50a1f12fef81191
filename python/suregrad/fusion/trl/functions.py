"""What TRL's chunked functions return, from our kernels. The parameters have TRL's names."""

import contextlib
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from suregrad._core import argument_checks
from suregrad.backends.interface import Wanted
from suregrad.fusion.head_call import Settings
from suregrad.losses.dtensors import whole
from suregrad.losses.functional import chosen_token_stats
from suregrad.losses.soft.functional import divergence_and_entropy, statistics_of_ids

OPTIONAL_OUTPUTS = "entropy", "log_sum_sq_probs", "mean_logits", "is_top1"
_PADDING = -1  # among TRL's ids


class _PerToken(NamedTuple):
    log_probs: Tensor
    entropy: Tensor | None
    log_sum_sq_probs: Tensor | None
    mean_logits: Tensor | None
    is_top1: Tensor | None
    score_log_probs: Tensor | None


def _scored_rows(weight: Tensor, bias: Tensor | None, vocab_size: int | None) -> Any:
    """A head may be padded beyond its vocabulary."""
    head = [whole(weight), whole(bias)]
    return [x if x is None or vocab_size is None else x[:vocab_size] for x in head]


def _linear(hidden: Tensor, weight: Tensor, bias: Tensor | None, vocab_size: int | None) -> Any:
    """The operands, and the autocast under which they are multiplied in TRL's dtype.

    That is autocast's, or else the hidden states'. ZeRO-3 empties a parameter when its gathering
    ends, but a view of it keeps the gathered values for backward.
    """
    weights = [x if x is None else x.view(x.shape) for x in _scored_rows(weight, bias, vocab_size)]
    rounding: contextlib.AbstractContextManager[Any] = contextlib.nullcontext()
    if argument_checks.active_autocast(hidden.device.type) is None and weight.dtype != hidden.dtype:
        if hidden.element_size() == 2:
            rounding = torch.autocast(hidden.device.type, hidden.dtype)
        else:
            weights = [x if x is None else x.to(hidden.dtype) for x in weights]
    return (hidden, *weights), rounding


def _over_support(of_target: Tensor, of_support: Tensor, targets: Tensor, ids: Tensor) -> Tensor:
    """-log of the target's share of its support. `ids` and `of_support` are [tokens, K]."""
    ids, order = ids.sort(-1)
    left_out = (ids == _PADDING) | (ids == targets[:, None])
    left_out[:, 1:] |= ids[:, 1:] == ids[:, :-1]  # a support is a set
    # The lowest float, and not -inf, gives a support of the target alone a gradient of 0.
    lowest = torch.finfo(of_support.dtype).min
    gaps = (of_support.gather(1, order) - of_target[:, None]).masked_fill(left_out, lowest)
    return F.softplus(gaps.logsumexp(-1), threshold=40)


def _with_ids(
    linear: Any, targets: Tensor, support: Tensor | None, score: Tensor | None, options: Any
) -> _PerToken:
    parts = [targets[:, None]]
    parts += [parts[0][:, :0] if x is None else x for x in (support, score)]
    hidden, weight, bias = linear
    ids = torch.cat(parts, 1)
    found = statistics_of_ids(
        hidden, weight, ids, linear_bias=bias, ignore_index=_PADDING, **options
    )
    of_target, of_support, of_score = found.logprobs.split([x.shape[1] for x in parts], 1)
    log_probs = of_target[:, 0]
    if support is not None:
        log_probs = -_over_support(log_probs, of_support, targets, support)
        of_score = (of_score - of_target) + log_probs[:, None]
    scores = None if score is None else of_score.masked_fill(score == _PADDING, 0)
    is_top1 = found.argmax == targets
    return _PerToken(
        log_probs, found.entropy, found.log_sum_squares, found.mean_logit, is_top1, scores
    )


def _with_one_label(
    linear: Any, targets: Tensor, outputs: Sequence[str], options: Any
) -> _PerToken:
    wanted = Wanted("mean_logits" in outputs, "entropy" in outputs, "is_top1" in outputs)
    found = chosen_token_stats(linear, targets, wanted, ignore_index=-100, **options)
    mean = (found.logsumexp - found.smooth / len(linear[1])).detach() if wanted.smooth else None
    is_top1 = found.argmax == targets if wanted.argmax else None
    return _PerToken(found.logprob, found.entropy, None, mean, is_top1, None)


def log_probs(
    settings: Settings,
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    temperature: float,
    chunk_size: int,
    final_logit_softcapping: float | None = None,
    logit_scale: float = 1.0,
    outputs: Sequence[str] = OPTIONAL_OUTPUTS,
    support_ids: Tensor | None = None,
    score_ids: Tensor | None = None,
    vocab_size: int | None = None,
) -> tuple[Tensor | None, ...]:
    """In the place of `ChunkedLogProbFunction`, which applies the temperature last."""
    rule = "a finite number above 0"
    temperature = argument_checks.number("temperature", temperature, 1e-10, math.inf, rule)
    options = {
        "logit_scale": logit_scale / temperature,
        "softcap": final_logit_softcapping and final_logit_softcapping / temperature,
        "memory_budget": settings.memory_budget,
        "backend": settings.backend,
    }
    linear, rounding = _linear(hidden, weight, bias, vocab_size)
    with rounding:
        if support_ids is None and score_ids is None and "log_sum_sq_probs" not in outputs:
            found = _with_one_label(linear, targets, outputs, options)
        else:
            found = _with_ids(linear, targets, support_ids, score_ids, options)
    unwanted = set(OPTIONAL_OUTPUTS) - set(outputs)
    return tuple(None if name in unwanted else x for name, x in found._asdict().items())


def divergence_loss(
    settings: Settings,
    student_hidden_states: Tensor,
    teacher_hidden_states: Tensor,
    student_lm_head_weight: Tensor,
    teacher_lm_head_weight: Tensor,
    completion_mask: Tensor,
    beta: float,
    num_items_in_batch: Tensor | int | None = None,
    student_lm_head_bias: Tensor | None = None,
    teacher_lm_head_bias: Tensor | None = None,
    student_logit_scale: float = 1.0,
    teacher_logit_scale: float = 1.0,
    student_final_logit_softcapping: float | None = None,
    teacher_final_logit_softcapping: float | None = None,
    temperature: float = 1.0,
    vocab_size: int | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """In the place of `_chunked_divergence_loss`: the loss, the entropies' sum and their count."""
    student, rounding = _linear(
        student_hidden_states, student_lm_head_weight, student_lm_head_bias, vocab_size
    )
    with torch.no_grad():
        teacher = _scored_rows(teacher_lm_head_weight, teacher_lm_head_bias, vocab_size)
        if argument_checks.active_autocast(teacher_hidden_states.device.type) is None:
            teacher = [x if x is None else x.to(teacher_hidden_states.dtype) for x in teacher]
        teacher = teacher_hidden_states, *teacher
    mask = completion_mask.reshape(student_hidden_states.shape[:-1]) != 0
    with rounding:
        found = divergence_and_entropy(
            student,
            teacher,
            kind={0.0: "kl", 1.0: "reverse_kl"}.get(beta, "jsd"),
            beta=beta,
            temperature=temperature,
            mask=mask,
            reduction="sum",
            logit_scale=student_logit_scale,
            softcap=student_final_logit_softcapping,
            teacher_logit_scale=teacher_logit_scale,
            teacher_softcap=teacher_final_logit_softcapping,
            memory_budget=settings.memory_budget,
            backend=settings.backend,
        )
    count = mask.sum()
    divisor = count.clamp(min=1) if num_items_in_batch is None else num_items_in_batch
    divisor = divisor.to(count.device) if isinstance(divisor, Tensor) else divisor
    return found.loss / divisor, found.entropy.sum(), count
