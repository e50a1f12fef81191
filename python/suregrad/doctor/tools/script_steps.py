"""Runs an unchanged training script once, and traces its first steps."""

import contextlib
import gc
import inspect
import itertools
import runpy
import sys
import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import FrameType
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from suregrad._core import torch_private
from suregrad._core.patching import patched
from suregrad._core.text import first_line
from suregrad.distributed import fsdp
from suregrad.doctor import checks
from suregrad.doctor.arguments import Folder
from suregrad.doctor.checks.bad_sharding import NOT_RUN, live_findings
from suregrad.doctor.checks.compile_mismatch import judge_later_step
from suregrad.doctor.cure import Cure
from suregrad.doctor.cure.preparation import Preparation
from suregrad.doctor.progress import Progress
from suregrad.doctor.replay import cures, engines
from suregrad.doctor.replay.awaited_step import AwaitedStep
from suregrad.doctor.replay.state import live_instances
from suregrad.doctor.report import (
    BACKWARD,
    ERROR,
    FORWARD,
    WARNING,
    Finding,
    PreflightError,
    Report,
    TrainingError,
)
from suregrad.doctor.trace.backward import around_backward
from suregrad.doctor.trace.enclosing import EnclosingRun, enclosing
from suregrad.doctor.trace.events import Listener
from suregrad.doctor.trace.inventory import Inventory, groups_of, unwrapped
from suregrad.doctor.trace.optimizer import MOST_OVERFLOWS
from suregrad.doctor.trace.places import Place
from suregrad.doctor.trace.record import Trace
from suregrad.doctor.trace.tracer import LossWithoutGradient, Tracer

# How long to wait for an optimizer to step: in backward passes, and in steps of another optimizer.
_MOST_PASSES, _MOST_EXTRA_STEPS = 512, 16
_GOING_ON = "suregrad: no error in the traced steps, so the script goes on."
_UNVERIFIED_GRAPH = Finding(
    "compile_mismatch",
    WARNING,
    "A script's compiled steps cannot be compared with eager ones, and may pass a detour by. "
    "preflight(..., cure=True) compares them, and keeps them compiled if they are right.",
    "",
)


class Script(NamedTuple):
    path: Path
    arguments: Sequence[str] = ()
    steps: int = 2  # how many optimizer steps to check
    save_to: Folder = None
    keep_going: bool = False  # if those are healthy, it runs to its end
    is_module: bool = False  # `path` is a module's name, as for `python -m`


class Outcome(NamedTuple):
    report: Report
    # For a fault that another way of running may cure:
    known: dict[str, str]  # what came of the ways that these steps have shown
    to_try: list[str]
    devices: set[str]
    must_restart: bool = False  # with the detours that were found, from its first line on


class ScriptError(RuntimeError):
    """The script failed, or ended before it trained anything."""


class _Stop(BaseException):
    """Ends the script. It is no Exception, so the script's `except Exception` lets it through."""


def outermost(module: nn.Module) -> nn.Module:
    """The largest live module that holds this one: a script may call only a model's parts."""
    holders = [
        each
        for each in gc.get_objects()
        if issubclass(type(each), nn.Module) and "_modules" in vars(each)
        if any(inner is module for inner in each.modules())
    ]
    return max(holders, key=lambda each: len(list(each.modules())), default=module)


def _script_frames() -> list[FrameType]:
    """The frames on the stack, from here out to the script's own."""
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    return list(itertools.takewhile(lambda x: x.f_code is not check_script.__code__, frames))


