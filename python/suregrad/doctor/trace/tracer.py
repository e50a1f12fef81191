"""Traces whole training steps, whoever runs them.

1. A dispatch mode sees each operation (dispatch.py).
2. Wrappers see each custom autograd Function (functions.py).
3. A patch of `torch.autograd.backward` sees each loss, and afterwards the gradients.
4. Global optimizer hooks see the gradients before each step, and the weights after it.

All four write to one `Trace` (record.py) and tell the listeners (events.py). The first listeners
write the tape (taping.py), and hand each backward pass its part of it (passes.py).
"""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from suregrad._core import torch_private
from suregrad._core.patching import patched
from suregrad.distributed import fsdp
from suregrad.doctor import host, scan
from suregrad.doctor.progress import Progress
from suregrad.doctor.trace import places
from suregrad.doctor.trace.backward import around_backward
from suregrad.doctor.trace.dispatch import OperationTracer
from suregrad.doctor.trace.events import Listener, contain_errors, tensors_in
from suregrad.doctor.trace.functions import FunctionTracer
from suregrad.doctor.trace.inventory import groups_of
from suregrad.doctor.trace.passes import PassTracer
from suregrad.doctor.trace.provenance import LOSS, WEIGHTS, Producer
from suregrad.doctor.trace.record import Trace
from suregrad.doctor.trace.taping import Taping


class LossWithoutGradient(RuntimeError):
    """backward() was called on a loss that depends on no trainable parameter."""


def _materializing_untraced(kind: Any) -> contextlib.AbstractContextManager[Any]:
    """Under a dispatch mode, torch 2.4 cannot give a lazy module's tensors their shapes."""
    original = kind.materialize

    def materialize(*args: Any, **kwargs: Any) -> None:
        with torch_private.modes_off():
            original(*args, **kwargs)

    return patched(kind, "materialize", materialize)


def _is_non_finite(tensor: Tensor) -> bool:
    return scan.is_scannable(tensor) and not scan.scan(tensor).finite


class Tracer:
    def __init__(self, trace: Trace, listeners: Sequence[Listener], progress: Progress) -> None:
        self._trace, self._listeners, self._taping = trace, listeners, Taping(trace)
        self._passes = PassTracer(trace, self._taping, listeners)
        trace.progress = progress
        for listener in (self._taping, *listeners):
            contain_errors(listener, trace)
        self.operations = OperationTracer(trace, [self._taping, self._passes, *listeners], progress)
        self.operations.on_overflow = self._on_overflow
        self._patches = contextlib.ExitStack()
        self._overflowed = self._stopped = False
        self._step_depth = 0  # above 1 when one optimizer's step calls another's

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        with (
            register_optimizer_step_pre_hook(self._before_step),
            register_optimizer_step_post_hook(self._after_step),
            self._patches,
        ):
            self._start()
            yield

    def _start(self) -> None:
        patches, self._stopped = self._patches, False
        patches.enter_context(torch_private.without_compiler())
        patches.enter_context(FunctionTracer(self.operations, self._taping).tracing())
        patches.enter_context(self._passes.tracing())
        patches.enter_context(around_backward(self._before_backward, self._after_backward))
        for kind in (nn.UninitializedParameter, nn.UninitializedBuffer):
            patches.enter_context(_materializing_untraced(kind))
        patches.enter_context(self.operations)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        was_running = not self._stopped
        self.stop()
        try:
            yield
        finally:
            if was_running:
                self._start()

    def stop(self) -> None:
        """Ends the trace early. The optimizer hooks stay, idle, because they may be running."""
        self._patches.close()
        self._stopped = True

    def _before_backward(self, losses: list[Tensor]) -> None:
        self._trace.backward.passes += 1
        with torch_private.unobserved():
            for node in places.nodes_from([loss.grad_fn for loss in losses]):
                if hasattr(node, "variable"):
                    self._note_leaf(fsdp.sharded_parameter(node.variable))
                elif "CppNode<" in node.name():
                    self._trace_cpp_node(node)
            if torch_private.backward_task() >= 0:
                return  # this pass runs inside another, as that of a reentrant checkpoint does
            self._overflowed = False
            for loss in losses:
                if _is_non_finite(host.local(loss)):
                    self._trace.provenance.note_arrival(LOSS, [loss], [])
        if losses and not any(loss.requires_grad for loss in losses):
            raise LossWithoutGradient("The loss does not depend on any trainable parameter.")

    def _note_leaf(self, leaf: Tensor) -> None:
        for listener in self._listeners:
            listener.on_leaf(leaf)
        if isinstance(leaf, nn.Parameter):
            self._trace.backward.leaves.add(leaf)

    def _trace_cpp_node(self, node: Any) -> None:
        name, trace = node.name(), self._trace

        def after(gradients: Sequence[Any], upstream: Sequence[Any]) -> None:
            reason = "it is written in C++; only NaNs and zeros were followed"
            trace.operations.skipped[name, reason] += 1
            inputs, place = tensors_in(upstream), trace.locator.place_of(node)
            site = functools.cache(lambda: trace.new_site(name, place, inputs))
            with torch_private.unobserved():
                for gradient in tensors_in(gradients):
                    trace.provenance.mark_function_output(Producer(inputs, site), gradient)
            handle.remove()

        handle = node.register_hook(after)

    def _after_backward(self, losses: list[Tensor]) -> None:
        if torch_private.backward_task() >= 0:
            return
        trace = self._trace
        trace.locator.optimizing = True
        nonzero = trace.read_gradients(trace.inventory.trainable)
        for parameter in trace.inventory.trainable:
            if parameter.grad is not None:
                trace.backward.gradients[parameter].ended_at_zero = parameter not in nonzero
        for listener in self._listeners:
            listener.after_backward(trace)

    def _on_overflow(self) -> None:
        """A GradScaler will skip this step, so the Inf in the gradients does no harm."""
        trace = self._trace
        trace.optimizer.overflows += not self._overflowed
        self._overflowed = True
        if trace.may_be_overflow and not trace.operations.faults:
            trace.provenance.arrival = None
        for listener in self._listeners:
            listener.on_overflow(trace)

    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        self._step_depth += 1
        if self._step_depth > 1 or self._overflowed or self._stopped:
            return
        trace, groups = self._trace, groups_of(optimizer)
        trace.inventory.add_optimizer(optimizer)
        trace.locator.optimizing = True
        for parameter in filter(trace.backward.leaves.__contains__, groups):
            trace.inventory.add_unnamed(parameter)
        nonzero = trace.read_gradients(groups)
        trace.optimizer.stepped_on_non_finite = trace.provenance.arrival is not None
        for listener in self._listeners:
            listener.before_optimizer_step(trace, optimizer)
        with torch_private.unobserved():
            trace.optimizer.before_step(groups, nonzero, closure=len(args) > 1 or bool(kwargs))

    def _after_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        self._step_depth -= 1
        if self._step_depth or self._overflowed or self._stopped:
            return
        trace, groups = self._trace, groups_of(optimizer)
        with torch_private.unobserved():
            trace.optimizer.after_step(optimizer, groups)
            weights = {x: host.local(x) for x in groups if x.grad is not None}
            marked = [x for x, weight in weights.items() if trace.provenance.non_finite_in(weight)]
            if non_finite := [x for x in marked if _is_non_finite(weights[x])]:
                trace.provenance.note_arrival(WEIGHTS, non_finite, non_finite)
        for listener in self._listeners:
            listener.after_optimizer_step(trace, optimizer)
