"""Prices the planner's counts at rates that were measured on an H100. Nothing here is run on a GPU.

Usage: python benchmarks/modelled_gpu.py
"""

import torch

from suregrad.backends import planner
from suregrad.backends.planner import job as jobs
from suregrad.bench.workloads import GPU_WORKLOADS, Workload

# Measured on an H100 with torch 2.11, at 8192 x 2304 x 256,000 in bfloat16.
PRODUCT_FLOPS = 785e12  # the three bare products took 37 ms
BYTES_PER_SECOND = 2.8e12  # of a kernel's pass over float32 logits
COMPILE_SECONDS_PER_LOGIT = 0.010 / (8192 * 256_000)  # torch.compile took 10 ms more than those
COMPILE_BYTES_PER_LOGIT = 2
DEFAULT_BUDGET = 85_030_000_000 // 32
# Assumed. It is charged in full, although the host runs ahead of the device.
LAUNCH_SECONDS = 4e-6


def job_of(workload: Workload, backend: str, budget: int) -> planner.Job:
    return planner.Job(
        backend=backend,
        on_cpu=False,
        tokens=workload.tokens,
        hidden=workload.hidden,
        vocab=workload.vocab,
        input_dtype=torch.bfloat16,
        weight_dtype=torch.bfloat16,
        bias_dtype=None,
        precision=torch.bfloat16,
        multiplies_16_bits=True,
        softcap=False,
        needs_input=True,
        needs_weight=not workload.frozen,
        needs_bias=False,
        upstream=jobs.SCALAR,
        needs_logits=jobs.NEVER,
        budget=budget,
        live=workload.live,
        has_offset=False,
    )


def show(workload: Workload, name: str, backend: str, budget: int) -> None:
    counts = planner.plan(job_of(workload, backend, budget)).counts
    assert counts is not None
    token_seconds = 2 * workload.hidden * workload.vocab / PRODUCT_FLOPS
    seconds = counts.products * workload.live * token_seconds
    seconds += counts.bytes_moved / BYTES_PER_SECOND + counts.launches * LAUNCH_SECONDS
    logits = workload.tokens * workload.vocab
    compile_seconds = (2 if workload.frozen else 3) * workload.tokens * token_seconds
    compile_seconds += logits * COMPILE_SECONDS_PER_LOGIT
    memory = counts.peak_scratch
    print(
        f"| {workload.name}{name} | {counts.products:.3g} | {1e3 * seconds:.0f} | "
        f"{seconds / compile_seconds:.2f} | {memory / 2**20:,.0f} | "
        f"{memory / (logits * COMPILE_BYTES_PER_LOGIT):.2f} |"
    )


def main() -> None:
    print(
        "| Modelled | Products | ms | Time over `compile` | MiB, at most | Memory over `compile` |"
    )
    print("|---|---|---|---|---|---|")
    for workload in GPU_WORKLOADS:
        show(workload, "", "gpu", DEFAULT_BUDGET)
        if not workload.frozen:
            show(workload, ", 1 GiB", "gpu", 1 << 30)
            show(workload, ", `portable`", "portable", DEFAULT_BUDGET)


if __name__ == "__main__":
    main()
