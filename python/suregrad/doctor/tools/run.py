"""`suregrad run`: checks a script, and runs it again to try what might cure its fault.

A script's step cannot be repeated, and its process cannot be put back as it was. So each further
try starts the script anew, in a process of its own.
"""

import contextlib
import gc
import multiprocessing
import os
import sys
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ProcessPoolExecutor
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeVar

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim import Optimizer

from suregrad._core.text import first_line, printable
from suregrad.distributed import world
from suregrad.doctor.cure import Cure, Found
from suregrad.doctor.replay import cures
from suregrad.doctor.replay.state import live_instances
from suregrad.doctor.report import CURES, DOES_NOT_CURE, Report
from suregrad.doctor.tools.script_steps import Outcome, Script, check_script, outermost

Result = TypeVar("Result")
_NOT_REPEATED = "could not be tried (the fault did not come again when the script was run anew)"


class _Start(NamedTuple):
    """How the script's first run began, which the script itself may since have changed."""

    folder: str
    environment: dict[str, str]
    seed: int

    def _call(self, function: Callable[..., Result], *arguments: Any) -> Result:
        os.chdir(self.folder)
        os.environ.clear()
        os.environ.update(self.environment)
        torch.manual_seed(self.seed)
        multiprocessing.set_start_method(None, force=True)  # the script's workers start as usual
        return function(*arguments)

    def anew(self, purpose: str, function: Callable[..., Result], *arguments: Any) -> Result:
        print(f"suregrad: running the script again, {printable(purpose)}", file=sys.stderr)
        gc.collect()
        if torch.cuda.is_initialized():
            torch.cuda.empty_cache()
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            return process.submit(self._call, function, *arguments).result()


def _with_cure(
    script: Script, name: str | None, devices: Collection[str], compiled: bool
) -> Report:
    """In a new process, which prints nothing. The cure begins with the model's first forward."""
    with open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), 1)
        os.dup2(nowhere.fileno(), 2)
    applying = contextlib.ExitStack()  # never closed: it ends with the process

    def begin(module: nn.Module, args: Any) -> None:
        if name and torch.is_grad_enabled() and any(x.requires_grad for x in module.parameters()):
            hook.remove()
            optimizers = [x for x in live_instances(Optimizer) if "param_groups" in vars(x)]
            trained = SimpleNamespace(model=outermost(module), optimizers=optimizers)
            applying.enter_context(cures.applied(name, trained, devices, compiled))

    hook = register_module_forward_pre_hook(begin)
    return check_script(script._replace(save_to=None, keep_going=False)).report


def _try_cures(start: _Start, script: Script, outcome: Outcome) -> dict[str, str]:
    compiled = outcome.report.errors[0].kind == "compile_mismatch"

    def outcome_of(name: str | None) -> str:
        purpose = f"to try {name}" if name else "to see that the fault comes every time"
        try:
            report = start.anew(purpose, _with_cure, script, name, outcome.devices, compiled)
        except Exception as error:
            return f"could not be tried ({first_line(error)})"
        return cures.outcome(report)

    tried = {name: outcome_of(name) for name in outcome.to_try}
    needs_control = CURES in tried.values() and DOES_NOT_CURE not in tried.values()
    if needs_control and outcome_of(None) != DOES_NOT_CURE:
        return {name: _NOT_REPEATED if each == CURES else each for name, each in tried.items()}
    return tried


def _cured(script: Script, known: Sequence[Found] = ()) -> tuple[Outcome, list[Found]]:
    with Cure(known) as cure:
        outcome = check_script(script, cure)
        cure.conclude(outcome.report)
    return outcome, cure.found


def run_script(script: Script, cure: bool = False) -> Report:
    """With `cure`, the script goes on with a detour round each faulty operation."""
    start = _Start(os.getcwd(), dict(os.environ), torch.initial_seed())
    is_alone = os.environ.get("WORLD_SIZE", "1") == "1"  # as a launcher such as torchrun says
    outcome, found = _cured(script) if cure else (check_script(script), [])
    is_alone &= not world.is_distributed() or torch.distributed.get_world_size() == 1
    while outcome.must_restart and is_alone:
        purpose = "with the detours from its first line on"
        outcome, found = start.anew(purpose, _cured, script, found)
    if outcome.known or outcome.to_try:
        tried = _try_cures(start, script, outcome) if is_alone else {}
        cures.record(outcome.report.errors[0], outcome.known | tried)
        outcome.report.unchecked += [] if is_alone else [cures.ONE_PROCESS]
    return outcome.report
