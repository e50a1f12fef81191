"""A loss is given the wrong kind of values, or shapes that broadcast by accident.

Observes:  the operations between the model's last layer and the loss, on the tape.
Concludes: `bad_loss_input`, for probabilities given to a loss that takes logits; probabilities or
           logits given to one that takes log-probabilities; a log-softmax over the wrong dimension;
           a column of predictions that is compared with a row of targets.
Excuses:   a log-softmax applied twice, which changes nothing; pairs formed on purpose, from two
           predictions, within each sample, or by expanding the tensors.
"""

import math
from collections.abc import Iterator

import torch

from suregrad.backends.interface import Head
from suregrad.doctor.checks import Check, Review
from suregrad.doctor.checks.shared import findings, scores
from suregrad.doctor.report import ERROR, WARNING, Finding
from suregrad.doctor.trace.events import OperationCall
from suregrad.doctor.trace.places import Place
from suregrad.doctor.trace.record import Trace
from suregrad.doctor.trace.tape import BackwardPass, Entry, Ref

_Trouble = tuple[str, str, str]  # the severity, the message and the fix
_Shape = tuple[int, ...]
_NORMALISER = "logsumexp, as in Categorical(logits=...),"
_SOFTMAX, _SIGMOID = "_softmax", "sigmoid"
_SQUASHED = "Between 0 and 1, they can never give a confident prediction, and the loss stalls."


def _maker(ref: object) -> str:
    origin = scores.origin(ref) if isinstance(ref, Ref) and ref.has_gradient else None
    return origin.name if origin else ""


def _expects_logits(entry: Entry) -> str | None:
    """The name by which the user knows this loss, if its first argument must hold logits."""
    if entry.name in (*scores.OWN_LOSSES, "suregrad::soft"):
        head = Head(*entry.args[: len(Head._fields)])
        return "cross_entropy" if head.linear_weight is None else None
    names = {"_log_softmax": "cross_entropy or log_softmax", "logsumexp": _NORMALISER}
    return {**names, scores.BCE_WITH_LOGITS: "BCEWithLogitsLoss"}.get(entry.name)


def _squashed_twice(entry: Entry) -> Iterator[_Trouble]:
    loss, maker = _expects_logits(entry), _maker(entry.args[0])
    if loss and maker in (_SOFTMAX, _SIGMOID):
        name = maker.lstrip("_")
        is_same = (maker == _SIGMOID) == (entry.name == scores.BCE_WITH_LOGITS)
        yield (
            ERROR if is_same else WARNING,
            f"{loss} takes logits, but is given the probabilities from a {name}. {_SQUASHED}",
            f"Remove the {name} before the loss, and apply it only where you need probabilities.",
        )


def _not_logarithms(entry: Entry, has_logsumexp: bool) -> Iterator[_Trouble]:
    """With a logsumexp beside it, nll_loss only picks each label's logit."""
    if entry.name in scores.NLL and not has_logsumexp:
        loss, maker = "nll_loss", _maker(entry.args[0])
    elif entry.name.endswith("ctc_loss"):
        loss, maker = "ctc_loss", _maker(entry.args[0])
    elif entry.name in ("mul", "sub") and entry.place.torch_function == "kl_div":
        # It multiplies the target by its input, or with log_target subtracts the input from it.
        is_plain = not any(x.writer and x.writer.place == entry.place for x in entry.refs)
        loss, maker = "kl_div", _maker(entry.args[1]) if is_plain else ""
    else:
        return
    if maker in (_SOFTMAX, _SIGMOID) or maker in scores.PRODUCTS:
        what = "raw logits" if maker in scores.PRODUCTS else "probabilities"
        yield (
            WARNING if loss == "nll_loss" else ERROR,
            f"{loss} takes log-probabilities, but is given {what}.",
            "Give it log_softmax(logits).",
        )


