"""Lets Ctrl-C, or any signal handler that raises, end a long call into C."""

import contextlib
import threading
from collections.abc import Generator, Iterator
from typing import Any

from suregrad.backends.library import Cancel


def _catch_signals(caught: list[BaseException]) -> Generator[int, None, None]:
    """Yields 0, or 1 once a signal handler has raised. The exception goes into `caught`."""
    # Python runs signal handlers when bytecode starts to run, and ctypes swallows what a callback
    # raises. A function could raise before it reached its `try`; a generator resumes inside it.
    try:
        for _ in iter(int, 1):
            yield 0
    except GeneratorExit:
        raise
    except BaseException as error:
        caught.append(error)
    yield 1


@contextlib.contextmanager
def interruptible() -> Iterator[Any]:
    """Yields a cancel callback, and on leaving raises what a signal handler raised within it."""
    if threading.current_thread() is not threading.main_thread():
        yield Cancel()  # handlers only ever run on the main thread
        return
    caught: list[BaseException] = []
    catcher = _catch_signals(caught)
    next(catcher)
    try:
        yield Cancel(catcher.send)
    finally:
        if caught:
            raise caught.pop() from None
