"""Our losses are checked on a sample where they are too large for float64: here, at any size."""

import functools

import pytest
import torch

import suregrad
from setups import Setup, adamw, only_error
from suregrad._core import torch_private
from suregrad.doctor.reference import check
from suregrad.doctor.reference.check import Checker
from suregrad.doctor.reference.formulas import own_large
from suregrad.doctor.reference.rules import Arguments
from suregrad.losses.signatures import GradientOutputs, LossOutputs, StatsOutputs
from suregrad.losses.soft.signatures import SoftGradientOutputs, SoftOutputs

TOKENS, HIDDEN, VOCAB = (3, 30), 8, 300
OUTPUTS = {
    "loss": LossOutputs,
    "token_stats": StatsOutputs,
    "gradients": GradientOutputs,
    "soft": SoftOutputs,
    "soft_gradients": SoftGradientOutputs,
}


@pytest.fixture(autouse=True)
def everything_is_large(monkeypatch):
    """A sample is then 16 tokens or entries, and a gradient is compared in several pieces."""
    monkeypatch.setattr(own_large, "MOST_PRODUCTS", 1)
    monkeypatch.setattr(own_large, "_SAMPLED_PRODUCTS", 1)
    monkeypatch.setattr(own_large, "_BLOCK_ELEMENTS", 2000)
    monkeypatch.setattr(check, "_PIECE", 512)


class Checking(torch_private.DispatchMode):
    """Checks each of our operators' calls as it is, and then with one output spoiled at a time."""

    def __init__(self, faults=()):
        super().__init__()
        self.faults, self.healthy, self.missed, self.spoiled = faults, [], [], set()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        if operation.namespace != "suregrad":
            return result

        def verdict(outputs):
            with torch.no_grad():
                return Checker().begin(operation, Arguments(args, {}))(outputs)

        self.healthy.append(verdict(result))
        outputs = OUTPUTS[operation.__name__.split(".")[0]](*result)
        for name, output in outputs._asdict().items():
            matters = name in ("loss", "logprob", "logprobs") or name.endswith("gradient")
            for fault in self.faults if matters and output.any() else ():
                self.spoiled.add(name)
                if not verdict(outputs._replace(**{name: fault(output.clone())})).mismatch:
                    self.missed.append((str(operation), name, fault.__name__))
        return result


def problem(dtype, confident=False):
    x, head, bias = torch.randn(*TOKENS, HIDDEN), torch.randn(VOCAB, HIDDEN), torch.randn(VOCAB)
    labels = torch.randint(VOCAB, TOKENS)
    if confident:
        head = torch.nn.functional.normalize(head) * 12
        x = head[labels]
    labels = labels.masked_fill(torch.rand(TOKENS) < 0.3, -100)
    return *(each.to(dtype).requires_grad_() for each in (x, head, bias)), labels


def loss(x, head, bias, y, **options):
    return suregrad.linear_cross_entropy(x, head, y, linear_bias=bias, **options)


def every_option(x, head, bias, y):
    options = {"weight": torch.rand(VOCAB) + 0.5, "token_weight": torch.rand(TOKENS) + 0.5}
    options.update(label_smoothing=0.1, shift=1, softcap=9.0, z_loss=0.01)
    return loss(x, head, bias, y, logit_scale=torch.rand(3, 1) + 0.5, **options)


def stats(x, head, bias, y):
    found = suregrad.token_stats(x, head, y, linear_bias=bias)
    return found.logprob + found.entropy / 2 + found.logsumexp / 4


def probabilities(x, head, bias, y):
    shares = (4 * torch.randn(*TOKENS, VOCAB)).softmax(-1).to(x.dtype).requires_grad_()
    return loss(x, head, bias, shares, weight=torch.rand(VOCAB), label_smoothing=0.1, z_loss=0.01)


def divergence(x, head, bias, y, gap=0.5, **options):
    teacher = [(each + gap * torch.randn_like(each)).detach() for each in (x, head)]
    options.update(linear_bias=bias, teacher_bias=bias.detach(), mask=y >= 0)
    return suregrad.linear_divergence(x, head, *teacher, **options)


CALLS = {
    "mean": loss,
    "gradients in forward": functools.partial(loss, memory_budget=1 << 15, backend="portable"),
    "per token": functools.partial(loss, reduction="none", backend="portable"),
    "frozen head": lambda x, head, bias, y: loss(x, head.detach(), None, y),
    "every option": every_option,
    "stats": stats,
    "ids": lambda x, head, bias, y: suregrad.token_logprobs(
        x, head, torch.stack([y, y.flip(1)], -1), linear_bias=bias
    ),
    "top": lambda x, head, bias, y: suregrad.top_logprobs(x, head, 3).logprobs,
    "probabilities": probabilities,
    "kl": divergence,
    "reverse_kl": functools.partial(divergence, kind="reverse_kl", reduction="none"),
    "jsd": functools.partial(divergence, kind="jsd", beta=0.2, softcap=9.0),
}
HARD_CALLS = {
    "no labels": lambda x, head, bias, y: loss(x, head, bias, y * 0 - 100),
    "all masked": lambda x, head, bias, y: divergence(x, head, bias, y * 0 - 100),
    "one token": lambda x, head, bias, y: loss(x[0, 0], head, bias, y[0, 0].clamp(min=0)),
    "nearly agree": functools.partial(divergence, gap=1e-3),
    "nearly agree, jsd": functools.partial(divergence, gap=1e-3, kind="jsd"),
}


def checked(call, operands, faults=()):
    with Checking(faults) as checking:
        result = call(*operands)
        result.backward(torch.rand_like(result) + 0.5)
    assert checking.healthy
    assert [x for x in checking.healthy if x.mismatch or x.unverifiable or not x.compared] == []
    return checking


def too_large(output):
    return output * 1.05


def zeros_in_the_last_third(output):
    output.view(-1)[-max(output.numel() // 3, 1) :] = 0
    return output


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(x, marks=[pytest.mark.sweep] * (x not in ("every option", "jsd")))
        for x in CALLS
    ],
)
def test_a_right_call_passes_and_a_wrong_output_does_not(name):
    checking = checked(CALLS[name], problem(torch.float32), [too_large, zeros_in_the_last_third])
    assert checking.missed == []
    assert "input_gradient" in checking.spoiled
    assert "weight_gradient" in checking.spoiled or name == "frozen head"


@pytest.mark.filterwarnings("ignore::suregrad.NoLabelsWarning")
@pytest.mark.parametrize("confident", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("name", CALLS | HARD_CALLS)
@pytest.mark.sweep
def test_no_false_alarm(name, dtype, confident):
    checked((CALLS | HARD_CALLS)[name], problem(dtype, confident))


def test_a_backend_that_is_wrong_in_every_call_is_not_taken_for_the_reference(monkeypatch):
    """The logsumexps that the check asks the backend for are then as wrong as the loss."""
    model = torch.nn.Linear(HIDDEN, VOCAB)
    x, labels = torch.randn(*TOKENS, HIDDEN), torch.randint(VOCAB, TOKENS)
    setup = Setup(model, lambda: loss(x, model.weight, model.bias, labels), adamw(model))
    assert suregrad.diagnose(*setup).unchecked == []
    backend = suregrad.backends.BACKENDS["native"]
    forward = backend.forward

    def wrong_for_late_tokens(*given):
        found = forward(*given)
        found.nll[60:] += 0.1
        found.logsumexp[60:] += 0.1
        return found

    monkeypatch.setattr(backend, "forward", wrong_for_late_tokens)
    assert only_error(setup, "wrong_result").op == "suregrad.loss.default"
