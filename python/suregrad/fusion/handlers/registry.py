"""The table from torch functions to their handlers.

A handler takes the first argument's `Expression` and the call, in which all deferred logits are
expressions. It returns what the function would, with expressions for tensors that stay deferred. It
returns None to decline.
"""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.nn import functional as F

from suregrad.fusion.calls import Call
from suregrad.fusion.expression import Expression

Handler = TypeVar("Handler", bound=Callable[[Expression, Call], Any])


class Written(NamedTuple):
    """A handler's result for a call that writes to its first argument."""

    expression: Expression  # of that argument afterwards


class _Entry(NamedTuple):
    handler: Callable[[Expression, Call], Any]
    takes_column: bool


_entries: dict[Any, list[_Entry]] = {}


def functions(names: str) -> set[Any]:
    """What `__torch_function__` receives for these names of `Tensor`, `torch` and `F`."""
    found: list[Any] = [
        getattr(owner, name, None) for name in names.split() for owner in (Tensor, torch, F)
    ]
    getters = [each.__get__ for each in found if inspect.isgetsetdescriptor(each)]
    return {*getters, *(each for each in found if callable(each) and not isinstance(each, type))}


def handles(
    names: str = "", *, aten: str = "", column: bool = False
) -> Callable[[Handler], Handler]:
    """Registers a handler. Names are separated by spaces.

    Args:
        names: Functions and methods of torch.
        aten: The operators that other functions are traced down to.
        column: It also takes a view of a single column, which has no `vocab_dim`.
    """

    def register(handler: Handler) -> Handler:
        for key in (*functions(names), *(f"aten::{name}" for name in aten.split())):
            _entries.setdefault(key, []).append(_Entry(handler, column))
        return handler

    return register


def _entries_of(call: Call) -> list[_Entry]:
    return _entries.get(call.operator or call.function, [])


def has_handler(call: Call) -> bool:
    return bool(_entries_of(call))


def run_handlers(call: Call) -> Any:
    """The result of the first handler that takes the call, or None."""
    if call.args and isinstance(expr := call.args[0], Expression):
        columns = any(isinstance(x, Expression) and x.row_dim is None for x in call.tensors())
        for handler, takes_column in _entries_of(call):
            if (takes_column or not columns) and (result := handler(expr, call)) is not None:
                return result
    return None


def is_vocab_dim(expr: Expression, dim: Any) -> bool:
    """Whether a `dim` argument names the vocabulary's dimension and no other."""
    if isinstance(dim, (list, tuple)) and len(dim) == 1:
        (dim,) = dim
    return type(dim) is int and dim in (expr.vocab_dim, expr.vocab_dim - expr.meta.ndim)


def on_metas(call: Call) -> Any:
    """The call's results as meta tensors.

    None if torch refuses the call. It then runs on the real logits, and raises torch's own error.
    """

    def meta_of(tensor: Any) -> Tensor:
        if isinstance(tensor, Expression):
            return tensor.meta
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")

    try:
        return call.run(map(meta_of, call.tensors()))
    except (RuntimeError, TypeError, IndexError, ValueError, AssertionError):
        return None
