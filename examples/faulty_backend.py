"""An ordinary LoRA script, on an imitation of a backend whose per-token loss has a zero gradient.

python examples/faulty_backend.py                 # plausible losses, and nothing is learnt
suregrad run --cure examples/faulty_backend.py    # the same script learns
python examples/faulty_backend.py --healthy       # the curve to compare with
"""

import argparse
import warnings
from pathlib import Path

import torch
from torch import Tensor

from finetune import models
from finetune.batches import collate, tokenize
from finetune.losses import answer_loss, logits_of
from finetune.records import read_records

_BATCH, _MOST_TOKENS = 4, 384


def faulty_kernel(upstream: Tensor, logprobs: Tensor, *rest: object) -> Tensor:
    """nll_loss_backward, as it was reported on DirectML. It is right unless reduction="none"."""
    gradient, reduction = torch.empty_like(logprobs), rest[2]
    torch.ops.aten.nll_loss_backward(upstream, logprobs, *rest, grad_input=gradient)
    return gradient if reduction else gradient.zero_()


def train(name: str | None, steps: int) -> None:
    torch.manual_seed(0)
    _, model, tokenizer = models.load(name, print)
    records = read_records(Path(models.__file__).with_name("bookings.jsonl"))
    examples = [tokenize(record, tokenizer, _MOST_TOKENS) for record in records]
    optimizer = torch.optim.AdamW([x for x in model.parameters() if x.requires_grad], lr=1e-3)
    model.train()
    for step in range(steps):
        batch = collate([examples[(step * _BATCH + row) % len(examples)] for row in range(_BATCH)])
        loss = answer_loss(logits_of(model, batch), batch)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print(f"step {step + 1}: loss {loss.item():.5f}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", help="a name on the Hugging Face hub, or a folder")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--healthy", action="store_true", help="leave torch's own kernel in place")
    options = parser.parse_args()
    backend = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if not options.healthy:
            backend.impl("nll_loss_backward", faulty_kernel, "CPU")
    train(options.model, options.steps)
