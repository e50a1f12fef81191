"""Defers the logits of a head whose vocabulary is split among ranks, as by `ColwiseParallel`.

Such a head returns a DTensor, and a hook then gives that the layout which the user asked for. So it
gets a `DeferredDTensor`, from which there are three ways on:

- It stays sharded, as for `loss_parallel`. Views, casts and scales are recorded, and cross-entropy
  runs on the vocabulary-parallel kernels. Any other call builds this rank's part.
- It is replicated. The weight is gathered, where the logits would have been. After that one rank
  alone can read them, as it could the real ones.
- `to_local` gives ordinary deferred logits, of the gathered weight or of this rank's rows.

Ranks thus wait for each other only where they would have anyway: in the head, in a loss on sharded
logits, in the model's forward and in backward.
"""

import functools
import weakref
from collections.abc import Sequence
from types import EllipsisType, NoneType
from typing import Any

import torch
from torch import Tensor, nn

from suregrad._core import torch_private
from suregrad._core.version import TORCH_IS_RECENT
from suregrad.distributed import dtensor
from suregrad.fusion import building, calls, deferred_logits, engines
from suregrad.fusion.calls import Call
from suregrad.fusion.expression import Expression
from suregrad.fusion.handlers import kernels, rules
from suregrad.fusion.handlers.registry import functions
from suregrad.fusion.head_call import Operands, ThreadState
from suregrad.fusion.record import Fusion
from suregrad.fusion.sources import LinearSource
from suregrad.fusion.split_sources import GatheredSource, SplitSource
from suregrad.fusion.warning import warn_of_building

# Their handlers compute nothing, and DTensor keeps the vocabulary sharded through them.
_RECORDED = functions(
    """
    view reshape flatten unflatten squeeze unsqueeze contiguous transpose permute movedim mT narrow
    __getitem__ detach to float double half bfloat16 mul __mul__ __rmul__ div __truediv__ tanh
    """
)
_CROSS_ENTROPY, _GETITEM = functions("cross_entropy"), functions("__getitem__")


def obstacle(operands: Operands) -> str | None:
    """Why the logits of a DTensor weight cannot be deferred, or None."""
    if not TORCH_IS_RECENT:
        return "its weight is a DTensor, which needs torch 2.10"
    hidden, *weights = operands.tensors()
    if not all(dtensor.is_split(each, operands.weight) for each in weights):
        layouts = " and ".join(map(dtensor.layout_of, weights))
        return f"it is sharded as {layouts}, not by ColwiseParallel with some rows for each rank"
    if not dtensor.is_replicated(hidden, operands.weight):
        return f"its hidden states are {dtensor.layout_of(hidden)}, not replicated on its mesh"
    return None


class _Family:
    """The deferred DTensors that stem from one head's output. They are built together."""

    def __init__(self, source: LinearSource, mesh: Any, engine_hooks: Sequence[Any] = ()) -> None:
        self.source, self.mesh, self.engine_hooks = source, mesh, list(engine_hooks)
        self.members: list[weakref.ref[DeferredDTensor]] = []
        self.built = False
        self.local: Tensor | None = None  # what `to_local` returned, which shares their memory
        self.gradient_bypasses_logits = False
        self._checkpoint = torch_private.running_checkpoint()

    @property
    def is_split(self) -> bool:
        return isinstance(self.source, SplitSource)

    def root_of(self, tensors: Sequence[Tensor]) -> Tensor:
        logits = self.source.run(tensors)
        return logits if self.is_split else dtensor.from_part(logits, self.mesh)

    def root(self, cause: str, *, training: bool) -> Tensor:
        """The head's real output."""
        source, cause = self.source, f"{cause}, on a tensor-parallel head's DTensor,"
        if self.local is not None:
            local = building.run_on_real(Call(torch.ops.aten.alias, (self.local,), {}), cause)
            dim = local.ndim - 1 if self.is_split else None
            return dtensor.from_part(local, self.mesh, dim, source.meta.shape[-1])
        if training and source.state.grad:
            warn_of_building(source.fusion, cause, source.meta.shape)
        source.fusion.built[cause] = None
        with source.readable(), source.state.restored_for_reading():
            root = self.root_of(source.tensors())
        self.hook(root)
        return root

    def whole_copy(self) -> "_Family":
        """Gathers the weight."""
        assert isinstance(self.source, SplitSource)
        self.gradient_bypasses_logits = True
        return _Family(GatheredSource(self.source), self.mesh, self.engine_hooks)

    def local_logits(self) -> Tensor:
        """Ordinary deferred logits of this rank's entries, or of all if the weight is gathered."""
        source = self.source
        with source.readable(), source.state.restored():
            if isinstance(source, SplitSource):
                hidden, *weights = source.tensors()
                own = Operands(dtensor.summing_gradients(hidden, self.mesh), *weights)
                source = LinearSource(source.fusion, source.owner, own)
            logits = deferred_logits.defer(source)
        logits.node.graph.engine_hooks += self.engine_hooks
        return logits

    def hook(self, result: Tensor) -> None:
        """The engine's hooks, also those that it adds later, run before the head's backward."""
        if result.requires_grad:
            result.register_hook(functools.partial(engines.run, self.engine_hooks))

    def build(self, cause: str) -> None:
        """Turns each tensor into its real one, within the same Python object."""
        members = [x for each in self.members if (x := each()) is not None]
        training, real = torch.is_grad_enabled(), dict[_Step, Tensor]()
        with torch_private.leaving_checkpoints(self._checkpoint), self.source.state.restored():
            root = self.root(cause, training=training)
            pairs = [(each, each.step.replay(root, real)) for each in members]
        self.built, self.members = True, []
        for logits, built in pairs:
            # After the swap `built` is the deferred tensor, which a Function may have saved.
            vars(built).update({name: vars(logits).pop(name) for name in ("family", "step")})
            dtensor.swap(logits, built)


