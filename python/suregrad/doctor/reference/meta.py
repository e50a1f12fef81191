"""The shapes, dtypes and layouts that torch's meta kernels give, which compute nothing."""

from typing import Any

import torch
from torch import Tensor

from suregrad._core import torch_private
from suregrad.doctor.reference.rules import Arguments

META = torch.device("meta")


def run(operation: Any, given: Arguments) -> Any:
    """Calls an operation on tensors that are on the meta device already."""
    kwargs = dict(given.kwargs)
    if any(
        each.name == "device" and each.kwarg_only
        for each in torch_private.schema(operation).arguments
    ):
        kwargs["device"] = META
    kwargs.pop("pin_memory", None)
    return operation(*given.args, **kwargs)


def like(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=META)


def signature(argument: Any) -> Any:
    """All that a kernel's choice of code is likely to depend on."""
    if isinstance(argument, Tensor):
        dense = argument.layout == torch.strided and not argument.is_nested
        return (argument.shape, argument.stride(), argument.dtype) if dense else argument.layout
    if isinstance(argument, (list, tuple)):
        return tuple(map(signature, argument))
    if isinstance(argument, (int, str, torch.dtype, torch.device)):
        return type(argument), argument
    return type(argument)


def first_result(operation: Any, given: Arguments) -> Tensor | None:
    """None where the data decides the shape, or torch has no meta kernel."""
    try:
        result = run(operation, given.mapped(lambda key, tensor: like(tensor)))
    except Exception:  # meta kernels raise whatever they like
        return None
    first = result[0] if isinstance(result, (list, tuple)) and result else result
    return first if isinstance(first, Tensor) else None
