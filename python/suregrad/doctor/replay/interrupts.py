"""Makes Ctrl-C wait while the doctor puts things back. It still reaches the user afterwards."""

import contextlib
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType

_MOST_TRIES = 100  # so that an action which is always interrupted cannot hang the process


@contextlib.contextmanager
def _postponed(must_wait: Callable[[], bool]) -> Iterator[None]:
    """A Ctrl-C that comes while `must_wait()` is true goes to its handler when the block ends."""
    handler = signal.getsignal(signal.SIGINT)
    # Python handles signals in the main thread alone, and only through a handler written in Python.
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    waiting: list[FrameType | None] = []

    def on_signal(number: int, frame: FrameType | None) -> None:
        if must_wait():
            waiting.append(frame)
        else:
            handler(number, frame)

    def uninstall() -> None:
        if signal.getsignal(signal.SIGINT) is on_signal:
            signal.signal(signal.SIGINT, handler)

    try:
        signal.signal(signal.SIGINT, on_signal)
        yield
        uninstall()
    finally:
        uninstall()  # again, because a Ctrl-C may have come during the first
        if waiting:
            handler(signal.SIGINT, waiting[0])


def held() -> contextlib.AbstractContextManager[None]:
    """Every Ctrl-C waits until the block has ended."""
    return _postponed(lambda: True)


@contextlib.contextmanager
def one_at_a_time() -> Iterator[None]:
    """Ctrl-C acts at once, but a second one does not cut short the clean-up after the first."""
    earlier = sys.exc_info()[1]

    def is_cleaning_up() -> bool:
        error = sys.exc_info()[1]
        return isinstance(error, KeyboardInterrupt) and error is not earlier

    try:
        with _postponed(is_cleaning_up):
            yield
    except Exception as error:
        # torch fails to leave a dispatch mode if it was interrupted while it had set that aside.
        cause = error.__context__
        while isinstance(cause, Exception):
            cause = cause.__context__
        if isinstance(cause, KeyboardInterrupt) and cause is not earlier:
            raise cause from None
        raise


def complete(action: Callable[[], None]) -> None:
    """Runs an action, which must be safe to repeat, to its end before any interrupt is raised."""
    interrupt = None
    with held():
        for _ in range(_MOST_TRIES):
            try:
                action()
                break
            except KeyboardInterrupt as error:  # not from the signal: a debugger can inject one
                interrupt = error
    if interrupt is not None:
        raise interrupt
