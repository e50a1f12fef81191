"""Hypothesis strategies for shapes, strides and options."""

import torch
from hypothesis import strategies as st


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
