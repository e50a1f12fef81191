"""Finds on the tape where a loss compares the model's predictions with their targets."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from suregrad.doctor import host
from suregrad.doctor.host import Array
from suregrad.doctor.trace import tape
from suregrad.doctor.trace.tape import BackwardPass, Entry, Ref
from suregrad.losses import signatures

NLL = ("nll_loss_forward", "nll_loss2d_forward")
OWN_LOSSES = {
    "suregrad::loss": signatures.LossOptions,
    "suregrad::token_stats": signatures.StatsOptions,
}
BCE_WITH_LOGITS = "binary_cross_entropy_with_logits"
ELEMENTWISE = ("mse_loss", "smooth_l1_loss", "huber_loss", "binary_cross_entropy", BCE_WITH_LOGITS)
PRODUCTS = ("mm", "addmm", "bmm", "baddbmm", "mv", "linear", "convolution", "suregrad::multiply")
_LAYERS = ("attention", "_norm", "rnn", "lstm", "embedding", "cdist", "suregrad::")
_COPIES = ("clone", "_to_copy", "cat", "stack", "index", "index_select", "clamp", "clamp_min")
_MEAN = 1  # as a reduction


def is_layer(entry: Entry) -> bool:
    is_named = any(part in entry.name for part in _LAYERS) and "vector_norm" not in entry.name
    return entry.is_function or is_named or entry.name in PRODUCTS


def loss_arithmetic(backward: BackwardPass) -> list[Entry]:
    """The entries between the model's last layers and the loss, and those layers themselves."""
    if loss_arithmetic not in backward.shared:
        found = tape.ancestors(backward.losses, past=lambda entry: not is_layer(entry))
        backward.shared[loss_arithmetic] = found
    entries: list[Entry] = backward.shared[loss_arithmetic]
    return entries


def origin(ref: Ref) -> Entry | None:
    """The entry that computed a result's values, before any copies and clamps."""
    while (writer := ref.writer) is not None and writer.name in _COPIES and writer.refs:
        ref = writer.refs[0]
    return writer


def constant(ref: Any) -> Array | None:
    """The values of an argument that the tape has kept."""
    if not isinstance(ref, Ref) or ref.kept is None or ref.is_written or ref.leaf is not None:
        return None
    return host.values(ref.kept.tensor) if host.is_readable(ref.kept.tensor) else None


class Score(NamedTuple):
    """A row is one token or sample. It has a label, unless the target is made of floats."""

    entry: Entry
    prediction: Ref  # the rows, with one more dimension for the classes or features
    features: int  # that dimension
    labels: Array | None = None  # [rows]
    weights: Array | None = None  # [rows]: the loss's slope by each row's score. 0 if ignored.
    target: Ref | None = None  # of the prediction's shape

    @property
    def rows(self) -> int:
        shape = self.prediction.shape
        return math.prod(shape) // shape[self.features] if len(shape) > 1 else shape[0]

    @property
    def counts(self) -> Array:
        """Which rows the loss depends on."""
        return np.ones(self.rows, bool) if self.weights is None else self.weights != 0


def _upstream(entry: Entry) -> Array:
    """The gradient of the entry's result, flat. It is taken to be 1 where it was not seen."""
    if entry.gradient is not None and entry.gradient.numel():
        return host.values(entry.gradient).reshape(-1)
    return np.ones(1)


def _labelled(
    entry: Entry, x: Ref, features: int, labels: Array, live: Array, upstream: Array
) -> Iterator[Score]:
    if upstream.size in (1, labels.size) and labels.size * x.shape[features] == math.prod(x.shape):
        weights = np.where(live.reshape(-1), upstream, 0.0)
        yield Score(entry, x, features, labels.reshape(-1), weights)


def _of_nll(entry: Entry, upstream: Array) -> Iterator[Score]:
    x, target, _, reduction, ignore_index = entry.args
    if (labels := constant(target)) is not None and len(x.shape) > 1:
        live = labels != ignore_index
        divisor = max(live.sum(), 1) if reduction == _MEAN else 1
        yield from _labelled(entry, x, 1, labels, live, upstream / divisor)


def _shifted(values: Array, shift: int, fill: int) -> Array:
    if not shift:
        return values
    kept = values[..., shift:]
    return np.concatenate([kept, np.full_like(values[..., kept.shape[-1] :], fill)], -1)


def _of_own_loss(entry: Entry, upstream: Array) -> Iterator[Score]:
    head, options = signatures.parse(OWN_LOSSES[entry.name], entry.args)
    if (target := constant(options.target)) is None or not target.ndim:
        return
    labels = _shifted(target, options.shift, options.ignore_index)
    weights = (labels != options.ignore_index).astype(float)
    if (token_weight := constant(getattr(options, "token_weight", None))) is not None:
        weights *= _shifted(np.broadcast_to(token_weight, labels.shape), options.shift, 0)
    if getattr(options, "reduction", "none") == "mean":
        divisor = constant(options.divisor)
        weights /= float(weights.sum() if divisor is None else divisor) or 1.0
    if upstream.size in (1, labels.size):
        with np.errstate(invalid="ignore"):  # an Inf upstream is another check's to report
            upstream = weights.reshape(-1) * upstream
        yield from _labelled(entry, head.input, -1, labels, weights != 0, upstream)


def _of_picks(entry: Entry, upstream: Array) -> Iterator[Score]:
    """`log_probs.gather(-1, labels)`, or `log_probs[arange(n), labels]`."""
    x, is_gather = entry.args[0], entry.name == "gather"
    features, index = entry.args[1:3] if is_gather else (-1, entry.args[1][-1])
    takes_one = is_gather or len(entry.args[1]) == len(x.shape)
    labels = constant(index)
    if takes_one and len(x.shape) > 1 and labels is not None and labels.dtype.kind == "i":
        yield from _labelled(entry, x, features, labels, np.ones(labels.shape, bool), -upstream)


def _of_floats(entry: Entry) -> Iterator[Score]:
    pair = [x for x in entry.args[:2] if isinstance(x, Ref)]
    pair.sort(key=lambda ref: not ref.has_gradient)
    if len(pair) == 2 and pair[0].shape == pair[1].shape and not pair[1].has_gradient:
        maker = origin(pair[0])
        is_soft = maker is not None and maker.name == "_log_softmax"
        if math.prod(pair[0].shape) > 1 and (entry.name != "mul" or is_soft):
            yield Score(entry, pair[0], -1, target=pair[1])


def scores(backward: BackwardPass) -> list[Score]:
    """Those with labels, or if there are none, those with float targets. Call it after the pass."""
    if scores not in backward.shared:
        labelled: list[Score] = []
        others: list[Score] = []
        for entry in (x for x in loss_arithmetic(backward) if x.has_gradient and x.args):
            if entry.name in NLL:
                labelled += _of_nll(entry, _upstream(entry))
            elif entry.name in OWN_LOSSES:
                labelled += _of_own_loss(entry, _upstream(entry))
            elif entry.name in ("gather", "index"):
                labelled += _of_picks(entry, _upstream(entry))
            elif entry.name in (*ELEMENTWISE, "sub", "mul"):
                others += _of_floats(entry)
        usable = [x for x in labelled or others if math.prod(x.prediction.shape)]
        backward.shared[scores] = usable
    found: list[Score] = backward.shared[scores]
    return found
