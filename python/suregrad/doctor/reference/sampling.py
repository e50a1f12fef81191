"""Chooses the parts of a huge operation that are checked.

An `Axis` is a dimension along which results do not depend on each other, such as a softmax's rows.
Any of its positions can be checked alone. A sample always has an axis's last positions, where
vector loops go wrong. Two samples are taken: a few whole rows, and a few columns of every row.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from suregrad.doctor.host import Array

_FEW = 6
_PIECE = 1 << 18  # elements that are held in float64 at once, which keeps them in the cache


@dataclass(frozen=True, eq=False)
class Axis:
    """An independent dimension, which several of a call's tensors may share.

    A tensor's dimension may be a multiple of `size`. Each position then stands for several
    neighbouring elements, as one key head stands for a group of query heads.
    """

    size: int

    def spans(self, length: int) -> bool:
        return self.size > 1 and length >= self.size


TensorAxes = Sequence[Axis | None]  # one for each of a tensor's last dimensions; None is kept whole
Sample = dict[Axis, Array]  # the chosen positions; an axis that is absent is taken whole
Key = int | str  # an argument's position or keyword


@dataclass(frozen=True)
class Split:
    """One way to sample a call: the axes of its arguments and of some of its results.

    A backward operation has several, because each gradient is independent along other axes.
    """

    arguments: Mapping[Any, TensorAxes]  # by Key
    results: Mapping[int, TensorAxes]
    # Temporaries that outweigh the arguments: their axes, and their elements at each position.
    work: Sequence[tuple[Sequence[Axis], int]] = ()
    # Axes whose positions the formula needs, by the name of its keyword.
    positions: dict[str, Axis] = field(default_factory=dict)
    barely_read: Sequence[int] = ()  # further arguments that the formula never holds in float64
    bounded: bool = False  # the formula limits its own time and memory


def _aligned(dims: TensorAxes, ndim: int) -> TensorAxes:
    return ([None] * ndim + list(dims))[len(dims) :]


def select(array: Array, dims: TensorAxes, sample: Sample) -> Array:
    if not sample:
        return array
    chosen = {}
    for dim, axis in enumerate(_aligned(dims, array.ndim)):
        if axis is not None and axis in sample and axis.spans(array.shape[dim]):
            run = array.shape[dim] // axis.size
            chosen[dim] = (sample[axis][:, None] * run + np.arange(run)).reshape(-1)
    ranges = {d: slice(at[0], at[-1] + 1) for d, at in chosen.items() if at[-1] - at[0] < len(at)}
    array = array[tuple(ranges.get(dim, slice(None)) for dim in range(array.ndim))]
    scattered = [dim for dim in chosen if dim not in ranges]
    if not scattered:
        return array
    front = range(len(scattered))
    taken = np.moveaxis(array, scattered, front)[np.ix_(*(chosen[dim] for dim in scattered))]
    return np.moveaxis(taken, front, scattered)


def position_in_whole(
    index: Sequence[Any], shape: Sequence[int], dims: TensorAxes, sample: Sample
) -> list[int]:
    whole = list(index)
    for dim, axis in enumerate(_aligned(dims, len(shape))):
        if axis is not None and axis in sample and axis.spans(shape[dim]):
            run = shape[dim] // axis.size
            whole[dim] = sample[axis][index[dim] // run] * run + index[dim] % run
    return [int(place) for place in whole]


class Cost:
    """The elements that a sample reads, as a function of how many positions each axis gives."""

    def __init__(self, split: Split, shapes: Sequence[tuple[Sequence[int], TensorAxes]]) -> None:
        self._terms = list(split.work)
        for shape, dims in shapes:
            pairs = zip(_aligned(dims, len(shape)), shape, strict=True)
            axes = [axis for axis, length in pairs if axis is not None and axis.spans(length)]
            self._terms.append((axes, math.prod(shape) // math.prod(axis.size for axis in axes)))
        listed = [*split.results.values(), *split.arguments.values()]
        self.axes = list({a: None for dims in listed for a in dims if a and a.size > 1})

    def of(self, counts: dict[Axis, int]) -> int:
        return sum(
            each * math.prod(counts.get(axis, axis.size) for axis in axes)
            for axes, each in self._terms
        )

    def most(self, axis: Axis, counts: dict[Axis, int], budget: int) -> int:
        """The most positions of `axis` that fit the budget, given the other axes' counts.

        Where the tensors without this axis use up the budget alone, it may take a quarter more.
        """
        fixed = self.of({**counts, axis: 0})
        step = self.of({**counts, axis: 1}) - fixed
        return min(
            axis.size, max(budget - fixed, min(fixed, budget) // 4) // step if step else axis.size
        )


def _allot(cost: Cost, order: Sequence[Axis], budget: int) -> dict[Axis, int]:
    """How many positions each axis gets: first two each, then a few, then the rest in `order`."""
    counts = dict.fromkeys(order, 1)
    for wanted, room in ((2, 16 * budget), (_FEW, 2 * budget), (math.inf, budget)):
        for axis in order:
            counts[axis] = int(max(counts[axis], min(wanted, cost.most(axis, counts, room))))
    return counts


def _pick(size: int, count: int, generator: np.random.Generator) -> Array:
    if count == size:
        return np.arange(size)
    ends = [size - 1, 0, size - 2][: max(count - 1, min(count, 2))]
    inner = generator.choice(max(size - 3, 1), count - len(ends), replace=False) + 1
    return np.sort(np.concatenate([ends, inner]))


def _pieces(cost: Cost, sample: Sample) -> Iterator[Sample]:
    counts = {axis: len(positions) for axis, positions in sample.items()}
    axis = min(sample, key=lambda each: cost.of({**counts, each: 1}))
    length = max(cost.most(axis, counts, max(_PIECE, 2 * cost.of({**counts, axis: 0}))), 1)
    for start in range(0, counts[axis], length):
        yield {**sample, axis: sample[axis][start : start + length]}


def samples(cost: Cost, budget: int, generator: np.random.Generator) -> Iterator[Sample]:
    """Pieces that together read about `budget` elements, or everything if that is less."""
    whole, axes = cost.of({}), cost.axes
    if not axes or whole <= min(budget, _PIECE):
        yield {}
        return
    if whole <= budget or len(axes) == 1:
        orders = [axes]
    else:
        orders = [axes[::-1], [*axes[-2::-1], axes[-1]]]
    for order in orders:
        counts = _allot(cost, order, budget // len(orders))
        yield from _pieces(cost, {axis: _pick(axis.size, counts[axis], generator) for axis in axes})
