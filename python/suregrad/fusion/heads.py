"""`fuse` and `unfuse`: finds a model's head, and swaps the class of its linear layers.

A swapped class survives `deepcopy`, where a patched `forward` would go on using the old module.
"""

import copy
import copyreg
import functools
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.modules.module import register_module_module_registration_hook

from suregrad import backends, torch_private
from suregrad.distributed import fsdp
from suregrad.fusion import placeholder, source
from suregrad.fusion.recipe import Recipe
from suregrad.fusion.source import Settings, Source
from suregrad.losses import checks
from suregrad.losses.heads import LINEAR_FORWARDS, is_tied_linear, obstacle

Model = TypeVar("Model", bound=nn.Module)

_SETTINGS, _LENDER = "_suregrad_settings", "_suregrad_lender"


class Fused:
    """Mixed into a linear layer's class. Without its settings the layer is as it was."""


def _is_ordinary(hidden: Tensor, weights: list[Tensor]) -> bool:
    """Anything else goes to F.linear, for its own result or its own error."""
    operands = [hidden, *weights]
    if not all(torch_private.is_plain(each.data) for each in weights):
        return False
    if not torch_private.is_plain(hidden.data if type(hidden) is nn.Parameter else hidden):
        return False
    try:
        checks.check_head(hidden, weights[0], weights[1] if weights[1:] else None)
        checks.autocast_dtype(operands[0], weights[0], weights[1] if weights[1:] else None)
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
    return _linear(vars(layer).get(_SETTINGS), layer, input, weights)


@torch_private.graph_break
def _tied_forward(layer: nn.Module, x: Tensor, weight: Tensor) -> Tensor:
    """Of the module inside a TiedLinear, which is handed the embedding's weight."""
    return _linear(vars(layer).get(_SETTINGS), vars(layer)[_LENDER], x, [weight])


LINEAR_FORWARDS.append(_forward)


@functools.cache
def _fused_class(base: Any) -> type:
    def reduce(layer: nn.Module, protocol: int) -> Any:
        """It is pickled unfused, and so loads without suregrad."""
        state = {
            k: v
            for k, v in vars(layer).items()
            if k not in (_SETTINGS, _LENDER, "_compiled_call_impl")
        }
        return copyreg._reconstructor, (base, object, None), state  # type: ignore[attr-defined]

    def deepcopy(layer: nn.Module, memo: dict[int, Any]) -> nn.Module:
        twin = memo[id(layer)] = object.__new__(type(layer))
        state = {k: v for k, v in vars(layer).items() if k != "_compiled_call_impl"}
        twin.__setstate__(copy.deepcopy(state, memo))
        return twin

    forward = _forward if issubclass(base, nn.Linear) else _tied_forward
    members = {"forward": forward, "__reduce_ex__": reduce, "__module__": __name__}
    members |= {} if hasattr(base, "__deepcopy__") else {"__deepcopy__": deepcopy}
    return type(base.__name__, (base, Fused), members)


def _output_layers(head: nn.Module) -> list[nn.Module]:
    """Those that write to the vocabulary: the head itself, or its base layer and its adapters."""
    layers = [
        each
        for each in head.modules()
        if isinstance(getattr(each, "out_features", None), int)
        and not any(isinstance(inner, nn.Linear) for inner in list(each.modules())[1:])
    ]
    vocab = getattr(head, "out_features", layers[-1].out_features if layers else None)
    return [each for each in layers if each.out_features == vocab] or [head]


def _swap(layer: nn.Module, settings: Settings) -> None:
    if not isinstance(layer, Fused):
        layer.__class__ = _fused_class(cast(Any, type(layer)))
    vars(layer)[_SETTINGS] = settings


def _follow_replacement(parent: nn.Module, name: str, new: nn.Module | None) -> None:
    """A head that takes a fused one's place, after a resize or under PEFT, is fused too."""
    old = vars(parent)["_modules"].get(name)
    # Only a head that is a layer or wraps one: not each module on the way up to the model.
    if old is None or new is None or not hasattr(old, "out_features"):
        return
    settings = next(filter(None, (vars(each).get(_SETTINGS) for each in old.modules())), None)
    if settings is not None and not any(map(obstacle, layers := _output_layers(new))):
        for layer in layers:
            _swap(layer, settings)


@functools.cache
def _install_hooks() -> None:
    register_module_module_registration_hook(_follow_replacement)
    source.watch_optimizers()


def _tied_linears(model: nn.Module) -> dict[str, Any]:
    return {
        f"{prefix}.{name}".lstrip("."): value
        for prefix, module in model.named_modules()
        for name, value in vars(module).items()
        if is_tied_linear(value)
    }


def _find_head(model: nn.Module, head: Any) -> Any:
    if isinstance(head, str):
        if head not in dict(model.named_modules(remove_duplicate=False)) | _tied_linears(model):
            raise ValueError(f"head is {head!r}, but the model has no module of that name.")
        return _tied_linears(model).get(head) or model.get_submodule(head)
    if any(each is head for each in _tied_linears(model).values()):
        return head
    if head is not None:
        if not isinstance(head, nn.Module):
            raise TypeError(f"head is a {type(head).__name__}, but must be a module or its name.")
        if not any(each is head for each in model.modules()):
            raise ValueError("head is not one of the model's modules.")
        return head
    for module in model.modules():  # wrappers such as DDP come first
        if isinstance(found := getattr(module, "get_output_embeddings", lambda: None)(), nn.Module):
            return found
    raise ValueError(
        f"{type(model).__name__} has no get_output_embeddings() that gives a head. Name the layer "
        "that makes the logits: fuse(model, head=model.output)."
    )


def fuse(model: Model, *, head: Any = None, strict: bool = False, **options: Any) -> Model:
    """Makes a model's head return deferred logits, so that its loss never builds them.

    The model is changed in place and returned. Its losses and gradients stay what they were.

    Args:
        head: The layer that makes the logits, or its name. By default, `get_output_embeddings()`.
        strict: Raise, rather than warn, where the logits have to be built after all.
        **options: ``memory_budget`` and ``backend``, as for `linear_cross_entropy`.

    Raises:
        TypeError: The head cannot be fused. The model is left as it was.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}, but must be a torch.nn.Module.")
    for name in options.keys() - {"memory_budget", "backend"}:
        raise TypeError(f"fuse has no option {name!r}. It takes memory_budget and backend.")
    settings = Settings(bool(strict), **options)
    checks.memory_budget(settings.memory_budget)
    backends.check_name(settings.backend)
    if is_tied_linear(head := _find_head(model, head)):
        layers, vars(head.linear)[_LENDER] = [head.linear], head.tied_module
    elif reason := next(filter(None, map(obstacle, layers := _output_layers(head))), None):
        raise TypeError(
            f"The head cannot be fused: {reason}. suregrad.LinearCrossEntropyLoss takes any head."
        )
    _install_hooks()
    for layer in layers:
        _swap(layer, settings)
    return model


def unfuse(model: Model) -> Model:
    """Undoes `fuse`, in place. A model that is not fused is left as it is."""
    for layer in (*model.modules(), *(each.linear for each in _tied_linears(model).values())):
        owner = vars(layer).get(_LENDER, layer)
        for unit in fsdp.owners_of([owner]) if vars(layer).pop(_SETTINGS, None) else ():
            unit.keep_gathered(False)
        if Fused in type(layer).__bases__:
            layer.__class__ = type(layer).__bases__[0]
            vars(layer).pop(_LENDER, None)
    return model
