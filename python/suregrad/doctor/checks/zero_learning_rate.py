"""A learning rate stays at 0. Only a Monitor sees enough steps to tell.

Observes:  the learning rate of each parameter that has a nonzero gradient.
Concludes: one `update_lost` warning, after `patience` checks in a row at 0.
Excuses:   a warm-up that leaves 0 sooner than that.
"""

from collections import Counter

from torch import Tensor

from suregrad._core.text import counted
from suregrad.doctor.checks import Check, MonitoredStep
from suregrad.doctor.report import OPTIMIZER
from suregrad.doctor.trace.optimizer import learning_rate


class ZeroLearningRate(Check):
    order = 85

    def __init__(self) -> None:
        self._at_zero: Counter[Tensor] = Counter()  # checks in a row
        self._warned: set[Tensor] = set()

    def monitor_gradients(self, step: MonitoredStep) -> None:
        at_zero = [x for x in step.nonzero if learning_rate(step.groups[x]) == 0]
        self._at_zero = Counter({x: self._at_zero[x] + 1 for x in at_zero})
        overdue = [x for x in at_zero if self._at_zero[x] >= step.patience]
        if not self._warned.issuperset(overdue):
            self._warned.update(overdue)
            what = f"had a learning rate of 0 for {counted(step.patience, 'check')} in a row."
            fix = "Nothing, if that is meant. Otherwise check the group and the schedule's length."
            step.warn(step.finding("update_lost", overdue, what, fix, OPTIMIZER))
