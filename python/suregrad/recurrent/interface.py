"""What an LSTM backend takes and does. The formula is at `sg_lstm` in suregrad.h."""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor


class Layer(NamedTuple):
    """The checked tensors of one call. The four gates lie side by side, in the order i, g, f, o."""

    input: Tensor  # [time, batch, input_size]
    kernel: Tensor  # [input_size, 4 * hidden]
    recurrent_kernel: Tensor  # [hidden, 4 * hidden]
    bias: Tensor  # [4 * hidden]
    h0: Tensor | None  # [batch, hidden]; None means zeros
    c0: Tensor | None  # [batch, hidden]; None means zeros
    # [time, batch, hidden]: zoneout's mask, which is 1 where h takes its new value. In evaluation
    # it is the mask's mean. None means ones.
    update: Tensor | None

    @property
    def state_shape(self) -> tuple[int, int, int]:
        """[time, batch, hidden]"""
        (time, batch, _), (hidden, _) = self.input.shape, self.recurrent_kernel.shape
        return time, batch, hidden


class Upstream(NamedTuple):
    """The gradients of every step's state. None means zeros."""

    h: Tensor | None  # [time, batch, hidden]
    c: Tensor | None  # [time, batch, hidden]


class Gradients(NamedTuple):
    """The gradients of the `Layer` fields of these names. None where one is not needed."""

    input: Tensor | None
    kernel: Tensor | None
    recurrent_kernel: Tensor | None
    bias: Tensor | None
    h0: Tensor | None
    c0: Tensor | None


class Backend(Protocol):
    def saved_layout(self, layer: Layer) -> tuple[int, torch.dtype]:
        """The length and dtype of `saved`, the flat buffer that forward leaves for backward.

        It must be plain arithmetic, because under torch.compile the sizes may be symbolic.
        """

    def forward(self, layer: Layer, h: Tensor, c: Tensor, saved: Tensor | None) -> None:
        """Fills h and c, each [time, batch, hidden], and `saved` if backward will follow."""

    def backward(self, layer: Layer, upstream: Upstream, saved: Tensor, out: Gradients) -> None:
        """Fills the tensors in `out`."""
