"""Process groups, and the loaders of a GPU's compiler and driver."""

import functools
from typing import Any

import torch
from torch import nn

from suregrad._core.torch_private.dispatcher import named_arguments


def default_store(prefix: str) -> Any:
    """The keys under `prefix`, in the store through which the ranks found each other."""
    dist: Any = torch.distributed
    return dist.PrefixStore(prefix, dist.distributed_c10d._get_default_store())


def group_of_collective(operation: Any, args: Any, kwargs: Any) -> Any:
    """The process group whose ranks must all make this call. None if it is no collective."""
    given = named_arguments(operation, args, kwargs)
    group = given.get("process_group", given.get("group_name"))
    if any(word in operation._schema.name for word in ("send", "recv", "p2p")):
        return None
    dist: Any = torch.distributed
    if isinstance(group, str):
        return dist.distributed_c10d._resolve_process_group(group)
    return dist.ProcessGroup.unbox(group) if isinstance(group, torch.ScriptObject) else group


def lets_ranks_finish_early(wrapper: nn.Module) -> bool:
    """Whether a DDP wrapper has been put under `Join`, which is for uneven inputs."""
    return bool(getattr(getattr(wrapper, "_join_config", None), "enable", False))


def gpu_compiler() -> Any:
    """NVRTC or hipRTC."""
    return torch.cuda._utils._get_gpu_rtc_library()


@functools.cache
def gpu_driver() -> Any:
    """CUDA's driver, or HIP's runtime under the same names."""
    return torch.cuda._utils._get_gpu_runtime_library()
