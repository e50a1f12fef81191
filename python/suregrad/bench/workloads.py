"""The shapes that are measured, and their data."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


@dataclass(frozen=True)
class Workload:
    name: str
    tokens: int
    hidden: int
    vocab: int
    dtype: str = "float32"
    ignored: float = 0.0
    frozen: bool = False
    reduction: str = "mean"  # "none" is followed by a weighted mean
    softcap: float | None = None
    spread: float = 2.0  # the logits' standard deviation

    @property
    def live(self) -> int:
        return max(1, self.tokens - round(self.tokens * self.ignored))

    @property
    def operations(self) -> int:
        """Of the two or three matrix products that forward and backward cannot do without."""
        return (4 if self.frozen else 6) * self.live * self.hidden * self.vocab

    def __str__(self) -> str:
        parts = [f"{self.tokens} tokens", f"D = {self.hidden}", f"V = {self.vocab}", self.dtype]
        parts += [f"{self.ignored:.0%} ignored"] if self.ignored else []
        parts += ["frozen head" if self.frozen else "trained head", self.reduction]
        parts += [f"softcap {self.softcap:g}"] if self.softcap else []
        return f"{self.name}: {', '.join(parts)}"


CPU_WORKLOADS = (
    Workload("smol-fp32", 2048, 576, 49_152),
    Workload("smol-bf16", 2048, 576, 49_152, "bfloat16"),
    Workload("llama-bf16", 1024, 2048, 128_256, "bfloat16"),
    Workload("lora-fp32", 1532, 576, 49_152, ignored=0.75, frozen=True, reduction="none"),
    Workload("wide-bf16", 1024, 640, 262_144, "bfloat16", 0.5, frozen=True, softcap=30.0),
)
# The heads of Gemma 2 2B and of Llama 3 8B.
GPU_WORKLOADS = (
    Workload("gemma-2b", 8192, 2304, 256_000, "bfloat16"),
    Workload("gemma-2b-lora", 8192, 2304, 256_000, "bfloat16", frozen=True),
    Workload("gemma-2b-lora-half", 8192, 2304, 256_000, "bfloat16", 0.5, frozen=True),
    Workload("llama-8b", 8192, 4096, 128_256, "bfloat16"),
    Workload("llama-8b-lora", 8192, 4096, 128_256, "bfloat16", frozen=True),
    Workload("llama-8b-lora-half", 8192, 4096, 128_256, "bfloat16", 0.5, frozen=True),
)
WORKLOADS = {workload.name: workload for workload in (*CPU_WORKLOADS, *GPU_WORKLOADS)}


class Batch(NamedTuple):
    input: Tensor
    weight: Tensor
    target: Tensor
    token_weight: Tensor  # sums to 1 over the live tokens

    @property
    def trained(self) -> list[Tensor]:
        return [tensor for tensor in (self.input, self.weight) if tensor.requires_grad]

    def live_only(self) -> "Batch":
        live = self.target >= 0
        input = self.input.detach()[live].requires_grad_()
        return Batch(input, self.weight, self.target[live], self.token_weight[live])


def make_batch(workload: Workload, device: torch.device) -> Batch:
    generator = torch.Generator().manual_seed(0)
    dtype = DTYPES[workload.dtype]
    input = torch.randn(workload.tokens, workload.hidden, generator=generator)
    weight = torch.randn(workload.vocab, workload.hidden, generator=generator)
    weight *= workload.spread / workload.hidden**0.5
    target = torch.randint(workload.vocab, (workload.tokens,), generator=generator)
    target[torch.randperm(workload.tokens, generator=generator)[workload.live :]] = -100
    token_weight = (1 + 4 * torch.rand(workload.tokens, generator=generator)) * (target >= 0)
    return Batch(
        input.to(device, dtype).requires_grad_(),
        weight.to(device, dtype).requires_grad_(not workload.frozen),
        target.to(device),
        (token_weight / token_weight.sum()).to(device),
    )
