"""Writes the tape (tape.py) while forward runs.

An operation is recorded if autograd records it, or if it reads a result that is on the tape. Token
embeddings and the model's float inputs start such chains, so frozen layers are on it too.
"""

import contextlib
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from suregrad._core import torch_private
from suregrad._core.argument_checks import active_autocast
from suregrad.doctor.reference.rules import Arguments
from suregrad.doctor.report import FORWARD
from suregrad.doctor.trace import places
from suregrad.doctor.trace.events import Listener, OperationCall, tensors_in
from suregrad.doctor.trace.ledger import Ledger, is_float, whole_storage
from suregrad.doctor.trace.places import Place
from suregrad.doctor.trace.randomness import RandomState
from suregrad.doctor.trace.record import Trace
from suregrad.doctor.trace.tape import INPUT, Entry, Kept, Layout, ModelCall, Ref

_STEPWISE = ("round", "floor", "ceil", "trunc", "sign", "sgn", "floor_divide", "bernoulli")
_CHOICES: dict[str, Callable[[Any], Tensor]] = {
    "relu": lambda result: result > 0,
    "leaky_relu": lambda result: result > 0,
    "native_dropout": lambda results: results[1],
    "max_pool2d_with_indices": lambda results: results[1],
}
_SMOOTH_RANDOM = ("dropout", "attention", "rrelu", "rnn", "lstm")
_DETACH = re.compile(r"detach|\.data\b")  # torch also detaches, for its own purposes
_LARGEST_INPUT_STORAGE = 1 << 24  # elements. A batch may be a view of a whole data set.


def _is_lookup(call: OperationCall) -> bool:
    """An embedding, or the same written as `weight[ids]`."""
    table = call.inputs[0] if call.inputs else None
    indexes = call.about.name == "index" and len(call.inputs) == 2
    return call.about.name == "embedding" or (indexes and isinstance(table, nn.Parameter))


def _is_surrogate(call: OperationCall, in_function: bool) -> bool:
    name, given = call.about.name, torch_private.named_arguments(call.operation, *call.given)
    if call.about.random and name not in _STEPWISE:  # a sample's gradient holds only on average
        return not any(part in name for part in _SMOOTH_RANDOM)
    dtype = given.get("dtype")
    rounds = name in _STEPWISE and in_function and name != "bernoulli"
    rounds |= dtype is not None and dtype.itemsize == 1 and dtype.is_floating_point
    return rounds or "fake_quant" in name or "_fq_" in name or bool(given.get("scale_grad_by_freq"))


