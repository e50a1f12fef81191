"""The default memory budget, which gives way when the device runs out of memory."""

import warnings
from collections.abc import Callable, Hashable
from typing import TypeVar

import torch

from suregrad._core import memory
from suregrad.backends import devices
from suregrad.backends.interface import Head

Result = TypeVar("Result")

# A smaller budget would save nothing: the memory bound allows 16 MiB whatever the budget is.
_SMALLEST_RETRY = 1 << 20

# The budgets that worked where the default did not. A failed allocation makes torch empty its
# cache, which is too slow to repeat in every step. Checkpointing also needs the same plan twice.
_lowered: dict[Hashable, int] = {}


def forget() -> None:
    _lowered.clear()


def _key(head: Head) -> Hashable:
    return head.input.device, head.input.dtype, head.input.shape, head.vocab


def asked(head: Head) -> int:
    """The caller's budget, or else the device's default."""
    given = head.memory_budget
    return devices.default_budget(head.input.device) if given is None else given


def usable(head: Head) -> int:
    """The asked budget, or a lower one if the default has run out of memory on these shapes."""
    return _lowered.get(_key(head), asked(head)) if head.memory_budget is None else asked(head)


def within_memory(head: Head, budget: int, least: int, attempt: Callable[[int], Result]) -> Result:
    """Calls `attempt` with `budget`. If that is a default, a failure to allocate halves it.

    Args:
        least: The smallest budget that `attempt` accepts.
    """
    first, least = budget, max(least, _SMALLEST_RETRY)
    while True:
        try:
            result = attempt(budget)
            break
        except (MemoryError, RuntimeError) as error:
            can_give_way = head.memory_budget is None and budget > least
            if not can_give_way or not memory.is_out_of_memory(error):
                raise
        # Outside the handler, where the failed attempt's buffers have been dropped.
        memory.release_spares()
        budget = max(budget // 2, least)
    if budget < first:
        _lowered[_key(head)] = budget
        _warn(head.input.device, budget)
    return result


def _warn(device: torch.device, budget: int) -> None:
    warnings.warn(
        f"{device} ran out of memory under the loss's default memory_budget, so calls on these "
        f"shapes use {budget} bytes from now on. The results are as accurate, but may take longer. "
        "Pass memory_budget to choose it yourself.",
        RuntimeWarning,
        stacklevel=2,
    )
