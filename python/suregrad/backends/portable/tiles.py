"""What is done to a tile of logits between the matrix products, and how torch operations do it."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from suregrad.backends.interface import Problem
from suregrad.backends.portable.gradients import TileTerms
from suregrad.backends.portable.softmax import Activation, RunningStats, floor_, headroom

# On the CPU, an operation that mixes dtypes makes a float32 copy of this many values at a time.
_PIECE = 1 << 19


class Tile(NamedTuple):
    """The logits of a block of tokens and of some entries of the vocabulary."""

    values: Tensor  # [tokens, entries]: the products before the bias, or given logits
    labels: Tensor  # [tokens]
    entries: slice
    bias: Tensor | None  # [entries]
    classes: Tensor | None  # [entries]
    activation: Activation


class GradientTile(NamedTuple):
    """The functions give each row's sum, and are called only if it is needed."""

    values: Tensor  # [tokens, entries]
    exact: Callable[[], Tensor]  # before rounding
    rounded: Callable[[], Tensor]


class Scratch:
    """Named buffers the size of a tile, each allocated when it is first needed."""

    def __init__(self, like: Tensor, length: int) -> None:
        self._like, self._length = like, length
        self._buffers: dict[str, Tensor] = {}

    def take(self, name: str, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        if name not in self._buffers:
            self._buffers[name] = self._like.new_empty(self._length, dtype=dtype)
        return self._buffers[name][: shape[0] * shape[1]].view(*shape)

    def release(self) -> None:
        self._buffers.clear()


class TilePasses(Protocol):
    """Where a method takes an `out` of None, it writes to scratch."""

    # True if the passes never write a tile's values, take them in any dtype, and skip the rows of
    # negative labels. Otherwise they are given a float32 copy, which they overwrite.
    reads_in_place: bool

    def __init__(self, problem: Problem, scratch: Scratch) -> None: ...

    def summarize(self, tile: Tile, running: RunningStats) -> None:
        """Adds the tile to the running statistics."""

    def exponentiate(
        self, tile: Tile, running: RunningStats, out: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Summarizes, and gives exp(z - reference) * softcap_slope with 0 in the label's place.

        The second result is what each row's earlier exponentials must be multiplied by.
        """

    def differentiate(
        self, tile: Tile, terms: TileTerms, dtype: torch.dtype, out: Tensor | None
    ) -> GradientTile: ...

    @staticmethod
    def scale_rows(values: Tensor, factors: Tensor) -> None:
        """Multiplies a matrix, in place, by a column of factors or by a 0-d one."""


class _LabelPlaces:
    """Where the labels of a block's tokens lie in a tile."""

    def __init__(self, tile: Tile) -> None:
        offsets = tile.labels[:, None] - tile.entries.start
        # A label in another tile still gets a column, which is read and written back unchanged.
        self.columns = offsets % tile.values.shape[1]
        self.here = self.columns == offsets

    def replace(self, values: Tensor, new: Tensor | float) -> None:
        old = values.gather(1, self.columns)
        chosen = (
            torch.where(self.here, new, old)
            if isinstance(new, Tensor)
            else old.masked_fill(self.here, new)
        )
        values.scatter_(1, self.columns, chosen)


class TorchPasses:
    reads_in_place = False

    def __init__(self, problem: Problem, scratch: Scratch) -> None:
        self._problem, self._scratch = problem, scratch

    def _spare(self, name: str, like: Tensor) -> Tensor:
        return self._scratch.take(name, like.shape, like.dtype)

    def _slopes(self, tile: Tile) -> Tensor | None:
        return self._spare("slopes", tile.values) if self._problem.head.softcap else None

    @staticmethod
    def _products(tile: Tile) -> Tensor:
        return tile.values if tile.bias is None else tile.values.add_(tile.bias)

    def summarize(self, tile: Tile, running: RunningStats, slopes: Tensor | None = None) -> None:
        """Leaves exp(z - running.max) in the tile, with 0 in the label's place."""
        places, products = _LabelPlaces(tile), self._products(tile)
        found = products.gather(1, places.columns)
        running.label_product.copy_(torch.where(places.here, found, running.label_product))
        logits = tile.activation.apply(products, slopes)
        if running.wanted.argmax or running.wanted.smooth:
            self._add_top(logits, tile, running)
        places.replace(logits, -math.inf)
        new_max = torch.maximum(running.max, logits.amax(1, keepdim=True))
        gap = floor_(running.max - new_max)
        shrink = gap.exp()
        running.max.copy_(new_max)
        logits.sub_(new_max)
        if running.wanted.entropy:
            exponents = floor_(self._spare("spare", logits).copy_(logits))
            moment = exponents.mul_(logits.exp_()).sum(1, keepdim=True)
            running.moment.addcmul_(gap, running.sum_exp).mul_(shrink).add_(moment)
        else:
            logits.exp_()
        running.sum_exp.mul_(shrink).add_(logits.sum(1, keepdim=True))

    def _add_top(self, logits: Tensor, tile: Tile, running: RunningStats) -> None:
        top, column = logits.max(1, keepdim=True)
        first = tile.entries.start
        running.argmax = torch.where(top > running.top, column + first, running.argmax)
        top = torch.maximum(running.top, top)
        if running.wanted.smooth:
            gaps, classes = self._spare("spare", logits).copy_(logits).sub_(top), tile.classes
            if first:
                running.smooth.addcmul_(running.weight, running.top - top)
            running.smooth.add_(
                (gaps if classes is None else gaps.mul_(classes)).sum(1, keepdim=True)
            )
            running.weight.add_(logits.shape[1] if classes is None else classes.sum())
        running.top.copy_(top)

    def exponentiate(
        self, tile: Tile, running: RunningStats, out: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        slopes, dtype = self._slopes(tile), self._problem.operand_dtype
        self.summarize(tile, running, slopes)
        values = tile.values if slopes is None else tile.values.mul_(slopes)
        if dtype == values.dtype:
            # Nothing is rounded, so the reference may as well follow the maximum.
            shrink, gain, out = running.set_reference(running.max), None, values
        else:
            shrink = running.move_reference(headroom(dtype))
            gain = (running.max - running.reference).exp_()
            out = self._scratch.take("operand", values.shape, dtype) if out is None else out
            torch.mul(values, gain, out=out)
        if slopes is None:
            running.exact.copy_(running.sum_exp if gain is None else running.sum_exp * gain)
        else:
            added = values.sum(1, keepdim=True)
            running.exact.add_(added if gain is None else added * gain)
        if gain is None:
            running.rounded.copy_(running.exact)
        else:
            running.rounded.add_(out.sum(1, keepdim=True, dtype=values.dtype))
        return out, shrink

    def differentiate(
        self, tile: Tile, terms: TileTerms, dtype: torch.dtype, out: Tensor | None
    ) -> GradientTile:
        slopes = self._slopes(tile)
        # The label's exponential may overflow, but it is overwritten below.
        values = tile.activation.apply(self._products(tile), slopes).sub_(terms.offset)
        factor = terms.constant
        if terms.linear is not None:
            exponents = floor_(self._spare("spare", values).copy_(values))
            factor = exponents.mul_(terms.linear).add_(terms.constant)
        values.exp_().mul_(factor)
        if terms.smooth is not None and tile.classes is not None:
            values.addcmul_(terms.smooth, tile.classes, value=-1)
        elif terms.smooth is not None:
            values.sub_(terms.smooth)
        if slopes is not None:
            values.mul_(slopes)
        _LabelPlaces(tile).replace(values, terms.label_value)
        if out is None and dtype != values.dtype:
            out = self._scratch.take("operand", values.shape, dtype)
        rounded = values if out is None else out.copy_(values)
        return GradientTile(
            rounded,
            lambda: values.sum(1, keepdim=True),
            lambda: rounded.sum(1, keepdim=True, dtype=values.dtype),
        )

    @staticmethod
    def scale_rows(values: Tensor, factors: Tensor) -> None:
        # As a column, even one float32 factor makes torch multiply 16-bit values in float32.
        column = factors.expand(len(values), 1)
        copies = values.is_cpu and values.dtype != factors.dtype
        step = max(_PIECE // values.shape[1] if copies else len(values), 1)
        for rows, own in zip(values.split(step), column.split(step), strict=True):
            rows.mul_(own)
