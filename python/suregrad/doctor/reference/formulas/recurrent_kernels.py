"""The whole recurrent networks of cuDNN, MIOpen and MPS.

An error bound that is carried from step to step soon outgrows the values. So the network is run
again with coarser rounding than the kernel's, and the drift between the runs sets the tolerance.
Backward repeats the forward, because what the kernels save for it is in layouts of their own.
"""

import functools
import math
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from suregrad.doctor.host import Array
from suregrad.doctor.reference.formulas.recurrent import LSTM, RELU
from suregrad.doctor.reference.formulas.recurrent_network import EXACT, Arithmetic, Network, Run
from suregrad.doctor.reference.formulas.signatures import Signature, signatures
from suregrad.doctor.reference.rules import Arguments, Unverifiable, rule
from suregrad.doctor.reference.sampling import Axis, Split, TensorAxes
from suregrad.doctor.reference.values import Value, precision

_OPERATORS = """
    _cudnn_rnn _cudnn_rnn_backward miopen_rnn miopen_rnn_backward _lstm_mps lstm_mps_backward
"""
_OPAQUE = "weight_buf dropout_state reserve z_state cell_state_fwd layersOutputs"
_FIRST_WEIGHT = 3  # among backward's results, after the gradients of the input, h and c
_MOST_PRODUCTS, _MOST_STATES = 1 << 34, 1 << 23
_MARGIN = 4
_FEW_UNITS = 16  # with fewer, one run's drift may be small by chance


def _named(signature: Signature, args: Sequence[Any], kwargs: Any) -> dict[str, Any]:
    """MPS's arguments are completed to cuDNN's."""
    given = {"mode": LSTM, "batch_sizes": [], "output_mask": [True] * 4}
    found: dict[str, Any] = {**given, **signature.bind(args, kwargs)}
    if "cx" not in found:
        found["hx"], found["cx"] = found["hx"]
    return found


def _is_too_large(given: dict[str, Any], batch: int) -> bool:
    steps = len(given["batch_sizes"]) or given["input"].shape[int(given["batch_first"])]
    weights = sum(math.prod(each.shape) for each in given["weight"])
    states = given["hx"] if given["cx"] is None else given["cx"]
    units = states.shape[0] * states.shape[2]
    return bool(steps * batch * weights > _MOST_PRODUCTS or steps * batch * units > _MOST_STATES)


def _splits(signature: Signature, arguments: Arguments) -> list[Split]:
    given = _named(signature, *arguments)
    if given["dropout"] and given["train"] and given["num_layers"] > 1:
        raise Unverifiable("its dropout mask stays inside the kernel")
    batch = Axis(given["hx"].shape[1])
    state = [batch, None]
    sequence: TensorAxes = [batch, None, None] if given["batch_first"] else state
    sequence = () if given["batch_sizes"] else sequence
    axes = dict.fromkeys(("input", "output", "grad_output"), sequence)
    axes |= dict.fromkeys(("hx", "cx", "grad_hy", "grad_cy"), state)
    results = {0: sequence, 1: state, 2: state}
    needed = [*given["output_mask"][:2], given["output_mask"][2] and given["mode"] == LSTM]
    results = {number: dims for number, dims in results.items() if needed[number]}
    sampled = Split(signature.keyed(axes), results, positions={"batch": batch}, bounded=True)
    if "backward" not in signature.name or not given["output_mask"][3]:
        return [sampled]
    # The weights' gradients are sums over the whole batch.
    numbers = [*results, *range(_FIRST_WEIGHT, _FIRST_WEIGHT + len(given["weight"]))]
    whole = Split({}, dict.fromkeys(numbers, ()), positions={"batch": batch}, bounded=True)
    return [sampled, whole] if results and _is_too_large(given, batch.size) else [whole]


class _Layout:
    """Between the kernel's sequences and [time, batch, feature]."""

    def __init__(self, given: dict[str, Any]) -> None:
        self._shape, self._rows = given["input"].shape, None
        self._axes = (1, 0, 2) if given["batch_first"] else (0, 1, 2)
        if given["batch_sizes"]:
            sizes = np.array(given["batch_sizes"])[:, None]
            self.alive = given["batch"] < sizes
            self._rows = (np.cumsum(sizes, 0) - sizes + given["batch"])[self.alive]
        else:
            self.alive = np.ones([self._shape[axis] for axis in self._axes[:2]], bool)

    def read(self, x: Value) -> Array:
        if self._rows is None:
            return x.value.transpose(self._axes)
        padded = np.zeros((*self.alive.shape, x.shape[-1]))
        padded[self.alive] = x[self._rows].value
        return padded

    def write(self, x: Value) -> Value:
        if self._rows is None:
            return Value(x.value.transpose(self._axes), x.error)
        value, error = np.zeros((self._shape[0], x.shape[-1])), np.full((self._shape[0], 1), np.inf)
        value[self._rows], error[self._rows] = x.value[self.alive], x.error
        return Value(value, error)


