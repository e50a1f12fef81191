"""Turns the DTensors that a loss is given into this rank's plain tensors."""

from typing import Any

from suregrad._core import torch_private
from suregrad._core.version import require_recent_torch
from suregrad.distributed import world
from suregrad.losses import vocab_parallel
from suregrad.losses.agreement import Agreement
from suregrad.losses.vocab_parallel import Shard

_USE_THE_MODULE = (
    "If FSDP has sharded the head, pass the module to suregrad.LinearCrossEntropyLoss, which "
    "gathers it."
)


def _describe(name: str, tensor: Any) -> str:
    if not world.is_dtensor(tensor):
        return f"{name} is a plain tensor"
    return f"{name} has placements {tuple(tensor.placements)} on {tensor.device_mesh}"


def whole(tensor: Any) -> Any:
    """Gathers a DTensor that every rank needs in full, such as the labels."""
    return tensor.full_tensor() if world.is_dtensor(tensor) else tensor


def _shard_of(weight: Any, bias: Any) -> Shard:
    mesh = weight.device_mesh
    if mesh.ndim > 1 or not weight.placements[0].is_shard(0):
        raise ValueError(
            f"{_describe('linear_weight', weight)}, but must be sharded on the vocabulary, as "
            f"Shard(0) on a mesh of one dimension, which ColwiseParallel gives. {_USE_THE_MODULE}"
        )
    layout = mesh, tuple(weight.placements)
    if bias is not None and not (
        world.is_dtensor(bias) and (bias.device_mesh, tuple(bias.placements)) == layout
    ):
        raise ValueError(f"{_describe('linear_bias', bias)}, but must be sharded as the weight is.")
    vocab, ranks = weight.shape[0], mesh.size()
    size = -(-vocab // ranks)
    if size * (ranks - 1) >= vocab:
        raise ValueError(
            f"A vocabulary of {vocab} leaves the last of {ranks} ranks no entry. Use fewer ranks."
        )
    local = None if bias is None else bias.to_local()
    return Shard(weight.to_local(), local, size * mesh.get_local_rank(), vocab, mesh.get_group())


def _check_mesh(input: Any, weight: Any) -> None:
    if world.is_dtensor(input) and input.device_mesh != weight.device_mesh:
        raise ValueError(
            f"{_describe('input', input)}, but linear_weight is on {weight.device_mesh}. Put both "
            f"on the tensor-parallel mesh. {_USE_THE_MODULE}"
        )


def _local_call(
    function: Any, plain: Any, input: Any, weight: Any, target: Any, options: Any
) -> Any:
    require_recent_torch("A loss on DTensors")
    if not world.is_dtensor(weight):
        raise ValueError(
            f"{_describe('input', input)}, but linear_weight is a plain tensor. Pass "
            "input.to_local() with this rank's labels, or shard the head with ColwiseParallel."
        )
    # The gathers come first, since a rank that has failed a check would miss them.
    bias, hidden, target = options.pop("linear_bias"), whole(input), whole(target)
    options, mesh = {name: whole(value) for name, value in options.items()}, weight.device_mesh
    if mesh.ndim == 1 and weight.placements[0].is_replicate():
        bias = whole(bias)
        with Agreement(mesh, weight.device).reached():
            _check_mesh(input, weight)
            return plain(hidden, weight.to_local(), target, linear_bias=bias, **options)
    try:
        _check_mesh(input, weight)
        shard = _shard_of(weight, bias)
    except ValueError:
        with Agreement(mesh, weight.device).reached():  # the others reach theirs in `function`
            raise
    return function(hidden, shard, target, **options)


@torch_private.graph_break
def cross_entropy(plain: Any, input: Any, weight: Any, target: Any, /, **options: Any) -> Any:
    """`plain` is the loss function to call if the weight is replicated, and not split."""
    return _local_call(vocab_parallel.cross_entropy, plain, input, weight, target, options)


@torch_private.graph_break
def token_stats(plain: Any, input: Any, weight: Any, target: Any, /, **options: Any) -> Any:
    return _local_call(vocab_parallel.token_stats, plain, input, weight, target, options)
