"""The passes over a tile of a soft-target loss, on the kernels of soft.cu."""

import torch
from torch import Tensor

from suregrad.backends.gpu import runtime
from suregrad.backends.portable.soft.passes import Logits, Terms
from suregrad.backends.soft import KINDS, SoftProblem


def _arguments(tile: Logits) -> list[runtime.Argument]:
    """As SG_LOGITS_PARAMETERS."""
    columns = (x.contiguous() for x in (tile.top, tile.max, tile.log_sum))
    return [tile.values[0], tile.values.stride(0), float(tile.softcap), *columns]


def _launch(name: str, tile: Logits, *own: runtime.Argument) -> None:
    rows, width = tile.values.shape
    runtime.launch(tile.values.device, name, rows, [*_arguments(tile), rows, width, *own])


def _sums(name: str, count: int, tile: Logits, *own: runtime.Argument) -> Tensor:
    sums = tile.max.new_empty(count, len(tile.values), 1)
    _launch(name, tile, *own, sums)
    return sums


class SoftKernelPasses:
    def __init__(self, problem: SoftProblem) -> None:
        self._divergence = KINDS.index(problem.kind), problem.beta, 1 - problem.beta

    def moments(self, tile: Logits) -> Tensor:
        return _sums("soft_moments", 4, tile)

    def cross_entropy(self, tile: Logits, targets: Tensor) -> Tensor:
        return _sums("soft_cross_entropy", 2, tile, targets.contiguous())

    def divergence(self, tile: Logits, teacher: Logits) -> Tensor:
        return _sums("soft_divergence", 2, tile, *_arguments(teacher), *self._divergence)

    def gradient(
        self, tile: Logits, terms: Terms, targets: Tensor | None, teacher: Logits | None
    ) -> Tensor:
        other = _arguments(teacher or tile)
        if teacher is None:
            other[0] = None
        dense = None if targets is None else targets.contiguous()
        out = tile.values.new_empty(tile.values.shape)
        _launch("soft_gradient", tile, *other, *self._divergence, torch.stack(terms), dense, out)
        return out
