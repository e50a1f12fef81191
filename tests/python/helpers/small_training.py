"""A tiny language model whose step meets every fault of faulty_kernels.py. Also a script.

Usage: small_training.py LOSSES.json [--bfloat16] [--compile] [FAULT ...]
"""

import json
import sys
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional as F

import faulty_kernels


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.mix, self.head = nn.Embedding(23, 8), nn.Linear(8, 24), nn.Linear(8, 23)
        self.experts = nn.Parameter(torch.randn(8, 3).T)  # not contiguous

    def forward(self, tokens):
        x = self.embed(tokens) * (tokens > 0)[..., None]
        heads = self.mix(x).unflatten(-1, (3, 2, 4)).permute(2, 0, 3, 1, 4)
        x = x + F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2)
        x = x + (x @ self.experts.T).softmax(-1) @ self.experts
        return self.head(F.gelu(x))


def make(dtype=torch.float32, compiler=None, device="cpu"):
    """The model, the step and the optimizer."""
    torch.manual_seed(0)
    model, tokens = Model().to(device, dtype), torch.randint(23, (3, 10)).to(device)
    weights = (torch.rand(27) + 0.5).to(device)
    forward = torch.compile(model, backend=compiler) if compiler else model

    def step():
        logits = forward(tokens[:, :-1]).float().flatten(0, 1)
        losses = F.cross_entropy(logits, tokens[:, 1:].flatten(), reduction="none")
        return (losses * weights).sum() / weights.sum()

    return model, step, torch.optim.AdamW(model.parameters(), lr=0.03)


def losses_of(model, step, optimizer, steps=12):
    losses = []
    for _ in range(steps):
        optimizer.zero_grad()
        loss = step()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


if __name__ == "__main__":
    path, *words = sys.argv[1:]
    faulty_kernels.install(*(getattr(faulty_kernels, x) for x in words if not x.startswith("-")))
    compiler = faulty_kernels.compiler_of_nan if "--compile" in words else None
    setup = make(torch.bfloat16 if "--bfloat16" in words else torch.float32, compiler)
    Path(path).write_text(json.dumps(losses_of(*setup)))
