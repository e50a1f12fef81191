"""Where a saved tensor's elements lie, and their values, a bounded piece at a time."""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from suregrad.doctor.host import Array
from suregrad.doctor.tools.checkpoints.spans import CheckpointError, Span, Stream

PIECE = 1 << 20  # elements
_GAP = 1 << 12  # so many unwanted elements are cheaper to read than to seek past
_MOST_DIMENSIONS = 30

Box = tuple[range, ...]  # the indices that are wanted, in each dimension

# Dtypes go by torch's names, as text, since a file may have one that this torch lacks.
_FLOATS = {"float16": 2, "bfloat16": 2, "float32": 4, "float64": 8}
_COMPLEX = {
    "bcomplex32": "bfloat16",
    "complex32": "float16",
    "complex64": "float32",
    "complex128": "float64",
}
_QUANTIZED = {"qint8": "i1", "quint8": "u1", "qint32": "i4"}
INTEGERS = {"bool": 1} | {
    f"{sign}int{8 * size}": size for sign in ("", "u") for size in (1, 2, 4, 8)
}
FLOAT4 = "float4_e2m1fn_x2"


@functools.lru_cache(maxsize=32)
def _byte_values(dtype: str) -> Array | None:
    """For a float of 8 bits or less, what each of the 256 bytes stands for."""
    codes = np.arange(256)
    if dtype == FLOAT4:
        magnitudes = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)
        values = np.concatenate([magnitudes, -magnitudes])
        return np.stack([values[codes & 15], values[codes >> 4]], -1)
    if dtype == "float8_e8m0fnu":
        return np.where(codes == 255, np.nan, 2.0 ** (codes - 127))
    known = vars(torch).get(dtype)
    if dtype.startswith("float8_") and isinstance(known, torch.dtype):
        return torch.from_numpy(codes.astype(np.uint8)).view(known).float().numpy()
    return None


def element_size(dtype: str) -> int:
    if dtype in _COMPLEX:
        return 2 * _FLOATS[_COMPLEX[dtype]]
    if dtype in _QUANTIZED:
        return np.dtype(_QUANTIZED[dtype]).itemsize
    if size := _FLOATS.get(dtype) or INTEGERS.get(dtype):
        return size
    if _byte_values(dtype) is None:
        raise CheckpointError(f"has the dtype {dtype[:40]}, which inspect does not read")
    return 1


def counts(values: Any) -> tuple[int, ...]:
    """Checks a shape, strides or offsets from a file."""
    if not isinstance(values, (tuple, list)):
        raise CheckpointError("is damaged: a shape, stride or offset is missing")
    if len(values) > _MOST_DIMENSIONS:
        raise CheckpointError(f"has more than {_MOST_DIMENSIONS} dimensions, which is the limit")
    if not all(type(value) is int and 0 <= value < 1 << 63 for value in values):
        raise CheckpointError("is damaged: a size, stride or offset is negative or no integer")
    return tuple(values)


def row_major(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[at + 1 :]) for at in range(len(shape)))


class View(NamedTuple):
    """Elements in a storage. The offset and the strides count elements, as in torch."""

    storage: Span
    dtype: str
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def reach(self) -> int:
        """How many elements of the storage lie from its first to its last."""
        return 1 + sum((n - 1) * step for n, step in zip(self.shape, self.strides, strict=True))

    @property
    def cost(self) -> int:
        """About how many bytes it takes to read."""
        return max(self.elements, min(self.reach, self.elements * _GAP)) * element_size(self.dtype)

    def cut(self, box: Box) -> "View":
        skipped = sum(part.start * step for part, step in zip(box, self.strides, strict=True))
        return self._replace(offset=self.offset + skipped, shape=tuple(map(len, box)))

    def halves(self, box: Box) -> tuple[int, Box, Box]:
        """Splits a box across the largest stride, so that each half is close together."""
        axis = max((at for at in range(len(box)) if len(box[at]) > 1), key=self.strides.__getitem__)
        before, middle, after = box[:axis], len(box[axis]) // 2, box[axis + 1 :]
        return axis, (*before, box[axis][:middle], *after), (*before, box[axis][middle:], *after)

    def read(self, box: Box) -> Array:
        """The elements' bits, as a contiguous array."""
        with self.storage.open() as stream:
            return np.asarray(self._gather(stream, box), order="C")

    def _gather(self, stream: Stream, box: Box) -> Array:
        part, size = self.cut(box), element_size(self.dtype)
        if part.reach > 2 * part.elements + _GAP:
            axis, *halves = self.halves(box)
            return np.concatenate([self._gather(stream, half) for half in halves], axis)
        stream.seek(part.offset * size)
        data = np.empty(part.reach * size, np.uint8)
        stream.fill(data.data)
        strides = [step * size for step in part.strides]
        return np.ndarray(part.shape, f"u{size}" if size <= 8 else "c16", data, strides=strides)


