"""`diagnose` and `preflight`: a few real steps under the doctor, undone afterwards."""

import contextlib
import functools
import sys
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from suregrad._core import torch_private
from suregrad._core.text import first_line
from suregrad.doctor.arguments import Folder, require_counts, require_model
from suregrad.doctor.checks import Check, Review, conclude, registered
from suregrad.doctor.checks.bad_sharding import NOT_RUN
from suregrad.doctor.cure import Cure
from suregrad.doctor.progress import Progress
from suregrad.doctor.replay import cures, engines, interrupts
from suregrad.doctor.replay.awaited_step import AwaitedStep
from suregrad.doctor.replay.replicas import Replicas
from suregrad.doctor.replay.runner import StepRunner
from suregrad.doctor.report import ERROR, Finding, Report
from suregrad.doctor.trace.enclosing import enclosing_run
from suregrad.doctor.trace.inventory import Inventory
from suregrad.doctor.trace.optimizer import MOST_OVERFLOWS
from suregrad.doctor.trace.record import Trace
from suregrad.doctor.trace.tracer import LossWithoutGradient, Tracer

Step = Callable[[], Tensor | None]
Optimizers = Optimizer | Sequence[Optimizer] | None

# A step that is one micro-batch of an accumulation is repeated until the optimizer runs.
_MOST_MICRO_BATCHES = 64
_SAME_COLLECTIVES = (
    "Run the same forward and backward passes on every rank. A rank with nothing to learn must "
    "still compute its loss from the model's output, and not return a constant."
)


def _has_failed(runner: StepRunner, trace: Trace) -> bool:
    failed = trace.has_failed if runner.is_whole_step else trace.has_numeric_error
    return failed or not (trace.backward.passes or runner.is_functional)


def _needs_more(runner: StepRunner, trace: Trace, steps: int, awaited: AwaitedStep) -> bool:
    if runner.calls < steps or 0 < trace.optimizer.overflows < MOST_OVERFLOWS:
        return True
    stepped = max(trace.optimizer.steps.values(), default=0)
    accumulating = runner.is_whole_step and bool(trace.inventory.optimizers) and stepped < steps
    has_gradients = trace.backward.passes or any(
        x.present for x in trace.backward.gradients.values()
    )
    if not (accumulating and has_gradients) or awaited.is_in_vain(trace, has_seen_all_code=True):
        return False
    return runner.calls < _MOST_MICRO_BATCHES * (2 if stepped else 1)


class _Ending(NamedTuple):
    """How one call of the step ended on one rank."""

    constant_loss: bool = False
    crash: str | None = None  # an error that is most likely the consequence of a finding
    missed: str | None = None  # why it gave up a collective


def _call_step(runner: StepRunner, trace: Trace, checks: list[Check]) -> _Ending:
    try:
        runner.run()
    except LossWithoutGradient:
        return _Ending(constant_loss=True)
    except Exception as error:
        if runner.replicas.missed is None and not trace.has_numeric_error:
            raise
        if runner.replicas.missed is None:
            return _Ending(crash=first_line(error))
    if runner.replicas.missed is not None:
        return _Ending(missed=runner.replicas.missed)
    # A step may also set .grad by hand, without a backward pass.
    gradients = trace.backward.gradients
    trace.read_gradients([x for x in trace.inventory.trainable if not gradients[x].present])
    for check in checks:
        check.after_step_call(runner.is_whole_step)
    return _Ending()


def _run_steps(
    runner: StepRunner, trace: Trace, checks: list[Check], steps: int, awaited: AwaitedStep
) -> tuple[_Ending, list[_Ending]]:
    """Returns how the last call of the step ended on this rank, and on all."""
    stage, on_any_rank = runner.progress.stage, runner.replicas.any
    while True:
        runner.progress.stage = f"{stage}, step {runner.calls + 1}"
        trace.locator.optimizing = False
        ending = _call_step(runner, trace, checks)
        endings = runner.replicas.gathered(ending)
        with torch_private.unobserved():
            failed = any(map(any, endings)) or on_any_rank(_has_failed(runner, trace))
            if failed or not on_any_rank(_needs_more(runner, trace, steps, awaited)):
                return ending, endings


