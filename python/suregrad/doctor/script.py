"""Watches the first steps of a training script that knows nothing of suregrad."""

import contextlib
import gc
import runpy
import sys
import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from suregrad import torch_private
from suregrad.doctor import compiled, conclusions, host, scan
from suregrad.doctor.conclusions import Folder
from suregrad.doctor.observer import MOST_OVERFLOWS, LossWithoutGradient, Observer, around_backward
from suregrad.doctor.places import BACKWARD, FORWARD, Place
from suregrad.doctor.progress import Progress
from suregrad.doctor.report import ERROR, Finding, Report
from suregrad.doctor.state import live_instances
from suregrad.doctor.subject import Subject, grouped, owner_of, unwrapped
from suregrad.patching import patched
from suregrad.text import first_line

# How long an optimizer is waited for: in backward passes, and in the steps of another optimizer.
_MOST_PASSES, _MOST_EXTRA_STEPS = 512, 16


class ScriptError(RuntimeError):
    """The script failed, or ended before it trained anything."""


class _Stop(BaseException):
    """Passes through the script's own `except Exception`."""


def _outermost(module: nn.Module) -> nn.Module:
    """The largest live module that holds this one: a script may call only a model's parts."""
    holders = [
        each
        for each in gc.get_objects()
        if issubclass(type(each), nn.Module) and "_modules" in vars(each)
        if any(inner is module for inner in each.modules())
    ]
    return max(holders, key=lambda each: len(list(each.modules())), default=module)


class _Vigil:
    def __init__(self, steps: int, save_to: Folder, keep_going: bool, progress: Progress) -> None:
        self._steps, self._save_to, self._keep_going = steps, save_to, keep_going
        self._subject, self._progress = Subject(), progress
        self._observer = Observer(self._subject, progress, capture=save_to is not None)
        self.evidence = self._observer.evidence
        self._observer.watch.wants = self._wants
        self._observer.before_step = self._before_step
        self._observer.after_step = lambda optimizer: self._end_if(self._has_stepped())
        self._observer.after_backward = lambda: self._end_if(self.report is not None)
        self._observer.after_overflow = self._after_overflow
        self.hooks = contextlib.ExitStack()
        self.hooks.enter_context(self._observer.observing())
        self._armed, self._earlier = False, live_instances(Optimizer)
        self._passes_seen = self._compiled_steps = 0
        self.report: Report | None = None

    # ---- Finding the model and the optimizers ----------------------------------------------------

    def _meet(self, module: nn.Module) -> None:
        if any(x.requires_grad for x in module.parameters()):
            root, known = _outermost(module), len(self._subject.modules)
            self._subject.add_model(root, f"{type(root).__name__}{known}" if known else "")
            self._armed = True

    def _find_optimizers(self) -> None:
        gc.collect()
        made = [x for x in live_instances(Optimizer) if x not in self._earlier]
        made = [x for x in map(unwrapped, made) if "param_groups" in vars(x)]
        for optimizer in made:
            members = [x for _, x in grouped(optimizer)]
            for tensor in members:
                if tensor.grad is not None:
                    self._subject.add_unnamed(tensor)
            if any(map(self._subject.name_of, members)) or len(made) == 1:
                self._subject.add_optimizer(optimizer)

    def _wants(self, place: Place) -> bool:
        if self.report is not None:
            return False
        self._armed |= place.phase == BACKWARD
        if place.phase != FORWARD or not place.modules or not torch.is_grad_enabled():
            return self._armed
        if self._subject.name_of(place.modules[-1]) is None:
            self._meet(place.modules[-1])
        if (passes := self.evidence.backward_passes) > self._passes_seen:
            self._passes_seen = passes
            if not self._subject.optimizers:
                self._find_optimizers()
            most = _MOST_PASSES * self._steps if self._subject.optimizers else self._steps
            if passes >= most or self._observer.has_failed:
                if not (self._keep_going and self.conclude().ok):
                    raise _Stop
                return False  # a mode cannot be left from within, so that waits for backward
        return self._armed

    # ---- When to stop ----------------------------------------------------------------------------

    def _before_step(self, optimizer: Optimizer) -> None:
        self._find_optimizers()
        self._end_if(self.evidence.has_numeric_error)

    def _after_overflow(self) -> None:
        if self.evidence.overflows >= MOST_OVERFLOWS:
            raise _Stop

    def _has_stepped(self) -> bool:
        counts = [self._observer.steps[each] for each in self._subject.optimizers]
        self._progress.stage = f"checking, step {max(counts) + 1}"
        enough = min(counts) >= self._steps or max(counts) >= self._steps + _MOST_EXTRA_STEPS
        return enough or self.evidence.has_numeric_error

    def conclude(self, complete: bool = True) -> Report:
        if self.report is None:
            self._find_optimizers()
            self._observer.finish()
            self.report = conclusions.of_training(
                self._subject, self.evidence, self._save_to, complete
            )
            if self._observer.watch.locator.saw_compiled_call:
                self.report.unchecked.append(
                    "the compiled model's values: its operations were checked eagerly, and later "
                    "steps only for NaN and dead gradients. suregrad.diagnose compares the two."
                )
        return self.report

    def _end_if(self, done: bool) -> None:
        if not done:
            return
        uses_compiler = self._observer.watch.locator.saw_compiled_call
        if not self.conclude().ok or not (uses_compiler or self._keep_going):
            raise _Stop
        self._observer.retire()
        self._progress.erase()
        if uses_compiler:
            self._follow_compiled()

    # ---- The same steps, compiled ----------------------------------------------------------------

    def _follow_compiled(self) -> None:
        losses: list[Tensor] = []

        def keep(given: list[Tensor]) -> None:
            losses.extend(each.detach() for each in given)

        @torch_private.opaque_to_compiler
        def check(optimizer: Optimizer, args: object, kwargs: object) -> None:
            if self._compiled_steps < self._steps:
                self._compiled_steps += 1
                self._check_compiled(optimizer, losses)
                last = self._compiled_steps == self._steps and not self._keep_going
                if last or self.conclude().errors:
                    raise _Stop
            losses.clear()

        self.hooks.enter_context(around_backward(keep, lambda losses: None))
        self.hooks.enter_context(register_optimizer_step_pre_hook(check))

    def _check_compiled(self, optimizer: Optimizer, losses: list[Tensor]) -> None:
        assert self.report is not None
        alive = [x for _, x in grouped(optimizer) if self.evidence.history(x).had_nonzero_gradient]
        found = {x: scan.scan(host.local(x.grad)) for x in alive if x.grad is not None}
        spoilt = [x for x, summary in found.items() if not summary.finite]
        phase, what = BACKWARD, "NaN or Inf in its gradients"
        if not all(scan.scan(host.local(loss)).finite for loss in losses):
            phase, what, spoilt = FORWARD, "a loss of NaN or Inf", alive
        elif self.evidence.scales_loss:
            spoilt = []
        elif not spoilt and all(summary.all_zero for summary in found.values()):
            what, spoilt = "no gradient but zeros", alive
        self.report.verified["compiled step"] = self._compiled_steps
        if names := self._subject.names_of(spoilt):
            message = f"Run eagerly the model was healthy, but compiled it has {what}."
            finding = Finding("compile_mismatch", ERROR, message, compiled.FIX, names, phase=phase)
            finding.module = owner_of(names)
            self.report.findings.insert(0, finding)


