"""Random programs on deferred logits give what they give on real ones."""

import random
import warnings

import numpy as np
import pytest
import torch
from torch.distributions import Categorical
from torch.nn import functional as F

import suregrad
from fusing import TOKENS, Doubling, Plain, V, assert_same_gradients, fused_copy, outcome
from support import assert_close

Warns = suregrad.LogitsMaterializedWarning


def random_step(rng, z):
    """An operation, as a function, for a tensor of z's shape."""
    a, b = rng.randrange(z.ndim), rng.randrange(z.ndim)
    size, number = z.shape[a], rng.choice([-1.5, 0.5, 2, 3.0])
    start, picks = rng.randrange(size), [rng.randrange(size) for _ in range(3)]
    before, mask = (
        (slice(None),) * a,
        torch.tensor([n == start or rng.random() < 0.5 for n in range(size)]),
    )
    order = rng.sample(range(z.ndim), z.ndim)

    generator = torch.Generator().manual_seed(rng.randrange(1 << 30))
    other = torch.randn([rng.choice([1, n]) for n in z.shape], generator=generator)
    ids = torch.randint(size, (*z.shape[:a], 2, *z.shape[a + 1 :]), generator=generator)
    pairs = torch.randint(z.shape[b], (3,), generator=generator)

    def two_lists(x):
        index = [slice(None)] * x.ndim
        index[a], index[b] = picks, pairs
        return x[tuple(index)]

    def assigned(x, index):
        x[index] = number
        return x

    def without_gradients(x):
        with torch.no_grad():
            return x * 1.0

    return rng.choice(
        [
            lambda x: x * number,
            lambda x: number * x,
            lambda x: x / number,
            torch.neg,
            torch.tanh,
            lambda x: x.transpose(a, b),
            lambda x: x.permute(order),
            lambda x: x.movedim(a, b),
            lambda x: x.flatten(min(a, b), max(a, b)),
            lambda x: x.reshape(-1, x.shape[-1]),
            lambda x: x.unsqueeze(a),
            lambda x: x.squeeze(a) if x.ndim > 1 else x,
            lambda x: x[None],
            lambda x: x[(*before, slice(start, None))],
            lambda x: x[(*before, slice(None, None, 2))],
            lambda x: x[(*before, mask)],
            lambda x: x[(*before, picks)],
            lambda x: x[..., None, :],
            lambda x: x.select(a, start) if x.ndim > 1 else x,
            lambda x: x.narrow(a, start, 1),
            lambda x: x.split(2, a)[-1],
            lambda x: x.log_softmax(a),
            lambda x: x.log_softmax(-1),
            lambda x: x + torch.arange(x.shape[-1]) / 9,
            lambda x: x + x.tanh(),
            torch.Tensor.contiguous,
            torch.clone,
            torch.Tensor.double,
            torch.Tensor.float,
            lambda x: x + x.detach(),
            lambda x: x + without_gradients(x),
            lambda x: x.mul_(number),
            lambda x: x.flip(a),
            Doubling.apply,
            lambda x: x * other,
            lambda x: other - x,
            lambda x: x.add_(other),
            lambda x: x.masked_fill(other > 0.5, number),
            lambda x: x.masked_fill_(other > 0.5, number),
            lambda x: torch.where(x > other, x, x * number),
            lambda x: x.clamp(-0.4, 0.6),
            lambda x: x.softmax(a),
            lambda x: x.softmax(-1) * x.log_softmax(-1),
            lambda x: x - x.mean(a, keepdim=True),
            lambda x: x - x.amax(a, keepdim=True),
            lambda x: x - x.logsumexp(a, keepdim=True),
            lambda x: F.normalize(x + 0.1, dim=a),
            lambda x: x.cumsum(a),
            lambda x: x.roll(start, a),
            lambda x: x.index_select(a, torch.tensor(picks)),
            lambda x: x.take_along_dim(ids, a),
            lambda x: x.scatter(a, ids, number),
            lambda x: x.unsqueeze(a).expand(*x.shape[:a], 2, *x.shape[a:]),
            lambda x: torch.cat([x, x.sin()], a),
            lambda x: x + x.flip(a),
            lambda x: F.pad(x, (1, 0)),
            lambda x: assigned(x, (*before, mask)),
            lambda x: assigned(x, (*before, start)),
            lambda x: assigned(x, x.detach() > 0.3),
            two_lists,
            F.gelu,
            torch.Tensor.sigmoid_,
        ]
    )


