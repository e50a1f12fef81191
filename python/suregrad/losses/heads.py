"""Runs a loss in the place of a model's output module, with the module's sharding hooks around it.

FSDP gathers a weight in a hook before its module's forward, and prepares backward in a hook after.
A fused loss never calls the module, and a chunked one calls it many times. So the hooks are run
here, once, around the whole loss.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from suregrad._core import torch_private
from suregrad._core.patching import patched
from suregrad.distributed import deepspeed, fsdp, world
from suregrad.losses import usage
from suregrad.losses.head_parts import HeadParts

# Each computes F.linear of a layer's weight and bias. `fuse` adds its own.
LINEAR_FORWARDS = [nn.Linear.forward]
_WAS_PATCHED = getattr(nn.Linear.forward, "__globals__", None) is not vars(nn.modules.linear)


def is_linear_patched() -> bool:
    """Whether a library has replaced the code of nn.Linear, which may then compute anything."""
    is_known = F.linear is torch_private.LINEAR or deepspeed.has_replaced_linear()
    return _WAS_PATCHED or nn.Linear.forward is not LINEAR_FORWARDS[0] or not is_known


def is_tied_linear(head: Any) -> bool:
    """torchtune's tied head is a callable that reads `tied_module.weight`."""
    kind = type(head)
    return kind.__name__ == "TiedLinear" and kind.__module__.startswith("torchtune.")


def obstacle(layer: Any) -> str | None:
    """The reason why a layer may compute more than F.linear of its weight and bias, or None."""
    name = type(layer).__name__
    if not isinstance(layer, nn.Linear):
        return f"{name} is not a torch.nn.Linear"
    if type(layer).forward not in LINEAR_FORWARDS or is_linear_patched():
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


class OutputModule:
    """A model's head, which may be a module or any callable, and the FSDP units that own it."""

    def __init__(self, head: Any) -> None:
        self.head, self.parts = head, HeadParts(head)
        units = *fsdp.unit_at(head), *fsdp.owners_of(self.parts.modules())
        self._units = list(dict.fromkeys(units))
        for unit in self._units:
            unit.keep_gathered()

    def linear_weights(self) -> tuple[Tensor, Tensor | None] | None:
        """The weight and bias, or None if the head does more than F.linear."""
        head = self.head
        if is_tied_linear(head):
            return None if self.changes_output(head.linear) else (head.tied_module.weight, None)
        return None if obstacle(head) or self.changes_output(head) else (head.weight, head.bias)

    @staticmethod
    def changes_output(module: nn.Module) -> bool:
        hooks = torch_private.output_hooks(module)
        return not all(fsdp.is_hook(hook) or _is_tensor_parallel(hook) for hook in hooks)

    def _ranks_that_wait(self) -> list[Any]:
        """The meshes whose ranks would wait for this one if it failed, in backward or before.

        One rank alone may evaluate a head that is gathered already, so there none is named.
        """
        trains = torch.is_grad_enabled()
        return [mesh for x in self._units if trains or not x.is_gathered for mesh in x.meshes]

    def _after_pre_hooks(self, hidden: Tensor, gathers: bool) -> tuple[Tensor, Exception | None]:
        """An error is returned, to be raised once this rank has joined the others' collectives."""
        if not isinstance(self.head, nn.Module):
            return hidden, None
        try:
            return torch_private.run_pre_hooks(
                self.head, hidden, lambda hook: gathers or not fsdp.is_hook(hook)
            ), None
        except Exception as error:
            return hidden, error

    def around(self, hidden: Tensor, compute: Callable[[Tensor], Tensor]) -> Tensor:
        """Runs `compute` in the place of the head's forward, with its weights gathered.

        Under FSDP, an error on one of the head's ranks is raised on all of them.
        """
        head = self.head
        # The head's own hooks gather the units in `entered`. The others are gathered by hand.
        entered = [x for x in self._units if isinstance(head, nn.Module) and x.expects(head)]
        others = [unit for unit in self._units if unit not in entered]
        if not entered and not all(unit.has_run for unit in others):
            raise RuntimeError("FSDP has sharded this head, so run the model before its loss.")
        ranks = self._ranks_that_wait()
        loss = None
        try:
            with contextlib.ExitStack() as stack:
                hidden, failure = self._after_pre_hooks(hidden, bool(entered))
                for unit in others:
                    stack.enter_context(unit.gathered())
                with world.raising_together(ranks), usage.standing_in(self.parts):
                    if failure is not None:
                        raise failure
                    if not isinstance(hidden, Tensor):
                        raise TypeError("hidden must be a tensor of shape [..., D].")
                    dtype = next((x.compute_dtype for x in others if x.compute_dtype), hidden.dtype)
                    result = compute(hidden.to(dtype))
            loss = result  # now that no rank has failed
        finally:
            if entered:
                for hook in filter(fsdp.is_hook, torch_private.output_hooks(head)):
                    hook(head, (hidden,), loss)  # its result may be rounded to its output_dtype
            for unit in self._units if loss is None else ():
                unit.reshard_if_idle()  # no backward will, and `zero_grad` must find the shards
        if loss.requires_grad:
            for unit in others:
                loss.register_hook(unit.before_backward)
        return loss

    @contextlib.contextmanager
    def hooks_of_a_chunk(self) -> Iterator[None]:
        """Takes away the hooks that `around` has run already: the head's pre-hooks, and FSDP's."""
        with contextlib.ExitStack() as stack:
            for module in self.parts.modules():
                for name, hooks in torch_private.forward_hook_tables(module).items():
                    ran = module is self.head and "pre" in name
                    kept = {key: x for key, x in hooks.items() if not (ran or fsdp.is_hook(x))}
                    if len(kept) < len(hooks):
                        stack.enter_context(patched(module, name, type(hooks)(kept)))
            yield
