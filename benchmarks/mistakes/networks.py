"""The tiny models and usual losses that the cases share."""

import torch
import torch.nn.functional as F
from torch import nn

from mistakes import data
from mistakes.data import CLASSES, FEATURES, VOCAB

WIDTH, HEADS = 32, 4


class Attention(nn.Module):
    """Causal, unless it is given a mask. Cases override one method to make their mistake."""

    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.proj = nn.Linear(WIDTH, WIDTH)

    def split_heads(self, x):
        batch, time, _ = x.shape
        return x.view(batch, time, HEADS, -1).transpose(1, 2)

    def attend(self, q, k, v, mask):
        return F.scaled_dot_product_attention(q, k, v, attn_mask=mask, is_causal=mask is None)

    def merge_heads(self, x):
        return x.transpose(1, 2).flatten(2)

    def forward(self, x, mask=None):
        q, k, v = (self.split_heads(part.contiguous()) for part in self.qkv(x).chunk(3, dim=-1))
        return self.proj(self.merge_heads(self.attend(q, k, v, mask)))


class Block(nn.Module):
    def __init__(self, attention=Attention, dropout=0.0):
        super().__init__()
        self.ln1, self.ln2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.attn = attention()
        self.mlp = nn.Sequential(
            nn.Linear(WIDTH, 2 * WIDTH), nn.GELU(), nn.Linear(2 * WIDTH, WIDTH)
        )
        self.drop = nn.Dropout(dropout)

    def forward(self, x, mask=None):
        x = x + self.drop(self.attn(self.ln1(x), mask))
        return x + self.drop(self.mlp(self.ln2(x)))


class GPT(nn.Module):
    def __init__(self, attention=Attention, dropout=0.0, layers=1):
        super().__init__()
        self.wte, self.wpe = nn.Embedding(VOCAB, WIDTH), nn.Embedding(64, WIDTH)
        self.blocks = nn.ModuleList(Block(attention, dropout) for _ in range(layers))
        self.ln_f = nn.LayerNorm(WIDTH)
        self.head = nn.Linear(WIDTH, VOCAB, bias=False)

    def run_block(self, block, x, mask):
        return block(x, mask)

    def hidden(self, ids, positions=None, mask=None):
        if positions is None:
            positions = torch.arange(ids.shape[1])
        x = self.wte(ids) + self.wpe(positions)
        for block in self.blocks:
            x = self.run_block(block, x, mask)
        return self.ln_f(x)

    def forward(self, ids, positions=None, mask=None):
        return self.head(self.hidden(ids, positions, mask))


class Encoder(nn.Module):
    """torch's own transformer layer, with `outputs` values for each token."""

    def __init__(self, outputs=VOCAB, batch_first=True):
        super().__init__()
        self.embed, self.position = nn.Embedding(VOCAB, WIDTH), nn.Embedding(64, WIDTH)
        layer = nn.TransformerEncoderLayer(WIDTH, HEADS, 2 * WIDTH, 0.0, batch_first=batch_first)
        self.encoder = nn.TransformerEncoder(layer, 1, enable_nested_tensor=False)
        self.head = nn.Linear(WIDTH, outputs)

    def forward(self, ids, mask=None, padding=None):
        x = self.embed(ids) + self.position(torch.arange(ids.shape[1]))
        return self.head(self.encoder(x, mask, padding))


class Translator(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.position = nn.Embedding(VOCAB, WIDTH), nn.Embedding(64, WIDTH)
        self.transformer = nn.Transformer(WIDTH, HEADS, 1, 1, 2 * WIDTH, 0.0, batch_first=True)
        self.head = nn.Linear(WIDTH, VOCAB)

    def forward(self, source, target):
        x, y = (self.embed(s) + self.position(torch.arange(s.shape[1])) for s in (source, target))
        causal = nn.Transformer.generate_square_subsequent_mask(target.shape[1])
        return self.head(self.transformer(x, y, tgt_mask=causal))


class RecurrentLM(nn.Module):
    def __init__(self, cell=nn.LSTM, batch_first=True, bidirectional=False):
        super().__init__()
        self.embed = nn.Embedding(VOCAB, WIDTH)
        self.rnn = cell(WIDTH, WIDTH, batch_first=batch_first, bidirectional=bidirectional)
        self.head = nn.Linear(2 * WIDTH if bidirectional else WIDTH, VOCAB)

    def forward(self, ids):
        return self.head(self.rnn(self.embed(ids))[0])


def mlp(inputs=FEATURES, outputs=CLASSES, dropout=0.0):
    return nn.Sequential(
        nn.Linear(inputs, WIDTH), nn.ReLU(), nn.Dropout(dropout), nn.Linear(WIDTH, outputs)
    )


def cnn(outputs=CLASSES, batch_norm=False):
    def stage(inputs, channels):
        conv = nn.Conv2d(inputs, channels, 3, stride=2, padding=1, bias=not batch_norm)
        return [conv, nn.BatchNorm2d(channels) if batch_norm else nn.Identity(), nn.ReLU()]

    return nn.Sequential(*stage(3, 8), *stage(8, 16), nn.Flatten(), nn.Linear(64, outputs))


_SIZES = {
    "vocab_size": VOCAB,
    "hidden_size": WIDTH,
    "intermediate_size": 2 * WIDTH,
    "num_hidden_layers": 1,
    "num_attention_heads": HEADS,
    "max_position_embeddings": 64,
    "pad_token_id": data.PAD,
}


def llama(**changes):
    from transformers import LlamaConfig, LlamaForCausalLM

    return LlamaForCausalLM(LlamaConfig(**_SIZES | {"use_cache": False} | changes))


def masked_bert():
    from transformers import BertConfig, BertForMaskedLM

    return BertForMaskedLM(BertConfig(**_SIZES))


def with_lora(model, dropout=0.0):
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(r=4, target_modules=["q_proj", "v_proj"], lora_dropout=dropout)
    return get_peft_model(model, config)


def token_loss(logits, labels, **options):
    return F.cross_entropy(logits.reshape(-1, logits.shape[-1]), labels.reshape(-1), **options)


def next_token_loss(model, ids, **inputs):
    return token_loss(model(ids[:, :-1], **inputs), ids[:, 1:])


def language_modelling(model):
    """The loss of batch `number`, for a model from ids to logits."""
    return lambda number: next_token_loss(model, data.tokens(number))


def classification(model, batches=data.table):
    """The loss of batch `number`, for a classifier."""

    def loss(number):
        inputs, classes = batches(number)
        return F.cross_entropy(model(inputs), classes)

    return loss


def sequence_logprobs(model, ids):
    """The log-probability of each token after the first: [batch, time - 1]."""
    logprobs = model(ids[:, :-1]).log_softmax(-1)
    return logprobs.gather(-1, ids[:, 1:, None]).squeeze(-1)
