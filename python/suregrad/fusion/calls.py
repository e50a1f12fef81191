"""The table of torch functions that deferred logits can answer without being built."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.nn import functional as F

from suregrad.fusion.recipe import Recipe


class Call(NamedTuple):
    """A call without its first argument, the logits. Other deferred logits appear as recipes."""

    function: Callable[..., Any]
    args: Sequence[Any]
    kwargs: Mapping[str, Any]

    def on(self, logits: Tensor) -> Any:
        return self.function(logits, *self.args, **self.kwargs)

    def named(self, *names: str) -> dict[str, Any] | None:
        """The arguments by name, or None if there is any other."""
        if len(self.args) > len(names) or not self.kwargs.keys() <= set(names[len(self.args) :]):
            return None
        return {**dict(zip(names, self.args, strict=False)), **self.kwargs}


# A handler returns recipes or real tensors, or None to have the logits built after all.
Handler = TypeVar("Handler", bound=Callable[[Recipe, Call], Any])
HANDLERS: dict[Any, Callable[[Recipe, Call], Any]] = {}


def functions(names: str) -> list[Any]:
    """The methods, properties and functions of these names."""
    found: list[Any] = [
        getattr(owner, name, None) for name in names.split() for owner in (Tensor, torch, F)
    ]
    getters = [each.__get__ for each in found if inspect.isgetsetdescriptor(each)]
    return [*getters, *(each for each in found if callable(each) and not isinstance(each, type))]


def handles(names: str) -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        HANDLERS.update(dict.fromkeys(functions(names), handler))
        return handler

    return register


def is_vocabulary(recipe: Recipe, dim: Any) -> bool:
    dim = dim[0] if isinstance(dim, (list, tuple)) and len(dim) == 1 else dim
    return type(dim) is int and dim in (recipe.axis, recipe.axis - recipe.twin.ndim)


def blank(recipe: Recipe, *shape: int) -> Tensor:
    """A tensor with no element, on which to ask torch's rules for dtypes, devices and autocast."""
    return torch.empty(shape or (0,), dtype=recipe.twin.dtype, device=recipe.rows.device)
