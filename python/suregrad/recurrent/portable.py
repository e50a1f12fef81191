"""The LSTM on plain torch operations, in float32 at least, with its gradient written by hand."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from suregrad.recurrent.interface import Layer


def _history(layer: Layer, saved: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The gates of each step, and h and c from the initial state on."""
    time, batch, hidden = layer.state_shape
    gates, h, c = saved.view(time + 1, batch, 6 * hidden).split([4 * hidden, hidden, hidden], -1)
    return gates[:-1], h, c


class PortableBackend:
    def saved_layout(self, layer: Layer) -> tuple[int, torch.dtype]:
        time, batch, hidden = layer.state_shape
        dtype = torch.promote_types(layer.input.dtype, torch.float32)
        return (time + 1) * batch * 6 * hidden, dtype

    def forward(self, layer: Layer, h: Tensor, c: Tensor, saved: Tensor | None) -> None:
        length, dtype = self.saved_layout(layer)
        saved = h.new_empty(length, dtype=dtype) if saved is None else saved
        gates, all_h, all_c = _history(layer, saved)
        x, kernel, recurrent_kernel, bias = (each.to(dtype) for each in layer[:4])
        all_h[0], all_c[0] = (0 if each is None else each for each in (layer.h0, layer.c0))
        gates.copy_(x @ kernel + bias)
        for t, step in enumerate(gates):
            step += all_h[t] @ recurrent_kernel
            i, g, f, o = step.chunk(4, -1)
            all_c[t + 1] = f.sigmoid_() * all_c[t] + i.sigmoid_() * g.tanh_()
            new = o.sigmoid_() * all_c[t + 1].tanh()
            if layer.update is not None:
                update = layer.update[t].to(dtype)
                new = update * new + (1 - update) * all_h[t]
            all_h[t + 1] = new
        h.copy_(all_h[1:])
        c.copy_(all_c[1:])

    def backward(
        self,
        layer: Layer,
        upstream: Sequence[Tensor | None],
        saved: Tensor,
        gradients: Sequence[Tensor | None],
    ) -> None:
        gates, all_h, all_c = _history(layer, saved)
        x, kernel, recurrent_kernel = (each.to(saved.dtype) for each in layer[:3])
        to_gates = saved.new_empty(gates.shape)
        to_h = to_c = torch.zeros_like(all_h[0])
        for t in reversed(range(len(gates))):
            i, g, f, o = gates[t].chunk(4, -1)
            to_h = to_h if upstream[0] is None else to_h + upstream[0][t]
            to_c = to_c if upstream[1] is None else to_c + upstream[1][t]
            update = 1 if layer.update is None else layer.update[t].to(saved.dtype)
            to_new, squashed = update * to_h, all_c[t + 1].tanh()
            to_c = to_c + to_new * o * (1 - squashed * squashed)
            parts = to_c * g * i * (1 - i), to_c * i * (1 - g * g), to_c * all_c[t] * f * (1 - f)
            to_gates[t] = torch.cat([*parts, to_new * squashed * o * (1 - o)], -1)
            to_h, to_c = (1 - update) * to_h + to_gates[t] @ recurrent_kernel.T, to_c * f
        flat = to_gates.flatten(0, 1)
        formulas: Sequence[Callable[[], Tensor]] = (
            lambda: to_gates @ kernel.T,
            lambda: x.flatten(0, 1).T @ flat,
            lambda: all_h[:-1].flatten(0, 1).T @ flat,
            lambda: flat.sum(0),
            lambda: to_h,
            lambda: to_c,
        )
        for gradient, formula in zip(gradients, formulas, strict=True):
            if gradient is not None:
                gradient.copy_(formula())
