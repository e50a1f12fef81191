"""A logit_scale for each position."""

import math

import pytest
import torch

import oracle
import suregrad
from support import DTYPES, assert_close, check_loss, in_float64, random_problem

OPTIONS = [{}, {"softcap": 5.0, "z_loss": 0.01}, {"label_smoothing": 0.1, "shift": 1}]


@pytest.mark.parametrize("options", OPTIONS, ids=["plain", "capped", "smoothed"])
@pytest.mark.parametrize("schedule", ["kept", "frozen head", "small budget"])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_loss(runner, dtype, schedule, options):
    input, weight, target = random_problem((4, 25), 24, 3000, dtype)
    scale = 1.5 * torch.randn(4, 25)
    target[2, 10:], scale[2, 10:], scale[0, 0] = -100, math.nan, 0
    weight.requires_grad_(schedule != "frozen head")
    options = {"memory_budget": 1 << 19 if schedule == "small budget" else None, **options}
    options["linear_bias"] = torch.randn(3000).to(dtype).requires_grad_(weight.requires_grad)
    upstream = torch.tensor(1024.0)
    check_loss(runner, input, weight, target, logit_scale=scale, upstream=upstream, **options)


@pytest.mark.parametrize("shape", [(), (3, 1), (7,), (3, 7)])
def test_token_stats_and_broadcasting(runner, shape):
    input, weight, target = random_problem((3, 7), 24, 500)
    scale, exact = torch.randn(shape), (in_float64(input), in_float64(weight))
    *ours, argmax = runner.call(suregrad.token_stats, input, weight, target, logit_scale=scale)
    *right, exact_argmax = oracle.token_stats(*exact, target, logit_scale=scale)
    assert torch.equal(argmax, exact_argmax)
    assert_close(torch.stack(ours), torch.stack(right), 2e-5)
    found = torch.autograd.grad(sum(ours).sum(), (input, weight))
    for gradient, expected in zip(found, torch.autograd.grad(sum(right).sum(), exact), strict=True):
        assert_close(gradient, expected, 2e-5)


def test_given_logits(runner):
    logits, target = torch.randn(3, 400, 7, requires_grad=True), torch.randint(400, (3, 7))
    scale, exact = torch.randn(3, 7), in_float64(logits)
    target[1, 2] = -100
    loss = runner.call(suregrad.cross_entropy, logits, target, logit_scale=scale)
    expected = torch.nn.functional.cross_entropy(exact * scale[:, None], target)
    assert_close(loss, expected, 2e-5)
    assert_close(
        torch.autograd.grad(loss, logits)[0], torch.autograd.grad(expected, exact)[0], 2e-5
    )


@pytest.mark.parametrize(
    ("scale", "error", "message"),
    [
        (torch.ones(3), ValueError, r"logit_scale has shape \(3,\).*logit_scale\[:, None\]"),
        (torch.ones(3, 7, 1), ValueError, "logit_scale has shape"),
        (
            1 / torch.tensor([[1.0], [0.0], [1.0]]),
            ValueError,
            r"logit_scale\[1, 0\] is inf.*above 0",
        ),
        (torch.ones(7, requires_grad=True), NotImplementedError, "logit_scale requires grad"),
        (torch.ones(7).bool(), TypeError, "logit_scale has dtype"),
    ],
)
@pytest.mark.parametrize("function", ["linear_cross_entropy", "token_stats", "token_logprobs"])
def test_a_bad_scale_is_named(function, scale, error, message):
    input, weight, target = random_problem((3, 7), 8, 30)
    target = target[..., None] if function == "token_logprobs" else target
    with pytest.raises(error, match=message):
        getattr(suregrad, function)(input, weight, target, logit_scale=scale)
