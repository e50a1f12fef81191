"""Gives one module another `forward`, by changing its class to a subclass.

A changed class survives `deepcopy`. A patched `forward` would stay bound to the original module.
"""

import copy
import copyreg
import functools
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import nn

from suregrad._core import memory, torch_private
from suregrad.fusion import heads
from suregrad.fusion.record import fusion_of
from suregrad.losses.heads import is_linear_patched

PREFIX = "_suregrad_"  # of every attribute that `fuse` gives a module
Forward = Callable[..., Any]


class Fused:
    """Marks the subclasses made here. Without its record, a module of one behaves as before."""

    _suregrad_class: Any  # the one that was subclassed
    _suregrad_forward: Any


def own_forward(module: Any) -> Forward:
    """The forward that a module would run unfused. Libraries patch it, even after `fuse`."""
    kind = module._suregrad_class if isinstance(module, Fused) else type(module)
    return getattr(kind, "forward", nn.Module.forward)  # a scripted class has none


def is_overridden(module: Any) -> bool:
    """Whether a call of a fused module runs more than the forward that we gave its class."""
    kind = type(module)
    return isinstance(module, Fused) and (
        kind.forward is not kind._suregrad_forward or kind.__call__ is not nn.Module.__call__
    )


def is_plain_linear(module: nn.Module) -> bool:
    return own_forward(module) is nn.Linear.forward and not is_linear_patched()


@functools.cache
def _subclass(base: Any, original: Forward, make_forward: Callable[[Forward], Forward]) -> type:
    """`original` is the forward that the class has now, whose signature ours takes."""

    def reduce(module: nn.Module, protocol: int) -> Any:
        """Pickles the module as its original class, so that it loads without suregrad."""
        state = torch_private.copyable_state(module)
        state = {name: value for name, value in state.items() if not name.startswith(PREFIX)}
        return copyreg._reconstructor, (base, object, None), state  # type: ignore[attr-defined]

    def deepcopy(module: nn.Module, memo: dict[int, Any]) -> nn.Module:
        """Without this, `deepcopy` would call `reduce`, and the copy would be unfused."""
        if hasattr(base, "__deepcopy__"):
            new: nn.Module = base.__deepcopy__(module, memo)
        else:
            new = memo[id(module)] = object.__new__(type(module))
            new.__setstate__(copy.deepcopy(torch_private.copyable_state(module), memo))
        if fusion := fusion_of(new):
            fusion.layers.add(new)
        return new

    members = {"__reduce_ex__": reduce, "__deepcopy__": deepcopy, "__module__": __name__}
    forward = make_forward(original)
    members |= {"forward": forward, "_suregrad_forward": forward, "_suregrad_class": base}
    return type(base.__name__, (base, Fused), members)


def _set_class(module: nn.Module, new: type) -> None:
    """accelerate and transformers wrap the bound forward, which must follow the class."""
    wrapped = getattr(vars(module).get("_old_forward"), "__func__", None) is type(module).forward
    cell, module.__class__ = heads.wrapped_forward(module), new
    if cell is not None:
        cell.cell_contents = type(module).forward.__get__(module)
    if wrapped:
        vars(module)["_old_forward"] = type(module).forward.__get__(module)


def install(module: nn.Module, make_forward: Callable[[Forward], Forward]) -> None:
    """`make_forward` takes the class's own forward, and is called once for each class."""
    if not isinstance(module, Fused):
        _set_class(module, _subclass(cast(Any, type(module)), type(module).forward, make_forward))


def remove(module: nn.Module) -> bool:
    """False if the module has no such class, or that has been subclassed in turn, as FSDP does."""
    if is_ours := Fused in type(module).__bases__:
        _set_class(module, type(module).__bases__[0])
    return is_ours


def align_parameters(module: nn.Module) -> None:
    """Copies a weight at an unaligned address once, or else the kernels would in every call."""
    for each in module.parameters(recurse=False):
        dense = type(each) is nn.Parameter and each.is_cpu and each.layout == torch.strided
        if dense and not memory.is_aligned(each):
            each.data = each.data.clone()
