"""The inputs and outputs of the operators `soft` and `soft_gradients`.

Each takes the fields of a `Head`, then those of a `SoftTarget`, then those of its own options.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from suregrad.backends.interface import Head
from suregrad.losses.signatures import OUTPUT_LAYOUT


class SoftTarget(NamedTuple):
    """One of `probabilities`, `ids`, `top_k` and the teacher is given."""

    probabilities: Tensor | None = None  # [..., vocab]
    ids: Tensor | None = None  # [..., K]
    # These four and the next three are as in Head.
    teacher_input: Tensor | None = None
    teacher_weight: Tensor | None = None
    teacher_bias: Tensor | None = None
    teacher_token_scale: Tensor | None = None
    teacher_logit_scale: float = 1.0
    teacher_softcap: float = 0.0
    teacher_round_to: torch.dtype | None = None
    kind: str = "kl"
    beta: float = 0.5
    top_k: int = 0
    ignore_index: int = -100  # among the ids
    label_smoothing: float = 0.0
    z_loss: float = 0.0


TARGET_TENSORS = 6  # a SoftTarget's first fields are its tensors


def has_loss(target: SoftTarget) -> bool:
    return target.probabilities is not None or target.teacher_input is not None


def teacher_of(head: Head, target: SoftTarget) -> Head | None:
    if target.teacher_input is None:
        return None
    return head._replace(
        input=target.teacher_input,
        linear_weight=target.teacher_weight,
        linear_bias=target.teacher_bias,
        token_scale=target.teacher_token_scale,
        logit_scale=target.teacher_logit_scale,
        softcap=target.teacher_softcap,
        round_to=target.teacher_round_to,
    )


class SoftOptions(NamedTuple):
    mask: Tensor | None  # [...] of bool: the live tokens. With ids, those that have one are live.
    token_weight: Tensor | None  # [...]
    divisor: Tensor | None  # 0-d
    reduction: str
    needs: list[bool]  # whether the input, weight, bias and probabilities want a gradient
    compiled: bool
    layout: int = OUTPUT_LAYOUT


class SoftOutputs(NamedTuple):
    """An ignored token has zeros, and ids of -1."""

    loss: Tensor  # 0-d or [...]. It is differentiable with probabilities or a teacher.
    entropy: Tensor  # [...]. It and `logprobs` are differentiable with ids or `top_k`.
    mean_logit: Tensor  # [...]
    log_sum_squares: Tensor  # [...]: log sum_v p[v]^2
    logprobs: Tensor  # [..., K]
    argmax: Tensor  # [...]
    ids: Tensor  # [..., K]: the given ones, with -1 where ignored, or the likeliest
    # For backward, as in LossOutputs.
    labels: Tensor
    saved_plan: Tensor
    saved: Tensor
    factor: Tensor
    input_gradient: Tensor
    weight_gradient: Tensor
    bias_gradient: Tensor


class SoftGradientOptions(NamedTuple):
    """Its target's ids are those that forward returned."""

    needs: list[bool]
    labels: Tensor
    saved_plan: Tensor
    saved: Tensor
    # The fields of SoftCoefficients: [tokens], [tokens] and [tokens, K].
    loss: Tensor | None
    entropy: Tensor | None
    logprobs: Tensor | None


class SoftGradientOutputs(NamedTuple):
    input_gradient: Tensor
    weight_gradient: Tensor
    bias_gradient: Tensor
    probabilities_gradient: Tensor
