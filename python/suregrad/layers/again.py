"""Backward through a layer's formula in torch, for what the kernels cannot do."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from suregrad._core import torch_private


def is_needed(upstream: Tensor) -> bool:
    """As under `create_graph=True`, or for gradients that vmap has batched."""
    return torch.is_grad_enabled() or not torch_private.has_only_values(upstream)


def gradients(
    formula: Callable[..., Tensor],
    inputs: Sequence[Tensor | None],
    needs: Sequence[bool],
    upstream: Tensor,
) -> list[Tensor | None]:
    """The formula is given the inputs in float32."""
    again = torch.is_grad_enabled()
    with torch.enable_grad(), torch_private.autocast_off():
        own = [x if x is None else x.view_as(x) for x in inputs]
        result = formula(*(x if x is None else x.float() for x in own))
        wanted = [x for x, needed in zip(own, needs, strict=True) if needed and x is not None]
        found = iter(torch.autograd.grad(result, wanted, upstream.float(), create_graph=again))
    return [next(found) if needed else None for needed in needs]
