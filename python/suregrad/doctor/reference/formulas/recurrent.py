"""LSTM and GRU cells, the operators that fuse one step of them, and the CPU's fused LSTM layer."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from suregrad.doctor.reference.formulas.elementwise import sigmoid, tanh
from suregrad.doctor.reference.rules import Arguments, Splitter, Unverifiable, rule
from suregrad.doctor.reference.sampling import Axis, Split
from suregrad.doctor.reference.values import Value, joined, total

RELU, TANH, LSTM, GRU = range(4)  # the `mode` of cuDNN, MIOpen and oneDNN


class Activations(NamedTuple):
    """The cells below work on Values or on plain arrays, whichever these take."""

    sigmoid: Callable[[Any], Any]
    tanh: Callable[[Any], Any]


_OF_VALUES = Activations(sigmoid, tanh)


def _chunks(x: Any, count: int) -> list[Any]:
    width = x.shape[-1] // count
    return [x[..., place * width : (place + 1) * width] for place in range(count)]


def _side_by_side(parts: Sequence[Value]) -> Value:
    return joined(lambda arrays: np.concatenate(arrays, -1), parts)


def lstm_cell(sums: Any, c: Any, use: Activations) -> tuple[list[Any], Any, Any]:
    """The input, forget, cell and output gates, and the new h and c."""
    i, f, g, o = _chunks(sums, 4)
    i, f, g, o = use.sigmoid(i), use.sigmoid(f), use.tanh(g), use.sigmoid(o)
    c = f * c + i * g
    return [i, f, g, o], o * use.tanh(c), c


def lstm_cell_gradients(
    gates: Sequence[Any], c_before: Any, tanh_c: Any, to_h: Any, to_c: Any
) -> tuple[list[Any], Any]:
    """Of each gate's sum, and of the earlier c."""
    i, f, g, o = gates
    to_c = to_c + to_h * o * (1 - tanh_c * tanh_c)
    to_sums = [
        to_c * g * i * (1 - i),
        to_c * c_before * f * (1 - f),
        to_c * i * (1 - g * g),
        to_h * tanh_c * o * (1 - o),
    ]
    return to_sums, to_c * f


def gru_cell(from_input: Any, from_hidden: Any, h: Any, use: Activations) -> tuple[list[Any], Any]:
    """What backward needs, in the order of the fused cell's workspace, and the new h."""
    inputs, hidden = _chunks(from_input, 3), _chunks(from_hidden, 3)
    reset, update = (use.sigmoid(inputs[gate] + hidden[gate]) for gate in range(2))
    new = use.tanh(inputs[2] + reset * hidden[2])
    return [reset, update, new, h, hidden[2]], new + update * (h - new)


def gru_cell_gradients(saved: Sequence[Any], to_h: Any) -> tuple[list[Any], list[Any], Any]:
    """Of the gates' sums from the input, of those from h, and of h by its direct path."""
    reset, update, new, h, from_hidden = saved
    to_new = to_h * (1 - update) * (1 - new * new)
    both = [to_new * from_hidden * reset * (1 - reset), to_h * (h - new) * update * (1 - update)]
    return [*both, to_new], [*both, to_new * reset], to_h * update


# ---- One step, fused. CUDA and XPU use these for cells, and for layers without cuDNN. ------------


def _rows(results: int, bias_results: Sequence[int] = ()) -> Splitter:
    """A bias's gradient needs every row, so it is sampled by hidden unit instead."""

    def splits(given: Arguments) -> list[Split]:
        matrices = {key: x for key, x in given.tensors() if x.ndim == 2}
        rows = [Axis(next(iter(matrices.values())).shape[0]), None]
        by_row = Split(dict.fromkeys(matrices, rows), dict.fromkeys(range(results), rows))
        if not bias_results or not given.args[-1]:
            return [by_row]
        units = Axis(min(x.shape[1] for x in matrices.values()))
        narrow = {key: [units] for key, x in matrices.items() if x.shape[1] == units.size}
        wide = [key for key in matrices.keys() - narrow.keys() if isinstance(key, int)]
        positions = {"units": units}
        return [by_row, Split(narrow, dict.fromkeys(bias_results, ()), (), positions, wide)]

    return splits


