"""The `native` and `reference` backends of the LSTM."""

from collections.abc import Sequence

import torch
from torch import Tensor

from suregrad import memory
from suregrad.backends import library
from suregrad.backends.native import call_with_workspace
from suregrad.recurrent.interface import Layer


class CBackend:
    def __init__(self, code: int) -> None:
        self._code = code

    def saved_layout(self, layer: Layer) -> tuple[int, torch.dtype]:
        time, batch, hidden = layer.state_shape
        return 64 + 4 * (time + 1) * batch * (6 * hidden + 128), torch.uint8  # SG_LSTM_SAVED

    def forward(self, layer: Layer, h: Tensor, c: Tensor, saved: Tensor | None) -> None:
        state = (None, 0) if saved is None else (saved.data_ptr(), saved.numel())
        operands = list(map(memory.aligned, layer))
        arguments = library.Lstm(*map(library.view, operands)), library.view(h), library.view(c)
        call_with_workspace("sg_lstm_forward", library.Context(self._code), *arguments, *state)

    def backward(
        self,
        layer: Layer,
        upstream: Sequence[Tensor | None],
        saved: Tensor,
        gradients: Sequence[Tensor | None],
    ) -> None:
        operands, upstream = list(map(memory.aligned, layer)), list(map(memory.aligned, upstream))
        call_with_workspace(
            "sg_lstm_backward",
            library.Context(self._code),
            library.Lstm(*map(library.view, operands)),
            *map(library.view, upstream),
            saved.data_ptr(),
            saved.numel(),
            library.LstmGradients(*map(library.view, gradients)),
        )
