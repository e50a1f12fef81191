"""`diagnose` and `preflight`: a few real steps under the doctor, undone afterwards."""

import contextlib
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from suregrad import torch_private
from suregrad.doctor import compiled, conclusions, cures, sharding
from suregrad.doctor.conclusions import Folder
from suregrad.doctor.observer import MOST_OVERFLOWS, LossWithoutGradient, Observer
from suregrad.doctor.progress import Progress
from suregrad.doctor.report import CURES, DOES_NOT_CURE, Finding, Report
from suregrad.doctor.steps import Setting, Steps
from suregrad.doctor.subject import check_count, check_model
from suregrad.text import first_line

_CURABLE = ("wrong_result", "non_finite", "compile_mismatch")
# A step that is one micro-batch of an accumulation is repeated until the optimizer runs.
_MOST_MICRO_BATCHES = 64


class _Examination:
    """Steps under one setting, and what they showed."""

    def __init__(
        self, steps: Steps, count: int, stage: str, setting: Setting, save_to: Folder = None
    ) -> None:
        self._steps, self._count, self._setting = steps, count, setting
        self.calls, complete, crash = 0, True, None
        with steps.afresh(stage, setting):
            self.observer = Observer(steps.subject(), steps.progress, capture=save_to is not None)
            self.observer.on_leaf = self.observer.watch.on_generator = steps.snapshot.add
            self.observer.watch.on_module = steps.snapshot.add_buffers
            self.observer.before_step = lambda optimizer: steps.replicas.note_gradients()
            self.evidence = self.observer.evidence
            try:
                with self.observer.observing():
                    self._take_steps(stage)
            except LossWithoutGradient:
                pass
            except Exception as error:
                if not self.evidence.has_numeric_error:
                    raise
                complete, crash = False, first_line(error)
            self.observer.finish()
            steps.replicas.join_shards(self.observer.subject, self.evidence)
            self.report = conclusions.of_training(
                self.observer.subject, self.evidence, save_to, complete
            )
        if crash:
            self.report.unchecked.append(f"the rest of the step, which then raised {crash}")

    def _has_failed(self) -> bool:
        drives_itself = self._steps.drives_itself
        failed = self.observer.has_failed if drives_itself else self.evidence.has_numeric_error
        return failed or not self.evidence.backward_passes

    def _is_done(self) -> bool:
        observer = self.observer
        if self.calls < self._count or 0 < self.evidence.overflows < MOST_OVERFLOWS:
            return False
        waits = self._steps.drives_itself and observer.subject.optimizers
        stepped = max(observer.steps.values(), default=0)
        return (
            not waits
            or stepped >= self._count
            or self.calls >= _MOST_MICRO_BATCHES * (1 + bool(stepped))
        )

    def _take_steps(self, stage: str) -> None:
        while True:
            self.calls += 1
            self._steps.progress.stage = f"{stage}, step {self.calls}"
            self.observer.watch.locator.optimizing = False
            self._steps.take()
            # These may have been given a gradient by hand, without a backward pass.
            trainable, history = self.observer.subject.trainable, self.evidence.history
            self.observer.read_gradients([x for x in trainable if not history(x).had_gradient])
            anywhere = self._steps.replicas.any
            if not self._steps.drives_itself:
                self._steps.replicas.note_gradients()
            with torch_private.unobserved():
                if anywhere(self._has_failed()) or not anywhere(not self._is_done()):
                    return

    @property
    def uses_compiler(self) -> bool:
        return self.observer.watch.locator.saw_compiled_call

    def compare_compiled(self, locate: bool) -> None:
        if self._steps.replicas.any(bool(self.report.errors)):
            self.report.unchecked.append("the compiled model: it has an error when run eagerly too")
            return
        if not self.evidence.backward_passes:
            self.report.unchecked.append("the compiled model: the step does not call backward()")
            return
        comparison = compiled.Comparison(self._steps, self.evidence, self.calls, self._setting)
        if finding := comparison.run(locate):
            self.report.findings.insert(0, finding)
        self.report.verified["compiled model"] = 1


def _outcome(steps: Steps, count: int, name: str, setting: Setting, fault: Finding) -> str:
    try:
        trial = _Examination(steps, count, f"trying {name}", setting)
        if fault.kind == "compile_mismatch":
            trial.compare_compiled(locate=False)
    except Exception as error:
        return f"could not be tried ({first_line(error)})"
    return DOES_NOT_CURE if any(x.kind in _CURABLE for x in trial.report.errors) else CURES


def _try_cures(steps: Steps, count: int, first: _Examination, fault: Finding) -> None:
    mismatch = fault.kind == "compile_mismatch"
    if first.uses_compiler:
        fault.cures[cures.NO_COMPILE] = CURES if mismatch else DOES_NOT_CURE
    for name, setting in cures.applicable(steps, first.evidence, mismatch).items():
        fault.cures[name] = _outcome(steps, count, name, setting, fault)
    if mismatch:
        torch.compiler.reset()
    if ways := [cures.HOW[name] for name, outcome in fault.cures.items() if outcome == CURES]:
        fault.fix = f"It goes away if you {', or if you '.join(ways)}. {fault.fix}"


def diagnose(
    model: nn.Module,
    step: Callable[[], Tensor | None],
    optimizer: Optimizer | Sequence[Optimizer] | None = None,
    *,
    steps: int = 2,
    save_to: Folder = None,
) -> Report:
    """Runs real training steps, checks each operation against float64, and undoes them.

    Args:
        model: Its parameters, buffers, gradients and hooks are left as they were, and so are the
            optimizer's state and the random generators.
        step: Called several times, on the same batch. If it returns a loss, the doctor runs
            backward and the optimizer. If it returns None, it has done both itself.
        optimizer: One, or a list.
        steps: How many to check. Steps that a GradScaler skips do not count.
        save_to: A folder for the inputs of a faulty operation, with a script that shows the fault.

    Returns:
        The findings, root cause first, and what could not be checked.
    """
    check_model(model)
    check_count("steps", steps)
    if not callable(step):
        raise TypeError(
            f"step is a {type(step).__name__}, but must be a function, such as lambda: "
            "model(**batch).loss."
        )
    if not isinstance(optimizer, Sequence):
        optimizer = [] if optimizer is None else [optimizer]
    with Progress() as progress:
        runner = Steps(model, step, optimizer, progress)
        plan = Report(
            sharding.live_findings(model), verified={"parameter": len(list(model.parameters()))}
        )
        # A model that FSDP holds wrongly would crash, on some ranks only.
        if runner.replicas.any(bool(plan.errors and runner.units)):
            plan.unchecked.append("the steps: they were not run, because the sharding is wrong")
            runner.replicas.conclude(plan)
            return plan
        first = _Examination(runner, steps, "checking", contextlib.nullcontext, save_to)
        report = first.report
        if first.uses_compiler:
            first.compare_compiled(locate=not runner.replicas.exist)
        if report.errors and report.errors[0].kind in _CURABLE:
            if runner.replicas.exist:
                report.unchecked.append("cures: they are tried only in a single process")
            else:
                _try_cures(runner, steps, first, report.errors[0])
        report.findings[:0] = plan.findings
        runner.replicas.conclude(report)
    return report


def preflight(
    model: nn.Module,
    step: Callable[[], Tensor | None],
    optimizer: Optimizer | Sequence[Optimizer] | None = None,
    *,
    steps: int = 2,
    save_to: Folder = None,
) -> Report:
    """The same as `diagnose`, but raises `PreflightError` unless the report is ok."""
    report = diagnose(model, step, optimizer, steps=steps, save_to=save_to)
    report.raise_on_error()
    return report
