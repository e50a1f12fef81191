"""Ranges of bytes that cannot be read past their end, whatever sizes a damaged file claims."""

import contextlib
import io
import struct
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from suregrad._core.text import first_line

MOST_BYTES = 256 << 20  # of what is read whole: a pickle, a header or an index
BLOCK = 1 << 20
# What the standard library's parsers raise on bad input, and ours on a field of the wrong type.
_MALFORMED = (
    ValueError,
    LookupError,
    TypeError,
    OverflowError,
    RecursionError,
    NotImplementedError,
    struct.error,
    zipfile.BadZipFile,
)


class CheckpointError(ValueError):
    """Something cannot be read. Inside the readers, the message lacks its subject: "is empty"."""


@contextlib.contextmanager
def explained() -> Iterator[None]:
    """Turns every failure to read into a `CheckpointError`."""
    try:
        yield
    except CheckpointError:
        raise
    except OSError as error:
        raise CheckpointError(f"cannot be read ({error.strerror or error})") from error
    except _MALFORMED as error:
        raise CheckpointError(f"is truncated or damaged ({first_line(error)[:160]})") from error


def check_size(size: int) -> None:
    if size > MOST_BYTES:
        raise CheckpointError(
            f"has a pickle, header or index of more than {MOST_BYTES >> 20} MiB, which is the limit"
        )


class Span(NamedTuple):
    """Part of a file, or of bytes in memory.

    Files are read, not mapped: mapped pages count as the process's memory, and a mapped file that
    a running trainer overwrites kills the process.
    """

    source: Path | bytes
    start: int
    size: int
    checksum: int = 0  # CRC-32, or 0 if none was saved

    @staticmethod
    def of(source: Path | bytes) -> "Span":
        return Span(source, 0, source.stat().st_size if isinstance(source, Path) else len(source))

    def part(self, start: int, size: int | None = None) -> "Span":
        size = self.size - start if size is None else size
        if start < 0 or size < 0 or start + size > self.size:
            raise CheckpointError(
                f"is truncated or damaged: it needs bytes {self.start + start:,} to "
                f"{self.start + start + size:,}, but ends at {self.start + self.size:,}"
            )
        return Span(self.source, self.start + start, size)

    @contextlib.contextmanager
    def open(self) -> Iterator["Stream"]:
        source = self.source
        with source.open("rb") if isinstance(source, Path) else io.BytesIO(source) as file:
            yield Stream(file, self)

    def read(self, most: int = -1) -> bytes:
        with self.open() as stream:
            return stream.read(most)

    def matches_checksum(self) -> bool:
        if not self.checksum:
            return True
        found = 0
        with self.open() as stream:
            while block := stream.read(BLOCK):
                found = zlib.crc32(block, found)
        return found == self.checksum


class Stream:
    """A span as a file, for `zipfile` and `pickletools`."""

    def __init__(self, file: io.BufferedIOBase, span: Span) -> None:
        self._file, self._span, self._at = file, span, 0
        file.seek(span.start)

    def tell(self) -> int:
        return self._at

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origin = {io.SEEK_SET: 0, io.SEEK_CUR: self._at, io.SEEK_END: self._span.size}[whence]
        self._at = min(max(origin + offset, 0), self._span.size)
        self._file.seek(self._span.start + self._at)
        return self._at

    def read(self, size: int = -1) -> bytes:
        left = self._span.size - self._at
        size = left if size < 0 else min(size, left)
        check_size(size)
        data = self._file.read(size)
        self._advance(len(data), size)
        return data

    def fill(self, buffer: memoryview) -> None:
        self._advance(self._file.readinto(buffer[: self._span.size - self._at]), len(buffer))

    def _advance(self, got: int, wanted: int) -> None:
        if got < wanted:
            raise CheckpointError("was truncated while it was being read")
        self._at += got

    def readline(self) -> bytes:
        line = self._file.readline(min(self._span.size - self._at, BLOCK))
        self._at += len(line)
        return line
