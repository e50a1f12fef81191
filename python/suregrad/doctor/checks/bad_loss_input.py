"""A loss is given the wrong kind of values, or shapes that broadcast by accident.

Observes:  the operations between the model's last layer and the loss, on the tape.
Concludes: `bad_loss_input`, for probabilities given to a loss that takes logits; probabilities or
           logits given to one that takes log-probabilities; a column of predictions that is
           compared with a row of targets.
Excuses:   a log-softmax applied twice, which changes nothing; pairs formed on purpose, from two
           predictions or from tensors with as many dimensions.
"""

import math
from collections.abc import Iterator

from suregrad.backends.interface import Head
from suregrad.doctor.checks import Check, Review
from suregrad.doctor.checks.shared import findings, scores
from suregrad.doctor.report import ERROR, WARNING, Finding
from suregrad.doctor.trace.record import Trace
from suregrad.doctor.trace.tape import BackwardPass, Entry, Ref

_Trouble = tuple[str, str, str]  # the severity, the message and the fix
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
    names = {"_log_softmax": "cross_entropy or log_softmax", "logsumexp": "logsumexp"}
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


def _not_logarithms(entry: Entry) -> Iterator[_Trouble]:
    if entry.name in scores.NLL:
        loss, maker = "nll_loss", _maker(entry.args[0])
    elif entry.name in ("mul", "sub") and entry.place.torch_function == "kl_div":
        # It multiplies the target by its input, or with log_target subtracts the input from it.
        is_plain = not any(x.writer and x.writer.place == entry.place for x in entry.refs)
        loss, maker = "kl_div", _maker(entry.args[1]) if is_plain else ""
    else:
        return
    if maker in (_SOFTMAX, _SIGMOID) or maker in scores.PRODUCTS:
        what = "raw logits" if maker in scores.PRODUCTS else "probabilities"
        yield (
            ERROR if loss == "kl_div" else WARNING,
            f"{loss} takes log-probabilities, but is given {what}.",
            "Give it log_softmax(logits), or use cross_entropy on the logits.",
        )


def _unexpanded(ref: Ref) -> tuple[int, ...]:
    pairs = zip(ref.shape, ref.layout.stride or [1] * len(ref.shape), strict=True)
    return tuple(size if stride else 1 for size, stride in pairs)


def _broadcast(entry: Entry) -> Iterator[_Trouble]:
    pair = [x for x in entry.args[:2] if isinstance(x, Ref)]
    if len(pair) != 2 or entry.name not in (*scores.ELEMENTWISE, "sub", "mul"):
        return
    is_loss = entry.name in scores.ELEMENTWISE or entry.place.torch_function.endswith("_loss")
    if not is_loss and (len(pair[0].shape) == len(pair[1].shape) or pair[0].slot is pair[1].slot):
        return
    if not is_loss and all(x.has_gradient for x in pair):
        return
    shapes = [_unexpanded(x) for x in pair]
    padded = [(1,) * (max(map(len, shapes)) - len(x)) + x for x in shapes]
    size, whole = math.prod(shapes[0]), [max(sizes) for sizes in zip(*padded, strict=True)]
    if size == math.prod(shapes[1]) and math.prod(whole) > size > 1:
        first, second = (list(x[1:] if is_loss and x[0] == 1 else x) for x in shapes)
        yield (
            ERROR if is_loss else WARNING,
            f"Tensors of shapes {first} and {second} are broadcast to {whole}, so each prediction "
            "meets every sample's target and not its own.",
            "Give them the same shape, with squeeze(-1) on one or unsqueeze(-1) on the other.",
        )


class BadLossInput(Check):
    order = 41
    subject = "the loss's inputs"

    def __init__(self) -> None:
        self._findings: dict[object, Finding] = {}

    def before_pass(self, trace: Trace, backward: BackwardPass) -> None:
        for entry in scores.loss_arithmetic(backward):
            if entry.has_gradient and entry.args and not entry.is_function:
                for trouble in (
                    *_squashed_twice(entry),
                    *_not_logarithms(entry),
                    *_broadcast(entry),
                ):
                    finding = findings.at(trace, entry, "bad_loss_input", *trouble)
                    self._findings.setdefault((entry.place.lines, finding.fix), finding)

    def conclude(self, review: Review) -> None:
        review.report.findings += self._findings.values()
