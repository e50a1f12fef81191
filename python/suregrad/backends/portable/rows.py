"""The live tokens' rows of a [..., columns] tensor. Those of ignored tokens are never read."""

import itertools

import torch
from torch import Tensor

from suregrad.backends.interface import Head
from suregrad.backends.portable.softmax import Activation


def live_positions(labels: Tensor, live: int) -> Tensor:
    """Where the flat `labels` are not negative. Unlike nonzero(), it needs no wait."""
    ignored = labels < 0
    # The ignored tokens all land in one extra slot.
    slots = ((~ignored).to(torch.int64).cumsum(0) - 1).masked_fill(ignored, live)
    everywhere = torch.arange(len(labels), device=labels.device)
    return labels.new_zeros(live + 1).scatter_(0, slots, everywhere)[:live]


class LiveTokens:
    """`part` is always a slice of the live tokens, in their order."""

    def __init__(self, labels: Tensor, count: int) -> None:
        """`count` is the number of live tokens, or of all tokens to drop none."""
        self.count, self.total = count, labels.numel()
        self._device = labels.device
        self._positions = live_positions(labels, count) if count < self.total else None

    def select(self, values: Tensor, part: slice) -> Tensor:
        """From a tensor whose first dimension counts all tokens."""
        if self._positions is None:
            return values[part]
        return values.index_select(0, self._positions[part])

    def activation(
        self, head: Head, part: slice, ignored: Tensor | None, dtype: torch.dtype
    ) -> Activation:
        """`ignored` is a column, for tokens that could not be dropped. Their scale may be NaN."""
        if head.token_scale is None:
            return Activation(head.logit_scale, head.softcap)
        scale = self.select(head.token_scale, part)[:, None].to(dtype) * head.logit_scale
        return Activation(scale if ignored is None else scale.masked_fill(ignored, 1), head.softcap)

    def assign(self, values: Tensor, part: slice, new: Tensor) -> None:
        if self._positions is None:
            values[part].copy_(new)
        else:
            values.index_put_((self._positions[part],), new.to(values.dtype))

    def read(self, tensor: Tensor, part: slice, columns: slice = slice(None)) -> Tensor:
        matrix = _as_matrix(tensor)
        if matrix is None:
            return tensor[..., columns][_indices(tensor, self._positions_of(part))]
        return self.select(matrix[:, columns], part)

    def view(self, tensor: Tensor, part: slice, columns: slice) -> Tensor | None:
        """The rows where they lie, if each is contiguous and they are evenly spaced."""
        matrix = _as_matrix(tensor)
        if matrix is None or self._positions is not None or matrix.stride(1) != 1:
            return None
        return matrix[part, columns]

    def write(self, tensor: Tensor, part: slice, new: Tensor, columns: slice = slice(None)) -> None:
        matrix = _as_matrix(tensor)
        if matrix is None:
            indices = _indices(tensor, self._positions_of(part))
            tensor[..., columns].index_put_(indices, new.to(tensor.dtype))
        else:
            self.assign(matrix[:, columns], part, new)

    def _positions_of(self, part: slice) -> Tensor:
        if self._positions is None:
            return torch.arange(part.start, part.stop, device=self._device)
        return self._positions[part]


def rows_at(tensor: Tensor, positions: Tensor) -> Tensor:
    """[positions, columns] of a [..., columns] tensor, whatever its strides."""
    return tensor[None][_indices(tensor[None], positions)]


def _indices(tensor: Tensor, positions: Tensor) -> tuple[Tensor, ...]:
    """Flat positions as an index for each leading dimension."""
    indices: list[Tensor] = []
    for size in reversed(tensor.shape[1:-1]):
        indices.insert(0, positions % size)
        positions = positions // size
    return (positions, *indices)


def _as_matrix(tensor: Tensor) -> Tensor | None:
    """A [tokens, columns] view, if the strides allow one."""
    leading = [
        pair for pair in zip(tensor.shape[:-1], tensor.stride(), strict=False) if pair[0] > 1
    ]
    for (_, outer), (size, inner) in itertools.pairwise(leading):
        if outer != size * inner:
            return None
    return tensor.view(-1, tensor.shape[-1])
