"""The memory and the time of the losses on heads that are called chunk by chunk.

Usage: OMP_NUM_THREADS=1 python benchmarks/chunked_heads.py [memory] [time]
Time is the process's CPU time, which other programs on the machine disturb little.
"""

import statistics
import sys
import time
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import suregrad
from suregrad.bench.measure import peak_bytes


class LowRank(nn.Module):
    def __init__(self, width: int, vocab: int) -> None:
        super().__init__()
        self.base = nn.Linear(width, vocab).requires_grad_(False)
        self.a, self.b = nn.Linear(width, 4, bias=False), nn.Linear(4, vocab, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        logits: Tensor = self.base(x) + 0.5 * self.b(self.a(x))
        return logits


class Int8(nn.Module):
    """Weight-only quantisation, with a scale for each row."""

    def __init__(self, width: int, vocab: int) -> None:
        super().__init__()
        self.codes = nn.Parameter(torch.randint(-127, 128, (vocab, width), dtype=torch.int8), False)
        self.scales = nn.Parameter((1 + torch.rand(vocab, 1)) / (127 * width**0.5), False)

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.codes.to(x.dtype) * self.scales)


def with_adapter(width: int, vocab: int, kind: str, **options: object) -> nn.Module:
    import peft

    config = getattr(peft, kind)(target_modules=["0"], **options)
    head: nn.Module = peft.inject_adapter_in_model(config, nn.Sequential(nn.Linear(width, vocab)))[
        0
    ]
    for each in head.parameters():
        if each.requires_grad:  # a new adapter changes nothing, and half of it has no gradient
            each.data += torch.randn_like(each) / 8
    return head


PEFT_HEADS: dict[str, Callable[[int, int], nn.Module]] = {
    "lora": lambda d, v: with_adapter(d, v, "LoraConfig"),
    "dora": lambda d, v: with_adapter(d, v, "LoraConfig", use_dora=True),
    "trainable tokens": lambda d, v: with_adapter(
        d, v, "TrainableTokensConfig", token_indices=[1, 5, 2]
    ),
}
HEADS: dict[str, Callable[[int, int], nn.Module]] = {
    "norm and linear": lambda d, v: nn.Sequential(nn.LayerNorm(d), nn.Linear(d, v)),
    "low rank": LowRank,
    "int8": Int8,
    **PEFT_HEADS,
}
WAYS = "mean", "none", "autocast", "probabilities", "ChunkedLoss"


class Shape(NamedTuple):
    tokens: int
    width: int
    vocab: int
    budget: int

    @property
    def bound(self) -> int:
        return self.budget + 16 * self.tokens * self.width + (16 << 20)


LARGE_VOCABULARY = Shape(200, 64, 200_000, 32 << 20)
# Here any work of the hidden states' size for each chunk, which is quadratic, would dominate.
MANY_CHUNKS = Shape(2000, 1024, 256, 1 << 18)


def step_of(name: str, way: str, shape: Shape) -> Callable[[], tuple[Tensor, ...]]:
    """Forward and backward, which give the gradients."""
    tokens, width, vocab, budget = shape
    head, hidden = HEADS[name](width, vocab), torch.randn(tokens, width, requires_grad=True)
    target = torch.randint(vocab, (tokens,))
    if way == "probabilities":
        target = torch.rand(tokens, vocab, requires_grad=True)
    trained = [x for x in (hidden, target, *head.parameters()) if x.requires_grad]
    loss: nn.Module
    if way == "ChunkedLoss":  # it has no budget, so each chunk's logits get an eighth of it
        count = -(-tokens // (budget // 8 // (4 * vocab)))
        loss = suregrad.ChunkedLoss(head, nn.CrossEntropyLoss(reduction="sum"), num_chunks=count)
    else:
        reduction = "none" if way == "none" else "mean"
        loss = suregrad.LinearCrossEntropyLoss(head, memory_budget=budget, reduction=reduction)

    def step() -> tuple[Tensor, ...]:
        with torch.autocast("cpu", torch.bfloat16, way == "autocast"):
            total = loss(hidden, target).sum()
        return torch.autograd.grad(total, trained)

    return step


def extra_bytes(name: str, way: str, shape: Shape) -> int | None:
    """The rise in the peak resident size, less the gradients. None if the system does not say."""
    step_of(name, way, shape._replace(tokens=8, vocab=300))()  # loads the code that it needs
    gradients, peak = peak_bytes(step_of(name, way, shape), torch.device("cpu"))
    return None if peak is None else peak - sum(x.nbytes for x in gradients)


def cpu_seconds(step: Callable[[], object]) -> float:
    start = time.process_time()
    step()
    return time.process_time() - start


def memory() -> None:
    print(f"MiB at {LARGE_VOCABULARY}. The bound is {LARGE_VOCABULARY.bound / 2**20:.0f}.")
    for name in HEADS:
        peaks = {way: extra_bytes(name, way, LARGE_VOCABULARY) for way in WAYS}
        cells = (
            f"{way} {'unknown' if x is None else round(x / 2**20)}" for way, x in peaks.items()
        )
        print(f"{name}: {' | '.join(cells)}", flush=True)


def scaling() -> None:
    for shape in (MANY_CHUNKS, LARGE_VOCABULARY._replace(tokens=30)):
        print(f"Seconds at {shape}, and the ratio for ten times the tokens. Medians of 3.")
        for name in HEADS:
            cells = []
            for way in ("mean", "ChunkedLoss"):
                steps = [
                    step_of(name, way, shape._replace(tokens=n * shape.tokens)) for n in (1, 10)
                ]
                steps[0]()
                runs = [[cpu_seconds(step) for step in steps] for _ in range(3)]
                few, many = map(statistics.median, zip(*runs, strict=True))
                cells.append(f"{way} {few:.2f} s, {many / few:.1f}x")
            print(f"{name}: {' | '.join(cells)}", flush=True)


if __name__ == "__main__":
    parts = {"memory": memory, "time": scaling}
    for part in sys.argv[1:] or parts:
        parts[part]()
