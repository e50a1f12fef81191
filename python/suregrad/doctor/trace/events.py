"""What a tracer tells its listeners while a step runs. Every check is a listener."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, is_dataclass
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from suregrad._core.text import first_line
from suregrad.doctor import host
from suregrad.doctor.reference.operations import Description, flat_results
from suregrad.doctor.reference.rules import Arguments
from suregrad.doctor.report import BACKWARD
from suregrad.doctor.trace.places import Place, Site
from suregrad.doctor.trace.record import Trace
from suregrad.doctor.trace.reproducer import OperationCapture
from suregrad.doctor.trace.tape import BackwardPass, Entry, ModelCall


def tensors_in(nested: Any) -> list[Tensor]:
    return [each for each in flat_results(nested) if isinstance(each, Tensor)]


def tensors_among(value: Any) -> Iterator[Tensor]:
    """The readable tensors in a model's arguments, however a batch is packed."""
    if is_dataclass(value) and not isinstance(value, (type, Mapping)):
        value = getattr(value, "__dict__", ())
    if isinstance(value, Tensor) and host.is_readable(value):
        yield value
    elif isinstance(value, (list, tuple, Mapping)):
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_among(part)


@dataclass(eq=False)
class OperationCall:
    """One call of an operation, such as `aten.mm.default`. Keep its `site`, not the call."""

    trace: Trace
    operation: Any
    about: Description
    given: Arguments
    inputs: list[Tensor]  # the tensors among the arguments
    place: Place
    grad_enabled: bool
    result: Any = None
    entry: Entry | None = None  # on the tape, if it is recorded there
    is_wrong: bool = False  # set by a check, so that NaNs or zeros in the result are blamed on it
    capture: OperationCapture | None = None
    notes: dict["Listener", Any] = field(default_factory=dict)  # from one event to the next

    @functools.cached_property
    def site(self) -> Site:
        site = self.trace.new_site(str(self.operation), self.place, self.inputs)
        site.capture = self.capture and self.capture.completed()
        return site


@dataclass(eq=False)
class FunctionCall:
    """One call of a custom autograd Function, from its forward to the end of its backward."""

    trace: Trace
    function: Any
    name: str  # of its autograd node, such as "MyFunctionBackward"
    place: Place
    inputs: list[str]  # descriptions, because the tensors must not be kept alive
    parameters: list[Tensor]  # its arguments that are parameters, or views of them
    side_effects_before: int  # `trace.side_effects` when its forward, or later its backward, began
    notes: dict["Listener", Any] = field(default_factory=dict)  # from one event to the next

    @property
    def is_self_contained(self) -> bool:
        """Whether the half that has just run neither communicated nor ran a backward pass."""
        return self.trace.side_effects == self.side_effects_before

    def skip(self, reason: str) -> None:
        """Lists this call in the report's `unchecked`."""
        self.trace.operations.skipped[self.name, reason] += 1

    def new_site(self, phase: str) -> Site:
        site = self.trace.new_site(self.name, self.place._replace(phase=phase), ())
        site.inputs = self.inputs
        return site

    @functools.cached_property
    def backward_site(self) -> Site:
        return self.new_site(BACKWARD)


class Listener:
    """Override the events that you need.

    Tensor operations are hidden from the trace and from autograd in `on_model_call`, `on_export`,
    `before_kernel`, `after_kernel`, `after_function`, `before_pass`, `on_leaf` and `after_pass`. In
    the others, wrap them in `torch_private.unobserved()`.
    """

    # If set, an error in one of its events ends only its own work, which the report then lists
    # as unchecked under these words. Otherwise the error ends the trace.
    subject = ""

    def on_model_call(self, trace: Trace, call: ModelCall) -> None:
        """A model, or a part that the step calls directly, has begun its forward."""

    def on_export(self, tensor: Tensor, place: Place) -> None:
        """While gradients are on, values computed from the weights go to Python or NumPy."""

    def on_operation(self, call: OperationCall) -> None:
        """Any operation is about to run, even a view, an allocation or a collective."""

    def before_kernel(self, call: OperationCall) -> None:
        """An operation that computes values is about to run, and may overwrite its inputs."""

    def mend_result(self, call: OperationCall) -> None:
        """It has run. A listener may run it again in another way, and replace `call.result`."""

    def after_kernel(self, call: OperationCall) -> None:
        """It has run, and `call.result` is final."""

    def after_view(self, call: OperationCall) -> None:
        """An operation has returned a view of its first input, as `detach` does too."""

    def before_function(self, call: FunctionCall, args: Sequence[Any], kwargs: Any) -> None:
        """A custom Function's forward is about to run."""

    def after_function(self, call: FunctionCall, outputs: Sequence[Any]) -> None:
        """Its forward has run."""

    def before_function_backward(self, call: FunctionCall, upstream: Sequence[Any]) -> None:
        """Its backward is about to run. `upstream` has the gradient of each output."""

    def after_function_backward(self, call: FunctionCall, gradients: Any, edges: Any) -> None:
        """Each tensor argument has a gradient and a next autograd node. Either may be None."""

    def on_checkpoint(self, needs_grad: bool) -> None:
        """A reentrant checkpoint begins. `needs_grad` says whether any input requires grad."""

    def before_pass(self, trace: Trace, backward: BackwardPass) -> None:
        """An outermost `backward()` is about to run."""

    def on_leaf(self, leaf: Tensor) -> None:
        """A backward pass is about to accumulate into this tensor's `.grad`."""

    def after_pass(self, trace: Trace, backward: BackwardPass) -> None:
        """It has run. Its part of the tape can be played back now, and no later."""

    def after_backward(self, trace: Trace) -> None:
        """An outermost backward pass has ended, and the trace has read the gradients."""

    def on_overflow(self, trace: Trace) -> None:
        """A GradScaler has found a NaN or Inf, and will skip this step."""

    def before_optimizer_step(self, trace: Trace, optimizer: Optimizer) -> None:
        """Not called for a step that a GradScaler skips."""

    def after_optimizer_step(self, trace: Trace, optimizer: Optimizer) -> None:
        """The trace has read the new weights."""


EVENTS = [name for name, member in vars(Listener).items() if callable(member)]


def contain_errors(listener: Listener, trace: Trace) -> None:
    """A step that the doctor's own code cannot follow must still be allowed to train."""

    def contained(event: Callable[..., None]) -> Callable[..., None]:
        def tell(*arguments: Any) -> None:
            if listener.subject not in trace.failures:
                try:
                    event(*arguments)
                except Exception as error:
                    trace.failures[listener.subject] = first_line(error)

        return tell

    for name in EVENTS if listener.subject else ():
        if getattr(type(listener), name) is not getattr(Listener, name):
            setattr(listener, name, contained(getattr(listener, name)))
