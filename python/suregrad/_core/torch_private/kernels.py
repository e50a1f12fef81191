"""Stepping in between the dispatcher and an operator's kernels."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

_C: Any = torch._C
# This key lies below autograd and every mode, and above every device. So one function there stands
# before all of an operator's kernels, even those of a device whose package is imported later.
_ABOVE_DEVICES = _C.DispatchKey.BackendSelect
_DEVICE_KEYS = _C._dispatch_keyset_full_after(_ABOVE_DEVICES)
_ACCELERATORS = "CUDA", "MPS", "XPU", "HPU", "XLA", "PrivateUse1"
_FOR_ANY_DEVICE = "CompositeExplicitAutogradNonFunctional", "CompositeExplicitAutograd"


def _has_kernel(operation: Any, key: Any) -> bool:
    return bool(_C._dispatch_has_kernel_for_dispatch_key(operation.name(), key))


def reaches_a_kernel(operation: Any) -> bool:
    """False if torch turns the operator into others on every device that it knows."""
    keys = "CPU", *_ACCELERATORS, *_FOR_ANY_DEVICE
    is_composite = _has_kernel(operation, "CompositeImplicitAutograd")
    return not is_composite or any(_has_kernel(operation, key) for key in keys)


@functools.cache
def changed_arguments(operation: Any) -> list[str]:
    """Also those that the schema does not mark, such as batch norm's running statistics."""
    about = _C._SchemaInfo(operation._schema)
    return [x.name for x in operation._schema.arguments if about.is_mutable(x.name)]


@functools.cache
def _tensor_positions(operation: Any) -> list[int]:
    return [at for at, x in enumerate(operation._schema.arguments) if str(x.type) == "Tensor"]


def _call(operation: Any, keys: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    keys = keys & _DEVICE_KEYS
    if device := kwargs.get("device"):
        name = _C._dispatch_key_for_device(device.type)
        keys = keys | _C.DispatchKeySet(_C._parse_dispatch_key(name))
    if keys.highestPriorityTypeId() == _C.DispatchKey.Undefined:
        keys = _C.DispatchKeySet(_C.DispatchKey.CPU)
    if all(isinstance(args[at], Tensor) for at in _tensor_positions(operation) if at < len(args)):
        return operation.redispatch(keys, *args, **kwargs)
    # The 2 of `x * 2` arrives as a number where the schema has a tensor, which redispatch refuses.
    choices = [keys.highestPriorityTypeId(), *map(_C._parse_dispatch_key, _FOR_ANY_DEVICE)]
    key = next((x for x in choices if _has_kernel(operation, x)), choices[0])
    return operation._op_dk(key, *args, **kwargs)


def call_kernel(operation: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Runs the kernel of the arguments' device, past anything that `before_kernels` has set."""
    keys = _C.DispatchKeySet(_C.DispatchKey.Undefined)
    for argument in (*args, *kwargs.values()):
        for each in argument if isinstance(argument, (list, tuple)) else (argument,):
            keys = keys | _C._dispatch_keys(each) if isinstance(each, Tensor) else keys
    return _call(operation, keys, args, kwargs)


@contextlib.contextmanager
def before_kernels(operation: Any, function: Callable[..., Any]) -> Iterator[None]:
    """On every thread and device, calls `function(args, kwargs)` in place of the kernel.

    Autograd and autocast do not see what it does. If it returns NotImplemented, the kernel runs.
    """

    def stand_in(keys: Any, *args: Any, **kwargs: Any) -> Any:
        # Gradients are not turned off, because some kernels save more when they are on.
        with _C.DisableTorchFunction(), _C._AutoDispatchBelowAutograd(), _C._DisableAutocast():
            result = NotImplemented if keys.has(_C.DispatchKey.Meta) else function(args, kwargs)
            return _call(operation, keys, args, kwargs) if result is NotImplemented else result

    library = torch.library.Library(operation.namespace, "IMPL")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that it replaces the choice of a device, as _call does
        library.impl(operation, stand_in, _ABOVE_DEVICES.name, with_keyset=True)
    try:
        yield
    finally:
        library._destroy()