def checked_view(storage: Span, dtype: str, offset: Any, shape: Any, strides: Any) -> View:
    """A view that stays inside its storage. An expanded dimension is cut to its one real entry."""
    (offset,), shape, strides = counts([offset]), counts(shape), counts(strides)
    if len(shape) != len(strides):
        raise CheckpointError("is damaged: its shape and its strides differ in length")
    shape = tuple(n if step else min(n, 1) for n, step in zip(shape, strides, strict=True))
    strides = tuple(step if n > 1 else 0 for n, step in zip(shape, strides, strict=True))
    view = View(storage, dtype, offset, shape, strides)
    if (offset + view.reach) * element_size(dtype) > storage.size and view.elements:
        raise CheckpointError("is damaged: its shape reaches past the end of its data")
    return view


def _shifted(box: Box, corner: Sequence[int], sign: int) -> Box:
    pairs = zip(box, corner, strict=True)
    return tuple(range(part.start + sign * at, part.stop + sign * at) for part, at in pairs)


class Chunk(NamedTuple):
    """A block of a tensor. Most tensors are one; a distributed checkpoint has one from each rank.

    Attributes:
        corner: The index of its first element in the tensor.
        quantization: Views of the scale and the zero point, broadcast to the chunk's shape.
    """

    corner: tuple[int, ...]
    view: View
    quantization: tuple[View, ...] = ()

    @property
    def box(self) -> Box:
        return _shifted(tuple(map(range, self.view.shape)), self.corner, 1)

    def pieces(self) -> Iterator[Box]:
        pending = [self.box] if self.view.elements else []
        while pending:
            box = pending.pop()
            if math.prod(map(len, box)) <= PIECE:
                yield box
            else:
                pending += reversed(self.view.halves(box)[1:])

    def read(self, box: Box) -> Tensor:
        """Real floats of the box's shape, and a last dimension for the numbers in an element."""
        box = _shifted(box, self.corner, -1)
        bits, dtype = self.view.read(box).reshape(-1), self.view.dtype
        if dtype in _QUANTIZED:
            scale, zero = (
                each.read(box).reshape(-1).view(each.dtype) for each in self.quantization
            )
            with np.errstate(all="ignore"):
                values = torch.from_numpy((bits.view(_QUANTIZED[dtype]) - zero * 1.0) * scale)
        elif (table := _byte_values(dtype)) is not None:
            values = torch.from_numpy(table[bits])
        else:
            real = getattr(torch, _COMPLEX.get(dtype, dtype))
            values = torch.from_numpy(bits.view(np.uint8)).view(real)
        return values.reshape(*map(len, box), -1)


@dataclass(eq=False)
class Saved:
    """A tensor in a checkpoint.

    Attributes:
        problem: Why its values cannot be read, if so. It then has no chunks.
        from_numpy: It is a NumPy array, which beside tensors is seldom a weight.
        file: The file that holds it, or the folder of a distributed checkpoint.
    """

    name: str
    shape: tuple[int, ...] = ()
    chunks: tuple[Chunk, ...] = ()
    problem: str = ""
    from_numpy: bool = False
    file: Path = Path()

    @staticmethod
    def whole(name: str, view: View, quantization: tuple[View, ...] = ()) -> "Saved":
        if (view.dtype in _QUANTIZED) != bool(quantization):
            raise CheckpointError("is damaged: its dtype does not fit its quantization")
        return Saved(name, view.shape, (Chunk((0,) * len(view.shape), view, quantization),))

    @property
    def has_floats(self) -> bool:
        return any(x.view.elements and x.view.dtype not in INTEGERS for x in self.chunks)

    @property
    def form(self) -> tuple[int, ...]:
        """The shape of its real numbers. Tensors of one form can be compared."""
        dtype = self.chunks[0].view.dtype
        return (*self.shape, 2 if dtype in _COMPLEX or dtype == FLOAT4 else 1)

    @functools.cached_property
    def _by_box(self) -> dict[Box, Chunk]:
        return {chunk.box: chunk for chunk in self.chunks}

    def read(self, box: Box) -> Tensor | None:
        """As `Chunk.read`, across chunks. None if some of the box is in a file that is not here."""
        if box in self._by_box:
            return self._by_box[box].read(box)
        values, missing = None, math.prod(map(len, box))
        for held, chunk in self._by_box.items():
            pairs = zip(box, held, strict=True)
            shared = tuple(range(max(a.start, b.start), min(a.stop, b.stop)) for a, b in pairs)
            if all(shared):
                part = chunk.read(shared)
                if values is None:
                    values = part.new_zeros(*map(len, box), part.shape[-1])
                place = _shifted(shared, [each.start for each in box], -1)
                values[tuple(slice(each.start, each.stop) for each in place)] = part
                missing -= math.prod(map(len, shared))
        return values if missing <= 0 else None
