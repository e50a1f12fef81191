"""A step that was captured in a graph is replayed on new labels, good and bad.

Without a GPU, the cases run on an imitated device, in a process of their own.
"""

import contextlib
import functools
import os
import sys

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import imitated_gpu
import oracle
import pocl
import suregrad
from support import (
    GRADIENT_TOLERANCE,
    LOSS_TOLERANCE,
    assert_close,
    in_float64,
    needs_python_devices,
    run_python,
)
from suregrad.backends import devices, first_use
from suregrad.backends.gpu import runtime

TOKENS, HIDDEN, VOCAB = 48, 16, 300


def linear(input, head, target, **options):
    return suregrad.linear_cross_entropy(input, head.weight, target, **options)


def frozen(input, head, target, **options):
    return suregrad.linear_cross_entropy(input, head.weight.detach(), target, **options)


def per_token(input, head, target, **options):
    losses = linear(input, head, target, reduction="none", **options)
    return losses.sum() / (target != -100).sum().clamp(min=1)


def with_global_divisor(input, head, target, **options):
    return linear(input, head, target, divisor=suregrad.global_divisor([target]), **options)


def from_token_stats(input, head, target, **options):
    stats = suregrad.token_stats(input, head.weight, target, **options)
    return -stats.logprob.sum() / (target != -100).sum().clamp(min=1)


def from_token_logprobs(input, head, target, **options):
    scale = torch.ones_like(target, dtype=torch.float32).masked_fill(target == -100, torch.nan)
    logprobs = suregrad.token_logprobs(
        input, head.weight, target[:, None], logit_scale=scale, **options
    )
    return -logprobs.sum() / (target != -100).sum().clamp(min=1)


def from_a_teacher(input, head, target, **options):
    """A teacher that is sure of the label. A bad label gives it a scale that is not finite."""
    entries = torch.arange(VOCAB, device=target.device)
    rows = (entries == target[:, None]).to(input.dtype)
    weight = (entries == entries[:, None]).to(input.dtype)
    options.update(mask=target != -100, teacher_logit_scale=100 / rows.sum(1).float())
    return suregrad.linear_divergence(input, head.weight, rows, weight, **options)


def on_logits(input, head, target, **options):
    return suregrad.cross_entropy(F.linear(input.float(), head.weight.float()), target, **options)


def fused(input, head, target, **options):
    model = suregrad.fuse(nn.Sequential(head), head=head, strict=True, **options)
    loss = F.cross_entropy(model(input).float(), target)
    suregrad.unfuse(model)
    return loss


def by_chunks(input, head, target, **options):
    def widened(rows):
        return F.linear(rows.float(), head.weight.float())

    return suregrad.LinearCrossEntropyLoss(widened, memory_budget=1 << 30, **options)(input, target)


LOSSES = [linear, frozen, per_token, with_global_divisor, from_token_stats, on_logits, fused]
LOSSES += [by_chunks, from_token_logprobs, from_a_teacher]
DTYPES = [torch.float32, torch.bfloat16]


def check_replays(loss_of, dtype, backend, device, capture):
    head = nn.Linear(HIDDEN, VOCAB, bias=False).to(dtype).to(device)
    input = torch.randn(TOKENS, HIDDEN).to(dtype).to(device).requires_grad_()
    target = torch.randint(VOCAB, (TOKENS,)).to(device)
    trained = [input] if loss_of is frozen else [input, head.weight]

    def step():
        loss = loss_of(input, head, target, backend=backend)
        return loss.detach(), torch.autograd.grad(loss, trained)

    step()
    with capture() as replay:
        loss, gradients = step()

    def replay_on(rows, labels):
        input.detach().copy_(rows)
        target.copy_(labels)
        replay()

    def check_a_good_batch():
        rows, labels = torch.randn(TOKENS, HIDDEN).to(dtype), torch.randint(VOCAB, (TOKENS,))
        labels[torch.rand(TOKENS) < 0.25] = -100
        exact = [in_float64(x.cpu().requires_grad_()) for x in (rows, head.weight.detach())]
        expected = oracle.linear_cross_entropy(*exact, labels)
        expected.backward()
        if loss_of is not on_logits:  # whose own product reads every row
            rows = rows.detach().masked_fill((labels < 0)[:, None], torch.nan)
        replay_on(rows, labels)
        assert_close(loss, expected, LOSS_TOLERANCE, "loss")
        for gradient, operand in zip(gradients, exact, strict=False):
            assert_close(gradient, operand.grad, GRADIENT_TOLERANCE[dtype], "gradient")

    check_a_good_batch()
    for bad in (VOCAB, -1, 2**40):
        replay_on(
            torch.randn(TOKENS, HIDDEN), torch.arange(TOKENS).index_fill(0, torch.tensor(5), bad)
        )
        assert loss.cpu().isnan()
        assert all(gradient.cpu().isnan().all() for gradient in gradients)
    replay_on(torch.randn(TOKENS, HIDDEN), torch.full((TOKENS,), -100))
    assert loss.item() == 0
    assert not any(gradient.cpu().any() for gradient in gradients)
    check_a_good_batch()


@contextlib.contextmanager
def cuda_capture():
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        yield graph.replay


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
@pytest.mark.parametrize("backend", ["auto", "portable"])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("loss_of", LOSSES)
def test_on_a_gpu(loss_of, dtype, backend):
    with torch.cuda.stream(torch.cuda.Stream()):  # autograd must not go back to the default one
        check_replays(loss_of, dtype, backend, "cuda", cuda_capture)


@needs_python_devices
@pytest.mark.parametrize("kernels", ["torch", *["pocl"] * ("SUREGRAD_TEST_POCL" in os.environ)])
@pytest.mark.sweep
def test_on_an_imitated_device(kernels):
    assert "all cases ran" in run_python(__file__, kernels).stdout


def on_an_imitated_device(kernels):
    import imitated_device

    patch, device = pytest.MonkeyPatch(), imitated_device.DEVICE
    imitated_gpu.install(patch)
    patch.setattr(devices, "is_capturing", imitated_device.is_capturing)

    def launch(*arguments):
        step = functools.partial(pocl.launch, 32, *arguments)
        step()
        imitated_device.record(step)

    patch.setitem(runtime.LAUNCHERS, device.type, launch)
    backend = "gpu" if kernels == "pocl" else "portable"
    for loss_of in LOSSES:
        for dtype in DTYPES:
            print(loss_of.__name__, dtype)
            check_replays(loss_of, dtype, backend, device, imitated_device.capture)

    first_use.forget()
    operands = [
        torch.ones(2, 2).to(device),
        torch.ones(3, 2).to(device),
        torch.arange(2).to(device),
    ]
    with imitated_device.capture(), pytest.raises(suregrad.BackendError, match="one step before"):
        suregrad.linear_cross_entropy(*operands, backend=backend)
    print("all cases ran")


if __name__ == "__main__":
    torch.manual_seed(0)
    on_an_imitated_device(sys.argv[1])
