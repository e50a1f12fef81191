"""A whole recurrent network on plain float64 arrays: any cell, depth, direction and lengths.

Sequences are [time, batch, feature], and states [layer and direction, batch, feature].
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from suregrad.doctor.host import Array
from suregrad.doctor.reference.formulas import recurrent
from suregrad.doctor.reference.formulas.recurrent import GRU, LSTM, RELU, Activations


class Network(NamedTuple):
    mode: int
    directions: int
    weights: Sequence[Sequence[Array]]  # for each layer and direction, in `torch.nn.LSTM`'s order
    alive: Array  # [time, batch, 1]: where a sequence has not ended


class Arithmetic(NamedTuple):
    """What happens to each value that a kernel would store, and to each activation."""

    stored: Callable[[Array], Array]
    activated: Callable[[Array], Array]

    @property
    def activations(self) -> Activations:
        return Activations(
            lambda x: self.activated(1 / (1 + np.exp(-x))), lambda x: self.activated(np.tanh(x))
        )


EXACT = Arithmetic(lambda x: x, lambda x: x)


class _Step(NamedTuple):
    h_before: Array
    c_before: Array
    saved: Any  # what the cell's gradients need
    unprojected: Array
    c: Array


class Layer:
    """One direction of one layer. Making it runs its forward."""

    def __init__(self, network: Network, number: int, use: Arithmetic, *given: Array) -> None:
        self.mode, self._alive, self._use = network.mode, network.alive, use
        weights = [use.stored(each) for each in network.weights[number]]
        self._input_weight, self._hidden_weight = weights[:2]
        self._biases = weights[2:4] if len(weights) >= 4 else []
        self._projection = weights[-1] if len(weights) % 2 else None
        x, self.h, self.c = map(use.stored, given)
        self._x, self._times = x, range(len(x))[:: -1 if number % network.directions else 1]
        self._steps: dict[int, _Step] = {}
        self.output = np.zeros((*x.shape[:2], self.h.shape[-1]))
        self.sums = np.zeros(self.output.shape) if self.mode == RELU else np.zeros(0)
        self._forward()
        self.active = self.sums > 0  # where a ReLU passes the gradient on

    def _forward(self) -> None:
        stored, use = self._use.stored, self._use.activations
        first, second = self._biases or (0.0, 0.0)
        inputs = stored(_product(self._x, self._input_weight.T) + first)
        for time in self._times:
            hidden, c = stored(self.h @ self._hidden_weight.T + second), self.c
            saved: Any
            if self.mode == LSTM:
                saved, h, c = recurrent.lstm_cell(stored(inputs[time] + hidden), c, use)
            elif self.mode == GRU:
                saved, h = recurrent.gru_cell(inputs[time], hidden, self.h, use)
            elif self.mode == RELU:
                self.sums[time] = inputs[time] + hidden
                saved = h = np.maximum(self.sums[time], 0)
            else:
                saved = h = use.tanh(inputs[time] + hidden)
            h, c, alive = stored(h), stored(c), self._alive[time]
            self._steps[time] = _Step(self.h, self.c, saved, h, c)
            h = h if self._projection is None else stored(h @ self._projection.T)
            self.output[time] = np.where(alive, h, 0)
            self.h, self.c = np.where(alive, h, self.h), np.where(alive, c, self.c)

    def _cell_gradients(self, time: int, to_h: Array, to_c: Array) -> tuple[Any, ...]:
        """Of the sums from the input and from h, and of h and c by their direct paths."""
        step = self._steps[time]
        if self.mode == GRU:
            *to_sums, to_h = recurrent.gru_cell_gradients(step.saved, to_h)
            return *(np.concatenate(parts, -1) for parts in to_sums), to_h, to_c
        if self.mode == LSTM:
            tanh_c = self._use.activations.tanh(step.c)
            parts, to_c = recurrent.lstm_cell_gradients(
                step.saved, step.c_before, tanh_c, to_h, to_c
            )
            to_sum = np.concatenate(parts, -1)
        else:
            to_sum = to_h * (self.active[time] if self.mode == RELU else 1 - step.saved**2)
        return to_sum, to_sum, 0.0, to_c

    def backward(self, upstream: Array, to_h: Array, to_c: Array) -> list[Array]:
        """The gradients of the input, of the first h and c, and of each weight."""
        stored, shape = self._use.stored, (*self._x.shape[:2], len(self._input_weight))
        to_inputs, to_hidden, to_output = np.zeros(shape), np.zeros(shape), np.zeros(upstream.shape)
        for time in reversed(self._times):
            alive = self._alive[time]
            to_new = to_output[time] = np.where(alive, stored(to_h + upstream[time]), 0)
            to_new = to_new if self._projection is None else stored(to_new @ self._projection)
            found = self._cell_gradients(time, to_new, np.where(alive, to_c, 0))
            to_inputs[time], to_hidden[time] = stored(found[0]), stored(found[1])
            to_h = np.where(alive, stored(to_hidden[time] @ self._hidden_weight + found[2]), to_h)
            to_c = np.where(alive, stored(found[3]), to_c)
        steps = [self._steps[time] for time in range(len(self._x))]
        before = np.stack([step.h_before for step in steps])
        to_weights = [_outer(to_inputs, self._x), _outer(to_hidden, before)]
        to_weights += [to_inputs.sum((0, 1)), to_hidden.sum((0, 1))] if self._biases else []
        if self._projection is not None:
            to_weights.append(_outer(to_output, np.stack([step.unprojected for step in steps])))
        return [stored(_product(to_inputs, self._input_weight)), to_h, to_c, *to_weights]


def _flat(sequence: Array) -> Array:
    return sequence.reshape(-1, sequence.shape[-1])


def _product(sequence: Array, matrix: Array) -> Array:
    result: Array = _flat(sequence) @ matrix
    return result.reshape(*sequence.shape[:2], -1)


def _outer(a: Array, b: Array) -> Array:
    result: Array = _flat(a).T @ _flat(b)
    return result


class Run:
    """The network's forward. A cell without a c is given any array that has a row for each h."""

    def __init__(self, network: Network, use: Arithmetic, x: Array, h: Array, c: Array) -> None:
        self._directions, self.layers = network.directions, list[Layer]()
        for first in range(0, len(network.weights), network.directions):
            numbers = range(first, first + network.directions)
            self.layers += [Layer(network, each, use, x, h[each], c[each]) for each in numbers]
            x = np.concatenate([layer.output for layer in self.layers[first:]], -1)
        states = zip(*((layer.h, layer.c) for layer in self.layers), strict=True)
        self.results = [x, *map(np.stack, states)]

    def gradients(self, upstream: Array, to_h: Array, to_c: Array) -> list[Array]:
        """Of the input, of the first h and c, and of every weight."""
        found: list[list[Array]] = []
        for first in reversed(range(0, len(self.layers), self._directions)):
            parts = enumerate(np.split(upstream, self._directions, -1), first)
            found = [self.layers[n].backward(part, to_h[n], to_c[n]) for n, part in parts] + found
            upstream = np.sum([each[0] for each in found[: self._directions]], 0)
        states = [np.stack([each[place] for each in found]) for place in (1, 2)]
        return [upstream, *states, *(weight for each in found for weight in each[3:])]
