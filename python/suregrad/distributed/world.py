"""Whether there are other ranks, and the small collectives that keep them in step."""

from typing import Any

import torch
from torch import Tensor
from torch import distributed as dist


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def is_dtensor(tensor: Any) -> bool:
    # Old compilers cannot trace hasattr, so the usual types are told first.
    return type(tensor) not in (Tensor, torch.nn.Parameter) and hasattr(tensor, "placements")


def process_group(group: Any) -> Any:
    """A DeviceMesh stands for all of its ranks."""
    if not hasattr(group, "get_group"):
        return group
    if group.ndim > 1:
        raise ValueError(
            f"group is a mesh of {group.ndim} dimensions. Pass one that spans the data- and "
            "context-parallel ranks, flattened to one dimension."
        )
    return group.get_group()


def device_for(group: Any, preferred: torch.device) -> torch.device:
    """NCCL cannot send from the CPU."""
    if preferred.type == "cpu" and dist.get_backend(group) == "nccl":
        return torch.device("cuda", torch.cuda.current_device())
    return preferred


def reduced(tensor: Tensor, group: Any, operation: str = "SUM") -> Tensor:
    result = tensor.detach().clone(memory_format=torch.contiguous_format)
    dist.all_reduce(result, getattr(dist.ReduceOp, operation), group)
    return result


def gathered(value: Any) -> list[Any]:
    """Every rank's value."""
    values: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values
