"""A module gets a kernel only if the two compute the same, whatever the module looks like."""

import copy
import types

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import suregrad
from fused_bodies import TOKENS, check, fused_body, stirred
from fusing import fused_copy, layer_calls
from support import assert_close


class Normlike(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.gain, self.function, self.calls = nn.Parameter(torch.ones(8)), function, 0

    def forward(self, x):
        return self.function(self, x)


class MLPlike(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.a, self.b, self.c = nn.Linear(8, 12), nn.Linear(8, 12), nn.Linear(12, 8)
        self.function = function

    def forward(self, x):
        return self.function(self, x)


def unit(x, epsilon=1e-6):
    return x * (x.square().mean(-1, keepdim=True) + epsilon).rsqrt()


def counting(module, x):
    module.calls += 1
    return unit(x) * module.gain


class Rounding(nn.Linear):
    def forward(self, x):
        return super().forward(x.clamp(-1e4, 1e4))


LOOKALIKES = {
    "a detached factor": Normlike(lambda m, x: x * (unit(x) / x).detach() * m.gain),
    "epsilon outside the root": Normlike(
        lambda m, x: x / (x.square().mean(-1, True).sqrt() + 1e-6) * m.gain
    ),
    "a squared weight": Normlike(lambda m, x: unit(x) * m.gain.square()),
    "over tokens": Normlike(lambda m, x: unit(x.mT).mT * m.gain),
    "a far clamp": Normlike(lambda m, x: unit(x.clamp(max=1e6)) * m.gain),
    "a counter": Normlike(counting),
    "in place": Normlike(lambda m, x: unit(x.mul_(1)) * m.gain),
    "a clamped gate": MLPlike(lambda m, x: m.c(F.silu(m.a(x).clamp(max=1e3)) * m.b(x))),
    "a detached gate": MLPlike(lambda m, x: m.c(F.silu(m.a(x)).detach() * m.b(x))),
    "a residual": MLPlike(lambda m, x: x + m.c(F.silu(m.a(x)) * m.b(x))),
    "a scaled input": MLPlike(lambda m, x: m.c(F.silu(m.a(1.001 * x)) * m.b(x))),
    "inner dropout": MLPlike(lambda m, x: m.c(F.dropout(F.silu(m.a(x)) * m.b(x), 1e-4))),
    "nearly silu": MLPlike(lambda m, x: m.c(F.silu(1.001 * m.a(x)) * m.b(x))),
    "a far ReLU": MLPlike(lambda m, x: m.c(F.silu((y := m.a(x)) - (y - 50).relu()) * m.b(x))),
    "a scale for long inputs": Normlike(lambda m, x: unit(x) * m.gain * max(1, x.shape[1] / 16)),
    "a gate for long inputs": MLPlike(
        lambda m, x: m.c((F.silu if x.shape[1] < 16 else F.gelu)(m.a(x)) * m.b(x))
    ),
    "another gate without gradients": MLPlike(
        lambda m, x: m.c((F.silu if torch.is_grad_enabled() else F.gelu)(m.a(x)) * m.b(x))
    ),
    "no epsilon": Normlike(lambda m, x: unit(x, 0) * m.gain),
    "a clamped linear": Rounding(8, 8),
}
ALIKES = {
    "RMSNorm": Normlike(lambda m, x: m.gain * unit(x, 3e-4)),
    "gated MLP with gelu": MLPlike(lambda m, x: m.c(m.a(x) * F.gelu(m.b(x)))),
    "plain MLP with relu": nn.Sequential(
        nn.Linear(8, 9), nn.ReLU(True), nn.Linear(9, 8), nn.Dropout()
    ),
    "LayerNorm": nn.LayerNorm(8, elementwise_affine=False),
}


@pytest.mark.parametrize("name", LOOKALIKES | ALIKES)
def test_a_module_is_judged_by_what_it_does(name):
    model = stirred(
        nn.Sequential(nn.Embedding(30, 8), (LOOKALIKES | ALIKES)[name], nn.Linear(8, 30))
    )
    fused = fused_copy(model, head="2", layers=True)
    check(model, lambda m: F.cross_entropy(m(TOKENS).mT, TOKENS), fused)
    report = suregrad.fusion_report(fused)
    assert report.layers.get("1") == (name if name in ALIKES else None)
    assert ("1" in report.skipped) == (name in LOOKALIKES)


@pytest.mark.parametrize("width", [32, 64, 128, 384, 768, 16384])
def test_an_epsilon_too_small_for_the_probe_still_guards_a_row_of_zeros(width):
    fused = fused_body(nn.LayerNorm(width, eps=1e-12).half())
    with layer_calls() as calls:
        for tokens in ([20], [2, 20], [2, 2, 20], [2, 1, 2, 20]):
            assert fused(torch.zeros(*tokens, width).half()).eq(0).all()
    assert calls["norm"] == 4


def test_one_token_without_a_batch():
    norm = Normlike(lambda m, x: x * (x.square().sum(-1, True) + 1e-6).rsqrt() * m.gain)
    x = torch.randn(8)
    assert torch.equal(fused_body(norm)(x), norm(x))


@pytest.mark.parametrize("which", ["input", "hidden", "detached", "mean", "result"])
def test_a_module_that_stores_a_tensor_elsewhere_goes_on_doing_so(which):
    stored = []

    def storing(m, x):
        result = m.c(hidden := F.silu(m.a(x)) * m.b(x))
        found = {"input": x, "hidden": hidden, "detached": hidden.detach(), "result": result}
        stored.append(found.get(which, hidden.mean()))
        return result

    module, x = MLPlike(storing), torch.randn(20, 8)
    with pytest.warns(UserWarning, match="MLPlike on random values"):
        fused = fused_body(module)
    stored.clear()
    fused(x), module(x)
    assert len(stored) == 2
    assert_close(*stored, 2e-6)


@pytest.mark.parametrize("clamped", [False, True])
def test_a_module_that_starts_to_store_tensors_later_gets_a_warning(clamped):
    stored = []

    def storing(m, x):
        stored.append(hidden := F.silu(m.a(x)) * m.b(x))
        return m.c(hidden.clamp(max=1) if clamped else hidden)

    fused, x = fused_body(ALIKES["gated MLP with gelu"]), torch.randn(20, 8)
    fused.function = storing
    with pytest.warns(UserWarning, match="MLPlike on random values"):
        fused(x)
    stored.clear()
    fused(x)
    assert [len(each) for each in stored] == [20]


def test_a_factor_of_one_that_is_trained_elsewhere_gets_its_gradient():
    module = MLPlike(lambda m, x: m.c(F.silu(m.a(x)) * m.b(x) * m.shared.factor))
    module.shared = types.SimpleNamespace(factor=nn.Parameter(torch.tensor(1.0)))
    fused, x = fused_body(module), torch.randn(20, 8)
    for each in (fused, module):
        each(x).sum().backward()
    assert_close(fused.shared.factor.grad, module.shared.factor.grad, 2e-5)


def test_a_new_attribute_at_the_address_of_an_old_one():
    module = MLPlike(lambda m, x: m.c(m.act(m.a(x)) * m.b(x)))
    module.act, x = F.relu, torch.randn(20, 8)
    fused = fused_body(module)
    for module.act in (F.relu, F.gelu, F.silu) * 3:
        fused.act = None
        fused.act = lambda y: module.act(y)
        with layer_calls() as calls:
            assert_close(fused(x), module(x), 2e-6)
        assert calls["activate"] == 1


@pytest.mark.parametrize("order", [(0, 2, 1, 3), (2, 0, 1, 3), (0, 1, 3, 2)])
@pytest.mark.parametrize("name", ["RMSNorm", "LayerNorm"])
def test_a_norm_lays_out_its_result_as_before(name, order):
    norm = stirred(copy.deepcopy(ALIKES[name]))
    x = torch.randn(2, 3, 8, 8).permute(order).requires_grad_()
    with layer_calls() as calls:
        found, expected = fused_body(norm)(x), norm(x)
    assert found.stride() == expected.stride()
    assert calls["norm"] == (name == "LayerNorm" or order[-1] == 3)
    assert_close(found, expected, 2e-6)
    upstream = torch.randn_like(x)
    assert_close(*(torch.autograd.grad(y, x, upstream)[0] for y in (found, expected)), 2e-6)


def attending(mask):
    def forward(m, x):
        query, key = (each(x).unflatten(-1, (3, 4)).transpose(1, 2) for each in (m.a, m.b))
        return F.scaled_dot_product_attention(query, key, key, mask)

    return MLPlike(forward)


def test_attention_with_a_mask_for_each_head_gives_a_tensor_of_its_own():
    module, x = attending(torch.randn(3, 20, 20)), torch.randn(2, 20, 8, requires_grad=True)
    with layer_calls() as calls:
        results = [m(x).view(-1).square_().sum() for m in (fused_body(module), module)]
    assert calls["attention"] == 1
    assert_close(*(torch.autograd.grad(y, x)[0] for y in results), 2e-5)


def test_autocast_rounds_a_mask_as_in_torch():
    mask = torch.zeros(20, 20).index_fill(0, torch.tensor(0), torch.finfo().min)
    with torch.autocast("cpu", torch.bfloat16), layer_calls() as calls:
        result = fused_body(attending(mask))(torch.randn(2, 20, 8))
    assert calls["attention"] == 1
    assert result[:, :, 0].eq(0).all()
    assert result[:, :, 1:].abs().sum(-1).gt(0).all()
