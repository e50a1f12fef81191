"""Keeps a head with 8-bit weights from making a floating-point copy of them for every chunk.

Such a head computes something like `x @ (codes.float() * scales).T`, itself or in a library.

1. A dispatch mode sees the codes being turned into floats, and returns a `_Dequantised` instead.
2. That tensor holds no values. It records pointwise operations and transposes.
3. A product with it, in forward or in backward, computes one tile of it at a time.
4. Any other use computes all of it, once, and then goes on as it would have.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from suregrad._core import torch_private
from suregrad.distributed import world
from suregrad.losses.chunk_state import changed_in_place
from suregrad.losses.chunk_sums import is_dense, wide

aten = torch.ops.aten

_TILE_ELEMENTS = 1 << 19
_ALL = slice(None)
# The methods that need a tensor's memory, and do not go through the dispatcher.
_NEED_MEMORY = (
    *("data_ptr", "untyped_storage", "storage", "numpy", "tolist", "__array__", "__dlpack__"),
    *("__repr__", "__deepcopy__", "__reduce_ex__"),
)

Tiles = Callable[[slice, slice], Tensor]  # computes these rows and columns of a matrix


@dataclasses.dataclass
class _Matrix:
    """Shared by a `_Dequantised` and its views, which must all see a write to `whole`."""

    tiles: Tiles
    whole: Tensor | None = None


class _Dequantised(Tensor):
    matrix: _Matrix
    transposed: bool

    @staticmethod
    def of(matrix: _Matrix, like: Tensor, device: torch.device, transposed: bool) -> Tensor:
        new: _Dequantised = torch_private.without_storage(_Dequantised, like, device)
        torch_private.forbid_storage(
            new, "suregrad dequantises this weight in tiles. Pass it on as weight.clone()."
        )
        new.matrix, new.transposed = matrix, transposed
        return new

    def computed(self) -> Tensor:
        if self.matrix.whole is None:
            self.matrix.whole = self.matrix.tiles(_ALL, _ALL)
        return self.matrix.whole.t() if self.transposed else self.matrix.whole

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", None) in _NEED_MEMORY:
            args = args[0].computed(), *args[1:]
        with torch_private.subclasses_off():
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if (definition := torch_private.composite(op)) is not None:  # under inference_mode
            return definition(*args, **kwargs)
        if torch.Tag.inplace_view in op.tags:
            raise NotImplementedError(
                f"suregrad dequantises this weight in tiles, so {op} cannot change it in place. "
                "Use the operation without the underscore."
            )
        for attempt in (_view, _recorded, _product):
            if (result := attempt(op, args, kwargs)) is not None:
                return result
        args, kwargs = torch_private.mapped(cls, cls.computed, (args, kwargs))
        return op(*args, **kwargs)


def _is_pending(value: Any) -> bool:
    return isinstance(value, _Dequantised) and value.matrix.whole is None


def _are_codes(value: Any) -> bool:
    if not isinstance(value, Tensor) or not is_dense(value) or value.dtype == torch.bool:
        return False
    return value.ndim == 2 and value.element_size() == 1 and value.numel() > _TILE_ELEMENTS


def _meta(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _view(op: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    if op not in (aten.detach.default, aten.t.default, aten.transpose.int, aten.permute.default):
        return None
    base = args[0]
    flips = op(torch.empty(1, 2, device="meta"), *args[1:], **kwargs).shape != (1, 2)
    like = _meta(base).t() if flips else _meta(base)
    return _Dequantised.of(base.matrix, like, base.device, base.transposed != flips)


def _tiles_of(operand: Any) -> Callable[[slice, slice], Any] | None:
    """An operand of a pointwise operation, as it is now. None if it is too large to keep."""
    if not isinstance(operand, Tensor):
        return lambda rows, columns: operand
    if isinstance(operand, _Dequantised):
        tiles, transposed = operand.matrix.tiles, operand.transposed
        if not _is_pending(operand):
            return None
        return (lambda rows, columns: tiles(columns, rows).t()) if transposed else tiles
    if not _are_codes(operand):
        if not is_dense(operand) or (operand.ndim > 1 and min(operand.shape) > 1):
            return None
        operand = operand.detach().clone()  # scales, which the head may go on to overwrite
    version = torch_private.version(operand)

    def tile(*places: slice) -> Any:
        if torch_private.version(operand) != version:
            raise changed_in_place(operand)
        pairs = zip(operand.shape, places[2 - operand.ndim :], strict=True)
        return operand[tuple(_ALL if size == 1 else place for size, place in pairs)]

    return tile


def _recorded(op: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    """A cast or a pointwise operation that gives floats from codes or a `_Dequantised`, put off."""
    is_pointwise = torch_private.is_pointwise(op) and not torch_private.schema(op).is_mutable
    if not (is_pointwise or op is aten._to_copy.default) or op is aten.clone.default:
        return None
    source = next((x for x in args if _is_pending(x) or _are_codes(x)), None)
    if source is None or kwargs.get("device") not in (None, source.device):
        return None
    operands: list[Any] = [_tiles_of(x) for x in args]
    if None in operands or any(isinstance(x, Tensor) for x in kwargs.values()):
        return None
    options = {name: x for name, x in kwargs.items() if name != "device"}
    like = op(*torch_private.mapped(Tensor, _meta, args), **options)
    if not isinstance(like, Tensor) or like.shape != source.shape or not like.is_floating_point():
        return None

    def tiles(rows: slice, columns: slice) -> Tensor:
        with torch_private.unobserved():
            return op(*(x(rows, columns) for x in operands), **options)  # type: ignore[no-any-return]

    return _Dequantised.of(_Matrix(tiles), like, source.device, transposed=False)


def _product(op: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    """[tokens, D] by [D, V] in forward, and [tokens, V] by [V, D] in backward."""
    if op not in (aten.mm.default, aten.addmm.default) or kwargs:
        return None
    *offset, left, right = args
    if not _is_pending(right) or not all(map(is_dense, (left, *offset))):
        return None
    if left.shape[1:] != right.shape[:1]:
        return None
    (inner, outer), tile_of = right.shape, _tiles_of(right)
    assert tile_of is not None
    size = max(_TILE_ELEMENTS // min(inner, outer), 1)
    tiles = [slice(start, start + size) for start in range(0, max(inner, outer), size)]
    if outer >= inner:
        result: Tensor = left.new_empty(len(left), outer)
        for tile in tiles:
            part = (x.expand_as(result)[:, tile] for x in offset)
            result[:, tile] = op(*part, left, tile_of(_ALL, tile))
        return result
    total: Tensor = left.new_zeros(len(left), outer, dtype=wide(left.dtype))
    for tile in tiles:
        total += left[:, tile] @ tile_of(tile, _ALL)
    return sum(offset, total).to(left.dtype)


class _InTiles(torch_private.DispatchMode):
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch_private.schema(op) is not None and any(map(_are_codes, args)):
            if (definition := torch_private.composite(op)) is not None:  # under inference_mode
                with self:
                    return definition(*args, **kwargs)
            if (result := _recorded(op, args, kwargs)) is not None:
                return result
        return op(*args, **kwargs)


def dequantising_in_tiles(weights: Iterable[Tensor]) -> contextlib.AbstractContextManager[Any]:
    """Surrounds the call of a head that has these parameters and buffers."""
    # A library's tensor subclass keeps its codes inside.
    found = any(_are_codes(x) or not (is_dense(x) or world.is_dtensor(x)) for x in weights)
    return _InTiles() if found and not torch_private.is_transformed() else contextlib.nullcontext()
