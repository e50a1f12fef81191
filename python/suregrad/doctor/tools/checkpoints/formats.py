"""Reads one file: safetensors, `torch.save` in both of its formats, TorchScript or a plain pickle.

The format is told by the first bytes, whatever the file is called. Only the descriptions of the
tensors are read here. Their values stay in the file.
"""

import functools
import io
import json
import math
import re
import struct
import zipfile
from collections.abc import Iterator
from typing import Any

from suregrad.doctor.tools.checkpoints.objects import Search, storage_dtype
from suregrad.doctor.tools.checkpoints.pickles import DICT, Global, Pickle, Placeholder
from suregrad.doctor.tools.checkpoints.spans import (
    BLOCK,
    CheckpointError,
    Span,
    check_size,
    explained,
)
from suregrad.doctor.tools.checkpoints.tensors import (
    FLOAT4,
    Saved,
    checked_view,
    counts,
    element_size,
    row_major,
)

SAFETENSORS, ARCHIVE, PICKLE = "a safetensors file", "a torch.save file", "a pickle"
LEGACY = "a torch.save file in the format of torch 1.5 and older"
HEAD = 512  # bytes that tell a format
LARGE = 1 << 20  # unknown binary data of this size may well be weights
_LEGACY_MAGIC = bytes.fromhex("8a0a6cfc9c46f9206aa85019")
_ZIP_END, _ZIP_END_SIZE, _ZIP64_END_SIZE = b"PK\5\6", 22, 76
_MOST_NESTING = 3  # of files that are saved as bytes in a file
_MOST_REREADS = 32
_SAFETENSORS_DTYPES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    "C64": "complex64",
    "F4": FLOAT4,
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
} | {
    f"{kind[0].upper()}{bits}": f"{kind}{bits}"
    for kind in ("float", "int", "uint")
    for bits in (8, 16, 32, 64)
}


def format_of(head: bytes) -> str | None:
    if head[5:8] == bytes(3) and head[8:].lstrip().startswith(b"{"):
        return SAFETENSORS
    if head.startswith(b"PK\3\4"):
        return ARCHIVE
    if re.match(rb"\x80[\2-\5]", head):
        return LEGACY if _LEGACY_MAGIC in head[:32] else PICKLE
    return None


def is_text(head: bytes) -> bool:
    utf16 = head.startswith((b"\xff\xfe", b"\xfe\xff"))
    return utf16 or not re.search(rb"[\0-\6\x0e-\x1a]", head)


