"""The tensor that a fused head returns. It has no storage, so nothing can read garbage from it.

`__torch_function__` tries these in turn for each call on it:

1. A question about the shape, dtype or device is answered as for any tensor.
2. A handler records the call, or reduces the vocabulary (`handlers/`).
3. A call on a small part, such as one position's row, computes only that part (`building.py`).
4. The call is traced down to ATen operators, and each of those goes to a handler (`tracing.py`).
5. A call on at most half of the head's output computes only that part.
6. All the logits are built, and the call runs on the real tensors (`building.py`).
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from suregrad._core import argument_checks, torch_private
from suregrad.fusion import autograd, building, calls, engines, recording, tracing
from suregrad.fusion.calls import Call
from suregrad.fusion.expression import Expression
from suregrad.fusion.graph import Graph, Node, Placeholder
from suregrad.fusion.handlers import losses, rules, stacks
from suregrad.fusion.handlers.registry import functions
from suregrad.fusion.sources import Source
from suregrad.losses import functional

METADATA = {
    *functions("shape size dim ndim ndimension numel nelement __len__ stride storage_offset"),
    *functions("dtype device layout is_contiguous is_floating_point is_complex element_size"),
    *functions("is_cpu is_cuda is_xpu is_mps is_meta is_sparse is_nested is_quantized is_mkldnn"),
    *functions("requires_grad grad_fn grad is_leaf output_nr retains_grad is_inference get_device"),
    *functions("itemsize nbytes names is_conj is_neg _is_view _version _base __hash__"),
    *functions("_backward_hooks is_same_size is_signed result_type"),
    Tensor._backward_hooks.__set__,  # type: ignore[union-attr]
}
_FACTORIES = functions("new_zeros new_ones new_full new_empty new_tensor")
_CASTS = functions("to type_as")
_COMMUTATIVE = functions("mul __mul__ add __add__")
_NEED_GRADIENT = functions("register_hook retain_grad")
_CLONE = functions("clone")
# Logits must be read before the optimizer's step. Those that have met any other function are kept
# readable after it, at the price of a copy of the weight. These are too common for that price.
_OF_EVERY_STEP = functions(
    """
    view reshape view_as reshape_as flatten unflatten squeeze unsqueeze contiguous clone transpose
    permute movedim moveaxis swapaxes swapdims t T mT select narrow split chunk unbind __getitem__
    detach mul multiply __mul__ __rmul__ div divide true_divide __truediv__ neg negative __neg__
    tanh to float double half bfloat16 type_as cpu cuda log_softmax add __add__ __radd__ logsumexp
    argmax mean nansum sum gather cross_entropy nll_loss
    """
)
_PRINTERS = functions("__repr__ __format__")
_BINARY = "add sub mul truediv div floordiv mod pow matmul and or xor eq ne lt le gt ge"
# Methods that compute with the values, although ATen has no operator of their name.
_WITHOUT_OPERATOR = functions(
    "tolist __float__ __int__ __bool__ __contains__ __getitem__ __neg__ __invert__ __abs__ float "
    "double half bfloat16 long int short byte char bool cpu cuda type "
    + " ".join(f"__{form}{name}__" for name in _BINARY.split() for form in ("", "r", "i"))
)
_LIBRARIES = (
    "torch.nn.functional",
    "torch.functional",
    "torch._C._nn",
    "torch._C._special",
    "torch._C._linalg",
)
# Operators that are about the tensor itself, or its memory, rather than its values.
_NOT_ABOUT_VALUES = frozenset(
    """
    backward retain_grad requires_grad_ detach_ set_ resize_ resize_as_ as_strided as_strided_
    record_stream is_set_to is_pinned rename rename_ refine_names tensor as_tensor
    """.split()  # noqa: SIM905
)


class DeferredLogits(Placeholder):
    @classmethod
    @torch_private.graph_break
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        with torch_private.subclasses_off():
            if function in METADATA:
                return function(*args, **kwargs)
            # `logits.new_zeros(...)` and `x.to(logits)` read only the dtype and the device.
            if function in _FACTORIES and isinstance(args[0], DeferredLogits):
                logits, *rest = args
                args = logits.node.expression.empty(), *rest
            if function in _CASTS and len(args) > 1 and isinstance(args[1], DeferredLogits):
                tensor, logits, *rest = args
                args = tensor, logits.node.expression.empty(), *rest
            if function in _COMMUTATIVE and len(args) == 2 and not kwargs:
                args = args if isinstance(args[0], DeferredLogits) else args[::-1]
            return _run(Call(function, args, kwargs).with_input_first())

    @classmethod
    @torch_private.graph_break
    def __torch_dispatch__(
        cls, operation: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        """Runs a call from C++, which skips `__torch_function__`, on the logits' values.

        Autograd has already recorded the call, and will send its gradient to `autograd.Defer`.
        """
        call = Call(operation, args, kwargs or {})
        parameters, named = torch_private.schema(operation).arguments, call.named()
        written = [named[x.name] for x in parameters if x.alias_info and x.alias_info.is_write]
        stale = any(each.later_writes for each in building.deferred_in(call))
        if stale or any(isinstance(x, DeferredLogits) for x in torch_private.leaves(written)):
            raise RuntimeError(
                f"{operation} is called from C++ on deferred logits that are written to. Pass it "
                "logits.clone().data, or unfuse() the model."
            )

        def values(logits: DeferredLogits) -> Tensor:
            building.note_building(logits.node, str(operation))
            logits.node.graph.gradient_bypasses_logits = True
            return logits.node.values()

        return call.mapped(DeferredLogits, values).run()

    @torch_private.graph_break
    def score(self, target: Tensor, options: dict[str, Any]) -> Tensor:
        return _run_ours(functional.cross_entropy, losses.cross_entropy, self, target, options)  # type: ignore[no-any-return]

    @torch_private.graph_break
    def token_stats(self, target: Tensor, options: dict[str, Any]) -> Any:
        return _run_ours(functional.token_stats, losses.token_stats, self, target, options)


def _property_with_graph_break(name: str) -> property:
    """torch.compile would evaluate Tensor's own property with `__torch_function__` turned off."""
    inherited = getattr(Tensor, name)

    def get(tensor: Tensor) -> Any:
        return inherited.__get__(tensor)

    return property(torch_private.graph_break(get), inherited.__set__)


