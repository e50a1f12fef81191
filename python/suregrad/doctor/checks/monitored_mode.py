"""The model stays in eval mode, or is evaluated in train mode. This is the Monitor's view of it.

Observes:  the model's mode in each of its forwards, with gradients on or off.
Concludes: one `wrong_mode` warning, if it trains in eval mode with dropout or batch norm for
           `patience` checks in a row; or if a forward without gradients moves batch statistics.
Excuses:   the latter while another optimizer steps too, as when a generator makes samples.
"""

from torch import nn

from suregrad.doctor.checks import Check, MonitoredStep
from suregrad.doctor.checks.shared import modes
from suregrad.doctor.checks.shared.other_optimizers import OtherOptimizers
from suregrad.doctor.report import FORWARD, WARNING, Finding
from suregrad.doctor.trace import places
from suregrad.doctor.trace.tape import ModelCall


class MonitoredMode(Check):
    order = 111

    def __init__(self) -> None:
        self._in_eval_mode: ModelCall | None = None  # the last forward with gradients, if it was
        self._checks_in_eval_mode = 0  # in a row
        self._evaluation: ModelCall | None = None  # the first that moved batch statistics
        self._others: OtherOptimizers | None = None
        self._norms: list[nn.Module] | None = None
        self._warned: set[str] = set()

    def monitor_forward(self, step: MonitoredStep, call: ModelCall) -> None:
        model = call.module
        if call.grad_enabled:
            self._in_eval_mode = None if model.training else call
        elif model.training and self._evaluation is None and self._has_statistics(model):
            self._evaluation = call

    def _has_statistics(self, model: nn.Module) -> bool:
        if self._norms is None:
            self._norms = list(filter(modes.has_statistics, model.modules()))
        return any(norm.training for norm in self._norms)

    def _warn(self, step: MonitoredStep, call: ModelCall, message: str, fix: str) -> None:
        if fix not in self._warned:
            self._warned.add(fix)
            source = places.describe_lines(call.caller)
            step.warn(Finding("wrong_mode", WARNING, message, fix, phase=FORWARD, source=source))

    def monitor_gradients(self, step: MonitoredStep) -> None:
        call = self._in_eval_mode
        self._checks_in_eval_mode = self._checks_in_eval_mode + 1 if call else 0
        is_due = call is not None and self._checks_in_eval_mode == step.patience
        if call and is_due and (layers := modes.sleeping_layers(call.module)):
            self._warn(step, call, modes.trains_asleep(layers, step.inventory), modes.TRAIN_FIX)
        if self._evaluation and self._others is None:
            self._others = OtherOptimizers(step)
        elif self._evaluation and self._others and not self._others.have_stepped():
            self._warn(step, self._evaluation, modes.evaluates_awake(True), modes.EVAL_FIX)
