"""Matrix products whose results are float32 or wider, even if their operands are 16-bit."""

import torch
from torch import Tensor

from suregrad.backends import devices


def multiply(left: Tensor, right: Tensor, out: Tensor | None = None) -> Tensor:
    if left.element_size() > 2:
        return torch.mm(left, right) if out is None else torch.mm(left, right, out=out)
    if out is None:
        out = left.new_empty(len(left), right.shape[1], dtype=torch.float32)
    return torch.mm(left, right, out_dtype=torch.float32, out=out)


def accumulate(sums: Tensor | None, left: Tensor, right: Tensor) -> Tensor:
    """Adds the product to `sums` in place, or starts them."""
    if sums is None:
        return multiply(left, right)
    if left.element_size() > 2:
        return sums.addmm_(left, right)
    if devices.accumulates_16_bits(left.device, left.dtype):
        return torch.addmm(sums, left, right, out_dtype=torch.float32, out=sums)
    return sums.add_(multiply(left, right))
