"""Tensors and their subclasses."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn
from torch.autograd import forward_ad
from torch.utils import _pytree


def has_tangent(tensor: torch.Tensor) -> bool:
    """Whether forward-mode differentiation is following this tensor."""
    return forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether the tensor is neither a subclass, nor batched by vmap, nor being traced."""
    return type(tensor) is torch.Tensor and _runs_eagerly(tensor)


def has_only_values(tensor: torch.Tensor) -> bool:
    """Whether it is a plain tensor or parameter, which forward-mode autograd does not follow."""
    is_own_type = type(tensor) in (torch.Tensor, nn.Parameter)
    return is_own_type and _runs_eagerly(tensor) and not has_tangent(tensor)


def _runs_eagerly(tensor: torch.Tensor) -> bool:
    if torch.compiler.is_compiling() or torch._C._get_tracing_state() is not None:
        return False
    functorch = torch._C._functorch
    if functorch.is_legacy_batchedtensor(tensor) or functorch.is_functorch_wrapped_tensor(tensor):
        return False
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is None


def is_fake(tensor: torch.Tensor) -> bool:
    """Whether the tensor is the compiler's stand-in, with a shape but no data."""
    return isinstance(tensor, torch._subclasses.FakeTensor)


def shares_memory(a: torch.Tensor, b: torch.Tensor) -> bool:
    return bool(torch._C._is_alias_of(a, b))  # type: ignore[attr-defined]


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor that a view was taken of, or else the tensor itself."""
    return tensor if tensor._base is None else tensor._base


def version(tensor: torch.Tensor) -> int:
    """How often the tensor has been written in place, as far as autograd knows."""
    return 0 if tensor.is_inference() else tensor._version


def without_storage(kind: type, like: torch.Tensor, device: torch.device) -> Any:
    """An instance of a subclass, with the shape, strides and dtype of `like`."""
    return torch.Tensor._make_wrapper_subclass(
        kind, like.shape, like.stride(), like.storage_offset(), dtype=like.dtype, device=device
    )


def forbid_storage(tensor: torch.Tensor, message: str) -> None:
    """C++ code that asks for the tensor's memory raises, instead of following a null pointer."""
    torch._C._set_storage_access_error_msg(tensor, message)


def same_start(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Whether two ordinary tensors, which have elements, begin at one address."""
    ordinary = all(type(x) in (torch.Tensor, nn.Parameter) and x.numel() for x in (a, b))
    return ordinary and a.data_ptr() == b.data_ptr()


def swap_tensors(a: torch.Tensor, b: torch.Tensor) -> None:
    """Swaps the classes and contents of two tensors. Unlike torch's own, it allows references."""
    a.__class__, b.__class__ = b.__class__, a.__class__
    torch._C._swap_tensor_impl(a, b)


def subclasses_off() -> AbstractContextManager[Any]:
    guard: AbstractContextManager[Any] = torch._C.DisableTorchFunctionSubclass()
    return guard


def subclasses_on() -> AbstractContextManager[Any]:
    guard: AbstractContextManager[Any] = torch._C._EnableTorchFunction()
    return guard


NO_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl
LINEAR: Any = torch._C._nn.linear  # F.linear, even after a library has replaced that


def leaves(tree: Any) -> list[Any]:
    return _pytree.tree_leaves(tree)


def mapped(kind: type, function: Callable[[Any], Any], tree: Any) -> Any:
    """Nested containers, with `function` applied to each instance of `kind`."""
    return _pytree.tree_map_only(kind, function, tree)


def tensor_hooks(tensor: torch.Tensor) -> list[Any]:
    """The dicts that hold a tensor's hooks, where it has any."""
    return [tensor._backward_hooks, tensor._post_accumulate_grad_hooks]


def norms(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """The largest magnitude of each tensor, in few launches. It is NaN if any element is."""
    return list(torch._foreach_norm(tensors, float("inf")))
