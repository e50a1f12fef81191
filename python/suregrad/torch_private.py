"""Every use of PyTorch's private interfaces, so that an upgrade touches one place."""

import functools
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.autograd import forward_ad


def has_tangent(tensor: torch.Tensor) -> bool:
    """Whether forward-mode differentiation is following this tensor."""
    return forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether the tensor is neither a subclass, nor batched by vmap, nor being traced."""
    if torch.compiler.is_compiling() or type(tensor) is not torch.Tensor:
        return False
    functorch = torch._C._functorch
    if functorch.is_legacy_batchedtensor(tensor) or functorch.is_functorch_wrapped_tensor(tensor):
        return False
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is None


def is_fake(tensor: torch.Tensor) -> bool:
    """Whether the tensor is the compiler's stand-in, with a shape but no data."""
    return isinstance(tensor, torch._subclasses.FakeTensor)


def autocast_off() -> AbstractContextManager[Any]:
    """Turns autocast off on every device, even one that `torch.autocast` does not know."""
    guard: AbstractContextManager[Any] = torch._C._DisableAutocast()
    return guard


def opaque_to_compiler(function: Callable[..., Any]) -> Callable[..., Any]:
    """`torch.compiler.disable`, without the second that importing the compiler takes."""
    disabled = functools.cache(lambda: torch.compiler.disable(function))

    @functools.wraps(function)
    def call(*arguments: Any) -> Any:
        return (disabled() if "torch._dynamo" in sys.modules else function)(*arguments)

    return call
