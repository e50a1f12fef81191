"""The labels, factors and likeliest entries that our losses return pass when they are right."""

import pytest
import torch

import suregrad
from suregrad._core import torch_private
from suregrad.doctor.reference.check import Checker
from suregrad.doctor.reference.rules import Arguments

TOKENS, VOCAB = (3, 14), 2500


class Checking(torch_private.DispatchMode):
    def __init__(self):
        super().__init__()
        self.verdicts = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        if operation.namespace == "suregrad":
            self.verdicts.append(Checker().begin(operation, Arguments(args, {}))(result))
        return result


def weighted(x, head, labels):
    weights = {"weight": torch.rand(VOCAB).to(x), "token_weight": torch.rand(TOKENS).round()}
    return suregrad.linear_cross_entropy(x, head, labels, shift=1, **weights)


CALLS = {
    "weighted": weighted,
    "sum": lambda *given: suregrad.linear_cross_entropy(*given, reduction="sum"),
    "divisor": lambda *given: suregrad.linear_cross_entropy(*given, divisor=torch.tensor(1001)),
    "divisor of 0": lambda *given: suregrad.linear_cross_entropy(*given, divisor=0),
    "no labels": lambda x, head, y: suregrad.linear_cross_entropy(x, head, y * 0 - 100),
    "stats": lambda *given: suregrad.token_stats(*given, shift=1, logit_scale=0.5, softcap=2.0),
    "stats of ties": lambda x, head, y: suregrad.token_stats(x, head[:2].repeat(VOCAB // 2, 1), y),
    "stats of no labels": lambda x, head, y: suregrad.token_stats(x, head, y * 0 - 100),
    "top": lambda x, head, y: suregrad.top_logprobs(x, head, 20),
    "top is all": lambda x, head, y: suregrad.top_logprobs(x, head[:5], 5),
    "top of ties": lambda x, head, y: suregrad.top_logprobs(x * 0, head, 3),
    "ids": lambda x, head, y: suregrad.token_logprobs(x, head, torch.stack([y, y.flip(1)], -1)),
    "masked": lambda x, head, y: suregrad.linear_divergence(
        x, head, x.detach() * 2, head.detach(), mask=y >= 0, temperature=2.0
    ),
    "all masked": lambda x, head, y: suregrad.linear_divergence(
        x, head, x.detach() * 2, head.detach(), mask=y >= VOCAB
    ),
}


@pytest.mark.filterwarnings("ignore::suregrad.NoLabelsWarning")
@pytest.mark.parametrize(
    "dtype", [torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.sweep)], ids=str
)
@pytest.mark.parametrize("name", CALLS)
def test_a_healthy_call_passes(name, dtype):
    x, head = (torch.randn(*x, 16).to(dtype).requires_grad_() for x in (TOKENS, [VOCAB]))
    labels = torch.randint(VOCAB, TOKENS).masked_fill(torch.rand(TOKENS) < 0.3, -100)
    with Checking() as checking:
        CALLS[name](x, head, labels)
    assert checking.verdicts
    assert [x for x in checking.verdicts if x.mismatch or x.unverifiable or not x.compared] == []
