"""A backend whose nll_loss gives the right loss and a zero gradient for reduction="none"."""

from pathlib import Path

import pytest
import torch
from torch.nn import functional as F

import suregrad
from support import (
    Runner,
    assert_close,
    in_float64,
    needs_python_devices,
    random_problem,
    run_python,
)


def check_the_weighted_answer_loss(runner):
    """Both losses against log_softmax + gather, on answers whose first tokens weigh more."""
    hidden, weight, labels = random_problem((4, 24), 16, 300)
    weight.requires_grad_(False)
    labels[:, :12] = labels[:, 21:] = -100
    weights = torch.ones(4, 24)
    weights[:, 12], weights[:, 13:15] = 15.0, 5.0
    shares = (weights * (labels != -100))[:, 1:]

    exact = in_float64(hidden)
    logprobs = (exact @ weight.double().T)[:, :-1].log_softmax(-1)
    picked = logprobs.gather(-1, labels[:, 1:, None].clamp(min=0))[..., 0]
    expected = -(picked * shares).sum() / shares.sum()
    expected.backward()

    logits = F.linear(runner.move(hidden), runner.move(weight))[:, :-1].contiguous().view(-1, 300)
    losses = runner.call(
        suregrad.cross_entropy, logits, labels[:, 1:].reshape(-1), reduction="none"
    )
    fused = runner.loss(hidden, weight, labels, token_weight=weights, shift=1)
    for loss in ((losses * shares.reshape(-1)).sum() / shares.sum(), fused):
        assert_close(loss, expected, 2e-5)
        assert_close(torch.autograd.grad(loss, hidden)[0], exact.grad, 2e-5)


@pytest.mark.filterwarnings(
    "ignore:.*[Oo]verriding a previously registered kernel", "ignore:Warning only once"
)
@pytest.mark.parametrize("backend", ["native", "portable"])
def test_a_faulty_cpu_kernel_does_not_reach_our_losses(backend):
    library = torch.library.Library("aten", "IMPL")
    library.impl("nll_loss_backward", lambda upstream, input, *rest: torch.zeros_like(input), "CPU")
    try:
        logits = torch.randn(4, 5, requires_grad=True)
        F.cross_entropy(logits, torch.arange(4), reduction="none").sum().backward()
        assert not logits.grad.any()
        check_the_weighted_answer_loss(Runner(backend))
    finally:
        library._destroy()


@pytest.mark.sweep
@needs_python_devices
def test_an_imitated_device_without_float64():
    result = run_python(Path(__file__).with_name("on_imitated_device.py"))
    assert "all checks ran" in result.stdout
