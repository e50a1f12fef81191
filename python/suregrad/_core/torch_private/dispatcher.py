"""The dispatcher: operators and modes."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes


class DispatchMode(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]


def schema(operation: Any) -> Any:
    """An operator's signature. None for a higher-order operator, such as `torch.cond`."""
    return operation._schema if isinstance(operation, torch._ops.OpOverload) else None


def named_arguments(operation: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    names = [argument.name for argument in operation._schema.arguments]
    return {**dict(zip(names, args, strict=False)), **kwargs}


def composite(operation: Any) -> Callable[..., Any] | None:
    """An operator's own definition, if torch defines it by other operators."""
    key = torch._C.DispatchKey.CompositeImplicitAutograd
    if not torch._C._dispatch_has_kernel_for_dispatch_key(operation.name(), key):
        return None
    return functools.partial(operation._op_dk, key)


def is_pointwise(operation: Any) -> bool:
    """Whether each element of the result comes from the same element of the arguments alone."""
    return (
        torch.Tag.pointwise in operation.tags
        and torch.Tag.nondeterministic_seeded not in operation.tags
    )


@functools.cache
def out_of_place(operation: Any) -> Any:
    """Such as `aten.div.Tensor` for `aten.div_.Tensor`. None for any other kind of operator."""
    name = operation.overloadpacket.__name__
    if operation.namespace != "aten" or torch.Tag.inplace_view in operation.tags:
        return None
    packet = getattr(torch.ops.aten, name[:-1], None) if name.endswith("_") else None

    def parameters(each: Any) -> list[Any]:
        return [(x.name, str(x.type)) for x in each._schema.arguments]

    overloads = [getattr(packet, each) for each in packet.overloads()] if packet else []
    return next((each for each in overloads if parameters(each) == parameters(operation)), None)


def decomposition(operation: Any) -> Callable[..., Any] | None:
    """A function that computes the operation from others."""
    if operation.namespace == "prims":
        return getattr(operation, "impl_aten", None)
    found: Callable[..., Any] | None = torch._decomp.decomposition_table.get(operation)
    composite = torch._C.DispatchKey.CompositeImplicitAutograd
    if found is None and operation.has_kernel_for_dispatch_key(composite):
        return operation.decompose  # type: ignore[no-any-return]
    return found


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Hides what runs from autograd, autocast and every mode."""
    # The doctor enters this several times for each operation, mostly with no mode left to remove.
    modes = _disable_current_modes() if has_modes() else contextlib.nullcontext()
    with torch._C.DisableTorchFunction(), modes, torch.set_grad_enabled(False), autocast_off():
        yield


def call_unobserved(function: Callable[..., Any], *args: Any) -> Any:
    """As a call within `unobserved`, but safe from Ctrl-C.

    That can leave the generator of `unobserved` open, to restore a stale grad mode much later.
    """
    had_grad = torch.is_grad_enabled()
    modes = _disable_current_modes() if has_modes() else contextlib.nullcontext()
    try:
        torch._C._set_grad_enabled(False)
        with torch._C.DisableTorchFunction(), modes, autocast_off():
            return function(*args)
    finally:
        torch._C._set_grad_enabled(had_grad)


def has_modes() -> bool:
    return torch._C._len_torch_dispatch_stack() > 0


def other_function_mode(own: type) -> Any:
    """A running TorchFunctionMode that is not of this class, and does more than set the device."""
    modes = map(torch._C._get_function_stack_at, range(torch._C._len_torch_function_stack()))
    return next((x for x in modes if not isinstance(x, (own, DeviceContext))), None)


@contextlib.contextmanager
def function_modes_off() -> Iterator[None]:
    """Unlike `unobserved`, it leaves tensor subclasses their `__torch_function__`."""
    count = torch._C._len_torch_function_stack()
    modes = [torch._C._pop_torch_function_stack() for _ in range(count)]
    try:
        yield
    finally:
        for each in reversed(modes):
            torch._C._push_on_torch_function_stack(each)


def plug_in_device() -> str:
    """The device type that an out-of-tree backend, such as DirectML, has registered."""
    return torch._C._get_privateuse1_backend_name()


def modes_off() -> AbstractContextManager[Any]:
    guard: AbstractContextManager[Any] = _disable_current_modes()
    return guard


def product_roundoff(device_type: str, kind: str) -> float:
    """How coarsely the user lets float32 operands of "matmul", "conv" or "rnn" be rounded."""
    backends: Any = torch.backends
    if hasattr(backends, "fp32_precision"):
        library = backends.mkldnn
        if device_type == "cuda":
            library = backends.cuda if kind == "matmul" else backends.cudnn
        setting = getattr(library, kind).fp32_precision
    elif device_type == "cuda" and kind != "matmul":
        setting = "tf32" if backends.cudnn.allow_tf32 else "ieee"
    else:
        setting = {"high": "tf32", "medium": "bf16"}.get(torch.get_float32_matmul_precision())
    return {"tf32": 2.0**-10, "bf16": 2.0**-8}.get(setting, 0.0)


def autocast_off() -> AbstractContextManager[Any]:
    """Turns autocast off on every device, even one that `torch.autocast` does not know."""
    guard: AbstractContextManager[Any] = torch._C._DisableAutocast()
    return guard
