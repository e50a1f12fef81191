"""Hidden states, heads and labels on which fused losses slip."""

import torch

from support import random_problem

TOKENS, HIDDEN, VOCAB = 96, 288, 12_000


def spread_1(dtype):
    return random_problem(TOKENS, HIDDEN, VOCAB, dtype, spread=1.0)


def spread_6(dtype):
    return random_problem(TOKENS, HIDDEN, VOCAB, dtype, spread=6.0)


def common_offset(dtype):
    """One feature lowers every logit by 100, as in GPT-2."""
    input, weight, target = spread_1(dtype)
    with torch.no_grad():
        input[:, 0], weight[:, 0] = 1.0, -100.0
    return input, weight, target


def confident(dtype):
    """Each hidden state is its label's row, scaled until p(label) is 0.9999."""
    _, weight, target = spread_1(dtype)
    rows = weight.detach().double()[target]
    logits = rows @ weight.detach().double().T
    low, high = torch.zeros(TOKENS, 1).double(), torch.full((TOKENS, 1), 100.0).double()
    for _ in range(25):
        scale = (low + high) / 2
        sure = (scale * logits).softmax(-1).gather(1, target[:, None]) > 0.9999
        low, high = torch.where(sure, low, scale), torch.where(sure, scale, high)
    return (rows * high).to(dtype).requires_grad_(), weight, target


def many_tokens(dtype):
    return random_problem(100_000, 16, 50, dtype)


HARD_INPUTS = [spread_1, spread_6, common_offset, confident, many_tokens]
