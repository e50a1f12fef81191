"""Which files a path stands for, which of them hold weights, and which are missing."""

import contextlib
import json
import os
import re
from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from suregrad._core.text import first_line, listed
from suregrad.doctor.tools.checkpoints import distributed, formats, suffixes
from suregrad.doctor.tools.checkpoints.objects import shortened
from suregrad.doctor.tools.checkpoints.spans import CheckpointError, Span, explained
from suregrad.doctor.tools.checkpoints.tensors import Saved

MOST_FILES = 100_000
_SHARD = re.compile(r"-\d+-of-(\d{1,9})(?=\.)")
_INDEX = re.compile(r".*\.(safetensors|bin|pt|pth|h5|msgpack)\.index(\.\w+)?\.json")
# In the Hugging Face cache, .no_exist has an empty file for each one that the Hub lacks.
_SKIPPED_FOLDERS = {".git", ".no_exist", "__MACOSX", "__pycache__"}


class Part(NamedTuple):
    """What was saved in one go: a file, a set of shards, or a distributed checkpoint.

    Attributes:
        folder: Relative to the path that was given.
        name: The file's, less the number of the shard.
    """

    folder: Path
    name: str
    tensors: list[Saved]


def _in_order(path: Path) -> tuple[int, list[str]]:
    """The usual files of weights come first, and checkpoint-2 comes before checkpoint-10."""
    return suffixes.rank(path.name), [each.zfill(20) for each in re.findall(r"\d+|\D+", path.name)]


def _span(path: Path) -> Span:
    if not path.is_file():  # to open a pipe would wait for ever
        if path.exists():
            raise CheckpointError("is not a regular file")
        if path.is_symlink():
            raise CheckpointError(f"is a link to {os.readlink(path)}, which does not exist")
        raise CheckpointError("does not exist")
    return Span.of(path)


def _name_apart(tensors: list[Saved]) -> None:
    """Numbers the tensors that share a name, as those of a .distcp file without metadata do."""
    seen: Counter[str] = Counter()
    for each in tensors:
        name = shortened(each.name) or "tensor"
        seen[name] += 1
        each.name = name if seen[name] == 1 else f"{name} ({seen[name]})"