for _name in ("T", "mT", "H", "mH", "data", "real"):
    setattr(DeferredLogits, _name, _property_with_graph_break(_name))


def defer(source: Source) -> DeferredLogits:
    """The logits of one call of a head."""
    node = Node(Graph(source), Expression.of_source(source), source)
    return autograd.defer(DeferredLogits, node, source.tensors())  # type: ignore[no-any-return]


def _clone(logits: DeferredLogits) -> DeferredLogits:
    """DDP clones a model's outputs inside a custom Function, and the clones must stay deferred."""
    old, expr = logits.node, logits.node.expression
    with old.state._replace(grad=expr.differentiable).restored():
        expr = expr.moved(expr.meta.clone(), expr.row_dim, expr.rows)
        node = Node(old.graph, expr, Call(Tensor.clone, (old,), {}))
    clone: DeferredLogits = autograd.defer(DeferredLogits, node, [logits])
    clone.made_in_function = logits.requires_grad
    return clone


def _can_stay_deferred(logits: Placeholder) -> bool:
    if not building.gradient_is_unchanged(logits) or logits.node.graph.built:
        return False
    return not logits.later_writes and not building.entered_checkpoint(logits)


def _is_about_values(call: Call) -> bool:
    """Whether the function is one of torch's own, and computes with its arguments' values."""
    function, name = call.function, call.name
    if name in _NOT_ABOUT_VALUES:
        return False
    if call.operator:
        return call.operator.startswith("aten::")
    if function in _PRINTERS:  # they show the `grad_fn`, unless they format a number
        return not call.args[0].requires_grad or (name == "__format__" and not call.args[0].ndim)
    if function in _WITHOUT_OPERATOR or getattr(function, "__module__", None) in _LIBRARIES:
        return True
    return (
        not name.startswith("__") and function in functions(name) and hasattr(torch.ops.aten, name)
    )


