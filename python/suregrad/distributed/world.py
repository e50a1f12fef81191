"""Whether there are other ranks, and the small collectives that keep them in step."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch import distributed as dist

from suregrad._core.errors import BackendError
from suregrad.backends import devices

# An error of one of these types keeps its type on the other ranks, so that all take the same
# `except` branch. Any other becomes a RuntimeError there.
_SHARED_TYPES: tuple[type[Exception], ...] = (
    BackendError,
    torch.cuda.OutOfMemoryError,
    NotImplementedError,
    MemoryError,
    IndexError,
    TypeError,
    ValueError,
)


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def is_dtensor(tensor: Any) -> bool:
    # An old torch.compile cannot trace hasattr, so plain tensors are ruled out by their type.
    return type(tensor) not in (Tensor, torch.nn.Parameter) and hasattr(tensor, "placements")


def process_group(group: Any) -> Any:
    """The process group of a one-dimensional DeviceMesh. Anything else is returned as it is."""
    if not hasattr(group, "get_group"):
        return group
    if group.ndim > 1:
        raise ValueError(
            f"group is a mesh of {group.ndim} dimensions. Pass one that spans the data- and "
            "context-parallel ranks, flattened to one dimension."
        )
    return group.get_group()


def device_for(
    group: Any, preferred: torch.device, data: torch.device | None = None
) -> torch.device:
    """The device for a collective's tensors: the preferred one, unless the group cannot use it.

    Args:
        data: Where this rank's own tensors are. It chooses among devices, never among their kinds.
    """
    # Such as "cpu:gloo,cuda:nccl". get_backend says "undefined" for a group made without a name.
    kinds = [pair.partition(":")[0] for pair in dist.get_backend_config(group).split(",")]
    if preferred.type in kinds:
        return preferred
    if "cpu" in kinds:
        return torch.device("cpu")
    # In a script that never calls set_device, the current card is the first one on every rank.
    bound = getattr(group or dist.group.WORLD, "bound_device_id", None)
    for device in (bound, data):
        if device is not None and device.type == kinds[0]:
            return device
    return torch.device(kinds[0], getattr(torch, kinds[0]).current_device())


def reduced(tensor: Tensor, group: Any, operation: str = "SUM") -> Tensor:
    result = tensor.detach().clone(memory_format=torch.contiguous_format)
    dist.all_reduce(result, getattr(dist.ReduceOp, operation), group)
    return result


def gathered(value: Any, group: Any = None) -> list[Any]:
    """Every rank's value."""
    values: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(values, value, group)
    return values


def groups_of(group: Any) -> list[Any]:
    """The process groups of more than one rank in a group, a mesh, or a list of those."""
    if not is_distributed():
        return []
    if isinstance(group, (list, tuple)):
        return list(dict.fromkeys(each for part in group for each in groups_of(part)))
    groups = group.get_all_groups() if hasattr(group, "get_all_groups") else [group]
    return [each for each in groups if dist.get_world_size(each) > 1]


class Failure(NamedTuple):
    """What the other ranks are told of an error."""

    rank: int
    kind: str  # the name of the type that they raise
    message: str

    @staticmethod
    def of(error: Exception) -> "Failure":
        kind = next((x for x in _SHARED_TYPES if isinstance(error, x)), RuntimeError)
        return Failure(dist.get_rank(), kind.__name__, f"{type(error).__name__}: {error}")

    def error(self) -> Exception:
        kind = next((x for x in _SHARED_TYPES if x.__name__ == self.kind), RuntimeError)
        return kind(f"Rank {self.rank} failed, so this rank stops too. It raised {self.message}")


class FailedElsewhereError(RuntimeError):
    """Leaves the body of `raising_together`, which replaces it with the other rank's error."""


