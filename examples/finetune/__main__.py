"""Fine-tunes a language model with LoRA after `fuse` and `preflight`, beside stock PyTorch."""

import argparse
import copy
import itertools
import math
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn
from rich.table import Table

import suregrad
from finetune import compare, models
from finetune.batches import IGNORED, Batch, Example, collate, tokenize
from finetune.losses import answer_loss, logits_of
from finetune.records import DataError, read_records
from finetune.training import Training
from suregrad.cli.common import usable_device

console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
STOCK_STEPS = 3  # that a stock copy of the model takes too, to show that the loss curves agree
# To be quick. Before a run of your own, give preflight a whole batch and its default of two steps.
CHECKED_TOKENS = 48


def count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def parse_options(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m finetune", description=__doc__)
    add = parser.add_argument
    add("--model", help=f"a hub name or a folder (default: {models.DEFAULT_MODELS[0]})")
    data = Path(__file__).with_name("bookings.jsonl")
    add(
        "--data",
        type=Path,
        default=data,
        help='JSON Lines or a JSON array, with "input_text" and "output_json"',
    )
    # argparse took --d for --data until there was --device.
    add("--d", dest="data", type=Path, default=data, help=argparse.SUPPRESS)
    add("--device", default="cpu", help="such as cuda, cuda:1, mps, xpu or dml (default: cpu)")
    add("--steps", type=count, default=6, help="default: 6")
    add("--batch-size", type=count, default=4, help="default: 4")
    add("--max-length", type=count, default=384, help="tokens of a record (default: 384)")
    add("--learning-rate", type=float, default=2e-3)
    options = parser.parse_args(arguments)
    if options.max_length < 2 or not 0 < options.learning_rate < math.inf:
        parser.error("--max-length must be at least 2, and --learning-rate positive")
    try:
        options.device = usable_device(options.device)
    except ValueError as error:
        parser.error(str(error))
    return options


def train(ours: Training, stock: Training, batches: Iterator[Batch], steps: int) -> None:
    console.print("\nTraining", style="bold")
    columns = BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    # Drawn only between steps: a thread that redraws would take time from them.
    with Progress(*columns, console=console, transient=True, auto_refresh=False) as progress:
        for step in progress.track(range(1, steps + 1)):
            line = ours.step(batch := next(batches))
            first, loss = ours.losses[0], ours.losses[-1]
            bar = "#" * round(20 * min(loss / first, 1.2)) if loss > 0 and first > 0 else ""
            line = f"  step {step:3} {line}  {bar:24}"
            if step <= STOCK_STEPS:
                line += f"  stock {stock.step(batch)}"
            console.print(line.rstrip())
    console.print(f"  The loss went from {ours.losses[0]:.3f} to {ours.losses[-1]:.3f}.")


def show_curves(ours: Training, stock: Training, device: torch.device) -> None:
    theirs = torch.tensor(stock.losses)
    gap = float((torch.tensor(ours.losses[: len(theirs)]) - theirs).abs().max())
    console.print(f"  Stock PyTorch's curve differs by at most {gap:.1e}.")
    if not gap <= 0.01 * ours.losses[0]:
        advice = (
            f"`suregrad selftest --device {device}` checks the kernels that stock PyTorch uses."
        )
        console.print(f"  The two should agree. {advice}", style="red")


def new_table(*headings: str) -> Table:
    table = Table("", box=box.SIMPLE_HEAD, show_edge=False)
    for heading in headings:
        table.add_column(heading, justify="right")
    return table


def show_agreement(model: Any, stock: Any, batch: Batch) -> bool:
    console.print("\nThe same tokens, beside the manual form", style="bold")
    with console.status("comparing"):
        found = compare.agreement(model, batch, stock)
    table = new_table("suregrad", "log_softmax + gather", "relative difference")
    gap = abs(found.loss - found.manual_loss) / found.manual_loss if found.manual_loss else 0
    table.add_row("loss", f"{found.loss:.6f}", f"{found.manual_loss:.6f}", f"{gap:.1e}")
    norms = f"{found.gradient_norm:.6f}", f"{found.manual_gradient_norm:.6f}"
    table.add_row("gradient (norm)", *norms, f"{found.gradient_error:.1e}")
    console.print(table)
    return found.holds


def show_costs(ours: Training, stock: Training, batch: Batch) -> None:
    live = int((batch.labels != IGNORED).sum())
    heading = (
        f"Cost of a batch. The first has {batch.labels.numel()} tokens, {live} of them answers"
    )
    console.print(f"\n{heading}", style="bold")
    with console.status("measuring", refresh_per_second=1):
        passes = [compare.loss_alone(each.model, batch) for each in (ours, stock)]
        parts = {"loss alone": compare.costs(passes, device=batch.labels.device)}
    parts["whole step"] = [each.cost(STOCK_STEPS) for each in (ours, stock)]
    table = new_table("suregrad", "stock PyTorch", "stock / suregrad")
    for part, (own, theirs) in parts.items():
        times = peaks = ["not measured", "not measured", ""]
        if own.seconds is not None and theirs.seconds is not None:
            times = [f"{1e3 * cost.seconds:.1f} ms" for cost in (own, theirs)]
            times.append(f"{theirs.seconds / own.seconds:.2f}x")
        if own.peak_bytes is not None and theirs.peak_bytes is not None:
            peaks = [f"{cost.peak_bytes / 2**20:.0f} MiB" for cost in (own, theirs)]
            peaks.append(f"{theirs.peak_bytes / own.peak_bytes:.2f}x" if own.peak_bytes > 0 else "")
        table.add_row(f"{part}, time", *times)
        table.add_row(f"{part}, added memory", *peaks)
    console.print(table)


def fuse(model: Any, device: torch.device) -> str:
    """Fuses the model, and says what it now runs on."""
    info = suregrad.backend_info()
    layers = device.type == "cpu" and bool(info["isa"])  # elsewhere the vendor's kernels are better
    try:
        suregrad.fuse(model, layers=layers)
    except (TypeError, ValueError) as error:
        raise models.ModelError(str(error)) from None
    if device.type != "cpu":
        return f"the loss is fused on {device}, and the layers are left to PyTorch"
    backend = f"native, {info['isa']} kernels" if layers else "portable"
    return f"{backend}, {info['threads']} threads"


def batches_of(examples: list[Example], size: int, device: torch.device) -> Iterator[Batch]:
    stream = itertools.cycle(examples)
    while True:
        yield collate(list(itertools.islice(stream, size))).to(device)


def run(options: argparse.Namespace) -> int:
    records, device = read_records(options.data), options.device
    torch.manual_seed(0)
    description, model, tokenizer = models.load(options.model, console.print)
    stock = Training(copy.deepcopy(model.train()).to(device), options.learning_rate)
    ours = Training(model.to(device), options.learning_rate)
    console.print(f"Model    {description}")
    console.print(f"Data     {len(records)} records from {options.data}")
    console.print(f"Backend  {fuse(model, device)}")

    limit = getattr(model.config, "max_position_embeddings", None) or options.max_length
    max_length = min(options.max_length, limit)
    examples = [tokenize(record, tokenizer, max_length) for record in records]
    if cut := sum(example.cut for example in examples):
        console.print(f"{cut} of the records are over {max_length} tokens, and are cut to fit.")

    first = collate([tokenize(records[0], tokenizer, min(max_length, CHECKED_TOKENS))]).to(device)
    heading = f"Pre-flight, of one step on {first.labels.numel()} tokens of the first record"
    console.print(f"\n{heading}", style="bold")
    report = suregrad.preflight(
        model, lambda: answer_loss(logits_of(model, first), first), ours.optimizer, steps=1
    )
    console.print(str(report))
    if not show_agreement(model, stock.model, first):
        console.print("The two do not agree, so training would mean nothing.", style="red")
        return 1
    train(ours, stock, batches_of(examples, options.batch_size, device), options.steps)
    show_curves(ours, stock, device)
    show_costs(ours, stock, next(batches_of(examples, options.batch_size, device)))
    return 0 if math.isfinite(ours.losses[-1]) else 1


def main(arguments: list[str] | None = None) -> int:
    try:
        return run(parse_options(arguments))
    except (DataError, models.ModelError) as error:
        print(error, file=sys.stderr)
        return 2
    except suregrad.PreflightError as error:
        print(error, file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    sys.exit(main())