def _over_other_dimension(entry: Entry) -> Iterator[_Trouble]:
    x = entry.args[0]
    if entry.name not in scores.NLL or x.writer is None or x.writer.name != "_log_softmax":
        return
    normalised, dim = x.writer.results[0].layout, x.writer.args[1]
    if len(x.shape) > 1 and x.shape[1] > 1 and normalised.stride[dim] != x.layout.stride[1]:
        yield (
            WARNING,
            f"nll_loss has {x.shape[1]:,} classes, but the log_softmax before it normalises "
            f"another dimension, of size {normalised.shape[dim]:,}.",
            "Give log_softmax the classes' dimension, which is usually -1.",
        )


def _broadcast(prediction: _Shape, target: _Shape, severity: str) -> Iterator[_Trouble]:
    """It is an accident if it crosses the samples: the first dimension turns up twice."""
    whole = tuple(torch.broadcast_shapes(prediction, target))
    is_repeated = math.prod(whole) > math.prod(prediction) > 1
    is_pair_on_purpose = len(prediction) == len(target) > 2 and prediction[0] == target[0]
    if is_repeated and whole[0] == whole[1] == prediction[0] and not is_pair_on_purpose:
        yield (
            severity,
            f"Predictions of shape {list(prediction)} and targets of shape {list(target)} are "
            f"broadcast to {list(whole)}, so each prediction meets every sample's target.",
            "Give them the same shape, with squeeze(-1) or unsqueeze(-1), also in the terms from "
            "which the targets are computed.",
        )


def _broadcast_by_hand(entry: Entry) -> Iterator[_Trouble]:
    pair = [x for x in entry.args[:2] if isinstance(x, Ref)]
    if entry.name not in ("sub", "mul") or sorted(x.has_gradient for x in pair) != [False, True]:
        return
    target, prediction = (x.shape for x in sorted(pair, key=lambda ref: ref.has_gradient))
    is_column = len(prediction) != len(target) and math.prod(prediction) == math.prod(target)
    is_square = entry.name == "sub" and len(target) == 2 and target[0] == target[1]
    if (is_column or is_square) and pair[0].slot is not pair[1].slot:
        yield from _broadcast(prediction, target, WARNING)


class BadLossInput(Check):
    order = 41
    subject = "the loss's inputs"

    def __init__(self) -> None:
        self._findings: dict[object, Finding] = {}
        # One of torch's losses expands both its arguments. These are their shapes before that.
        self._expanded: dict[Place, dict[bool, _Shape]] = {}  # by whether each requires grad

    def on_operation(self, call: OperationCall) -> None:
        if call.about.name == "expand" and call.place.torch_function.endswith("_loss"):
            (tensor,) = call.inputs
            shapes = self._expanded.setdefault(call.place, {})
            shapes[tensor.requires_grad] = tuple(tensor.shape)
            shapes.setdefault(not tensor.requires_grad, tuple(call.given.args[1]))

    def _troubles(self, entry: Entry, names: set[str]) -> Iterator[_Trouble]:
        yield from _squashed_twice(entry)
        yield from _not_logarithms(entry, has_logsumexp="logsumexp" in names)
        yield from _over_other_dimension(entry)
        if shapes := self._expanded.pop(entry.place, None):
            yield from _broadcast(shapes[True], shapes[False], ERROR)
        elif not entry.place.torch_function:
            yield from _broadcast_by_hand(entry)

    def before_pass(self, trace: Trace, backward: BackwardPass) -> None:
        entries = [x for x in scores.loss_arithmetic(backward) if x.has_gradient and x.args]
        names = {entry.name for entry in entries}
        for entry in (x for x in entries if not x.is_function):
            for trouble in self._troubles(entry, names):
                finding = findings.at(trace, entry, "bad_loss_input", *trouble)
                self._findings.setdefault((entry.place.lines, finding.fix), finding)
        self._expanded.clear()

    def conclude(self, review: Review) -> None:
        review.report.findings += self._findings.values()
