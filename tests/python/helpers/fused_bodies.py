"""Compares a model with its copy after `fuse(layers=True)`."""

import torch
from torch import nn

from fusing import check_fused, fused_copy, layer_calls

TOKENS = torch.arange(2 * 20).view(2, 20) * 7 % 23 + 1


def own_loss(model):
    return model(input_ids=TOKENS, labels=TOKENS).loss


def stirred(model):
    """Norms start at 1 and LoRA's B at 0, which would hide them."""
    torch.manual_seed(2)
    for name, parameter in model.named_parameters():
        if parameter.ndim == 1 or "lora_" in name:
            nn.init.normal_(parameter, 0 if "lora_" in name else parameter.mean().item(), 0.2)
    return model


def check(model, loss_of=own_loss, fused=None, **options):
    """Returns the operators that ran."""
    fused = fused or fused_copy(model, layers=True)
    with layer_calls() as calls:
        check_fused(model, loss_of, fused, **{"exact": torch.float32, **options})
    return calls


def fused_body(module):
    """A fused copy of a module that has no head."""
    return fused_copy(nn.Sequential(module, nn.Linear(2, 3)), head="1", layers=True)[0]
