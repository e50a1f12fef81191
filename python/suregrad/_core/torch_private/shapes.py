"""Tensors without data, and the kernels that give only shapes and dtypes."""

from typing import Any

import torch
from torch.utils import _pytree

from suregrad._core.torch_private.dispatcher import composite


def is_zero_tensor(tensor: torch.Tensor) -> bool:
    """Whether it stands for zeros and has no memory, as the gradient of `sgn` does."""
    return bool(tensor._is_zerotensor())


def is_composite(operation: Any) -> bool:
    """Whether torch defines the operator by others."""
    try:
        return composite(operation) is not None
    except RuntimeError:  # only TorchScript knows it
        return False


def has_meta_kernel(operation: Any) -> bool:
    return bool(operation.has_kernel_for_dispatch_key(torch._C.DispatchKey.Meta))


def call_on_fakes(operation: Any, args: Any, kwargs: Any) -> Any:
    """Runs the meta kernel on tensors that, unlike meta tensors, tell it their real device."""

    def fake(x: torch.Tensor) -> torch.Tensor:
        return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device)

    with torch._subclasses.FakeTensorMode(allow_fallback_kernels=False):
        args, kwargs = _pytree.tree_map_only(torch.Tensor, fake, (args, kwargs))
        return operation(*args, **kwargs)
