"""RMSNorm and LayerNorm. Only the input is kept for backward."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from suregrad._core import custom_ops
from suregrad.layers import again, known_answers, operators


class Norm(NamedTuple):
    epsilon: float
    weight_offset: float  # 1 where the factor is 1 + weight
    centred: bool  # a LayerNorm

    def formula(self, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        x = x - x.mean(-1, keepdim=True) if self.centred else x
        x = x * (x.square().mean(-1, keepdim=True) + self.epsilon).rsqrt()
        x = x if weight is None else x * (self.weight_offset + weight)
        return x if bias is None else x + bias

    def apply(self, x: Tensor, weight: Any, bias: Any, dtype: torch.dtype) -> Tensor:
        known_answers.ensure(x.dtype)
        result: Tensor = _Norm.apply(self, dtype, x.reshape(-1, x.shape[-1]), weight, bias)
        return result.view(x.shape)


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, norm: Norm, dtype: torch.dtype, *tensors: Any) -> Tensor:
        ctx.save_for_backward(*tensors)
        ctx.norm = norm
        return operators.norm(*tensors, *norm, dtype)[0]

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        tensors, needs = ctx.saved_tensors, list(ctx.needs_input_grad[2:])
        if again.is_needed(upstream):
            return None, None, *again.gradients(ctx.norm.formula, tensors, needs, upstream)
        found = operators.norm_gradients(*tensors, *ctx.norm, upstream, needs)
        return None, None, *custom_ops.only_needed(found, needs)
