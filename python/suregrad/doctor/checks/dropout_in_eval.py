"""A dropout ignores the model's mode.

Observes:  the dropouts that a model calls as functions, or makes during its forward. If there are
           any, the model is called once more on its first batch, in eval mode.
Concludes: a `wrong_mode` warning, if one of them runs in eval mode.
Excuses:   an `nn.Dropout` of the model that has been put in train mode by itself, as for sampling.
"""

import contextlib

import torch
from torch import nn

from suregrad._core import torch_private
from suregrad.doctor.checks import Check, Review
from suregrad.doctor.checks.shared import findings, modes
from suregrad.doctor.replay.state import Snapshot
from suregrad.doctor.report import FORWARD, WARNING
from suregrad.doctor.trace.dispatch import OperationTracer
from suregrad.doctor.trace.events import Listener, OperationCall
from suregrad.doctor.trace.inventory import Inventory
from suregrad.doctor.trace.places import Place
from suregrad.doctor.trace.record import Trace
from suregrad.doctor.trace.tape import ModelCall

_MESSAGE = (
    "This dropout does not follow the model's mode. It also drops values after model.eval(), so "
    "evaluation is noisy and looks worse than it is."
)
_FIX = (
    "Pass training=self.training to F.dropout, or use an nn.Dropout that is made in __init__. For "
    "attention, pass dropout_p=p if self.training else 0."
)


def _is_doubtful(call: OperationCall) -> bool:
    """Whether it is a dropout, and not that of one of torch's layers within a model."""
    if call.place.phase != FORWARD or not call.place.modules or not modes.is_dropout(call):
        return False
    innermost, *outer = call.place.modules
    is_torchs = type(innermost).__module__.startswith("torch.")
    return not is_torchs or (bool(outer) and all(x is not innermost for x in outer[-1].modules()))


class _FirstDropout(Listener):
    place: Place | None = None

    def on_operation(self, call: OperationCall) -> None:
        if self.place is None and _is_doubtful(call):
            self.place = call.place


def _in_eval_mode(call: ModelCall, trace: Trace) -> Place | None:
    """The first doubtful dropout that runs when the call is repeated in eval mode."""
    model, listener = call.module, _FirstDropout()
    if isinstance(model, nn.parallel.DistributedDataParallel):
        model = model.module
    elif trace.operations.collectives:
        return None  # its forward would wait for the other ranks
    snapshot = Snapshot(model)
    try:
        with (
            contextlib.suppress(Exception),  # the dropouts before an error still count
            torch.no_grad(),
            torch_private.without_compiler(),
            OperationTracer(Trace(Inventory()), [listener], trace.progress),
        ):
            model.eval()
            model(*call.args, **call.kwargs)
    finally:
        snapshot.restore()
    return listener.place


class DropoutInEval(Check):
    order = 112
    subject = "dropout in eval mode"

    def __init__(self) -> None:
        self._running: ModelCall | None = None
        self._doubtful: dict[nn.Module, ModelCall] = {}  # a call of each model that has one
        self._place: Place | None = None

    def on_model_call(self, trace: Trace, call: ModelCall) -> None:
        self._running = call

    def on_operation(self, call: OperationCall) -> None:
        if self._running is not None and _is_doubtful(call):
            self._doubtful.setdefault(self._running.module, self._running)
            if not any(module.training for module in call.place.modules):
                self._place = self._place or call.place

    def conclude(self, review: Review) -> None:
        calls = () if review.root is not None else self._doubtful.values()
        tried = (_in_eval_mode(call, review.trace) for call in calls)
        if place := self._place or next(filter(None, tried), None):
            finding = findings.at(review.trace, place, "wrong_mode", WARNING, _MESSAGE, _FIX)
            review.report.findings.append(finding)
