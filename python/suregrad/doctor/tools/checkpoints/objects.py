"""Finds the tensors in what was pickled, inside containers and objects of any class.

A tensor is pickled as a call of one of torch's `_rebuild` functions. Their names and arguments are
part of the file format: torch keeps them so that old files load.
"""

import itertools
import struct
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from suregrad.doctor.tools.checkpoints import pickles
from suregrad.doctor.tools.checkpoints.pickles import PERSISTENT, Global, Placeholder
from suregrad.doctor.tools.checkpoints.spans import CheckpointError, Span, explained
from suregrad.doctor.tools.checkpoints.tensors import (
    Saved,
    View,
    checked_view,
    counts,
    element_size,
    row_major,
)

_MOST_NAME = 400  # characters
_VISITS_PER_STEP = 8  # of the pickle. Shared objects could otherwise take exponential time.
_REBUILD = "torch._utils._rebuild_"
_STORAGE_FROM_BYTES = "torch.storage._load_from_bytes"
# Attributes that `state_dict()` leaves out of a name, and the one for a DTensor's values.
_UNNAMED = {"_modules", "_parameters", "_buffers", "_local_tensor"}
_ARRAY_MAKERS = "._reconstruct", "._frombuffer"
_SCALE_DTYPES = "float32", "float64", "int32", "int64"
_STORAGE_DTYPES = {
    "Double": "float64",
    "Float": "float32",
    "Half": "float16",
    "Long": "int64",
    "Int": "int32",
    "Short": "int16",
    "Char": "int8",
    "Byte": "uint8",
    "Untyped": "uint8",
    "ComplexDouble": "complex128",
    "ComplexFloat": "complex64",
}

Children = Iterator[tuple[Any, Any]]  # a key, or None to keep the parent's name, and a value
# Gives the bytes and the dtype for a persistent id, or for a storage that was pickled as bytes.
Storages = Callable[[Placeholder | Span], tuple[Span, str]]


def storage_dtype(storage_class: Global) -> str:
    name = storage_class.name.rpartition(".")[2].removesuffix("Storage")
    return _STORAGE_DTYPES.get(name, name.lower())


def _joined(name: str, key: Any) -> str:
    if key is None:
        return name
    if not (isinstance(key, str) or (isinstance(key, (int, float)) and abs(key) < 1e30)):
        key = "?"
    text = str(key)[:_MOST_NAME]
    return shortened(f"{name}.{text}" if name else text)


def shortened(name: str) -> str:
    half = _MOST_NAME // 2
    return name if len(name) <= _MOST_NAME else f"{name[: half - 3]}...{name[-half:]}"


def _attributes(state: Any) -> Children:
    match state:
        case Placeholder(maker=pickles.DICT):
            for key, value in _entries(state):
                yield None if isinstance(key, str) and key in _UNNAMED else key, value
        case (None | Placeholder(maker=pickles.DICT), Placeholder(maker=pickles.DICT)):  # __slots__
            yield from itertools.chain(*map(_attributes, state))
        case _:
            yield None, state


def _entries(mapping: Placeholder) -> Children:
    for key, value in mapping.items():
        yield key, value
        if isinstance(key, (Placeholder, tuple)):
            yield "key", key  # an optimizer's state has the parameters as keys


def _members(value: Placeholder) -> Children:
    yield from _entries(value)
    yield from enumerate(value.elements)
    yield from _attributes(value.state)
    match value.arguments:
        case [list(pairs)] if value.maker == "collections.OrderedDict":  # from Python 2
            yield from pairs
        case [only]:
            yield None, only
        case several:
            yield from enumerate(several)


