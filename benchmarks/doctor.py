"""What the doctor costs: a pre-flight, a Monitor, the scan, and inspecting a checkpoint.

Usage: PYTHONPATH=examples python benchmarks/doctor.py [--model NAME] [--demo-only]
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file

import suregrad
from finetune import models
from finetune.batches import Batch, collate, tokenize
from finetune.losses import answer_loss, logits_of
from finetune.records import read_records
from suregrad.bench import measure
from suregrad.doctor.scan import scan
from suregrad.doctor.tools.inspection import inspect
from workloads import answer_batch, lora

CPU = torch.device("cpu")
MONITORED_STEPS = 4


def median_seconds(function: Callable[[], Any], repeats: int) -> float:
    return statistics.median(measure.seconds(function, CPU) for _ in range(repeats))


def monitor_seconds(model: Any, optimizer: Any, plain_step: Callable[[], None]) -> float:
    """The time inside its hooks: a difference of two whole steps would drown in noise."""
    marks: list[float] = []

    def mark(*given: Any) -> None:
        marks.append(time.perf_counter())

    registrars = optimizer.register_step_pre_hook, optimizer.register_step_post_hook
    registrars += (model.register_forward_pre_hook,)
    handles = [register(mark) for register in registrars]
    with suregrad.Monitor(model, optimizer):
        handles += [register(mark) for register in registrars]
        for _ in range(MONITORED_STEPS):
            plain_step()
    for handle in handles:
        handle.remove()
    return (sum(marks[1::2]) - sum(marks[::2])) / MONITORED_STEPS


def training_costs(name: str, model: Any, batch: Batch, diagnose: bool) -> None:
    """As in the demo, the pre-flight runs on the fused model, and is compared with a stock step."""
    optimizer = torch.optim.AdamW([x for x in model.parameters() if x.requires_grad], lr=1e-4)

    def loss() -> torch.Tensor:
        return answer_loss(logits_of(model, batch), batch)

    def plain_step() -> None:
        loss().backward()
        optimizer.step()
        optimizer.zero_grad()

    plain_step()
    plain = median_seconds(plain_step, 3)
    share = monitor_seconds(model, optimizer, plain_step) / plain
    print(f"{name}: a stock step takes {plain:.2f} s, and a Monitor adds {share:.2%}")
    if not diagnose:
        return
    added = measure.peak_bytes(plain_step, CPU)[1]
    suregrad.fuse(model, layers=True)
    start = time.perf_counter()
    report, diagnosed = measure.peak_bytes(lambda: suregrad.preflight(model, loss, optimizer), CPU)
    steps = (time.perf_counter() - start) / plain
    suregrad.unfuse(model)
    print(
        f"  preflight: {steps:.1f} stock steps, {diagnosed / added:.2f}x the memory that one adds"
    )
    print(f"  {report}")


def demo_batch(name: str) -> Batch:
    tokenizer = models.load(name, print)[2]
    records = read_records(Path(models.__file__).with_name("bookings.jsonl"))
    return collate([tokenize(record, tokenizer, 384) for record in records[:4]])


def scan_speed() -> None:
    """Beside the fastest way that torch or NumPy has to read the same bytes on the same threads."""
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        x = torch.randn(1 << 20).to(dtype).repeat((1 << 10) // dtype.itemsize)
        words = x.view(torch.int32)
        parts = [each.numpy() for each in words.chunk(torch.get_num_threads())]
        with ThreadPoolExecutor(len(parts)) as pool:
            reads = [x.view(torch.float32).sum, lambda p=parts: list(pool.map(type(p[0]).max, p))]
            best = min(median_seconds(read, 7) for read in reads)
        alone = median_seconds(lambda x=x: scan(x), 7)
        pair = median_seconds(lambda x=x: scan(*x.chunk(2)), 7)
        print(
            f"scan of 1 GiB of {dtype}: {best / alone:.0%} of the read bandwidth "
            f"({2**30 / best / 1e9:.0f} GB/s), and {best / pair:.0%} when comparing"
        )


def inspect_memory() -> None:
    with tempfile.TemporaryDirectory() as folder:
        for save in (save_file, torch.save):
            path = Path(folder, "weights")
            save({"a": torch.ones(1, 1 << 28), "b": torch.ones(1 << 14, 1 << 14)}, path)
            peak = measure.peak_bytes(lambda path=path: inspect(path), CPU)[1]
            print(f"inspect of 2 GiB from {save.__module__}: {peak / 2**20:.0f} MiB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--demo-only", action="store_true", help="only the demo's batch, with LoRA")
    options = parser.parse_args()
    name = options.model
    model = transformers.AutoModelForCausalLM.from_pretrained(name).float().train()
    batch = answer_batch(model.config.vocab_size)
    if not options.demo_only:
        scan_speed()
        inspect_memory()
        training_costs("full, 4 x 384", model, batch, diagnose=False)
    training_costs("LoRA, the demo's batch", model := lora(model), demo_batch(name), diagnose=True)
    if not options.demo_only:
        training_costs("LoRA, 4 x 384", model, batch, diagnose=True)


if __name__ == "__main__":
    main()