def _safetensor(name: str, entry: dict[str, Any], data: Span) -> Saved:
    dtype = str(entry["dtype"])
    dtype, shape = _SAFETENSORS_DTYPES.get(dtype, dtype), counts(entry["shape"])
    if dtype == FLOAT4:  # the header counts numbers, and torch counts bytes
        shape = (*shape[:-1], shape[-1] // 2) if shape[-1] % 2 == 0 else (math.prod(shape) // 2,)
    if math.prod(shape) * element_size(dtype) != data.size:
        raise CheckpointError("is damaged: its shape does not fit the size of its data")
    return Saved.whole(name, checked_view(data, dtype, 0, shape, row_major(shape)))


def _ends_archive(span: Span, at: int) -> bool:
    """Whether the zip end record at `at` belongs to an archive that starts where the span does."""
    if not 0 <= at <= span.size - _ZIP_END_SIZE:
        return False
    before = min(at, 20)
    data = span.part(at - before, before + _ZIP_END_SIZE).read()
    locator, record = data[:before], data[before:]
    if before == 20 and locator.startswith(b"PK\6\7"):
        fits = struct.unpack_from("<Q", locator, 8)[0] == at - _ZIP64_END_SIZE
    else:
        fits = sum(struct.unpack_from("<II", record, 12)) == at
    return fits and record.startswith(_ZIP_END)


def _first_archive(span: Span) -> Span:
    """A .distcp file is many archives end to end, of which `zipfile` would see only the last."""
    if _ends_archive(span, span.size - _ZIP_END_SIZE):
        return span
    start, size = 0, 1 << 12
    while start < span.size:
        for found in re.finditer(_ZIP_END, span.part(start).read(size + len(_ZIP_END) - 1)):
            if _ends_archive(span, at := start + found.start()):
                comment = int.from_bytes(span.part(at + 20, 2).read(), "little")
                return span.part(0, at + _ZIP_END_SIZE + comment)
        start, size = start + size, min(2 * size, BLOCK)
    raise CheckpointError("is truncated or damaged: the directory at its end is missing")


def _record(archive: Span, member: zipfile.ZipInfo) -> Span:
    if member.compress_type != zipfile.ZIP_STORED:
        raise CheckpointError(
            "was compressed again after torch.save, which inspect does not read. Load it and save "
            "it anew"
        )
    magic, name, extra = struct.unpack("<4s22xHH", archive.part(member.header_offset, 30).read())
    if magic != b"PK\3\4":
        raise CheckpointError("is damaged: a record is not where its directory says")
    data = archive.part(member.header_offset + 30 + name + extra, member.file_size)
    return data._replace(checksum=member.CRC)


def _reference(value: Any) -> tuple[str, str]:
    """The key and the dtype of the storage that a persistent id stands for."""
    match value:
        case Placeholder(arguments=("storage", Global() as kind, str(key), _, _, *rest)):
            if rest and rest[0] is not None:
                raise CheckpointError("views part of a storage, as only torch 0.3 and older did")
            return key, storage_dtype(kind)
    raise CheckpointError("refers to data in a way that torch.save does not")


def _legacy(span: Span) -> tuple[Pickle, dict[str, Span], int]:
    """Five pickles, then each storage after its length. Gives the fourth, those, and the size."""
    with span.open() as stream:
        _, _, _, main, keys = (Pickle(stream) for _ in range(5))
        at = stream.tell()
    dtypes = dict(_reference(x) for x in main.references if x.arguments[0] == "storage")
    storages = {}
    if not isinstance(keys.value, list) or not all(isinstance(key, str) for key in keys.value):
        raise TypeError("the list of storages is missing")
    for key in keys.value:
        size = int.from_bytes(span.part(at, 8).read(), "little") * element_size(dtypes[key])
        storages[key] = span.part(at + 8, size)
        at += 8 + size
    return main, storages, at


class Reader:
    """Collects the tensors of a file. If `read` raises, those found before the damage are kept.

    Attributes:
        top_class: The class of the saved object, for a message about a file without tensors.
    """

    def __init__(self) -> None:
        self.tensors: list[Saved] = []
        self.top_class = ""
        self._nesting = 0

    def read(self, span: Span, name: str = "") -> None:
        """Reads everything that was saved to the span, one thing after the other."""
        readers = {
            SAFETENSORS: self._read_safetensors,
            ARCHIVE: self._read_archive,
            LEGACY: self._read_legacy,
            PICKLE: self._read_pickle,
        }
        with explained():
            while span.size:
                if (kind := format_of(span.read(HEAD))) is None:
                    raise CheckpointError(
                        f"is truncated or damaged: from byte {span.start:,} it has no known format"
                    )
                span = span.part(readers[kind](span, name))

    def _read_safetensors(self, span: Span, name: str) -> int:
        size = int.from_bytes(span.read(8), "little")
        header, data = json.loads(span.part(8, size).read()), span.part(8 + size)
        header.pop("__metadata__", None)
        end = 0
        for (start, stop), key in sorted((counts(x["data_offsets"]), k) for k, x in header.items()):
            if start != end:
                raise CheckpointError("is damaged: its tensors overlap or leave a gap")
            held, end = data.part(start, stop - start), stop
            full = f"{name}.{key}" if name else key
            try:
                with explained():
                    self.tensors.append(_safetensor(full, header[key], held))
            except CheckpointError as error:
                self.tensors.append(Saved(full, problem=str(error)))
        return 8 + size + end

    def _read_archive(self, span: Span, name: str) -> int:
        span = _first_archive(span)
        stream: Any
        with span.open() as stream, zipfile.ZipFile(stream) as archive:
            listed = [each for each in archive.infolist() if not each.filename.endswith("/")]
        members = {each.filename.partition("/")[2]: each for each in listed}
        if "data.pkl" not in members:
            raise CheckpointError("is a zip archive that torch.save did not write")
        if len(members) < len(listed):
            raise CheckpointError("is a zip archive of several things. Unpack it")
        if "byteorder" in members and _record(span, members["byteorder"]).read(3) == b"big":
            raise CheckpointError("is big-endian, which inspect does not read")
        for stem, prefix in ("data", name), ("constants", f"{name}.constants".lstrip(".")):
            if member := members.get(f"{stem}.pkl"):  # TorchScript has both
                pickled = _record(span, member)
                data = io.BytesIO(pickled.read())
                if not pickled.matches_checksum():
                    raise CheckpointError("is damaged: its pickle does not match its checksum")
                storages = {
                    key.removeprefix(f"{stem}/"): _record(span, each)
                    for key, each in members.items()
                    if key.startswith(f"{stem}/")
                }
                self._search(prefix, Pickle(data), storages, span.size)
        return span.size

    def _read_legacy(self, span: Span, name: str) -> int:
        pickle, storages, size = _legacy(span)
        self._search(name, pickle, storages, size)
        return size

    def _read_pickle(self, span: Span, name: str) -> int:
        check_size(span.size)
        with span.open() as stream:
            pickle, size = Pickle(stream), stream.tell()
        self._search(name, pickle, {}, size)
        return size

    def _search(self, name: str, pickle: Pickle, storages: dict[str, Span], size: int) -> None:
        unused = set(storages)
        read_inline = functools.cache(_legacy)

        def storage(reference: Placeholder | Span) -> tuple[Span, str]:
            held = storages
            if isinstance(reference, Span):
                inline, held, _ = read_inline(reference)
                reference = inline.value
            key, dtype = _reference(reference)
            if key not in held:
                raise CheckpointError("is damaged: its data is missing from the file")
            unused.discard(key)
            return held[key], dtype

        search = Search(name, pickle, storage)
        views = {chunk.view for each in search.tensors for chunk in each.chunks}
        if sum(view.cost for view in views) > _MOST_REREADS * (size + BLOCK):
            raise CheckpointError(
                f"has tensors that overlap more than {_MOST_REREADS} times, which is the limit"
            )
        self.tensors += search.tensors
        if isinstance(pickle.value, Placeholder) and pickle.value.maker != DICT:
            self.top_class = pickle.value.maker
        self.tensors += self._inside(search.blobs)
        if unused and not any(each.problem for each in search.tensors):
            raise CheckpointError("holds data that belongs to no tensor that inspect can find")

    def _inside(self, blobs: list[tuple[str, Span]]) -> Iterator[Saved]:
        """Some libraries save their state to a BytesIO, and put that in the checkpoint."""
        for name, blob in {blob: (name, blob) for name, blob in blobs}.values():
            head, inner = blob.read(HEAD), Reader()
            inner._nesting = self._nesting + 1
            try:
                if format_of(head) in (SAFETENSORS, ARCHIVE, LEGACY) and blob.size > 16:
                    if inner._nesting > _MOST_NESTING:
                        raise CheckpointError("is a file within too many other files")
                    inner.read(blob, name)
                elif blob.size >= LARGE and not is_text(head):
                    raise CheckpointError(f"is {blob.size:,} bytes in a format that is not known")
            except CheckpointError as error:
                yield Saved(name, problem=str(error))
            yield from inner.tensors
