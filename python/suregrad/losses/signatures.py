"""The inputs and outputs of the operators `loss`, `token_stats` and `gradients`.

Each takes the fields of a `Head` and then those of its own options, and returns the fields of its
outputs. An output that a call does not have is a tensor of shape [0]. The outputs' shapes follow
from the inputs' shapes and never from the labels, as torch.compile requires.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from suregrad.backends.interface import Head

# torch.compile's cache on disk holds the outputs' shapes, and knows an operator only by its
# arguments. Raise this whenever those shapes change, or an upgrade meets graphs with the old ones.
OUTPUT_LAYOUT = 1


class LossOptions(NamedTuple):
    target: Tensor  # [...]
    token_weight: Tensor | None  # [...]
    divisor: Tensor | None  # 0-d
    reduction: str
    ignore_index: int
    shift: int
    label_smoothing: float
    z_loss: float
    needs: list[bool]  # whether the input, the weight and the bias want a gradient
    compiled: bool
    live: int | None = None  # the count of live tokens, from a caller that has checked the labels
    layout: int = OUTPUT_LAYOUT


class LossOutputs(NamedTuple):
    """All but the loss are for backward."""

    loss: Tensor  # 0-d, or of the target's shape
    # The fields of passes.State.
    labels: Tensor
    saved_plan: Tensor
    saved: Tensor
    # As in CheckedLabels, [tokens] each.
    factor: Tensor
    label_factor: Tensor
    # Those that forward has computed, not yet multiplied by the upstream gradient.
    input_gradient: Tensor
    weight_gradient: Tensor
    bias_gradient: Tensor

    @property
    def gradients(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.input_gradient, self.weight_gradient, self.bias_gradient


class StatsOptions(NamedTuple):
    target: Tensor  # [...]
    ignore_index: int
    shift: int
    # The fields of Wanted.
    with_smooth: bool
    with_entropy: bool
    with_argmax: bool
    needs: list[bool]  # whether the input, the weight and the bias want a gradient
    compiled: bool
    live: int | None = None  # the count of live tokens, from a caller that has checked the labels
    layout: int = OUTPUT_LAYOUT


class StatsOutputs(NamedTuple):
    # Each has the target's shape. One that was not wanted has shape [0].
    logprob: Tensor
    entropy: Tensor
    logsumexp: Tensor
    smooth: Tensor  # the sum of -log p over the vocabulary
    argmax: Tensor
    # For backward: the fields of passes.State, and a factor for each token, [tokens]. It is 1 for
    # a live token, unless a bad label in a CUDA graph has made it NaN.
    labels: Tensor
    saved_plan: Tensor
    saved: Tensor
    factor: Tensor


class GradientOptions(NamedTuple):
    needs: list[bool]  # whether the input, the weight and the bias want a gradient
    # The fields of passes.State.
    labels: Tensor
    saved_plan: Tensor
    saved: Tensor
    # The fields of Coefficients, [tokens] each.
    nll: Tensor | None
    smooth: Tensor | None
    logsumexp: Tensor | None
    logsumexp_squared: Tensor | None
    entropy: Tensor | None


class GradientOutputs(NamedTuple):
    input_gradient: Tensor
    weight_gradient: Tensor
    bias_gradient: Tensor


def parse(options_type: Any, arguments: Sequence[Any]) -> tuple[Any, ...]:
    """An operator's flat arguments, as its head and its options: one record, or a tuple of them."""
    records, rest = [], iter(arguments)
    for record in records_of(options_type):
        records.append(record(*itertools.islice(rest, len(record._fields))))
    return tuple(records)


def records_of(options_type: Any) -> tuple[Any, ...]:
    return (Head, *options_type) if isinstance(options_type, tuple) else (Head, options_type)
