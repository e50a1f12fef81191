"""The table of formulas, and the common ways to split an operation for sampling."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np
from torch import Tensor

from suregrad.doctor.reference.sampling import Axis, Key, Split, TensorAxes
from suregrad.doctor.reference.values import axes_of

Formula = TypeVar("Formula", bound=Callable[..., Any])


class Unverifiable(Exception):
    """The call cannot be checked. The message says why."""


class Refuted(Exception):
    """No single result is the right one, but this one is wrong.

    Random numbers and factorizations are judged so. The message completes "The operation ...".
    """


class Arguments(NamedTuple):
    args: Sequence[Any]
    kwargs: Mapping[str, Any]

    def get(self, position: int, name: str = "", default: Any = None) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, default)

    def items(self) -> Iterator[tuple[Key, Any]]:
        yield from enumerate(self.args)
        yield from self.kwargs.items()

    def tensors(self) -> Iterator[tuple[Key, Tensor]]:
        for key, argument in self.items():
            for each in argument if isinstance(argument, (list, tuple)) else (argument,):
                if isinstance(each, Tensor):
                    yield key, each

    def mapped(self, change: Callable[[Key, Tensor], Any]) -> "Arguments":
        def each(key: Key, argument: Any) -> Any:
            if isinstance(argument, (list, tuple)):
                return [each(key, item) for item in argument]
            return change(key, argument) if isinstance(argument, Tensor) else argument

        return Arguments(
            [each(*item) for item in enumerate(self.args)],
            {name: each(name, argument) for name, argument in self.kwargs.items()},
        )


Splitter = Callable[[Arguments], Sequence[Split]]


@dataclass(frozen=True)
class Rule:
    """How to check an operation.

    The formula takes the operation's arguments, with a `Value` for each tensor. It returns a Value,
    a sequence of them, or a dict by result number, with None for what it does not define.
    """

    formula: Callable[..., Any]
    splits: Splitter | None = None  # None: it is checked whole, or not at all
    sees_results: bool = False  # it takes the kernel's own `results`, to follow its choices
    results_optional: bool = False  # in a decomposition, where no kernel ran, those may be None
    fills: bool = False  # the formula gives one number for the whole result
    knows_wanted: bool = False  # the keyword `wanted` holds the result numbers to compute
    writes: Sequence[int] = ()  # arguments that change, though the schema may not say so
    barely_read: Sequence[int] = ()  # arguments of which the formula reads little
    product: str = ""  # "matmul", "conv", "rnn" or "any": whose TF32 setting applies
    speed: int = 1  # how many times faster than usual it is, and so how much more is sampled
    takes_complex: bool = False  # it holds for complex tensors too


RULES: dict[str, Rule] = {}


def rule(
    names: str, splits: Splitter | None = None, **options: Any
) -> Callable[[Formula], Formula]:
    """Registers a formula under names such as "add" or "max.dim", which cover "add_" too."""

    def register(formula: Formula) -> Formula:
        RULES.update(dict.fromkeys(names.split(), Rule(formula, splits, **options)))
        return formula

    return register


def written(position: int) -> int:
    """The result number that stands for an argument after the call."""
    return -1 - position


def axes_for(shape: Sequence[int], whole: Sequence[int] = ()) -> list[Axis | None]:
    return [None if dim in whole else Axis(size) for dim, size in enumerate(shape)]


def alike(given: Arguments, dims: TensorAxes, results: int = 2) -> list[Split]:
    """The split of an operation whose arguments and results all have these axes."""
    arguments = {key: dims for key, _ in given.tensors()}
    numbers = [*range(results), *(written(key) for key in arguments if isinstance(key, int))]
    return [Split(arguments, dict.fromkeys(numbers, dims))]


def elementwise(given: Arguments) -> list[Split]:
    shape = np.broadcast_shapes(*(tuple(tensor.shape) for _, tensor in given.tensors()))
    return alike(given, axes_for(shape))


def costly(elements: int) -> Splitter:
    """For an elementwise formula that takes as long for one position as for so many elements."""

    def splits(given: Arguments) -> list[Split]:
        (split,) = elementwise(given)
        return [Split(split.arguments, split.results, [(split.axes(), elements)])]

    return splits


def planes(dims: int) -> Splitter:
    """For an operation that mixes elements only in the last dimensions of all its tensors."""

    def splits(given: Arguments) -> list[Split]:
        return alike(given, [*axes_for(given.args[0].shape[:-dims]), *[None] * dims])

    return splits


def along(position: int, default: int | None = None) -> Splitter:
    """For an operation that mixes elements only along the dimensions in one of its arguments."""

    def splits(given: Arguments) -> list[Split]:
        tensors = [tensor for _, tensor in given.tensors() if tensor.ndim]
        if not tensors or any(tensor.ndim != tensors[0].ndim for tensor in tensors):
            return []
        shapes = zip(*(tensor.shape for tensor in tensors), strict=True)
        unequal = [dim for dim, sizes in enumerate(shapes) if len(set(sizes)) > 1]
        mixed = axes_of(tensors[0], given.get(position, "dim", default))
        return alike(given, axes_for(tensors[0].shape, (*mixed, *unequal)))

    return splits


def reducing(position: int) -> Splitter:
    """For a reduction whose `dim` argument is followed by `keepdim`."""

    def splits(given: Arguments) -> list[Split]:
        x = given.args[0]
        dims = axes_for(x.shape, axes_of(x, given.get(position, "dim")))
        keep = given.get(position + 1, "keepdim", False)
        kept = dims if keep else [axis for axis in dims if axis is not None]
        return [Split({0: dims}, {0: kept, 1: kept})]

    return splits