def wanting_gradient(call: Call, kind: type = Placeholder) -> list[Any]:
    """The deferred logits whose gradient the call asks for."""
    if call.function in _NEED_GRADIENT:
        asked = call.args[:1]
    elif call.function is torch.autograd.grad:
        asked = call.args[1]
    else:
        asked = call.kwargs.get("inputs", ())  # of `loss.backward(inputs=...)`
    return [each for each in torch_private.leaves(asked) if isinstance(each, kind)]


def _run(call: Call, cause: str | None = None) -> Any:
    """`cause` names the user's own call, if this one is an operator that it was traced down to."""
    if not (deferred := building.deferred_in(call)):
        return call.run()
    is_engines = call.function is Tensor.register_hook and engines.is_hook(call.args[1])
    if is_engines and _can_stay_deferred(deferred[0]):
        return deferred[0].node.graph.engine_hooks.append(call.args[1])
    if wanted := wanting_gradient(call):
        return building.ask_for_gradient(call, wanted)
    if any(stacks.must_be_built(each.node.expression, call) for each in deferred):
        return building.run_on_real(call, "stack")
    if all(map(_can_stay_deferred, deferred)):
        if torch_private.in_function_forward():
            if engines.passes_on(call.function) and not call.kwargs:
                return _clone(*call.args)
        elif calls.can_record(call) and (found := _run_unbuilt(call, deferred, cause)):
            return found[0]
    return building.run_on_real(call, cause or call.name)


def _run_unbuilt(call: Call, deferred: list[Placeholder], cause: str | None) -> tuple[Any] | None:
    """Steps 2 to 5. The result is in a tuple, as it may itself be None."""
    if cause is None and call.function not in _OF_EVERY_STEP:
        for source in (x for each in deferred for x in each.node.expression.step.sources()):
            source.outlive_step()
    # An operator's rule expects autocast to have made its casts, which it does in a trace.
    uncast = call.operator and argument_checks.active_autocast(deferred[0].device.type)
    if not uncast and rules.has_rule(call):
        found = recording.run_handler(calls.with_copied_arguments(call), rules.result_of)
        if found is not None:
            return found  # type: ignore[no-any-return]
    if not _is_about_values(call):
        return None
    reads_only, name = not call.writes(), cause or call.name
    small = [
        x
        for x in deferred
        if building.is_part(x, small=True) and (reads_only or x is not call.args[0])
    ]
    if len(small) < len(deferred):  # then only single columns, which no rule takes, are computed
        small = [each for each in small if each.node.expression.row_dim is None]
    if small and (found := building.run_on_part(call, small, lambda x: (_run(x, name),))):
        return found  # type: ignore[no-any-return]
    # Under no_grad a clone is how users keep logits past the optimizer's step, so it must be real.
    keeps = call.function in _CLONE and not torch.is_grad_enabled()
    trace = None if keeps or (call.operator and not uncast) else tracing.traced(call)
    if trace is not None and trace.follows(rules.has_rule):
        return (trace.run(lambda operation: _run(operation, name)),)
    if reads_only and not small and all(building.is_part(x, small=False) for x in deferred):
        return building.run_on_part(call, deferred, lambda x: (x.run(),))  # type: ignore[no-any-return]
    return None


def _run_ours(
    function: Callable[..., Any],
    handler: Callable[[Expression, Tensor, dict[str, Any]], Any],
    logits: DeferredLogits,
    target: Tensor,
    options: dict[str, Any],
) -> Any:
    """One of suregrad's own functions, which hand deferred logits to their methods."""
    call = Call(function, (logits,), {"target": target, **options})
    with torch_private.subclasses_off():
        if stacks.must_be_built(logits.node.expression, call):
            return building.run_on_real(call, "stack")
        alone = len(building.deferred_in(call)) == 1 and not torch_private.in_function_forward()
        if alone and _can_stay_deferred(logits):
            found = recording.run_handler(call, lambda x: handler(x.args[0], target, options))
            if found:
                return found[0]
        return building.run_on_real(call, call.name)
