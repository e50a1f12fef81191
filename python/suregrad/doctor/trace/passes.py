"""Gives each outermost backward pass its part of the tape, and sees values leave the graph."""

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from suregrad._core import torch_private
from suregrad._core.patching import patched
from suregrad.doctor import host
from suregrad.doctor.report import BACKWARD, FORWARD, OPTIMIZER
from suregrad.doctor.trace import places, tape
from suregrad.doctor.trace.events import Listener, OperationCall
from suregrad.doctor.trace.record import Trace
from suregrad.doctor.trace.tape import BackwardPass
from suregrad.doctor.trace.taping import Taping


def _listed(value: Any, length: int = 1) -> list[Any]:
    return list(value) if isinstance(value, (list, tuple)) else [value] * length


def total(losses: Sequence[Tensor], seeds: Sequence[Tensor | None]) -> float:
    """The sum of the losses, each times the gradient that `backward()` was given for it."""
    if not all(host.is_readable(x) for x in (*losses, *seeds) if x is not None):
        return math.nan
    weights = [1.0 if seed is None else host.values(seed) for seed in seeds]
    with np.errstate(all="ignore"):
        return sum(float((host.values(x) * y).sum()) for x, y in zip(losses, weights, strict=False))


def _add_gradient(backward: BackwardPass, leaf: Tensor, gradient: Tensor | None) -> None:
    """A leaf's hook. Reentrant checkpoints may call it several times in one pass."""
    with torch_private.unobserved():
        if gradient is not None and host.is_readable(gradient):
            earlier, copy = backward.gradients.get(leaf), host.copy(gradient)
            backward.gradients[leaf] = copy if earlier is None else earlier + copy


class PassTracer(Listener):
    def __init__(self, trace: Trace, taping: Taping, listeners: Sequence[Listener]) -> None:
        self._trace, self._taping, self._listeners = trace, taping, listeners
        self._running: BackwardPass | None = None

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        backward = functools.partial(self._backward, torch.autograd.backward)
        with contextlib.ExitStack() as stack:
            stack.enter_context(patched(torch.autograd, "backward", backward))
            # These can read a tensor without the dispatcher, as torch.tensor([a, b]) does.
            for name in ("numpy", "tolist", "__float__"):
                stack.enter_context(patched(Tensor, name, self._exporting(getattr(Tensor, name))))
            for owner in (Optimizer, nn.Module):
                stack.enter_context(patched(owner, "zero_grad", self._zeroing(owner.zero_grad)))
            yield

    def _zeroing(self, method: Any) -> Any:
        @functools.wraps(method)
        def zero_grad(*args: Any, **kwargs: Any) -> Any:
            self._trace.backward.zeroed_at = places.model_caller()._replace(phase=OPTIMIZER)
            return method(*args, **kwargs)

        return zero_grad

    # ---- Backward passes -------------------------------------------------------------------------

    def _backward(
        self,
        original: Any,
        tensors: Any,
        grad_tensors: Any = None,
        retain_graph: bool | None = None,
        create_graph: bool = False,
        *rest: Any,
        **options: Any,
    ) -> None:
        def run() -> None:
            original(tensors, grad_tensors, retain_graph, create_graph, *rest, **options)

        losses = _listed(tensors)
        if torch_private.backward_task() >= 0 or not all(isinstance(x, Tensor) for x in losses):
            return run()
        backward = self._begin(losses, _listed(grad_tensors, len(losses)))
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._taping.paused())
            stack.enter_context(patched(self, "_running", backward))
            for leaf in set(tape.leaves_of(backward.entries)) if backward.wants_gradients else ():
                hook = functools.partial(_add_gradient, backward, leaf)
                if leaf.requires_grad:
                    stack.enter_context(leaf.register_hook(hook))
            run()
        with torch_private.unobserved():
            for listener in self._listeners:
                listener.after_pass(self._trace, backward)
        self._taping.ledger.gathered.clear()
        self._trace.backward.zeroed_at = None
        for entry in () if retain_graph or create_graph else backward.entries:
            # Autocast keeps its casts of the weights for later passes, and so must the tape.
            if not (entry.name == "_to_copy" and entry.refs[0].writer is None):
                entry.release()
        return None

    def _begin(self, losses: list[Tensor], seeds: list[Tensor | None]) -> BackwardPass:
        place = self._trace.locator.here()._replace(phase=BACKWARD)
        with torch_private.unobserved():
            refs = [self._taping.loss(loss, place) for loss in losses]
            value = total(losses, seeds)
            backward = BackwardPass(refs, seeds, place, tape.ancestors(refs), value)
            for listener in self._listeners:
                listener.before_pass(self._trace, backward)
        return backward

    def on_operation(self, call: OperationCall) -> None:
        if self._running is not None and self._running.hook is None and not call.grad_enabled:
            self._running.hook = places.running_hook()
        if call.about.name == "_local_scalar_dense":  # as in .item() and float()
            self._note_export(call.inputs[0])

    # ---- Values that leave the graph -------------------------------------------------------------

    def _exporting(self, method: Any) -> Any:
        @functools.wraps(method)
        def export(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
            if torch_private.has_modes():
                self._note_export(tensor)
            return method(tensor, *args, **kwargs)

        return export

    def _note_export(self, tensor: Tensor) -> None:
        if not torch.is_grad_enabled() or self._running is not None:
            return
        place = self._trace.locator.here()
        with torch_private.unobserved():
            is_float = host.is_readable(tensor) and tensor.is_floating_point()
            if is_float and place.phase == FORWARD and self._taping.ledger.is_from_weights(tensor):
                for listener in self._listeners:
                    listener.on_export(tensor, place)
