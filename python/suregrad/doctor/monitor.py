"""`Monitor`: a light check at each optimizer step, for trouble that starts late."""

import functools
import inspect
import logging
import traceback
import warnings
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from suregrad._core import torch_private
from suregrad.doctor import checks
from suregrad.doctor.arguments import require_counts, require_model
from suregrad.doctor.replay import engines
from suregrad.doctor.replay.peers import Peers
from suregrad.doctor.report import TrainingWarning
from suregrad.doctor.trace import places
from suregrad.doctor.trace.events import tensors_among
from suregrad.doctor.trace.tape import ModelCall


def _is_inner_step(optimizer: Optimizer) -> bool:
    """Whether this is a `super().step()` inside the real step. torch may run the hooks for both."""
    stack = traceback.walk_stack(inspect.currentframe())
    frames = (x for x, _ in stack if x.f_code is torch_private.HOOKED_STEP)
    return sum(frame.f_locals.get("self") is optimizer for frame in frames) > 1


class _ForwardHook:
    """Shows the checks each call of the model. A copy or a pickle of it does nothing."""

    def __init__(self, step: checks.MonitoredStep, listeners: list[checks.Check]) -> None:
        self._step, self._checks = step, listeners

    def __call__(self, model: nn.Module, args: Any, kwargs: Any) -> None:
        if torch.compiler.is_compiling() or torch_private.is_transformed():
            return
        if torch_private.backward_task() >= 0 or torch_private.in_function_forward():
            return  # a checkpoint runs it
        grad_enabled = torch.is_grad_enabled()
        with torch_private.unobserved():
            arguments = list(tensors_among([args, kwargs]))
            call = ModelCall(model, args, kwargs, arguments, places.model_caller(), grad_enabled)
            for check in self._checks:
                check.monitor_forward(self._step, call)

    def __reduce__(self) -> tuple[Any, ...]:
        """As a log call below every level, so that a saved model loads without suregrad."""
        return functools.partial, (logging.getLogger().log, logging.NOTSET)


class Monitor:
    """Checks gradients before `optimizer.step()` and weights after it, and raises `TrainingError`.

    A NaN or an infinity in a gradient raises at once, before it reaches the weights. Gradients that
    are zero or missing, and updates that are lost, raise after `patience` checks in a row. Under
    DDP or FSDP, what one rank's Monitor raises, every rank's does.

    Args:
        every: Check one step in so many. A NaN in the steps between does reach the weights.
        patience: Counted in checks.
    """

    def __init__(
        self, model: nn.Module, optimizer: Optimizer, *, every: int = 1, patience: int = 3
    ) -> None:
        require_model(model)
        require_counts(every=every, patience=patience)
        self._every, self._checks = every, checks.registered()
        self._step = checks.MonitoredStep(model, optimizer, patience)
        self._peers = Peers(model, every)
        self._checked = False  # the running step's gradients have been checked
        (inner,) = self._step.inventory.optimizers
        self._handles = [
            inner.register_step_pre_hook(torch_private.opaque_to_compiler(self._before_step)),
            inner.register_step_post_hook(torch_private.opaque_to_compiler(self._after_step)),
        ]
        if not isinstance(model, torch.jit.ScriptModule):
            hook = _ForwardHook(self._step, self._checks)
            self._handles.append(model.register_forward_pre_hook(hook, with_kwargs=True))

    def excuse_step(self) -> None:
        """Lets the next step's gradients be zero, as when every advantage of an RL batch is."""
        self._step.is_excused = True

    def close(self) -> None:
        """Removes the hooks. It may be called more than once."""
        for handle in self._handles:
            handle.remove()
        for check in self._checks:
            check.stop_monitoring()
        self._peers.withdraw()

    def __enter__(self) -> "Monitor":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        if _is_inner_step(optimizer):
            return None
        self._checked = False
        # A GradScaler sets this on a fused optimizer, which then skips the step itself.
        if getattr(optimizer, "found_inf", None):
            return None
        self._step.number += 1
        if self._step.number == 1 and engines.hides_gradients([self._step.model]):
            message = (
                "Under DeepSpeed a Monitor sees only the optimizer's copies of the parameters, so "
                "it cannot tell which one has stopped learning, or name it."
            )
            warnings.warn(message, TrainingWarning, stacklevel=2)
        if (self._step.number - 1) % self._every:
            return None
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if closure is None:
            return self._check_gradients(optimizer)

        def checked_closure() -> Any:
            loss = closure()
            self._check_gradients(optimizer)
            return loss

        return (args[0],), {**kwargs, "closure": checked_closure}

    def _check_gradients(self, optimizer: Optimizer) -> None:
        with torch.no_grad(), self._peers.stopping_together():
            self._step.read_gradients(optimizer)
            for check in self._checks:
                check.screen_gradients(self._step)
            if not self._checked:
                self._checked = True
                self._step.checks += 1
                for check in self._checks:
                    check.monitor_gradients(self._step)

    def _after_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if _is_inner_step(optimizer):
            return
        self._step.is_excused = False
        if self._checked:
            with torch.no_grad(), self._peers.stopping_together():
                for check in self._checks:
                    check.monitor_weights(self._step)
