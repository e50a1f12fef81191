"""Chooses the parts of a huge operation that are checked.

An `Axis` is a dimension along which results do not depend on each other, such as a softmax's rows.
Any of its positions can be checked alone. A sample has an axis's last positions, where vector
loops go wrong. Two samples are taken: a few whole rows, and a few columns of every row. The samples
of a call that has been repeated many times are thin: they have fewer such rows and columns.
"""

import functools
import math
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from suregrad.doctor.host import Array

LARGEST_PIECE = 1 << 24  # the most elements that a formula is given at once
_FEW = 6
_PRODUCTS_PER_ELEMENT = 32  # multiplications in a matrix product that take as long as one element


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
Shapes = Sequence[tuple[Sequence[int], TensorAxes]]  # of the tensors that a formula reads or gives
Counts = tuple[int, ...]  # of positions, for each axis


class Budget(NamedTuple):
    """How many elements the samples of one call may read."""

    elements: int
    lines: int  # or up to twice this, if that reaches every row, every column or the whole call
    piece: int  # those held in float64 at once
    in_place: int = sys.maxsize  # the most, if their results are held while the operation runs

    @property
    def is_thin(self) -> bool:
        return self.elements < self.lines

    def times(self, factor: int) -> "Budget":
        return self._replace(elements=self.elements * factor, lines=self.lines * factor)

    def at_most(self, count: int) -> "Budget":
        return self._replace(elements=min(self.elements, count), lines=min(self.lines, count))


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

    def axes(self) -> list[Axis]:
        listed = [*self.results.values(), *self.arguments.values()]
        return list({axis: None for dims in listed for axis in dims if axis and axis.size > 1})


def _aligned(dims: TensorAxes, ndim: int) -> TensorAxes:
    return ([None] * ndim + list(dims))[len(dims) :]


def select(array: Array, dims: TensorAxes, sample: Sample) -> Array:
    if not sample:
        return array
    ranges, scattered = [slice(None)] * array.ndim, {}
    for dim, axis in enumerate(_aligned(dims, array.ndim)):
        if axis is not None and axis in sample and axis.spans(array.shape[dim]):
            at, run = sample[axis], array.shape[dim] // axis.size
            if at[-1] - at[0] < len(at):
                ranges[dim] = slice(at[0] * run, (at[-1] + 1) * run)
            else:
                scattered[dim] = at if run == 1 else (at[:, None] * run + np.arange(run)).ravel()
    array = array[tuple(ranges)]
    # The dimension that keeps the least goes first, so that little is copied twice.
    for dim in sorted(scattered, key=lambda each: len(scattered[each]) / array.shape[each]):
        array = array[(*[slice(None)] * dim, scattered[dim])]
    return array


