"""A loop computes several losses, but calls `backward()` on only one of them.

Observes:  each loss that is computed in train mode with gradients on, and those that a backward
           pass goes through.
Concludes: a `bad_accumulation` warning, if a line's loss is sometimes trained on, and sometimes
           still unused a whole optimizer step later.
Excuses:   losses of a line that is only ever logged; a validation in eval mode.
"""

from torch.optim import Optimizer

from suregrad._core.text import counted
from suregrad.doctor.checks import Check, Review
from suregrad.doctor.checks.shared import findings, scores
from suregrad.doctor.report import WARNING
from suregrad.doctor.trace.events import OperationCall
from suregrad.doctor.trace.places import Line, Place
from suregrad.doctor.trace.record import Trace
from suregrad.doctor.trace.tape import BackwardPass, ModelCall

_LOSSES = (*scores.NLL, *scores.ELEMENTWISE, "suregrad::loss")
_FIX = "Call backward() inside the loop over micro-batches, or add their losses up first."


class DroppedLosses(Check):
    order = 49
    subject = "whether every loss is trained on"

    def __init__(self) -> None:
        self._is_training = True
        self._unused: dict[int, Place] = {}  # by the entry's number
        self._overdue: set[int] = set()  # unused when the last optimizer step began
        self._dropped: list[Place] = []
        self._trained: set[tuple[Line, ...]] = set()

    def on_model_call(self, trace: Trace, call: ModelCall) -> None:
        self._is_training = call.module.training

    def after_kernel(self, call: OperationCall) -> None:
        entry = call.entry
        is_loss = entry is not None and entry.name in _LOSSES and entry.has_gradient
        # Only the first argument shows that gradients are on: a Function's forward turns them off.
        if entry and is_loss and self._is_training and call.inputs[0].requires_grad:
            self._unused[entry.number] = entry.place

    def before_pass(self, trace: Trace, backward: BackwardPass) -> None:
        for entry in backward.entries:
            if self._unused.pop(entry.number, None) is not None:
                self._trained.add(entry.place.lines)

    def before_optimizer_step(self, trace: Trace, optimizer: Optimizer) -> None:
        if optimizer is trace.inventory.optimizers[0]:
            self._dropped += [self._unused.pop(x) for x in self._overdue & self._unused.keys()]
            self._overdue = set(self._unused)

    def conclude(self, review: Review) -> None:
        if dropped := [x for x in self._dropped if x.lines in self._trained]:
            message = (
                f"This line's loss was computed {counted(len(dropped), 'time')} with no backward "
                "pass through it, although at other times there is. Those batches teach nothing."
            )
            finding = findings.at(
                review.trace, dropped[0], "bad_accumulation", WARNING, message, _FIX
            )
            review.report.findings.append(finding)