class Checkpoint:
    """A file, an index of shards, or a folder with all that is below it.

    Attributes:
        root: The folder that the parts' folders are relative to.
        folders: The files in each folder.
        unread: A sentence for each file that may hold weights, and could not be read.
        notes: The same for files that are unlikely to hold any.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.unread: list[str] = []
        self.notes: list[str] = []
        self._is_folder = path.is_dir()
        self.root = path if self._is_folder else path.parent
        self.folders = self._walk() if self._is_folder else {Path(): [path]}
        self._why_empty = ""

    @contextlib.contextmanager
    def _reading(self, path: Path) -> Iterator[None]:
        """A file that cannot be read is noted, and the others are still read."""
        try:
            with explained():
                yield
        except CheckpointError as error:
            self.unread.append(f"{path} {error}.")

    def _walk(self) -> dict[Path, list[Path]]:
        found: dict[Path, list[Path]] = {}
        pending, linked, count = deque([self.root]), deque[Path](), 0
        entered = set(self.root.resolve().parents)  # a link upwards would lead to everything
        while pending or linked:
            # Links come last, so that a folder is known by its own name and not as "latest".
            folder = (pending or linked).popleft()
            if (real := folder.resolve()) in entered:
                continue
            entered.add(real)
            paths = []
            with self._reading(folder):
                paths = sorted(folder.iterdir(), key=_in_order)
            if (count := count + len(paths)) > MOST_FILES:
                raise CheckpointError(
                    f"{self.path} holds more than {MOST_FILES:,} files, which is the limit. "
                    "Name a folder inside it."
                )
            files = found[folder.relative_to(self.root)] = []
            for path in paths:
                if not os.path.isdir(path):
                    files.append(path)
                elif path.name not in _SKIPPED_FOLDERS:
                    (linked if path.is_symlink() else pending).append(path)
        # The Hugging Face cache has each file as a nameless blob, and links with the names.
        targets = {os.path.realpath(x) for xs in found.values() for x in xs if os.path.islink(x)}
        for folder, files in found.items():
            if folder.name == "blobs":
                files[:] = [x for x in files if os.path.realpath(x) not in targets]
        return found

    def parts(self) -> Iterator[Part]:
        """Reads one part at a time. At the end it raises if none of them held a tensor."""
        empty = True
        for folder, files in self.folders.items():
            for name, tensors in self._read_folder(self.root / folder, files):
                if tensors:
                    empty = False
                    yield Part(folder, name, tensors)
        if empty:
            nothing = f"{self.path} holds no weights: no file in it has a tensor."
            reasons = [*self.unread, *self.notes] or [self._why_empty or nothing]
            more = f" There are {len(reasons) - 5:,} more such files." * (len(reasons) > 5)
            raise CheckpointError(" ".join(reasons[:5]) + more)

    def _read_folder(self, folder: Path, files: list[Path]) -> Iterator[tuple[str, list[Saved]]]:
        # macOS leaves a hidden "._" file beside each file that it copies.
        files = [x for x in files if not (self._is_folder and x.name.startswith("._"))]
        tensors, done = self._read_distributed(folder, files)
        yield distributed.SUFFIX, tensors
        is_index = _INDEX.fullmatch if self._is_folder else re.compile(r".*\.json").fullmatch
        indexes = {x: self._read_index(x) for x in files if is_index(x.name)}
        shards = {path for index in indexes.values() for path in index.values()}
        files = [x for x in files if x not in done and x not in indexes]
        files += sorted(filter(os.path.lexists, shards.difference(files)), key=_in_order)
        groups = defaultdict(list)
        for path in files:
            groups[_SHARD.sub("", path.name)].append(path)
        held: set[str] = set()
        for name, paths in groups.items():
            tensors = [each for x in paths for each in self._read_file(x, x in shards)]
            held.update(each.name for each in tensors)
            if tensors and self._is_folder and shards.isdisjoint(paths):
                self._count_shards(folder, name, paths)
            yield name, tensors
        for path, index in indexes.items():
            self._check_index(path, index, held)

    def _read_file(self, path: Path, is_shard: bool) -> list[Saved]:
        asked_for = is_shard or not self._is_folder
        if not asked_for and suffixes.holds_no_weights(path.name):
            return []
        expected = asked_for or suffixes.holds_weights(path.name)
        reader = formats.Reader()
        with self._reading(path):
            if not (expected or path.is_file()):
                self.notes.append(f"{path} is a broken link, or not a regular file.")
                return []
            span = _span(path)
            head = span.read(formats.HEAD)
            kind, binary = formats.format_of(head), not formats.is_text(head)
            if foreign := suffixes.foreign_format(path.name, head, kind):
                raise CheckpointError(foreign)
            if kind:
                reader.read(span)
                only = f", and holds a {reader.top_class}" if reader.top_class else ""
                if not self._is_folder:
                    self._why_empty = f"{path} holds no tensor. It is {kind}{only}."
            elif (
                expected or suffixes.is_lfs_pointer(head) or (binary and span.size >= formats.LARGE)
            ):
                raise CheckpointError(suffixes.unknown_format(head))
            elif binary:
                self.notes.append(f"{path} is a small file in a format that is not known.")
        _name_apart(reader.tensors)
        for each in reader.tensors:
            each.file = path
        return reader.tensors

    def _read_distributed(self, folder: Path, files: list[Path]) -> tuple[list[Saved], set[Path]]:
        """Also gives the files that it has dealt with. Other .distcp files are read namelessly."""
        data = [x for x in files if x.suffix == distributed.SUFFIX]
        one_file = bool(data) and not self._is_folder
        if one_file:
            files = sorted(folder.glob("*.metadata"))
        metadata = [x for x in files if distributed.METADATA.fullmatch(x.name)]
        if data and not metadata and self._is_folder:
            self.unread.append(
                f"{folder} has no .metadata, so the save did not finish or that file was not "
                "copied. Its tensors have no names, and some may be missing."
            )
        assembly, failures, done = distributed.Assembly(), len(self.unread), set(metadata)
        for path in metadata:
            with self._reading(path):
                assembly.read_metadata(_span(path))
        for name in sorted(assembly.files):
            if (path := folder / name).suffix == distributed.SUFFIX and (
                not one_file or path in data
            ):
                done.add(path)
                with self._reading(path):
                    assembly.read_file(name, _span(path))
        expect_all = bool(done - set(metadata)) and not one_file and len(self.unread) == failures
        tensors = assembly.tensors(self.path if one_file else folder, expect_all)
        _name_apart([each for each in tensors if not each.problem])
        return tensors, done

    def _read_index(self, path: Path) -> dict[str, Path]:
        with self._reading(path):
            text = _span(path).read()
            try:
                pairs = json.loads(text)["weight_map"].items()
                return {name: path.parent / file for name, file in pairs}
            except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
                raise CheckpointError(f"is not an index of shards ({first_line(error)})") from None
        return {}

    def _check_index(self, path: Path, index: dict[str, Path], held: set[str]) -> None:
        shards = set(index.values())
        missing = sorted(x for x in shards if not os.path.lexists(x))
        lost = [name for name in index if name not in held]
        foreign = all(suffixes.foreign_format(x.name, b"", None) for x in shards)
        if missing and len(missing) == len(shards) and held and (foreign or not lost):
            # A download often takes every JSON file, but the weights in only one format.
            self.notes.append(f"{path} is the index of a copy of the weights that is not here.")
        elif missing:
            names = listed([x.name for x in missing])
            what = f"shard {names}, which is" if len(missing) == 1 else f"shards {names}, which are"
            self.unread.append(f"{path} lists the {what} missing.")
        elif lost and not foreign:
            self.unread.append(f"{path} lists {listed(lost, 2)}, which no shard gave.")

    def _count_shards(self, folder: Path, name: str, paths: list[Path]) -> None:
        totals = Counter(int(found[1]) for x in paths if (found := _SHARD.search(x.name)))
        for total, count in totals.items():
            if count < total:
                self.unread.append(f"{folder} has {count} of {total} shards of {name}.")