def _report_ending(report: Report, ending: _Ending, endings: list[_Ending]) -> None:
    if ending.crash:
        report.unchecked.append(f"the rest of the step, which then raised {ending.crash}")
    if ending.missed:
        report.unchecked.append("the rest of the step, which needed another rank")
    # A crash has a finding of its own, which explains why its rank stayed away.
    if not any(x.crash for x in endings) and (missed := [x.missed for x in endings if x.missed]):
        message = f"{missed[0]} Training would hang here."
        report.findings.append(Finding("ranks_disagree", ERROR, message, _SAME_COLLECTIVES))


def _review_steps(
    runner: StepRunner, checks: list[Check], steps: int, stage: str, save_to: Folder = None
) -> Review:
    """Traces the steps, has the checks conclude, and restores the snapshot."""
    with runner.from_snapshot(stage):
        trace = Trace(Inventory(runner.model, runner.optimizers), captures=save_to is not None)
        awaited = AwaitedStep(runner.roots)
        tracer = Tracer(trace, [runner, awaited, *checks], runner.progress)
        with contextlib.ExitStack() as tracing:
            with interrupts.held():
                tracing.enter_context(tracer.tracing())
            ending, endings = _run_steps(runner, trace, checks, steps, awaited)
            interrupts.complete(tracing.close)
        trace.finish()
        runner.replicas.join_shards(trace)
        complete = not (ending.crash or ending.missed)
        review = Review(trace, complete, on_any_rank=runner.replicas.any)
        conclude(checks, review, save_to)
    _report_ending(review.report, ending, endings)
    return review


def _outcome_of_cure(runner: StepRunner, steps: int, name: str, needs_replay: bool) -> str:
    try:
        checks = registered()
        review = _review_steps(runner, checks, steps, f"trying {name}")
        for check in checks if needs_replay else ():
            check.replay(review, runner)
    except Exception as error:
        return f"could not be tried ({first_line(error)})"
    return cures.outcome(review.report)


def _try_cures(runner: StepRunner, steps: int, trace: Trace, finding: Finding) -> None:
    compiled, devices = finding.kind == "compile_mismatch", trace.operations.devices
    outcomes = cures.known_outcomes(trace, finding)
    for name in cures.applicable(trace.operations):
        runner.cure = functools.partial(cures.applied, name, runner, devices, compiled)
        outcomes[name] = _outcome_of_cure(runner, steps, name, needs_replay=compiled)
    if compiled:
        torch.compiler.reset()
    cures.record(finding, outcomes)


