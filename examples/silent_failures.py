"""Three failures that people met on real devices, imitated on the CPU and caught by the doctor."""

import warnings
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

import suregrad


def show(title: str, model: nn.Module, step: Callable[[], Tensor]) -> None:
    print(f"\n==== {title}\n")
    print(suregrad.diagnose(model, step, torch.optim.AdamW(model.parameters())))


def right_loss_and_zero_gradient() -> None:
    """A backend whose loss is right, but whose backward gives zeros."""
    model = nn.Sequential(nn.Embedding(50, 16), nn.Linear(16, 50))
    tokens, weights = torch.randint(50, (33,)), torch.rand(32)

    def step() -> Tensor:
        losses = F.cross_entropy(model(tokens[:-1]), tokens[1:], reduction="none")
        return (losses * weights).sum() / weights.sum()

    faulty = torch.library.Library("aten", "IMPL")  # it lasts until this function returns
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        faulty.impl("nll_loss_backward", lambda upstream, x, *rest: torch.zeros_like(x), "CPU")
    show("A plausible loss, and nothing learns", model, step)


class FastCell(torch.autograd.Function):
    """An extension whose two weight gradients start as zeros, and are never written."""

    @staticmethod
    def forward(ctx, x: Tensor, kernel: Tensor, recurrent_kernel: Tensor, bias: Tensor) -> Tensor:
        a, b, c = (each.detach().numpy() for each in (kernel, recurrent_kernel, bias))
        ctx.shapes = a.shape, b.shape
        ctx.hidden = np.tanh(x[0].numpy() @ a + x[1].numpy() @ b + c)
        return torch.tensor(ctx.hidden)

    @staticmethod
    def backward(ctx, upstream: Tensor) -> tuple[Tensor | None, ...]:
        slope = upstream * torch.tensor(1 - ctx.hidden**2)
        return None, *map(torch.zeros, ctx.shapes), slope.sum(0)


class FastLayer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.kernel, self.recurrent_kernel = (nn.Parameter(torch.randn(8, 8) / 4) for _ in range(2))
        self.bias = nn.Parameter(torch.zeros(8))

    def forward(self, x: Tensor) -> Tensor:
        return FastCell.apply(x, self.kernel, self.recurrent_kernel, self.bias)


def fused_layer_without_weight_gradients() -> None:
    model, x = nn.Sequential(FastLayer(), nn.Linear(8, 1)), torch.randn(2, 5, 8)
    show("A fused layer whose weights stay put", model, lambda: model(x).square().mean())


def nan_from_the_compiler() -> None:
    def miscompile(graph: torch.fx.GraphModule, inputs: list[Tensor]) -> torch.fx.GraphModule:
        for node in graph.graph.nodes:
            if node.target is F.scaled_dot_product_attention:
                node.target = lambda query, key, value: query * torch.nan
        graph.recompile()
        return graph

    class Attention(nn.Module):
        def forward(self, x: Tensor) -> Tensor:
            return F.scaled_dot_product_attention(x, x, x)

    layers = nn.Sequential(nn.Linear(8, 8), Attention(), nn.Linear(8, 1)).bfloat16()
    model, x = torch.compile(layers, backend=miscompile), torch.randn(1, 2, 5, 8).bfloat16()
    show("NaN from the first step", model, lambda: model(x).square().mean())


if __name__ == "__main__":
    torch.manual_seed(0)
    right_loss_and_zero_gradient()
    fused_layer_without_weight_gradients()
    nan_from_the_compiler()
