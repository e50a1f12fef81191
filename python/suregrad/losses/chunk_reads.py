"""How one chunk of tokens reads the tensors that all chunks share. See `chunk_sums` for why."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from suregrad.backends.audit import audited
from suregrad.losses import chunk_linear
from suregrad.losses.chunk_sums import GradientSums, is_dense

Positions = Tensor | slice | tuple[Tensor, ...]


class _Read(torch.autograd.Function):
    """Some rows of a shared tensor, or with `positions` None all of it.

    `source` is (the sums, the tensor, the positions). In a tuple, autograd does not see the tensor.
    """

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, source: tuple[GradientSums, Tensor, Any]) -> Tensor:
        ctx.source = _, tensor, positions = source
        return tensor.detach() if positions is None else _copy_of_rows(tensor.detach(), positions)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, None]:
        sums, tensor, positions = ctx.source
        if positions is None:
            sums.add(tensor, gradient)
        elif isinstance(positions, slice):
            sums.of(tensor)[positions].add_(gradient)
        elif isinstance(positions, tuple):
            total = sums.of(tensor)
            total.index_put_(positions, gradient.to(total.dtype), accumulate=True)
        else:
            total = sums.of(tensor)
            places = positions.to(total.device).remainder(max(len(total), 1))
            total.index_add_(0, places, gradient.to(total.dtype))
        return None, None


@audited
def _copy_of_rows(tensor: Tensor, positions: Positions) -> Tensor:
    """A copy, so that a head which works in place leaves the rows as backward needs them."""
    return tensor[positions].clone() if isinstance(positions, slice) else tensor[positions]


class Chunk:
    """One chunk of tokens, and its way to read the `inputs` of `chunk_loop.run`.

    Tensors are matched by identity. One that is not among the inputs, or that needed no gradient
    when the loop began, is read detached.

    Attributes:
        tokens: The chunk's slice of the tokens.
        waits_for_upstream: Set it if this chunk's backward must see the true upstream gradient,
            as a hook must. A sum's gradients are then not computed in forward.
    """

    def __init__(
        self, tokens: slice, sums: GradientSums | None = None, anchor: Tensor | None = None
    ) -> None:
        self.tokens, self._sums, self._anchor = tokens, sums, anchor
        self.waits_for_upstream = False
        self._stand_ins: dict[int, Tensor] = {}

    def _trains(self, tensor: Tensor | None) -> bool:
        return self._sums is not None and tensor in self._sums and torch.is_grad_enabled()

    @audited
    def _read(self, tensor: Tensor, positions: Positions | None) -> Tensor:
        return _Read.apply(self._anchor, (self._sums, tensor, positions))  # type: ignore[no-any-return]

    def adopt(self, tensor: Tensor) -> bool:
        """Makes a trained tensor one of the inputs, if it can still be. Says whether it is one."""
        if self._sums is not None:
            self._sums.adopt(tensor)
        return self._trains(tensor)

    def whole(self, tensor: Tensor) -> Tensor:
        """A stand-in for the tensor. Each chunk that uses it makes a gradient of its full size."""
        if not self._trains(tensor):
            return tensor.detach() if tensor.requires_grad else tensor
        if id(tensor) not in self._stand_ins:
            self._stand_ins[id(tensor)] = self._read(tensor, None)
        return self._stand_ins[id(tensor)]

    def rows(self, tensor: Tensor, positions: Positions) -> Tensor:
        """`tensor[positions]`, for a slice or a 1-d int64 tensor, which may repeat.

        A tuple of such tensors indexes that many leading dimensions.
        """
        if self._trains(tensor) and is_dense(tensor):
            return self._read(tensor, positions)
        return _copy_of_rows(self.whole(tensor), positions)

    def linear(self, hidden: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """F.linear, autocast included, with no temporary of the weight's size."""
        if (logits := self.try_linear(hidden, weight, bias)) is not None:
            return logits
        return F.linear(hidden, self.whole(weight), None if bias is None else self.whole(bias))

    def try_linear(
        self,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        transposed: bool = False,
        cast: bool = False,
    ) -> Tensor | None:
        """As `linear`, but None for operands that are left to torch.

        With `transposed` the weight is [D, V]. With `cast` it is rounded to the dtype of `hidden`.
        """
        anchor = self._anchor if self._trains(weight) or self._trains(bias) else None
        operands = chunk_linear.Weights(weight, bias, transposed, self._sums)
        return chunk_linear.product(hidden, operands, anchor, cast)


class DirectChunk(Chunk):
    """A chunk that reads by torch's plain operations, which any transform can differentiate.

    `replacements` maps the id of a tensor to the one to read in its place.
    """

    def __init__(self, tokens: slice, replacements: dict[int, Tensor] | None = None) -> None:
        super().__init__(tokens)
        self._stand_ins = replacements or {}

    def whole(self, tensor: Tensor) -> Tensor:
        return self._stand_ins.get(id(tensor), tensor)

    def rows(self, tensor: Tensor, positions: Positions) -> Tensor:
        return _copy_of_rows(self.whole(tensor), positions)

    def adopt(self, tensor: Tensor) -> bool:
        return id(tensor) in self._stand_ins

    def try_linear(self, *operands: Any, **options: Any) -> None:
        return None