class _Step:
    """The calls that lead from the head's output to one deferred DTensor."""

    def __init__(self, expression: Expression, before: "_Step | None", call: Any = None) -> None:
        self.expression, self.before = expression, before
        self._call, self._state = call, ThreadState.current(expression.device)
        self.cached_values: Tensor | None = None

    def replay(self, root: Tensor, known: dict["_Step", Tensor]) -> Tensor:
        if self not in known:
            known[self] = root
            if self.before is not None:
                argument = self.before.replay(root, known)
                with self._state.restored():
                    result = self._call.on(argument)
                    known[self] = result.view_as(result) if result is argument else result
        return known[self]


class _Defer(torch.autograd.Function):
    """Backward comes here only if a custom Function, or C++ code, was given the tensor."""

    @staticmethod
    def forward(ctx: Any, family: _Family, step: _Step, *tensors: Tensor) -> Any:
        ctx.family, ctx.step = family, step
        ctx.set_materialize_grads(False)
        expr, kind = step.expression, dtensor.subclass(DeferredDTensor)
        return torch_private.without_storage(kind, expr.meta, expr.device)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        family, source, needs = ctx.family, ctx.family.source, ctx.needs_input_grad[2:]
        if upstream is None:
            return (None,) * (2 + len(needs))
        if family.local is not None or torch.is_grad_enabled():
            raise RuntimeError(
                "A custom Function was given a tensor-parallel head's deferred DTensor, together "
                "with to_local() or create_graph=True. Pass it logits.clone(), or unfuse()."
            )
        upstream = engines.run(family.engine_hooks, upstream)
        with source.readable(), source.state.restored():
            pairs = zip(source.tensors(), needs, strict=True)
            leaves = [x.detach().requires_grad_(needed) for x, needed in pairs]
            logits = ctx.step.replay(family.root_of(leaves), {})
        found = iter(torch.autograd.grad(logits, [x for x in leaves if x.requires_grad], upstream))
        return None, None, *(next(found) if needed else None for needed in needs)


def _defer(family: _Family, step: _Step) -> Tensor:
    tensors = family.source.tensors() if step.expression.differentiable else ()
    logits: DeferredDTensor = _Defer.apply(family, step, *tensors)
    logits.family, logits.step = family, step
    family.members.append(weakref.ref(logits))
    return logits


def _first(family: _Family) -> Tensor:
    with family.source.state.restored():
        return _defer(family, _Step(Expression.of_source(family.source), None))


def defer(fusion: Fusion, weight_owner: nn.Module, operands: Operands) -> Tensor | None:
    """`F.linear` of DTensors that have no `obstacle`, unless it is cheaper to compute at once."""
    tokens, width = operands.hidden.shape[:-1].numel(), operands.weight.shape[-1]
    if tokens <= width and not torch.is_grad_enabled():  # as in generation
        return None
    source = SplitSource(fusion, weight_owner, operands)
    return _first(_Family(source, source.mesh))


def _recorded(logits: "DeferredDTensor", call: Call) -> Tensor | None:
    before, rest = logits.step.expression, call._replace(args=(None, *call.args[1:]))
    if rest.tensors() or not calls.can_record(rest):
        return None
    if call.function in _GETITEM:
        items = call.args[1] if isinstance(call.args[1], tuple) else call.args[1:]
        if not all(type(each) in (int, slice, NoneType, EllipsisType) for each in items):
            return None
    found = rules.result_of(call._replace(args=(before, *call.args[1:])))
    if found is before:
        return logits
    if not isinstance(found, Expression) or found.vocab != before.vocab or found.row_dim is None:
        return None
    return _defer(logits.family, _Step(found, logits.step, rest))


def _cross_entropy(logits: "DeferredDTensor", call: Call) -> Tensor | None:
    family, expr = logits.family, logits.step.expression
    rest = call._replace(args=(None, *call.args[1:]))
    if any(isinstance(each, DeferredDTensor) for each in rest.tensors()):
        return None
    rest = rest.mapped(Tensor, lambda x: x.to_local() if dtensor.is_replicated(x, logits) else x)
    target = rest.args[1] if rest.args[1:] else rest.kwargs.get("target")
    if not calls.can_record(rest) or not isinstance(target, Tensor) or target.is_floating_point():
        return None
    if family.is_split and not kernels.options_of(expr, expr.epilogue):
        return None
    if (loss := rules.result_of(rest._replace(args=(expr, *rest.args[1:])))) is None:
        return None
    family.source.count()
    family.hook(loss)
    family.gradient_bypasses_logits |= loss.requires_grad
    return dtensor.from_part(loss, family.mesh)


