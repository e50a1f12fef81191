"""A value leaves autograd's graph and comes back as a constant, so its gradient is missing.

A playback of the tape cannot show this, because the value is a constant there too.

Observes:  values computed from the weights that go to Python or NumPy while gradients are on, or
           through `.data` or `torch.tensor`; the tensors and numbers that come back afterwards.
Concludes: a `wrong_gradient` warning, if one of them enters the model's layers, or is added to a
           result as a branch would be. The same for a term without gradient added to the loss.
Excuses:   targets, weights of loss terms and whole numbers; anything under `torch.no_grad()`;
           `.detach()`, unless it makes a term of the loss useless.
"""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from suregrad.doctor import host
from suregrad.doctor.checks import Check, Review
from suregrad.doctor.checks.shared import findings, scores
from suregrad.doctor.report import FORWARD, WARNING, Finding
from suregrad.doctor.trace import places, tape
from suregrad.doctor.trace.events import OperationCall, tensors_in
from suregrad.doctor.trace.places import Line, Place
from suregrad.doctor.trace.record import Trace
from suregrad.doctor.trace.tape import BackwardPass, Entry, ModelCall, Ref

_CUTS = re.compile(r"\.data\b|[tT]ensor\(")  # other ways to write .detach()
_BRANCHES = ("add", "cat", "stack")
_LINEAR = (*_BRANCHES, "sub", "rsub", "neg", "mul", "div", "sum", "mean", "clone", "_to_copy")
_BRANCH_FIX = (
    "Compute it with torch operations on the tensor itself, or wrap the outside code in a "
    "torch.autograd.Function. If no gradient is meant, compute it under torch.no_grad()."
)
_TERM_FIX = (
    "Add the term as a tensor, with no .item(), float() or .detach() on its way to the loss."
)


class _Export(NamedTuple):
    place: Place
    number: float | None  # None for an array


def _is_short(number: float) -> bool:
    """Whether a person might have typed it."""
    return bool(number and abs(float(f"{number:.2e}") / number - 1) < 1e-6)


def _linear_part(backward: BackwardPass) -> list[Entry]:
    """The last entries, in which the loss's terms are scaled and added."""

    def is_linear(entry: Entry) -> bool:
        return entry.name in _LINEAR and all(np.prod(x.shape) < 16 for x in entry.refs)

    return list(filter(is_linear, tape.ancestors(backward.losses, past=is_linear)))


def _is_useless(term: Ref, backward: BackwardPass) -> bool:
    """Whether it is detached from a result that does not reach the loss in any other way.

    That leaves `loss - loss.detach() + value`, which changes only the number that is logged.
    """
    if not term.is_stopped or term.writer is None:
        return False
    waiting, used = [term.writer], set(backward.entries)
    for entry in waiting:
        if entry in used or entry.is_released:
            return False
        if not entry.has_gradient or entry.name in _LINEAR:
            waiting += [x.writer for x in entry.refs if x.writer and np.prod(x.shape) == 1]
    return True


