"""The doctor for the transformers Trainer."""

import contextlib
import copy
import functools
import inspect
import sys
import warnings
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn
from transformers import Trainer, TrainerCallback

from suregrad._core.patching import patched
from suregrad.doctor.arguments import Folder, require_counts
from suregrad.doctor.diagnose import diagnose, diagnose_and_cure
from suregrad.doctor.monitor import Monitor
from suregrad.doctor.replay.replicas import Replicas
from suregrad.doctor.replay.state import Snapshot
from suregrad.doctor.report import Report, TrainingWarning
from suregrad.doctor.trace.inventory import unwrapped

__all__ = ["DoctorCallback"]

_STEPS_WITHOUT_ADVANTAGE = 10  # in a row, before a warning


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
    snapshot.add(vars(trainer.state))
    snapshot.add([x for name, x in vars(trainer).items() if "dataset" not in name])
    return snapshot


def _has_advantage(trainer: Any, batch: Any) -> bool:
    """False for a batch of GRPO or RLOO in which, on every rank, no completion beats its group."""
    if "advantages" not in batch:
        return True
    advantages, mask = batch["advantages"], batch["completion_mask"]
    scored = (advantages.reshape(len(mask), -1) * mask != 0).sum()
    return bool(trainer.accelerator.reduce(scored, "sum"))


def _label_count(batch: Any) -> int:
    labels = batch.get("labels") if isinstance(batch, Mapping) else None
    return int((labels != -100).sum()) if isinstance(labels, Tensor) else 0


class DoctorCallback(TrainerCallback):
    """Runs `preflight` on the Trainer's first batch, and then a `Monitor` until training ends.

    The pre-flight goes through the Trainer's own `training_step`, so it sees a custom
    `compute_loss`, autocast and checkpointing. It changes nothing in the run that follows. Under
    gradient accumulation it adds one more micro-batch, to see how the two are weighted. In TRL's
    GRPO and RLOO it waits for a batch in which some advantage is not zero.

    Args:
        steps, cure, save_to: As for `preflight`.
        every, patience: As for `Monitor`.

    Attributes:
        report: The pre-flight's report, once it has run.
    """

    def __init__(
        self,
        *,
        steps: int = 2,
        every: int = 1,
        patience: int = 3,
        save_to: Folder = None,
        cure: bool = False,
    ) -> None:
        require_counts(steps=steps, every=every, patience=patience)
        self._steps, self._save_to = steps, save_to
        self._diagnose = diagnose_and_cure if cure else diagnose
        self._monitoring = {"every": every, "patience": patience}
        self._hooks = contextlib.ExitStack()
        self._monitor: Monitor | None = None
        self._tries = 0  # the micro-batches that may still turn out to have no labels
        self._step_has_advantage, self._steps_without = False, 0
        self._micro_batches: list[Any] = []  # of the running step, until the pre-flight is over
        self.report: Report | None = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._hooks.close()  # an earlier run may have raised
        trainer = _calling_trainer()
        if trainer.is_deepspeed_enabled:
            message = "DoctorCallback checks nothing under DeepSpeed, which hides the gradients."
            warnings.warn(message, TrainingWarning, stacklevel=2)
            return
        self._monitor, self._tries = None, trainer.args.gradient_accumulation_steps
        step = functools.partial(self._training_step, trainer, trainer.training_step)
        self._hooks.enter_context(patched(trainer, "training_step", step))
        fetch = functools.partial(self._get_batch_samples, trainer.get_batch_samples)
        self._hooks.enter_context(patched(trainer, "get_batch_samples", fetch))

    def _get_batch_samples(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        found = original(*args, **kwargs)
        self._micro_batches = list(found[0]) if self._monitor is None else []
        return found

    def _most_unlike(self, inputs: Any) -> list[Any]:
        """Of the step's other micro-batches, the one whose number of labels differs most."""
        others = [x for x in self._micro_batches if x is not inputs]
        if not others or not isinstance(inputs, Mapping) or "labels" not in inputs:
            return []
        own = _label_count(inputs)
        return [max(others, key=lambda x: (_label_count(x) > 0, abs(_label_count(x) - own)))]

    def _training_step(
        self, trainer: Any, original: Any, model: nn.Module, inputs: Any, *rest: Any, **options: Any
    ) -> Any:
        def run(batch: Any) -> Any:
            return original(model, copy.copy(batch), *rest, **options)

        with contextlib.ExitStack() as stack:
            has_advantage = True
            # TRL's trainers that sample do so in _prepare_inputs. All runs share one such batch.
            if hasattr(trainer, "_buffered_inputs"):
                model.train()
                batch = trainer._prepare_inputs(inputs)
                stack.enter_context(patched(trainer, "_prepare_inputs", lambda _: copy.copy(batch)))
                has_advantage = _has_advantage(trainer, batch)
            self._step_has_advantage |= has_advantage
            if self._monitor is None and has_advantage:
                self._tries -= 1
                batches = [inputs, *self._most_unlike(inputs)]
                self._preflight(trainer, run, batches, last_try=self._tries <= 0)
            return run(inputs)

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._monitor is None and not self._tries:
            return  # nothing is being checked
        self._steps_without = 0 if self._step_has_advantage else self._steps_without + 1
        self._step_has_advantage = False
        if self._steps_without and self._monitor is not None:
            self._monitor.excuse_step()
        if self._steps_without == min(_STEPS_WITHOUT_ADVANTAGE, state.max_steps):
            warnings.warn(
                f"Every advantage has been zero for {self._steps_without} steps, so the rewards "
                "teach nothing and DoctorCallback has nothing to check. Make sure that a prompt's "
                "completions can get different rewards.",
                TrainingWarning,
                stacklevel=2,
            )

    def _preflight(
        self, trainer: Any, run: Callable[[Any], Tensor], batches: list[Any], last_try: bool
    ) -> None:
        optimizer = unwrapped(trainer.optimizer)
        scaler = getattr(trainer.accelerator, "scaler", None)

        def step() -> None:
            for batch in batches:
                run(batch)  # from one line, so that the doctor takes them for one loop
            if scaler is None:
                optimizer.step()
            else:
                scaler.step(optimizer)
                scaler.update()
            trainer.model.zero_grad()

        bookkeeping = _bookkeeping(trainer)
        try:
            with Replicas(trainer.model).syncing():
                report = self._diagnose(
                    trainer.model, step, optimizer, steps=self._steps, save_to=self._save_to
                )
        finally:
            bookkeeping.restore()
        if not last_try and [finding.kind for finding in report.errors] == ["no_labels"]:
            return  # another micro-batch of this step may have labels
        self.report = report
        if not report.ok:
            self._hooks.close()
        report.raise_on_error()
        if trainer.is_world_process_zero():
            print(report, file=sys.stderr)
        monitor = Monitor(trainer.model, optimizer, **self._monitoring)
        self._monitor = self._hooks.enter_context(monitor)

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._hooks.close()
