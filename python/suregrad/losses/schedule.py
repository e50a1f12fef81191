"""When a loss computes its gradients. torch.compile traces this, so it depends on shapes alone.

With N tokens, hidden size D and vocabulary V, in units of N*D*V operations:

| Schedule | Work | Forward leaves |
|---|---|---|
| FORWARD_ONLY | 2 | nothing |
| EARLY, frozen head | 4 | the input's gradient, short of each token's upstream factor |
| EARLY, trained head | 6 | every gradient in float32, short of the one upstream factor |
| KEEP | 6, up to 8 | as many logits as fit the budget; backward computes the rest again |
"""

import torch
from torch import Tensor

FORWARD_ONLY, EARLY, KEEP = "forward_only", "early", "keep"

# Early gradients of a 16-bit head pay only if their float32 sums leave room for this many tokens.
_LEAST_CHUNK = 256


def needs_of(*operands: Tensor | None) -> list[bool]:
    """Which operands want a gradient."""
    enabled = torch.is_grad_enabled()
    return [enabled and operand is not None and operand.requires_grad for operand in operands]


def early_sum_bytes(linear_weight: Tensor, linear_bias: Tensor | None, needs: list[bool]) -> int:
    """What early gradients take from the budget: the float32 sums behind 16-bit ones."""
    total = 0
    for operand, needed in ((linear_weight, needs[1]), (linear_bias, needs[2])):
        if needed and operand is not None and operand.element_size() == 2:
            total += 4 * operand.numel()
    return total


def choose(
    *,
    needs: list[bool],
    scalar_loss: bool,
    tokens: int,
    linear_weight: Tensor,
    linear_bias: Tensor | None,
    logit_bytes: int,
    memory_budget: int,
) -> str:
    if not any(needs):
        return FORWARD_ONLY
    if not needs[1] and not needs[2]:
        return EARLY
    vocab, hidden = linear_weight.shape
    if not scalar_loss or tokens * vocab * logit_bytes <= memory_budget:
        return KEEP
    sums = early_sum_bytes(linear_weight, linear_bias, needs)
    least_chunk_bytes = _LEAST_CHUNK * (vocab * logit_bytes + 16 * hidden) + (1 << 20)
    return EARLY if sums == 0 or sums + least_chunk_bytes <= memory_budget else KEEP
