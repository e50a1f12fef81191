"""DTensors on a 1-d mesh. Their package is slow to import, so it is loaded late."""

import functools
import importlib
from typing import Any

import torch
from torch import Tensor

from suregrad._core import torch_private
from suregrad.distributed import world


def _api() -> Any:
    return importlib.import_module("torch.distributed.tensor")


def placements(dim: int | None) -> tuple[Any]:
    """Sharded along `dim`, or with None replicated."""
    return (_api().Replicate() if dim is None else _api().Shard(dim),)


def counted_from_front(placement: Any, ndim: int) -> Any:
    is_negative = type(placement) is _api().Shard and placement.dim < 0
    return _api().Shard(placement.dim + ndim) if is_negative else placement


def mesh_of(tensor: Any) -> Any:
    return tensor.device_mesh


def layout_of(tensor: Any) -> str:
    return str(list(tensor.placements)) if world.is_dtensor(tensor) else "a plain tensor"


def _has(tensor: Any, dim: int | None, like: Any) -> bool:
    on_mesh = world.is_dtensor(tensor) and tensor.device_mesh == like.device_mesh
    return bool(on_mesh and tuple(tensor.placements) == placements(dim))


def is_replicated(tensor: Tensor, like: Tensor) -> bool:
    """On the mesh of `like`."""
    return _has(tensor, None, like)


def is_split(tensor: Tensor, like: Tensor) -> bool:
    """Whether its rows are split over the mesh of `like`, and every rank has some."""
    ranks = mesh_of(like).size()
    return _has(tensor, 0, like) and -(-len(tensor) // ranks) * (ranks - 1) < len(tensor)


def local(tensor: Any) -> Tensor:
    """This rank's part. If a collective is still filling it, this waits."""
    part: Tensor = tensor.to_local()
    part = part.view_as(part)  # not a parameter
    return part if type(part) is Tensor else part.clone()


class _Gathered(torch.autograd.Function):
    """Unlike DTensor's own, its backward may be visited with no gradient."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, mesh: Any, size: int) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.start, ctx.count = -(-size // mesh.size()) * mesh.get_local_rank(), len(rows)
        placed: Any = from_part(rows, mesh, 0, size)
        return placed.full_tensor().detach() if mesh.size() > 1 else rows.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor | None) -> tuple[Tensor | None, None, None]:
        own = None if upstream is None else upstream.narrow(0, ctx.start, ctx.count).clone()
        return own, None, None


def gathered(rows: Tensor, mesh: Any, size: int) -> Tensor:
    """All `size` rows, in new memory. A collective call. All ranks must get the same gradient."""
    return _Gathered.apply(rows, mesh, size)  # type: ignore[no-any-return]


def from_part(part: Tensor, mesh: Any, dim: int | None = None, size: int = 0) -> Tensor:
    """The DTensor that has `size` along `dim`, or is replicated. Nothing is sent."""
    whole = {}
    if dim is not None:
        meta = part.new_empty(*part.shape[:dim], size, *part.shape[dim + 1 :], device="meta")
        whole = {"shape": meta.shape, "stride": meta.stride()}
    return _api().DTensor.from_local(part, mesh, placements(dim), run_check=False, **whole)  # type: ignore[no-any-return]


def summing_gradients(replicated: Tensor, mesh: Any) -> Tensor:
    """The same values. Backward adds up the gradients that the ranks have for them."""
    placed: Any = from_part(replicated, mesh)
    return placed.to_local(grad_placements=[_api().Partial()])  # type: ignore[no-any-return]


@functools.cache
def subclass(mixin: Any) -> type:
    """A DTensor without parts of its own. It takes them from what its `computed(cause)` gives."""

    def part(name: str) -> property:
        return property(lambda tensor: getattr(tensor.computed(f".{name}"), name))

    def absent(tensor: Any) -> Any:
        raise AttributeError("torch.compile must not look for the parts")

    base = _api().DTensor
    members = {name: part(name) for name in base.__slots__}
    return type(mixin.__name__, (mixin, base), {**members, "__tensor_flatten__": property(absent)})


def swap(stand_in: Tensor, real: Tensor) -> None:
    """Exchanges an instance of a `subclass` and a real DTensor, within their Python objects."""
    parts = {name: getattr(real, name) for name in _api().DTensor.__slots__}
    torch_private.swap_tensors(stand_in, real)
    for name, part in parts.items():
        setattr(stand_in, name, part)
