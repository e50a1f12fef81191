"""The autograd nodes that give deferred logits the place in the graph that real ones would have.

Each deferred tensor has a `Defer` node, and each real result that is computed from one has a
`Bypass` node. Usually a `Bypass` hands its gradient to the fused computation, and backward visits
the `Defer` nodes with none. That is enough for DDP to find the parameters that were used.

Where the logits' own gradient is needed, each node computes its arguments in full and repeats its
call on them, to differentiate it.
"""

import contextlib
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from suregrad._core import torch_private
from suregrad.fusion import engines
from suregrad.fusion.calls import Call
from suregrad.fusion.graph import Graph, Node, Placeholder
from suregrad.fusion.head_call import ThreadState
from suregrad.fusion.sources import Source

_NO_MEMORY = (
    "These are suregrad's deferred logits, which have no memory. Pass logits.data, which builds "
    "them, or unfuse() the model."
)


class _Read:
    """A call that gave real results, with nodes for its deferred arguments."""

    def __init__(self, call: Call, places: Sequence[int]) -> None:
        """`places` says which of the results need a gradient."""
        self.call, self.places = call, places
        self.nodes = [each for each in call.tensors() if isinstance(each, Node)]
        self.state = ThreadState.current(self.nodes[0].expression.device)


def _kept_until_backward(record: Any) -> contextlib.AbstractContextManager[Any]:
    """Has the one tensor that a Function saves keep `record` alive.

    Backward frees it, so a loss that is kept for logging keeps no hidden states.
    """
    if not torch.is_grad_enabled():
        return contextlib.nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(lambda x: record, lambda x: torch.empty(0))


def _remember(ctx: Any, record: Any) -> None:
    ctx.record = weakref.ref(record)
    ctx.save_for_backward(torch.empty(0))
    ctx.set_materialize_grads(False)


def _recall(ctx: Any) -> Any:
    if (record := ctx.record()) is None:
        raise RuntimeError(
            "Trying to backward through deferred logits a second time. Pass retain_graph=True to "
            "the first backward."
        )
    return record


def _gradients(
    call: Call | Source,
    state: ThreadState,
    upstream: dict[int | None, Tensor],
    needs: Sequence[bool],
) -> list[Tensor | None]:
    """Of each of the call's tensors. `upstream` has the gradient of each result, by its place."""
    again = torch.is_grad_enabled()  # as under create_graph=True

    def argument(tensor: Node | Tensor, needed: bool) -> Tensor:
        with torch.set_grad_enabled(again):
            value = tensor.expression.values() if isinstance(tensor, Node) else tensor
        if again and value.requires_grad:
            return value.view_as(value)
        return value.detach().requires_grad_(needed)

    readable = call.readable() if isinstance(call, Source) else contextlib.nullcontext()
    with readable, state._replace(grad=True).restored():
        arguments = [argument(*pair) for pair in zip(call.tensors(), needs, strict=True)]
        written = isinstance(call, Call) and call.writes()
        given = [arguments[0].clone(), *arguments[1:]] if written else arguments
        results = given[0] if (results := call.run(given)) is None else results
        outputs = [results if n is None else torch_private.leaves(results)[n] for n in upstream]
    wanted = [x for x, needed in zip(arguments, needs, strict=True) if needed]
    found = torch.autograd.grad(
        outputs, wanted, list(upstream.values()), create_graph=again, allow_unused=True
    )
    gradients = dict(zip(wanted, found, strict=True))
    return [gradients.get(each) for each in arguments]


