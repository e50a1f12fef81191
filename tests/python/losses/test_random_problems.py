"""Seeded random problems against float64: shapes, strides, dtypes, options and budgets."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from strategies import (
    HIDDEN,
    LAYOUTS,
    LEADING,
    VOCAB,
    ignore_some,
    loss_options,
    relaid,
    upstream_for,
)
from support import DTYPES, check_loss, random_problem


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@given(data=st.data())
def test_loss_and_gradients_match_float64(runner, dtype, data):
    draw = data.draw
    torch.manual_seed(draw(st.integers(0, 2**31)))
    leading, hidden, vocab = draw(LEADING), draw(HIDDEN), draw(VOCAB)
    if runner.backend == "reference":
        hidden = min(hidden, 24)
    autocast = dtype if dtype != torch.float32 and draw(st.booleans()) else None
    stored = torch.float32 if autocast else dtype
    input, weight, target = random_problem(leading, hidden, vocab, stored)
    if autocast and draw(st.booleans()):
        input = input.detach().to(dtype)
    bias = torch.randn(vocab).to(stored) if draw(st.booleans()) else None
    input, weight, bias = (
        x if x is None else relaid(x.detach().requires_grad_(draw(st.booleans())), draw(LAYOUTS))
        for x in (input, weight, bias)
    )

    options = draw(loss_options(target, vocab))
    options["ignore_index"] = ignore_some(draw, target, vocab)
    options["shift"] = draw(st.sampled_from([0, 0, 1, 2]))
    target = relaid(target.to(draw(st.sampled_from([torch.int64, torch.int16]))), draw(LAYOUTS))
    times_least = draw(st.sampled_from([None, 1, 2, 5, 12]))
    if times_least:
        with runner.autocast(autocast):
            least = runner.least_budget(input, weight, target, linear_bias=bias, **options)
        options["memory_budget"] = times_least * least

    upstream = upstream_for(dtype, target.shape if options["reduction"] == "none" else ())
    check_loss(
        runner,
        input,
        weight,
        target,
        linear_bias=bias,
        upstream=upstream,
        autocast=autocast,
        **options,
    )


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("scale", [1.0, 0.5])
def test_rows_that_are_long_enough_for_every_threads_main_loop(fast_runner, dtype, scale):
    input, weight, target = random_problem(40, 8, 9001, dtype)
    target[:4] = torch.tensor([0, 2047, 2048, 9000])
    check_loss(fast_runner, input, weight, target, upstream=torch.tensor(64.0), logit_scale=scale)
