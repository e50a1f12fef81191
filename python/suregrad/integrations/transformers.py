"""The doctor for the transformers Trainer."""

import contextlib
import copy
import inspect
import sys
import warnings
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from transformers import Trainer, TrainerCallback

from suregrad.doctor.conclusions import Folder
from suregrad.doctor.diagnose import diagnose
from suregrad.doctor.monitor import Monitor
from suregrad.doctor.replicas import Replicas
from suregrad.doctor.report import Report
from suregrad.doctor.state import Snapshot
from suregrad.doctor.subject import check_count, unwrapped
from suregrad.errors import TrainingWarning
from suregrad.patching import patched

__all__ = ["DoctorCallback"]


def _calling_trainer() -> Any:
    """A callback is not told who calls it, but only the Trainer knows how its loss is computed."""
    frame = inspect.currentframe()
    while frame is not None and not isinstance(frame.f_locals.get("self"), Trainer):
        frame = frame.f_back
    if frame is None:
        raise RuntimeError("DoctorCallback works only inside transformers.Trainer.train().")
    return frame.f_locals["self"]


def _bookkeeping(trainer: Any) -> Snapshot:
    """Subclasses count tokens and gather metrics in `compute_loss`."""
    snapshot = Snapshot(nn.Module())
    snapshot.add_shallow(vars(trainer))
    snapshot.add([x for name, x in vars(trainer).items() if "dataset" not in name])
    return snapshot


class DoctorCallback(TrainerCallback):
    """Runs `preflight` on the Trainer's first batch, and then a `Monitor` until training ends.

    The pre-flight goes through the Trainer's own `training_step`, so it sees a custom
    `compute_loss`, autocast and checkpointing. It changes nothing in the run that follows.

    Args:
        steps, save_to: As for `preflight`.
        every, patience: As for `Monitor`.

    Attributes:
        report: The pre-flight's report, once it has run.
    """

    def __init__(
        self, *, steps: int = 2, every: int = 1, patience: int = 3, save_to: Folder = None
    ) -> None:
        for name, value in (("steps", steps), ("every", every), ("patience", patience)):
            check_count(name, value)
        self._steps, self._save_to = steps, save_to
        self._monitoring = {"every": every, "patience": patience}
        self._hooks = contextlib.ExitStack()
        self.report: Report | None = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._hooks.close()  # an earlier run may have raised
        trainer = _calling_trainer()
        if trainer.is_deepspeed_enabled:
            message = "DoctorCallback checks nothing under DeepSpeed, which hides the gradients."
            warnings.warn(message, TrainingWarning, stacklevel=2)
            return
        original, tries = trainer.training_step, trainer.args.gradient_accumulation_steps

        def training_step(model: nn.Module, inputs: Any, *rest: Any, **options: Any) -> Any:
            nonlocal tries

            def run() -> Tensor:
                return original(model, copy.copy(inputs), *rest, **options)  # type: ignore[no-any-return]

            tries -= 1
            self._preflight(trainer, run, last_try=tries == 0)
            return run()

        self._hooks.enter_context(patched(trainer, "training_step", training_step))

    def _preflight(self, trainer: Any, run: Callable[[], Tensor], last_try: bool) -> None:
        optimizer = unwrapped(trainer.optimizer)
        scaler = getattr(trainer.accelerator, "scaler", None)

        def step() -> None:
            run()
            if scaler is None:
                optimizer.step()
            else:
                scaler.step(optimizer)
                scaler.update()
            trainer.model.zero_grad()

        bookkeeping = _bookkeeping(trainer)
        try:
            with Replicas(trainer.model).syncing():
                report = diagnose(
                    trainer.model, step, optimizer, steps=self._steps, save_to=self._save_to
                )
        finally:
            bookkeeping.restore()
        if not last_try and [finding.kind for finding in report.errors] == ["no_labels"]:
            return  # another micro-batch of this step may have labels
        self.report = report
        self._hooks.close()
        report.raise_on_error()
        if trainer.is_world_process_zero():
            print(report, file=sys.stderr)
        self._hooks.enter_context(Monitor(trainer.model, optimizer, **self._monitoring))

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._hooks.close()