def _coarse(roundoff: float) -> Arithmetic:
    """Real rounding, unlike noise, also shows where a sum stalls or a gate sticks at 1."""
    now, splitter = precision(), 2.0 ** (53 + math.floor(math.log2(roundoff))) + 1

    def on_grid(x: Array, spacing: float) -> Array:
        return np.rint(x / spacing) * spacing

    def stored(x: Array) -> Array:
        scaled = x * splitter
        x = scaled - (scaled - x)  # Veltkamp's way to drop the low digits
        if now.limit < 1e30:  # float16 overflows and underflows in ordinary use
            return np.where(np.abs(x) > now.limit / 2, np.nan, on_grid(x, now.tiny))
        return x

    # Approximations of the activations are accurate beside 1, and not always beside their result.
    return Arithmetic(stored, lambda x: stored(on_grid(x, now.wide / 8)))


def _follow_relus(exact: Run, others: Sequence[Run], output: Array) -> None:
    """Rounding decides whether a ReLU near 0 passes its gradient on.

    The last layer's output shows what the kernel did. In the other layers, the coarse runs take the
    opposite side wherever that is in doubt.
    """
    for run in others:
        for right, coarse in zip(exact.layers, run.layers, strict=True):
            doubt = 2 * np.sqrt(np.square(coarse.sums - right.sums).mean())
            coarse.active = right.active ^ (np.abs(right.sums) < doubt)
    parts = np.split(output, output.shape[-1] // exact.layers[-1].h.shape[-1], -1)
    for run in (exact, *others):
        for layer, part in zip(run.layers[-len(parts) :], parts, strict=True):
            layer.active = part > 0


def _runs(given: dict[str, Any], layout: _Layout) -> list[Run]:
    """The exact run. Then one with four times the kernel's rounding, and maybe two finer ones."""
    weights, h = [each.value for each in given["weight"]], given["hx"].value
    each = len(weights) // len(h)
    grouped = [weights[first : first + each] for first in range(0, len(weights), each)]
    network = Network(given["mode"], 1 + given["bidirectional"], grouped, layout.alive[..., None])
    c = np.zeros((*h.shape[:2], 1)) if given["mode"] != LSTM else given["cx"].value
    roundoff = (precision().unit + precision().product) / 4
    coarse = [_coarse(roundoff / 2**finer) for finer in range(1 + 2 * (h.shape[2] < _FEW_UNITS))]
    return [Run(network, use, layout.read(given["input"]), h, c) for use in (EXACT, *coarse)]


def _gradients(given: dict[str, Any], layout: _Layout, runs: Sequence[Run]) -> list[list[Array]]:
    if given["mode"] == RELU:
        _follow_relus(runs[0], runs[1:], layout.read(given["output"]))
    upstream = [np.zeros(each.shape) for each in runs[0].results]
    if given["grad_output"] is not None:
        upstream[0] = layout.read(given["grad_output"])
    for place, name in enumerate(["grad_hy", "grad_cy"][: 1 + (given["mode"] == LSTM)], 1):
        upstream[place] = upstream[place] if given[name] is None else given[name].value
    return [run.gradients(*upstream) for run in runs]


def _with_tolerance(exact: Array, *coarse: Array) -> Value:
    drifts = [np.abs(each - exact).max() * 2**finer for finer, each in enumerate(coarse)]
    rounding = precision().unit * np.abs(exact).max() + precision().tiny
    return Value(exact, float(_MARGIN * (sum(drifts) + rounding)))


def _formula(
    signature: Signature, *args: Any, wanted: Collection[int], **kwargs: Any
) -> dict[int, Value]:
    given = _named(signature, args, kwargs)
    if _is_too_large(given, len(given["batch"])):
        what = "its weights' gradients are" if max(wanted) >= _FIRST_WEIGHT else "it is"
        raise Unverifiable(f"{what} too large to check")
    layout = _Layout(given)
    runs = _runs(given, layout)
    is_backward = "backward" in signature.name
    results = _gradients(given, layout, runs) if is_backward else [run.results for run in runs]
    # A gradient scaler tries scales that overflow. Any result may follow, in every output.
    if not all(np.abs(x).max() < precision().limit / 4 for x in (*runs[1].results, *results[1])):
        return dict.fromkeys(wanted, Value(0.0, np.inf))
    found = {number: _with_tolerance(*(each[number] for each in results)) for number in wanted}
    # Zeros would pass for such a result. A first state's gradient alone may fade into its error.
    main = [x for number, x in found.items() if number == 0 or number >= _FIRST_WEIGHT]
    if any(x.error >= np.abs(x.value).max() > _MARGIN * precision().tiny for x in main):
        raise Unverifiable("its rounding errors can grow as large as its results")
    if 0 in found:
        found[0] = layout.write(found[0])
    return found


for _signature in signatures(_OPERATORS, params="weight", grad_y="grad_output"):
    rule(
        f"{_signature.name}.",
        functools.partial(_splits, _signature),
        knows_wanted=True,
        barely_read=_signature.places(_OPAQUE),
        product="rnn",
    )(functools.partial(_formula, _signature))
