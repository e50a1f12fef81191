"""The `native` and `reference` backends of the LSTM, which call the C library."""

import torch
from torch import Tensor

from suregrad._core import memory
from suregrad.backends import library
from suregrad.backends.native import call_with_workspace
from suregrad.recurrent.interface import Gradients, Layer, Upstream


class CBackend:
    def __init__(self, code: int) -> None:
        self._code = code  # the backend's number in suregrad.h

    def saved_layout(self, layer: Layer) -> tuple[int, torch.dtype]:
        time, batch, hidden = layer.state_shape
        return 64 + 4 * (time + 1) * batch * (6 * hidden + 128), torch.uint8  # SG_LSTM_SAVED

    def forward(self, layer: Layer, h: Tensor, c: Tensor, saved: Tensor | None) -> None:
        buffer = (None, 0) if saved is None else (saved.data_ptr(), saved.numel())
        inputs = list(map(memory.aligned, layer))  # the list keeps any copies alive for the call
        arguments = library.Lstm(*map(library.view, inputs)), library.view(h), library.view(c)
        call_with_workspace("sg_lstm_forward", library.Context(self._code), *arguments, *buffer)

    def backward(self, layer: Layer, upstream: Upstream, saved: Tensor, out: Gradients) -> None:
        inputs, h_and_c = list(map(memory.aligned, layer)), list(map(memory.aligned, upstream))
        call_with_workspace(
            "sg_lstm_backward",
            library.Context(self._code),
            library.Lstm(*map(library.view, inputs)),
            *map(library.view, h_and_c),
            saved.data_ptr(),
            saved.numel(),
            library.LstmGradients(*map(library.view, out)),
        )
