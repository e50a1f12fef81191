"""The gradient that reaches the optimizer is not the slope of the loss."""

import contextlib
import functools

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from mistakes import data
from mistakes.catalogue import SEVERAL_STEPS, Program, adamw, descend, mistake
from mistakes.data import CLASSES, FEATURES
from mistakes.networks import GPT, WIDTH, classification, language_modelling, mlp

KIND = "wrong_gradient"


class Sandwich(nn.Module):
    """A classifier that applies `middle` between its two layers."""

    def __init__(self, middle):
        super().__init__()
        self.first, self.last = nn.Linear(FEATURES, WIDTH), nn.Linear(WIDTH, CLASSES)
        self.middle = middle

    def forward(self, x):
        return self.last(self.middle(self.first(x)))


@mistake(KIND)
def branch_through_numpy(wrong):
    """One of two branches from the same layer goes through NumPy and back."""

    def two_branches(x):
        wave = torch.from_numpy(np.sin(x.detach().numpy())) if wrong else torch.sin(x)
        return F.gelu(x) + wave

    model = Sandwich(two_branches)
    return Program(model, classification(model))


@mistake(KIND)
def head_tied_through_data(wrong):
    """The head reads the embedding's `.data`, so only the input side trains it."""

    class TiedGPT(GPT):
        def forward(self, ids):
            weight = self.wte.weight.data if wrong else self.wte.weight
            return F.linear(self.hidden(ids), weight) / WIDTH**0.5

    model = TiedGPT()
    del model.head
    return Program(model, language_modelling(model))


@mistake(KIND)
def penalty_added_as_item(wrong):
    """An L2 penalty is added to the loss as a Python number."""
    model = mlp()
    task = classification(model)

    def loss(number):
        penalty = sum(x.pow(2).sum() for x in model.parameters())
        return task(number) + 0.01 * (penalty.item() if wrong else penalty)

    return Program(model, loss)


@mistake(KIND)
def terms_gathered_in_a_new_tensor(wrong):
    """Auxiliary losses are collected with torch.tensor, where torch.stack was needed."""
    model = mlp()

    def loss(number):
        features, classes = data.table(number)
        hidden = model[:2](features)
        logits = model[2:](hidden)
        terms = [hidden.abs().mean(), logits.logsumexp(-1).pow(2).mean()]
        auxiliary = torch.tensor(terms) if wrong else torch.stack(terms)
        return F.cross_entropy(logits, classes) + 0.1 * auxiliary.sum()

    return Program(model, loss)


@mistake(KIND)
def checkpoint_without_random_state(wrong):
    """A checkpointed block draws other dropout masks when it is recomputed."""

    class CheckpointedGPT(GPT):
        def run_block(self, block, x, mask):
            return checkpoint(block, x, mask, use_reentrant=True, preserve_rng_state=not wrong)

    model = CheckpointedGPT(dropout=0.2)
    return Program(model, language_modelling(model))


@mistake(KIND)
def checkpoint_with_noise_from_numpy(wrong):
    """Noise comes from NumPy inside a checkpoint, which restores only torch's generators."""

    def noisy(x):
        noise = (
            torch.from_numpy(np.random.randn(*x.shape)).float() if wrong else torch.randn_like(x)
        )
        return torch.tanh(x * (1 + 0.5 * noise))

    np.random.seed(0)
    model = Sandwich(lambda x: checkpoint(noisy, x, use_reentrant=False))
    return Program(model, classification(model))


@mistake(KIND)
def extension_overwrites_its_input(wrong):
    """A fused loss writes its gradient over the logits, which the tanh before it had saved."""

    class FusedLoss(torch.autograd.Function):
        @staticmethod
        def forward(ctx, logits, classes):
            loss = F.cross_entropy(logits, classes)
            gradient = (logits.softmax(-1) - F.one_hot(classes, CLASSES)) / len(classes)
            buffer = logits.detach() if wrong else torch.empty_like(logits)
            buffer.numpy()[:] = gradient.numpy()  # as a kernel would, through the raw pointer
            ctx.save_for_backward(buffer)
            return loss

        @staticmethod
        def backward(ctx, upstream):
            return upstream * ctx.saved_tensors[0], None

    model = mlp()

    def loss(number):
        features, classes = data.table(number)
        return FusedLoss.apply(torch.tanh(4 * model(features)), classes)

    return Program(model, loss)


@mistake(KIND)
def saved_activation_changed_through_data(wrong):
    """`.data` silences autograd's error about changing a sigmoid's output in place."""

    def centred(x):
        gate = torch.sigmoid(x)
        if not wrong:
            return gate - 0.5
        gate.data.sub_(0.5)
        return gate

    model = Sandwich(centred)
    return Program(model, classification(model))


def _autocast_loop(model, loss, wrong):
    autocast = functools.partial(torch.autocast, "cpu", torch.bfloat16)
    optimizer = adamw(model)

    def step(number):
        with contextlib.nullcontext() if wrong else autocast():
            value = loss(number)
        descend(value, optimizer)

    around_loop = autocast if wrong else contextlib.nullcontext
    return Program(model, step=step, optimizers=[optimizer], around_loop=around_loop)


@mistake("update_lost", SEVERAL_STEPS)
def autocast_round_the_loop(wrong):
    """One autocast block encloses the loop, so forward keeps its casts of the first weights."""
    model = mlp()
    return _autocast_loop(model, classification(model), wrong)


@mistake("update_lost", SEVERAL_STEPS)
def outer_autocast_keeps_the_cache(wrong):
    """Each forward has its own autocast block, but an outer one keeps the cached casts alive."""
    model = GPT()
    loss = torch.autocast("cpu", torch.bfloat16)(language_modelling(model))
    return _autocast_loop(model, loss, wrong)
