"""Finds a model's head, and the modules in it that make the logits."""

from inspect import ismethod
from types import CellType
from typing import Any

import torch
from torch import Tensor, nn

from suregrad.distributed import fsdp1
from suregrad.losses.head_parts import held, own_attributes
from suregrad.losses.heads import is_tied_linear


def _width(module: nn.Module) -> int | None:
    """Of a linear layer's output, as torch, PEFT or GPT-2's `Conv1D` states it."""
    widths = (getattr(module, name, None) for name in ("out_features", "nf"))
    return next((each for each in widths if isinstance(each, int)), None)


def vocab_of(head: nn.Module) -> int | None:
    """None if the head does not show it."""
    weight, bias = getattr(head, "weight", None), getattr(head, "bias", None)
    is_matrix = isinstance(weight, Tensor) and weight.ndim == 2
    if isinstance(head, nn.Linear) and is_matrix and head.weight.shape[1] == head.in_features:
        return len(head.weight)  # a resize may leave `out_features` as it was
    if width := _width(head):
        return width
    if isinstance(bias, Tensor) and bias.ndim == 1:
        return getattr(bias, "ds_numel", len(bias))  # ZeRO-3 empties it between calls
    return next(filter(None, map(_width, reversed(list(head.modules())))), None)


def wrapped_forward(module: nn.Module) -> CellType | None:
    """Where the forward that transformers' tensor parallelism gives a module keeps its own."""
    outer = vars(module).get("forward")
    if not str(getattr(outer, "__module__", "")).startswith("transformers."):
        return None
    cells = (x for x in getattr(outer, "__closure__", None) or () if ismethod(x.cell_contents))
    return next((x for x in cells if x.cell_contents.__func__ is type(module).forward), None)


def has_other_forward(module: nn.Module) -> bool:
    """Whether it has been given a forward that would not follow a change of its class."""
    is_wrapped = "_old_forward" in vars(module) or wrapped_forward(module) is not None
    return "forward" in vars(module) and not is_wrapped


def refusal(module: nn.Module) -> str | None:
    """Why a module's logits can never be deferred, or None."""
    name = type(module).__name__
    if isinstance(module, torch.jit.ScriptModule):
        return "it is compiled by TorchScript"
    if has_other_forward(module):
        return "its forward has been replaced"
    if any(type(each).__module__.startswith("torch.ao.nn.quantized") for each in module.modules()):
        return f"{name} is quantised by torch.ao, which rounds all tokens together"
    referred = (x for value in own_attributes(module).values() for x in held(value))
    if not [*module.parameters(), *module.buffers(), *referred] and not fsdp1.manages(module):
        return f"{name} is not a torch.nn.Linear, and has no weight"
    return None


def layers_of(head: nn.Module) -> list[nn.Module]:
    """The head, and its innermost layers that are as wide as the vocabulary.

    A list of heads has no forward, and is never called itself. Those that are refused are left out.
    """
    vocab = vocab_of(head)
    inner = [
        each
        for each in head.modules()
        if vocab and _width(each) == vocab and not any(map(_width, list(each.modules())[1:]))
    ]
    is_called = type(head).forward is not nn.Module.forward
    return [x for x in dict.fromkeys([head] * is_called + inner) if refusal(x) is None]


def candidates(model: nn.Module) -> dict[str, Any]:
    """The model's modules by name, and torchtune's `TiedLinear` heads, which are not modules."""
    modules = dict(model.named_modules(remove_duplicate=False))
    return modules | {
        f"{prefix}.{name}".lstrip("."): value
        for prefix, module in modules.items()
        for name, value in vars(module).items()
        if is_tied_linear(value)
    }


def _as_wide_as_vocabulary(model: Any, found: nn.Module) -> nn.Module:
    """Some models name a layer inside their head, which is not the one that makes the logits."""
    vocab = getattr(getattr(model, "config", None), "vocab_size", None)
    if vocab_of(found) != vocab and _width(found) == getattr(found, "in_features", None):
        for outer in reversed(list(model.modules())):
            if (
                vocab
                and found in outer.modules()
                and vocab_of(outer) == vocab
                and outer is not model
            ):
                return outer  # type: ignore[no-any-return]
    return found


def states_no_head(model: Any) -> bool:
    """As an encoder or a classifier from transformers does."""
    asked = [
        x.get_output_embeddings() for x in model.modules() if hasattr(x, "get_output_embeddings")
    ]
    return bool(asked) and not any(each is not None for each in asked)


def find(model: nn.Module, head: Any) -> Any:
    """`head` is as `fuse` was given it."""
    named = candidates(model)
    if isinstance(head, str):
        if head not in named:
            raise ValueError(f"head is {head!r}, but the model has no module of that name.")
        return named[head]
    if any(each is head for each in named.values()):
        return head
    if isinstance(head, nn.Module):
        raise ValueError("head is not one of the model's modules.")
    if head is not None:
        raise TypeError(f"head is a {type(head).__name__}, but must be a module or its name.")
    for module in model.modules():  # the model may be inside a wrapper such as DDP
        if isinstance(found := getattr(module, "get_output_embeddings", lambda: None)(), nn.Module):
            return _as_wide_as_vocabulary(module, found)
    raise ValueError(
        f"{type(model).__name__} has no get_output_embeddings() that gives a head. Name the layer "
        "that makes the logits: fuse(model, head=model.output)."
    )
