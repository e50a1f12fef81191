"""Measures one workload: each contender once for memory and error, then all in turn for time."""

import dataclasses
import math
import statistics
import time
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from suregrad.backends import library
from suregrad.bench import contenders, measure
from suregrad.bench.contenders import OURS, Contender, Outcome
from suregrad.bench.workloads import DTYPES, Batch, Workload, make_batch

LOSS_TOLERANCE = 2e-5
GRADIENT_TOLERANCE = {"float32": 2e-5, "bfloat16": 0.004, "float16": 0.0006}
_PEAK_SECONDS = 0.1
# A hopeless peer, judged by a small share of the vocabulary, is not run at all.
_HOPELESS_SECONDS, _PROBE_SHARE = 20.0, 64


@dataclass(frozen=True)
class Settings:
    repeats: int = 5
    peers: Sequence[str] = contenders.PYTORCH_PEERS
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    options: dict[str, Any] = field(default_factory=dict)  # for our loss

    @property
    def steps(self) -> int:
        """How often `run` reports progress, at most."""
        return 1 + (1 + len(self.peers)) * (1 + self.repeats)


@dataclass
class Row:
    name: str
    seconds: float | None = None  # the median
    runs: int = 0
    gflops: float | None = None
    extra_bytes: int | None = None  # at the peak, beyond inputs and gradients
    loss_error: float | None = None
    gradient_error: float | None = None
    unavailable: str | None = None


@dataclass
class Result:
    workload: Workload
    rows: list[Row]  # ours first
    peak_gflops: float | None
    accurate: bool

    @property
    def speedup(self) -> float | None:
        """Over the fastest peer."""
        ours = self.rows[0].seconds
        times = [row.seconds for row in self.rows if row.seconds and row.name in contenders.PEERS]
        return min(times) / ours if times and ours else None

    @property
    def share_of_peak(self) -> float | None:
        gflops = self.rows[0].gflops
        return gflops / self.peak_gflops if gflops and self.peak_gflops else None


def _examine(contender: Contender, exact: Outcome, device: torch.device) -> Row:
    start = time.perf_counter()
    outcome, peak = measure.peak_bytes(contender, device)
    elapsed = time.perf_counter() - start
    slow = elapsed > measure.SLOW_SECONDS and contender.name in ("eager", "chunked")
    if not slow:  # the first call may have compiled, or loaded code
        del outcome
        outcome, peak = measure.peak_bytes(contender, device)
    held = sum(gradient.nbytes for gradient in outcome.gradients)
    gradients = (outcome.gradients[0][contender.batch.target >= 0], *outcome.gradients[1:])
    errors = list(map(measure.relative_error, gradients, exact.gradients))
    return Row(
        contender.name,
        seconds=elapsed if slow else None,
        runs=int(slow),
        extra_bytes=None if peak is None else max(peak - held, 0),
        loss_error=measure.relative_error(outcome.loss, exact.loss),
        gradient_error=math.nan if any(map(math.isnan, errors)) else max(errors),
    )


def _refuse_if_hopeless(name: str, workload: Workload, device: torch.device) -> None:
    if device.type == "cuda" or workload.vocab < 256 * _PROBE_SHARE:
        return
    # Compiling a probe would take long. Eager has the same products, but more passes between them.
    name, margin = ("eager", 2) if name == "compile" else (name, 1)
    small = dataclasses.replace(workload, vocab=workload.vocab // _PROBE_SHARE)
    probe = contenders.peer(name, small, make_batch(small, device))
    estimate = _PROBE_SHARE * min(measure.seconds(probe, device) for _ in range(2))
    if estimate > margin * _HOPELESS_SECONDS:
        raise TimeoutError(f"one pass would take about {estimate:.0f} s")


def _is_accurate(row: Row, workload: Workload) -> bool:
    assert row.loss_error is not None
    assert row.gradient_error is not None
    tolerance = GRADIENT_TOLERANCE[workload.dtype]
    return row.loss_error <= LOSS_TOLERANCE and row.gradient_error <= tolerance


def _enter(
    name: str, workload: Workload, batch: Batch, exact: Outcome, settings: Settings
) -> tuple[Row, Callable[[], Any]]:
    """A row without its time, and the pass that is to be timed."""
    if name == contenders.PRODUCTS:
        products = contenders.bare_products(batch)
        products()
        return Row(name), products
    if name in contenders.PEERS:
        _refuse_if_hopeless(name, workload, settings.device)
        contender = contenders.peer(name, workload, batch)
    else:
        options = {**settings.options, **contenders.VARIANTS.get(name, {})}
        contender = contenders.ours(workload, batch, name, **options)
    return _examine(contender, exact, settings.device), contender


def run(workload: Workload, settings: Settings, report: Callable[[str], None]) -> Result:
    device = settings.device
    report("float64 answer")
    batch = make_batch(workload, device)
    exact = contenders.exact_outcome(workload, batch)
    rows, passes = {}, {}
    report(f"{OURS}: memory and error")
    rows[OURS], passes[OURS] = _enter(OURS, workload, batch, exact, settings)
    for name in settings.peers:
        report(f"{name}: memory and error")
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                rows[name], passes[name] = _enter(name, workload, batch, exact, settings)
        except Exception as error:  # a missing compiler, too little memory, an unsupported option
            rows[name] = Row(name, unavailable=(str(error).strip() or repr(error)).splitlines()[0])
    del exact

    times: dict[str, list[float]] = {name: [] for name in passes if not rows[name].runs}
    peaks = []
    passes[OURS]()  # measuring memory gave its scratch back
    for repeat in range(settings.repeats):
        if device.type == "cpu" and not library.LOAD_ERROR:
            peaks.append(library.measure_peak(DTYPES[workload.dtype], _PEAK_SECONDS) / 1e9)
        for name, measured in times.items():
            report(f"{name}: timing {repeat + 1} of {settings.repeats}")
            measured.append(measure.seconds(passes[name], device))
    for name, measured in times.items():
        rows[name].seconds, rows[name].runs = statistics.median(measured), len(measured)
    for row in rows.values():
        row.gflops = workload.operations / row.seconds / 1e9 if row.seconds else None
    peak = statistics.median(peaks) if peaks else None
    ours = [rows[name] for name in (OURS, *contenders.VARIANTS) if name in passes]
    accurate = all(_is_accurate(row, workload) for row in ours)
    return Result(workload, list(rows.values()), peak, accurate)
