"""Watches training steps, whoever runs them: operations, backward passes and optimizer steps."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from suregrad import torch_private
from suregrad.distributed import fsdp
from suregrad.doctor import host, places, scan, updates
from suregrad.doctor.evidence import GRADIENTS, LOSS, WEIGHTS, Arrival
from suregrad.doctor.functions import FunctionWatch
from suregrad.doctor.progress import Progress
from suregrad.doctor.subject import Subject, grouped
from suregrad.doctor.watch import Watch
from suregrad.patching import patched

# A GradScaler halves its scale at each, so by then it has come down from 65536 to well below 1.
MOST_OVERFLOWS = 20


class LossWithoutGradient(RuntimeError):
    """backward() was called on a loss that depends on no trainable parameter."""


@contextlib.contextmanager
def around_backward(
    before: Callable[[list[Tensor]], None], after: Callable[[list[Tensor]], None]
) -> Iterator[None]:
    """Both get the losses, also for a pass that runs inside another."""
    original = torch.autograd.backward

    def backward(tensors: Any, *args: Any, **kwargs: Any) -> None:
        listed = tensors if isinstance(tensors, (list, tuple)) else [tensors]
        losses = [each for each in listed if isinstance(each, Tensor)]
        before(losses)
        original(tensors, *args, **kwargs)
        after(losses)

    with patched(torch.autograd, "backward", backward):
        yield


def _materializing_unwatched(kind: Any) -> contextlib.AbstractContextManager[Any]:
    """Under a dispatch mode, torch 2.4 cannot give a lazy module's tensors their shapes."""
    original = kind.materialize

    def materialize(*args: Any, **kwargs: Any) -> None:
        with torch_private.modes_off():
            original(*args, **kwargs)

    return patched(kind, "materialize", materialize)


def _is_spoilt(tensor: Tensor) -> bool:
    return scan.is_scannable(tensor) and not scan.scan(tensor).finite


