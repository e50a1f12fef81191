"""Runs the same code on a model and on its fused copy, and compares all that comes of it."""

import collections
import contextlib
import copy

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

import suregrad
from support import assert_close
from suregrad._core.patching import patched
from suregrad.layers import known_answers
from suregrad.layers.operators import Operator
from suregrad.losses import passes

V = 23
TOKENS = torch.arange(3 * 7).view(3, 7) * 5 % V
LABELS = TOKENS.flip(1).masked_fill(TOKENS % 4 == 0, -100)


def flat_loss(z, **options):
    return F.cross_entropy(z.reshape(-1, z.shape[-1]), LABELS.view(-1), **options)


class Doubling(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: torch.from_numpy(2 * x.detach().numpy()))
    backward = staticmethod(lambda ctx, upstream: 2 * upstream)


class Plain(nn.Module):
    def __init__(self, vocab=V, bias=True):
        super().__init__()
        self.embed, self.output = nn.Embedding(vocab, 8), nn.Linear(8, vocab, bias)

    def forward(self, tokens):
        return self.output(self.embed(tokens).tanh())


def fused_copy(model, strict=True, **options):
    options = {"head": "output", **options} if isinstance(model, Plain) else options
    return suregrad.fuse(copy.deepcopy(model), strict=strict, **options)


@contextlib.contextmanager
def kernel_calls():
    """Lists the shape of the input of each of our operators that runs, forward or backward."""
    calls, started = [], passes.started

    def counted(head, **others):
        calls.append(tuple(head.input.shape))
        return started(head, **others)

    with patched(passes, "started", counted):
        yield calls


@contextlib.contextmanager
def layer_calls():
    """Counts the calls of each of the layers' operators."""
    calls, run = collections.Counter(), Operator.run

    def counted(operator, call, *backend):
        calls[operator.name] += 1
        return run(operator, call, *backend)

    for dtypes in (
        [torch.float32],
        [torch.bfloat16],
        [torch.float16],
        [torch.float32, torch.bfloat16],
        [torch.bfloat16] * 2,
    ):
        known_answers.ensure(*dtypes)
    with patched(Operator, "run", counted):
        yield calls


class LogitRows(TorchDispatchMode):
    """Lists how many rows each real tensor has that torch makes with a row of `vocab` values."""

    def __init__(self, vocab, hidden=8):
        super().__init__()
        self.vocab, self.hidden, self.made = vocab, hidden, [0]

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        results = operation(*arguments, **(keywords or {}))
        for each in pytree.tree_leaves(results):
            is_real = type(each) is torch.Tensor and not each.is_meta and not operation.is_view
            if is_real and self.vocab in each.shape and each.numel() != self.vocab * self.hidden:
                self.made.append(each.numel() // self.vocab)
        return results


def outcome(model, loss_of):
    model.zero_grad()
    torch.manual_seed(1)
    loss = loss_of(model)
    loss.backward()
    return loss, [x.grad for x in model.parameters()]


def assert_same_gradients(found, expected, tolerance=2e-5):
    """Each parameter's, against its own size or a small share of the largest."""
    largest = max(float(x.detach().norm()) for x in expected if x is not None)
    for number, (mine, right) in enumerate(zip(found, expected, strict=True)):
        if right is None:
            assert mine is None or not mine.any()
        else:
            assert_close(mine, right, tolerance, f"gradient {number}", floor=0.05 * largest)


def check_fused(model, loss_of, fused=None, exact=torch.float64, tolerance=2e-5):
    """Against the unfused model in `exact`. A fused copy is strict, so it built no logits."""
    fused = fused or fused_copy(model)
    loss, gradients = outcome(fused, loss_of)
    expected, expected_gradients = outcome(copy.deepcopy(model).to(exact), loss_of)
    assert_close(loss, expected, tolerance, "loss", floor=1e-2)
    assert_same_gradients(gradients, expected_gradients, tolerance)
