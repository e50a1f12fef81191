"""A model's output module as a loss uses it: its sharding hooks run once, for all chunks."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from suregrad import torch_private
from suregrad.distributed import fsdp, world
from suregrad.patching import patched

# Each computes F.linear of a layer's weight and bias. `fuse` adds its own.
LINEAR_FORWARDS = [nn.Linear.forward]
_MODULE_TABLES = frozenset(vars(nn.Module()))


def is_tied_linear(head: Any) -> bool:
    """torchtune's tied head is a callable that reads `tied_module.weight`."""
    kind = type(head)
    return kind.__name__ == "TiedLinear" and kind.__module__.startswith("torchtune.")


def obstacle(layer: Any) -> str | None:
    """Why a layer's forward may be more than F.linear of its weight and bias."""
    name = type(layer).__name__
    if not isinstance(layer, nn.Linear):
        return f"{name} is not a torch.nn.Linear"
    if type(layer).forward not in LINEAR_FORWARDS:
        return f"{name} has a forward of its own"
    if "forward" in vars(layer):
        return "its forward has been replaced, as accelerate's device_map and offloading do"
    weight = layer.weight
    ordinary = type(weight) in (Tensor, nn.Parameter) or world.is_dtensor(weight)
    if not ordinary or weight.element_size() < 2 or not weight.is_floating_point():
        return f"its weight is quantised ({type(weight).__name__} of {weight.dtype})"
    return None


def _is_tensor_parallel(hook: Any) -> bool:
    return str(getattr(hook, "__module__", "")).startswith("torch.distributed.tensor")


def held(value: Any, depth: int = 3) -> Iterator[Any]:
    """The modules and parameters in an attribute that `nn.Module` has not registered."""
    if isinstance(value, (nn.Module, nn.Parameter)):
        yield value
    elif depth and isinstance(value, (list, tuple, dict)) and len(value) < 8:
        for part in value.values() if isinstance(value, dict) else value:
            yield from held(part, depth - 1)


def own_attributes(owner: Any) -> dict[str, Any]:
    found = getattr(owner, "__dict__", {})
    return {name: value for name, value in found.items() if name not in _MODULE_TABLES}


class _Holder(nn.Module):
    """The modules that a head computes with: its own, and a layer whose weight it borrows."""

    def __init__(self, head: Any) -> None:
        super().__init__()
        is_module = isinstance(head, nn.Module)
        cells = [cell.cell_contents for cell in getattr(head, "__closure__", None) or ()]
        owners = list(head.modules()) if is_module else [head]
        values = [*cells, *(x for owner in owners for x in own_attributes(owner).values())]
        if isinstance(getattr(head, "__self__", None), nn.Module):  # such as model.unembed
            named = getattr(getattr(head, "__code__", None), "co_names", ())
            values += [x for name, x in head.__self__.named_children() if name in named]
        found = (x for value in values for x in held(value) if isinstance(x, nn.Module))
        layers = [x for x in found if next(x.children(), None) is None]
        self.parts = nn.ModuleList([head, *layers] if is_module else layers)
        self.call = torch_private.uncompiled_call(head) if is_module else head

    def forward(self, hidden: Tensor) -> Any:
        return self.call(hidden)


class Output:
    """A head, which may be a module or any callable."""

    def __init__(self, head: Any) -> None:
        self._head, self._holder = head, _Holder(head)
        units = *fsdp.unit_at(head), *fsdp.owners_of(self._holder.modules())
        self._units = list(dict.fromkeys(units))
        for unit in self._units:
            unit.keep_gathered()

    def linear_weights(self) -> tuple[Tensor, Tensor | None] | None:
        """None unless the head is F.linear and no more."""
        head = self._head
        if is_tied_linear(head):
            return None if self.changes_output(head.linear) else (head.tied_module.weight, None)
        return None if obstacle(head) or self.changes_output(head) else (head.weight, head.bias)

    @staticmethod
    def changes_output(module: nn.Module) -> bool:
        hooks = torch_private.output_hooks(module)
        return not all(fsdp.is_hook(hook) or _is_tensor_parallel(hook) for hook in hooks)

    def around(self, hidden: Tensor, compute: Callable[[Tensor], Tensor]) -> Tensor:
        """Runs `compute` in the place of the head's forward, with its weights gathered."""
        head = self._head
        entered = [x for x in self._units if isinstance(head, nn.Module) and x.expects(head)]
        others = [unit for unit in self._units if unit not in entered]
        if not entered and not all(unit.has_run for unit in others):
            raise RuntimeError("FSDP has sharded this head, so run the model before its loss.")
        if isinstance(head, nn.Module):
            hidden = torch_private.run_pre_hooks(
                head, hidden, lambda x: bool(entered) or not fsdp.is_hook(x)
            )
        loss = None
        try:
            with contextlib.ExitStack() as stack:
                for unit in others:
                    stack.enter_context(unit.gathered())
                dtype = next((x.compute_dtype for x in others if x.compute_dtype), hidden.dtype)
                loss = compute(hidden.to(dtype))
        finally:
            if entered:
                for hook in filter(fsdp.is_hook, torch_private.output_hooks(head)):
                    hook(head, (hidden,), loss)  # its result may be rounded to its output_dtype
        if loss.requires_grad:
            for unit in others:
                loss.register_hook(unit.before_backward)
        return loss

    @contextlib.contextmanager
    def _hooks_of_a_chunk(self) -> Iterator[None]:
        """`around` has run the head's pre-hooks, and done FSDP's work."""
        with contextlib.ExitStack() as stack:
            for module in self._holder.modules():
                for name, hooks in torch_private.forward_hook_tables(module).items():
                    ran = module is self._head and "pre" in name
                    kept = {key: x for key, x in hooks.items() if not (ran or fsdp.is_hook(x))}
                    if len(kept) < len(hooks):
                        stack.enter_context(patched(module, name, type(hooks)(kept)))
            yield

    def in_chunks(self) -> tuple[Callable[[Tensor, Sequence[Tensor]], Any], list[Tensor]]:
        """A function of some hidden states and of stand-ins for the parameters, and those."""
        parameters = dict(self._holder.named_parameters())
        trained = {name: x for name, x in parameters.items() if x.requires_grad}

        def call(hidden: Tensor, stand_ins: Sequence[Tensor]) -> Any:
            given = dict(zip(trained, stand_ins, strict=True))
            for name, x in parameters.items():
                if x.requires_grad and name not in given:
                    given[name] = x.detach()  # thawed since forward, which backward must repeat
            with self._hooks_of_a_chunk():
                return torch.func.functional_call(self._holder, given, (hidden,))

        return call, list(trained.values())
