"""Measures the speed and memory targets that `suregrad bench` does not show by itself.

Usage: python benchmarks/targets.py [CHECK ...]
Each line is a ratio of medians from runs taken in turn.
"""

import dataclasses
import os
import statistics
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.nn import functional as F

import suregrad
from suregrad.backends import library
from suregrad.bench import contenders, measure
from suregrad.bench.run import GRADIENT_TOLERANCE
from suregrad.bench.workloads import CPU_WORKLOADS, WORKLOADS, Batch, Workload, make_batch

CPU = torch.device("cpu")
SMOL = WORKLOADS["smol-fp32"]
Pass = Callable[[], Any]


def in_turn(*passes: Pass, repeats: int = 5) -> list[float]:
    for each in passes:
        each()
    rounds = [[measure.seconds(each, CPU) for each in passes] for _ in range(repeats)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def show(what: str, value: float, target: str) -> None:
    print(f"{what:72} {value:7.2f}   target {target}", flush=True)


def ours(workload: Workload, **options: Any) -> Pass:
    return contenders.ours(workload, make_batch(workload, CPU), **options)


def share_of_peak(workload: Workload, run: Pass) -> float:
    """Each pass is set against the peak just before it, because the machine's speed drifts."""
    run()
    shares = []
    for _ in range(5):
        peak = library.measure_peak(torch.float32, 0.2)
        shares.append(workload.operations / measure.seconds(run, CPU) / peak)
    return statistics.median(shares)


def avx2() -> None:
    os.environ["SUREGRAD_ISA"] = "avx2"
    for workload in (SMOL, WORKLOADS["lora-fp32"]):
        share = share_of_peak(workload, ours(workload))
        show(f"{workload.name} forced to AVX2, share of its peak", share, ">= 0.75")
    del os.environ["SUREGRAD_ISA"]


def threads() -> None:
    run, before, shares = ours(SMOL), torch.get_num_threads(), []
    for count in (1, 2):
        torch.set_num_threads(count)
        shares.append(share_of_peak(SMOL, run))
    torch.set_num_threads(before)
    show("smol-fp32, scaling to two threads over the FMA loop's", shares[1] / shares[0], ">= 0.9")


def budget() -> None:
    small = ours(SMOL, memory_budget=16 << 20)
    default, tight = in_turn(ours(SMOL), small)
    show("smol-fp32, time with 16 MiB over the default", tight / default, "<= 1.6")
    outcome, peak = measure.peak_bytes(small, CPU)
    extra = (peak or 0) - sum(gradient.nbytes for gradient in outcome.gradients)
    show("smol-fp32, extra MiB with a budget of 16", extra / 2**20, "<= 50")


def tokens() -> None:
    for name in ("smol-fp32", "smol-bf16"):
        few, many = (dataclasses.replace(WORKLOADS[name], tokens=count) for count in (1600, 16_000))
        short, long = in_turn(ours(few), ours(many), repeats=1)
        show(f"{name}, time of 16,000 tokens over 1,600", long / short, "<= 14")


def against_peers(
    workload: Workload, peers: tuple[str, ...], repeats: int, **options: Any
) -> float:
    batch = make_batch(workload, CPU)
    others = [contenders.peer(name, workload, batch) for name in peers]
    mine, *theirs = in_turn(contenders.ours(workload, batch, **options), *others, repeats=repeats)
    return min(theirs) / mine


def shapes() -> None:
    for dtype in ("float32", "bfloat16"):
        for workload in (
            Workload("odd sizes", 777, 333, 50_257, dtype),
            Workload("few tokens", 36, 576, 49_152, dtype),
            Workload("many tokens", 16_000, 576, 8192, dtype),
            Workload("peaked logits", 512, 576, 49_152, dtype, spread=20.0),
        ):
            ratio = against_peers(workload, ("eager", "compile"), 3)
            show(f"{workload.name}, {dtype}: speed over the best peer", ratio, ">= 1")


def pretrained() -> None:
    """smol's shape, with SmolLM2's own head and its hidden states on this project's manual."""
    import transformers

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = transformers.AutoModelForCausalLM.from_pretrained(name).float()
    pages = sorted(Path(__file__).parents[1].glob("docs/*.md"))
    text = "".join(page.read_text("utf-8") for page in pages)
    encode = transformers.AutoTokenizer.from_pretrained(name).encode
    ids = torch.tensor(encode(text, truncation=True, max_length=SMOL.tokens + 1))
    with torch.no_grad():
        hidden = model.model(ids[:-1].view(4, -1)).last_hidden_state.flatten(0, 1)
    for workload in (SMOL, WORKLOADS["smol-bf16"]):
        random = make_batch(workload, CPU)
        operands = (x.detach().to(random.input.dtype) for x in (hidden, model.lm_head.weight))
        real = Batch(*(x.requires_grad_() for x in operands), ids[1:], random.token_weight)
        run = contenders.ours(workload, real)
        mine, on_random = in_turn(run, contenders.ours(workload, random))
        what = f"{workload.name} on real hidden states:"
        show(f"{what} time over that on random ones", mine / on_random, "about 1")
        pairs = zip(
            run().gradients, contenders.exact_outcome(workload, real).gradients, strict=True
        )
        error = torch.tensor([measure.relative_error(*pair) for pair in pairs]).max().item()
        show(
            f"{what} gradient error over its bound",
            error / GRADIENT_TOLERANCE[workload.dtype],
            "<= 1",
        )


def recomputed() -> None:
    """The worst case: a 16-bit head too large for float32 sums, and logits far over the budget."""
    ratio = against_peers(Workload("recomputed", 4096, 1024, 128_256, "bfloat16"), ("compile",), 1)
    show("4096 x 1024 x 128,256, bfloat16: speed over torch.compile", ratio, ">= 1")


def portable() -> None:
    for original in CPU_WORKLOADS:
        workload = dataclasses.replace(original, dtype="float32")
        peers = ("eager",) if workload.softcap else ("eager", "chunked")
        repeats = 1 if workload.operations > 1e12 else 3
        ratio = against_peers(workload, peers, repeats, backend="portable")
        show(f"portable, {workload.name} in float32: speed over eager and chunked", ratio, ">= 1")


def cross_entropy() -> None:
    logits = (2 * torch.randn(1532, 49_152)).requires_grad_()
    target, upstream = torch.randint(49_152, (1532,)), torch.rand(1532)

    def passing(function: Callable[..., torch.Tensor]) -> Pass:
        return lambda: torch.autograd.grad(
            function(logits, target, reduction="none"), logits, upstream
        )

    compiled = torch.compile(lambda *tensors, **options: F.cross_entropy(*tensors, **options))
    native, *peers = map(passing, (suregrad.cross_entropy, F.cross_entropy, compiled))
    mine, *theirs = in_turn(native, *peers, repeats=9)
    show(
        "cross_entropy on [1532, 49152], speed over eager and compiled",
        min(theirs) / mine,
        ">= 2.5",
    )
    extra = (measure.peak_bytes(native, CPU)[1] or 0) - logits.nbytes
    show("cross_entropy, extra MiB", max(extra, 0) / 2**20, "far below 287")


def stats_pass(batch: Batch, **options: Any) -> Pass:
    def run() -> Any:
        stats = suregrad.token_stats(batch.input, batch.weight, batch.target, **options)
        total = (stats.logprob + 0.1 * stats.entropy + 0.01 * stats.logsumexp) @ batch.token_weight
        return torch.autograd.grad(total, batch.trained)

    return run


def token_stats() -> None:
    for workload, backend, target in (
        (dataclasses.replace(SMOL, tokens=1024), "native", "<= 1.25"),
        (WORKLOADS["smol-bf16"], "native", "<= 1.25"),
        (WORKLOADS["lora-fp32"], "native", "<= 1.25"),
        (SMOL, "native", "<= 1.6"),
        (WORKLOADS["wide-bf16"], "native", "<= 1.6"),
        (WORKLOADS["lora-fp32"], "portable", "<= 1.25"),
    ):
        unreduced = dataclasses.replace(workload, reduction="none")
        batch = make_batch(unreduced, CPU)
        loss = contenders.ours(unreduced, batch, backend=backend)
        stats, plain = in_turn(stats_pass(batch, softcap=workload.softcap, backend=backend), loss)
        what = (
            f"token_stats, {backend}, {workload.name}, {workload.tokens} tokens: time over the loss"
        )
        show(what, stats / plain, target)


FIRST_USE = """
import sys, time, torch, suregrad
logits, target = torch.ones(2, 3), torch.zeros(2, dtype=torch.int64)
start = time.perf_counter()
suregrad.cross_entropy(logits, target, backend=sys.argv[1])
print(1e3 * (time.perf_counter() - start))
"""


def first_use() -> None:
    for backend in ("native", "portable", "reference"):
        milliseconds = float(subprocess.check_output([sys.executable, "-c", FIRST_USE, backend]))
        show(f"first call in a fresh process, {backend}, ms", milliseconds, "< 50")


CHECKS = (
    avx2,
    threads,
    budget,
    tokens,
    shapes,
    pretrained,
    recomputed,
    portable,
    cross_entropy,
    token_stats,
    first_use,
)

if __name__ == "__main__":
    by_name = {check.__name__: check for check in CHECKS}
    if unknown := set(sys.argv[1:]) - set(by_name):
        sys.exit(f"There is no check {unknown.pop()!r}. Choose from {', '.join(by_name)}.")
    for chosen in sys.argv[1:] or by_name:
        by_name[chosen]()
