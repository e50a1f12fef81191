"""Shows a case to the doctor by one route, and judges what it says."""

import contextlib
import gc
import re
import warnings
from dataclasses import dataclass
from pathlib import Path

import suregrad
from mistakes.catalogue import SEVERAL_STEPS
from suregrad.doctor.tools.script_steps import Script, check_script

# On a sound program, even a warning of one of these kinds is a false alarm.
SCRIPT_KINDS = {
    "wrong_gradient",
    "information_leak",
    "bad_labels",
    "bad_loss_input",
    "bad_accumulation",
    "wrong_mode",
    "suspect_setup",
}
DEFAULT_STEPS, LONG_RUN_STEPS, MONITORED_STEPS = 2, 8, 16


@dataclass
class Outcome:
    findings: list[tuple[str, str]]  # severity and kind
    text: str

    @classmethod
    def of(cls, report):
        if failures := [line for line in report.unchecked if "the doctor itself failed" in line]:
            raise RuntimeError(failures[0])
        return cls([(each.severity, each.kind) for each in report.findings], str(report))

    @property
    def kinds(self):
        return sorted({kind for _, kind in self.findings})

    def false_alarms(self, case):
        """The kinds that a twin or a healthy program should not have been given."""
        banned = SCRIPT_KINDS | {case.kind}
        return sorted({kind for level, kind in self.findings if level == "error" or kind in banned})


def _diagnose(case, wrong):
    program = case.build(wrong)
    step = program.loss or program.step
    with program.around_loop():
        return Outcome.of(suregrad.diagnose(program.model, lambda: step(0), program.optimizers))


def _run(case, wrong):
    # A healthy program is watched for as long as any mistake is.
    steps = LONG_RUN_STEPS if case.routes == SEVERAL_STEPS or not case.kind else DEFAULT_STEPS
    arguments = [case.name, "wrong" if wrong else "sound", str(4 * steps)]
    gc.freeze()  # `run` searches the heap, which here also holds what earlier cases left
    try:
        script = Path(__file__).with_name("script.py")
        return Outcome.of(check_script(Script(script, arguments, steps)).report)
    finally:
        gc.unfreeze()


def _monitor(case, wrong):
    program, outcome = case.build(wrong), Outcome([], "")
    with warnings.catch_warnings(record=True) as caught, contextlib.ExitStack() as monitors:
        warnings.simplefilter("always", suregrad.TrainingWarning)
        for optimizer in program.optimizers:
            monitors.enter_context(suregrad.Monitor(program.model, optimizer))
        try:
            program.train(MONITORED_STEPS)
        except suregrad.TrainingError as error:
            outcome = Outcome.of(error.report)
    for each in caught:
        if issubclass(each.category, suregrad.TrainingWarning):
            outcome.findings.append(("warning", re.match(r"warning: (\w+)", str(each.message))[1]))
            outcome.text += f"\n{each.message}"
    return outcome


def examine(case, route, wrong):
    with warnings.catch_warnings():
        # torch itself warns of a few of the mistakes. Only what the doctor says is scored.
        warnings.simplefilter("ignore")
        return {"diagnose": _diagnose, "run": _run, "monitor": _monitor}[route](case, wrong)
