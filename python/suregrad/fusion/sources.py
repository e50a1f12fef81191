"""Where deferred logits come from: one call of a head, which is computed when they are read."""

import abc
import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.optim import Optimizer

from suregrad._core import torch_private
from suregrad._core.weak import SharedWeakSet
from suregrad.fusion.calls import Unchanged
from suregrad.fusion.head_call import HeadCall, Operands, ThreadState
from suregrad.fusion.record import Fusion
from suregrad.losses import quantised
from suregrad.losses.chunk_loop import Chunk

_outliving: "SharedWeakSet[LinearSource]" = SharedWeakSet()


class Source(abc.ABC):
    has_bias = False  # that the kernels would be given

    def __init__(self, fusion: Fusion, hidden: Tensor, vocab: int, dtype: torch.dtype) -> None:
        self.fusion, self.device = fusion, hidden.device
        self.state = ThreadState.current(hidden.device)
        self.meta = torch.empty((*hidden.shape[:-1], vocab), dtype=dtype, device="meta")
        self.picked: list[Tensor] = []  # single logits that were read, such as each row's largest
        self._counted = False

    def count(self) -> None:
        """Notes that a result was computed without building the logits."""
        self.fusion.calls += not self._counted
        self._counted = True

    def outlive_step(self) -> None:
        """Keeps the logits readable after an optimizer's step, should they still be alive then."""
        return

    @abc.abstractmethod
    def readable(self) -> contextlib.AbstractContextManager[None]:
        """Whatever reads the tensors must run within this. It raises if they have changed."""

    @abc.abstractmethod
    def tensors(self) -> list[Tensor]:
        """The hidden states, and then the weights."""

    def detached_tensors(self) -> list[Tensor]:
        return [each.detach() for each in self.tensors()]

    @abc.abstractmethod
    def run(self, tensors: Sequence[Tensor]) -> Tensor:
        """The logits of these hidden states and weights."""

    def run_chunk(self, tensors: Sequence[Tensor], chunk: Chunk) -> Tensor:
        return self.run(tensors)

    def for_labels(self, operands: Operands) -> Operands:
        """What the cross-entropy of class indices is given. It alone takes a split vocabulary."""
        return operands


def one_for_each_model(sources: Iterable[Source]) -> list[Source]:
    """A LoRA head's call has two products. One with gradients on is preferred."""
    return list({x.fusion: x for x in sorted(sources, key=lambda x: x.state.grad)}.values())


class LinearSource(Source):
    """A call of F.linear, for which the fused kernels can stand in."""

    def __init__(self, fusion: Fusion, weight_owner: nn.Module, operands: Operands) -> None:
        self.call, hidden = HeadCall(weight_owner, operands), operands.hidden
        self.has_bias = operands.bias is not None
        autocast = None if hidden.dtype == torch.float64 else self.call.state.autocast
        super().__init__(fusion, hidden, operands.weight.shape[0], autocast or hidden.dtype)

    def readable(self) -> contextlib.AbstractContextManager[None]:
        return self.call.readable()

    def tensors(self) -> list[Tensor]:
        return self.call.operands.tensors()

    def detached_tensors(self) -> list[Tensor]:
        return self.call.detached_operands().tensors()

    def run(self, tensors: Sequence[Tensor]) -> Tensor:
        return F.linear(*tensors)

    def run_chunk(self, tensors: Sequence[Tensor], chunk: Chunk) -> Tensor:
        return chunk.linear(*Operands(*tensors))

    def outlive_step(self) -> None:
        _outliving.add(self)

    def copy_weights(self) -> None:
        with contextlib.suppress(RuntimeError), self.readable(), self.state.restored():
            hidden, *weights = self.tensors()  # if they have changed already, reading will say so
            self.call = HeadCall(nn.Module(), Operands(hidden, *map(torch.clone, weights)))


def before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    """Copies the weights that the step will change, for the logits that must outlive it.

    A sharded weight is not the optimizer's own parameter. It is not copied: that takes every rank.
    """
    if sources := list(_outliving):
        groups = optimizer.param_groups
        updated = {id(x) for group in groups for x in group["params"] if x.grad is not None}
        for source in sources:
            if any(id(each) in updated for each in source.tensors()[1:]):
                source.copy_weights()
                _outliving.discard(source)


class FrozenSource(Source):
    """A call of a frozen layer that only its own code can compute, such as a quantised one."""

    def __init__(
        self,
        fusion: Fusion,
        layer: Callable[[Tensor], Tensor],
        weights: Sequence[Tensor],
        hidden: Tensor,
        sample: Tensor,
    ) -> None:
        """`sample` is the layer's output for any tokens."""
        super().__init__(fusion, hidden, sample.shape[-1], sample.dtype)
        self._layer, self._hidden = layer, hidden.clone()
        self._weights = Unchanged(weights)

    @contextlib.contextmanager
    def readable(self) -> Iterator[None]:
        self._weights.checked()
        yield

    def tensors(self) -> list[Tensor]:
        return [self._hidden]

    def run(self, tensors: Sequence[Tensor]) -> Tensor:
        with torch_private.subclasses_on():
            return self._layer(*tensors)

    def run_chunk(self, tensors: Sequence[Tensor], chunk: Chunk) -> Tensor:
        with quantised.dequantising_in_tiles(self._weights.checked()):
            return self.run(tensors)
