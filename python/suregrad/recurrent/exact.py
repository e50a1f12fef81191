"""The LSTM in NumPy's float64, which the first-use check and the doctor hold backends to."""

from collections.abc import Sequence
from typing import Any

import numpy as np


def _sigmoid(x: Any) -> Any:
    return (1 + np.tanh(x / 2)) / 2


class Run:
    """Takes the fields of a `Layer`, as arrays."""

    def __init__(self, layer: Sequence[Any]) -> None:
        self._x, self._kernel, self._recurrent_kernel, bias, h0, c0, update = layer
        (time, batch, _), hidden = self._x.shape, len(self._recurrent_kernel)
        self._update = np.broadcast_to(1.0 if update is None else update, (time, batch, hidden))
        self.h, self.c = np.zeros((2, time + 1, batch, hidden))
        self.h[0], self.c[0] = (0 if each is None else each for each in (h0, c0))
        self._gates = []
        for t, z in enumerate(self._x @ self._kernel + bias):
            i, g, f, o = np.split(z + self.h[t] @ self._recurrent_kernel, 4, -1)
            i, g, f, o = _sigmoid(i), np.tanh(g), _sigmoid(f), _sigmoid(o)
            self._gates.append((i, g, f, o))
            self.c[t + 1] = f * self.c[t] + i * g
            self.h[t + 1] = self.h[t] + self._update[t] * (o * np.tanh(self.c[t + 1]) - self.h[t])

    def gradients(self, of_h: Any, of_c: Any) -> list[Any]:
        of_h, of_c = (np.zeros(self._update.shape) if x is None else x for x in (of_h, of_c))
        to_h, to_c = np.zeros((2, *self.h.shape[1:]))
        to_z = np.zeros((*self._x.shape[:2], self._kernel.shape[1]))
        for t, (i, g, f, o) in reversed(list(enumerate(self._gates))):
            to_h = to_h + of_h[t]
            to_new, squashed = self._update[t] * to_h, np.tanh(self.c[t + 1])
            to_c = to_c + of_c[t] + to_new * o * (1 - squashed**2)
            slopes = i * (1 - i), 1 - g**2, f * (1 - f), o * (1 - o)
            factors = to_c * g, to_c * i, to_c * self.c[t], to_new * squashed
            to_z[t] = np.concatenate(slopes, -1) * np.concatenate(factors, -1)
            to_h, to_c = to_h - to_new + to_z[t] @ self._recurrent_kernel.T, to_c * f
        weights = (np.tensordot(x, to_z, ((0, 1), (0, 1))) for x in (self._x, self.h[:-1]))
        return [to_z @ self._kernel.T, *weights, to_z.sum((0, 1)), to_h, to_c]
