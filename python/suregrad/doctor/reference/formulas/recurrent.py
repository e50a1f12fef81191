"""The CPU's fused LSTM layer."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from suregrad.doctor.reference.formulas.elementwise import sigmoid, tanh
from suregrad.doctor.reference.rules import Unverifiable, rule
from suregrad.doctor.reference.values import Value, joined, total

_LSTM = 2


class _Step(NamedTuple):
    time: int
    h_before: Value
    c_before: Value
    gates: Sequence[Value]  # input, forget, cell, output
    h: Value
    c: Value


def _steps(x: Value, weights: Sequence[Value], h: Value, c: Value, **options: Any) -> list[_Step]:
    if options["mode"] != _LSTM:
        raise Unverifiable("it has a float64 reference only for the LSTM")
    inputs = x @ weights[0].mT
    if options["has_biases"]:
        inputs = inputs + weights[2] + weights[3]
    h, c = (state.reshape(*state.shape[-2:]) for state in (h, c))
    width, steps = h.shape[-1], []
    for time in range(x.shape[0])[:: -1 if options["reverse"] else 1]:
        sums = inputs[time] + h @ weights[1].mT
        parts = [sums[:, gate * width : (gate + 1) * width] for gate in range(4)]
        i, f, g, o = sigmoid(parts[0]), sigmoid(parts[1]), tanh(parts[2]), sigmoid(parts[3])
        cell = f * c + i * g
        steps.append(_Step(time, h, c, (i, f, g, o), o * tanh(cell), cell))
        h, c = steps[-1].h, cell
    return steps


def _over_time(steps: Sequence[_Step], parts: Sequence[Value]) -> Value:
    return joined(np.stack, parts if steps[0].time == 0 else parts[::-1])


@rule("mkldnn_rnn_layer", product="rnn")
def _layer(x: Value, *rest: Any) -> list[Value]:
    steps = _steps(x, rest[:4], *rest[4:6], reverse=rest[6], mode=rest[8], has_biases=rest[11])
    return [_over_time(steps, [step.h for step in steps]), steps[-1].h, steps[-1].c]


@rule("mkldnn_rnn_layer_backward", product="rnn", barely_read=(22,))
def _layer_backward(x: Value, *rest: Any) -> list[Value | None]:
    weights, (upstream, to_h, to_c), has_biases = rest[:4], rest[9:12], rest[16]
    steps = _steps(x, weights, *rest[4:6], reverse=rest[12], mode=rest[13], has_biases=has_biases)
    zeros = Value(np.zeros(steps[0].h.shape))
    to_h, to_c = (zeros if each is None else each.reshape(*zeros.shape) for each in (to_h, to_c))
    to_sums: list[Value] = []
    for step in reversed(steps):
        (i, f, g, o), squashed = step.gates, tanh(step.c)
        to_h = to_h if upstream is None else to_h + upstream[step.time]
        to_c = to_c + to_h * o * (1 - squashed * squashed)
        parts = [
            to_c * g * i * (1 - i),
            to_c * step.c_before * f * (1 - f),
            to_c * i * (1 - g * g),
            to_h * squashed * o * (1 - o),
        ]
        to_sums.insert(0, joined(lambda arrays: np.concatenate(arrays, 1), parts))
        to_h, to_c = to_sums[0] @ weights[1], to_c * f
    sums, before = _over_time(steps, to_sums), _over_time(steps, [step.h_before for step in steps])
    flat = sums.reshape(-1, sums.shape[-1])
    to_weights = [flat.mT @ each.reshape(-1, each.shape[-1]) for each in (x, before)]
    to_bias = total(flat, 0) if has_biases else None
    return [sums @ weights[0], *to_weights, to_bias, to_bias, to_h, to_c]
