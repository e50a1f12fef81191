"""Writes the tape (tape.py) while forward runs.

An operation is recorded if autograd records it, or if it reads a result that is on the tape. Token
embeddings and the model's float inputs start such chains, so frozen layers are on it too.

An argument that autograd treats as a constant although it was computed from the weights, as after
`.detach()` or `torch.no_grad()`, is kept with its value. A playback holds it there, and so means
the same function as autograd does. Integer results, such as the choice of experts, are held too.
"""

import contextlib
import itertools
import re
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from suregrad._core import storage, torch_private
from suregrad._core.argument_checks import active_autocast
from suregrad.doctor import host
from suregrad.doctor.reference.operations import flat_results
from suregrad.doctor.reference.rules import Arguments
from suregrad.doctor.report import BACKWARD, FORWARD
from suregrad.doctor.trace import places
from suregrad.doctor.trace.events import Listener, OperationCall, tensors_in
from suregrad.doctor.trace.inventory import memory_of
from suregrad.doctor.trace.places import Place
from suregrad.doctor.trace.randomness import RandomState
from suregrad.doctor.trace.record import Trace
from suregrad.doctor.trace.tape import INPUT, Entry, Kept, Layout, ModelCall, Ref, Slot

# The operations that pick each token's score. The gradient of their result says which ones count.
SCORING = (
    "nll_loss_forward",
    "nll_loss2d_forward",
    "gather",
    "index",
    "suregrad::loss",
    "suregrad::token_stats",
)
_STEPWISE = ("round", "floor", "ceil", "trunc", "sign", "sgn", "floor_divide", "bernoulli")
_CHOICES: dict[str, Callable[[Any], Tensor]] = {
    "relu": lambda result: result > 0,
    "leaky_relu": lambda result: result > 0,
    "native_dropout": lambda results: results[1],
    "max_pool2d_with_indices": lambda results: results[1],
}
_SMOOTH_RANDOM = ("dropout", "attention", "rrelu", "rnn")
_DETACH = re.compile(r"detach|\.data\b")  # torch also detaches, for its own purposes
_SAMPLE = 16
_LARGEST_INPUT_STORAGE = 1 << 24  # elements. A batch may be a view of a whole data set.


class _Version(NamedTuple):
    """What a storage holds now."""

    slot: Slot
    writer: Entry
    sample: host.Array  # of its elements, to notice writes that no operation made
    is_side_result: bool = False  # such as a norm's mean, which only a backward operation reads


def _is_float(tensor: Tensor) -> bool:
    if not (tensor.is_floating_point() or tensor.is_complex()) or not host.has_data(tensor):
        return False
    return memory_of(tensor) is not tensor and not (tensor.is_neg() or tensor.is_conj())


def _whole(tensor: Tensor) -> Tensor:
    """All of its storage, flat."""
    size = tensor.untyped_storage().nbytes() // tensor.element_size()
    return tensor.detach().as_strided((size,), (1,), 0)


