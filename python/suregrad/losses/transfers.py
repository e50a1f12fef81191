"""Reads numbers back from a device. The host waits each time, so a call does it at most once."""

import contextlib
import contextvars
from collections.abc import Iterator

import torch
from torch import Tensor

from suregrad.backends import devices

# The checks of `raising_if` that nobody has read yet: a 0-d flag, and the message of its error.
_pending: contextvars.ContextVar[list[tuple[Tensor, str]]] = contextvars.ContextVar("pending")


def to_host(numbers: dict[str, Tensor]) -> dict[str, int]:
    """Brings 0-d tensors of one device over in one transfer, together with any pending checks."""
    device, pending = next(iter(numbers.values())).device, _pending.get([])
    included = [check for check in pending if check[0].device == device]
    pending[:] = [check for check in pending if check[0].device != device]
    tensors = [*numbers.values(), *(flag for flag, _ in included)]
    found = torch.stack([each.to(torch.int64) for each in tensors]).tolist()
    for (_, message), failed in zip(included, found[len(numbers) :], strict=True):
        if failed:
            raise RuntimeError(message)
    return dict(zip(numbers, found, strict=False))


@contextlib.contextmanager
def raising_if(flag: Tensor, message: str) -> Iterator[None]:
    """Raises RuntimeError if the 0-d `flag` is true: at the block's first transfer, or at its end.

    While a CUDA graph is captured it cannot be read. The warm-up step has made the same check.
    """
    if devices.is_cpu(flag.device) and flag:
        raise RuntimeError(message)
    if devices.is_cpu(flag.device) or devices.is_capturing(flag.device):
        yield
        return
    pending = _pending.get([])
    token = _pending.set(pending)
    pending.append((flag, message))
    try:
        yield
        if any(unread is flag for unread, _ in pending):
            to_host({"flag": flag})
    finally:
        _pending.reset(token)
