"""The live tokens' rows of a [..., columns] tensor. Those of ignored tokens are never read."""

import itertools

import torch
from torch import Tensor


class LiveTokens:
    """`part` is always a slice of the live tokens, in their order."""

    def __init__(self, labels: Tensor, live: int) -> None:
        self.count, self.total = live, labels.numel()
        self._device = labels.device
        self._positions: Tensor | None = None
        if live < self.total:
            # nonzero() would wait for the device. Ignored tokens all land in one extra slot.
            ignored = labels < 0
            slots = ((~ignored).to(torch.int64).cumsum(0) - 1).masked_fill(ignored, live)
            everywhere = torch.arange(self.total, device=labels.device)
            self._positions = labels.new_zeros(live + 1).scatter_(0, slots, everywhere)[:live]

    def select(self, values: Tensor, part: slice) -> Tensor:
        """From a tensor whose first dimension counts all tokens."""
        if self._positions is None:
            return values[part]
        return values.index_select(0, self._positions[part])

    def assign(self, values: Tensor, part: slice, new: Tensor) -> None:
        if self._positions is None:
            values[part].copy_(new)
        else:
            values.index_put_((self._positions[part],), new.to(values.dtype))

    def read(self, tensor: Tensor, part: slice, columns: slice = slice(None)) -> Tensor:
        matrix = _as_matrix(tensor)
        if matrix is None:
            return tensor[..., columns][self._indices(tensor, part)]
        return self.select(matrix[:, columns], part)

    def write(self, tensor: Tensor, part: slice, new: Tensor, columns: slice = slice(None)) -> None:
        matrix = _as_matrix(tensor)
        if matrix is None:
            tensor[..., columns].index_put_(self._indices(tensor, part), new.to(tensor.dtype))
        else:
            self.assign(matrix[:, columns], part, new)

    def _indices(self, tensor: Tensor, part: slice) -> tuple[Tensor, ...]:
        if self._positions is None:
            rest = torch.arange(part.start, part.stop, device=self._device)
        else:
            rest = self._positions[part]
        indices: list[Tensor] = []
        for size in reversed(tensor.shape[1:-1]):
            indices.insert(0, rest % size)
            rest = rest // size
        return (rest, *indices)


def _as_matrix(tensor: Tensor) -> Tensor | None:
    """A [tokens, columns] view, if the strides allow one."""
    leading = [
        pair for pair in zip(tensor.shape[:-1], tensor.stride(), strict=False) if pair[0] > 1
    ]
    for (_, outer), (size, inner) in itertools.pairwise(leading):
        if outer != size * inner:
            return None
    return tensor.view(-1, tensor.shape[-1])
