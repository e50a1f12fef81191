"""The LSTM on plain torch operations, in float32 at least, with its gradient written by hand."""

import torch
from torch import Tensor

from suregrad.recurrent.interface import Gradients, Layer, Upstream


def _split_saved(layer: Layer, saved: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The gates, [time, batch, 4 * hidden], and h and c, each [1 + time, batch, hidden]."""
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
        gates, all_h, all_c = _split_saved(layer, saved)
        # There is one state more than there are steps. Its room for gates must not stay unwritten.
        saved[length - length // len(all_h) :].zero_()
        recurrent_kernel = layer.recurrent_kernel.to(dtype)
        all_h[0], all_c[0] = (0 if each is None else each for each in (layer.h0, layer.c0))
        gates.copy_(layer.input.to(dtype) @ layer.kernel.to(dtype) + layer.bias.to(dtype))
        for t, step in enumerate(gates):
            step += all_h[t] @ recurrent_kernel
            i, g, f, o = step.chunk(4, -1)  # activated in place, as backward needs them
            all_c[t + 1] = f.sigmoid_() * all_c[t] + i.sigmoid_() * g.tanh_()
            new_h = o.sigmoid_() * all_c[t + 1].tanh()
            if layer.update is not None:
                update = layer.update[t].to(dtype)
                new_h = update * new_h + (1 - update) * all_h[t]
            all_h[t + 1] = new_h
        h.copy_(all_h[1:])
        c.copy_(all_c[1:])

    def backward(self, layer: Layer, upstream: Upstream, saved: Tensor, out: Gradients) -> None:
        gates, all_h, all_c = _split_saved(layer, saved)
        dtype = saved.dtype
        recurrent_kernel = layer.recurrent_kernel.to(dtype)
        grad_gates = saved.new_empty(gates.shape)  # before their sigmoid or tanh
        grad_h = grad_c = torch.zeros_like(all_h[0])  # [batch, hidden]
        for t in reversed(range(len(gates))):
            i, g, f, o = gates[t].chunk(4, -1)
            grad_h = grad_h if upstream.h is None else grad_h + upstream.h[t]
            grad_c = grad_c if upstream.c is None else grad_c + upstream.c[t]
            update = 1 if layer.update is None else layer.update[t].to(dtype)
            grad_new_h, tanh_c = update * grad_h, all_c[t + 1].tanh()
            grad_c = grad_c + grad_new_h * o * (1 - tanh_c * tanh_c)
            grad_i, grad_g = grad_c * g * i * (1 - i), grad_c * i * (1 - g * g)
            grad_f, grad_o = grad_c * all_c[t] * f * (1 - f), grad_new_h * tanh_c * o * (1 - o)
            grad_gates[t] = torch.cat([grad_i, grad_g, grad_f, grad_o], -1)
            grad_h, grad_c = (1 - update) * grad_h + grad_gates[t] @ recurrent_kernel.T, grad_c * f
        flat = grad_gates.flatten(0, 1)  # [time * batch, 4 * hidden]
        if out.input is not None:
            out.input.copy_(grad_gates @ layer.kernel.to(dtype).T)
        if out.kernel is not None:
            out.kernel.copy_(layer.input.to(dtype).flatten(0, 1).T @ flat)
        if out.recurrent_kernel is not None:
            out.recurrent_kernel.copy_(all_h[:-1].flatten(0, 1).T @ flat)
        for gradient, values in ((out.bias, flat.sum(0)), (out.h0, grad_h), (out.c0, grad_c)):
            if gradient is not None:
                gradient.copy_(values)