class Observer:
    def __init__(self, subject: Subject, progress: Progress, capture: bool = False) -> None:
        self.subject, self.watch = subject, Watch(subject, progress, capture)
        self.evidence = self.watch.evidence
        self.steps: Counter[Optimizer] = Counter()
        # For those who drive it.
        self.on_leaf: Callable[[Tensor], None] = lambda leaf: None
        self.before_step: Callable[[Optimizer], None] = lambda optimizer: None
        self.after_step: Callable[[Optimizer], None] = lambda optimizer: None
        self.after_backward: Callable[[], None] = lambda: None
        self.after_overflow: Callable[[], None] = lambda: None

        self.watch.on_overflow = self._on_overflow
        self._patches = contextlib.ExitStack()
        self._overflowed = self._retired = self._stepped_spoilt = False
        self._stepping: list[Optimizer] = []
        self._probes: dict[Tensor, updates.Probe] = {}
        self._first_probes: dict[Tensor, updates.Probe] = {}
        self._awaiting_step: set[Tensor] = set()

    @contextlib.contextmanager
    def observing(self) -> Iterator[None]:
        with (
            register_optimizer_step_pre_hook(self._pre_step),
            register_optimizer_step_post_hook(self._post_step),
            self._patches as patches,
        ):
            patches.enter_context(torch_private.without_compiler())
            patches.enter_context(FunctionWatch(self.watch).watching())
            patches.enter_context(around_backward(self._before_backward, self._after_backward))
            for kind in (torch.nn.UninitializedParameter, torch.nn.UninitializedBuffer):
                patches.enter_context(_materializing_unwatched(kind))
            patches.enter_context(self.watch)
            yield

    def retire(self) -> None:
        """Stops early. The step hooks stay, idle, because an optimizer may be running them."""
        self._patches.close()
        self._retired = True

    def _arrive(self, reached: str, tensors: Sequence[Tensor], parameters: list[Tensor]) -> None:
        marks = [self.watch.provenance.non_finite_in(host.local(tensor)) for tensor in tensors]
        origin = min(filter(None, marks), key=lambda mark: mark.site.order, default=None)
        earlier = self.evidence.arrival
        if earlier is None:
            self.evidence.arrival = Arrival(origin, reached, parameters)
        elif not earlier.parameters:
            self.evidence.arrival = earlier._replace(parameters=parameters)

    def _before_backward(self, losses: list[Tensor]) -> None:
        self.evidence.backward_passes += 1
        outermost = torch_private.backward_task() < 0
        with torch_private.unobserved():
            for node in places.nodes_from([loss.grad_fn for loss in losses]):
                if hasattr(node, "variable"):
                    leaf = fsdp.sharded_twin(node.variable)
                    self.on_leaf(leaf)
                    if isinstance(leaf, torch.nn.Parameter):
                        self.evidence.leaves.add(leaf)
                elif "CppNode<" in node.name():
                    self._watch_cpp_node(node)
            if not outermost:
                return
            self._overflowed = False
            for loss in losses:
                if _is_spoilt(host.local(loss)):
                    self._arrive(LOSS, [loss], [])
        if losses and not any(loss.requires_grad for loss in losses):
            raise LossWithoutGradient("The loss does not depend on any trainable parameter.")

    def _watch_cpp_node(self, node: Any) -> None:
        name, watch = node.name(), self.watch

        def after(gradients: Sequence[Any], upstream: Sequence[Any]) -> None:
            reason = "it is written in C++; only NaNs and zeros were followed"
            watch.evidence.skipped[name, reason] += 1
            watch.observe_boundary(name, watch.locator.place_of(node), upstream, gradients)
            handle.remove()

        handle = node.register_hook(after)

    def _after_backward(self, losses: list[Tensor]) -> None:
        if torch_private.backward_task() < 0:
            self.watch.locator.optimizing = True
            trainable = self.subject.trainable
            alive = self.read_gradients(trainable)
            for parameter in trainable:
                if parameter.grad is not None:
                    self.evidence.history(parameter).ended_at_zero = parameter not in alive
            self.after_backward()

    def read_gradients(self, parameters: Sequence[Tensor]) -> set[Tensor]:
        """Notes each one's gradient, and returns those whose gradient is not zero."""
        with torch_private.unobserved():
            present = {x: host.local(x.grad) for x in parameters if x.grad is not None}
            summaries = {
                x: scan.scan(grad) for x, grad in present.items() if scan.is_scannable(grad)
            }
            if spoilt := [x for x, summary in summaries.items() if not summary.finite]:
                self._arrive(GRADIENTS, [present[x] for x in spoilt], spoilt)
            alive = set()
            for parameter, gradient in present.items():
                history, summary = self.evidence.history(parameter), summaries.get(parameter)
                history.had_gradient = True
                if summary is not None and summary.all_zero:
                    history.zeros = self.watch.provenance.zeros_in(gradient)
                elif not spoilt:
                    alive.add(parameter)
                    history.had_nonzero_gradient = True
                    size = summary.norm / summary.elements**0.5 if summary else 0.0
                    history.gradient_size = max(history.gradient_size, size)
                    if parameter not in self._first_probes and updates.can_probe(parameter):
                        self._first_probes[parameter] = updates.Probe(parameter, {})
        self._awaiting_step |= alive
        return alive

    @property
    def has_failed(self) -> bool:
        """Between micro-batches, an Inf in the gradients may yet be a GradScaler's to handle."""
        evidence = self.evidence
        pending = evidence.arrival and evidence.arrival.reached == GRADIENTS
        if pending and not self._stepped_spoilt and evidence.overflows < MOST_OVERFLOWS:
            return any(fault.certain for fault in evidence.faults.values())
        return evidence.has_numeric_error

    def _on_overflow(self) -> None:
        """A GradScaler will skip this step. That is healthy until its scale is spent."""
        evidence = self.evidence
        evidence.overflows += not self._overflowed
        self._overflowed = True
        in_gradients = evidence.arrival and evidence.arrival.reached == GRADIENTS
        if in_gradients and evidence.overflows < MOST_OVERFLOWS and not evidence.faults:
            evidence.arrival = None
        self.after_overflow()

    def _pre_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        self._stepping.append(optimizer)
        if len(self._stepping) > 1 or self._overflowed or self._retired:
            return
        self.subject.add_optimizer(optimizer)
        self.watch.locator.optimizing = True
        members = grouped(optimizer)
        for _, parameter in members:
            if parameter in self.evidence.leaves:
                self.subject.add_unnamed(parameter)
        waiting = set(self._awaiting_step)
        alive = self.read_gradients([parameter for _, parameter in members])
        self._stepped_spoilt = self.evidence.arrival is not None
        self.before_step(optimizer)
        has_closure = len(args) > 1 or bool(kwargs)  # which makes the gradients later
        with torch_private.unobserved():
            for group, parameter in members:
                if parameter in alive and updates.can_probe(parameter):
                    self._probes[parameter] = updates.Probe(parameter, group)
                elif parameter in waiting and parameter not in alive and not has_closure:
                    history = self.evidence.history(parameter)
                    replaced = history.ended_at_zero and parameter.grad is not None
                    history.unmoved_because = updates.REPLACED if replaced else updates.CLEARED

    def _post_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        self._stepping.pop()
        if self._stepping or self._overflowed or self._retired:
            return
        members = [parameter for _, parameter in grouped(optimizer)]
        with torch_private.unobserved():
            for parameter, probe in self._probes.items():
                history = self.evidence.history(parameter)
                history.share_moved = max(history.share_moved, probe.outcome()[0])
                history.moved |= history.share_moved > 0
                if not probe.rate_low or history.unmoved_because != updates.ROUNDED:
                    history.unmoved_because = (
                        updates.RATE_LOW if probe.rate_low else updates.ROUNDED
                    )
                    history.rate = probe.rate
            weights = {x: host.local(x) for x in members if x.grad is not None}
            is_marked = self.watch.provenance.non_finite_in
            if spoilt := [x for x, w in weights.items() if is_marked(w) and _is_spoilt(w)]:
                self._arrive(WEIGHTS, spoilt, spoilt)
        self._probes = {}
        self._awaiting_step -= set(members)
        self.evidence.overflows = 0
        self.steps[optimizer] += 1
        self.after_step(optimizer)

    def finish(self) -> None:
        """Notes the parameters that moved by other means than an optimizer's step on them."""
        with torch_private.unobserved():
            for parameter, probe in self._first_probes.items():
                history = self.evidence.history(parameter)
                if history.unmoved_because not in (updates.ROUNDED, updates.RATE_LOW):
                    cleared = history.unmoved_because in (updates.CLEARED, updates.REPLACED)
                    history.moved = not cleared and probe.outcome()[0] > 0
                    history.unmoved_because = history.unmoved_because or updates.UNSTEPPED