def _biased(sums: Value, bias: Value | None) -> Value:
    return sums if bias is None else sums + bias


def _saved(workspace: Value, count: int, units: Any) -> list[Value]:
    return [x if units is None else x[:, units] for x in _chunks(workspace, count)]


def _bias_gradient(to_sums: Sequence[Value], width: int, units: Any) -> Value:
    value, error = np.zeros((len(to_sums), width)), np.full((len(to_sums), width), np.inf)
    for gate, part in enumerate(to_sums):
        sums = total(part, 0)
        value[gate, units], error[gate, units] = sums.value, sums.errors
    return Value(value.ravel(), error.ravel())


@rule("_thnn_fused_lstm_cell", _rows(3))
def _fused_lstm_cell(from_input: Value, from_hidden: Value, c: Value, *biases: Any) -> list[Value]:
    first, second = (*biases, None, None)[:2]
    sums = _biased(from_input, first) + _biased(from_hidden, second)
    gates, h, c = lstm_cell(sums, c, _OF_VALUES)
    return [h, c, _side_by_side(gates)]


@rule("_thnn_fused_lstm_cell_backward_impl", _rows(2, [2]))
def _fused_lstm_cell_backward(*given: Any, units: Any = None) -> dict[int, Value]:
    to_h, to_c, c_before, c, workspace, _ = given
    to_h, to_c = (Value(np.zeros(c.shape)) if x is None else x for x in (to_h, to_c))
    to_sums, to_c = lstm_cell_gradients(_saved(workspace, 4, units), c_before, tanh(c), to_h, to_c)
    if units is None:
        return {0: _side_by_side(to_sums), 1: to_c}
    return {2: _bias_gradient(to_sums, workspace.shape[1] // 4, units)}


@rule("_thnn_fused_gru_cell", _rows(2))
def _fused_gru_cell(from_input: Value, from_hidden: Value, h: Value, *biases: Any) -> list[Value]:
    first, second = (*biases, None, None)[:2]
    saved, h = gru_cell(_biased(from_input, first), _biased(from_hidden, second), h, _OF_VALUES)
    return [h, _side_by_side(saved)]


@rule("_thnn_fused_gru_cell_backward", _rows(3, [3, 4]))
def _fused_gru_cell_backward(
    to_h: Value, workspace: Value, has_bias: bool, units: Any = None
) -> dict[int, Value]:
    *to_sums, to_h = gru_cell_gradients(_saved(workspace, 5, units), to_h)
    if units is None:
        return dict(enumerate([*map(_side_by_side, to_sums), to_h]))
    width = workspace.shape[1] // 5
    return {number: _bias_gradient(x, width, units) for number, x in enumerate(to_sums, 3)}


# ---- oneDNN's layer ------------------------------------------------------------------------------


class _Step(NamedTuple):
    time: int
    h_before: Value
    c_before: Value
    gates: Sequence[Value]
    h: Value
    c: Value


def _steps(x: Value, weights: Sequence[Value], h: Value, c: Value, **options: Any) -> list[_Step]:
    if options["mode"] != LSTM:
        raise Unverifiable("it has a float64 reference only for the LSTM")
    inputs = x @ weights[0].mT
    if options["has_biases"]:
        inputs = inputs + weights[2] + weights[3]
    h, c = (state.reshape(*state.shape[-2:]) for state in (h, c))
    steps = []
    for time in range(x.shape[0])[:: -1 if options["reverse"] else 1]:
        steps.append(_Step(time, h, c, *lstm_cell(inputs[time] + h @ weights[1].mT, c, _OF_VALUES)))
        h, c = steps[-1].h, steps[-1].c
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
