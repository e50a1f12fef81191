"""Seeded random problems against float64: shapes, strides, dtypes, options and budgets."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from support import DTYPES, check_loss, random_problem


def near(*edges):
    return st.sampled_from([edge + step for edge in edges for step in (-1, 0, 1)])


def relaid(tensor, layout):
    """The same values with other strides."""
    values = tensor.detach()
    if layout == "transposed":
        order = tuple(reversed(range(values.ndim)))
        values = values.permute(order).contiguous().permute(order)
    elif layout == "every other":
        values = torch.stack([values, values], dim=-1)[..., 0]
    elif layout == "inside a larger one":
        larger = values.new_full([size + 3 for size in values.shape], 7)
        values = larger[tuple(slice(1, size + 1) for size in values.shape)].copy_(values)
    return values.requires_grad_(tensor.requires_grad)


LAYOUTS = st.sampled_from(["contiguous", "transposed", "every other", "inside a larger one"])
LEADING = st.one_of(
    st.tuples(st.one_of(st.integers(8, 70), near(16, 32, 64, 192, 384), st.integers(400, 900))),
    st.tuples(st.integers(2, 4), st.integers(6, 70)),
    st.tuples(st.just(2), st.integers(1, 3), st.integers(6, 20)),
)
HIDDEN = st.one_of(st.integers(4, 40), near(16, 64, 192, 320, 512))
VOCAB = st.one_of(st.integers(8, 40), near(192, 384), st.integers(400, 1300))


@st.composite
def loss_options(draw, target, vocab):
    options = {"reduction": draw(st.sampled_from(["mean", "sum", "none"]))}
    choices = {
        "weight": torch.rand(vocab) + 0.5,
        "label_smoothing": 0.1,
        "token_weight": torch.rand(target.shape) * 3,
        "logit_scale": draw(st.sampled_from([0.25, 1.7, -1.0])),
        "softcap": draw(st.sampled_from([3.0, 30.0])),
        "z_loss": 0.01,
    }
    if options["reduction"] == "mean":
        choices["divisor"] = draw(st.sampled_from([37, torch.tensor(5.5)]))
    for name in draw(st.sets(st.sampled_from(sorted(choices)))):
        options[name] = choices[name]
    return options


def ignore_some(draw, target, vocab):
    """Marks a share of the tokens, but not the last four, and returns the ignore_index."""
    ignore_index = draw(st.sampled_from([-100, -1, 0]))
    ignored = torch.rand(target.shape) < draw(st.sampled_from([0.0, 0.3, 0.9]))
    target[ignored] = ignore_index
    target[..., -4:] = torch.randint(1, vocab, target[..., -4:].shape)
    return ignore_index


def upstream_for(dtype, shape):
    """float16 gets a loss scale, without which its gradients would be subnormal."""
    scale = 64.0 if dtype == torch.float16 else 1.0
    return scale * (torch.randn(shape) if shape else torch.tensor(-1.5))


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
        with torch.autocast(runner.device, dtype=autocast, enabled=autocast is not None):
            least = runner.least_budget(input, weight, target, linear_bias=bias, **options)
        options["memory_budget"] = times_least * least

    upstream = upstream_for(dtype, target.shape if options["reduction"] == "none" else ())
    check_loss(
        runner, input, weight, target, linear_bias=bias, upstream=upstream, autocast=autocast, **options
    )
