"""Reads arguments by name, for families of operators that differ in their order and spelling."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from suregrad._core import torch_private
from suregrad.doctor.reference.rules import RULES, Arguments, Rule
from suregrad.doctor.reference.sampling import Key, Split, TensorAxes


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


def special_case(
    own: Signature, of: str, completed: Callable[[dict[str, Any]], dict[str, Any]]
) -> Rule:
    """The rule of a more general operator, whose other arguments `completed` adds to `own`'s."""
    [general], known = signatures(of), RULES[of]

    def in_general_order(args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        given = completed(own.bind(args, kwargs))
        return [given[name] for name in general.names]

    def in_own_order(split: Split) -> Split:
        axes = {general.names[place]: dims for place, dims in split.arguments.items()}
        barely_read = own.places(" ".join(general.names[place] for place in split.barely_read))
        return dataclasses.replace(split, arguments=own.keyed(axes), barely_read=barely_read)

    def splits(arguments: Arguments) -> list[Split]:
        assert known.splits is not None
        return list(map(in_own_order, known.splits(Arguments(in_general_order(*arguments), {}))))

    def formula(*args: Any, **kwargs: Any) -> Any:
        extras = {name: kwargs[name] for name in ("results", "wanted") if name in kwargs}
        return known.formula(*in_general_order(args, kwargs), **extras)

    return dataclasses.replace(known, formula=formula, splits=splits)
