"""Set-ups that are legal, but almost surely not meant."""

import itertools

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from mistakes import data
from mistakes.catalogue import SEVERAL_STEPS, Program, mistake
from mistakes.networks import (
    GPT,
    WIDTH,
    Attention,
    Block,
    classification,
    cnn,
    language_modelling,
    mlp,
    next_token_loss,
)

KIND = "suspect_setup"


@mistake(KIND)
def name_pattern_leaves_one_bias(wrong):
    """The patterns for the last block and the head fit another model's names."""
    model = GPT(layers=2)
    trained = ("layers.1.", "lm_head.") if wrong else ("blocks.1.", "head.")
    for name, parameter in model.named_parameters():
        parameter.requires_grad = name.startswith((*trained, "ln_f.bias"))
    return Program(model, language_modelling(model))


@mistake(KIND)
def freezing_the_backbone_freezes_the_head(wrong):
    """Freezing all but the last layer counts tensors as layers, which leaves only its bias."""
    model = cnn()
    for parameter in list(model.parameters())[: -1 if wrong else -2]:
        parameter.requires_grad = False
    return Program(model, classification(model, data.images))


class Projected(nn.Module):
    def __init__(self, projection):
        super().__init__()
        self.projection = projection
        self.body = mlp(WIDTH).to(projection.dtype)

    def forward(self, x):
        return self.body(x.to(self.projection.dtype) @ self.projection).float()


@mistake(KIND)
def parameter_cast_after_wrapping(wrong):
    """nn.Parameter(...).to(dtype) is a plain tensor, which the module does not register."""
    weight, dtype = 0.1 * torch.randn(data.FEATURES, WIDTH), torch.bfloat16
    model = Projected(nn.Parameter(weight).to(dtype) if wrong else nn.Parameter(weight.to(dtype)))
    return Program(model, classification(model))


@mistake(KIND)
def weight_is_a_plain_tensor(wrong):
    """A weight requires grad but is no nn.Parameter, so no optimizer holds it."""
    weight = 0.1 * torch.randn(data.FEATURES, WIDTH)
    model = Projected(weight.requires_grad_() if wrong else nn.Parameter(weight))
    return Program(model, classification(model))


def _angles(length, pairs, dtype):
    frequency = 10000 ** (-torch.arange(pairs) / pairs)
    return torch.outer(torch.arange(length, dtype=dtype), frequency.to(dtype))


@mistake(KIND)
def sinusoidal_positions_in_bfloat16(wrong):
    """Positions are counted in the model's bfloat16, which cannot tell 256 from 257."""

    class LongLM(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.block = nn.Embedding(data.VOCAB, WIDTH), Block()
            self.head = nn.Linear(WIDTH, data.VOCAB)

        def forward(self, ids):
            x = self.embed(ids)
            angles = _angles(ids.shape[1], WIDTH // 2, x.dtype if wrong else torch.float32)
            x = x + torch.cat([angles.sin(), angles.cos()], -1).to(x.dtype)
            return self.head(self.block(x)).float()

    model = LongLM().bfloat16()
    return Program(model, lambda number: next_token_loss(model, data.tokens(number, 1, 321)))


@mistake(KIND)
def rotary_positions_under_autocast(wrong):
    """Autocast rounds the positions in the matrix product that gives the rotary angles."""

    class RotaryAttention(Attention):
        def attend(self, q, k, v, mask):
            time, pairs = q.shape[2], q.shape[3] // 2
            frequency = 10000 ** (-torch.arange(pairs) / pairs)
            with torch.autocast("cpu", torch.bfloat16, enabled=wrong):
                angles = torch.arange(time).float()[:, None] @ frequency[None, :]
            cos, sin = angles.cos().to(q.dtype), angles.sin().to(q.dtype)

            def rotate(x):
                first, second = x.chunk(2, dim=-1)
                return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)

            return super().attend(rotate(q), rotate(k), v, mask)

    model = nn.Sequential(
        nn.Embedding(data.VOCAB, WIDTH), Block(RotaryAttention), nn.Linear(WIDTH, data.VOCAB)
    )

    def loss(number):
        with torch.autocast("cpu", torch.bfloat16):
            return next_token_loss(model, data.tokens(number, 1, 321))

    return Program(model, loss)


@mistake(KIND)
def images_enter_unscaled(wrong):
    """Pixels of 0 to 255 enter the first convolution."""
    model = cnn()

    def loss(number):
        pixels, classes = data.raw_images(number)
        return F.cross_entropy(model(pixels.float() if wrong else pixels / 255), classes)

    return Program(model, loss)


@mistake(KIND, SEVERAL_STEPS)
def loader_restarts_every_step(wrong):
    """next(iter(loader)) gives the first batch every time."""
    model = mlp()
    loader = DataLoader(TensorDataset(*data.table(0, batch=512)), batch_size=16)
    batches = itertools.cycle(loader)

    def loss(number):
        features, classes = next(iter(loader)) if wrong else next(batches)
        return F.cross_entropy(model(features), classes)

    return Program(model, loss)


@mistake(KIND, SEVERAL_STEPS)
def sampler_seeded_every_step(wrong):
    """The function that samples a batch sets the seed first."""
    model, text = GPT(), data.tokens(0, 1, 4096)[0]

    def loss(number):
        if wrong:
            torch.manual_seed(1337)
        starts = torch.randint(len(text) - 16, (4,))
        return next_token_loss(model, torch.stack([text[i : i + 16] for i in starts]))

    return Program(model, loss)
