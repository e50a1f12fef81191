"""Reads arguments by name, for families of operators that differ in their order and spelling."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from suregrad._core import torch_private
from suregrad.doctor.reference.sampling import Key, TensorAxes


class Signature(NamedTuple):
    name: str
    names: Sequence[str]  # of the arguments
    defaults: Mapping[str, Any]
    synonyms: Mapping[str, str]

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        keywords = {self.synonyms.get(name, name): each for name, each in kwargs.items()}
        return {**self.defaults, **dict(zip(self.names, args, strict=False)), **keywords}

    def places(self, names: str) -> list[int]:
        """The positions of those arguments that the operator has."""
        return [self.names.index(name) for name in names.split() if name in self.names]

    def keyed(self, axes: Mapping[str, TensorAxes]) -> dict[Key, TensorAxes]:
        """For `Split.arguments`."""
        found: dict[Key, TensorAxes] = dict(axes.items())
        found.update({self.names.index(name): axes[name] for name in axes if name in self.names})
        return found


def signatures(operators: str, **synonyms: str) -> Iterator[Signature]:
    """Of the operators that this version of torch has. `synonyms` renames their arguments."""
    for operator in operators.split():
        if hasattr(torch.ops.aten, operator):
            schema = torch_private.schema(getattr(torch.ops.aten, operator).default)
            named = {synonyms.get(each.name, each.name): each for each in schema.arguments}
            defaults = {name: x.default_value for name, x in named.items() if x.has_default_value()}
            yield Signature(operator, list(named), defaults, synonyms)
