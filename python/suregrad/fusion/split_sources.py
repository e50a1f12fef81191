"""The sources of a tensor-parallel head's logits: this rank's rows of the weight, or all."""

import sys
from collections.abc import Sequence
from types import FrameType

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from suregrad._core import torch_private
from suregrad.distributed import dtensor
from suregrad.fusion.head_call import Operands
from suregrad.fusion.record import Fusion
from suregrad.fusion.sources import LinearSource


def parts(operands: Operands) -> Operands:
    """What this rank has of some DTensors."""
    return Operands(*map(dtensor.local, operands.tensors()))


class SplitSource(LinearSource):
    """It holds this rank's rows of the weight, and stands for the logits of all ranks."""

    def __init__(self, fusion: Fusion, owner: nn.Module, given: Operands) -> None:
        # A write to a DTensor may not show in its part's version, so the hidden states are copied.
        hidden, *weights = parts(given).tensors()
        super().__init__(fusion, owner, Operands(hidden.clone(), *weights))
        self.owner, self.mesh, self.vocab = owner, dtensor.mesh_of(given.weight), len(given.weight)
        self.meta = self.meta.new_empty(*self.meta.shape[:-1], self.vocab)

    def placed(self, weights: Sequence[Tensor]) -> list[Tensor]:
        return [dtensor.from_part(each, self.mesh, 0, self.vocab) for each in weights]

    def run(self, tensors: Sequence[Tensor]) -> Tensor:
        return F.linear(dtensor.from_part(tensors[0], self.mesh), *self.placed(tensors[1:]))

    def for_labels(self, operands: Operands) -> Operands:
        return Operands(operands.hidden, *self.placed(operands.weights()))


def _ranks_run_together(head: nn.Module) -> bool:
    """Whether this is the forward of a module around the head, or a checkpoint's part of one."""
    if torch_private.running_checkpoint() is not None or torch_private.backward_task() != -1:
        return True
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        module = frame.f_locals.get("self") if frame.f_code.co_name == "forward" else None
        if isinstance(module, nn.Module) and head in module.modules():
            return True
        frame = frame.f_back
    return False


class GatheredSource(LinearSource):
    """It holds a copy of the whole weight. Creating it is a collective call."""

    def __init__(self, split: SplitSource) -> None:
        with split.readable(), split.state.restored():
            hidden, *weights = split.tensors()
            whole = (dtensor.gathered(each, split.mesh, split.vocab) for each in weights)
            super().__init__(split.fusion, nn.Module(), Operands(hidden, *whole))
        self._split = split

    def for_labels(self, operands: Operands) -> Operands:
        """Where all ranks are known to compute the loss, each does only its own entries."""
        if not (torch.is_grad_enabled() and _ranks_run_together(self._split.owner)):
            return operands
        with self._split.readable():
            return Operands(operands.hidden, *self._split.placed(self._split.tensors()[1:]))
