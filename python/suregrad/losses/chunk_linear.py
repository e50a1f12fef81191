"""One chunk's product with a shared weight, with no temporary of the weight's size."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from suregrad._core import argument_checks, torch_private
from suregrad.backends import devices
from suregrad.backends.audit import audited
from suregrad.backends.portable import matmul
from suregrad.losses.chunk_sums import GradientSums, is_dense, wide

# Autocast's copy of a weight is made in pieces of this size, or of half a chunk's logits if more.
_LEAST_TILE_ELEMENTS = 1 << 19


class Weights(NamedTuple):
    """In a tuple, autograd does not see these tensors."""

    weight: Tensor  # [V, D], or [D, V] if `transposed`
    bias: Tensor | None
    transposed: bool
    sums: GradientSums | None  # they take the gradient of whichever of the two they hold

    def oriented(self, matrix: Tensor) -> Tensor:
        """The weight, or a tensor of its shape, as [V, D]."""
        return matrix.t() if self.transposed else matrix


def _tiles(weight: Tensor, tokens: int) -> Iterator[slice]:
    vocab, width = weight.shape
    size = max(max(_LEAST_TILE_ELEMENTS, tokens * vocab // 2) // max(width, 1), 1)
    return (slice(start, start + size) for start in range(0, vocab, size))


def _logits(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """F.linear of [tokens, D] in the dtype of `hidden`, to which the weight is rounded."""
    bias = None if bias is None else bias.to(hidden.dtype)
    if weight.dtype == hidden.dtype:
        return F.linear(hidden, weight, bias)
    logits = hidden.new_empty(len(hidden), len(weight))
    for tile in _tiles(weight, len(hidden)):
        part = None if bias is None else bias[tile]
        logits[:, tile] = F.linear(hidden, weight[tile].to(hidden.dtype), part)
    return logits


def _hidden_gradient(gradient: Tensor, weight: Tensor) -> Tensor:
    """[tokens, V] by [V, D]."""
    if weight.dtype == gradient.dtype:
        return gradient @ weight
    total = gradient.new_zeros(len(gradient), weight.shape[1], dtype=wide(gradient.dtype))
    for tile in _tiles(weight, len(gradient)):
        total += gradient[:, tile] @ weight[tile].to(gradient.dtype)
    return total


def _add_weight_gradient(total: Tensor, gradient: Tensor, hidden: Tensor) -> None:
    """Adds [V, tokens] by [tokens, D] to `total`, with no other tensor of its size."""
    device, narrow = hidden.device, hidden.element_size() == 2 and not torch.is_grad_enabled()
    if narrow and not devices.is_cpu(device) and devices.accumulates_16_bits(device, hidden.dtype):
        matmul.accumulate(total, gradient.t(), hidden)
    else:
        total.addmm_(gradient.to(total.dtype).t(), hidden.to(total.dtype))


class _Linear(torch.autograd.Function):
    """F.linear of [tokens, D]."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor | None, hidden: Tensor, weights: Weights) -> Tensor:
        ctx.weights, values = weights, weights.oriented(weights.weight.detach())
        ctx.save_for_backward(hidden, values)
        with torch_private.autocast_off():
            return _logits(hidden, values, weights.bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor | None, None]:
        weights, (hidden, values) = ctx.weights, ctx.saved_tensors
        weight, bias, _, sums = weights
        with torch_private.autocast_off():
            if ctx.needs_input_grad[0] and weight in sums:
                _add_weight_gradient(weights.oriented(sums.of(weight)), gradient, hidden)
                values = weights.oriented(weight)  # for create_graph
            if ctx.needs_input_grad[0] and bias in sums:
                sums.add(bias, gradient.sum(0, dtype=wide(gradient.dtype)))
            wanted = ctx.needs_input_grad[1]
            return None, _hidden_gradient(gradient, values) if wanted else None, None


def _product_dtype(hidden: Tensor, weights: Weights, cast: bool) -> torch.dtype | None:
    """The dtype in which F.linear multiplies. None unless these are an ordinary head's operands."""
    weight, bias = weights.weight, weights.bias
    operands = [hidden, weight] if bias is None else [hidden, weight, bias]
    if not all(is_dense(x) and x.dtype in argument_checks.FLOATS for x in operands):
        return None
    vocab_and_width = weight.shape[::-1] if weights.transposed else weight.shape
    if weight.ndim != 2 or hidden.shape[-1:] != vocab_and_width[1:]:
        return None
    if bias is not None and bias.shape != vocab_and_width[:1]:
        return None
    autocast = argument_checks.active_autocast(hidden.device.type)
    given = {hidden.dtype} if cast else {x.dtype for x in operands}
    dtypes = {x if x == torch.float64 else autocast or x for x in given}
    return dtypes.pop() if len(dtypes) == 1 else None


@audited
def product(hidden: Tensor, weights: Weights, anchor: Tensor | None, cast: bool) -> Tensor | None:
    """F.linear, or None for operands that are left to torch, with its own result or error.

    Args:
        hidden: [..., D].
        weights: The weight and the bias.
        anchor: None if neither of those gets a gradient.
        cast: Whether they are first cast to the dtype of `hidden`.
    """
    if (dtype := _product_dtype(hidden, weights, cast)) is None:
        return None
    flat = hidden.reshape(hidden.shape[:-1].numel(), hidden.shape[-1]).to(dtype)
    logits: Tensor = _Linear.apply(anchor, flat, weights)
    return logits if hidden.ndim == 2 else logits.view(*hidden.shape[:-1], logits.shape[-1])
