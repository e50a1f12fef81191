"""Runs the user's step from a clean start, as often as a check needs."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from suregrad._core import torch_private
from suregrad._core.errors import NoLabelsWarning
from suregrad.distributed import fsdp
from suregrad.doctor.progress import Progress
from suregrad.doctor.replay import engines, interrupts
from suregrad.doctor.replay.replicas import Replicas
from suregrad.doctor.replay.state import Snapshot
from suregrad.doctor.report import BACKWARD, FORWARD
from suregrad.doctor.trace.events import Listener, OperationCall
from suregrad.doctor.trace.inventory import groups_of, unwrapped

Cure = Callable[[], contextlib.AbstractContextManager[Any]]


class StepRunner(Listener):
    """It listens to the trace, so that its snapshot also covers what is outside the model."""

    def __init__(
        self,
        model: nn.Module,
        step: Callable[[], Any],
        optimizers: Any,
        replicas: Replicas,
        progress: Progress,
    ) -> None:
        self.model, self._step, self.progress = model, step, progress
        self._given = list(map(unwrapped, optimizers))
        self.optimizers = list(self._given)  # and then any other that the step runs
        self.units, self.replicas = fsdp.units_in(model), replicas
        self._reshard()
        self.replicas.reshard()  # these units may lie around the model, not in it
        self.snapshot = Snapshot(model)
        self.snapshot.add_generators([*self.roots(), *self.optimizers])
        for optimizer in self.optimizers:
            self.snapshot.add_optimizer(optimizer)
        engines.save(self.snapshot, model)
        self.cure: Cure | None = None  # the one that is being tried
        self.calls = 0  # of the step, since the snapshot was last restored
        self.is_whole_step = False  # the step runs backward and the optimizer itself
        self._modules: set[nn.Module] = set()  # whose buffers have been saved
        self._stepped = False  # one of the given optimizers has run since the step was called
        self.is_functional = False  # it has taken gradients without backward(), as torch.func does
        self._hooks = contextlib.ExitStack()  # those of the latest `from_snapshot`
        self._is_changed = False  # steps may have run since the snapshot was last restored

    def roots(self) -> list[Any]:
        """Where a search for the code and the objects of the step begins."""
        hooks = map(torch_private.tensor_hooks, self.model.parameters())
        return [self._step, *self.model.modules(), *hooks]

    def _reshard(self) -> None:
        for unit in self.units:
            unit.reshard()

    def on_operation(self, call: OperationCall) -> None:
        if call.about.communicates:
            group = torch_private.group_of_collective(call.operation, *call.given)
            if group is not None:
                self.replicas.before_collective(str(call.operation), group)
        if isinstance(generator := call.given.kwargs.get("generator"), torch.Generator):
            self.snapshot.add(generator)
        self.is_functional |= call.place.phase == BACKWARD and not call.trace.backward.passes
        if call.place.phase == FORWARD:
            for module in set(call.place.modules) - self._modules:
                self._modules.add(module)
                self.snapshot.add_buffers(module)

    def on_leaf(self, leaf: Tensor) -> None:
        self.snapshot.add(leaf)

    def _clear_gradients(self) -> None:
        held = [x for optimizer in self.optimizers for x in groups_of(optimizer)]
        for parameter in (*self.model.parameters(), *held):
            parameter.grad = None

    def _on_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        self.snapshot.add_optimizer(optimizer)
        self._stepped |= optimizer in self._given
        if optimizer not in self.optimizers:
            self.optimizers.append(optimizer)

    @contextlib.contextmanager
    def from_snapshot(self, stage: str) -> Iterator[None]:
        """Steps inside start from the saved state, which is restored afterwards in any case."""
        self.progress.stage, self.calls = stage, 0
        hooks = self._hooks = contextlib.ExitStack()
        try:
            with interrupts.held():
                self._is_changed = True
                self._clear_gradients()
                hooks.enter_context(register_optimizer_step_pre_hook(self._on_step))
                hooks.enter_context(warnings.catch_warnings())
                hooks.enter_context(torch.enable_grad())
                warnings.simplefilter("ignore", NoLabelsWarning)
                hooks.enter_context((self.cure or contextlib.nullcontext)())
            yield
        finally:
            if hooks is self._hooks:  # an interrupt can leave this block to the garbage collector
                self.restore()

    def restore(self) -> None:
        """Ends `from_snapshot`, also if an interrupt has kept that from ending itself."""
        interrupts.complete(self._restore)

    def _restore(self) -> None:
        try:
            self._hooks.close()
        finally:
            if self._is_changed:
                self._reshard()
                self.snapshot.restore()
                self._is_changed = False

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

    def run(self) -> None:
        """Calls the step. If that returns a loss, also runs backward and the given optimizers."""
        self.calls += 1
        if not self.is_whole_step:
            self._clear_gradients()
        self._stepped = False
        loss = self._loss()
        if loss is not None and self.is_functional and not loss.requires_grad:
            loss = None  # only its value, as torch.func.grad_and_value gives it
        self.is_whole_step = loss is None
        if loss is None:
            return
        if self._stepped or any(x.grad is not None for x in self.model.parameters()):
            raise TypeError("step() ran backward and also returned a loss. Return None instead.")
        if loss.requires_grad:  # DDP and FSDP recover from a missing backward, but not half of one
            self.replicas.before_collective("the backward pass")
        loss.backward()
        for optimizer in self._given:
            if isinstance(optimizer, torch.optim.LBFGS):
                optimizer.step(self._closure)
            else:
                optimizer.step()

    def _closure(self) -> Any:
        self._clear_gradients()
        loss: Any = self._loss()
        loss.backward()
        return loss
