"""Every use of the private state of FSDP1, the `FullyShardedDataParallel` wrapper.

A wrapper keeps its parameters in one flat buffer. In forward a module's weight is a view of the
gathered buffer, and freeing that resizes its storage to nothing under the view.
"""

import contextlib
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch import distributed as dist

from suregrad._core import torch_private

_KEEPS_AFTER_FORWARD = "SHARD_GRAD_OP", "_HYBRID_SHARD_ZERO2"


class Unit:
    """One wrapper, seen during its forward."""

    def __init__(self, wrapper: Any) -> None:
        self._wrapper, self._handle = wrapper, wrapper._handle
        self._flat = self._handle.flat_param

    def holds(self, weight: Tensor) -> bool:
        return torch_private.shares_memory(weight, self._flat)

    @property
    def frees_after_forward(self) -> bool:
        """An unsharded unit counts as freeing: under mixed precision it drops its 16-bit copy."""
        handle = self._handle
        if not handle.uses_sharded_strategy or handle._force_full_precision:
            return True
        return not (
            self._wrapper._is_root or handle._sharding_strategy.name in _KEEPS_AFTER_FORWARD
        )

    def shards_of(self, owner: nn.Module) -> list[Tensor]:
        """What an optimizer would hold for the module's parameters. On some ranks it is empty."""
        flat, modules = self._flat, set(owner.modules())
        if flat._params is None:  # without use_orig_params
            return [flat]
        places = *flat._param_infos, *flat._shared_param_infos
        pairs = zip(places, (*flat._params, *flat._shared_params), strict=True)
        return [shard for place, shard in pairs if place.module in modules]

    @contextlib.contextmanager
    def gathered(self) -> Iterator[None]:
        """A collective call, if backward has freed the buffer. FSDP's own state is left alone."""
        buffer = self._flat._full_param_padded
        if buffer.untyped_storage().nbytes():
            yield
            return
        buffer.untyped_storage().resize_(buffer.nbytes)
        try:
            with torch.no_grad():
                parts = list(buffer.data.chunk(self._handle.world_size))
                shard = self._flat._local_shard.to(buffer)
                dist.all_gather(parts, shard, self._handle.process_group)
            yield
        finally:
            buffer.untyped_storage().resize_(0)


def running_units() -> list[Unit]:
    """The wrappers whose forward this thread is in. Nothing else leads from a weight to its own."""
    package = sys.modules.get("torch.distributed.fsdp")
    forward = package.FullyShardedDataParallel.forward.__code__ if package else None
    wrappers = []
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_code is forward:
            wrappers.append(frame.f_locals["self"])
        frame = frame.f_back
    return [Unit(each) for each in wrappers if each._handle]


def manages(module: nn.Module) -> bool:
    """Whether a wrapper holds the module's parameters. FSDP2 may mark its modules so too."""
    return bool(vars(module).get("_is_fsdp_managed_module"))
