"""The contract with a backend for soft targets: more than one label a token.

A token's target is any of: K ids, whose log-probabilities are wanted; class probabilities; or a
teacher's softmax. Unlike the cross-entropy of one label, these go a few whole rows at a time.
"""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from suregrad.backends.interface import Head
from suregrad.backends.planner.soft import SoftPlan

KINDS = "kl", "reverse_kl", "jsd"  # in the order of sg_divergence in suregrad.h


@dataclass(frozen=True)
class SoftProblem:
    head: Head
    labels: Tensor  # [tokens] of int64: 0 for a live token, and -1 for an ignored one
    live: int | None  # how many are live. None in a CUDA graph.
    plan: SoftPlan
    ids: Tensor | None  # [tokens, K] of int64, with -1 for none
    probabilities: Tensor | None  # [..., vocab]
    label_smoothing: float
    z_loss: float
    teacher: Head | None
    kind: str
    beta: float


class SoftStats(NamedTuple):
    """For a backend to fill in the rows of live tokens. Each is [tokens] unless it says more."""

    loss: Tensor  # the cross-entropy with the probabilities, or the divergence, plus the z-loss
    entropy: Tensor
    mean_logit: Tensor
    log_sum_squares: Tensor  # log sum_v p[v]^2
    logprobs: Tensor  # [tokens, K]: of the problem's ids, or else of `top_ids`
    argmax: Tensor
    top_ids: Tensor  # [tokens, K]: the likeliest entries. K is 0 if they are not wanted.

    @staticmethod
    def new(labels: Tensor, dtype: torch.dtype, id_count: int, top_k: int) -> "SoftStats":
        tokens = len(labels)
        shapes = [(tokens,)] * 4 + [(tokens, id_count or top_k)]
        floats = [labels.new_zeros(shape, dtype=dtype) for shape in shapes]
        ids = [labels.new_full(shape, -1) for shape in ((tokens,), (tokens, top_k))]
        return SoftStats._make([*floats, *ids])


class SoftCoefficients(NamedTuple):
    """What the statistics of these names are multiplied by in the sum that is differentiated."""

    loss: Tensor | None = None
    entropy: Tensor | None = None
    logprobs: Tensor | None = None


class SoftGradients(NamedTuple):
    """Buffers to fill, each of its operand's dtype or float32. None: not wanted."""

    input: Tensor | None
    linear_weight: Tensor | None
    linear_bias: Tensor | None
    probabilities: Tensor | None


class SoftBackend(Protocol):
    def forward(self, problem: SoftProblem, stats: SoftStats, saved: Tensor | None) -> None:
        """Fills `stats`, and `saved` with what backward needs and as many rows as it holds."""

    def backward(
        self, problem: SoftProblem, saved: Tensor, given: SoftCoefficients, out: SoftGradients
    ) -> None:
        """Computes gradients, leaving `saved` as it is."""

    def forward_backward(
        self, problem: SoftProblem, stats: SoftStats, given: SoftCoefficients, out: SoftGradients
    ) -> None:
        """Both at once, a chunk of tokens at a time. The head's gradients are not 16-bit."""
