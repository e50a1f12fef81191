"""Heads with 8-bit weights, which the chunked losses dequantise a tile at a time."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import suregrad
from support import assert_close, in_float64
from suregrad.losses import quantised

WIDTH, VOCAB, TOKENS = 16, 101, 12
SUM = nn.CrossEntropyLoss(reduction="sum")


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    monkeypatch.setattr(quantised, "_TILE_ELEMENTS", 40 * WIDTH)


@pytest.fixture
def computed_whole(monkeypatch):
    """The weights that were computed all at once."""
    found, original = [], quantised._Dequantised.computed
    monkeypatch.setattr(
        quantised._Dequantised, "computed", lambda self: found.append(self) or original(self)
    )
    return found


class Quantised(nn.Module):
    """`formula` takes the hidden states, the codes, a scale for each row, and a bias."""

    def __init__(self, formula):
        super().__init__()
        self.formula, self.kinds = formula, set()
        self.register_buffer("codes", torch.randint(-127, 128, (VOCAB, WIDTH), dtype=torch.int8))
        self.register_buffer("scales", (1 + torch.rand(VOCAB, 1)) / 500)
        self.bias = nn.Parameter(torch.randn(VOCAB))

    def forward(self, x):
        self.kinds.add(type(self.codes.float()))
        return self.formula(x, self.codes, self.scales, self.bias)


def check(head, loss=None, tolerance=2e-5):
    exact, hidden = copy.deepcopy(head).double(), torch.randn(TOKENS, WIDTH, requires_grad=True)
    target, wide = torch.randint(VOCAB, (TOKENS,)), in_float64(hidden)
    found = (loss or suregrad.ChunkedLoss(head, SUM, num_chunks=3))(hidden, target).sum()
    expected = SUM(exact(wide), target)
    (2 * found).backward()
    (2 * expected).backward()
    assert head.kinds == {quantised._Dequantised}
    for pair in (found, expected), (hidden.grad, wide.grad), (head.bias.grad, exact.bias.grad):
        assert_close(*pair, tolerance)


def scaled_rows(x, codes, scales, bias):
    return F.linear(x, codes.to(x.dtype) * scales, bias)


def scales_overwritten(x, codes, scales, bias):
    weight = codes * (own := scales.clone())
    own.zero_()
    return F.linear(x, weight, bias)


IN_TILES = {
    "scaled rows": scaled_rows,
    "scaled logits": lambda x, q, s, b: x.mm(q.t().to(x.dtype)) * s.flatten() + b,
    "promoted": lambda x, q, s, b: x @ (q * s).T + b,
    "zero point": lambda x, q, s, b: F.linear(x, (q.to(x.dtype) - 3) * s, b),
    "columns": lambda x, q, s, b: F.linear(x, (q * s).mT.mul(s[:, 0] * 300).detach().t(), b),
    "three dimensions": lambda x, q, s, b: F.linear(x[None], q * s, b)[0],
    "scales overwritten": scales_overwritten,
}


@pytest.mark.parametrize("name", IN_TILES)
@pytest.mark.parametrize("reduction", ["sum", "none"])
def test_the_whole_weight_is_never_computed(name, reduction, computed_whole):
    head, budget = Quantised(IN_TILES[name]), 32 * VOCAB * 4
    check(head, suregrad.LinearCrossEntropyLoss(head, reduction=reduction, memory_budget=budget))
    assert not computed_whole


def written_in_place(x, codes, scales, bias):
    weight = codes.to(x.dtype)
    view, earlier = weight.t(), weight / 1000
    weight.mul_(scales)
    return x @ view + F.linear(x, earlier) + F.linear(x, weight / 2, bias)


AT_ONCE = {
    "written in place": written_in_place,
    "groups": lambda x, q, s, b: F.linear(
        x, (q.to(x).view(VOCAB, 2, -1) * s[:, None]).flatten(1), b
    ),
    "trained scales": lambda x, q, s, b: F.linear(x, q * (s * b[:, None]), b),
    "a matrix added": lambda x, q, s, b: F.linear(x, q * s + torch.eye(VOCAB, WIDTH), b),
    "weight first": lambda x, q, s, b: ((q * s) @ x.T).T + b,
    "numpy": lambda x, q, s, b: F.linear(x, torch.from_numpy((q * s).numpy()), b),
    "pickled": lambda x, q, s, b: F.linear(x, pickle.loads(pickle.dumps(q * s)), b),
    "cloned": lambda x, q, s, b: F.linear(x, torch.from_dlpack((q * s).clone()), b),
}


@pytest.mark.parametrize("name", AT_ONCE)
def test_any_other_use_of_the_weight_is_right(name):
    check(Quantised(AT_ONCE[name]))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_with_gradients_off(mode, computed_whole):
    head, hidden, target = Quantised(scaled_rows), torch.randn(TOKENS, WIDTH), torch.arange(TOKENS)
    expected = SUM(copy.deepcopy(head).double()(hidden.double()), target)
    with mode():
        assert_close(suregrad.ChunkedLoss(head, SUM)(hidden, target), expected, 2e-5)
    assert head.kinds == {quantised._Dequantised}
    assert not computed_whole


def test_autocast_rounds_each_tile(computed_whole):
    head = Quantised(scaled_rows)
    loss = torch.autocast("cpu", torch.bfloat16)(suregrad.ChunkedLoss(head, SUM))
    check(head, loss, 4 * torch.finfo(torch.bfloat16).eps)  # the logits are rounded, as in torch
    assert not computed_whole


def test_what_cannot_be_followed_raises():
    hidden, target = torch.randn(TOKENS, WIDTH), torch.arange(TOKENS)
    head = Quantised(lambda x, q, s, b: x @ (q * s).t_())
    with pytest.raises(NotImplementedError, match="without the underscore"):
        suregrad.ChunkedLoss(head, SUM)(hidden, target)
    head = Quantised(lambda x, q, s, b: F.linear(x, (q * s, q.neg_())[0]))
    with pytest.raises(RuntimeError, match="changed in place"):
        suregrad.ChunkedLoss(head, SUM)(hidden, target)
