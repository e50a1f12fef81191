"""What a backend does: statistics of each token's softmax, and gradients of a sum of them.

Options, labels, reductions and autograd are handled once, above this interface.
"""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor


@dataclass(frozen=True)
class Problem:
    """Checked arguments. The tokens are the positions of `labels`, in row-major order."""

    input: Tensor  # [..., D], or the logits themselves
    linear_weight: Tensor | None  # [V, D]
    linear_bias: Tensor | None
    class_weight: Tensor | None
    labels: Tensor  # flat int64: already shifted, and -1 where ignored
    live: int  # how many are not ignored
    logit_scale: float
    softcap: float  # 0: none
    round_to: torch.dtype | None  # autocast's dtype
    memory_budget: int

    @property
    def vocab(self) -> int:
        return self.input.shape[-1] if self.linear_weight is None else self.linear_weight.shape[0]


class Wanted(NamedTuple):
    """The statistics that cost extra."""

    smooth: bool = False
    entropy: bool = False
    argmax: bool = False


class Stats(NamedTuple):
    """One element a token, with 0 (and an argmax of -1) where it is ignored."""

    nll: Tensor  # -log p[y]
    logsumexp: Tensor
    smooth: Tensor | None  # sum_v c[v] * -log p[v]
    entropy: Tensor | None
    argmax: Tensor | None


class Coefficients(NamedTuple):
    """What each token's statistics are multiplied by in the sum that is differentiated."""

    nll: Tensor | None = None
    smooth: Tensor | None = None
    logsumexp: Tensor | None = None
    logsumexp_squared: Tensor | None = None
    entropy: Tensor | None = None


class Gradients(NamedTuple):
    """Buffers to fill, each of its operand's dtype or float32. None: not wanted."""

    input: Tensor | None
    linear_weight: Tensor | None
    linear_bias: Tensor | None


class Backend(Protocol):
    """A backend's sizes may be asked for with symbolic shapes, so they are plain arithmetic."""

    def stats_dtype(self, input_dtype: torch.dtype) -> torch.dtype:
        """The dtype of statistics and coefficients."""

    def saved_layout(
        self, input: Tensor, tokens: int, kept_logits: int, memory_budget: int
    ) -> tuple[int, torch.dtype]:
        """The length and dtype of saved state with room for up to `kept_logits` logits."""

    def forward(self, problem: Problem, wanted: Wanted, saved: Tensor | None) -> Stats:
        """Computes the statistics, and fills `saved`."""

    def backward(
        self, problem: Problem, saved: Tensor, coefficients: Coefficients, gradients: Gradients
    ) -> None:
        """Computes gradients, leaving `saved` as it is."""

    def forward_backward(
        self, problem: Problem, wanted: Wanted, coefficients: Coefficients, gradients: Gradients
    ) -> Stats:
        """Both at once, which needs only a chunk of the logits at a time."""
