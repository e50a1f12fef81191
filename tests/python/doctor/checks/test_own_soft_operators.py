"""The doctor checks suregrad's soft-target operators: healthy, and with a backend that is wrong."""

import pytest
import torch
from torch import nn

import suregrad
from setups import Setup, adamw, only_error
from suregrad import backends

TOKENS, VOCAB = (3, 14), 300


def losses_of(head):
    ids = torch.randint(VOCAB, (*TOKENS, 4)).masked_fill(torch.rand(*TOKENS, 4) < 0.5, -100)
    shares, scale = torch.rand(*TOKENS, VOCAB).softmax(-1), torch.rand(3, 1) + 0.5
    teacher = [torch.randn(*TOKENS, 6).to(head.weight), torch.randn(VOCAB, 6).to(head.weight)]
    options = {"linear_bias": head.bias, "logit_scale": scale, "softcap": 7.0}
    mask, small = torch.rand(TOKENS) < 0.8, {"memory_budget": 1 << 16, **options}
    return {
        "ids": lambda x: -suregrad.token_logprobs(x, head.weight, ids, **options).mean(),
        "top": lambda x: -suregrad.top_logprobs(x, head.weight, 5, **options).logprobs.mean(),
        "probabilities": lambda x: suregrad.linear_cross_entropy(
            x, head.weight, shares, label_smoothing=0.1, z_loss=0.01, shift=1, **options
        ),
        "logits": lambda x: suregrad.cross_entropy(head(x).mT, head(x.flip(0)).softmax(-1).mT),
        "kl": lambda x: suregrad.linear_divergence(x, head.weight, *teacher, mask=mask, **small),
        "jsd": lambda x: suregrad.linear_divergence(
            x, head.weight, *teacher, kind="jsd", **options
        ),
    }


def setup_of(name, dtype=torch.float32):
    model = nn.Sequential(nn.Linear(8, 16), nn.Linear(16, VOCAB)).to(dtype)
    x, loss = torch.randn(*TOKENS, 8).to(dtype), losses_of(model[1])[name]
    return Setup(model, lambda: loss(model[0](x)), adamw(model, lr=0.05))


NAMES = list(losses_of(nn.Linear(16, VOCAB)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.sweep
def test_a_healthy_loss_is_checked_and_passes(name, dtype):
    report = suregrad.diagnose(*setup_of(name, dtype))
    assert report.ok, str(report)
    assert not report.unchecked


@pytest.mark.parametrize("name", NAMES)
def test_a_gradient_that_is_a_tenth_too_large_is_found(name, monkeypatch):
    setup, backend = setup_of(name), backends.SOFT_BACKENDS["native"]
    setup.step()  # the first-use check would find it too

    def spoiled(method):
        return lambda *given: (method(*given), given[-1].input.mul_(1.1))

    for method in ("backward", "forward_backward"):
        monkeypatch.setattr(backend, method, spoiled(getattr(backend, method)))
    assert only_error(setup, "wrong_result").op.startswith("suregrad.soft")
