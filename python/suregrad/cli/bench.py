"""`suregrad bench`: its options, and its results as tables or JSON."""

import argparse
import dataclasses
import functools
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
from suregrad._core.version import __version__
from suregrad.bench import contenders, lstm, step
from suregrad.bench.run import Result, Settings, run
from suregrad.bench.workloads import CPU_WORKLOADS, DTYPES, GPU_WORKLOADS, WORKLOADS, Workload
from suregrad.cli.common import bounded, command, processor_name, usable_device
from suregrad.fusion.fuse import fuse

_NAMES = *WORKLOADS, "lstm", *step.WORKLOADS
_SHAPE_FIELDS = [field.name for field in dataclasses.fields(Workload) if field.name != "name"]


def add_command(commands: Any) -> None:
    parser = command(
        commands,
        "bench",
        "Time and measure the loss, the LSTM or a whole step, beside PyTorch on this machine.",
        _main,
    )
    count = bounded(int, 1)
    add = parser.add_argument
    defaults = "default: the first five and lstm, or with --device cuda the next six"
    add("workloads", nargs="*", metavar="WORKLOAD", help=f"{', '.join(_NAMES)} ({defaults})")
    defaults = "default: the first three, or with --device cuda all"
    defaults += f"; for a step, {', '.join(step.PEERS)}"
    add(
        "--peers",
        nargs="*",
        choices=[*dict.fromkeys((*contenders.NAMES, *step.PEERS))],
        help=defaults,
    )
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


def _workloads(options: argparse.Namespace, on_gpu: bool) -> list[Workload]:
    for name in options.workloads:
        if name not in _NAMES:
            raise ValueError(f"There is no workload {name!r}. Choose from {', '.join(_NAMES)}.")
    named = [name for name in options.workloads if name in WORKLOADS]
    changes = {
        name: value for name in _SHAPE_FIELDS if (value := getattr(options, name)) is not None
    }
    if not changes:
        defaults = GPU_WORKLOADS if on_gpu else CPU_WORKLOADS
        return [WORKLOADS[name] for name in named] if options.workloads else list(defaults)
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
            errors = (
                "-" if x is None else f"{x:.1e}" for x in (row.loss_error, row.gradient_error)
            )
            table.add_row(row.name, *speed, memory, *errors)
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
    for dtype in dict.fromkeys(x.dtype for x in results):
        mean = statistics.geometric_mean(x.speedup for x in results if x.dtype == dtype)
        console.print(f" geometric mean in {dtype} {mean:.2f}x")
    return results


def _run_step(console: Console, name: str, options: argparse.Namespace) -> list[step.Row]:
    if options.device != "cpu":
        raise ValueError(
            f"{name} runs on the CPU. On a GPU, layers are left to the vendor's library."
        )
    console.print(f"\n{name}: forward, backward and AdamW in SmolLM2-135M's shape", style="bold")
    peers = [each for each in step.PEERS if options.peers is None or each in options.peers]
    if not peers:
        raise ValueError(f"{name} is checked against a peer: choose from {', '.join(step.PEERS)}.")
    loss = {"backend": options.backend, "memory_budget": options.memory_budget}
    fused = functools.partial(fuse, strict=True, layers=True, **loss)
    rows = list(step.run(step.WORKLOADS[name], fused, peers, options.repeats))
    for row in rows:
        console.print(
            f" {row.name:<14}{row.seconds:6.2f} s {row.seconds / rows[-1].seconds:5.2f}x ours,"
            f"{(row.extra_bytes or 0) / 2**20:6.0f} extra MiB, gradients differ by "
            f"{row.gradient_error:.0e}{'' if row.accurate else ' OUT OF BOUNDS'}"
        )
    return rows


def _main(options: argparse.Namespace) -> int:
    device = usable_device(options.device)
    on_gpu = device.type == "cuda"
    workloads, peers = _workloads(options, on_gpu), options.peers
    if peers is None:
        peers = contenders.NAMES if on_gpu else contenders.PYTORCH_PEERS
    peers = [each for each in peers if each in contenders.NAMES]
    if options.threads:
        torch.set_num_threads(options.threads)
    loss_options = {"backend": options.backend, "memory_budget": options.memory_budget}
    settings = Settings(options.repeats, peers, device, loss_options)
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
    everything = not options.workloads and workloads[0].name != "custom" and not on_gpu
    layers = _run_lstm(console, settings) if everything or "lstm" in options.workloads else []
    steps = {x: _run_step(console, x, options) for x in options.workloads if x in step.WORKLOADS}
    if options.json:
        document = {"version": 1, **machine, "results": [*map(_as_json, results)]}
        document["lstm"] = [
            _jsonable({**dataclasses.asdict(x), "speedup": x.speedup}) for x in layers
        ]
        document["steps"] = {
            name: [_jsonable(dataclasses.asdict(x)) for x in rows] for name, rows in steps.items()
        }
        print(json.dumps(document, indent=2))
    checked: list[Any] = [*results, *layers, *(x for rows in steps.values() for x in rows)]
    return 0 if all(x.accurate for x in checked) else 1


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
