"""Draws the loss's speed and memory beside the peers.

Usage: suregrad bench --json | python benchmarks/chart.py docs/chart.svg
"""

import json
import sys
from collections.abc import Callable
from typing import Any

from matplotlib import pyplot
from matplotlib.axes import Axes

COLOURS = {
    "suregrad": "#0b6e99",
    "compile": "#e69f00",
    "eager": "#8c8c8c",
    "chunked": "#c9c9c9",
    "liger": "#cc79a7",
    "cce": "#009e73",
}
Row = dict[str, Any]


def mebibytes(row: Row) -> float | None:
    return None if row["extra_bytes"] is None else row["extra_bytes"] / 2**20


def draw_bars(axes: Axes, results: list[Row], value_of: Callable[[Row], float | None]) -> None:
    for place, result in enumerate(results):
        height = 0.84 / len(result["rows"])
        for index, row in enumerate(result["rows"]):
            value = value_of(row)
            middle = place - 0.42 + (index + 0.5) * height
            name = row["name"] if place == 0 else None
            bar = axes.barh(middle, value or 0, height, color=COLOURS.get(row["name"]), label=name)
            axes.bar_label(
                bar, ["not run" if value is None else f"{value:,.0f}"], padding=3, size=8
            )
    axes.margins(x=0.12)
    axes.set_xticks([])
    axes.spines[["top", "right", "bottom"]].set_visible(False)


def draw(document: Row, path: str) -> None:
    results = document["results"]
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "suregrad"})
    size = 8, 0.9 + 0.7 * len(results)
    figure, (speed, memory) = pyplot.subplots(1, 2, sharey=True, figsize=size, layout="constrained")
    draw_bars(speed, results, lambda row: row["gflops"])
    draw_bars(memory, results, mebibytes)
    speed.set_title("GFLOP/s (more is better)", loc="left", size=10)
    memory.set_title("Extra memory, MiB (less is better)", loc="left", size=10)
    speed.set_yticks(range(len(results)), [each["workload"]["name"] for each in results])
    speed.invert_yaxis()
    machine = "{processor}, {isa}, {threads} threads, torch {torch}".format(**document)
    figure.legend(
        *speed.get_legend_handles_labels(),
        loc="outside lower center",
        ncols=len(COLOURS),
        frameon=False,
        title=machine,
    )
    figure.savefig(path, metadata={"Date": None} if path.endswith(".svg") else None)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    draw(json.load(sys.stdin), sys.argv[1])