class Taping(Listener):
    subject = "the loss's slope, the labels and the flow of information"

    def __init__(self, trace: Trace) -> None:
        self._trace, self.ledger = trace, Ledger(trace)
        self._is_paused = False

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        before, self._is_paused = self._is_paused, True
        try:
            yield
        finally:
            self._is_paused = before

    def loss(self, tensor: Tensor, place: Place) -> Ref:
        """A Ref for what `backward()` is called on. If the tape has failed, it leads nowhere."""
        if self.subject in self._trace.failures:
            return Ref(Layout((), (), 0, tensor.dtype), kept=Kept(tensor.detach()))
        return self.ledger.ref(tensor, Entry(-1, "", None, place, [], {}), grad_enabled=True)

    # ---- Operations ------------------------------------------------------------------------------

    def on_model_call(self, trace: Trace, call: ModelCall) -> None:
        ledger = self.ledger
        ledger.call = call
        for tensor in filter(is_float, call.arguments if call.grad_enabled else ()):
            version, whole = ledger.version(tensor), whole_storage(tensor)
            # A loop over the steps of one sequence shares the entry of its first step.
            is_next_batch = version and version.writer.name == INPUT and tensor.ndim > 2
            is_new = not tensor.requires_grad and (version is None or is_next_batch)
            if is_new and 0 < len(whole) <= max(_LARGEST_INPUT_STORAGE, 4 * tensor.numel()):
                given = [Ref(Layout.of(whole), kept=ledger.keep(whole))]
                entry = Entry(next(ledger.numbers), INPUT, torch.clone, call.caller, given, {})
                entry.window = Layout.of(tensor)
                ledger.note_results(entry, [torch.empty(0)], whole)

    def on_operation(self, call: OperationCall) -> None:
        if call.about.communicates or call.about.name in ("set", "resize"):
            for tensor in call.inputs:
                self.ledger.forget(tensor)

    def after_view(self, call: OperationCall) -> None:
        scope, stopped = self.ledger.scope, self.ledger.stopped
        if scope is not None and not self._is_paused:
            line = places.users_line(scope) if call.about.name == "detach" else None
            if (line and _DETACH.search(places.source_text(line))) or call.inputs[0] in stopped:
                stopped.update(dict.fromkeys(tensors_in(call.result), True))

    def _is_wanted(self, call: OperationCall) -> bool:
        if self._is_paused or not (call.grad_enabled or self.ledger.scope is not None):
            return False
        name = call.about.name
        reads_no_values = name.endswith("_like") or name.startswith("new_")
        if reads_no_values or call.given.kwargs.get("generator") is not None:
            return False
        casts_weight = name == "_to_copy" and isinstance(call.inputs[0], nn.Parameter)
        if casts_weight or _is_lookup(call):
            return True
        ledger, inputs = self.ledger, call.inputs
        reads_alias = ledger.scope is not None and any(ledger.leaf(x) is not None for x in inputs)
        return reads_alias or any(x.requires_grad or ledger.version(x) for x in inputs)

    def _record(self, call: OperationCall, written: list[Tensor]) -> Entry:
        ledger, name = self.ledger, call.about.name
        entry = ledger.entry(name, call.operation, call.place, call.given, call.grad_enabled)
        for ref, tensor in zip(entry.refs, call.inputs, strict=True):
            if name in _STEPWISE and ref.has_gradient:  # its slope is 0, so it must not jump
                ref.kept, ref.leaf, ref.layout = ledger.keep(tensor), None, Layout.of(tensor)
            if any(tensor is each for each in written):
                ledger.mark_written(ref, tensor)
        entry.is_surrogate = _is_surrogate(call, in_function=ledger.scope is not None)
        if call.about.random:
            entry.random_state = RandomState(x.device for x in call.inputs)
        return entry

    def before_kernel(self, call: OperationCall) -> None:
        written = [x for key, x in call.given.tensors() if key in call.about.written]
        if self._is_wanted(call):
            call.entry = self._record(call, written)
        if written and not (call.entry and call.entry.has_gradient):
            self._before_hidden_write(call, written[0])
        for tensor in written:
            self.ledger.before_write(tensor)
            if call.entry is None:
                self.ledger.forget(tensor)

    def _before_hidden_write(self, call: OperationCall, tensor: Tensor) -> None:
        """Records a write that autograd does not see, to a result that has a gradient.

        A product changes the slope. Anything else is taken for a straight-through estimator, and
        recorded as the constant that it adds.
        """
        version = self.ledger.version(tensor)
        if self._is_paused or call.place.phase != FORWARD or version is None:
            return
        if not version.writer.has_gradient or tensor is not call.inputs[0]:
            return
        entry = self.ledger.entry(
            call.about.name, call.operation, call.place, call.given, grad_enabled=False
        )
        entry.args[0] = Ref(Layout.of(tensor), version.slot, version.writer, is_written=True)
        entry.has_gradient = entry.from_weights = entry.is_hidden_write = True
        if call.about.name not in ("mul", "div", "neg"):
            call.notes[self] = tensor.detach().clone()
        call.entry = entry

    def after_kernel(self, call: OperationCall) -> None:
        if (entry := call.entry) is None:
            return
        inputs = call.inputs
        if (before := call.notes.pop(self, None)) is not None:
            change = inputs[0] - before
            entry.operation, entry.kwargs = torch.ops.aten.add_.Tensor, {}
            entry.args = [entry.args[0], Ref(Layout.of(change), kept=Kept(change))]
            inputs = [inputs[0], change]
        elif entry.name in _CHOICES and entry.has_gradient:
            entry.choice = _CHOICES[entry.name](call.result)
        self.ledger.note_results(entry, inputs, call.result)

    # ---- Functions -------------------------------------------------------------------------------

    @contextlib.contextmanager
    def looking_inside(self, arguments: Sequence[Any]) -> Iterator[None]:
        """For torch's and suregrad's own Functions, all of whose operations can be seen."""
        if self.ledger.scope is not None or self._is_paused:
            yield
            return
        with torch_private.unobserved():
            constants = [x for x in tensors_in(arguments) if not x.requires_grad]
        self.ledger.stopped.update(dict.fromkeys(constants, True))
        self.ledger.scope = sys._getframe(2)  # past contextlib
        try:
            yield
        finally:
            self.ledger.scope = None

    def call_function(self, function: Any, given: Arguments, forward: Callable[[], Any]) -> Any:
        """A custom Function is one entry, because its kernels may bypass the dispatcher."""
        inputs = [tensor for _, tensor in given.tensors()]
        if self._is_paused or not any(x.requires_grad or self.ledger.version(x) for x in inputs):
            return forward()
        place, side_effects = self._trace.locator.here(), self._trace.side_effects
        with torch_private.unobserved():
            name = f"{function.__name__}Backward"
            entry = self.ledger.entry(name, function.apply, place, given, grad_enabled=True)
            entry.is_function = True
            entry.random_state = RandomState(x.device for x in inputs)
            for ref in entry.refs:
                ref.is_written = ref.writer is not None and not ref.is_stopped
        if dtype := active_autocast(kind := inputs[0].device.type):
            entry.autocast = kind, dtype
        with self.paused():
            results = forward()
        if self._trace.side_effects == side_effects:  # or else it cannot be run again
            with torch_private.unobserved():
                self.ledger.note_results(entry, inputs, results)
        return results
