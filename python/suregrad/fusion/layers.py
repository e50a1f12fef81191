"""Linear layers that return deferred logits, because their class has been swapped.

A swapped class survives `deepcopy`, where a patched `forward` would go on using the old module.
"""

import copy
import copyreg
import functools
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from suregrad import memory, torch_private
from suregrad.distributed import fsdp
from suregrad.fusion import placeholder
from suregrad.fusion.recipe import Recipe
from suregrad.fusion.source import Settings, Source
from suregrad.losses import checks
from suregrad.losses.heads import LINEAR_FORWARDS

_SETTINGS, _LENDER = "_suregrad_settings", "_suregrad_lender"


class Fused:
    """Mixed into a linear layer's class. Without its settings the layer is as it was."""


def _is_ordinary(hidden: Tensor, weights: list[Tensor]) -> bool:
    """Anything else goes to F.linear, for its own result or its own error."""
    if not all(torch_private.is_plain(each.data) for each in weights):
        return False
    if not torch_private.is_plain(hidden.data if type(hidden) is nn.Parameter else hidden):
        return False
    weight, bias = weights[0], weights[1] if len(weights) > 1 else None
    try:
        checks.check_head(hidden, weight, bias)
        checks.autocast_dtype(hidden, weight, bias)
    except (TypeError, ValueError, NotImplementedError):
        return False
    return hidden.numel() > 0


def _linear(
    settings: Settings | None, owner: nn.Module, input: Tensor, weights: list[Tensor]
) -> Tensor:
    if settings is None or not isinstance(input, Tensor):
        return F.linear(input, *weights)
    decodes = not torch.is_grad_enabled() and input.ndim > 2 and input.shape[-2] == 1
    if decodes or torch_private.in_function_forward():
        return F.linear(input, *weights)
    hooked = isinstance(owner, Fused) and torch_private.has_backward_hooks(owner)
    if hooked and torch.is_grad_enabled():
        logits = F.linear(input, *weights)
        placeholder.report_building(settings, "A backward hook on the head", logits.shape)
        return logits
    if _is_ordinary(input, weights):
        return placeholder.place(Recipe.of_call(Source(owner, input, weights), settings))
    logits = F.linear(input, *weights)
    if torch.is_grad_enabled() and type(weights[0].data) is not Tensor and not logits.is_meta:
        cause = f"A head whose weight is a {type(weights[0].data).__name__}"
        placeholder.report_building(settings, cause, logits.shape)
    return logits


@torch_private.graph_break
def _forward(layer: nn.Linear, input: Tensor) -> Tensor:
    weights = [each for each in (layer.weight, layer.bias) if each is not None]
    return _linear(settings_of(layer), layer, input, weights)


@torch_private.graph_break
def _tied_forward(layer: nn.Module, x: Tensor, weight: Tensor) -> Tensor:
    """Of the module inside a TiedLinear, which is handed the embedding's weight."""
    return _linear(settings_of(layer), vars(layer)[_LENDER], x, [weight])


LINEAR_FORWARDS.append(_forward)


@functools.cache
def _fused_class(base: Any) -> type:
    def reduce(layer: nn.Module, protocol: int) -> Any:
        """It is pickled unfused, and so loads without suregrad."""
        state = torch_private.copyable_state(layer)
        for name in (_SETTINGS, _LENDER):
            state.pop(name, None)
        return copyreg._reconstructor, (base, object, None), state  # type: ignore[attr-defined]

    def deepcopy(layer: nn.Module, memo: dict[int, Any]) -> nn.Module:
        twin = memo[id(layer)] = object.__new__(type(layer))
        twin.__setstate__(copy.deepcopy(torch_private.copyable_state(layer), memo))
        return twin

    forward = _forward if issubclass(base, nn.Linear) else _tied_forward
    members = {"forward": forward, "__reduce_ex__": reduce, "__module__": __name__}
    if not hasattr(base, "__deepcopy__"):
        members["__deepcopy__"] = deepcopy
    return type(base.__name__, (base, Fused), members)


def settings_of(layer: nn.Module) -> Settings | None:
    return vars(layer).get(_SETTINGS)


def _align(owner: nn.Module) -> None:
    """One copy now spares the loss one in every call."""
    for each in owner.parameters(recurse=False):
        dense = type(each) is nn.Parameter and each.is_cpu and each.layout == torch.strided
        if dense and not memory.is_aligned(each):
            each.data = each.data.clone()


def swap(layer: nn.Module, settings: Settings, lender: nn.Module | None = None) -> None:
    """`lender` holds the weight of a layer that has none of its own."""
    _align(layer if lender is None else lender)
    if lender is not None:
        vars(layer)[_LENDER] = lender
    if not isinstance(layer, Fused):
        layer.__class__ = _fused_class(cast(Any, type(layer)))
    vars(layer)[_SETTINGS] = settings


def restore(layer: nn.Module) -> None:
    """Undoes `swap`. A class that has been subclassed since, as FSDP does, has to stay."""
    if vars(layer).pop(_SETTINGS, None) is not None:
        for unit in fsdp.owners_of([vars(layer).get(_LENDER, layer)]):
            unit.keep_gathered(False)
    if Fused in type(layer).__bases__:
        layer.__class__ = type(layer).__bases__[0]
        vars(layer).pop(_LENDER, None)
