"""What is done to a cell between its products and theirs, and how torch operations do it."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from suregrad.backends.interface import Problem, Wanted
from suregrad.backends.portable import plan
from suregrad.backends.portable.products import Block, CellGradients, Products
from suregrad.backends.portable.softmax import Targets, Totals, activate


class Cell(NamedTuple):
    """The products of a block of tokens and a tile of the vocabulary, before the bias."""

    values: Tensor
    block: Block
    entries: slice
    bias: Tensor | None
    classes: Tensor | None


class Scratch:
    """Cells of working memory, each allocated once."""

    def __init__(self, like: Tensor, length: int) -> None:
        self._like, self._length = like, length
        self._buffers: dict[str, Tensor] = {}

    def take(self, name: str, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        if name not in self._buffers:
            self._buffers[name] = self._like.new_empty(self._length, dtype=dtype)
        return self._buffers[name][: shape[0] * shape[1]].view(*shape)


class Cells(Protocol):
    writes_products: bool  # so kept ones have to be copied first
    may_wait: bool  # for the device

    @property
    def new_totals(self) -> Callable[[Tensor, torch.dtype, Wanted], Totals]: ...

    def __init__(self, problem: Problem, products: Products, scratch: Scratch) -> None: ...

    @staticmethod
    def buffers(problem: Problem, wanted: Wanted | None) -> int:
        """The cells of working memory for these statistics, or for any."""

    def summarize(self, cell: Cell, totals: Any) -> None: ...

    def differentiate(self, cell: Cell) -> CellGradients: ...


class TorchCells:
    writes_products, may_wait = True, False
    new_totals = Totals

    @staticmethod
    def buffers(problem: Problem, wanted: Wanted | None) -> int:
        if wanted is None:
            return plan.MOST_BUFFERS
        return 1 + bool(problem.softcap) + (wanted.entropy or wanted.smooth)

    def __init__(self, problem: Problem, products: Products, scratch: Scratch) -> None:
        self._problem, self._products, self._scratch = problem, products, scratch

    def _spare(self, name: str, cell: Cell, needed: bool) -> Tensor:
        """One that is not needed is empty."""
        values = cell.values
        return self._scratch.take(name, values.shape, values.dtype) if needed else values[:0]

    def _logits(self, cell: Cell, slopes: Tensor | None = None) -> Tensor:
        values = cell.values if cell.bias is None else cell.values.add_(cell.bias)
        return activate(values, self._problem, slopes)

    def summarize(self, cell: Cell, totals: Any) -> None:
        spare = self._spare("spare", cell, totals.wanted.entropy or totals.wanted.smooth)
        totals.add(self._logits(cell), cell.entries, cell.classes, spare)

    def differentiate(self, cell: Cell) -> CellGradients:
        block = cell.block
        slopes = self._spare("slopes", cell, True) if self._problem.softcap else None
        targets = Targets(block.labels, cell.entries)
        spare = self._spare("spare", cell, block.terms.linear is not None)
        wide = block.terms.differentiate(self._logits(cell, slopes), targets, cell.classes, spare)
        wide = wide if slopes is None else wide.mul_(slopes)
        if (unit := self._products.unit(block)) is not None:
            wide.mul_(unit)
        operand = wide.to(self._products.gradient_dtype)

        def lost() -> tuple[Tensor, Tensor]:
            taken = wide.gather(1, targets.columns) - operand.gather(1, targets.columns)
            return targets.columns[:, 0], taken * targets.here

        return CellGradients(
            operand,
            lambda: wide.sum(1, keepdim=True) / (1 if unit is None else unit),
            lambda: operand.sum(1, keepdim=True, dtype=wide.dtype),
            lost,
        )
