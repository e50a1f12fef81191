"""The tape: a record of forward's operations, from which the loss can be computed again.

`taping.py` writes it, and `replay/playback.py` runs it with other weights or inputs. That needs no
second call of the user's code, so it also works on a script that cannot be repeated.

The tape follows memory, not tensor objects. An argument is a `Ref`: a shape and strides within a
`Slot`, which stands for one storage. So views need no entries, and in-place operations no special
case. The tape holds no activations, only what came from outside it, such as masks and weights.
"""

import functools
import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from suregrad.doctor.trace.places import Place

INPUT = "input"  # the name of an entry that stands for a float argument of the model
_SMALL = 1 << 22  # elements of all a pass's results


class Layout(NamedTuple):
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: Tensor) -> "Layout":
        return cls(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()), tensor.dtype)


@dataclass(frozen=True, eq=False)
class Slot:
    size: int  # in elements
    dtype: torch.dtype
    device: torch.device


@dataclass(eq=False)
class Kept:
    """A tensor from outside the tape. It is copied only if something is about to overwrite it."""

    tensor: Tensor
    is_weight: bool = False  # too large to copy, so it is marked instead
    device: torch.device | None = None  # where it belongs, if it is held on the host
    overwritten_at: int | None = None  # the number of the next entry, when that happened


@dataclass(eq=False)
class Ref:
    """A tensor among an entry's arguments or results. It is one of these:

    - a constant:   `kept` alone. If the entry writes to it, `kept` is a copy of its whole `slot`.
    - a leaf:       `leaf` requires grad, `kept` has its values, and `layout` is within those.
    - a result:     `writer` was the last to write to its `slot`.
    - a stopped result: the same, but no gradient passes, as after `.detach()`. It is also `kept`.
    """

    layout: Layout
    slot: Slot | None = None
    writer: "Entry | None" = None
    kept: Kept | None = None
    leaf: Tensor | None = None
    is_written: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        return self.layout.shape

    @property
    def is_stopped(self) -> bool:
        return self.writer is not None and self.kept is not None

    @property
    def has_gradient(self) -> bool:
        followed = self.writer is not None and self.writer.has_gradient and self.kept is None
        return followed or self.leaf is not None


@dataclass(eq=False)
class Entry:
    """One call of an operation or of a custom Function."""

    number: int  # a later call has a higher one
    name: str  # as in Description.name, or that of a Function's node
    operation: Any
    place: Place
    args: list[Any]  # with a Ref for each tensor
    kwargs: dict[str, Any]
    results: list[Ref | None] = field(default_factory=list)  # None for all but new float tensors
    call: "ModelCall | None" = None  # during which it ran
    has_gradient: bool = False  # autograd recorded it
    from_weights: bool = False  # it depends on trained weights, if only through stopped results
    is_function: bool = False
    autocast: tuple[str, torch.dtype] | None = None  # round a Function
    random_state: Any = None
    choice: Tensor | None = None  # which elements a ReLU, a pooling or a dropout let through
    window: Layout | None = None  # of an INPUT: the part of its slot that the model was given
    gradient: Tensor | None = None  # of the first result, for operations that score labels
    # Leaves whose gradient comes this way through something that the tape could not record.
    unrecorded: list[Tensor] = field(default_factory=list)
    # The writer of an argument whose memory changed in between, though no operation wrote to it.
    spoiled: "Entry | None" = None
    is_surrogate: bool = False  # its gradient is not meant to be its slope, as in fake quantisation
    is_hidden_write: bool = False  # it changed a result out of autograd's sight, as `.data` does
    may_hide_stops: bool = False  # user code ran it inside a Function, where gradients are off
    is_released: bool = False

    @property
    def refs(self) -> list[Ref]:
        listed = (x if isinstance(x, list) else [x] for x in (*self.args, *self.kwargs.values()))
        return [each for part in listed for each in part if isinstance(each, Ref)]

    @property
    def op(self) -> str:
        return self.name if self.is_function else str(self.operation)

    def release(self) -> None:
        """Lets go of what it kept, as autograd frees its saved tensors."""
        self.args, self.kwargs, self.is_released = [], {}, True
        self.choice = self.call = None


def ancestors(refs: Iterable[Ref], past: Callable[[Entry], bool] = bool) -> list[Entry]:
    """The entries that these tensors come from, in the order of their calls.

    It stops at stopped results, and at entries that `past` rejects, which it includes.
    """
    found: set[Entry] = set()
    waiting = list(refs)
    while waiting:
        ref = waiting.pop()
        if ref.writer is not None and ref.writer not in found and not ref.is_stopped:
            found.add(ref.writer)
            waiting += ref.writer.refs if past(ref.writer) else ()
    return sorted(found, key=lambda entry: entry.number)


def leaves_of(entries: Iterable[Entry]) -> Iterator[Tensor]:
    return (ref.leaf for entry in entries for ref in entry.refs if ref.leaf is not None)


@dataclass(eq=False)
class ModelCall:
    """A call of a module from outside any module, seen just before its first operation."""

    module: nn.Module
    args: Sequence[Any]
    kwargs: dict[str, Any]
    arguments: list[Tensor]  # all the tensors in those
    caller: Place
    grad_enabled: bool


@dataclass(eq=False)
class BackwardPass:
    """One call of `backward()`, with the part of the tape that leads to its losses."""

    losses: list[Ref]
    seeds: list[Tensor | None]  # the gradient that each loss was given, if any
    place: Place  # of the call
    entries: list[Entry]
    value: float  # the sum of the losses, each times its seed
    # What this pass added to each leaf's `.grad`, on the host. Filled if a check has asked for it.
    gradients: dict[Tensor, Tensor] = field(default_factory=dict)
    wants_gradients: bool = False
    hook: Place | None = None  # of the user's code that ran during it, outside custom Functions
    shared: dict[Any, Any] = field(default_factory=dict)  # what several checks derive from it

    @property
    def calls(self) -> list[ModelCall]:
        """Those that the losses come from."""
        return list(dict.fromkeys(x.call for x in self.entries if x.call is not None))

    @functools.cached_property
    def kind(self) -> Hashable:
        """The same for each step's pass over one loss."""
        lines = self.entries[-1].place.lines if self.entries else ()
        return self.place.lines, lines, len(set(leaves_of(self.entries)))

    @functools.cached_property
    def is_small(self) -> bool:
        """Whether playing it back costs next to nothing."""
        results = (ref for entry in self.entries for ref in entry.results if ref is not None)
        return sum(math.prod(ref.shape) for ref in results) <= _SMALL

    def is_due(self, tests: Counter[Hashable]) -> bool:
        """A test that plays the tape back is made once for each kind of pass, or twice if small."""
        return tests[self.kind] < 1 + self.is_small
