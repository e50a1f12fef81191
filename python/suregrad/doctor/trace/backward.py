"""What is recorded about backward passes, and the gradients that they leave."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from suregrad._core.patching import patched
from suregrad.doctor import host, scan
from suregrad.doctor.trace.places import Place
from suregrad.doctor.trace.provenance import GRADIENTS, Provenance, Zeros


@contextlib.contextmanager
def around_backward(
    before: Callable[[list[Tensor]], None] = lambda losses: None,
    after: Callable[[list[Tensor]], None] = lambda losses: None,
) -> Iterator[None]:
    """Calls both with the losses of every backward pass, even one that runs inside another."""
    original = torch.autograd.backward

    def backward(tensors: Any, *args: Any, **kwargs: Any) -> None:
        listed = tensors if isinstance(tensors, (list, tuple)) else [tensors]
        losses = [each for each in listed if isinstance(each, Tensor)]
        before(losses)
        original(tensors, *args, **kwargs)
        after(losses)

    with patched(torch.autograd, "backward", backward):
        yield


@dataclass
class GradientHistory:
    """One parameter's gradient over all the traced steps."""

    present: bool = False  # its .grad was not None at some time
    nonzero: bool = False  # its .grad was not all zeros at some time
    size: float = 0.0  # the largest root mean square that it had
    zeros: Zeros | None = None  # where the zeros came from, the last time that it was all zeros
    ended_at_zero: bool = False  # it was all zeros after the last backward pass that reached it


class BackwardRecord:
    def __init__(self, provenance: Provenance) -> None:
        self._provenance = provenance
        self.passes = 0
        self.leaves: set[Tensor] = set()  # every nn.Parameter that a loss depends on
        self.gradients: defaultdict[Tensor, GradientHistory] = defaultdict(GradientHistory)
        self.zeroed_at: Place | None = None  # the last call of zero_grad() since a pass ended
        self.covers_all_shards = False  # `gradients` includes what the other ranks saw

    def read(self, parameters: Iterable[Tensor]) -> set[Tensor]:
        """Records each one's `.grad`, and returns those whose gradient is nonzero.

        If any gradient holds a NaN or an Inf, none counts as nonzero.
        """
        present = {x: host.local(x.grad) for x in parameters if x.grad is not None}
        summaries = {x: scan.scan(grad) for x, grad in present.items() if scan.is_scannable(grad)}
        if non_finite := [x for x, summary in summaries.items() if not summary.finite]:
            self._provenance.note_arrival(GRADIENTS, [present[x] for x in non_finite], non_finite)
        nonzero = set()
        for parameter, gradient in present.items():
            history, summary = self.gradients[parameter], summaries.get(parameter)
            history.present = True
            if summary is not None and summary.all_zero:
                history.zeros = self._provenance.zeros_in(gradient)
            elif not non_finite:
                nonzero.add(parameter)
                history.nonzero = True
                size = summary.norm / summary.elements**0.5 if summary else 0.0
                history.size = max(history.size, size)
        return nonzero
