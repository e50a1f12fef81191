"""Trains a small tied model under FSDP2, with unequal token counts on the ranks.

Usage: torchrun --nproc-per-node 2 examples/fsdp_training.py
"""

import os
import sys

import torch
from torch import Tensor, nn
from torch import distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import suregrad

VOCAB, WIDTH = 5000, 64


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(VOCAB, WIDTH)
        self.blocks = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(2))
        self.output = nn.Linear(WIDTH, VOCAB, bias=False)
        self.embed.weight = self.output.weight

    def forward(self, tokens: Tensor) -> Tensor:
        """Gives the last hidden states. The loss applies the head."""
        x = self.embed(tokens)
        for block in self.blocks:
            x = x + block(x).tanh()
        return x


def counting(device: str) -> tuple[Tensor, Tensor]:
    """Rows that count upwards. A different share of each rank's is masked, as prompts would be."""
    tokens = (torch.randint(64, (4, 1)) + torch.arange(32)).to(device)
    return tokens, tokens.masked_fill(
        torch.arange(32, device=device) < 8 * dist.get_rank() % 24, -100
    )


def main() -> None:
    cards = torch.cuda.device_count()
    device = "cuda" if cards >= int(os.environ["LOCAL_WORLD_SIZE"]) else "cpu"
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    mesh = init_device_mesh(device, (dist.get_world_size(),))
    say = print if dist.get_rank() == 0 else lambda text: None

    torch.manual_seed(0)
    model = Model()
    say(suregrad.check_sharding(model, ["blocks.0", "blocks.1", "embed"]))  # this splits the tie
    plan = [["blocks.0"], ["blocks.1"], ["embed", "output"]]
    suregrad.check_sharding(model, plan).raise_on_error()
    for unit in plan:
        fully_shard([model.get_submodule(name) for name in unit], mesh=mesh)
    fully_shard(model, mesh=mesh)

    loss_fn = suregrad.LinearCrossEntropyLoss(model.output, shift=1)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    torch.manual_seed(dist.get_rank())
    tokens, labels = counting(device)
    say(suregrad.preflight(model, lambda: loss_fn(model(tokens), labels), optimizer))

    for step in range(1, 41):
        batches = [counting(device) for _ in range(2)]
        divisor = suregrad.global_divisor([labels for _, labels in batches], shift=1)
        total = torch.zeros((), device=device)
        for tokens, labels in batches:
            loss = loss_fn(model(tokens), labels, divisor=divisor)
            loss.backward()
            total += loss.detach()
        optimizer.step()
        optimizer.zero_grad()
        if step == 1 or step % 10 == 0:
            dist.all_reduce(total)
            say(f"step {step:2}  loss {total.item() / dist.get_world_size():.3f}")


def leave() -> None:
    """Ends the process without shutting the interpreter down.

    DTensor's caches keep the process group alive, so gloo's threads outlive
    `destroy_process_group`. One of them may still need the GIL, to let go of the last collective's
    tensor. An interpreter that is shutting down ends such a thread, which aborts the process.
    """
    dist.destroy_process_group()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)


if __name__ == "__main__":
    main()
    leave()