class Defer(torch.autograd.Function):
    """Creates a tensor of deferred logits, whose `grad_fn` leads to the arguments of its call."""

    @staticmethod
    def forward(ctx: Any, subclass: type, node: Node, *arguments: Tensor) -> Any:
        _remember(ctx, node)
        expr = node.expression
        logits = torch_private.without_storage(subclass, expr.meta, expr.device)
        if not expr.differentiable:
            ctx.mark_non_differentiable(logits)
        return logits

    @staticmethod
    def backward(ctx: Any, upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        if upstream is None:
            return (None,) * len(ctx.needs_input_grad)
        node = _recall(ctx)
        if isinstance(node.call, Source):
            upstream = engines.run(node.graph.engine_hooks, upstream)
        needs = ctx.needs_input_grad[2:]
        return None, None, *_gradients(node.call, node.state, {node.output: upstream}, needs)


def defer(subclass: type, node: Node, arguments: Sequence[Tensor]) -> Any:
    """The tensor for a node. `arguments` are the tensors of its call."""
    with _kept_until_backward(node):
        logits = Defer.apply(subclass, node, *(arguments if node.expression.differentiable else ()))
    torch_private.forbid_storage(logits, _NO_MEMORY)
    logits.node, node.deferred = node, weakref.ref(logits)
    return logits


class _AfterWrite(torch.autograd.Function):
    """Takes deferred logits, and another view of their memory that has just been written to.

    The gradient of the logits that they have in common goes to the write.
    """

    @staticmethod
    def forward(ctx: Any, subclass: type, node: Node, written: Node, *tensors: Tensor) -> Any:
        ctx.set_materialize_grads(False)
        ctx.record, ctx.metas = weakref.ref(node), (node.expression.meta, written.expression.meta)
        return torch_private.without_storage(subclass, ctx.metas[0], node.expression.device)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        if upstream is None:
            return (None,) * 5
        size = ctx.metas[0].untyped_storage().nbytes() // ctx.metas[0].element_size()
        places = torch.arange(size, device=upstream.device)
        own, written = (
            places.as_strided(x.shape, x.stride(), x.storage_offset()) for x in ctx.metas
        )
        sums = upstream.new_zeros(size).index_put((own,), upstream, accumulate=True)
        return None, None, None, upstream.masked_fill(torch.isin(own, written), 0), sums[written]


def note_write(logits: Placeholder, written: Placeholder) -> None:
    """Does for `logits` what autograd does for every view of a tensor that is written to.

    A custom Function takes their `grad_fn` before we can build them.
    """
    logits.later_writes += (written.node,)
    if logits.requires_grad and written.requires_grad and is_own_node(logits):
        new = _AfterWrite.apply(type(logits), logits.node, written.node, logits, written)
        torch_private.forbid_storage(new, _NO_MEMORY)
        vars(new).update(vars(logits))
        torch_private.swap_tensors(logits, new)


def is_own_node(logits: Placeholder) -> bool:
    """Whether the tensor's `grad_fn` is one that this module gave it."""
    node: Any = logits.grad_fn
    return torch_private.function_of(node) in (Defer, _AfterWrite) and node.record() is logits.node


class Bypass(torch.autograd.Function):
    """Takes some results, and then the tensors of the call that gave them. Returns the results."""

    @staticmethod
    def forward(ctx: Any, read: _Read, *tensors: Tensor) -> tuple[Tensor, ...]:
        _remember(ctx, read)
        return tuple(each.detach() for each in tensors[: len(read.places)])

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        read, needs = ctx.record(), ctx.needs_input_grad[1 + len(upstream) :]
        pairs = () if read is None else zip(read.places, upstream, strict=True)
        given = {place: each for place, each in pairs if each is not None}
        # The fused kernels cannot be differentiated twice.
        twice = torch.is_grad_enabled() and bool(given)
        if not (given and (twice or any(x.graph.gradient_wanted for x in read.nodes))):
            graphs = () if read is None else {x.graph for x in read.nodes}
            hooks = [x for graph in graphs for x in graph.engine_hooks]
            passed = (x if x is None else engines.run(hooks, x) for x in upstream)
            return None, *passed, *[None] * len(needs)
        if twice:
            node = read.nodes[0]
            node.graph.note_building("create_graph=True", node.expression.meta.shape, training=True)
        return None, *[None] * len(upstream), *_gradients(read.call, read.state, given, needs)


def with_bypass(results: Any, call: Call, graphs: Sequence[Graph]) -> Any:
    """Connects real results to the deferred tensors among the arguments of their call."""
    leaves = torch_private.leaves(results)
    places = [n for n, x in enumerate(leaves) if type(x) is Tensor and x.requires_grad]
    if not places:
        return results
    read = _Read(call.mapped(Placeholder, lambda logits: logits.node), places)
    with _kept_until_backward(read):
        outputs = Bypass.apply(read, *(leaves[n] for n in places), *call.tensors())
    for graph in graphs:
        graph.gradient_bypasses_logits = True
    replaced = {id(leaves[n]): each for n, each in zip(places, outputs, strict=True)}
    return torch_private.mapped(Tensor, lambda x: replaced.get(id(x), x), results)


class WithValues(torch.autograd.Function):
    """Returns the real logits, but sends their gradient to the deferred tensor's `grad_fn`.

    The real logits come in a list, which hides them from autograd.
    """

    @staticmethod
    def forward(ctx: Any, deferred: Tensor, real: list[Tensor]) -> Tensor:
        (values,) = real
        return values.detach()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        return upstream, None
