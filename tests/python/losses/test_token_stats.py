"""token_stats: values, and gradients through any of its outputs."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import oracle
import suregrad
from hard_inputs import common_offset, confident, spread_6
from strategies import HIDDEN, LAYOUTS, LEADING, VOCAB, ignore_some, relaid, upstream_for
from support import (
    DTYPES,
    GRADIENT_TOLERANCE,
    LOSS_TOLERANCE,
    assert_close,
    gradients_of,
    in_float64,
    random_problem,
)


def check_stats(
    runner, input, linear_weight, target, used=(0, 1, 2), linear_bias=None, scale=1.0, **options
):
    operands = {"input": input, "linear_weight": linear_weight, "linear_bias": linear_bias}
    exact = {name: in_float64(tensor) for name, tensor in operands.items()}
    stats = runner.call(suregrad.token_stats, target=target, **operands, **options)
    expected = oracle.token_stats(target=target, **exact, **options)
    for name, found, wanted in zip(stats._fields[:3], stats, expected, strict=False):
        assert found.dtype == torch.float32
        assert_close(found, wanted, LOSS_TOLERANCE, name)
    upstreams = {index: scale * upstream_for(input.dtype, target.shape) for index in used}
    gradients, wanted = (
        gradients_of(
            sum((outputs[index] * upstream).sum() for index, upstream in upstreams.items()), tensors
        )
        for outputs, tensors in ((stats, operands), (expected, exact))
    )
    for name, gradient in gradients.items():
        assert_close(gradient, wanted[name], GRADIENT_TOLERANCE[input.dtype], f"gradient of {name}")
    return stats, expected


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@given(data=st.data())
def test_random_problems_match_float64(runner, dtype, data):
    draw = data.draw
    torch.manual_seed(draw(st.integers(0, 2**31)))
    vocab, hidden = draw(VOCAB), min(draw(HIDDEN), 24 if runner.backend == "reference" else 200)
    input, weight, target = random_problem(draw(LEADING), hidden, vocab, dtype)
    weight = relaid(weight.requires_grad_(draw(st.booleans())), draw(LAYOUTS))
    options = {
        "linear_bias": torch.randn(vocab).to(dtype).requires_grad_()
        if draw(st.booleans())
        else None,
        "ignore_index": ignore_some(draw, target, vocab),
        "shift": draw(st.integers(0, 1)),
        "logit_scale": draw(st.sampled_from([1.0, 1 / 0.7])),
        "softcap": draw(st.sampled_from([None, 15.0])),
        "memory_budget": draw(st.sampled_from([None, 400_000])),
    }
    used = draw(st.sets(st.integers(0, 2), min_size=1))
    stats, expected = check_stats(runner, input, weight, target, used, **options)
    assert torch.equal(stats.argmax, expected[3])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("make", [spread_6, common_offset, confident])
def test_hard_inputs(fast_runner, make, dtype):
    check_stats(fast_runner, *make(dtype), used=(0, 1), scale=100.0 if make is confident else 1.0)


def test_masked_entries_add_no_entropy(runner):
    input, weight, _ = random_problem(40, 16, 700)
    bias = torch.zeros(700).masked_fill(torch.arange(700) < 400, -math.inf)
    check_stats(runner, input, weight, torch.randint(400, 700, (40,)), linear_bias=bias)


def test_ties_go_to_the_first_entry_and_ignored_positions_hold_their_marks(runner):
    bias = torch.zeros(3000).index_fill(0, torch.tensor([250, 251, 2700]), 1.0)
    target = torch.tensor([2700, -100, 0, 251])
    stats = runner.call(
        suregrad.token_stats, torch.randn(4, 8), torch.zeros(3000, 8), target, linear_bias=bias
    )
    assert stats.argmax.tolist() == [250, -1, 250, 250]
    assert [values[1].item() for values in stats[:3]] == [0, 0, 0]


@pytest.mark.parametrize("backend", ["auto", "portable"])
def test_gradcheck(backend):
    input, weight, target = random_problem((2, 4), 3, 5, torch.float64)
    options = {"shift": 1, "logit_scale": 0.7, "softcap": 3.0, "backend": backend}
    assert torch.autograd.gradcheck(
        lambda *x: suregrad.token_stats(*x, target, **options)[:3], (input, weight)
    )
