"""Checks a device's kernels on made-up problems, with the reference that `diagnose` uses."""

import itertools
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from suregrad._core import torch_private
from suregrad._core.errors import BackendError
from suregrad._core.text import counted, first_line
from suregrad.doctor.arguments import Folder
from suregrad.doctor.checks import Review, registered
from suregrad.doctor.checks.shared.review import KERNEL_FIX
from suregrad.doctor.progress import Progress
from suregrad.doctor.reference import operations
from suregrad.doctor.reference.rules import Arguments
from suregrad.doctor.report import ERROR, Finding, Report
from suregrad.doctor.tools.selftest_cases import (
    CASES,
    LAYOUTS,
    LENGTH_CASES,
    TALL_CASES,
    Case,
    Problem,
)
from suregrad.doctor.tools.selftest_devices import open_device, why_lacking
from suregrad.doctor.trace.dispatch import OperationTracer
from suregrad.doctor.trace.inventory import Inventory
from suregrad.doctor.trace.record import Trace

DTYPES = {name: getattr(torch, name) for name in ("float32", "bfloat16", "float16", "float64")}
_USUAL_DTYPES = torch.float32, torch.bfloat16, torch.float16
# Under, at and over the widths of vectors, warps and blocks. Every layout gets the first three.
_SIZES = [(3, 7), (17, 129), (2, 1025), (1, 1), (33, 2), (8, 64), (5, 300), (4, 2048), (3, 4099)]
_SHAPES = [
    *itertools.product(_SIZES[:3], LAYOUTS[1:]),
    *itertools.product(_SIZES, LAYOUTS[:1]),
]
# A kernel that works along a row picks its code by the row's length, and changes over at powers of
# two.
_LENGTHS = {x for k in range(2, 17) for x in (2**k - 1, 2**k, 2**k + 1, 3 * 2 ** (k - 1) + 1)}
_LONG_SHAPES = [((2, length), LAYOUTS[0]) for length in sorted(_LENGTHS)]
_TALL_SHAPES = [((66_001, 3), LAYOUTS[0])]  # more rows than 16 bits can count


