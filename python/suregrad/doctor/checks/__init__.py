"""The doctor's checks, and the registry that `diagnose`, `suregrad run` and `Monitor` draw on.

A check is a subclass of `Check`, in a file of its own in this folder. Nothing else has to name it.
The file's docstring says what the check observes, what it concludes, and what excuses it.
"""

import importlib
import pkgutil

from torch import nn

from suregrad._core import torch_private
from suregrad.doctor.arguments import Folder
from suregrad.doctor.checks.shared.monitored import MonitoredStep
from suregrad.doctor.checks.shared.review import Review
from suregrad.doctor.replay import engines
from suregrad.doctor.replay.replicas import Replicas
from suregrad.doctor.replay.runner import StepRunner
from suregrad.doctor.report import ERROR, Report
from suregrad.doctor.trace.events import Listener
from suregrad.doctor.trace.tape import ModelCall

__all__ = ["Check", "MonitoredStep", "Review", "conclude", "registered"]


class Check(Listener):
    """Override only what you need: the methods below, and the events of `Listener`.

    Each diagnosis, run and Monitor makes its own instance, so keep what you observe on `self`.
    """

    order = 100  # checks are called, and their findings are listed, from low to high

    # ---- diagnose and suregrad run, after the traced steps ---------------------------------------

    def find_causes(self, review: Review) -> None:
        """Blames single calls with `review.causes`. The earliest error is the root cause."""

    def conclude(self, review: Review) -> None:
        """Adds other findings to `review.report`. The root cause is known by now."""

    # ---- diagnose alone, which can run the step again --------------------------------------------

    def before_steps(self, model: nn.Module, replicas: Replicas, report: Report) -> None:
        """Looks at the model before any step. These findings go first in the final report."""

    def after_step_call(self, is_whole_step: bool) -> None:
        """A traced call of the user's step has ended. A whole step is one that returned None."""

    def replay(self, review: Review, runner: StepRunner) -> None:
        """Runs more steps, each time inside `runner.from_snapshot`."""

    def finish(self, report: Report) -> None:
        """Sees the final report, after the cures have been tried."""

    # ---- Monitor, which traces nothing and must stay cheap ---------------------------------------

    def monitor_forward(self, step: MonitoredStep, call: ModelCall) -> None:
        """The model is about to run, unless it is compiled. Its operations are not seen."""

    def screen_gradients(self, step: MonitoredStep) -> None:
        """Sees the gradients first, and again each time that an optimizer's closure makes them."""

    def monitor_gradients(self, step: MonitoredStep) -> None:
        """Called once for each checked step, before the weights change."""

    def monitor_weights(self, step: MonitoredStep) -> None:
        """Called after that step."""

    def stop_monitoring(self) -> None:
        """Removes any hooks."""


def registered() -> list[Check]:
    """A new instance of every check in this folder, in order."""
    found = []
    for file in pkgutil.iter_modules(__path__, f"{__name__}."):
        members = vars(importlib.import_module(file.name)).values()
        found += [x() for x in members if isinstance(x, type) and Check in x.__mro__[1:]]
    return sorted(found, key=lambda check: check.order)


def conclude(checks: list[Check], review: Review, save_to: Folder) -> Report:
    """Turns traced steps into a report, with the root cause first and warnings last."""
    with torch_private.unobserved():
        for check in checks:
            check.find_causes(review)
        review.report_causes(save_to)
        for check in checks:
            check.conclude(review)
        if review.trace.backward.leaves and engines.hides_gradients(review.inventory.models):
            engines.leave_parameters_unchecked(review.report)
    for subject, error in review.trace.failures.items():
        review.report.unchecked.append(f"{subject}: the doctor itself failed ({error})")
    review.report.findings.sort(key=lambda finding: finding.severity != ERROR)
    return review.report
