"""Dispatch modes that are put on torch's stack directly, and that never import the compiler."""

from collections.abc import Callable
from typing import Any

import torch

from suregrad._core.torch_private.dispatcher import DispatchMode, composite


class QuietMode(DispatchMode):
    """Unlike `with mode`, `switch_on` changes only this thread's state, which autograd restores."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or else the first operation imports the compiler, which takes a second

    def switch_on(self) -> None:
        torch._C._push_on_torch_dispatch_stack(self)

    def run(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """It calls torch directly, as a Ctrl-C can strike wherever a Python function starts."""
        try:
            torch._C._push_on_torch_dispatch_stack(self)
            return function(*args, **kwargs)
        finally:
            torch._C._pop_torch_dispatch_stack(None)


def running_modes() -> list[Any]:
    """This thread's dispatch modes. One that is handling an operation is not among them."""
    return [torch._C._get_dispatch_stack_at(n) for n in range(torch._C._len_torch_dispatch_stack())]


def composite_on(operation: Any, device: torch.device) -> Any:
    """As `composite`, but None if the device has a kernel of its own for the operation."""
    definition = composite(operation)
    if definition is None:
        return None
    key = torch._C._dispatch_key_for_device(device.type)
    has_own = torch._C._dispatch_has_kernel_for_dispatch_key(operation.name(), key)
    return None if has_own else definition