class _PastMissingKernels(torch_private.DispatchMode):
    """Lets the CPU stand in for an operation that raises, so that the rest of its case is checked.

    It is entered after the tracer, which therefore never takes the CPU's result for the device's.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device
        self.errors: list[tuple[str, str]] = []  # each call's operation, and what it raised

    def __torch_dispatch__(
        self, operation: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        given = Arguments(args, kwargs or {})
        try:
            return operation(*args, **given.kwargs)
        except (RuntimeError, TypeError) as error:
            if operation.namespace != "aten" or operation.is_view or self._device.type == "cpu":
                raise
            try:
                with torch_private.unobserved():
                    result = self._on_the_cpu(operation, given)
            except Exception:
                raise error from None
            self.errors.append((str(operation), first_line(error)))
            return result

    def _on_the_cpu(self, operation: Any, given: Arguments) -> Any:
        copies = given.mapped(lambda _, tensor: tensor.cpu())
        place = {"device": "cpu"} if "device" in given.kwargs else {}
        result = operation(*copies.args, **{**copies.kwargs, **place})
        written, originals = operations.describe(operation).written, {}
        for (key, original), (_, copy) in zip(given.tensors(), copies.tensors(), strict=True):
            if key in written:
                originals[id(copy)] = original.copy_(copy)
        return torch_private.mapped(
            Tensor, lambda x: originals[id(x)] if id(x) in originals else x.to(self._device), result
        )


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


def _problems(device: torch.device, dtypes: Sequence[torch.dtype]) -> Iterator[tuple[str, Problem]]:
    generator = np.random.default_rng(0)
    for dtype, name in itertools.product(dtypes, CASES):
        more = _LONG_SHAPES * (name in LENGTH_CASES) + _TALL_SHAPES * (name in TALL_CASES)
        for size, layout in _SHAPES + more:
            yield name, Problem(size[0], size[1], layout, dtype, device, generator)


class _Outcomes:
    """What the cases showed, besides what the tracer records."""

    def __init__(self) -> None:
        self.first_seen: dict[str, str] = {}  # for each faulty operation, the case
        self.raised: defaultdict[tuple[str, str], list[str]] = defaultdict(list)  # by what and noun
        self.refusals: dict[str | None, str] = {}  # of our own loss, by the operation it blames

    def add_to(self, report: Report) -> None:
        for finding in report.findings:
            finding.source = []
            if case := self.first_seen.get(finding.op or ""):
                finding.message += f" It was first seen in the case: {case}."
        explained = {finding.op for finding in report.errors}
        for op, message in self.refusals.items():
            if op not in explained and (op or not explained):
                report.findings.append(Finding("wrong_result", ERROR, message, KERNEL_FIX, op=op))
        for (what, noun), errors in self.raised.items():
            report.unchecked.append(f"{what}: {counted(len(errors), noun)} raised {errors[0]}")


def _check(device: torch.device, dtypes: Sequence[torch.dtype], save_to: Folder) -> Report:
    trace, checks = Trace(Inventory(), captures=save_to is not None), registered()
    outcomes = _Outcomes()
    with Progress() as progress, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        tracer = OperationTracer(trace, checks, progress)
        for name, problem in _problems(device, dtypes):
            progress.stage = f"{name} in {problem.dtype}"
            trace.locator.optimizing = name.endswith(("AdamW", "SGD"))
            missing = _PastMissingKernels(device)
            try:
                with tracer, missing:
                    _run_case(CASES[name], problem)
            except BackendError as error:
                outcomes.refusals.setdefault(getattr(error, "op", None), str(error))
            except Exception as error:
                outcomes.raised[progress.stage, "case"].append(first_line(error))
            for op, reason in missing.errors:
                outcomes.raised[f"{op} in {problem.dtype}", "call"].append(reason)
            for op in trace.operations.faults:
                outcomes.first_seen.setdefault(op, f"{name}, on {problem.layout} tensors")
    review = Review(trace)
    for check in checks:
        check.find_causes(review)
    review.report_causes(save_to)
    outcomes.add_to(review.report)
    return review.report


def run(device: torch.device, dtypes: Sequence[torch.dtype], save_to: Folder = None) -> Report:
    lacking = {dtype: why for dtype in dtypes if (why := why_lacking(device, dtype))}
    # The caller's modes must not turn backward off or change a dtype, and its seed must survive.
    generators = [] if device.type != "cuda" else [device]
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch_private.autocast_off(),
        torch.random.fork_rng(generators),
    ):
        report = _check(device, [x for x in dtypes if x not in lacking], save_to)
    report.unchecked[:0] = [f"{dtype} on {device}: {why}" for dtype, why in lacking.items()]
    return report


def selftest(
    device: str | torch.device = "cpu",
    dtype: torch.dtype | str | None = None,
    *,
    save_to: Folder = None,
) -> Report:
    """Checks a device's training operations, forward and backward, against float64.

    Each gets contiguous, transposed, sliced, expanded and offset arguments, of many sizes. A dtype
    or an operation that the device lacks is listed in the report's ``unchecked``.

    Args:
        device: Such as ``"cuda:1"``, ``"mps"`` or ``"dml"``. The package that it needs is imported.
        dtype: The default is float32, bfloat16 and float16. The report is not ok if the device
            lacks the one that is asked for.
        save_to: A folder for the first faulty operation's inputs, and a script that shows it.

    Raises:
        ValueError: The device cannot be used, or its package is missing.
    """
    chosen = DTYPES.get(dtype, dtype) if isinstance(dtype, str) else dtype
    if dtype is not None and chosen not in DTYPES.values():
        raise ValueError(f"dtype is {dtype!r}, but must be None or one of {', '.join(DTYPES)}.")
    return run(open_device(device), _USUAL_DTYPES if chosen is None else [chosen], save_to)
