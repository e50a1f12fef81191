"""The contract between the losses and a backend.

A backend computes a few statistics of each token's softmax (`Stats`). Every loss is a weighted sum
of those, so a backend's backward takes the weights (`Coefficients`) and gives that sum's gradients.
Options, labels, reductions and autograd are handled once, above this interface.
"""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from suregrad.backends.planner import Tiling


class Head(NamedTuple):
    """What makes the logits, and how to compute them: the first arguments of every loss operator.

    Code that torch.compile traces uses only the fields, because torch 2.4 cannot trace the rest.
    """

    input: Tensor  # [..., hidden], or the logits themselves, [..., vocab]
    linear_weight: Tensor | None  # [vocab, hidden]. None if `input` holds the logits.
    linear_bias: Tensor | None  # [vocab]
    class_weight: Tensor | None  # [vocab]
    token_scale: Tensor | None  # [tokens]: multiplies each token's logit_scale
    logit_scale: float
    softcap: float  # 0 for none
    round_to: torch.dtype | None  # autocast's dtype
    memory_budget: int | None  # None for the device's default
    backend: str  # on NVIDIA it may be "auto", until the first-use check has chosen

    @property
    def operands(self) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """The tensors that can have a gradient, in the order of `Gradients`."""
        return self.input, self.linear_weight, self.linear_bias

    @property
    def vocab(self) -> int:
        return self.input.shape[-1] if self.linear_weight is None else self.linear_weight.shape[0]

    @property
    def result_dtype(self) -> torch.dtype:
        return torch.promote_types(self.input.dtype, torch.float32)


@dataclass(frozen=True)
class Problem:
    """A head with its checked labels and its plan. Tokens are counted in row-major order."""

    head: Head
    labels: Tensor  # [tokens] of int64: already shifted, and -1 where ignored
    live: int | None  # how many are not ignored. None in a CUDA graph, where the host cannot know.
    budget: int  # the bytes that the plan leaves to the backend
    # The rest is for `portable` and `gpu`.
    tiling: Tiling | None
    operand_dtype: torch.dtype  # what the matrix products take
    centred: bool  # see portable.head.common_part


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
    def stats_dtype(self, input_dtype: torch.dtype) -> torch.dtype:
        """The dtype of statistics and coefficients."""

    def scale_gradient(self, gradient: Tensor, factor: Tensor) -> None:
        """Multiplies a gradient by a 0-d tensor, in place, without rounding that to 16 bits."""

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
