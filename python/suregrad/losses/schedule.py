"""When a loss computes its gradients. torch.compile traces this, so it depends on shapes alone.

With N tokens, hidden size D and vocabulary V, in units of N*D*V operations:

| Schedule | Work | Forward leaves |
|---|---|---|
| FORWARD_ONLY | 2 | nothing |
| EARLY, frozen head | 4 | the input's gradient, short of each token's upstream factor |
| EARLY, trained head | 6 | every gradient in float32, short of the one upstream factor |
| KEEP | 6, up to 8 | as many logits as fit the budget; backward computes the rest again |
"""

from typing import TYPE_CHECKING

import torch

from suregrad import backends

if TYPE_CHECKING:
    from suregrad.losses.operators import Head

FORWARD_ONLY, EARLY, KEEP = "forward_only", "early", "keep"

# Early gradients of a 16-bit head pay only if their float32 sums leave room for this many tokens.
_LEAST_CPU_CHUNK, _LEAST_DEVICE_CHUNK = 256, 8192


def needs_of(head: "Head") -> list[bool]:
    """Which operands want a gradient."""
    enabled = torch.is_grad_enabled()
    operands = head.input, head.linear_weight, head.linear_bias
    return [enabled and x is not None and x.requires_grad for x in operands]


def early_sum_bytes(head: "Head", needs: list[bool]) -> int:
    """What early gradients take from the budget: the float32 sums behind 16-bit ones."""
    total = 0
    for operand, needed in ((head.linear_weight, needs[1]), (head.linear_bias, needs[2])):
        if needed and operand is not None and operand.element_size() == 2:
            total += 4 * operand.numel()
    return total


def choose(head: "Head", needs: list[bool], tokens: int, *, scalar_loss: bool) -> str:
    if not any(needs):
        return FORWARD_ONLY
    if head.linear_weight is None:
        return KEEP  # the logits are there already
    if not needs[1] and not needs[2]:
        return EARLY
    precision = head.round_to or head.input.dtype
    logit_bytes = backends.kept_logit_bytes(head.backend, precision, head.softcap)
    token_bytes = head.linear_weight.shape[0] * logit_bytes
    room = backends.kept_bytes(head.backend, head.memory_budget)
    if not scalar_loss or tokens * token_bytes <= room:
        return KEEP
    sums = early_sum_bytes(head, needs)
    least_chunk = _LEAST_CPU_CHUNK if head.input.device.type == "cpu" else _LEAST_DEVICE_CHUNK
    least_chunk_bytes = least_chunk * (token_bytes + 32 * head.input.shape[-1]) + (1 << 20)
    return EARLY if sums == 0 or sums + least_chunk_bytes <= head.memory_budget else KEEP
