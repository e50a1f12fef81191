"""Forward keeps using autocast's copies of weights that the optimizer has since changed.

Observes:  on the tape, when each weight was cast and when it was last written to. A Monitor casts a
           weight of its own, and sees whether that cast outlives the step.
Concludes: `update_lost`, if an operation reads a cast that is older than the weight.
Excuses:   an autocast block that ends after each step, or that has cache_enabled=False.
"""

import torch
from torch import Tensor

from suregrad._core.argument_checks import active_autocast
from suregrad._core.text import counted
from suregrad.doctor.checks import Check, MonitoredStep, Review
from suregrad.doctor.checks.shared import findings
from suregrad.doctor.report import ERROR, FORWARD, Finding
from suregrad.doctor.trace.record import Trace
from suregrad.doctor.trace.tape import BackwardPass, Entry, Ref

_WHAT = (
    "forward reads a copy that was cast before the optimizer's last step, so it never sees the "
    "updates. autocast keeps such copies until its outermost block ends."
)
_FIX = "Put only forward and the loss inside torch.autocast, so that the block ends in every step."


def _stale_weight(reader: Entry, ref: Ref) -> Tensor | None:
    if ref.writer is None or ref.writer.name != "_to_copy" or not ref.writer.refs:
        return None
    source = ref.writer.refs[0]
    written = source.kept.overwritten_at if source.kept else None
    return source.leaf if written is not None and written < reader.number else None


class StaleCasts(Check):
    order = 44
    subject = "autocast's copies of the weights"

    def __init__(self) -> None:
        self._finding: Finding | None = None
        self._witness: Tensor | None = None  # a weight that was 0 when it was cast, and is 1 now

    def before_pass(self, trace: Trace, backward: BackwardPass) -> None:
        found = [(_stale_weight(x, ref), x) for x in backward.entries for ref in x.refs]
        if stale := {weight: reader for weight, reader in found[::-1] if weight is not None}:
            message = f"{counted(len(stale), 'trainable parameter')}: {_WHAT}"
            first = min(stale.values(), key=lambda entry: entry.number)
            self._finding = findings.at(trace, first, "update_lost", ERROR, message, _FIX)
            self._finding.parameters = trace.inventory.names_of(stale)

    def conclude(self, review: Review) -> None:
        review.report.findings += [self._finding] if self._finding else []

    def monitor_gradients(self, step: MonitoredStep) -> None:
        witness, self._witness = self._witness, None
        weight = next((x for x in step.nonzero if x.dtype == torch.float32 and x.ndim > 1), None)
        if weight is None or not active_autocast(weight.device.type):
            return
        with torch.enable_grad():
            if witness is not None and not (witness @ witness).item():
                cast = [x for x in step.nonzero if x.dtype == torch.float32 and x.ndim > 1]
                step.stop(
                    step.finding("update_lost", cast, f"had a gradient, but {_WHAT}", _FIX, FORWARD)
                )
            self._witness = torch.zeros(1, 1, device=weight.device, requires_grad=True)
            torch.mm(self._witness, self._witness)
            self._witness.data.fill_(1)