class _Diagnosis:
    """One pass of the doctor over the steps. With a `cure`, it looks for detours on the way."""

    def __init__(self, steps: int, save_to: Folder, cure: Cure | None) -> None:
        self._steps, self._save_to, self._cure = steps, save_to, cure
        self._checks = cure.among(registered()) if cure else registered()
        self.found_detour = False  # on any rank, so that the steps must be checked again with it

    def _report_of_steps(self, runner: StepRunner) -> Report:
        cure, known = self._cure, self._cure.changes if self._cure else 0
        review = _review_steps(runner, self._checks, self._steps, "checking", self._save_to)
        report = review.report
        if cure and runner.replicas.any(cure.changes > known):
            self.found_detour = True
            return report
        for check in self._checks:
            check.replay(review, runner)
        if not (report.errors and report.errors[0].kind in cures.CURABLE):
            return report
        if runner.replicas.exist:
            report.unchecked.append(cures.ONE_PROCESS)
        elif not (cure and report.errors[0].kind == "compile_mismatch"):
            _try_cures(runner, self._steps, review.trace, report.errors[0])
        return report

    def run(self, model: nn.Module, step: Step, optimizer: Optimizers) -> Report:
        outer = enclosing_run()
        with outer.paused():
            outer.report = self._report(model, step, optimizer)
        return outer.report

    def _report(self, model: nn.Module, step: Step, optimizer: Optimizers) -> Report:
        require_model(model)
        if engines.is_partitioned(model):
            raise ValueError(engines.PARTITIONED)
        replicas = Replicas(model)
        with replicas.in_step(), Progress() as progress:
            require_counts(steps=self._steps)
            if not callable(step):
                raise TypeError(
                    f"step is a {type(step).__name__}, but must be a function, such as lambda: "
                    "model(**batch).loss."
                )
            if not isinstance(optimizer, Sequence):
                optimizer = [] if optimizer is None else [optimizer]
            runner = StepRunner(model, step, optimizer, replicas, progress)
            report = setup = Report(verified={"parameter": len(list(model.parameters()))})
            for check in self._checks:
                check.before_steps(model, replicas, setup)
            # With wrong FSDP units the step would crash on some ranks, and hang on the others.
            if replicas.any(bool(setup.errors and runner.units)):
                setup.unchecked.append(NOT_RUN)
            else:
                with interrupts.one_at_a_time():
                    try:
                        report = self._report_of_steps(runner)
                    finally:
                        runner.restore()
                report.findings[:0], report.unchecked[:0] = setup.findings, setup.unchecked
            for check in self._checks:
                check.finish(report)
        return report


def diagnose_and_cure(
    model: nn.Module, step: Step, optimizer: Optimizers, *, steps: int, save_to: Folder
) -> Report:
    """Repeats the diagnosis until it needs no new detour. They stay only if its report is ok."""
    with Cure() as cure:
        while True:
            diagnosis = _Diagnosis(steps, save_to, cure)
            report = diagnosis.run(model, step, optimizer)
            mismatch = next((x for x in report.errors if x.kind == "compile_mismatch"), None)
            if not (diagnosis.found_detour or (mismatch and cure.run_eagerly(mismatch))):
                cure.conclude(report)
                return report


def diagnose(
    model: nn.Module,
    step: Callable[[], Tensor | None],
    optimizer: Optimizer | Sequence[Optimizer] | None = None,
    *,
    steps: int = 2,
    save_to: Folder = None,
) -> Report:
    """Runs real training steps, looks for faulty kernels and mistakes in them, and undoes them.

    Args:
        model: Its parameters, buffers, gradients and hooks are left as they were, and so are the
            optimizer's state and the random generators.
        step: Called several times, on the same batch. If it returns a loss, the doctor runs
            backward and the optimizer. If it returns None, it has done both itself.
        optimizer: One, or a list.
        steps: How many to check. Steps that a GradScaler skips do not count.
        save_to: A folder for the inputs of a faulty operation, with a script that shows the fault.

    Returns:
        The findings, root cause first, and what could not be checked. If the step raises on one
        rank of a DDP or FSDP model, every rank raises.
    """
    if enclosing_run().cures:
        return diagnose_and_cure(model, step, optimizer, steps=steps, save_to=save_to)
    return _Diagnosis(steps, save_to, None).run(model, step, optimizer)


def preflight(
    model: nn.Module,
    step: Callable[[], Tensor | None],
    optimizer: Optimizer | Sequence[Optimizer] | None = None,
    *,
    steps: int = 2,
    cure: bool = False,
    save_to: Folder = None,
) -> Report:
    """The same as `diagnose`, but raises `PreflightError` unless the report is ok.

    If it is ok, any warnings and detours are printed to standard error.

    Args:
        cure: Looks for a `detour` round each faulty operation. If the whole diagnosis passes with
            them, they stay installed and are listed in ``report.detours``. If not, none stays.
    """
    if not isinstance(cure, bool):
        raise TypeError(f"cure is {cure!r}, but must be True or False.")
    examine = diagnose_and_cure if cure else diagnose
    report = examine(model, step, optimizer, steps=steps, save_to=save_to)
    report.raise_on_error()
    for each in (*report.findings, *report.detours):
        print(f"suregrad {each}", file=sys.stderr)
    return report
