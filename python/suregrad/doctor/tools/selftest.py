"""Checks a device's kernels on made-up problems, with the reference that `diagnose` uses."""

import itertools
import warnings
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from suregrad._core.text import counted, first_line
from suregrad.doctor.arguments import Folder
from suregrad.doctor.checks import Review, registered
from suregrad.doctor.progress import Progress
from suregrad.doctor.report import Report
from suregrad.doctor.tools.selftest_cases import CASES, LAYOUTS, Case, Problem
from suregrad.doctor.trace.dispatch import OperationTracer
from suregrad.doctor.trace.inventory import Inventory
from suregrad.doctor.trace.record import Trace

DTYPES = {name: getattr(torch, name) for name in ("float32", "bfloat16", "float16", "float64")}
# Under, at and over the widths of vectors, warps and blocks. Every layout gets the first three.
_SIZES = [(3, 7), (17, 129), (2, 1025), (1, 1), (33, 2), (8, 64), (5, 300), (4, 2048), (3, 4099)]
_SHAPES = [
    *itertools.product(_SIZES[:3], LAYOUTS[1:]),
    *itertools.product(_SIZES, LAYOUTS[:1]),
]


def _run_case(case: Case, problem: Problem) -> None:
    results = case(problem)
    listed = results if isinstance(results, list) else [results]
    outputs = [each for each in listed if isinstance(each, Tensor) and each.requires_grad]
    upstream = [
        problem.values(*each.shape) if each.numel() > 1 else torch.full_like(each, 1.5)
        for each in outputs
    ]
    if outputs:
        torch.autograd.backward(outputs, upstream)


def run(device: torch.device, dtypes: Sequence[torch.dtype], save_to: Folder = None) -> Report:
    generator = np.random.default_rng(0)
    failures: dict[tuple[str, torch.dtype], list[str]] = {}
    first_seen: dict[str, str] = {}
    trace, checks = Trace(Inventory(), captures=save_to is not None), registered()
    with Progress() as progress, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        tracer = OperationTracer(trace, checks, progress)
        for dtype, (name, case), (size, layout) in itertools.product(
            dtypes, CASES.items(), _SHAPES
        ):
            progress.stage = f"{name} in {dtype}"
            trace.locator.optimizing = name.endswith(("AdamW", "SGD"))
            try:
                with tracer:
                    _run_case(case, Problem(size[0], size[1], layout, dtype, device, generator))
            except Exception as error:  # such as an operation that the device lacks
                failures.setdefault((name, dtype), []).append(first_line(error))
            for op in trace.operations.faults:
                first_seen.setdefault(op, f"{name}, on {layout} tensors")
    review = Review(trace)
    for check in checks:
        check.find_causes(review)
    review.report_causes(save_to)
    report = review.report
    for finding in report.findings:
        finding.source = []
        finding.message += f" It was first seen in the case: {first_seen[finding.op or '']}."
    for (name, dtype), errors in failures.items():
        report.unchecked.append(
            f"{name} in {dtype}: {counted(len(errors), 'case')} raised {errors[0]}"
        )
    return report
