"""Runs the user's step from a clean start, as often as a check needs."""

import contextlib
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from suregrad.distributed import fsdp
from suregrad.doctor.progress import Progress
from suregrad.doctor.replicas import Replicas
from suregrad.doctor.state import Snapshot
from suregrad.doctor.subject import Subject, grouped, unwrapped
from suregrad.errors import NoLabelsWarning

Setting = Callable[[], contextlib.AbstractContextManager[Any]]


class Steps:
    def __init__(
        self,
        model: nn.Module,
        step: Callable[[], Any],
        optimizers: Sequence[Any],
        progress: Progress,
    ) -> None:
        self.model, self._step, self.progress = model, step, progress
        self.optimizers = list(map(unwrapped, optimizers))
        self.units, self.replicas = fsdp.units_in(model), Replicas(model)
        self._reshard()
        self.replicas.note_weights()
        self.snapshot = Snapshot(model)
        for optimizer in self.optimizers:
            self.snapshot.add_optimizer(optimizer)
        self.found_optimizers: list[Optimizer] = []
        self.drives_itself = False  # the step runs backward and the optimizer
        self._stepped = False  # one of the given optimizers has run since the step was called

    def _reshard(self) -> None:
        for unit in self.units:
            unit.reshard()

    def subject(self) -> Subject:
        return Subject(self.model, [*self.optimizers, *self.found_optimizers])

    def _clear_gradients(self) -> None:
        held = [x for each in (*self.optimizers, *self.found_optimizers) for _, x in grouped(each)]
        for parameter in (*self.model.parameters(), *held):
            parameter.grad = None

    def _meet(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        self.snapshot.add_optimizer(optimizer)
        self._stepped |= optimizer in self.optimizers
        if optimizer not in (*self.optimizers, *self.found_optimizers):
            self.found_optimizers.append(optimizer)

    @contextlib.contextmanager
    def afresh(self, stage: str, setting: Setting) -> Iterator[None]:
        """Everything is as it was found both before and after, whatever happens between."""
        self.progress.stage = stage
        try:
            self._clear_gradients()
            with (
                register_optimizer_step_pre_hook(self._meet),
                warnings.catch_warnings(),
                torch.enable_grad(),
            ):
                warnings.simplefilter("ignore", NoLabelsWarning)
                with setting():
                    yield
        finally:
            self._reshard()
            self.snapshot.restore()

    def _loss(self) -> Tensor | None:
        loss = self._step()
        if loss is None or (isinstance(loss, Tensor) and loss.numel() == 1):
            return loss
        what = (
            f"a tensor of shape {list(loss.shape)}"
            if isinstance(loss, Tensor)
            else f"a {type(loss).__name__}"
        )
        raise TypeError(
            f"step() returned {what}, but must return the loss as a tensor of one element, or None "
            "if it runs backward and the optimizer itself."
        )

    def take(self) -> None:
        if not self.drives_itself:
            self._clear_gradients()
        self._stepped = False
        loss = self._loss()
        self.drives_itself = loss is None
        if loss is None:
            return
        if self._stepped or any(x.grad is not None for x in self.model.parameters()):
            raise TypeError("step() ran backward and also returned a loss. Return None instead.")
        loss.backward()
        for optimizer in self.optimizers:
            if isinstance(optimizer, torch.optim.LBFGS):
                optimizer.step(self._closure)
            else:
                optimizer.step()

    def _closure(self) -> Any:
        self._clear_gradients()
        loss: Any = self._loss()
        loss.backward()
        return loss
