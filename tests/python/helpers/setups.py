"""Small models with a step and an optimizer, and ways to break a kernel under them."""

from typing import Any, NamedTuple

import peft
import torch
import transformers
from torch import nn
from torch.nn import functional as F

import suregrad
from faulty_kernels import cpu_kernel

VOCAB = 97
SIZES = {
    "vocab_size": VOCAB,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}


class Setup(NamedTuple):
    """The arguments of `diagnose`."""

    model: nn.Module
    step: Any
    optimizer: Any


def causal_lm(kind="llama", **options):
    config = transformers.AutoConfig.for_model(kind, **{**SIZES, **options})
    return transformers.AutoModelForCausalLM.from_config(config).train()


def with_lora(model, **options):
    options = {"target_modules": ["q_proj", "k_proj", "v_proj", "o_proj"], **options}
    return peft.get_peft_model(model, peft.LoraConfig(r=4, **options))


def adamw(model, **options):
    return torch.optim.AdamW([x for x in model.parameters() if x.requires_grad], **options)


def tokens_for(model, shape=(2, 12)):
    return torch.randint(3, VOCAB, shape).to(next(model.parameters()).device)


def language(model, **options):
    tokens = tokens_for(model)
    return Setup(model, lambda: model(tokens, labels=tokens).loss, adamw(model, **options))


def mlp(*middle):
    return nn.Sequential(nn.Linear(8, 16), *(middle or [nn.Tanh()]), nn.Linear(16, 5))


def classifier(model, shape=(6, 8), optimizer=None):
    example = next(model.parameters())
    x, y = torch.randn(shape).to(example), torch.randint(5, shape[:1]).to(example.device)
    return Setup(model, lambda: F.cross_entropy(model(x), y), optimizer or adamw(model))


def only_error(setup, kind, **options):
    """The finding that `diagnose` puts first, which must be its only error."""
    report = suregrad.diagnose(*setup, **options)
    assert not report.ok
    assert [finding.kind for finding in report.errors] == [kind], str(report)
    assert report.findings[0].fix
    return report.findings[0]


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def weighted_answer_loss(logits, labels, weights):
    """A loss per token, and then a weighted mean."""
    flat = logits[:, :-1].contiguous().view(-1, logits.shape[-1])
    losses = F.cross_entropy(flat, labels[:, 1:].reshape(-1), reduction="none")
    shares = (weights * (labels != -100))[:, 1:].reshape(-1)
    return (losses * shares).sum() / shares.sum()


def answer_batch(model):
    tokens = tokens_for(model, (4, 16))
    labels, weights = tokens.clone(), torch.ones_like(tokens, dtype=torch.float32)
    labels[:, :8] = labels[:, 14:] = -100
    weights[:, 8], weights[:, 9:11] = 15.0, 5.0
    return tokens, labels, weights


def zero_nll_backward():
    return cpu_kernel("nll_loss_backward", lambda upstream, input, *rest: torch.zeros_like(input))
