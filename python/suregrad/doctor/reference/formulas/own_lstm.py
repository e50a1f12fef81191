"""suregrad's own LSTM."""

from typing import Any

import numpy as np

from suregrad.doctor.reference.formulas.own import check_size, operator
from suregrad.doctor.reference.values import Value, precision
from suregrad.recurrent import exact
from suregrad.recurrent.interface import Layer

_FIELDS = len(Layer._fields)


def _arrays(values: Any) -> list[Any]:
    return [None if each is None else each.value for each in values]


def _runs(layer: Any) -> list[exact.Run]:
    """The second has its operands nudged by a rounding, to show how the recurrence grows one."""
    (time, batch, inputs), (hidden, gates) = layer[0].shape, layer[2].shape
    check_size(time * batch * (inputs + hidden) * gates)
    arrays, generator = _arrays(layer), np.random.default_rng(0)
    unit = precision().unit + precision().product
    nudged = [x * (1 + unit * generator.standard_normal(x.shape)) for x in arrays[:4]]
    return [exact.Run(arrays), exact.Run([*nudged, *arrays[4:]])]


def _value(right: Any, nudged: Any) -> Value:
    size, drift = (np.abs(each).max(initial=0) for each in (right, nudged - right))
    return Value(right, float(4 * (drift + precision().unit * size) + precision().tiny))


@operator("lstm")
def _forward(*arguments: Any) -> list[Value]:
    right, nudged = _runs(arguments[:_FIELDS])
    return [_value(right.h[1:], nudged.h[1:]), _value(right.c[1:], nudged.c[1:])]


@operator("lstm_gradients")
def _backward(*arguments: Any) -> list[Value | None]:
    upstream, needs = _arrays(arguments[_FIELDS : _FIELDS + 2]), arguments[-2]
    found = zip(*(run.gradients(*upstream) for run in _runs(arguments[:_FIELDS])), strict=True)
    return [_value(*pair) if needed else None for pair, needed in zip(found, needs, strict=True)]