def _sample(tensor: Tensor, dtype: torch.dtype) -> host.Array:
    if tensor.dtype != dtype or not host.is_readable(tensor):
        return np.zeros(0)
    whole = _whole(tensor)
    return host.take(whole, host.spread(len(whole), _SAMPLE))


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
        self._trace, self._numbers = trace, itertools.count()
        self._versions: Any = WeakIdKeyDictionary()  # by storage
        self._kept: Any = WeakIdKeyDictionary()  # by storage: each Kept that shares it
        # Inside a Function gradients are off, so `requires_grad` no longer shows what is constant.
        self._scope: FrameType | None = None  # from which the outermost one was called
        self._stopped: Any = WeakIdKeyDictionary()  # tensors that are constant there
        self._is_paused = False

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        before, self._is_paused = self._is_paused, True
        try:
            yield
        finally:
            self._is_paused = before

    def _version(self, tensor: Tensor) -> _Version | None:
        version: _Version | None = self._versions.get(memory_of(tensor))
        return None if version is None or version.writer.is_released else version

    def is_from_weights(self, tensor: Tensor) -> bool:
        """Whether it is a trained weight, or computed from one while gradients were on."""
        version = self._version(tensor)
        parameter = self._trace.inventory.parameter_behind(tensor)
        is_trained = tensor.requires_grad or (parameter is not None and parameter.requires_grad)
        return is_trained or (version is not None and version.writer.from_weights)

    # ---- Arguments -------------------------------------------------------------------------------

    def _keep(self, tensor: Tensor) -> Kept:
        base = torch_private.base_of(tensor)
        is_weight = isinstance(base, nn.Parameter) or (base.requires_grad and base.is_leaf)
        kept = Kept(tensor.detach(), is_weight)
        self._kept.setdefault(memory_of(tensor), weakref.WeakSet()).add(kept)
        return kept

    def _before_write(self, tensor: Tensor) -> None:
        for kept in list(self._kept.pop(memory_of(tensor), ())):
            if kept.is_weight or not host.has_data(kept.tensor):
                kept.overwritten_at = next(self._numbers)
            else:
                kept.tensor = kept.tensor.clone()

    def _leaf(self, tensor: Tensor) -> Tensor | None:
        base: Tensor | None = torch_private.base_of(tensor)
        if self._scope is not None:  # the chunked losses read weights through detached aliases
            parameter = self._trace.inventory.parameter_behind(tensor)
            base = base if parameter is None or isinstance(base, nn.Parameter) else parameter
        if base is None or not (base.requires_grad and base.is_leaf and _is_float(base)):
            return None
        start = tensor.storage_offset() - base.storage_offset()
        return base if 0 <= start <= storage.span(base) - storage.span(tensor) else None

    def _passes_gradient(self, tensor: Tensor, entry: Entry, grad_enabled: bool) -> bool:
        if self._scope is not None:
            return tensor.requires_grad or tensor not in self._stopped
        version = self._version(tensor)
        in_backward = entry.place.phase == BACKWARD and version and version.is_side_result
        return grad_enabled and bool(tensor.requires_grad or in_backward)

    def _ref(self, tensor: Tensor, entry: Entry, grad_enabled: bool) -> Ref:
        """A stopped result is not kept yet, as it need not be if the entry has no gradient."""
        if not _is_float(tensor):
            entry.has_gradient |= tensor.requires_grad and grad_enabled
            entry.unrecorded += _leaves_behind(tensor)
            shape = () if tensor.is_nested else tuple(tensor.shape)
            return Ref(Layout(shape, (), 0, tensor.dtype), kept=self._keep(tensor))
        layout, version = Layout.of(tensor), self._version(tensor)
        passes = self._passes_gradient(tensor, entry, grad_enabled)
        entry.has_gradient |= passes and tensor.requires_grad
        if version is None:
            if passes and (leaf := self._leaf(tensor)) is not None:
                entry.has_gradient = entry.from_weights = True
                within = layout._replace(offset=layout.offset - int(leaf.storage_offset()))
                return Ref(within, kept=self._keep(leaf), leaf=leaf)
            entry.unrecorded += _leaves_behind(tensor) if passes else []
            return Ref(layout, kept=self._keep(tensor))
        writer, now = version.writer, _sample(tensor, version.slot.dtype)
        if len(now) == len(version.sample) and not np.array_equal(now, version.sample, True):
            entry.spoiled = writer
        ref = Ref(layout, version.slot, writer)
        entry.from_weights |= writer.from_weights
        is_cut = self._scope is None and tensor.requires_grad and _is_leaf(tensor)
        if passes and writer.has_gradient and not is_cut:
            entry.has_gradient = True
            self._watch_gradient(writer, tensor)
        elif writer.from_weights:
            ref.kept = self._keep(tensor)
        if passes and not writer.has_gradient:
            entry.unrecorded += _leaves_behind(tensor)
        return ref

    def _watch_gradient(self, writer: Entry, tensor: Tensor) -> None:
        if writer.name not in SCORING or writer.gradient is not None or self._scope is not None:
            return
        base, result = torch_private.base_of(tensor), next(iter(writer.results), None)
        is_first = result is not None and result.slot is self._versions[memory_of(tensor)].slot
        if is_first and base.requires_grad:
            writer.gradient, entry = torch.empty(0), weakref.ref(writer)
            base.register_hook(lambda gradient: _note_gradient(entry(), gradient))

    def loss(self, tensor: Tensor, place: Place) -> Ref:
        """A Ref for what `backward()` is called on. If the tape has failed, it leads nowhere."""
        if self.subject in self._trace.failures:
            return Ref(Layout((), (), 0, tensor.dtype), kept=Kept(tensor.detach()))
        return self._ref(tensor, Entry(-1, "", None, place, [], {}), grad_enabled=True)

    def _entry(self, name: str, operation: Any, place: Place, given: Arguments, on: bool) -> Entry:
        entry = Entry(next(self._numbers), name, operation, place, [], {})
        args, kwargs = given.mapped(lambda key, tensor: self._ref(tensor, entry, on))
        entry.args, entry.kwargs = list(args), dict(kwargs)
        entry.may_hide_stops = self._scope is not None and bool(places.users_line(self._scope))
        return entry

    def _mark_written(self, ref: Ref, tensor: Tensor) -> None:
        ref.is_written = True
        if ref.kept is not None and ref.leaf is None and _is_float(tensor):
            ref.kept = Kept(_whole(tensor).clone())
            ref.slot = ref.slot or Slot(len(ref.kept.tensor), tensor.dtype, tensor.device)

    def _note_results(self, entry: Entry, inputs: Sequence[Tensor], results: Any) -> None:
        for ref, tensor in zip(entry.refs, inputs, strict=True):
            if ref.is_written and ref.slot is not None:
                sample = _sample(tensor, ref.slot.dtype)
                self._versions[memory_of(tensor)] = _Version(ref.slot, entry, sample)
        known = {id(memory_of(x)): ref for ref, x in zip(entry.refs, inputs, strict=True)}
        for number, result in enumerate(flat_results(results)):
            is_float = isinstance(result, Tensor) and _is_float(result)
            if not is_float or not result.numel() or id(memory_of(result)) in known:
                entry.results.append(None)
                continue
            slot = Slot(len(_whole(result)), result.dtype, result.device)
            entry.results.append(ref := Ref(Layout.of(result), slot))
            known[id(memory_of(result))] = ref
            sample = _sample(result, result.dtype)
            self._versions[memory_of(result)] = _Version(slot, entry, sample, number > 0)

    # ---- Operations ------------------------------------------------------------------------------

    def on_model_call(self, trace: Trace, call: ModelCall) -> None:
        if self._is_paused or not call.grad_enabled:
            return
        for tensor in call.arguments:
            version = self._version(tensor) if _is_float(tensor) else None
            is_new = version is None or version.writer.name == INPUT
            if not (_is_float(tensor) and is_new and tensor.numel()) or tensor.requires_grad:
                continue
            if len(whole := _whole(tensor)) <= max(_LARGEST_INPUT_STORAGE, 4 * tensor.numel()):
                given = [Ref(Layout.of(whole), kept=self._keep(whole))]
                entry = Entry(next(self._numbers), INPUT, torch.clone, call.caller, given, {})
                entry.window = Layout.of(tensor)
                self._note_results(entry, [torch.empty(0)], whole)

    def on_operation(self, call: OperationCall) -> None:
        if call.about.communicates or call.about.name in ("set", "resize"):
            for tensor in call.inputs:
                self._versions.pop(memory_of(tensor), None)

    def after_view(self, call: OperationCall) -> None:
        if self._scope is not None and not self._is_paused:
            line = places.users_line(self._scope) if call.about.name == "detach" else None
            if (line and _DETACH.search(places.source_text(line))) or call.inputs[
                0
            ] in self._stopped:
                self._stopped.update(dict.fromkeys(tensors_in(call.result), True))

    def _is_wanted(self, call: OperationCall) -> bool:
        if self._is_paused or not (call.grad_enabled or self._scope is not None):
            return False
        name = call.about.name
        reads_no_values = name.endswith("_like") or name.startswith("new_")
        if reads_no_values or call.given.kwargs.get("generator") is not None:
            return False
        casts_weight = name == "_to_copy" and isinstance(call.inputs[0], nn.Parameter)
        if casts_weight or _is_lookup(call):
            return True
        if self._scope is not None and any(self._leaf(x) is not None for x in call.inputs):
            return True
        return any(x.requires_grad or self._version(x) for x in call.inputs)

    def before_kernel(self, call: OperationCall) -> None:
        written = [x for key, x in call.given.tensors() if key in call.about.written]
        if self._is_wanted(call):
            name, operation, place = call.about.name, call.operation, call.place
            entry = call.entry = self._entry(name, operation, place, call.given, call.grad_enabled)
            for ref, tensor in zip(entry.refs, call.inputs, strict=True):
                if name in _STEPWISE and ref.has_gradient:
                    ref.kept, ref.leaf, ref.layout = self._keep(tensor), None, Layout.of(tensor)
                if any(tensor is each for each in written):
                    self._mark_written(ref, tensor)
            entry.is_surrogate = _is_surrogate(call, in_function=self._scope is not None)
            if call.about.random:
                entry.random_state = RandomState(x.device for x in call.inputs)
        if written and not (call.entry and call.entry.has_gradient):
            self._before_hidden_write(call, written[0])
        for tensor in written:
            self._before_write(tensor)
            if call.entry is None:
                self._versions.pop(memory_of(tensor), None)

    def _before_hidden_write(self, call: OperationCall, tensor: Tensor) -> None:
        """Records a write that autograd does not see, to a result that has a gradient.

        A product changes the slope. Anything else is taken for a straight-through estimator, and
        recorded as the constant that it adds.
        """
        version = self._version(tensor)
        if self._is_paused or call.place.phase != FORWARD or version is None:
            return
        if not version.writer.has_gradient or tensor is not call.inputs[0]:
            return
        entry = self._entry(call.about.name, call.operation, call.place, call.given, on=False)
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
        self._note_results(entry, inputs, call.result)

    # ---- Functions -------------------------------------------------------------------------------

    @contextlib.contextmanager
    def looking_inside(self, arguments: Sequence[Any]) -> Iterator[None]:
        """For torch's and suregrad's own Functions, all of whose operations can be seen."""
        if self._scope is not None or self._is_paused:
            yield
            return
        with torch_private.unobserved():
            constants = [x for x in tensors_in(arguments) if not x.requires_grad]
        self._stopped.update(dict.fromkeys(constants, True))
        self._scope = sys._getframe(2)  # past contextlib
        try:
            yield
        finally:
            self._scope = None

    def call_function(self, function: Any, given: Arguments, forward: Callable[[], Any]) -> Any:
        """A custom Function is one entry, because its kernels may bypass the dispatcher."""
        inputs = [tensor for _, tensor in given.tensors()]
        if self._is_paused or not any(x.requires_grad or self._version(x) for x in inputs):
            return forward()
        place, side_effects = self._trace.locator.here(), self._trace.side_effects
        with torch_private.unobserved():
            entry = self._entry(f"{function.__name__}Backward", function.apply, place, given, True)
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
                self._note_results(entry, inputs, results)
        return results


def _is_leaf(tensor: Tensor) -> bool:
    return torch_private.base_of(tensor).is_leaf


def _leaves_behind(tensor: Tensor) -> list[Tensor]:
    if not tensor.requires_grad:
        return []
    base = torch_private.base_of(tensor)
    return [base] if base.is_leaf else places.leaves_from([base.grad_fn])


def _note_gradient(entry: Entry | None, gradient: Tensor | None) -> None:
    if entry is not None and gradient is not None:
        with torch_private.unobserved():
            entry.gradient = host.copy(gradient) if host.is_readable(gradient) else None
