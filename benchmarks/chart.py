"""Draws the speed and memory of whole steps and of the loss, beside the peers.

Usage: suregrad bench step-lora-fp32 smol-fp32 --json | python benchmarks/chart.py docs/chart.svg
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
    "onednn": "#56b4e9",
    "liger": "#cc79a7",
    "cce": "#009e73",
}
Row = dict[str, Any]
Groups = dict[str, list[Row]]  # the rows of each workload


def mebibytes(row: Row, rows: list[Row]) -> float | None:
    return None if row["extra_bytes"] is None else row["extra_bytes"] / 2**20


def speed(row: Row, rows: list[Row]) -> float | None:
    eager = next((x["seconds"] for x in rows if x["name"].startswith("eager")), None)
    return eager / row["seconds"] if eager and row["seconds"] else None


def draw_bars(
    axes: Axes, groups: Groups, value_of: Callable[[Row, list[Row]], float | None], form: str
) -> None:
    height = 0.84 / max(map(len, groups.values()))
    for place, rows in enumerate(groups.values()):
        for index, row in enumerate(sorted(rows, key=lambda x: x["name"] != "suregrad")):
            value, name = value_of(row, rows), row["name"]
            middle = place + (index - (len(rows) - 1) / 2) * height
            bar = axes.barh(middle, value or 0, height, color=COLOURS.get(name), label=name)
            label = "not run" if value is None else form.format(value)
            axes.bar_label(bar, [label], padding=3, size=8)
    axes.margins(x=0.12)
    axes.set_xticks([])
    axes.spines[["top", "right", "bottom"]].set_visible(False)


def draw(document: Row, path: str) -> None:
    groups = {f"Whole step\n{name}": rows for name, rows in document["steps"].items()}
    groups |= {f"The loss\n{x['workload']['name']}": x["rows"] for x in document["results"]}
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "suregrad"})
    size = 8, 0.9 + 0.7 * len(groups)
    figure, (left, right) = pyplot.subplots(1, 2, sharey=True, figsize=size, layout="constrained")
    draw_bars(left, groups, speed, "{:.2f}x")
    draw_bars(right, groups, mebibytes, "{:,.0f}")
    left.set_title("Speed over eager PyTorch (more is better)", loc="left", size=10)
    right.set_title("Extra memory, MiB (less is better)", loc="left", size=10)
    left.set_yticks(range(len(groups)), list(groups))
    left.invert_yaxis()
    machine = "{processor}, {isa}, {threads} threads, torch {torch}".format(**document)
    bars = {name: bar for bar, name in zip(*left.get_legend_handles_labels(), strict=True)}
    figure.legend(
        bars.values(),
        bars.keys(),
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
