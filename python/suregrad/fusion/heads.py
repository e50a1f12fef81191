"""`fuse` and `unfuse`: they find a model's head, and the linear layers that make its logits."""

import functools
from typing import Any, TypeVar

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from suregrad import backends, torch_private
from suregrad.fusion import layers, source
from suregrad.fusion.source import Settings
from suregrad.losses import checks
from suregrad.losses.heads import is_tied_linear, obstacle

Model = TypeVar("Model", bound=nn.Module)


def _output_layers(head: nn.Module) -> list[nn.Module]:
    """Those that write to the vocabulary: the head itself, or its base layer and its adapters."""
    found = [
        each
        for each in head.modules()
        if isinstance(getattr(each, "out_features", None), int)
        and not any(isinstance(inner, nn.Linear) for inner in list(each.modules())[1:])
    ]
    vocab = getattr(head, "out_features", found[-1].out_features if found else None)
    return [each for each in found if each.out_features == vocab] or [head]


def _fusible_layers(head: nn.Module) -> list[nn.Module]:
    outputs = _output_layers(head)
    if reason := next(filter(None, map(obstacle, outputs)), None):
        raise TypeError(
            f"The head cannot be fused: {reason}. suregrad.LinearCrossEntropyLoss takes any head."
        )
    return outputs


def _follow_replacement(parent: nn.Module, name: str, new: nn.Module | None) -> None:
    """A head that takes a fused one's place, after a resize or under PEFT, is fused too."""
    old = torch_private.child(parent, name)
    # Only a head that is a layer or wraps one: not each module on the way up to the model.
    if old is None or new is None or not hasattr(old, "out_features"):
        return
    settings = next(filter(None, map(layers.settings_of, old.modules())), None)
    if settings is not None and not any(map(obstacle, outputs := _output_layers(new))):
        for layer in outputs:
            layers.swap(layer, settings)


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
    if unknown := options.keys() - {"memory_budget", "backend"}:
        raise TypeError(f"fuse has no option {min(unknown)!r}. It takes memory_budget and backend.")
    settings = Settings(bool(strict), **options)
    checks.memory_budget(settings.memory_budget)
    backends.check_name(settings.backend)
    head = _find_head(model, head)
    if is_tied_linear(head):
        layers.swap(head.linear, settings, lender=head.tied_module)
    else:
        for layer in _fusible_layers(head):
            layers.swap(layer, settings)
    _install_hooks()
    return model


def unfuse(model: Model) -> Model:
    """Undoes `fuse`, in place. A model that is not fused is left as it is."""
    for layer in (*model.modules(), *(each.linear for each in _tied_linears(model).values())):
        layers.restore(layer)
    return model