def position_in_whole(
    index: Sequence[Any], shape: Sequence[int], dims: TensorAxes, sample: Sample
) -> list[int]:
    whole = list(index)
    for dim, axis in enumerate(_aligned(dims, len(shape))):
        if axis is not None and axis in sample and axis.spans(shape[dim]):
            run = shape[dim] // axis.size
            whole[dim] = sample[axis][index[dim] // run] * run + index[dim] % run
    return [int(place) for place in whole]


def whole_shape(shape: Sequence[int], dims: TensorAxes, sample: Sample) -> tuple[int, ...]:
    """Of the tensor whose sample has this shape."""
    return tuple(
        size // len(sample[axis]) * axis.size if axis is not None and axis in sample else size
        for size, axis in zip(shape, _aligned(dims, len(shape)), strict=True)
    )


def product_work(axes: Sequence[Axis | None], terms: int) -> tuple[Sequence[Axis], int]:
    """For `Split.work`: the arithmetic of a matrix product with these result axes."""
    return [axis for axis in axes if axis is not None], terms // _PRODUCTS_PER_ELEMENT


class Cost(NamedTuple):
    """The elements that a sample reads, as a function of how many positions each axis gives.

    Axes go by their numbers here, so that calls with the same shapes have equal costs.
    """

    sizes: Counts
    terms: tuple[tuple[tuple[int, ...], int], ...]  # axes, and the elements at each position

    def of(self, counts: Sequence[int]) -> int:
        return sum(each * math.prod([counts[axis] for axis in axes]) for axes, each in self.terms)

    def with_count(self, counts: Sequence[int], axis: int, count: int) -> int:
        return self.of([*counts[:axis], count, *counts[axis + 1 :]])

    def most(self, axis: int, counts: Sequence[int], budget: int) -> int:
        """The most positions of `axis` that fit the budget, given the other axes' counts.

        Where the tensors without this axis use up the budget alone, it may take a quarter more.
        """
        fixed = self.with_count(counts, axis, 0)
        step, size = self.with_count(counts, axis, 1) - fixed, self.sizes[axis]
        return min(size, max(budget - fixed, min(fixed, budget) // 4) // step if step else size)


def _cost(split: Split, axes: Sequence[Axis], shapes: Shapes) -> Cost:
    terms = list(split.work)
    for shape, dims in shapes:
        pairs = zip(_aligned(dims, len(shape)), shape, strict=True)
        own = [axis for axis, length in pairs if axis is not None and axis.spans(length)]
        terms.append((own, math.prod(shape) // math.prod([axis.size for axis in own])))
    numbered = [(tuple(axes.index(x) for x in own if x in axes), each) for own, each in terms]
    return Cost(tuple(axis.size for axis in axes), tuple(numbered))


def _allot(cost: Cost, order: Sequence[int], lines: int, budget: Budget) -> Counts:
    """How many positions each axis gets: first two each, then a few, then the rest in `order`.

    The first `lines` axes are taken whole, if `budget.lines` allows it.
    """
    counts = [1] * len(order)

    def grow(wanted: float, room: int) -> None:
        for axis in order:
            counts[axis] = int(max(counts[axis], min(wanted, cost.most(axis, counts, room))))

    grow(2, (2 if budget.is_thin else 16) * budget.elements)
    grow(_FEW, 2 * budget.elements)
    for axis in order[:lines]:
        if cost.with_count(counts, axis, cost.sizes[axis]) <= 2 * budget.lines:
            counts[axis] = cost.sizes[axis]
    grow(math.inf, budget.elements)
    return tuple(counts)


class _Plan(NamedTuple):
    """One sample, in pieces that have `length` positions of the axis `cut`."""

    counts: Counts
    cut: int
    length: int
    size: int  # the elements of one piece


def _in_pieces(cost: Cost, counts: Counts, piece: int) -> _Plan:
    cut = min(range(len(counts)), key=lambda axis: cost.with_count(counts, axis, 1))
    room = max(piece, 2 * cost.with_count(counts, cut, 0))
    length = min(max(cost.most(cut, counts, room), 1), counts[cut])
    return _Plan(counts, cut, length, cost.with_count(counts, cut, length))


@functools.lru_cache(maxsize=4096)
def _plans(cost: Cost, budget: Budget) -> list[_Plan]:
    axes = list(range(len(cost.sizes)))
    if cost.of(cost.sizes) <= budget.lines:
        return [_in_pieces(cost, cost.sizes, budget.piece)]
    if len(axes) == 1:
        return [_in_pieces(cost, _allot(cost, axes, 0, budget), budget.piece)]
    half = budget._replace(elements=budget.elements // 2, lines=budget.lines // 2)
    whole_rows = _allot(cost, axes[::-1], 1, half)
    every_row = _allot(cost, [*axes[-2::-1], axes[-1]], len(axes) - 1, half)
    return [_in_pieces(cost, counts, budget.piece) for counts in (whole_rows, every_row)]


def _pick(size: int, count: int, thin: bool, generator: np.random.Generator) -> Array:
    if count == size:
        return np.arange(size)
    if thin and count <= 2:  # the ends alone would be the same at every call
        return np.array([generator.integers(size - count + 1), size - 1][:count])
    ends = [size - 1, 0, size - 2][: max(count - 1, min(count, 2))]
    inner = generator.choice(max(size - 3, 1), count - len(ends), replace=False) + 1
    return np.sort(np.concatenate([ends, inner]))


def samples(
    split: Split, shapes: Shapes, budget: Budget, generator: np.random.Generator
) -> Iterator[tuple[Sample, int]]:
    """Pieces that together keep to the budget, and about how many elements each of them reads."""
    whole = sum([math.prod(shape) for shape, _ in shapes])
    whole += sum([each * math.prod([axis.size for axis in own]) for own, each in split.work])
    if whole <= min(budget.lines, budget.piece) or not (axes := split.axes()):
        yield {}, whole
        return
    for plan in _plans(_cost(split, axes, shapes), budget):
        pairs = zip(axes, plan.counts, strict=True)
        sample = {x: _pick(x.size, count, budget.is_thin, generator) for x, count in pairs}
        cut = axes[plan.cut]
        for start in range(0, len(sample[cut]), plan.length):
            yield {**sample, cut: sample[cut][start : start + plan.length]}, plan.size
