"""Runs torch's own database of operator samples (OpInfo) under the doctor, forward and backward.

Usage: python benchmarks/operator_coverage.py [--samples N] [--dtype bfloat16] [ENTRY ...]

The kernels are taken to be healthy, so any finding is a false alarm. An entry counts as unchecked
if it reaches an operation that the doctor lists so, or one with a result that passed every time
when it was replaced by a wrong one. Needs `expecttest`.
"""

import argparse
import contextlib
import dataclasses
import fnmatch
import itertools
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from suregrad._core import torch_private
from suregrad._core.text import first_line
from suregrad.doctor import scan
from suregrad.doctor.checks import Review, registered
from suregrad.doctor.progress import Progress
from suregrad.doctor.reference.check import Checker
from suregrad.doctor.trace.dispatch import OperationTracer
from suregrad.doctor.trace.events import Listener, OperationCall
from suregrad.doctor.trace.inventory import Inventory
from suregrad.doctor.trace.record import Trace


def _wrong(x: Tensor, is_random: bool) -> Tensor:
    """A few random numbers could be anything near their range, so they are moved far off."""
    if x.dtype == torch.bool:
        return ~x
    if is_random:
        return -100 - 100 * x.abs()
    if x.is_floating_point() or x.is_complex():
        return x * 0.75 + 0.25 * (x == 0)
    return x + 1 if x.any() else x - 1  # among equal elements, index 1 would be as good as 0


class Spoiler(Listener):
    """Shows the reference each result of each operation spoilt, until it has objected once."""

    def __init__(self) -> None:
        self.caught: dict[tuple[str, int], bool] = {}

    def before_kernel(self, call: OperationCall) -> None:
        if call.about.written and not self.caught.get((str(call.operation), 0)):
            call.notes[self] = Checker().begin(call.operation, call.given)

    def after_kernel(self, call: OperationCall) -> None:
        results, layout = tree_flatten(call.result)
        for number, x in enumerate(results[:1] if call.about.written else results):
            key = str(call.operation), number
            is_dense = isinstance(x, Tensor) and x.layout == torch.strided
            if (
                self.caught.get(key)
                or not is_dense
                or x.dtype == torch.uint64
                or not x.isfinite().any()
            ):
                continue
            finish = call.notes.get(self) or Checker().begin(call.operation, call.given)
            spoilt = [*results[:number], _wrong(x, call.about.random), *results[number + 1 :]]
            self.caught[key] = finish(tree_unflatten(spoilt, layout)).mismatch is not None


@dataclasses.dataclass
class Outcome:
    name: str
    unchecked: list[str]
    false_alarms: list[str]
    crashes: list[str]


def _forward_and_backward(entry: Any, sample: Any) -> list[Tensor]:
    results = tree_leaves(entry(sample.input, *sample.args, **sample.kwargs))
    outputs = [x for x in results if isinstance(x, Tensor) and x.requires_grad]
    given = tree_leaves([sample.input, sample.args, sample.kwargs])
    inputs = [x for x in given if isinstance(x, Tensor) and x.requires_grad]
    if outputs and inputs:
        with torch_private.unobserved():
            upstream = [torch.randn(x.shape, dtype=x.dtype) for x in outputs]
        gradients = torch.autograd.grad(outputs, inputs, upstream, allow_unused=True)
        return [x for x in gradients if x is not None]
    return []


def _as_diagnosed(entry: Any, sample: Any) -> None:
    """The doctor also reads every gradient."""
    gradients = _forward_and_backward(entry, sample)
    with torch_private.unobserved():
        for gradient in filter(scan.is_scannable, gradients):
            scan.scan(gradient)


def _raised(work: Callable[..., Any], *arguments: Any) -> str:
    try:
        work(*arguments)
    except Exception as error:
        return first_line(error)
    return ""


def _samples(entry: Any, dtype: torch.dtype, most: int | None, gradients: bool) -> list[Any]:
    """Spread over all of the entry's samples, which start with the simplest."""
    gradients = gradients and entry.supports_autograd
    gradients = gradients and dtype in entry.supported_backward_dtypes("cpu")
    found = list(entry.sample_inputs("cpu", dtype, requires_grad=gradients))
    count = min(most or len(found), len(found))
    return [found[-1 - place * len(found) // count] for place in range(count)]


def name_of(entry: Any) -> str:
    return ".".join(filter(None, [entry.name, entry.variant_test_name]))


def measure(entry: Any, dtype: torch.dtype, most: int | None, inference: bool = False) -> Outcome:
    trace, checks, spoiler, crashes = Trace(Inventory()), registered(), Spoiler(), []
    tracer = OperationTracer(trace, [*checks, spoiler], Progress())
    mode = torch.inference_mode if inference else contextlib.nullcontext
    for sample in _samples(entry, dtype, most, gradients=not inference):
        with mode(), tracer:
            error = _raised(_as_diagnosed, entry, sample)
        with mode():
            if error and not _raised(_forward_and_backward, entry, sample):
                crashes.append(error)
    review = Review(trace)
    for check in checks:
        check.find_causes(review)
    listed = " ".join(review.report.unchecked)
    passed = [
        f"{operation}: a wrong result {number} passes"
        for (operation, number), caught in spoiler.caught.items()
        if not caught and f"{operation} (" not in listed
    ]
    alarms = [f"{op} {fault.description}" for op, fault in trace.operations.faults.items()]
    return Outcome(name_of(entry), [*review.report.unchecked, *passed], alarms, sorted({*crashes}))


def sweep(
    patterns: Sequence[str], dtype: torch.dtype, most: int | None, inference: bool = False
) -> Iterator[Outcome]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        from torch.testing._internal.common_methods_invocations import op_db

        for entry in op_db:
            is_wanted = any(fnmatch.fnmatchcase(name_of(entry), each) for each in patterns)
            if is_wanted and entry.supports_dtype(dtype, "cpu"):
                torch.manual_seed(0)
                yield measure(entry, dtype, most, inference)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("entries", nargs="*", default=["*"], help="names, or patterns with *")
    parser.add_argument("--samples", type=int, help="the most for each entry (default: all)")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--inference", action="store_true", help="forward, in inference mode")
    options = parser.parse_args()
    dtype, outcomes = getattr(torch, options.dtype), []
    kinds = "unchecked", "false_alarms", "crashes"
    for outcome in sweep(options.entries, dtype, options.samples, options.inference):
        outcomes.append(outcome)
        for kind in kinds:
            for line in itertools.islice(getattr(outcome, kind), 8):
                print(f"{kind:<13}{outcome.name}: {line}", flush=True)
    print(f"Of {len(outcomes)} entries, in {options.dtype} with torch {torch.__version__}:")
    for kind in kinds:
        print(f"  {kind:<13}{sum(bool(getattr(each, kind)) for each in outcomes):>4}")


if __name__ == "__main__":
    main()