class _ScriptRun(Listener):
    """Finds the script's models and optimizers as it runs, and decides when to stop it."""

    def __init__(self, script: Script, cure: Cure | None, progress: Progress) -> None:
        self._script, self._steps, self._keep_going = script, script.steps, script.keep_going
        self._cure, self._known_detours = cure, cure.changes if cure else 0
        self._checks = cure.among(checks.registered()) if cure else checks.registered()
        self._inventory, self._progress = Inventory(), progress
        self._sharding: list[Finding] = []
        self.trace = Trace(self._inventory, captures=script.save_to is not None)
        self._awaited = AwaitedStep(_script_frames)
        self._tracer = Tracer(self.trace, [*self._checks, self._awaited, self], progress)
        self._tracer.operations.wants = self._wants
        self._preparation = Preparation(cure) if cure else None
        self._tracer.operations.run_unwanted = self._preparation.run if self._preparation else None
        self.must_restart = False
        self.hooks = contextlib.ExitStack()
        self.hooks.enter_context(self._tracer.tracing())
        self.inner = EnclosingRun(self._tracer.paused, cures=cure is not None)
        self.hooks.enter_context(enclosing(self.inner))
        self.refusal: str | None = None  # why the script's model cannot be checked
        self._earlier_optimizers = live_instances(Optimizer)
        self._is_training = False
        self._passes_seen = 0
        self.functional_passes = 0  # gradients taken without backward(), as torch.func takes them
        self._has_run_forward = True  # since the last of those
        self._report: Report | None = None

    # ---- Finding the model and the optimizers ----------------------------------------------------

    def _add_model(self, module: nn.Module) -> None:
        if any(x.requires_grad for x in module.parameters()):
            root, known = outermost(module), len(self._inventory.modules)
            if engines.is_partitioned(root):
                self.refusal = engines.PARTITIONED
                raise _Stop
            self._inventory.add_model(root, f"{type(root).__name__}{known}" if known else "")
            self._is_training = True
            if self.has_wrong_units(root):
                raise _Stop

    def has_wrong_units(self, model: nn.Module) -> bool:
        """With wrong FSDP units the step would crash on some ranks, and hang on the others."""
        with torch_private.unobserved():
            found = live_findings(model)
        self._sharding += found
        if not (found and fsdp.units_in(model)):
            return False
        verified = {"parameter": len(list(model.parameters()))}
        self._report = Report(self._sharding, unchecked=[NOT_RUN], verified=verified)
        return True

    def _find_optimizers(self) -> None:
        gc.collect()
        made = [x for x in live_instances(Optimizer) if x not in self._earlier_optimizers]
        made = [x for x in map(unwrapped, made) if "param_groups" in vars(x)]
        for optimizer in made:
            for tensor in groups_of(optimizer):
                if tensor.grad is not None:
                    self._inventory.add_unnamed(tensor)
            if any(map(self._inventory.name_of, groups_of(optimizer))) or len(made) == 1:
                self._inventory.add_optimizer(optimizer)

    def _wants(self, place: Place) -> bool:
        """Whether to trace an operation: not before training begins, nor after the report."""
        if self._report is not None:
            return False
        self._is_training |= place.phase == BACKWARD
        if place.phase == BACKWARD and self._has_run_forward and not self.trace.backward.passes:
            self.functional_passes += 1
            self._has_run_forward = False
        if place.phase != FORWARD or not place.modules or not torch.is_grad_enabled():
            return self._is_training
        if self._inventory.name_of(place.modules[-1]) is None:
            self._add_model(place.modules[-1])
        self._has_run_forward = True
        # A loss may take gradients of its own before backward(), so those count for less.
        passes = self.trace.backward.passes or self.functional_passes // _MOST_EXTRA_STEPS
        if passes != self._passes_seen:  # a new forward pass
            self._passes_seen = passes
            if not self._inventory.optimizers:
                self._find_optimizers()
            if self._has_waited_enough(passes) or self.trace.has_failed:
                if not (self._keep_going and self.report().ok):
                    raise _Stop
                return False  # a dispatch mode cannot remove itself, so after_backward does that
        return self._is_training

    # ---- When to stop ----------------------------------------------------------------------------

    def _extend_for_new_detours(self, steps_so_far: int) -> None:
        """Only whole steps that ran with every detour count."""
        if self._cure and self._cure.changes > self._known_detours:
            self._known_detours = self._cure.changes
            self._steps = steps_so_far + self._script.steps

    def _has_waited_enough(self, passes: int) -> bool:
        if not self._inventory.optimizers:
            self._extend_for_new_detours(passes)
        if passes < self._steps:
            return False
        if not self._inventory.optimizers or passes >= _MOST_PASSES * self._steps:
            return True
        return self._awaited.is_in_vain(self.trace)

    def after_backward(self, trace: Trace) -> None:
        if self._report is not None:
            self._end()

    def on_overflow(self, trace: Trace) -> None:
        if trace.optimizer.overflows >= MOST_OVERFLOWS:
            raise _Stop

    def before_optimizer_step(self, trace: Trace, optimizer: Optimizer) -> None:
        self._find_optimizers()
        if trace.has_numeric_error:
            self._end()

    def after_optimizer_step(self, trace: Trace, optimizer: Optimizer) -> None:
        counts = [trace.optimizer.steps[each] for each in self._inventory.optimizers]
        self._progress.stage = f"checking, step {max(counts) + 1}"
        self._extend_for_new_detours(max(counts))
        enough = min(counts) >= self._steps or max(counts) >= self._steps + _MOST_EXTRA_STEPS
        if enough or trace.has_numeric_error:
            self._end()

    def report(self, complete: bool = True) -> Report:
        """The first call concludes from the steps so far."""
        if self._report is None:
            self._find_optimizers()
            self.trace.finish()
            review = checks.Review(self.trace, complete)
            self._report = checks.conclude(self._checks, review, self._script.save_to)
            self._report.findings[:0] = self._sharding
            self._tracer.operations.run_unwanted = None
            self._report_spoilt_preparation(self._report)
            if self._will_compile():
                self._report.unchecked.append(
                    "the compiled model's values: its operations were checked eagerly, and later "
                    "steps only for NaN and dead gradients. suregrad.diagnose compares the two."
                )
        return self._report

    def _report_spoilt_preparation(self, report: Report) -> None:
        spoilt = self._preparation.spoilt() if self._preparation and report.ok else []
        for made in (x for x in self._cure.detours if x.op in spoilt) if self._cure else ():
            message = f"{made.fault} The script also called it before training, with no detour."
            fix = f"Put {made.line} at the top of the script."
            report.findings.insert(0, Finding("wrong_result", ERROR, message, fix, op=made.op))
            self.must_restart = True

    def _will_compile(self) -> bool:
        return self.trace.locator.saw_compiled_call and not self._cure

    def _end(self) -> None:
        """Stops the script, or else lets it go on untraced."""
        uses_compiler = self._will_compile()
        if not self.report().ok or not (uses_compiler or self._keep_going):
            raise _Stop
        self._tracer.stop()
        self._progress.erase()
        if uses_compiler:
            self._check_compiled_steps(self.report())
        elif self._cure and self.trace.locator.saw_compiled_call:
            self._cure.run_eagerly(_UNVERIFIED_GRAPH)
        if self._keep_going:  # the report itself may be days away
            for each in (*self.report().findings, *(self._cure.detours if self._cure else ())):
                print(f"suregrad {each}", file=sys.stderr)
            print(_GOING_ON, file=sys.stderr, flush=True)

    def _check_compiled_steps(self, report: Report) -> None:
        """The traced steps ran eagerly, so look at as many again, now that they run compiled."""
        losses: list[Tensor] = []

        def keep(given: list[Tensor]) -> None:
            losses.extend(each.detach() for each in given)

        @torch_private.opaque_to_compiler
        def check(optimizer: Optimizer, args: object, kwargs: object) -> None:
            if (number := report.verified.get("compiled step", 0) + 1) <= self._steps:
                report.verified["compiled step"] = number
                if finding := judge_later_step(self.trace, optimizer, losses):
                    report.findings.insert(0, finding)
                if finding or (number == self._steps and not self._keep_going):
                    raise _Stop
            losses.clear()

        self.hooks.enter_context(around_backward(before=keep))
        self.hooks.enter_context(register_optimizer_step_pre_hook(check))


