"""The gradients of the tensors that all chunks share, summed in place and in float32.

Left to autograd, each chunk would make a gradient as large as each shared tensor: one [V, D] for
the head, and one [tokens, D] for the hidden states, which is quadratic in the tokens. Instead, the
backward of each read adds to one sum for that tensor, and gives autograd nothing. The reads depend
on a scalar, the *anchor*, only so that autograd has a reason to run them.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from suregrad._core import torch_private


def is_dense(tensor: Tensor) -> bool:
    """Whether it is an ordinary tensor, and not a sparse, quantised or distributed one."""
    return type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided


def wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


class GradientSums:
    """The shared tensors that get a gradient, and what the chunks have added to each so far.

    Attributes:
        adopts: Whether more tensors may still join.
        has_ended: Whether the loop is over, so that nothing more may be added.
    """

    def __init__(self, tensors: Iterable[Tensor], adopts: bool = False) -> None:
        self.tensors, self.has_ended = {id(x): x for x in tensors}, False
        self.adopts, self._latest_node = adopts, torch_private.latest_node_number()
        self._sums: dict[int, Tensor] = {}

    def __contains__(self, tensor: Tensor | None) -> bool:
        return id(tensor) in self.tensors

    def adopt(self, tensor: Tensor) -> None:
        """Adds a tensor from before the loop, unless an earlier pass has settled the list."""
        node = tensor.grad_fn
        if self.adopts and (node is None or torch_private.node_number(node) <= self._latest_node):
            self.tensors.setdefault(id(tensor), tensor)

    def _before_adding(self) -> None:
        if self.has_ended:
            raise RuntimeError(
                "Backward has reached a tensor that a head or loss_fn computed for one chunk and "
                "then kept, such as a cached weight or an auxiliary loss. Its graph ends with its "
                "chunk. Compute it before the loss, or add it to what loss_fn returns."
            )

    def of(self, tensor: Tensor) -> Tensor:
        """The sum for a dense tensor, to be added to in place."""
        self._before_adding()
        if id(tensor) not in self._sums:
            self._sums[id(tensor)] = torch.zeros_like(tensor.detach(), dtype=wide(tensor.dtype))
        return self._sums[id(tensor)]

    def add(self, tensor: Tensor, gradient: Tensor) -> None:
        self._before_adding()
        if is_dense(tensor):
            self.of(tensor).add_(gradient)
        elif id(tensor) in self._sums:
            self._sums[id(tensor)] = self._sums[id(tensor)] + gradient
        else:  # a DTensor's gradient need not have the tensor's placements
            self._sums[id(tensor)] = gradient.to(wide(gradient.dtype), copy=True)

    def take(self) -> list[Tensor | None]:
        """Each tensor's sum, or None if nothing was added. The sums then start again."""
        return [self._sums.pop(key, None) for key in self.tensors]


class SumsOfOneBackward(GradientSums):
    """For chunks that stay in the graph. A backward pass that stopped short leaves nothing."""

    _task = -1

    def _before_adding(self) -> None:
        if self._task != (task := torch_private.backward_task()):
            self._task, self._sums = task, {}

    def take(self) -> list[Tensor | None]:
        self._before_adding()
        return super().take()


class Anchor(torch.autograd.Function):
    """An anchor in the graph. Backward reaches it after every chunk, and it hands over the sums."""

    @staticmethod
    def forward(ctx: Any, sums: GradientSums, device: torch.device, *trained: Tensor) -> Tensor:
        ctx.sums = sums
        return torch.zeros((), device=device)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.sums.take()
