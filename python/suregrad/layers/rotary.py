"""The rotary embedding. It is linear, and backward is its transpose."""

from typing import Any

import torch
from torch import Tensor

from suregrad.layers import again, known_answers, operators


def formula(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """The elements of a row beyond the width of `cos` are left as they are."""
    width, dim = cos.shape[-1], -1 if interleaved else -2
    first, second = x[..., :width].unflatten(-1, (-1, 2) if interleaved else (2, -1)).unbind(dim)
    turned = torch.stack([-second, first], dim).flatten(-2)
    return torch.cat([x[..., :width] * cos + turned * sin, x[..., width:]], -1)


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, interleaved: bool, dtype: torch.dtype, *tensors: Tensor) -> Tensor:
        x, cos, sin = tensors
        ctx.save_for_backward(cos, sin)
        ctx.interleaved, ctx.dtype = interleaved, x.dtype
        return operators.rotate(x, cos, sin, interleaved, False, dtype)[0]

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        if again.is_needed(upstream):
            x = torch.zeros(upstream.shape, dtype=ctx.dtype, device=cos.device, requires_grad=True)
            (found,) = again.gradients(
                lambda x: formula(x, cos, sin, ctx.interleaved), [x], [True], upstream
            )
        else:
            (found,) = operators.rotate(upstream, cos, sin, ctx.interleaved, True, ctx.dtype)
        return None, None, found, None, None


def rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, dtype: torch.dtype) -> Tensor:
    """x has four dimensions. `cos` and `sin` broadcast to its first three, and get no gradient."""
    known_answers.ensure(x.dtype)
    cos, sin = (each.expand(*x.shape[:3], each.shape[-1]) for each in (cos, sin))
    return _Rotate.apply(interleaved, dtype, x, cos, sin)  # type: ignore[no-any-return]
