"""Joins a `suregrad run` to the diagnoses that its script makes by itself.

Their steps are undone afterwards, and repeat one batch. So they are none of the script's training,
and the run's trace pauses for them.
"""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from suregrad.doctor.report import Report


@dataclass
class EnclosingRun:
    paused: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext
    cures: bool = False  # it has `--cure`, so they must not stop at a fault that has a detour
    report: Report | None = None  # of the latest one


_runs: list[EnclosingRun] = []


@contextlib.contextmanager
def enclosing(run: EnclosingRun) -> Iterator[None]:
    _runs.append(run)
    try:
        yield
    finally:
        _runs.pop()


def enclosing_run() -> EnclosingRun:
    """Outside `suregrad run`, one that does nothing."""
    return _runs[-1] if _runs else EnclosingRun()
