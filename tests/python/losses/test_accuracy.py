"""The accuracy targets, on the inputs where fused losses slip."""

import math

import pytest
import torch

from hard_inputs import HARD_INPUTS, confident, spread_6
from support import DTYPES, GRADIENT_TOLERANCE, assert_close, check_loss, random_problem


@pytest.mark.parametrize(
    "schedule",
    ["kept", *(pytest.param(x, marks=pytest.mark.sweep) for x in ["frozen head", "small budget"])],
)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("make", HARD_INPUTS)
def test_hard_inputs_meet_the_targets(fast_runner, make, dtype, schedule):
    input, weight, target = make(dtype)
    weight.requires_grad_(schedule != "frozen head")
    budget = 1 << 20 if schedule == "small budget" else None
    loss_scale = 2.0**20 if make is confident else 2.0**12
    upstream = torch.tensor(loss_scale if dtype == torch.float16 else 1.0)
    check_loss(fast_runner, input, weight, target, upstream=upstream, memory_budget=budget)


@pytest.mark.parametrize(
    "spread", [6.0, *(pytest.param(x, marks=pytest.mark.sweep) for x in [1.0, 30.0])]
)
def test_a_bfloat16_gradient_that_is_summed_over_chunks(accelerator, spread):
    """The first chunk outweighs the rest, so each later one rounds the whole gradient again."""
    input, weight, target = random_problem(3072, 1024, 2048, torch.bfloat16, spread)
    shares = torch.where(torch.arange(3072) < 1024, 1.0, 0.05)
    options = {"token_weight": shares, "memory_budget": 7 << 20, "upstream": torch.tensor(0.7)}
    check_loss(accelerator, input, weight, target % 64, **options)


@pytest.mark.parametrize("vocab", [2, 3, 255, 256])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("trained", [True, False])
def test_a_tiny_vocabulary(runner, vocab, dtype, trained):
    input, weight, target = random_problem(500, 24, vocab, dtype)
    bias = torch.randn(vocab).to(dtype).requires_grad_(trained)
    weight.requires_grad_(trained)
    check_loss(runner, input, weight, target, linear_bias=bias, upstream=torch.tensor(300.0))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("trained", [True, False])
def test_logits_that_rise_far_above_the_labels_from_tile_to_tile(fast_runner, dtype, trained):
    """Exponentials relative to the label's logit would overflow, again and again."""
    input, weight, target = random_problem(64, 32, 40_000, dtype, spread=1.0)
    with torch.no_grad():
        input[:, 0], weight[:, 0] = torch.linspace(0, 1, 64), torch.arange(40_000) // 2500 * 8.0
    weight.requires_grad_(trained)
    check_loss(fast_runner, input, weight, target % 2500, upstream=torch.tensor(64.0))


@pytest.mark.parametrize("trained", [True, False])
def test_an_offset_cancels_over_a_very_large_vocabulary(fast_runner, trained):
    input, weight, target = random_problem(32, 32, 262_144, spread=1.0)
    with torch.no_grad():
        input[:, 0], weight[:, 0] = 1.0, -100.0
    least = fast_runner.least_budget(input, weight, target)
    weight.requires_grad_(trained)
    check_loss(fast_runner, input, weight, target, memory_budget=least)


@pytest.mark.parametrize("trained", [True, False])
def test_an_offset_cancels_under_a_softcap(fast_runner, trained):
    input, weight, target = spread_6(torch.bfloat16)
    with torch.no_grad():
        input[:, 0], weight[:, 0] = 0.25, -100.0
    check_loss(fast_runner, input, weight.requires_grad_(trained), target, softcap=100.0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_very_rare_token_keeps_its_gradient(runner, dtype):
    input, weight, target = random_problem(64, 16, 300, dtype)
    bias = torch.zeros(300, dtype=dtype)
    bias[7] = -60.0
    target[target == 7] = 8
    _, gradients = check_loss(runner, input, weight, target, linear_bias=bias)
    probabilities = (input.double() @ weight.double().T + bias.double()).softmax(-1)
    expected = probabilities[:, 7] @ input.double() / 64
    assert 0 < expected.norm() < 1e-25
    assert_close(gradients["linear_weight"][7], expected, GRADIENT_TOLERANCE[dtype])


@pytest.mark.parametrize("mask", [-math.inf, torch.finfo(torch.float32).min])
@pytest.mark.parametrize("trained", [True, False])
def test_entries_masked_by_the_bias_count_for_nothing(runner, mask, trained):
    input, weight, _ = random_problem(40, 16, 700)
    bias = torch.zeros(700)
    bias[:400] = mask
    target = torch.randint(400, 700, (40,))
    bias.requires_grad_(trained)
    check_loss(runner, input, weight.requires_grad_(trained), target, linear_bias=bias)


@pytest.mark.parametrize("trained", [True, False])
def test_huge_logits_do_not_overflow(runner, trained):
    input, weight, target = random_problem(40, 16, 700, spread=1e12)
    check_loss(runner, input, weight.requires_grad_(trained), target)


@pytest.mark.parametrize("poison", [math.nan, math.inf])
@pytest.mark.parametrize("entry", [0, 5, 399], ids=["label", "same tile", "other tile"])
@pytest.mark.parametrize("trained", [True, False])
def test_a_non_finite_logit_is_not_hidden(runner, poison, entry, trained):
    input, weight, _ = random_problem(40, 16, 400)
    bias = torch.zeros(400)
    bias[entry] = poison
    target = torch.zeros(40, dtype=torch.int64)
    weight.requires_grad_(trained)
    loss = runner.loss(input, weight, target, linear_bias=bias, reduction="none")
    assert loss.isnan().all()
    assert torch.autograd.grad(loss.sum(), input)[0].isnan().all()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("softcap", [None, 30.0])
def test_nan_in_a_live_token_reaches_that_token_alone(runner, dtype, softcap):
    input, weight, target = random_problem(40, 16, 400, dtype)
    with torch.no_grad():
        input[3, 5] = math.nan
    loss = runner.loss(input, weight, target, reduction="none", softcap=softcap)
    input_gradient, weight_gradient = torch.autograd.grad(loss.sum(), (input, weight))
    assert torch.equal(loss.isnan(), torch.arange(40) == 3)
    assert torch.equal(input_gradient.isnan().any(-1), torch.arange(40) == 3)
    assert weight_gradient.isnan().any()