def _run(call: Call) -> Any:
    deferred = [each for each in call.tensors() if isinstance(each, DeferredDTensor)]
    logits = call.args[0] if call.args else None
    if isinstance(logits, DeferredDTensor) and logits.is_unread():
        if call.function is Tensor.register_hook and engines.is_hook(call.args[1]):
            return logits.family.engine_hooks.append(call.args[1])
        handler = _cross_entropy if call.function in _CROSS_ENTROPY else None
        handler = _recorded if call.function in _RECORDED else handler
        if handler and (found := handler(logits, call)) is not None:
            return found
    asked = deferred_logits.wanting_gradient(call, DeferredDTensor)
    if any(each.family.gradient_bypasses_logits for each in asked):
        raise RuntimeError(
            f"{call.name} asks for the gradient of logits that the fused loss never built. "
            "Call logits.retain_grad() before computing the loss from them, or unfuse()."
        )
    if not torch_private.in_function_forward():  # else autograd has recorded them as they are
        for family in dict.fromkeys(each.family for each in deferred):
            if not family.built:
                family.build(call.name)
    return _run_on_values(call)


def _run_on_values(call: Call) -> Any:
    """If autograd has recorded the call, it sends the gradient to `_Defer`."""
    if call.writes() and call.args and isinstance(call.args[0], DeferredDTensor):
        raise RuntimeError(
            f"{call.name} writes to a tensor-parallel head's deferred DTensor, in a custom "
            "Function or in C++. Pass that logits.clone(), or unfuse() the model."
        )
    return call.mapped(DeferredDTensor, lambda x: x.computed(call.name)).run()


class DeferredDTensor(Tensor):
    """Its instances are of a class that also derives from DTensor, which is imported late."""

    family: _Family
    step: _Step

    @classmethod
    @torch_private.graph_break
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        with torch_private.subclasses_off():
            if function in deferred_logits.METADATA:
                return function(*args, **(kwargs or {}))
            return _run(Call(function, args, kwargs or {}).with_input_first())

    @classmethod
    @torch_private.graph_break
    def __torch_dispatch__(
        cls, operation: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return _run_on_values(Call(operation, args, kwargs or {}))

    def is_unread(self) -> bool:
        family = self.family
        return not (family.built or family.local is not None or torch_private.in_function_forward())

    def computed(self, cause: str) -> Tensor:
        """A real DTensor without gradients. This one stays deferred."""
        family, step = self.family, self.step
        family.gradient_bypasses_logits = True
        if step.cached_values is None:
            with torch.no_grad(), torch_private.subclasses_off():
                root = family.root(cause, training=not family.built)
                step.cached_values = step.replay(root, {})
        return step.cached_values

    def _real(self, cause: str) -> Any:
        if not (self.family.built or torch_private.in_function_forward()):
            with torch_private.subclasses_off():
                self.family.build(cause)
        return self.computed(cause) if isinstance(self, DeferredDTensor) else self

    def _can_go_on(self) -> bool:
        """Whether the head's call can be deferred anew, in another form."""
        return self.is_unread() and torch.is_grad_enabled() >= self.family.source.state.grad

    @property
    @torch_private.graph_break
    def device_mesh(self) -> Any:
        return self.family.mesh

    @property
    @torch_private.graph_break
    def placements(self) -> tuple[Any, ...]:
        return dtensor.placements(self.step.expression.row_dim if self.family.is_split else None)

    @torch_private.graph_break
    def redistribute(self, device_mesh: Any = None, placements: Any = None, **options: Any) -> Any:
        is_simple = device_mesh in (None, self.device_mesh) and options.keys() <= {"async_op"}
        if is_simple and placements and self._can_go_on():
            wanted = tuple(dtensor.counted_from_front(each, self.ndim) for each in placements)
            if wanted == self.placements:
                return self
            if wanted == dtensor.placements(None):
                return self.step.replay(_first(self.family.whole_copy()), {})
        return self._real("redistribute").redistribute(device_mesh, placements, **options)

    @torch_private.graph_break
    def to_local(self, **options: Any) -> Any:
        family = self.family
        if options or not self._can_go_on() or self.step.before is not None:
            return self._real("to_local").to_local(**options)
        family.local, family.gradient_bypasses_logits = family.local_logits(), True
        return family.local

    @torch_private.graph_break
    def full_tensor(self, **options: Any) -> Any:
        if options or not (self._can_go_on() and self.family.is_split):
            return self._real("full_tensor").full_tensor(**options)
        return self.step.replay(self.family.whole_copy().local_logits(), {})

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self._real("__repr__"))
