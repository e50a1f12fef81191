"""Every device's fused attention, forward and backward, as matrix products in float32 or wider."""

import math
from typing import Any

import torch
from torch import Tensor

from suregrad._core import torch_private


def is_fused(name: str) -> bool:
    return name.startswith("_scaled_dot_product") and name != "_scaled_dot_product_attention_math"


class _Attention:
    """The kernels name their arguments alike, and take [batch, heads, length, width]."""

    def __init__(self, operation: Any, given: dict[str, Any]) -> None:
        if given.get("dropout_p"):
            raise RuntimeError(f"{operation} has no decomposition with dropout inside the kernel.")
        self.wide = torch.promote_types(given["query"].dtype, torch.float32)
        self.query = given["query"].to(self.wide)
        self.groups = self.query.shape[-3] // given["key"].shape[-3]
        self.key, self.value = (
            given[name].to(self.wide).repeat_interleave(self.groups, -3)
            for name in ("key", "value")
        )
        self.scale = given.get("scale")
        if self.scale is None:
            self.scale = self.query.shape[-1] ** -0.5
        scores = self.query @ self.key.mT * self.scale
        self.bias = given.get("attn_bias", given.get("attn_mask"))
        if self.bias is not None and self.bias.dtype == torch.bool:
            scores = scores.masked_fill(~self.bias, -math.inf)
        elif self.bias is not None:
            scores = scores + self.bias
        if given.get("is_causal"):
            queries, keys = scores.shape[-2:]
            # A GPU's FlashAttention aligns the last query and key. The others align the first.
            at_end = "flash" in str(operation) and "for_cpu" not in str(operation)
            later = torch.ones(queries, keys, dtype=torch.bool, device=scores.device)
            scores = scores.masked_fill(later.triu(1 + at_end * (keys - queries)), -math.inf)
        total = scores.logsumexp(-1, keepdim=True)
        self.logsumexp = total.masked_fill(total == -math.inf, 0)  # a row that is all masked
        self.weights = (scores - self.logsumexp).exp()

    def gradients(self, upstream: Tensor) -> list[Tensor | None]:
        """Of the query, the key, the value and the bias."""
        upstream = upstream.to(self.wide)
        of_weights = upstream @ self.value.mT
        of_scores = self.weights * (of_weights - (of_weights * self.weights).sum(-1, keepdim=True))
        shared = of_scores.mT @ self.query * self.scale, self.weights.mT @ upstream
        of_key, of_value = (each.unflatten(-3, (-1, self.groups)).sum(-3) for each in shared)
        of_bias = None if self.bias is None else of_scores.sum_to_size(self.bias.shape)
        return [of_scores @ self.key * self.scale, of_key, of_value, of_bias]


def by_products(operation: Any, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
    given = torch_private.named_arguments(operation, args, kwargs)
    attention, returns = _Attention(operation, given), torch_private.schema(operation).returns
    if (upstream := given.get("grad_out", given.get("grad_out_"))) is not None:
        gradients, wanted = attention.gradients(upstream), given.get("grad_input_mask", [True] * 3)
        return tuple(
            x if is_wanted else None for x, is_wanted in zip(gradients, wanted, strict=False)
        )
    # Only the kernel knows the forms of the state that it saves, so it runs too.
    _, saved, *others = torch_private.call_kernel(operation, args, kwargs)
    if "sumexp" in returns[1].name and saved is not None and saved.numel():
        totals = attention.logsumexp if saved.ndim == 4 else attention.logsumexp[..., 0]
        saved.zero_().narrow(2, 0, totals.shape[2]).copy_(totals)
    return attention.weights @ attention.value, saved, *others
