"""Reads the folders of `torch.distributed.checkpoint`, with no process group.

Each rank writes its chunks to a .distcp file, one `torch.save` after the other and without names.
The pickle `.metadata` says which chunk of which tensor lies where.
"""

import io
import itertools
import math
import re
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

from suregrad.doctor.tools.checkpoints.formats import HEAD, SAFETENSORS, Reader, format_of
from suregrad.doctor.tools.checkpoints.pickles import Pickle, Placeholder
from suregrad.doctor.tools.checkpoints.spans import CheckpointError, Span
from suregrad.doctor.tools.checkpoints.tensors import Chunk, Saved, counts

SUFFIX = ".distcp"
METADATA = re.compile(r"(__\d+)?\.metadata")  # one for each rank, if saved without collectives
_MOST_STEPS = 50_000_000  # more than for other pickles: every rank has a chunk of every tensor


class Item(NamedTuple):
    """A chunk of a tensor, or else any other value, which has no corner."""

    name: str
    corner: tuple[int, ...] | None
    start: int
    size: int
    transformed: bool


def _fields(value: Any) -> dict[str, Any]:
    """The attributes of one of the metadata's small dataclasses."""
    if not (isinstance(value, Placeholder) and isinstance(value.state, Placeholder)):
        return {}
    return {k: v for k, v in itertools.islice(value.state.items(), 32) if isinstance(k, str)}


def _text(value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError("a name is not text")
    return value


def _size(value: Any) -> tuple[int, ...]:
    return counts(value.arguments[0] if isinstance(value, Placeholder) else value)


class Assembly:
    """Puts tensors together: first `read_metadata`, then `read_file` for each of `files`."""

    def __init__(self) -> None:
        self.files: dict[str, set[Item]] = defaultdict(set)
        self._shapes: dict[str, tuple[int, ...]] = {}
        self._chunks: dict[str, list[Chunk]] = defaultdict(list)
        self._others: list[Saved] = []
        self._not_plain: set[str] = set()

    def read_metadata(self, span: Span) -> None:
        fields = _fields(Pickle(io.BytesIO(span.read()), _MOST_STEPS).value)
        described, stored = fields.get("state_dict_metadata"), fields.get("storage_data")
        if not (isinstance(described, Placeholder) and isinstance(stored, Placeholder)):
            raise CheckpointError("is not the metadata of torch.distributed.checkpoint")
        for name, description in described.items():
            if "size" in (fields := _fields(description)):
                self._shapes[_text(name)] = _size(fields["size"])
        for index, place in stored.items():
            index, place = _fields(index), _fields(place)
            name = _text(index["fqn"])
            corner = _size(index["offset"]) if name in self._shapes else None
            start, size = counts([place["offset"], place["length"]])
            item = Item(name, corner, start, size, bool(place.get("transform_descriptors")))
            self.files[_text(place["relative_path"])].add(item)

    def read_file(self, name: str, span: Span) -> None:
        """Reads every item that it can, and then raises the first failure."""
        failures, end = [], 0
        by_start = sorted(self.files[name], key=lambda item: (item.start, item.name))
        for start, group in itertools.groupby(by_start, lambda item: item.start):
            items = list(group)
            try:
                if items[0].transformed:
                    raise CheckpointError("is compressed or encrypted, which inspect does not read")
                if start < end:
                    raise CheckpointError("does not fit its .metadata, whose items overlap")
                end = start + items[0].size
                if format_of(span.part(start).read(HEAD)) == SAFETENSORS:
                    end = span.size
                    self._read_safetensors(items, span.part(start))
                elif len(items) > 1:
                    raise CheckpointError("does not fit its .metadata, whose items overlap")
                else:
                    self._read_item(items[0], span.part(start, items[0].size))
            except CheckpointError as error:
                failures.append(error)
        if failures:
            raise failures[0]
        if end < span.size:
            raise CheckpointError("is longer than its .metadata says, so it is from another save")

    def _read_safetensors(self, items: list[Item], span: Span) -> None:
        """In this format a file's tensors are saved together, at its end."""
        reader = Reader()
        reader.read(span)
        held = {each.name: [each] for each in reader.tensors}
        for item in items:
            self._add(item, held.get(item.name, []))

    def _read_item(self, item: Item, span: Span) -> None:
        reader = Reader()
        reader.read(span, item.name)
        self._add(item, reader.tensors)

    def _add(self, item: Item, found: list[Saved]) -> None:
        if item.corner is None:
            self._others += found
        elif [each.name for each in found] != [item.name] or found[0].problem:
            self._others += found  # a subclass that wraps tensors, which are judged one by one
            self._not_plain.update([item.name] if found else [])
        else:
            chunk, shape = found[0].chunks[0]._replace(corner=item.corner), self._shapes[item.name]
            chunks = self._chunks[item.name]
            fits = len(item.corner) == len(shape) == len(chunk.view.shape) and (
                not chunk.view.elements
                or all(part.stop <= size for part, size in zip(chunk.box, shape, strict=True))
            )
            if not fits or (chunks and chunks[0].view.dtype != chunk.view.dtype):
                raise CheckpointError(f"has a chunk of {item.name} that does not fit its .metadata")
            chunks.append(chunk)

    def tensors(self, folder: Path, expect_all: bool) -> list[Saved]:
        """With `expect_all`, a tensor whose chunks do not add up to it is listed as a problem."""
        found = []
        for name, shape in self._shapes.items():
            if chunks := self._chunks[name]:
                found.append(Saved(name, shape, tuple(chunks)))
            held = {chunk.corner: chunk.view.elements for chunk in chunks if chunk.view.elements}
            if expect_all and sum(held.values()) < math.prod(shape) and name not in self._not_plain:
                found.append(Saved(name, problem="has chunks that are in no file"))
        found += self._others
        for each in found:
            each.file = folder
        return found
