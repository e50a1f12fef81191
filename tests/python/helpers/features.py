"""The soft targets, the fused layers and a stack of LSTMs, in one form for the stress tests."""

import copy
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import nn
from torch.nn import functional as F

import oracle
import suregrad


class Feature(NamedTuple):
    """Both functions take `tensors`, and return one tensor. `exact` takes them in float64."""

    tensors: list[torch.Tensor]
    ours: Callable
    exact: Callable
    trained: int  # how many of the tensors, from the first, get a gradient

    def outcome(self, tensors=None, upstream_like=lambda x: x, function=None):
        """The result, and the gradients."""
        tensors = [
            x.detach().requires_grad_(n < self.trained)
            for n, x in enumerate(tensors or self.tensors)
        ]
        result = (function or self.ours)(*tensors)
        upstream = torch.arange(result.numel()).view(result.shape).add(1).sin().to(result.dtype)
        wanted = tensors[: self.trained]
        return [result.detach(), *torch.autograd.grad(result, wanted, upstream_like(upstream))]


def _head(leading, width, vocab):
    weight = torch.randn(vocab, width) / width**0.5
    return [torch.randn(*leading, width), weight, torch.randn(vocab)]


def divergence(leading, width, vocab, **options):
    def of(function, **options):
        return lambda x, w, b, teacher, tw, tb, mask: function(
            x, w, teacher, tw, linear_bias=b, teacher_bias=tb, mask=mask, kind="jsd", **options
        )

    mask = torch.arange(torch.Size(leading).numel()).view(leading) % 4 != 2
    tensors = [*_head(leading, width, vocab), *_head(leading, width + 1, vocab), mask]
    ours = of(suregrad.linear_divergence, reduction="none", **options)
    return Feature(tensors, ours, of(oracle.linear_divergence, reduction="none"), 3)


def logprobs(leading, width, vocab, **options):
    def of(function, **options):
        return lambda x, w, b, ids: function(x, w, ids, linear_bias=b, **options)

    tensors = [*_head(leading, width, vocab), torch.randint(vocab, (*leading, 3))]
    return Feature(tensors, of(suregrad.token_logprobs, **options), of(oracle.token_logprobs), 3)


def top(leading, width, vocab, **options):
    k = min(vocab, 3)

    def ours(x, w, b):
        return suregrad.top_logprobs(x, w, k, linear_bias=b, **options).logprobs

    def exact(x, w, b):
        # Equal logits come in any order, so the gradients are those of the entries that ours chose.
        ids = suregrad.top_logprobs(x.float(), w.float(), k, linear_bias=b.float()).ids
        every = F.linear(x, w, b).log_softmax(-1)
        chosen = every.gather(-1, ids)
        return every.topk(k).values.detach() + (chosen - chosen.detach())

    return Feature(_head(leading, width, vocab), ours, exact, 3)


def rotated(x, cos, sin):
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


class Attention(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.inner, self.outer = nn.Linear(width, 3 * 64), nn.Linear(64, width)

    def forward(self, x):
        query, key, value = self.inner(x).unflatten(-1, (2, 96)).transpose(1, 2).chunk(3, -1)
        angles = (torch.arange(x.shape[1])[:, None] * torch.arange(32) % 7).to(x.dtype)
        query = rotated(query, angles.cos(), angles.sin())
        mixed = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        return self.outer(mixed.transpose(1, 2).flatten(2))


class MLP(nn.Module):
    def __init__(self, width, units):
        super().__init__()
        self.gate, self.up = nn.Linear(width, units), nn.Linear(width, units)
        self.down = nn.Linear(units, width)

    def forward(self, x):
        return self.down(F.silu(self.gate(x)) * self.up(x))


def _of_modules(ours, stock, inputs, call):
    """The parameters come after the inputs among the tensors."""
    names = [name for name, _ in stock.named_parameters()]

    def of(module):
        def run(*tensors):
            given = dict(zip(names, tensors[len(inputs) :], strict=True))
            return call(lambda *x: torch.func.functional_call(module, given, x), *tensors)

        return run

    tensors = [*inputs, *(x.detach() for x in stock.parameters())]
    return Feature(tensors, of(ours), of(stock), len(tensors))


def layers(leading, width, units):
    """It calls every kernel of the layers."""
    norm, head = nn.RMSNorm(width, eps=0.1), nn.Linear(width, 2)
    stock = nn.ModuleList([norm, Attention(width), MLP(width, units), head])
    fused = copy.deepcopy(stock)
    suregrad.fuse(fused, head=fused[3], layers=True)
    bodies = nn.Sequential(*fused[:3]), nn.Sequential(*stock[:3])
    return _of_modules(*bodies, [torch.randn(*leading, width)], lambda run, x, *_: run(x))


def lstm(leading, width, units):
    """`leading` is the batch and the time."""
    options = {"batch_first": True, "num_layers": 2, "bidirectional": True}
    ours, exact = (suregrad.LSTM(width, units, **options, backend=x) for x in ("auto", "portable"))
    state = [torch.randn(4, leading[0], units) for _ in range(2)]

    def call(run, x, h, c, *_):
        lengths = (leading[1] - torch.arange(leading[0])).clamp(min=0)
        output, final = run(x, (h, c), lengths)
        return torch.cat([each.flatten() for each in (output, *final)])

    return _of_modules(ours, exact, [torch.randn(*leading, width), *state], call)


FEATURES = [divergence, logprobs, top, layers, lstm]
