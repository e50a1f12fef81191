"""The calls that made each tensor of deferred logits, for when they have to be built after all.

Building repeats the user's own calls, in their order, on real tensors. Views then share memory,
and in-place operations and hooks behave, exactly as in the unfused model.
"""

import collections
import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from suregrad._core import torch_private
from suregrad.fusion import engines
from suregrad.fusion.calls import Call, StandsForTensor, Unchanged
from suregrad.fusion.expression import Expression
from suregrad.fusion.head_call import ThreadState
from suregrad.fusion.sources import Source, one_for_each_model
from suregrad.fusion.warning import warn_of_building
from suregrad.losses import functional


class DependOn(torch.autograd.Function):
    """Returns its first argument. Backward also visits the second one's node, with no gradient."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, other: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return values.detach()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor | None) -> tuple[Tensor | None, None]:
        return upstream, None


class Graph:
    """The deferred tensors that stem from a head's call, or meet those. They are built together."""

    def __init__(self, source: Source) -> None:
        self.numel = source.meta.numel()  # of the head's whole output
        self.members: list[weakref.ref[Node]] = []  # in the order of their calls
        self.engine_hooks: list[Any] = []  # they gather the weights, so run before its backward
        self.built = False
        self.numel_kept = 0  # of the parts that were computed as real tensors, with gradients
        # A result has been computed whose gradient will reach the head without passing through
        # the logits.
        self.gradient_bypasses_logits = False
        # The user has asked for the logits' gradient since, so backward goes through them.
        self.gradient_wanted = False
        # A weak reference to the activation checkpoint in which the head was called, if any.
        region = torch_private.running_checkpoint()
        self.checkpoint: Callable[[], Any] = weakref.ref(region) if region else lambda: None

    def nodes(self) -> Iterator["Node"]:
        return (node for member in self.members if (node := member()) is not None)

    def note_building(
        self, cause: str, shape: Sequence[int], *, training: bool, where: str = ""
    ) -> None:
        """Tells each model whose logits these are. It warns if they are being trained on."""
        for source in one_for_each_model(
            x.call for x in self.nodes() if isinstance(x.call, Source)
        ):
            if training and source.state.grad:
                warn_of_building(source.fusion, cause, shape, where)
            else:
                source.fusion.built[cause] = None

    def merge(self, other: "Graph") -> None:
        if other is not self:
            for node in other.nodes():
                node.graph = self
            self.members += other.members
            self.engine_hooks += other.engine_hooks
            self.gradient_bypasses_logits |= other.gradient_bypasses_logits
            self.gradient_wanted |= other.gradient_wanted

    def build(self) -> None:
        """Gives each node that still has a deferred tensor its `real` one."""
        if self.built:
            return
        nodes = list(self.nodes())
        uses = collections.Counter(x for node in nodes for x in node.parents())
        uses.update(node for node in nodes if node.deferred() is not None)
        real: dict[Node, Tensor] = {}
        last_call = None
        results: Any = None  # a call with several results has a node for each
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch_private.leaving_checkpoints(self.checkpoint()))
            for node in nodes:
                if isinstance(node.call, Source):
                    stack.enter_context(node.call.readable())
            for node in nodes:
                if node.call is not last_call:
                    last_call, results = node.call, None
                    results = node.replay(real.__getitem__)
                real[node] = results if node.output is None else results[node.output]
                if isinstance(node.call, Source):
                    engines.attach(self.engine_hooks, real[node])
                uses.subtract(node.parents())
                for each in (*node.parents(), node):  # an intermediate tensor is freed at once
                    if not uses[each]:
                        real.pop(each, None)
        for node, tensor in real.items():
            node.real = tensor
        self.built = True


class Node(StandsForTensor):
    """One deferred tensor, and the call that made it. Its deferred arguments are nodes too."""

    def __init__(
        self, graph: Graph, expression: Expression, call: Call | Source, output: int | None = None
    ) -> None:
        """`output` is the tensor's place among the results, if the call has several."""
        self.graph, self.expression, self.call, self.output = graph, expression, call, output
        is_call = isinstance(call, Call)
        self.state = ThreadState.current(expression.device)
        self._unchanged = Unchanged(call.tensors() if is_call else ())
        self.real: Any = None  # the real tensor, once the graph is built
        self.deferred: Callable[[], Any] = lambda: None  # a weak reference to its tensor
        self.cached_values: Tensor | None = None
        # Set once an engine has passed the tensor through a Function that changes nothing. Built
        # logits depend on it, so that backward still visits that Function.
        self.engine_visit: Tensor | None = None
        graph.members.append(weakref.ref(self))

    def parents(self) -> Sequence["Node"]:
        tensors = self.call.tensors() if isinstance(self.call, Call) else ()
        return [each for each in tensors if isinstance(each, Node)]

    def count(self) -> None:
        """Notes that a result was computed from it without building the logits."""
        for source in one_for_each_model(self.expression.step.sources()):
            source.count()

    def replay(self, real_of: Callable[["Node"], Tensor]) -> Any:
        self._unchanged.checked()
        with self.state.restored():
            tensors = [real_of(x) if isinstance(x, Node) else x for x in self.call.tensors()]
            real = self.call.run(tensors)
            real = tensors[0] if real is None else real  # as after `logits[index] = value`
            return real if self.engine_visit is None else DependOn.apply(real, self.engine_visit)

    def values(self) -> Tensor:
        """These logits, detached, without building the rest of the graph. Do not write to them."""
        if self.real is not None:
            return self.real.detach()  # type: ignore[no-any-return]
        if self.cached_values is None:
            with torch.no_grad():
                self.cached_values = self.expression.values()
        return self.cached_values


class Placeholder(functional.DeferredLogits):
    """The attributes of deferred logits. `DeferredLogits` adds their behaviour."""

    node: Node
    # It was made inside a custom Function's forward, so that Function will become its `grad_fn`.
    made_in_function = False
    # Writes in place through other views of its memory, which its expression does not show.
    later_writes: tuple[Node, ...] = ()


PLACEHOLDER_ATTRIBUTES = "node", "made_in_function", "later_writes"
