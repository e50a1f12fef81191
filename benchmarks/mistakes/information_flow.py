"""An output sees a later token, another sample or another document."""

import torch
import torch.nn.functional as F
from torch import nn

from mistakes import data
from mistakes.catalogue import Program, mistake
from mistakes.networks import (
    GPT,
    HEADS,
    WIDTH,
    Attention,
    Encoder,
    RecurrentLM,
    language_modelling,
    llama,
    next_token_loss,
    token_loss,
)

KIND = "information_leak"


@mistake(KIND)
def float_causal_mask(wrong):
    """Attention adds a float mask of ones and zeros to its scores, so it hides nothing."""
    model = GPT()
    mask = torch.tril(torch.ones(15, 15))
    if not wrong:
        mask = mask.bool()
    return Program(model, lambda number: next_token_loss(model, data.tokens(number), mask=mask))


@mistake(KIND)
def float_mask_in_transformer_encoder(wrong):
    """nn.TransformerEncoder gets ones above the diagonal, where -inf belongs."""
    model = Encoder()
    mask = torch.triu(torch.full((15, 15), 1.0 if wrong else -torch.inf), diagonal=1)
    return Program(model, lambda number: next_token_loss(model, data.tokens(number), mask=mask))


@mistake(KIND)
def causal_mask_off_by_one(wrong):
    """Hand-written attention lets each position see the next one, under autocast."""

    class ManualAttention(Attention):
        def attend(self, q, k, v, mask):
            scores = q @ k.transpose(-2, -1) / q.shape[-1] ** 0.5
            visible = torch.ones(scores.shape[-2:]).tril(diagonal=1 if wrong else 0)
            return scores.masked_fill(visible == 0, -torch.inf).softmax(-1) @ v

    model = GPT(ManualAttention)

    def loss(number):
        with torch.autocast("cpu", torch.bfloat16):
            return next_token_loss(model, data.tokens(number))

    return Program(model, loss)


@mistake(KIND)
def softmax_over_queries(wrong):
    """The mask is right, but the softmax runs over queries, so later ones change earlier rows."""

    class ManualAttention(Attention):
        def attend(self, q, k, v, mask):
            scores = q @ k.transpose(-2, -1) / q.shape[-1] ** 0.5
            future = torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1)
            return F.softmax(scores.masked_fill(future, -torch.inf), dim=2 if wrong else 3) @ v

    model = GPT(ManualAttention)
    return Program(model, language_modelling(model))


@mistake(KIND)
def transformer_without_batch_first(wrong):
    """A classifier gives [batch, time, D] to a layer that attends along the first axis."""
    model = Encoder(data.CLASSES, batch_first=not wrong)

    def loss(number):
        ids = data.tokens(number, batch=6)
        return F.cross_entropy(model(ids).mean(1), ids.sum(1) % data.CLASSES)

    return Program(model, loss)


@mistake(KIND)
def lstm_without_batch_first(wrong):
    """An LSTM's state runs from sample to sample instead of through time."""
    model = RecurrentLM(batch_first=not wrong)
    return Program(model, language_modelling(model))


@mistake(KIND)
def heads_split_by_view(wrong):
    """[batch, time, D] is viewed as [batch, heads, time, d], which mixes positions."""

    class ViewedAttention(Attention):
        def split_heads(self, x):
            batch, time, _ = x.shape
            return x.view(batch, HEADS, time, -1)

    model = GPT(ViewedAttention if wrong else Attention)
    return Program(model, language_modelling(model))


@mistake(KIND)
def heads_merged_in_the_wrong_order(wrong):
    """Heads are folded into the batch head-first and unfolded batch-first, which mixes samples."""

    class FoldedAttention(Attention):
        def split_heads(self, x):
            return torch.cat(x.chunk(HEADS, dim=-1), dim=0)

        def merge_heads(self, x):
            if wrong:
                return x.view(-1, HEADS, *x.shape[1:]).transpose(1, 2).flatten(2)
            return torch.cat(x.chunk(HEADS, dim=0), dim=-1)

    model = GPT(FoldedAttention)
    return Program(model, language_modelling(model))


@mistake(KIND)
def packed_without_block_mask(wrong):
    """Positions restart with each packed document, but attention is only causal."""
    model = GPT()

    def loss(number):
        ids, positions, labels, may_attend = data.packed(number)
        logits = model(ids, positions, None if wrong else may_attend)
        return token_loss(logits[:, :-1], labels[:, 1:])

    return Program(model, loss)


@mistake(KIND, needs=("transformers",))
def packed_llama_with_a_mask_of_ones(wrong):
    """A padding mask of ones makes a Llama attend across packed documents."""
    model = llama()

    def loss(number):
        ids, positions, labels, may_attend = data.packed(number)
        blocks = torch.where(may_attend, 0.0, torch.finfo(torch.float32).min)
        mask = torch.ones_like(ids) if wrong else blocks
        return model(ids, attention_mask=mask, position_ids=positions, labels=labels).loss

    return Program(model, loss)


@mistake(KIND)
def causal_convolution_padded_on_both_sides(wrong):
    """A convolutional language model pads both ends, so each window holds the next token."""

    class ConvLM(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed = nn.Embedding(data.VOCAB, WIDTH)
            self.conv = nn.Conv1d(WIDTH, WIDTH, 3)
            self.head = nn.Linear(WIDTH, data.VOCAB)

        def forward(self, ids):
            x = F.pad(self.embed(ids).transpose(1, 2), (1, 1) if wrong else (2, 0))
            return self.head(F.gelu(self.conv(x)).transpose(1, 2))

    model = ConvLM()
    return Program(model, language_modelling(model))


@mistake(KIND)
def bidirectional_language_model(wrong):
    """A bidirectional GRU is trained to predict the next token."""
    model = RecurrentLM(nn.GRU, bidirectional=wrong)
    return Program(model, language_modelling(model))
