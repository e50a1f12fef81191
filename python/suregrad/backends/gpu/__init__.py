"""The `gpu` backend: the portable backend's loops and products, with rows.cu between them."""

from typing import Any

import torch
from torch import Tensor

from suregrad.backends.gpu import runtime
from suregrad.backends.interface import Problem, Wanted
from suregrad.backends.portable.cells import Cell, Scratch
from suregrad.backends.portable.products import CellGradients, Products
from suregrad.backends.portable.softmax import Totals

_DTYPES = torch.float32, torch.bfloat16, torch.float16  # in the order of rows.cu


class _Totals(Totals):
    """Its sums are the rows of one table, which the kernel updates."""

    def __init__(self, labels: Tensor, dtype: torch.dtype, wanted: Wanted) -> None:
        super().__init__(labels, dtype, wanted)
        names = "max", "mass", "moment", "top", "smooth", "weight", "target"
        self.table = torch.stack([getattr(self, name) for name in names])
        vars(self).update(zip(names, self.table, strict=True))


class KernelCells:
    writes_products, may_wait = False, True
    new_totals = _Totals

    @staticmethod
    def buffers(problem: Problem, wanted: Wanted | None) -> int:
        return 1

    def __init__(self, problem: Problem, products: Products, scratch: Scratch) -> None:
        self._problem, self._products, self._scratch = problem, products, scratch

    def _launch(self, name: str, cell: Cell, *own: runtime.Argument) -> None:
        problem, (rows, width) = self._problem, cell.values.shape
        vectors = (
            x if x is None else x.contiguous() for x in (cell.bias, cell.classes, cell.block.labels)
        )
        options = float(problem.logit_scale), float(problem.softcap)
        arguments = cell.values, *vectors, rows, width, cell.entries.start, *options, *own
        runtime.LAUNCHERS[cell.values.device.type](cell.values.device, name, rows, arguments)

    def summarize(self, cell: Cell, totals: Any) -> None:
        wanted = totals.wanted
        flags = wanted.entropy + 2 * (wanted.smooth or wanted.argmax)
        self._launch("summarize", cell, totals.table, totals.argmax, flags)

    def differentiate(self, cell: Cell) -> CellGradients:
        block, dtype = cell.block, self._products.gradient_dtype
        name = "values" if dtype == torch.float32 else "rounded"
        out = self._scratch.take(name, cell.values.shape, dtype)
        sums = cell.values.new_empty(3, len(out), 1)
        unit = self._products.unit(block)
        self._launch(
            "differentiate", cell, block.terms.table, unit, out, _DTYPES.index(dtype), sums
        )
        columns = (block.labels - cell.entries.start) % out.shape[1]
        return CellGradients(out, lambda: sums[0], lambda: sums[1], lambda: (columns, sums[2]))
