"""The LSTM in NumPy's float64. The first-use check and the doctor compare backends with it."""

from typing import Any

import numpy as np

Array = Any


def _sigmoid(x: Array) -> Array:
    return (1 + np.tanh(x / 2)) / 2


class Float64LSTM:
    """Runs forward on the fields of a `Layer`, as arrays. `h` and `c` hold every step's state."""

    def __init__(
        self,
        input: Array,
        kernel: Array,
        recurrent_kernel: Array,
        bias: Array,
        h0: Array | None,
        c0: Array | None,
        update: Array | None,
    ) -> None:
        self._input, self._kernel, self._recurrent_kernel = input, kernel, recurrent_kernel
        (time, batch, _), hidden = input.shape, len(recurrent_kernel)
        self._update = np.broadcast_to(1.0 if update is None else update, (time, batch, hidden))
        h, c = np.zeros((2, time + 1, batch, hidden))  # from the initial state on
        h[0], c[0] = (0 if each is None else each for each in (h0, c0))
        self._gates = []
        for t, from_input in enumerate(input @ kernel + bias):
            i, g, f, o = np.split(from_input + h[t] @ recurrent_kernel, 4, -1)
            i, g, f, o = _sigmoid(i), np.tanh(g), _sigmoid(f), _sigmoid(o)
            self._gates.append((i, g, f, o))
            c[t + 1] = f * c[t] + i * g
            h[t + 1] = h[t] + self._update[t] * (o * np.tanh(c[t + 1]) - h[t])
        self._previous_h, self._previous_c, self.h, self.c = h[:-1], c[:-1], h[1:], c[1:]

    def gradients(self, upstream_h: Array | None, upstream_c: Array | None) -> list[Array]:
        """The fields of `Gradients`, from the gradients of every step's h and c."""
        time, batch, hidden = self.h.shape
        grad_h, grad_c = np.zeros((2, batch, hidden))
        grad_gates = np.zeros((time, batch, 4 * hidden))  # before their sigmoid or tanh
        for t, (i, g, f, o) in reversed(list(enumerate(self._gates))):
            grad_h = grad_h if upstream_h is None else grad_h + upstream_h[t]
            grad_c = grad_c if upstream_c is None else grad_c + upstream_c[t]
            grad_new_h, tanh_c = self._update[t] * grad_h, np.tanh(self.c[t])
            grad_c = grad_c + grad_new_h * o * (1 - tanh_c**2)
            slopes = i * (1 - i), 1 - g**2, f * (1 - f), o * (1 - o)
            factors = grad_c * g, grad_c * i, grad_c * self._previous_c[t], grad_new_h * tanh_c
            grad_gates[t] = np.concatenate(slopes, -1) * np.concatenate(factors, -1)
            grad_h = grad_h - grad_new_h + grad_gates[t] @ self._recurrent_kernel.T
            grad_c = grad_c * f
        steps = (0, 1)  # the axes of time and batch
        kernels = (
            np.tensordot(x, grad_gates, (steps, steps)) for x in (self._input, self._previous_h)
        )
        return [grad_gates @ self._kernel.T, *kernels, grad_gates.sum(steps), grad_h, grad_c]
