"""What an LSTM backend does. The formula is that of `sg_lstm` in suregrad.h."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

DIFFERENTIABLE = 6  # the fields before `update`


class Layer(NamedTuple):
    """Checked arguments, with time first."""

    input: Tensor
    kernel: Tensor
    recurrent_kernel: Tensor
    bias: Tensor
    h0: Tensor | None
    c0: Tensor | None
    update: Tensor | None  # zoneout's mask, or its mean

    @property
    def state_shape(self) -> tuple[int, int, int]:
        return self.input.shape[0], self.input.shape[1], self.recurrent_kernel.shape[0]


class Backend(Protocol):
    def saved_layout(self, layer: Layer) -> tuple[int, torch.dtype]:
        """Plain arithmetic, because shapes may be symbolic."""

    def forward(self, layer: Layer, h: Tensor, c: Tensor, saved: Tensor | None) -> None:
        """Fills every step's h and c, and `saved`."""

    def backward(
        self,
        layer: Layer,
        upstream: Sequence[Tensor | None],
        saved: Tensor,
        gradients: Sequence[Tensor | None],
    ) -> None:
        """`upstream` is that of h and c. Fills the gradients that are not None."""