class LeftGraph(Check):
    order = 55
    subject = "values that leave the graph"

    def __init__(self) -> None:
        self._exports: list[_Export] = []  # since the last backward pass
        self._returned: Any = WeakIdKeyDictionary()  # tensors, each with the place where it left
        self._readers: dict[Entry, Place] = {}  # of such tensors or numbers
        self._added: dict[Entry, tuple[float, Place]] = {}  # other numbers, added after an export
        self._constants: dict[tuple[Line, ...], float] = {}  # the same in earlier passes
        self._findings: dict[str, Finding] = {}

    # ---- Leaving and coming back -----------------------------------------------------------------

    def on_export(self, tensor: Tensor, place: Place) -> None:
        number = float(host.values(tensor).sum()) if tensor.numel() == 1 else None
        self._exports.append(_Export(place, number))

    def on_model_call(self, trace: Trace, call: ModelCall) -> None:
        for tensor in call.arguments:  # such as what an environment has made of an action
            self._returned.pop(tensor, None)

    def _left_at(self, call: OperationCall) -> Place | None:
        """Where the values of the call's result left the graph, if they did."""
        name, first = call.about.name, next(iter(call.inputs), None)
        if name == "lift_fresh" and first is not None and first.is_floating_point():
            fitting = [x for x in self._exports if x.number is None or first.numel() < 16]
            return fitting[-1].place if fitting and first.numel() > 1 else None
        if name == "detach" and first is not None and first.requires_grad and call.grad_enabled:
            line = places.source_text(call.place.lines[0]) if call.place.lines else ""
            return call.place if _CUTS.search(line) and "detach" not in line else None
        return next((self._returned[x] for x in call.inputs if x in self._returned), None)

    def after_view(self, call: OperationCall) -> None:
        if call.place.phase == FORWARD and (place := self._left_at(call)):
            floats = [x for x in tensors_in(call.result) if x.is_floating_point()]
            self._returned.update(dict.fromkeys(floats, place))

    def after_kernel(self, call: OperationCall) -> None:
        if call.entry is None or not call.entry.has_gradient:
            return self.after_view(call)
        for tensor in () if call.entry.is_hidden_write else filter(host.is_readable, call.inputs):
            is_back = tensor in self._returned and not tensor.requires_grad
            if is_back and (host.take(tensor, host.spread(tensor.numel(), 64)) % 1).any():
                self._readers[call.entry] = self._returned[tensor]
        if any(x.number for x in self._exports):
            self._note_numbers(call, call.entry)
        return None

    def _note_numbers(self, call: OperationCall, entry: Entry) -> None:
        numbers = [x for x in call.given.args if isinstance(x, float)]
        single = [x for x in entry.refs if x.writer is None and np.prod(x.shape) == 1]
        numbers += [float(x.sum()) for x in map(scores.constant, single) if x is not None]
        exports = [x for x in self._exports if x.number and not _is_short(x.number)]
        for number in (x for x in numbers if x and not _is_short(x) and x % 1):
            for place, left in exports[-8:]:
                if left and (_is_short(number / left) or _is_short(number * left)):
                    self._readers[entry] = place
            if exports and entry.name in ("add", "sub"):
                self._added[entry] = number, exports[-1].place

    # ---- What they do to the loss ----------------------------------------------------------------

    def _useless_terms(self, backward: BackwardPass) -> Iterator[tuple[Entry, Place]]:
        for entry in _linear_part(backward):
            if entry.name not in (*_BRANCHES, "sub") or not entry.has_gradient:
                continue
            if entry in self._readers:
                yield entry, self._readers[entry]
            elif entry in self._added:  # a true constant is the same in every step
                number, place = self._added[entry]
                if self._constants.setdefault(entry.place.lines, number) != number:
                    yield entry, place
            elif any(_is_useless(ref, backward) for ref in entry.refs):
                yield entry, entry.place

    def _lost_branches(self, backward: BackwardPass) -> Iterator[tuple[Entry, Place]]:
        in_loss, linear = set(scores.loss_arithmetic(backward)), _linear_part(backward)
        for entry in filter(self._readers.__contains__, backward.entries):
            is_own_loss = entry.name.startswith("suregrad::") and entry in in_loss
            in_layers = entry not in in_loss or (scores.is_layer(entry) and not is_own_loss)
            if in_layers or (entry.name in _BRANCHES and entry not in linear):
                yield entry, self._readers[entry]

    def _note(self, trace: Trace, entry: Entry, left: Place, message: str, fix: str) -> None:
        finding = findings.at(trace, entry, "wrong_gradient", WARNING, message, fix)
        finding.source = list(dict.fromkeys([*places.describe_lines(left), *finding.source]))
        self._findings.setdefault(fix, finding)

    def before_pass(self, trace: Trace, backward: BackwardPass) -> None:
        for entry, left in self._useless_terms(backward):
            message = (
                "A term that was computed from the weights is added to the loss as a constant. It "
                "changes the loss that you log, but not the gradient, so it teaches nothing."
            )
            self._note(trace, entry, left, message, _TERM_FIX)
        for entry, left in self._lost_branches(backward):
            message = (
                "Values that were computed from the weights leave the graph, and come back as a "
                f"constant for {entry.op}. The loss depends on the weights through them, but the "
                "gradient lacks that part."
            )
            self._note(trace, entry, left, message, _BRANCH_FIX)
        self._exports, self._readers, self._added = [], {}, {}
        self._returned.clear()

    def conclude(self, review: Review) -> None:
        is_explained = any(finding.kind == "no_gradient" for finding in review.report.errors)
        if review.root is None and not is_explained:
            review.report.findings += self._findings.values()
