"""Fine-tunes a language model with LoRA after `fuse` and `preflight`, beside stock PyTorch."""

import argparse
import copy
import itertools
import math
import sys
import time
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

console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
STOCK_STEPS = 8  # that a stock copy of the model takes too, to show that the loss curves agree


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
    add("--steps", type=count, default=24)
    add("--batch-size", type=count, default=4)
    add("--max-length", type=count, default=384, help="tokens of a record (default: 384)")
    add("--learning-rate", type=float, default=2e-3)
    options = parser.parse_args(arguments)
    if options.max_length < 2 or not 0 < options.learning_rate < math.inf:
        parser.error("--max-length must be at least 2, and --learning-rate positive")
    return options


def take_step(
    model: Any, optimizer: torch.optim.Optimizer, batch: Batch, seed: int
) -> tuple[float, str]:
    """The loss, and a line about the step. With one seed, two models draw the same dropout."""
    torch.manual_seed(seed)
    start = time.perf_counter()
    loss = answer_loss(logits_of(model, batch), batch)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.item(), f"{time.perf_counter() - start:4.1f} s  loss {loss.item():7.4f}"


def train(
    model: Any,
    stock: Any,
    optimizer: torch.optim.Optimizer,
    examples: list[Example],
    options: argparse.Namespace,
) -> list[float]:
    model.train()
    stock.train()
    stock_optimizer = torch.optim.AdamW(compare.trainable(stock), lr=options.learning_rate)
    stream = itertools.cycle(examples)
    losses: list[float] = []
    columns = BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    with Progress(*columns, console=console, transient=True) as progress:
        for step in progress.track(range(1, options.steps + 1)):
            batch = collate(list(itertools.islice(stream, options.batch_size)))
            loss, line = take_step(model, optimizer, batch, step)
            losses.append(loss)
            bar = "#" * round(20 * min(loss / losses[0], 1.2)) if loss > 0 else ""
            line = f"  step {step:3}  {line}  {bar:24}"
            if step <= STOCK_STEPS:
                line += f"  stock {take_step(stock, stock_optimizer, batch, step)[1]}"
            console.print(line.rstrip())
    model.eval()
    stock.eval()
    return losses


def new_table(*headings: str) -> Table:
    table = Table("", box=box.SIMPLE_HEAD, show_edge=False)
    for heading in headings:
        table.add_column(heading, justify="right")
    return table


def show_agreement(model: Any, batch: Batch) -> bool:
    console.print("\nThe first batch, beside the manual form", style="bold")
    with console.status("comparing"):
        found = compare.agreement(model, batch)
    table = new_table("suregrad", "log_softmax + gather", "relative difference")
    gap = abs(found.loss - found.manual_loss) / found.manual_loss if found.manual_loss else 0
    table.add_row("loss", f"{found.loss:.6f}", f"{found.manual_loss:.6f}", f"{gap:.1e}")
    norms = f"{found.gradient_norm:.6f}", f"{found.manual_gradient_norm:.6f}"
    table.add_row("gradient (norm)", *norms, f"{found.gradient_error:.1e}")
    console.print(table)
    return found.holds


def show_costs(model: Any, stock: Any, batch: Batch) -> None:
    live = int((batch.labels != IGNORED).sum())
    heading = f"Forward and backward on {batch.labels.numel()} tokens, {live} of them answers"
    console.print(f"\n{heading}", style="bold")
    table = new_table("suregrad", "stock PyTorch", "stock / suregrad")
    for part, pass_of in (("loss alone", compare.loss_alone), ("whole step", compare.whole_step)):
        with console.status("measuring", refresh_per_second=1):
            ours, theirs = compare.costs([pass_of(each, batch) for each in (model, stock)])
        times = [f"{1e3 * cost.seconds:.0f} ms" for cost in (ours, theirs)]
        table.add_row(f"{part}, time", *times, f"{theirs.seconds / ours.seconds:.2f}x")
        if ours.peak_bytes is not None and theirs.peak_bytes is not None:
            peaks = [f"{cost.peak_bytes / 2**20:.0f} MiB" for cost in (ours, theirs)]
            ratio = theirs.peak_bytes / max(ours.peak_bytes, 1)
            table.add_row(f"{part}, peak memory added", *peaks, f"{ratio:.2f}x")
    console.print(table)


def run(options: argparse.Namespace) -> int:
    records = read_records(options.data)
    torch.manual_seed(0)
    description, model, tokenizer = models.load(options.model, console.print)
    info = suregrad.backend_info()
    backend = f"native, {info['isa']} kernels" if info["isa"] else "portable"
    console.print(f"Model    {description}")
    console.print(f"Data     {len(records)} records from {options.data}")
    console.print(f"Backend  {backend}, {info['threads']} threads")

    limit = getattr(model.config, "max_position_embeddings", None) or options.max_length
    max_length = min(options.max_length, limit)
    examples = [tokenize(record, tokenizer, max_length) for record in records]
    if cut := sum(example.cut for example in examples):
        console.print(f"{cut} of the records are over {max_length} tokens, and are cut to fit.")
    batch = collate(examples[: options.batch_size])
    try:
        suregrad.fuse(model.eval(), layers=bool(info["isa"]))
    except (TypeError, ValueError) as error:
        raise models.ModelError(str(error)) from None
    optimizer = torch.optim.AdamW(compare.trainable(model), lr=options.learning_rate)
    console.print("\nPre-flight", style="bold")
    report = suregrad.preflight(
        model.train(), lambda: answer_loss(logits_of(model, batch), batch), optimizer
    )
    console.print(str(report))
    if not show_agreement(model.eval(), batch):
        console.print("The two do not agree, so training would mean nothing.", style="red")
        return 1
    console.print("\nTraining", style="bold")
    stock = suregrad.unfuse(copy.deepcopy(model))
    losses = train(model, stock, optimizer, examples, options)
    console.print(f"  The loss went from {losses[0]:.3f} to {losses[-1]:.3f}.")
    show_costs(model, stock, batch)
    return 0 if math.isfinite(losses[-1]) else 1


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