class Vote:
    """One all-reduce over each group, which tells every rank whether any has failed.

    Attributes:
        device: Where the vote is held: on the CPU, unless a group cannot use it, as NCCL cannot.
        result: Whether any rank has failed, or None until the host has read that.
    """

    def __init__(self, groups: list[Any]) -> None:
        self.groups = groups
        usable = [device_for(group, torch.device("cpu")) for group in groups]
        self.device = next((x for x in usable if x.type != "cpu"), torch.device("cpu"))
        self.result: bool | None = None
        self._answer: Tensor | None = None

    @property
    def is_cast(self) -> bool:
        return self._answer is not None

    def cast(self, failed: Tensor) -> Tensor:
        """Whether the 0-d `failed` is true on any rank. The host does not wait."""
        self._answer = self._largest(failed.to(self.device, torch.int64))
        return self._answer

    def _largest(self, values: Tensor) -> Tensor:
        for group in self.groups:
            values = reduced(values, group, "MAX")
        return values

    def _error_for_all(self, own: Exception | None) -> Exception:
        return shared_error(own, self.groups)

    def close(self, error: Exception | None) -> Exception | None:
        """Votes unless this rank has already, and gives the error of a rank that failed."""
        if not self.is_cast:
            self.cast(torch.full((), error is not None, device=self.device))
        if self.result is None:
            self.result = bool(self._answer)
        return self._error_for_all(error) if self.result else None


def gathered_over(values: list[Any], groups: list[Any]) -> list[Any]:
    """The items of every rank's list. The groups are the dimensions of a mesh."""
    for group in groups:
        values = [each for theirs in gathered(values, group) for each in theirs]
    return values


def shared_error(error: Exception | None, groups: list[Any]) -> Exception:
    """An error that quotes the first rank which has one. Every rank of `groups` must call this."""
    is_own = not isinstance(error, FailedElsewhereError)
    own = [Failure.of(error)] if error is not None and is_own else []
    first: Failure = min(gathered_over(own, groups))
    return first.error()


_vote: contextvars.ContextVar[Vote | None] = contextvars.ContextVar("vote", default=None)


def open_vote(device: torch.device) -> Vote | None:
    """The vote of the enclosing `raising_together`, if it is yet to be held on `device`."""
    vote = _vote.get()
    is_open = vote is not None and not vote.is_cast and vote.device == device
    return vote if is_open and not devices.is_cpu(device) else None


@contextlib.contextmanager
def voting_last() -> Iterator[None]:
    """Keeps the losses in the body from voting early, for a body that can still fail after them."""
    token = _vote.set(None)
    try:
        yield
    finally:
        _vote.reset(token)


def raising_together(group: Any = None) -> contextlib.AbstractContextManager[None]:
    """If the body raises on any rank of `group`, every rank raises. A collective call.

    A rank that failed raises its own error, and the others one that names it and quotes its
    message. The body must not need the other ranks, since one that fails leaves it early.

    It costs one all-reduce of a number, on the CPU if the group can. On NCCL, reading the answer
    makes the host wait, and a loss may wait only once. So a loss in the body votes as it checks its
    labels, and an error after that stays on its rank. There is no vote while a CUDA graph is being
    captured.

    Args:
        group: A process group, None for all ranks, a mesh of any shape, or a list of groups that
            are the dimensions of one.
    """
    return voting(Vote(groups_of(group)))


def is_capturing() -> bool:
    """Whether this rank is capturing a CUDA graph, as all ranks then are."""
    return torch.cuda.is_initialized() and devices.is_capturing(torch.device("cuda"))


@contextlib.contextmanager
def voting(vote: Vote) -> Iterator[None]:
    """`raising_together`, with a vote of the caller's own."""
    if not vote.groups or is_capturing():
        yield
        return
    token = _vote.set(vote)
    try:
        yield
    except FailedElsewhereError as signal:
        raise vote.close(signal) or signal from None
    except Exception as error:
        vote.close(error)
        raise
    else:
        if (elsewhere := vote.close(None)) is not None:
            raise elsewhere
    finally:
        _vote.reset(token)
