"""`suregrad run`, `selftest` and `inspect`: their options, and how a report is shown."""

import argparse
import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.text import Text

from suregrad.cli.common import bounded, command, usable_device
from suregrad.doctor.report import Report
from suregrad.doctor.tools import inspection, selftest
from suregrad.doctor.tools.run import run_script
from suregrad.doctor.tools.script_steps import Script

_SAVE_TO = "a folder for a faulty operation's inputs, and a script that shows the fault"


def add_commands(commands: Any) -> None:
    summary = "Run an unchanged training script under the doctor for its first steps."
    add = command(commands, "run", summary, _run).add_argument
    add("--steps", type=bounded(int, 1), default=2, metavar="N", help="default: 2")
    add(
        "--continue",
        dest="keep_going",
        action="store_true",
        help="if those steps are healthy, let the script run to its end",
    )
    add(
        "--cure",
        action="store_true",
        help="route round faulty operations, check again, and let the script run to its end",
    )
    add("--save-to", type=Path, metavar="FOLDER", help=_SAVE_TO)
    add("-m", dest="is_module", action="store_true", help="SCRIPT is a module, as for python -m")
    add("script", type=Path, metavar="SCRIPT")
    add("arguments", nargs=argparse.REMAINDER, metavar="ARGS", help="passed to the script")

    summary = "Check a device's training operations, forward and backward."
    add = command(commands, "selftest", summary, _selftest).add_argument
    add("--device", default="cpu", help="such as cuda:1, mps, xpu or dml; default: cpu")
    add("--dtype", choices=selftest.DTYPES, help="default: all but float64")
    add("--save-to", type=Path, metavar="FOLDER", help=_SAVE_TO)

    summary = "Find all-zero, non-finite or unchanged tensors in a checkpoint."
    add = command(commands, "inspect", summary, _inspect).add_argument
    add("file", type=Path, metavar="PATH", help="a file of weights, or a folder with subfolders")
    add("--against", type=Path, metavar="OTHER", help="an earlier checkpoint of the same run")


def _show(report: Report, options: argparse.Namespace) -> int:
    if options.json:
        print(report.to_json())
    else:
        console = Console(highlight=False, soft_wrap=True)
        text = Text(
            str(report).encode(console.encoding, "backslashreplace").decode(console.encoding)
        )
        text.highlight_regex(r"(?m)^error: \w+", "bold red")
        text.highlight_regex(r"(?m)^warning: \w+", "bold yellow")
        console.print(text)
    if report.ok:
        return 0
    return 1 if report.errors else 2


@contextlib.contextmanager
def _output_to_stderr() -> Iterator[None]:
    """Also that of C code and child processes."""
    sys.stdout.flush()
    kept = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(kept, 1)
        os.close(kept)


def _run(options: argparse.Namespace) -> int:
    save_to = options.save_to and options.save_to.resolve()  # the script may change its folder
    keep_going = options.keep_going or options.cure
    script = Script(
        options.script, options.arguments, options.steps, save_to, keep_going, options.is_module
    )
    with _output_to_stderr() if options.json else contextlib.nullcontext():
        report = run_script(script, options.cure)
    return _show(report, options)


def _selftest(options: argparse.Namespace) -> int:
    device = usable_device(options.device)
    return _show(selftest.selftest(device, options.dtype, save_to=options.save_to), options)


def _inspect(options: argparse.Namespace) -> int:
    return _show(inspection.inspect(options.file, options.against), options)
