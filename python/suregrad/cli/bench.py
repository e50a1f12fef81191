"""`suregrad bench`: its options, and its results as tables or JSON."""

import argparse
import dataclasses
import json
import math
import statistics
from typing import Any

import torch
from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table

from suregrad import backends
from suregrad.bench import contenders, lstm
from suregrad.bench.run import Result, Settings, run
from suregrad.bench.workloads import DTYPES, WORKLOADS, Workload
from suregrad.cli.common import bounded, command, processor_name, usable_device
from suregrad.version import __version__

_NAMES = *WORKLOADS, "lstm"
_SHAPE_FIELDS = [field.name for field in dataclasses.fields(Workload) if field.name != "name"]


def add_command(commands: Any) -> None:
    parser = command(
        commands,
        "bench",
        "Time and measure the loss and the LSTM beside PyTorch on this machine.",
        _main,
    )
    count = bounded(int, 1)
    add = parser.add_argument
    add("workloads", nargs="*", metavar="WORKLOAD", help=f"{', '.join(_NAMES)} (default: all)")
    add("--peers", nargs="*", choices=contenders.PEERS, default=contenders.PEERS)
    add("--repeats", type=count, default=5, help="timed runs of each (default: 5)")
    add("--threads", type=count, help="default: torch's")
    add("--device", default="cpu")
    add("--backend", choices=backends.NAMES, default="auto")
    add("--memory-budget", type=count, metavar="BYTES")
    add = parser.add_argument_group(
        "your own shape", "These change the workloads that are named, or else smol-fp32."
    ).add_argument
    add("--tokens", type=count)
    add("--hidden", type=count, metavar="D")
    add("--vocab", type=count, metavar="V")
    add("--dtype", choices=DTYPES)
    add("--ignored", type=bounded(float, 0, 1), metavar="SHARE", help="of the tokens, such as 0.75")
    add("--frozen", action="store_true", default=None, help="the head needs no gradient")
    add("--reduction", choices=("mean", "sum", "none"))
    add("--softcap", type=bounded(float, 0))
    add("--spread", type=bounded(float, 0), help="the logits' standard deviation (default: 2)")


def _workloads(options: argparse.Namespace) -> list[Workload]:
    for name in options.workloads:
        if name not in _NAMES:
            raise ValueError(f"There is no workload {name!r}. Choose from {', '.join(_NAMES)}.")
    named = [name for name in options.workloads if name in WORKLOADS]
    changes = {
        name: value for name in _SHAPE_FIELDS if (value := getattr(options, name)) is not None
    }
    if not changes:
        return [WORKLOADS[name] for name in (named if options.workloads else WORKLOADS)]
    bases = named or ["smol-fp32"]
    return [dataclasses.replace(WORKLOADS[name], name="custom", **changes) for name in bases]


def _table(result: Result) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False)
    table.add_column("")
    for heading in ("runs", "ms", "GFLOP/s", "extra MiB", "loss error", "gradient error"):
        table.add_column(heading, justify="right")
    for row in result.rows:
        if row.seconds is not None:
            memory = "-" if row.extra_bytes is None else f"{row.extra_bytes / 2**20:.0f}"
            speed = str(row.runs), f"{1e3 * row.seconds:.1f}", f"{row.gflops:.0f}"
            table.add_row(
                row.name, *speed, memory, f"{row.loss_error:.1e}", f"{row.gradient_error:.1e}"
            )
    if result.peak_gflops:
        table.add_row("bare FMA loop", "", "", f"{result.peak_gflops:.0f}")
    return table


def _show(console: Console, result: Result) -> None:
    console.print(f"\n{result.workload}", style="bold")
    console.print(_table(result))
    for row in result.rows:
        if row.unavailable:
            console.print(f" {row.name} was not run: {row.unavailable}")
    verdicts = [f"{result.speedup:.2f}x the best peer"] if result.speedup else []
    verdicts += [f"{result.share_of_peak:.0%} of the peak"] if result.share_of_peak else []
    verdicts += ["errors within bounds" if result.accurate else "ERRORS OUT OF BOUNDS"]
    console.print(f" suregrad: {', '.join(verdicts)}", style="green" if result.accurate else "red")


def _jsonable(record: dict[str, Any]) -> dict[str, Any]:
    """JSON has no NaN."""
    return {
        k: str(v) if isinstance(v, float) and not math.isfinite(v) else v for k, v in record.items()
    }


def _as_json(result: Result) -> dict[str, Any]:
    record = dataclasses.asdict(result)
    record["rows"] = list(map(_jsonable, record["rows"]))
    return {**record, "speedup": result.speedup, "share_of_peak": result.share_of_peak}


def _run_lstm(console: Console, settings: Settings) -> list[lstm.Result]:
    console.print("\nlstm: (time, batch, input, hidden), beside torch.nn.LSTM", style="bold")
    results = []
    for each in lstm.run(settings.repeats, settings.device, settings.options["backend"]):
        results.append(each)
        console.print(
            f" {each.shape!s:<20}{each.dtype:<9}{1e3 * each.seconds:8.2f} ms, torch "
            f"{1e3 * each.torch_seconds:8.2f} ms {each.speedup:6.2f}x {each.gflops:5.0f} GFLOP/s, "
            f"error {each.error:.0e}{'' if each.accurate else ' OUT OF BOUNDS'}"
        )
    console.print(f" geometric mean {statistics.geometric_mean(x.speedup for x in results):.2f}x")
    return results


def _main(options: argparse.Namespace) -> int:
    workloads = _workloads(options)
    if options.threads:
        torch.set_num_threads(options.threads)
    loss_options = {"backend": options.backend, "memory_budget": options.memory_budget}
    settings = Settings(options.repeats, options.peers, usable_device(options.device), loss_options)
    machine = {
        "suregrad": __version__,
        "torch": torch.__version__,
        "processor": processor_name(settings.device),
        "isa": backends.backend_info()["isa"],
        "threads": torch.get_num_threads(),
    }
    console = Console(markup=False, highlight=False, soft_wrap=True, quiet=options.json)
    console.print(", ".join(f"{name} {value}" for name, value in machine.items()))
    results = []
    for workload in workloads:
        results.append(_run_with_progress(workload, settings))
        _show(console, results[-1])
    everything = not options.workloads and workloads[0].name != "custom"
    layers = _run_lstm(console, settings) if everything or "lstm" in options.workloads else []
    if options.json:
        document = {"version": 1, **machine, "results": [*map(_as_json, results)]}
        document["lstm"] = [
            _jsonable({**dataclasses.asdict(x), "speedup": x.speedup}) for x in layers
        ]
        print(json.dumps(document, indent=2))
    return 0 if all(x.accurate for x in results) and all(x.accurate for x in layers) else 1


def _run_with_progress(workload: Workload, settings: Settings) -> Result:
    console = Console(stderr=True, markup=False, highlight=False)
    if not console.is_terminal:
        console.print(f"measuring {workload.name} ...")
        return run(workload, settings, lambda step: None)
    # Drawn only between measurements: a thread that redraws would take time from them.
    columns = BarColumn(), TimeElapsedColumn(), TextColumn("{task.description}")
    with Progress(*columns, console=console, transient=True, auto_refresh=False) as progress:
        task = progress.add_task(workload.name, total=settings.steps + 1)

        def report(step: str) -> None:
            progress.update(task, advance=1, description=f"{workload.name}, {step}", refresh=True)

        return run(workload, settings, report)
