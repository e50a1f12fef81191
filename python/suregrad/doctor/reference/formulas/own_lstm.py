"""suregrad's own LSTM. Its operators' named inputs hold a `Value` here in place of each tensor."""

from typing import Any

import numpy as np

from suregrad.doctor.reference.formulas.own import check_size, operator
from suregrad.doctor.reference.values import Value, precision
from suregrad.recurrent.float64 import Float64LSTM
from suregrad.recurrent.operators import BackwardInputs, ForwardInputs


def _arrays(values: Any) -> list[Any]:
    return [None if each is None else each.value for each in values]


def _exact_and_perturbed(layer: Any) -> tuple[Float64LSTM, Float64LSTM]:
    """The second run's input and weights are perturbed by about one rounding error.

    How far it drifts from the first shows how much the recurrence amplifies such errors.
    """
    (time, batch, inputs), (hidden, gates) = layer.input.shape, layer.recurrent_kernel.shape
    check_size(time * batch * (inputs + hidden) * gates)
    arrays = _arrays(layer)
    *exact, h0, c0, update = arrays
    generator, unit = np.random.default_rng(0), precision().unit + precision().product
    perturbed = [x * (1 + unit * generator.standard_normal(x.shape)) for x in exact]
    return Float64LSTM(*arrays), Float64LSTM(*[*perturbed, h0, c0, update])


def _with_tolerance(exact: Any, perturbed: Any) -> Value:
    size, drift = (np.abs(each).max(initial=0) for each in (exact, perturbed - exact))
    return Value(exact, float(4 * (drift + precision().unit * size) + precision().tiny))


@operator("lstm")
def _forward(*flat: Any) -> list[Value]:
    exact, perturbed = _exact_and_perturbed(ForwardInputs.unpack(flat).layer)
    return [_with_tolerance(exact.h, perturbed.h), _with_tolerance(exact.c, perturbed.c)]


@operator("lstm_gradients")
def _backward(*flat: Any) -> list[Value | None]:
    call = BackwardInputs.unpack(flat)
    upstream = _arrays(call.upstream)
    exact, perturbed = (run.gradients(*upstream) for run in _exact_and_perturbed(call.layer))
    gradients = zip(exact, perturbed, call.needs, strict=True)
    return [_with_tolerance(right, other) if needed else None for right, other, needed in gradients]
