"""Class probabilities as the target, against float64."""

import math

import pytest
import torch
from torch.nn import functional as F

import suregrad
from hard_inputs import HARD_INPUTS, confident
from support import DTYPES, assert_close, check_loss, in_float64, random_problem


def shares(*shape, dtype=torch.float32):
    return (2 * torch.randn(shape)).softmax(-1).to(dtype)


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("shift", [0, 2])
@pytest.mark.parametrize("learned", [False, True], ids=["", "learned target"])
@pytest.mark.parametrize("budget", [None, 1 << 18], ids=["kept", "chunks"])
def test_every_option_at_once(main_runner, reduction, shift, learned, budget):
    input, weight, _ = random_problem((4, 20), 24, 1303)
    check_loss(
        main_runner,
        input,
        weight,
        (1.3 * shares(4, 20, 1303)).requires_grad_(learned),
        linear_bias=torch.randn(1303, requires_grad=True),
        weight=torch.rand(1303) + 0.5,
        token_weight=torch.rand(4, 20),
        logit_scale=torch.rand(20) + 0.5,
        softcap=6.0,
        label_smoothing=0.1,
        z_loss=0.01,
        shift=shift,
        reduction=reduction,
        memory_budget=budget,
        upstream=torch.randn((4, 20) if reduction == "none" else ()),
    )


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("make", HARD_INPUTS)
def test_hard_inputs_meet_the_targets(long_runner, make, dtype):
    input, weight, labels = make(dtype)
    target = F.one_hot(labels, len(weight)).float()
    target = target if make is confident else (target + shares(*target.shape)) / 2
    scale = 2.0**20 if make is confident else 2.0**12
    upstream = torch.tensor(scale if dtype == torch.float16 else 1.0)
    check_loss(long_runner, input, weight, target.to(dtype), upstream=upstream)


def test_a_z_loss_reaches_an_offset_that_all_rows_share(main_runner):
    input, weight, _ = random_problem(40, 24, 500)
    with torch.no_grad():
        weight += 1
    check_loss(main_runner, input, weight, shares(40, 500), z_loss=0.1)


def test_a_masked_entry_without_probability_counts_for_nothing(main_runner):
    input, weight, _ = random_problem(40, 24, 500)
    bias, target = torch.zeros(500), shares(40, 500)
    bias[:100], target[:, :100] = -math.inf, 0
    check_loss(main_runner, input, weight, target, linear_bias=bias.requires_grad_())
    assert main_runner.loss(input, weight, target + 1e-3, linear_bias=bias) == math.inf


@pytest.mark.parametrize("shape", [(300,), (40, 300), (3, 300, 4, 5)])
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_on_logits_it_means_what_it_does_in_torch(main_runner, shape, reduction):
    logits, target = torch.randn(shape, requires_grad=True), torch.rand(shape, requires_grad=True)
    weight, options = torch.rand(300), {"reduction": reduction, "label_smoothing": 0.2}
    loss = main_runner.call(suregrad.cross_entropy, logits, target, weight, **options)
    exact = in_float64(logits), in_float64(target)
    expected = F.cross_entropy(*exact, weight.double(), **options)
    assert_close(loss, expected, 2e-5)
    found = torch.autograd.grad(loss.sum(), (logits, target))
    for ours, right in zip(found, torch.autograd.grad(expected.sum(), exact), strict=True):
        assert_close(ours, right, 2e-5)


def test_an_ignore_index_is_refused():
    with pytest.raises(ValueError, match=r"ignore_index is 1.*token_weight of 0"):
        suregrad.cross_entropy(torch.ones(2, 3), shares(2, 3), ignore_index=1)


@pytest.mark.parametrize("shift", [0, 1])
def test_a_head_that_is_called_chunk_by_chunk(shift):
    head = torch.nn.Sequential(torch.nn.Linear(24, 500))
    hidden, target = torch.randn(3, 9, 24, requires_grad=True), shares(3, 9, 500).requires_grad_()
    options = {"shift": shift, "logit_scale": torch.rand(3, 1) + 0.5, "weight": torch.rand(500)}
    loss = suregrad.LinearCrossEntropyLoss(head, memory_budget=1 << 16, **options)(hidden, target)
    with_bias = {"linear_bias": head[0].bias, **options}
    expected = suregrad.linear_cross_entropy(hidden, head[0].weight, target, **with_bias)
    assert_close(loss, expected, 2e-5)
    operands = hidden, target, *head.parameters()
    found = torch.autograd.grad(loss, operands)
    for ours, right in zip(found, torch.autograd.grad(expected, operands), strict=True):
        assert_close(ours, right, 2e-5)