@contextlib.contextmanager
def _as_main(script: Script) -> Iterator[None]:
    folder = Path.cwd() if script.is_module else script.path.resolve().parent
    with (
        patched(sys, "argv", [str(script.path), *script.arguments]),
        patched(sys, "path", [str(folder), *sys.path]),
    ):
        yield


def _show_failure(error: BaseException) -> None:
    """The traceback as Python would print it, from the script's own frame down."""
    trace = error.__traceback__
    while trace is not None and trace.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
        trace = trace.tb_next
    traceback.print_exception(type(error), error, trace)


def _model_that_raised(error: BaseException) -> nn.Module | None:
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    calls = (x.f_locals["self"] for x in frames if x.f_code is torch_private.MODULE_CALL)
    return next(map(outermost, calls), None)


def _outcome(run: _ScriptRun, report: Report) -> Outcome:
    seen = run.trace.operations
    if run.must_restart:
        return Outcome(report, {}, [], seen.devices, must_restart=True)
    if not report.errors or report.errors[0].kind not in cures.CURABLE:
        return Outcome(report, {}, [], seen.devices)
    known = cures.known_outcomes(run.trace, report.errors[0])
    return Outcome(report, known, cures.applicable(seen), seen.devices)


def check_script(script: Script, cure: Cure | None = None) -> Outcome:
    """Stops the script after its `steps`, or before an optimizer step that is known to be wrong."""
    path, failure = script.path, None
    if not (script.is_module or path.is_file()):
        raise ScriptError(
            f"{path} is not a file. Name the Python script that trains the model, as in "
            "`suregrad run train.py`, or its module after -m."
        )
    with Progress() as progress, _as_main(script):
        progress.stage = "checking, step 1"
        run = _ScriptRun(script, cure, progress)
        try:
            with run.hooks:
                if script.is_module:
                    runpy.run_module(str(path), run_name="__main__", alter_sys=True)
                else:
                    runpy.run_path(str(path), run_name="__main__")
        except (_Stop, LossWithoutGradient):
            if run.refusal:
                raise ScriptError(run.refusal) from None
            return _outcome(run, run.report())
        except (PreflightError, TrainingError) as error:  # of the script's own checks
            return Outcome(error.report, {}, [], set())
        except SystemExit as ending:
            failure = f"SystemExit: {ending.code}" if ending.code else None
        except Exception as error:
            # FSDP refuses some plans before the model's first operation.
            model = None if run.trace.inventory.modules else _model_that_raised(error)
            if model is not None and run.has_wrong_units(model):
                return _outcome(run, run.report())
            _show_failure(error)
            failure = first_line(error)
    report = run.report(complete=failure is None)
    if failure and not run.trace.has_numeric_error:
        raise ScriptError(f"{path} failed with {failure}")
    if failure:
        report.unchecked.append(f"the rest of the script, which then raised {failure}")
    elif not (run.trace.backward.passes or run.functional_passes):
        if run.inner.report:
            return Outcome(run.inner.report, {}, [], set())
        raise ScriptError(f"{path} ended without a backward pass, so there was nothing to check.")
    return _outcome(run, report)
