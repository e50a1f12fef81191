"""Traces custom autograd Functions, whose kernels may not pass through the dispatcher."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor
from torch.autograd import Function
from torch.utils.checkpoint import CheckpointFunction

from suregrad._core import torch_private
from suregrad._core.patching import patched
from suregrad.doctor.reference.rules import Arguments
from suregrad.doctor.trace import places
from suregrad.doctor.trace.dispatch import OperationTracer
from suregrad.doctor.trace.events import FunctionCall
from suregrad.doctor.trace.provenance import Producer
from suregrad.doctor.trace.taping import Taping
from suregrad.losses import chunk_loop


def _subclasses_first(base: Any) -> list[type]:
    """Each class comes before its parents, so that it never wraps a forward that is wrapped."""
    found = [each for child in base.__subclasses__() for each in (*_subclasses_first(child), child)]
    return list(dict.fromkeys(found))


class FunctionTracer:
    def __init__(self, operations: OperationTracer, taping: Taping) -> None:
        self._operations, self._taping = operations, taping
        self._trace, self._listeners = operations.trace, operations.listeners
        # A Function that defines setup_context gets its ctx only there, after its forward.
        self._awaiting_context: FunctionCall | None = None

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        """Wraps every custom Function, including those that are defined during the trace."""
        with contextlib.ExitStack() as stack:

            def wrap(function: Any, /, **options: Any) -> None:
                self._wrap_for_tape(function, stack)
                if places.is_custom(function):
                    self._wrap(function, stack)

            for function in _subclasses_first(Function):
                wrap(function)
            stack.enter_context(patched(Function, "__init_subclass__", classmethod(wrap)))
            stack.enter_context(self._tracing_checkpoints())
            stack.enter_context(self._taping_chunks())
            yield

    def _tracing_checkpoints(self) -> contextlib.AbstractContextManager[None]:
        forward: Any = CheckpointFunction.forward

        def traced_forward(ctx: Any, *args: Any) -> Any:
            for listener in self._listeners:
                listener.on_checkpoint(any(ctx.needs_input_grad))
            self._trace.locator.here()  # records the place of the checkpoint's autograd node
            return forward(ctx, *args)

        return patched(CheckpointFunction, "forward", staticmethod(traced_forward))

    def _taping_chunks(self) -> contextlib.AbstractContextManager[None]:
        """The chunked losses compute with gradients off, and join the graph afterwards."""
        run = chunk_loop.run

        def taped_run(function: Any, slices: Any, inputs: Any, **options: Any) -> Any:
            with self._taping.looking_inside(inputs):
                return run(function, slices, inputs, **options)

        return patched(chunk_loop, "run", taped_run)

    def _wrap_for_tape(self, function: Any, stack: contextlib.ExitStack) -> None:
        forward, first = function.forward, int(function.setup_context is Function.setup_context)
        is_opaque = places.is_custom(function) and not places.is_from_library(function)

        @functools.wraps(forward)
        def taped_forward(*given: Any, **kwargs: Any) -> Any:
            run = functools.partial(forward, *given, **kwargs)
            if not torch_private.has_modes():
                return run()
            if is_opaque:
                return self._taping.call_function(function, Arguments(given[first:], kwargs), run)
            with self._taping.looking_inside(given):
                return run()

        stack.enter_context(patched(function, "forward", staticmethod(taped_forward)))

    def _wrap(self, function: Any, stack: contextlib.ExitStack) -> None:
        forward, setup = function.forward, function.setup_context
        has_setup = setup is not Function.setup_context

        @functools.wraps(forward)
        def traced_forward(*given: Any, **kwargs: Any) -> Any:
            ctx, args = (None, given) if has_setup else (given[0], given[1:])
            # Another Function may call this forward as a plain function, with its own ctx.
            is_applied = has_setup or torch_private.function_of(ctx) is function
            call = self._begin(function, args, kwargs) if is_applied else None
            self._awaiting_context = None
            if call is None:
                return forward(*given, **kwargs)
            with self._trace.locator.inside(call.name):
                result = forward(*given, **kwargs)
            self._after_forward(call, args, result if isinstance(result, tuple) else (result,))
            self._awaiting_context = call
            if not has_setup:
                self._hook_backward(ctx)
            return result

        def traced_setup(ctx: Any, *args: Any, **kwargs: Any) -> Any:
            self._hook_backward(ctx)
            return setup(ctx, *args, **kwargs)

        stack.enter_context(patched(function, "forward", staticmethod(traced_forward)))
        if has_setup:
            stack.enter_context(patched(function, "setup_context", staticmethod(traced_setup)))

    def _begin(self, function: Any, args: Sequence[Any], kwargs: Any) -> FunctionCall | None:
        trace, name = self._trace, f"{function.__name__}Backward"
        place = trace.locator.here()
        if not torch_private.has_modes() or not self._operations.wants(place):
            return None
        tensors = [each for each in args if isinstance(each, Tensor)]
        parameters = [x for x in tensors if trace.inventory.parameter_behind(x) is not None]
        inputs = places.describe_tensors(tensors)
        place = place._replace(function=name)
        call = FunctionCall(trace, function, name, place, inputs, parameters, trace.side_effects)
        for listener in self._listeners:
            listener.before_function(call, args, kwargs)
        return call

    def _after_forward(self, call: FunctionCall, args: Sequence[Any], outputs: Any) -> None:
        inputs = [each for each in args if isinstance(each, Tensor)]
        producer = Producer(inputs, functools.cache(lambda: call.new_site(call.place.phase)))
        with torch_private.unobserved():
            for output in outputs:
                if isinstance(output, Tensor) and not any(output is each for each in inputs):
                    self._trace.provenance.mark_function_output(producer, output)
            for listener in self._listeners:
                listener.after_function(call, outputs)

    def _hook_backward(self, ctx: Any) -> None:
        call, self._awaiting_context = self._awaiting_context, None
        if call is not None and any(ctx.needs_input_grad):
            ctx.register_prehook(functools.partial(self._before_backward, call))
            ctx.register_hook(functools.partial(self._after_backward, call))

    def _before_backward(self, call: FunctionCall, upstream: Sequence[Any]) -> None:
        call.side_effects_before = self._trace.side_effects
        for listener in self._listeners:
            listener.before_function_backward(call, upstream)

    def _after_backward(self, call: FunctionCall, gradients: Any, upstream: Any) -> None:
        vars(call).pop("backward_site", None)  # with retain_graph, each pass has its own site
        inputs = [*(each for each in upstream if each is not None), *call.parameters]
        producer = Producer(inputs, lambda: call.backward_site)
        with torch_private.unobserved():
            for gradient in gradients:
                if gradient is not None:
                    self._trace.provenance.mark_function_output(producer, gradient)
        edges = [node for node, _ in torch_private.running_node().next_functions]
        for listener in self._listeners:
            listener.after_function_backward(call, gradients, edges)
