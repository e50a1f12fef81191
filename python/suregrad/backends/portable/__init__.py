"""The `portable` backend: the plainest torch operations, on any device, with gradients by hand.

It needs no float64, never calls nll_loss or log_softmax, and never waits for the device.
"""

import torch
from torch import Tensor

from suregrad.backends.interface import Coefficients, Gradients, Problem, Stats, Wanted
from suregrad.backends.portable import plan, sweep
from suregrad.backends.portable.cells import Cells, TorchCells
from suregrad.backends.portable.softmax import Record


class PortableBackend:
    def __init__(self, cells: type[Cells] = TorchCells) -> None:
        self._cells = cells

    def stats_dtype(self, input_dtype: torch.dtype) -> torch.dtype:
        return torch.promote_types(input_dtype, torch.float32)

    def saved_layout(
        self, input: Tensor, tokens: int, kept_logits: int, memory_budget: int
    ) -> tuple[int, torch.dtype]:
        dtype = self.stats_dtype(input.dtype)
        kept = plan.kept_length(kept_logits, dtype.itemsize, memory_budget, input.device)
        return plan.kept_start(tokens, len(Record._fields)) + kept, dtype

    def forward(self, problem: Problem, wanted: Wanted, saved: Tensor | None) -> Stats:
        return sweep.forward(self._cells, problem, wanted, saved)

    def backward(
        self, problem: Problem, saved: Tensor, coefficients: Coefficients, gradients: Gradients
    ) -> None:
        sweep.backward(self._cells, problem, saved, coefficients, gradients)

    def forward_backward(
        self, problem: Problem, wanted: Wanted, coefficients: Coefficients, gradients: Gradients
    ) -> Stats:
        return sweep.forward_backward(self._cells, problem, wanted, coefficients, gradients)
