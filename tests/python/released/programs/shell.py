"""`python -m suregrad`, without the seconds that a new process would take."""

import contextlib
import io
import json
import runpy
from unittest import mock

from fixed import keys


def suregrad(*arguments):
    """The exit status, and what was printed."""
    argv = ["suregrad", *map(str, arguments)]
    with mock.patch("sys.argv", argv), contextlib.redirect_stdout(io.StringIO()) as printed:
        try:
            runpy.run_module("suregrad", run_name="__main__")
        except SystemExit as stop:
            return stop.code, printed.getvalue()
    return 0, printed.getvalue()


def verdict(command, *arguments):
    status, printed = suregrad(command, "--json", *arguments)
    if not printed:
        return [status]
    report = json.loads(printed)
    found = sorted([x["kind"], x["severity"], x["parameters"]] for x in report["findings"])
    return [status, report["version"], report["ok"], found, keys(report)]
