"""Traces every operation that reaches torch's dispatcher."""

import functools
import os
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from suregrad._core import torch_private
from suregrad.doctor import host
from suregrad.doctor.progress import Progress
from suregrad.doctor.reference import operations
from suregrad.doctor.reference.rules import Arguments
from suregrad.doctor.report import FORWARD
from suregrad.doctor.trace import places
from suregrad.doctor.trace.events import Listener, OperationCall, tensors_among, tensors_in
from suregrad.doctor.trace.places import Place
from suregrad.doctor.trace.provenance import Producer
from suregrad.doctor.trace.record import Trace
from suregrad.doctor.trace.reproducer import OperationCapture
from suregrad.doctor.trace.tape import ModelCall

UNSCALE = "_amp_foreach_non_finite_check_and_unscale"  # what GradScaler.unscale_ calls


class OperationTracer(torch_private.DispatchMode):
    def __init__(self, trace: Trace, listeners: Sequence[Listener], progress: Progress) -> None:
        super().__init__()
        self.trace, self.listeners, self._progress = trace, listeners, progress
        self._menders = [x for x in listeners if type(x).mend_result is not Listener.mend_result]
        # Whether to trace a call. `suregrad run` leaves out all that comes before training starts.
        self.wants: Callable[[Place], bool] = lambda place: True
        self.run_unwanted: Callable[[OperationCall], Any] | None = None  # in place of the kernel
        self.on_overflow: Callable[[], None] = lambda: None
        self._parameters_read: set[Tensor] = set()
        self._model_call: ModelCall | None = None
        self._process = os.getpid()  # a forked data loader inherits the mode, but is not traced

    def __torch_dispatch__(
        self, operation: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        given = Arguments(args, kwargs or {})
        inputs = [tensor for _, tensor in given.tensors()]
        if any(map(torch_private.is_fake, inputs)) or os.getpid() != self._process:
            return operation(*args, **given.kwargs)
        if torch_private.schema(operation) is None:
            self.trace.operations.skipped[str(operation), "it hides its operations"] += 1
            return operation(*args, **given.kwargs)
        if operation is torch.ops.aten._conj.default and not inputs:
            # The 1j of `x * 1j`, in backward. torch 2.4 cannot pass it on from a dispatch mode.
            return torch.tensor(args[0].conjugate(), dtype=torch.complex128, device="cpu")
        if any(map(host.is_wrapper, inputs)):
            return NotImplemented  # the subclass turns it into operations on plain tensors
        place = self.trace.locator.here()
        is_wanted = self.wants(place)
        if not (is_wanted or self.run_unwanted) or operation.namespace in ("profiler", "prim"):
            return operation(*args, **given.kwargs)
        about = operations.describe(operation)
        grad_enabled = torch.is_grad_enabled()
        call = OperationCall(self.trace, operation, about, given, inputs, place, grad_enabled)
        if not is_wanted and self.run_unwanted:
            return self.run_unwanted(call)
        self.trace.operations.note(about, inputs)
        if place.phase == FORWARD:
            self._note_model_call(call)
            self.trace.forward.note(about.name, inputs, place)
        for listener in self.listeners:
            listener.on_operation(call)
        computes = not (about.communicates or about.leaves_garbage or about.reshapes_in_place)
        if not computes or about.name == "promote_types":
            return operation(*args, **given.kwargs)
        return self._run_kernel(call)

    def _note_model_call(self, operation: OperationCall) -> None:
        """A forward may begin with gradients off, as FSDP's does. Then it is announced twice."""
        running, known = self.trace.locator.outermost_call, self._model_call
        if running is None:
            return
        is_known = known is not None and known.kwargs is running["kwargs"]  # a dict for each call
        if known and is_known and known.grad_enabled >= operation.grad_enabled:
            return
        given = running["args"], running["kwargs"]
        with torch_private.unobserved():
            tensors, caller = list(tensors_among(given)), places.model_caller()
            call = ModelCall(running["self"], *given, tensors, caller, operation.grad_enabled)
            self._model_call = call
            for listener in self.listeners:
                listener.on_model_call(self.trace, call)

    def _run_kernel(self, call: OperationCall) -> Any:
        run = functools.partial(call.operation, *call.given.args, **call.given.kwargs)
        # A view computes nothing, unless it turns out to make a copy.
        if call.about.is_view:
            call.result = run()
            if not call.inputs:  # it wraps a Python number
                return call.result
            if all(torch_private.shares_memory(x, call.inputs[0]) for x in tensors_in(call.result)):
                for listener in self.listeners:
                    listener.after_view(call)
                return call.result
        with torch_private.unobserved():
            self._scan_new_parameters(call)
            for listener in self.listeners:
                listener.before_kernel(call)
            if self.trace.captures:
                call.capture = OperationCapture(call.operation, call.given)
        if not call.about.is_view:
            call.result = run()
        if any(each.is_meta or host.is_wrapper(each) for each in tensors_in(call.result)):
            return call.result
        for listener in self._menders:
            listener.mend_result(call)
        with torch_private.unobserved():
            for listener in self.listeners:
                listener.after_kernel(call)
            self._mark_outputs(call)
            if call.about.name == UNSCALE:
                self.trace.optimizer.has_scaler = True
                _, found_inf, *_ = call.given.args
                if host.values(found_inf).any():
                    self.on_overflow()
        verified = self.trace.operations.verified.total()
        self._progress.tick(f"{call.place.phase}, {verified:,} operations")
        return call.result

    def _scan_new_parameters(self, call: OperationCall) -> None:
        for parameter in map(self.trace.inventory.parameter_behind, call.inputs):
            if parameter is not None and parameter not in self._parameters_read:
                self._parameters_read.add(parameter)
                name = str(call.operation)
                site = functools.partial(self.trace.new_site, name, call.place, call.inputs)
                self.trace.provenance.mark_parameter(Producer(call.inputs, site), parameter)

    def _mark_outputs(self, call: OperationCall) -> None:
        """Records which inputs each output was computed from, to follow NaNs and zeros."""
        about, given = call.about, call.given
        written = [tensor for key, tensor in given.tensors() if key in about.written]
        outputs = {id(each): each for each in (*written, *tensors_in(call.result))}
        # Neither a fill, such as zeros_like, nor a copy reads the values of its first argument.
        inputs = call.inputs
        if about.rule is not None and about.rule.fills:
            inputs = [tensor for key, tensor in given.tensors() if key != 0]
        elif about.name == "copy":
            inputs = inputs[1:]
        own_inputs = _foreach_inputs(call) if about.per_tensor else {}
        in_place = set(map(id, written))
        for key, output in outputs.items():
            read = own_inputs.get(key, inputs)
            producer = Producer(read, lambda: call.site, given.args, call.is_wrong)
            self.trace.provenance.mark(producer, output, key in in_place)


def _foreach_inputs(call: OperationCall) -> dict[int, list[Tensor]]:
    """By an output's id. Item i reads item i of each list, and the tensors outside the lists."""
    lists = [each for each in (*call.given.args, call.result) if isinstance(each, list)]
    arguments = [each for each in lists if each and each is not call.result]
    shared = [each for each in call.given.args if isinstance(each, Tensor)]
    read = [
        tensors_in([[each[item : item + 1] for each in arguments], shared])
        for item in range(max(map(len, lists), default=0))
    ]
    return {id(tensor): read[item] for each in lists for item, tensor in enumerate(each)}