def random_ending(rng, z):
    dim = rng.choice([d for d in range(z.ndim) if z.shape[d] == V] or [z.ndim - 1])
    shape = (*z.shape[:dim], *z.shape[dim + 1 :])
    labels = torch.tensor([rng.randrange(z.shape[dim]) for _ in range(int(np.prod(shape)))]).view(
        shape
    )
    every_row = torch.arange(labels.numel())
    return rng.choice(
        [
            lambda x: F.cross_entropy(x.movedim(dim, min(1, x.ndim - 1)), labels, reduction="none"),
            lambda x: F.nll_loss(x.movedim(dim, min(1, x.ndim - 1)), labels),
            lambda x: x.gather(dim, labels.unsqueeze(dim)),
            lambda x: x.logsumexp(dim),
            lambda x: x.sum(dim),
            lambda x: x.mean(dim),
            lambda x: x.amax(dim),
            lambda x: x.var(dim, correction=0),
            lambda x: x.square().mean(),
            lambda x: x.logsumexp(tuple(range(x.ndim))),
            lambda x: (x.softmax(dim) * x.log_softmax(dim)).sum(dim),
            lambda x: Categorical(logits=x.movedim(dim, -1)).log_prob(labels),
            lambda x: x.movedim(dim, -1).reshape(-1, x.shape[dim])[every_row, labels.flatten()],
            lambda x: suregrad.token_stats(x.movedim(dim, -1), labels).entropy,
        ]
    )


def random_program(seed, logits):
    """Each step works on any earlier tensor, so views and in-place writes meet."""
    rng, tensors, steps = random.Random(seed), [logits], []
    for _ in range(rng.randrange(1, 7)):
        place = rng.choice([-1, -1, rng.randrange(len(tensors))])
        steps.append((place, step := random_step(rng, tensors[place])))
        tensors.append(step(tensors[place]))
    places = [-1, rng.randrange(len(tensors))]
    endings = [(place, random_ending(rng, tensors[place])) for place in places]

    def run(model):
        tensors = [model(TOKENS)]
        for place, step in steps:
            tensors.append(step(tensors[place]))
        results = [ending(tensors[place]).double().flatten() for place, ending in endings]
        return sum((x * torch.linspace(1, 2, len(x))).mean() for x in results)

    return run


def _seeds(start, *marks):
    return pytest.param(range(start, start + 250), marks=marks, id=str(start))


@pytest.mark.parametrize(
    "seeds",
    [_seeds(0), *(_seeds(x, pytest.mark.sweep) for x in range(250, 3000, 250))],
)
def test_random_programs(seeds):
    model = Plain().double()
    copies = [fused_copy(model, strict=False, memory_budget=x) for x in (None, 1 << 14)]
    compared, deferred = 0, 0
    for seed in seeds:
        try:
            program = random_program(seed, model(TOKENS))
            expected, expected_gradients = outcome(model, program)
        except RuntimeError:  # autograd refuses some in-place writes
            continue
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", Warns)
            loss, gradients = outcome(copies[seed % 2], program)
        assert_close(loss, expected, 2e-6, f"the loss of program {seed}", floor=1.0)
        assert_same_gradients([*gradients, loss * 0 + 1], [*expected_gradients, expected * 0 + 1])
        built = any(each.category is Warns for each in caught)
        compared, deferred = compared + 1, deferred + (not built)
    assert compared > 200
    assert 80 < deferred < compared