@contextlib.contextmanager
def _as_main(script: Path, arguments: Sequence[str]) -> Iterator[None]:
    with (
        patched(sys, "argv", [str(script), *arguments]),
        patched(sys, "path", [str(script.resolve().parent), *sys.path]),
    ):
        yield


def _show_failure(error: BaseException, script: Path) -> None:
    """The traceback as Python would print it, from the script's own frame down."""
    trace = error.__traceback__
    while trace is not None and trace.tb_frame.f_code.co_filename != str(script):
        trace = trace.tb_next
    traceback.print_exception(type(error), error, trace)


def watch_script(
    script: Path, arguments: Sequence[str], steps: int, save_to: Folder, keep_going: bool
) -> Report:
    """Stops the script after `steps` optimizer steps, or before one that is known to be wrong."""
    if not script.is_file():
        raise ScriptError(f"{script} is not a file. Name the Python script that trains the model.")
    failure = None
    with Progress() as progress, _as_main(script, arguments):
        progress.stage = "checking, step 1"
        vigil = _Vigil(steps, save_to, keep_going, progress)
        try:
            with vigil.hooks:
                runpy.run_path(str(script), run_name="__main__")
        except (_Stop, LossWithoutGradient):
            return vigil.conclude()
        except SystemExit as ending:
            failure = f"SystemExit: {ending.code}" if ending.code else None
        except Exception as error:
            _show_failure(error, script)
            failure = first_line(error)
    report = vigil.conclude(complete=failure is None)
    if failure and not vigil.evidence.has_numeric_error:
        raise ScriptError(f"{script} failed with {failure}")
    if failure:
        report.unchecked.append(f"the rest of the script, which then raised {failure}")
    elif not vigil.evidence.backward_passes:
        raise ScriptError(f"{script} ended without a backward pass, so there was nothing to check.")
    return report
