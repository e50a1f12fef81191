"""Finds the layers that a head computes with, whether it is a module or a function."""

import collections
import contextlib
import functools
import inspect
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from suregrad._core import torch_private
from suregrad._core.bytecode import chains_in, part_of
from suregrad.distributed import fsdp

_MODULE_TABLES = frozenset(vars(nn.Module()))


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


def _captured(function: Any) -> dict[str, Any]:
    found = {}
    if inspect.isfunction(function):
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        for name, cell in cells:
            with contextlib.suppress(ValueError):  # the variable has no value yet
                found[name] = cell.cell_contents
    return found


def _unbound(function: Any) -> tuple[Any, Mapping[str, Any]]:
    """The plain function behind a method or a partial, or None, and the variables that it knows."""
    given: tuple[Any, ...] = ()
    keywords: dict[str, Any] = {}
    if isinstance(function, functools.partial):
        function, given, keywords = function.func, function.args, function.keywords
    if inspect.ismethod(function):
        function, given = function.__func__, (function.__self__, *given)
    if not inspect.isfunction(function):
        return None, {}
    parameters = inspect.signature(function, follow_wrapped=False).parameters
    own = {name: x.default for name, x in parameters.items()}
    own.update(zip(parameters, given, strict=False), **keywords)
    return function, collections.ChainMap(own, _captured(function), function.__globals__)


def _named_by(function: Any, depth: int = 3) -> Iterator[nn.Module]:
    """The modules that a function calls or takes a weight from, as in `model.output(x)`."""
    function, variables = _unbound(function)
    for first, *path in chains_in(function.__code__) if function and depth else ():
        holder = variables.get(first)
        for name in path:
            if isinstance(holder, nn.Module):
                if name in dict(holder.named_parameters(recurse=False)) and _is_leaf(holder):
                    yield holder
                method: Any = getattr(type(holder), name, None)
                if inspect.isfunction(method) and not hasattr(nn.Module, name):
                    yield from _named_by(functools.partial(method, holder), depth - 1)
            holder = part_of(holder, name)
        if isinstance(holder, nn.Module):
            yield holder


def _is_leaf(module: nn.Module) -> bool:
    return next(module.children(), None) is None


def _may_be_part(module: nn.Module) -> bool:
    """False for a whole model, and for a module that needs its own hooks to set FSDP up."""
    is_model = any(isinstance(x, nn.Embedding) for x in module.modules())
    return _is_leaf(module) or not (is_model or any(not x.has_run for x in fsdp.units_in(module)))


class HeadParts(nn.Module):
    """A module whose children are all the layers that a head computes with.

    Those are the head itself, and any layer that it refers to without registering it, such as the
    embedding that a tied head reads. `functional_call` can then replace all of their parameters.
    """

    def __init__(self, head: Any) -> None:
        super().__init__()
        is_module = isinstance(head, nn.Module)
        owners = list(head.modules()) if is_module else [head]
        values = [x for owner in owners for x in own_attributes(owner).values()]
        values += _captured(head).values()
        found = (x for value in values for x in held(value) if isinstance(x, nn.Module))
        called = [head] if is_module else filter(_may_be_part, _named_by(head))
        self.parts = nn.ModuleList(dict.fromkeys([*called, *filter(_is_leaf, found)]))
        self.call = torch_private.uncompiled_call(head) if is_module else head

    def forward(self, hidden: Tensor, context: contextlib.AbstractContextManager[Any]) -> Any:
        with context:
            return self.call(hidden)
