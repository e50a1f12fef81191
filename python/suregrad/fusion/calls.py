"""A call of a torch function, kept so that it can be repeated on other tensors."""

import numbers
import operator
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import EllipsisType, NoneType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from suregrad._core import torch_private
from suregrad.losses.functional import DeferredLogits

_CONSTANTS = (
    *(numbers.Number, str, NoneType, EllipsisType, slice, range, torch.Size),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
)
_IN_PLACE = re.compile(r".*[^_]_|__setitem__|__i(add|sub|mul|\w*div|mod|pow|and|or|xor|.shift)__")
_MOST_COPIED = 1 << 20  # elements of a tensor that a recorded call reads


class StandsForTensor:
    """The base of what takes the place of deferred logits among a call's arguments."""


_TENSORS = Tensor, StandsForTensor


class Call(NamedTuple):
    function: Any
    args: Sequence[Any]
    kwargs: Mapping[str, Any]

    @property
    def name(self) -> str:
        """Without an operator's overload, and with a dot before an attribute."""
        name = str(getattr(self.function, "__name__", self.function))
        if name in ("__get__", "__set__"):
            return f".{self.function.__self__.__name__}"
        return name.partition(".")[0]

    @property
    def operator(self) -> str | None:
        """Such as "aten::mul", if the function is an operator of torch's dispatcher."""
        schema = torch_private.schema(self.function)
        return None if schema is None else str(schema.name)

    def writes(self) -> bool:
        """Whether it changes one of its arguments in place."""
        if schema := torch_private.schema(self.function):
            return any(x.alias_info and x.alias_info.is_write for x in schema.arguments)
        named_so = bool(_IN_PLACE.fullmatch(self.name))
        return named_so or bool(self.kwargs.get("inplace")) or self.kwargs.get("out") is not None

    def tensors(self) -> list[Any]:
        leaves = torch_private.leaves((self.args, self.kwargs))
        return [each for each in leaves if isinstance(each, _TENSORS)]

    def mapped(self, kind: Any, function: Callable[[Any], Any]) -> "Call":
        return Call(self.function, *torch_private.mapped(kind, function, (self.args, self.kwargs)))

    def run(self, tensors: Iterable[Tensor] | None = None) -> Any:
        """Calls the function, with `tensors` in the places of `self.tensors()` if given."""
        if tensors is None:
            return self.function(*self.args, **self.kwargs)
        given = iter(tensors)
        return self.mapped(_TENSORS, lambda _: next(given)).run()

    def with_input_first(self) -> "Call":
        """torch's functions also take their first argument by the name `input`."""
        if self.args or "input" not in self.kwargs:
            return self
        others = {name: x for name, x in self.kwargs.items() if name != "input"}
        return Call(self.function, [self.kwargs["input"]], others)

    def on(self, first: Tensor) -> Any:
        """Calls the function with another first argument."""
        return self.function(first, *self.args[1:], **self.kwargs)

    def has_argument(self, kind: type | tuple[type, ...]) -> bool:
        """Among those after the first."""
        return any(isinstance(x, kind) for x in torch_private.leaves((self.args[1:], self.kwargs)))

    def bind(self, *names: str) -> dict[str, Any] | None:
        """The arguments after the first, given their names in order. None if there are others."""
        rest = self.args[1:]
        if len(rest) > len(names) or not self.kwargs.keys() <= set(names[len(rest) :]):
            return None
        return {**dict(zip(names, rest, strict=False)), **self.kwargs}

    # ---- For ATen operators, which know the names of their parameters ----------------------------

    def named(self) -> dict[str, Any]:
        """All the arguments in order, with the defaults filled in."""
        parameters = torch_private.schema(self.function).arguments
        given = {x.name: value for x, value in zip(parameters, self.args, strict=False)}
        given.update(self.kwargs)
        return {x.name: given.get(x.name, x.default_value) for x in parameters}

    def changed(self, **changes: Any) -> "Call":
        """The call with other values for those of these arguments that the operator has."""
        parameters, named = torch_private.schema(self.function).arguments, self.named() | changes
        args = [named[x.name] for x in parameters if not x.kwarg_only]
        given = self.kwargs.keys() | changes.keys()
        kwargs = {x.name: named[x.name] for x in parameters if x.kwarg_only and x.name in given}
        return Call(self.function, args, kwargs)


def is_ordinary(tensor: Tensor) -> bool:
    """Whether a call on deferred logits can keep this real tensor, and read it in chunks."""
    dense = torch_private.has_only_values(tensor) and tensor.layout == torch.strided
    return dense and not tensor.is_nested and not tensor.is_meta


def can_record(call: Call) -> bool:
    return all(
        isinstance(each, (*_CONSTANTS, DeferredLogits))
        or (isinstance(each, Tensor) and is_ordinary(each))
        for each in torch_private.leaves((call.args, call.kwargs))
    )


def without_repeats(tensor: Tensor) -> Tensor:
    """An expanded tensor as it was before, with size 1 where its stride is 0."""
    if tensor.requires_grad or 0 not in tensor.stride():
        return tensor
    return tensor[tuple(slice(None) if stride else slice(1) for stride in tensor.stride())]


def _copy(argument: Any) -> Any:
    if isinstance(argument, slice):
        ends = argument.start, argument.stop, argument.step
        return slice(*(operator.index(x) if isinstance(x, Tensor) else x for x in ends))
    if isinstance(argument, DeferredLogits):
        return argument
    distinct = without_repeats(argument)
    if distinct.numel() > _MOST_COPIED and not argument.is_inference():
        return argument
    return argument.clone() if distinct is argument else distinct.clone().expand(argument.shape)


def with_copied_arguments(call: Call) -> Call:
    """The caller may overwrite a mask or a temperature before the call is computed.

    A large tensor is not copied. `Unchanged` raises if that is overwritten.
    """
    return call.mapped((Tensor, slice), _copy)


class Unchanged:
    """Real tensors that a recorded call reads, and how often each had been written by then."""

    def __init__(self, tensors: Iterable[Any] = ()) -> None:
        self._versions = [(x, torch_private.version(x)) for x in tensors if isinstance(x, Tensor)]

    def checked(self) -> list[Tensor]:
        for tensor, version in self._versions:
            if torch_private.version(tensor) != version:
                raise RuntimeError(
                    f"A tensor of shape {list(tensor.shape)} was changed in place after deferred "
                    "logits were computed from it, and they read it only now. Change a copy of it "
                    "instead."
                )
        return [tensor for tensor, _ in self._versions]
