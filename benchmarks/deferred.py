"""Time and memory of ways to read deferred logits, beside real ones.

Usage: python benchmarks/deferred.py
"""

import copy
import statistics
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Categorical

import suregrad
from suregrad.bench import measure

TOKENS, HIDDEN, VOCAB, BUDGET = 1024, 576, 200_000, 256 << 20
CPU = torch.device("cpu")
Read = Callable[[Tensor, Tensor], Tensor]
READS: dict[str, Read] = {
    "`logp[arange, y]`": lambda z, y: z.log_softmax(-1)[torch.arange(len(y)), y],
    "An entropy": lambda z, y: -(z.softmax(-1) * z.log_softmax(-1)).sum(-1),
    "`topk(5)`": lambda z, y: z.topk(5).values,
    "One position's row": lambda z, y: z[-1].softmax(-1)[y],
    "`Categorical.log_prob`": lambda z, y: Categorical(logits=z).log_prob(y),
    "`std(-1)`": lambda z, y: z.std(-1),
}


def compare(name: str, read: Read, heads: list[Any], hidden: Tensor, labels: Tensor) -> None:
    def run(head: Any) -> Tensor:
        return torch.autograd.grad(read(head(hidden), labels).sum(), hidden)[0]

    results = [measure.peak_bytes(lambda head=head: run(head), CPU) for head in heads]
    if not measure.relative_error(results[0][0], results[1][0]) < 1e-4:
        raise SystemExit(f"{name}: the gradients differ")
    turns = [[measure.seconds(lambda x=x: run(x), CPU) for x in heads] for _ in range(3)]
    fused, stock = map(statistics.median, zip(*turns, strict=True))
    peaks = " / ".join(f"{(peak or 0) / 2**20:,.0f}" for _, peak in results)
    print(f"| {name} | {stock / fused:.2f}x | {peaks} |", flush=True)


def main() -> None:
    torch.manual_seed(0)
    stock = torch.nn.Linear(HIDDEN, VOCAB, bias=False).requires_grad_(False)
    fused = suregrad.fuse(copy.deepcopy(stock), head="", strict=True, memory_budget=BUDGET)
    hidden = (3.5 * torch.randn(TOKENS, HIDDEN)).requires_grad_()
    labels = torch.randint(VOCAB, (TOKENS,))
    print("| Reading | Speed over real logits | MiB, deferred / real |\n|---|---|---|")
    for name, read in READS.items():
        read(fused(hidden[:8]), labels[:8]).sum().backward()  # loads code and checks the backend
        compare(name, read, [fused, stock], hidden, labels)


if __name__ == "__main__":
    main()
