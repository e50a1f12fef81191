"""Shows on standard error that long work is going on."""

import shutil
import sys
import time

from suregrad._core.text import printable

_TERMINAL_SECONDS, _LOG_SECONDS = 0.5, 15.0


class Progress:
    """A terminal gets one line that is redrawn and then erased. A log gets a line now and then."""

    def __init__(self) -> None:
        self._terminal = sys.stderr is not None and sys.stderr.isatty()
        self._pause = _TERMINAL_SECONDS if self._terminal else _LOG_SECONDS
        self._start = time.monotonic()
        self._due = self._start + self._pause
        self._drawn = 0
        self.stage = ""

    def tick(self, detail: object = "") -> None:
        now = time.monotonic()
        if now < self._due or sys.stderr is None:
            return
        self._due = now + self._pause
        parts = ", ".join(filter(None, [self.stage, str(detail)]))
        line = printable(f"suregrad: {parts} ({now - self._start:.0f} s)")
        if self._terminal:
            line = line[: shutil.get_terminal_size().columns - 1].ljust(self._drawn)
            self._drawn = len(line)
        print(line, end="\r" if self._terminal else "\n", file=sys.stderr, flush=True)

    def erase(self) -> None:
        if self._drawn:
            print(" " * self._drawn, end="\r", file=sys.stderr, flush=True)
            self._drawn = 0

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *exception: object) -> None:
        self.erase()