class Search:
    """Goes through one pickle's value.

    Attributes:
        tensors: What it found, named by the keys and attributes that lead there.
        blobs: Bytes that are no tensor's. They may be a file within the file.
    """

    def __init__(self, name: str, pickle: pickles.Pickle, storages: Storages) -> None:
        self.tensors: list[Saved] = []
        self.blobs: list[tuple[str, Span]] = []
        self._storages = storages
        self._encoded: dict[int, Span] = {}
        self._walk(name, pickle.value, _VISITS_PER_STEP * pickle.steps)

    def _walk(self, name: str, root: Any, most_visits: int) -> None:
        """Depth first, without recursion. What is shared or holds itself is entered only once."""
        pending: list[tuple[str, Children]] = [(name, iter([(None, root)]))]
        entered: dict[int, Any] = {}
        for _ in range(most_visits):
            if not pending:
                return
            parent, children = pending[-1]
            if (child := next(children, None)) is None:
                pending.pop()
                continue
            key, value = child
            if not isinstance(value, (Placeholder, list, tuple, bytes)) or id(value) in entered:
                continue
            name = _joined(parent, key)
            # A tied weight is one tensor under several names, and is listed under each.
            if not (isinstance(value, Placeholder) and value.maker.startswith(_REBUILD)):
                entered[id(value)] = value
            try:
                with explained():
                    pending.append((name, self._enter(name, value)))
            except CheckpointError as error:
                self.tensors.append(Saved(name, problem=str(error)))
        raise CheckpointError("has a pickle that uses the same objects over and over")

    def _enter(self, name: str, value: Any) -> Children:
        if isinstance(value, (list, tuple)):
            return enumerate(value)
        if blob := self._bytes(value):
            self.blobs.append((name, blob))
        elif value.maker.startswith(_REBUILD):
            return iter(self._rebuild(name, value.maker.removeprefix(_REBUILD), value.arguments))
        elif value.maker.startswith("torch._tensor._rebuild_from_type"):  # a subclass of Tensor
            function, _, arguments, state = value.arguments
            if not (isinstance(function, Global) and isinstance(arguments, tuple)):
                raise TypeError("a subclass of Tensor has no function to rebuild it")
            if function.name == f"{_REBUILD}wrapper_subclass" and state is not None:
                return _attributes(state)  # its values are those of the tensors that it wraps
            return itertools.chain(
                [(None, Placeholder(function.name, arguments))], _attributes(state)
            )
        elif self._is_storage(value):
            self._add_storage(name, value)
        elif value.maker.startswith("numpy.") and value.maker.endswith(_ARRAY_MAKERS):
            return iter(self._array(name, value))
        else:
            return _members(value)
        return iter(())

    def _bytes(self, value: Any) -> Span | None:
        match value:
            case bytes():
                return Span.of(value)
            # Protocol 2 has no bytes, so they are pickled as text.
            case Placeholder(maker="_codecs.encode", arguments=(str(text), "latin1")):
                if id(text) not in self._encoded:
                    self._encoded[id(text)] = Span.of(text.encode("latin1"))
                return self._encoded[id(text)]
            case Placeholder(maker="__builtin__.bytes", arguments=()):
                return Span.of(b"")
        return None

    @staticmethod
    def _is_storage(value: Any) -> bool:
        match value:
            case Placeholder(maker=pickles.PERSISTENT, arguments=("module", *_)):
                return False  # torch 1.5 saved the source code of a module's class
        return isinstance(value, Placeholder) and value.maker in (PERSISTENT, _STORAGE_FROM_BYTES)

    def _storage(self, value: Any) -> tuple[Span, str]:
        if not self._is_storage(value):
            raise CheckpointError("is damaged: it has no storage")
        inline = self._bytes(value.arguments[0]) if value.maker == _STORAGE_FROM_BYTES else None
        return self._storages(inline or value)

    def _add_storage(self, name: str, value: Placeholder) -> None:
        storage, dtype = self._storage(value)
        if dtype == "uint8":
            raise CheckpointError("is a storage without a tensor, so its dtype is not known")
        view = checked_view(storage, dtype, 0, (storage.size // element_size(dtype),), (1,))
        self.tensors.append(Saved.whole(name, view))

    def _view(self, arguments: tuple[Any, ...], dtype: Any = None) -> View:
        storage, stored_dtype = self._storage(arguments[0])
        dtype = dtype.name.removeprefix("torch.") if isinstance(dtype, Global) else stored_dtype
        return checked_view(storage, dtype, *arguments[1:4])

    def _rebuild(self, name: str, kind: str, arguments: tuple[Any, ...]) -> list[tuple[Any, Any]]:
        """Adds the tensor, or returns the tensors that it is made of."""
        match kind, arguments:
            case "tensor" | "tensor_v2", _:
                self.tensors.append(Saved.whole(name, self._view(arguments)))
            case "tensor_v3", _:
                self.tensors.append(Saved.whole(name, self._view(arguments, arguments[6])))
            case "qtensor", _:
                view = self._view(arguments)
                self.tensors.append(Saved.whole(name, view, self._quantization(view, arguments[4])))
            case "parameter_with_state", (data, _, _, state):
                return [(None, data), (None, state)]
            case "sparse_tensor", (_, (indices, values, Placeholder(maker="torch.Size"), *_)):
                return [(None, values), ("indices", indices)]
            case "sparse_tensor", (_, (compressed, indices, values, _)):
                return [(None, values), ("indices", (compressed, indices))]
            case "nested_tensor", (values, sizes, strides, offsets):
                return [(None, values), ("layout", (sizes, strides, offsets))]
            case "meta_tensor_no_storage" | "wrapper_subclass", _:
                raise CheckpointError("was saved without values, as from the meta device")
            case _ if kind.startswith(("parameter", "device_tensor_from_", "xla_tensor")):
                return [(None, arguments[0])]
            case _:
                raise CheckpointError(f"is of a kind that inspect does not read ({kind})")
        return []

    def _quantization(self, view: View, parameters: Any) -> tuple[View, ...]:
        """The scale and the zero point: numbers, or vectors along one axis."""
        if not isinstance(parameters, tuple):
            raise TypeError("a quantized tensor has no scale")
        found = []
        for value in parameters[1], parameters[2]:
            strides = [0] * len(view.shape)
            if isinstance(value, Placeholder):
                vector, (axis,) = self._view(value.arguments), counts(parameters[3:])
                if vector.shape != (view.shape[axis],) or vector.dtype not in _SCALE_DTYPES:
                    raise CheckpointError("is damaged: its scales do not fit it")
                strides[axis] = vector.strides[0]
            else:
                vector = View(Span.of(struct.pack("d", value)), "float64", 0, (), ())
            found.append(vector._replace(shape=view.shape, strides=tuple(strides)))
        return tuple(found)

    def _array(self, name: str, value: Placeholder) -> list[tuple[Any, Any]]:
        """Adds a NumPy array of floats, or returns the elements of an array of objects."""
        if value.maker.endswith("_frombuffer"):
            data, dtype, shape, order = value.arguments[:4]
            by_columns = order != "C"
        elif isinstance(value.state, tuple):
            shape, dtype, by_columns, data = value.state[1:5]
        else:
            raise TypeError("a NumPy array has no data")
        match dtype:
            case Placeholder(
                arguments=("f2" | "f4" | "f8" | "c8" | "c16" as code, *_), state=state
            ):
                if state[1] == ">":
                    raise CheckpointError("is big-endian, which inspect does not read")
            case Placeholder(arguments=(str(code), *_)) if code[:1] in "biuSUMmO":
                return [(None, data)] if code[:1] == "O" else []
            case _:
                raise CheckpointError("is a NumPy array of a dtype that inspect does not read")
        if isinstance(data, str):  # from Python 2
            data = Placeholder("_codecs.encode", (data, "latin1"))
        shape = counts(shape)
        strides = row_major(shape[::-1])[::-1] if by_columns else row_major(shape)
        storage = self._bytes(data) or Span.of(b"")
        saved = Saved.whole(name, checked_view(storage, np.dtype(code).name, 0, shape, strides))
        saved.from_numpy = True
        self.tensors.append(saved)
        return []
