"""Reads safetensors files, `torch.save` files and folders of either, a piece at a time."""

import itertools
import json
import math
import pickle
import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import safetensors
import torch
from torch import Tensor

from suregrad._core.text import first_line

_PIECE = 1 << 22  # elements
# Pages of a mapped file count as the process's memory, so it is mapped anew after so many bytes.
_REMAP_BYTES = 64 << 20
_PATTERNS = "*.safetensors", "*model*.bin", "*.pt", "*.pth", "*.ckpt"
_TRAINER_STATE = re.compile(r"(optimizer|scheduler|scaler|rng_state(_\d+)?)\.(pt|pth|safetensors)")
_SHARD = re.compile(r"-(\d+)-of-(\d+)\.")
_LEGACY_MAGIC = bytes.fromhex("8a0a6cfc9c46f9206aa85019")


class CheckpointError(ValueError):
    """The file cannot be read. The message says why."""


def _tensors_in(value: Any, name: str, seen: frozenset[int]) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        yield name or "tensor", value
    elif isinstance(value, (Mapping, list, tuple)) and id(value) not in seen:
        for key, part in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _tensors_in(part, f"{name}.{key}" if name else str(key), seen | {id(value)})


def _unique(name: str, taken: Mapping[str, Any]) -> str:
    choices = itertools.chain([name], (f"{name} ({number})" for number in itertools.count(2)))
    return next(choice for choice in choices if choice not in taken)


class _Mapped(NamedTuple):
    names: Sequence[str]
    get: Callable[[str], Tensor]


def _map_safetensors(path: Path) -> _Mapped:
    try:
        file: Any = safetensors.safe_open(path, "pt")
    except safetensors.SafetensorError as error:
        raise CheckpointError(
            f"{path} is a truncated or damaged safetensors file: {error}"
        ) from None
    return _Mapped(file.keys(), file.get_tensor)


def _map_torch(path: Path) -> _Mapped:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            loaded = torch.load(path, "cpu", weights_only=True, mmap=True)
    except Exception as error:  # torch passes on whatever its zip reader and unpickler raise
        found = re.search(r"GLOBAL (\S+)|Unsupported class (\S+)", str(error))
        if found and isinstance(error, pickle.UnpicklingError):
            raise CheckpointError(
                f"{path} holds a Python object ({found[1] or found[2]}), and opening it could run "
                "code. Save the state_dict alone, or use safetensors."
            ) from None
        raise CheckpointError(
            f"{path} is truncated or damaged, or was not written by torch.save "
            f"({first_line(error)[:160]})"
        ) from None
    tensors: dict[str, Tensor] = {}
    for name, tensor in _tensors_in(loaded, "", frozenset()):
        tensors[_unique(name, tensors)] = tensor
    return _Mapped(list(tensors), tensors.__getitem__)


class _File:
    """The format is told by the first bytes, whatever the file is called."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with path.open("rb") as stream:
            start = stream.read(64)
        self._safetensors = start[8:9] == b"{" and start[5:8] == bytes(3)
        if start.startswith(b"version https://git-lfs"):
            raise CheckpointError(
                f"{path} is a Git LFS pointer, not the weights. Run git lfs pull."
            )
        if _LEGACY_MAGIC in start:
            raise CheckpointError(
                f"{path} has the format of torch 1.5 and older, which cannot be opened safely. If "
                "you trust it, load it and save it again."
            )
        if not (self._safetensors or start.startswith(b"PK")):
            what = "is neither a safetensors file nor a torch.save file" if start else "is empty"
            raise CheckpointError(f"{path} {what}.")

    def map(self) -> _Mapped:
        return _map_safetensors(self.path) if self._safetensors else _map_torch(self.path)


def _listed_in(index: Path) -> dict[str, Path]:
    try:
        pairs = json.loads(index.read_bytes())["weight_map"].items()
        listed = {name: index.parent / file for name, file in pairs}
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise CheckpointError(f"{index} is not an index of shards ({first_line(error)}).") from None
    for file in listed.values():
        if not file.is_file():
            raise CheckpointError(f"{index} lists the shard {file.name}, which is missing.")
    return listed


def _files_in(folder: Path) -> list[Path]:
    for pattern in _PATTERNS:
        # macOS leaves a hidden "._" file beside each file that it copies.
        files = sorted(x for x in folder.glob(pattern) if not x.name.startswith("."))
        if files := [x for x in files if not _TRAINER_STATE.fullmatch(x.name)]:
            shards = [found for x in files if (found := _SHARD.search(x.name))]
            if shards and len(shards) < int(shards[0][2]):
                raise CheckpointError(f"{folder} has {len(shards)} of {int(shards[0][2])} shards.")
            return files
    raise CheckpointError(f"{folder} holds no weights: no file matches {', '.join(_PATTERNS)}.")


def _index_of(path: Path) -> Path | None:
    if not path.is_dir():
        return path if path.name.endswith(".index.json") else None
    found = [
        *sorted(path.glob("[!.]*.safetensors.index.json")),
        *sorted(path.glob("[!.]*.bin.index.json")),
    ]
    return found[0] if found else None


def pieces_of(shape: Sequence[int]) -> Iterator[tuple[Any, ...]]:
    """Indices that cut a tensor into parts of a bounded size."""
    if math.prod(shape) <= _PIECE:
        yield (...,)
    elif (row := math.prod(shape[1:])) > _PIECE:
        yield from ((at, *rest) for at in range(shape[0]) for rest in pieces_of(shape[1:]))
    else:
        yield from ((slice(at, at + _PIECE // row),) for at in range(0, shape[0], _PIECE // row))


class Checkpoint:
    def __init__(self, path: Path) -> None:
        if not path.exists():
            raise CheckpointError(f"{path} does not exist.")
        index = _index_of(path)
        listed = _listed_in(index) if index else {}
        paths = (
            sorted(set(listed.values())) if index else _files_in(path) if path.is_dir() else [path]
        )
        self._open: tuple[_File, _Mapped] | None = None
        self._bytes_read = 0
        self.places: dict[str, tuple[_File, str]] = {}
        for file in map(_File, paths):
            for name in self._mapped(file).names:
                shown = f"{file.path.name}:{name}" if name in self.places else name
                self.places[_unique(shown, self.places)] = file, name
        if lost := [name for name in listed if name not in self.places]:
            raise CheckpointError(f"{index} lists {lost[0]}, but no shard holds it.")
        if not self.places:
            raise CheckpointError(f"{path} holds no tensor.")

    def _mapped(self, file: _File) -> _Mapped:
        stale = self._bytes_read > _REMAP_BYTES
        if self._open is None or self._open[0] is not file or stale:
            self._open, self._bytes_read = None, 0
            self._open = file, file.map()
        return self._open[1]

    def tensor(self, name: str) -> Tensor:
        """Its values stay in the file until they are read."""
        file, key = self.places[name]
        try:
            return self._mapped(file).get(key)
        except (safetensors.SafetensorError, RuntimeError, AttributeError) as error:
            raise CheckpointError(
                f"{key} in {file.path} cannot be read: {first_line(error)}"
            ) from None

    def piece(self, name: str, index: tuple[Any, ...]) -> Tensor:
        piece = self.tensor(name).detach()[index]
        self._bytes_read += piece.numel() * piece.element_size()
        return piece
