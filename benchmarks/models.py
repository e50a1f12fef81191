"""Whole training steps, fused beside stock, and their loss curves.

Usage: PYTHONPATH=examples python benchmarks/models.py [steps] [overhead] [curves]
"""

import contextlib
import copy
import statistics
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from torch.nn import functional as F

import suregrad
from finetune import compare, models
from finetune.batches import collate, tokenize
from finetune.losses import answer_loss, logits_of
from finetune.records import read_records
from suregrad.bench import measure
from workloads import answer_batch, lora

ROOT, CPU = Path(__file__).parents[1], torch.device("cpu")
_FIELDS = (
    "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads "
    "num_key_value_heads head_dim"
)
SHAPES = {
    "SmolLM2-135M": ("llama", (49152, 576, 1536, 30, 9, 3, 64)),
    "Gemma 3 270M": ("gemma3_text", (262144, 640, 2048, 18, 4, 1, 256)),
}


def random_model(name: str) -> Any:
    kind, sizes = SHAPES[name]
    options = dict(
        zip(_FIELDS.split(), sizes, strict=True), tie_word_embeddings=True, use_cache=False
    )
    config = transformers.AutoConfig.for_model(kind, **options)
    return transformers.AutoModelForCausalLM.from_config(config).float().train()


@contextlib.contextmanager
def unfused(model: Any) -> Iterator[None]:
    suregrad.unfuse(model)
    try:
        yield
    finally:
        suregrad.fuse(model)


def measure_step(title: str, model: Any, answers_only: bool) -> None:
    batch = answer_batch(model.config.vocab_size)
    labels = batch.labels if answers_only else batch.input_ids
    optimizer = torch.optim.AdamW(compare.trainable(model), lr=1e-5, fused=True)

    def step() -> None:
        model(batch.input_ids, labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    suregrad.fuse(model, strict=True)
    step()
    held = [*model.parameters(), *(x for state in optimizer.state.values() for x in state.values())]
    fused, stock = compare.costs([step, unfused(model)(step)])
    peaks = [(sum(x.nbytes for x in held) + cost.peak_bytes) / 2**20 for cost in (fused, stock)]
    print(
        f"| {title} | {'a quarter' if answers_only else 'all'} "
        f"| {fused.seconds:.1f} / {stock.seconds:.1f} | {stock.seconds / fused.seconds:.2f}x "
        f"| {peaks[0]:,.0f} / {peaks[1]:,.0f} | {peaks[0] / peaks[1]:.0%} |",
        flush=True,
    )


def steps() -> None:
    """Memory is the weights, the optimizer's state, and the most that a step adds to them."""
    for name in SHAPES:
        measure_step(f"{name}, full", model := random_model(name), answers_only=False)
        model = lora(model)
        for answers_only in (False, True):
            measure_step(f"{name}, LoRA", model, answers_only)


def overhead() -> None:
    """Beside a direct call. The head is tiny, so that the difference is not lost in noise."""
    head = suregrad.fuse(torch.nn.Linear(16, 64, bias=False), head="")
    hidden, labels = torch.randn(4, 384, 16, requires_grad=True), torch.randint(64, (4, 384))

    def deferred() -> None:
        logits = (torch.tanh(head(hidden) / 30) * 30).float()
        F.cross_entropy(logits.view(-1, 64), labels.view(-1)).backward()

    def direct() -> None:
        suregrad.linear_cross_entropy(hidden, head.weight, labels, softcap=30).backward()

    gaps = [measure.seconds(deferred, CPU) - measure.seconds(direct, CPU) for _ in range(500)]
    print(f"fuse adds {1e3 * statistics.median(gaps):.2f} ms a step")


def curves() -> None:
    from matplotlib import pyplot

    description, stock, tokenizer = models.load(models.DEFAULT_MODELS[0], print)
    records = read_records(ROOT / "examples/finetune/bookings.jsonl")
    examples = [tokenize(record, tokenizer, 384) for record in records] * 3
    losses: dict[str, list[float]] = {"stock": [], "fused": []}
    for name, model in (
        ("fused", suregrad.fuse(copy.deepcopy(stock), strict=True)),
        ("stock", stock),
    ):
        optimizer = torch.optim.AdamW(compare.trainable(model), lr=1e-3)
        for start in range(0, 4 * 30, 4):
            batch = collate(examples[start : start + 4])
            (loss := answer_loss(logits_of(model, batch), batch)).backward()
            optimizer.step()
            optimizer.zero_grad()
            losses[name].append(loss.item())
    gap = max(abs(a - b) for a, b in zip(*losses.values(), strict=True))
    print(f"The curves differ by at most {gap:.1e}")
    pyplot.rcParams["svg.fonttype"] = "none"
    figure, axes = pyplot.subplots(figsize=(6, 3), layout="constrained")
    for (name, values), style in zip(losses.items(), ("-", "o"), strict=True):
        axes.semilogy(range(1, 31), values, style, label=name, markersize=4)
    axes.set(xlabel="step", ylabel="loss")
    axes.set_title(description, fontsize=10)
    axes.legend()
    figure.savefig(ROOT / "docs/loss-curves.svg", metadata={"Date": None})


if __name__ == "__main__":
    torch.manual_seed(0)
    for part in (steps, overhead, curves):
        if part.__name__ in sys.argv or len(sys.argv) == 1:
            part()
