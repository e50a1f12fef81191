"""How a call of our own losses is checked if it is too large for float64 as a whole.

1. Some tokens are worked out exactly: their statistics, and their rows of the input's gradient.
2. A mean, and each row of the head's gradient, need every token's logsumexp. The backend is asked
   for those in a call of its own, and they are corrected by their mean error on the exact tokens.
3. With them, some rows of the head's gradient are worked out over all tokens.

So the float64 products take a fixed time, and the rest is a few passes over the head.
"""

import functools
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from suregrad.backends.interface import Head
from suregrad.doctor.host import Array
from suregrad.doctor.reference.rules import Arguments, Formula, rule
from suregrad.doctor.reference.sampling import Axis, Split
from suregrad.doctor.reference.values import Value

MOST_PRODUCTS = 1 << 36  # tokens x hidden x vocabulary, of a call that is checked whole
_SAMPLED_PRODUCTS = 1 << 34
_LEAST_SAMPLE = 16
_BLOCK_ELEMENTS = 1 << 22  # of a sample's rows, or of a block of tokens, in float64
_EVERY_PIECE = 1 << 40  # as a rule's speed: the checker offers all of a result, a piece at a time

_generator = np.random.default_rng(0)


class Rows(NamedTuple):
    """Some rows of a result. Of the others, only those that must be zero are checked."""

    at: Array  # their sorted positions among the flattened leading dimensions
    value: Value  # [len(at), columns]
    zero: Array | None = None  # a mask over all rows

    def piece(self, positions: Array) -> Value:
        places = np.searchsorted(self.at, positions).clip(max=len(self.at) - 1)
        known = self.at[places] == positions
        others = np.full(positions.shape, np.nan)
        if self.zero is not None:
            others[self.zero[positions]] = 0
        piece = np.broadcast_to(others[..., None], (*positions.shape, self.value.shape[1]))
        if known.any():
            piece = np.where(known[..., None], self.value.value[places], piece)
        return Value(piece, self.value.error)


def _spread(among: Array, count: int) -> Array:
    """The first and the last, and one at random from each of `count` equal stretches."""
    if len(among) <= count:
        return among
    ends = np.linspace(0, len(among), count + 1).astype(np.int64)
    chosen: Array = among[np.unique([0, *_generator.integers(ends[:-1], ends[1:]), len(among) - 1])]
    return chosen


def _sample_size(hidden: int, other: int) -> int:
    return max(min(_SAMPLED_PRODUCTS // (hidden * other), _BLOCK_ELEMENTS // hidden), _LEAST_SAMPLE)


def sampled_tokens(head: Any, live: Array) -> Array:
    """Positions among all tokens."""
    return _spread(np.flatnonzero(live), _sample_size(head.input.shape[-1], head.vocab))


def sampled_entries(head: Any, tokens: int, targets: Array) -> Array:
    """Half are among the `targets`, whose rows of the head's gradient are by far the largest."""
    count = _sample_size(head.input.shape[-1], tokens) // 2
    return np.union1d(_spread(np.arange(head.vocab), count), _spread(np.unique(targets), count))


def token_blocks(count: int, width: int) -> Iterator[slice]:
    step = max(_BLOCK_ELEMENTS // width, 1)
    return (slice(start, start + step) for start in range(0, count, step))


def taken(values: Any, at: Any) -> Any:
    return None if values is None else values[at]


def flat_head(head: Any) -> Any:
    return head._replace(input=head.input.reshape(-1, head.input.shape[-1]))


def of_tokens(head: Any, at: Array) -> Any:
    """A flat head, for these tokens alone."""
    return head._replace(input=head.input[at], token_scale=taken(head.token_scale, at))


def of_entries(head: Any, at: Array) -> Any:
    per_entry = "linear_weight", "linear_bias", "class_weight"
    return head._replace(**{name: taken(getattr(head, name), at) for name in per_entry})


def places_among(entries: Array, ids: Array, absent: int) -> Array:
    places = np.searchsorted(entries, ids).clip(max=len(entries) - 1)
    return np.where(entries[places] == ids, places, absent)


def corrected(found: Array, sample: Array, exact: Array) -> Array:
    """The backend's value for each token, less its mean error on those at `sample`."""
    errors = found[sample] - exact
    errors = errors[np.isfinite(errors)]
    result: Array = found - (errors.mean() if errors.size else 0)
    result[sample] = exact
    return result


def of_every_entry(entries: Array, values: Value, vocab: int) -> Value:
    """A bias's gradient, with NaN where nothing is known."""
    result = np.full(vocab, np.nan)
    result[entries] = values.value
    return Value(result, values.error)


def zero_gradients(needs: Sequence[bool]) -> list[Any]:
    """For a call without a live token. A number stands for every element, in any piece."""
    return [Value(0.0) if needed else None for needed in needs]


@dataclass
class LargeCall:
    arguments: Sequence[Any]  # as the operator got them, on their device
    outputs: int  # how many of them there are to check
    leading: Mapping[int, Sequence[int]]  # the leading dimensions of each output that has `Rows`
    expected: dict[int, Any] | None = None

    @property
    def head(self) -> Head:
        return Head(*self.arguments[: len(Head._fields)])

    def on_device(self, array: Array) -> Tensor:
        """A value for each token, in the shape that the operators take."""
        like = self.head.input
        return torch.from_numpy(array.reshape(like.shape[:-1]).copy()).to(like.device)


@dataclass(frozen=True)
class _Part(Split):
    call: LargeCall | None = None  # the parts keep it, and its tensors, for as long as they last


# The checker calls a formula once for each piece, with copies of the arguments. This is how the
# formula finds the tensors themselves, and what it worked out for the first piece.
_current: ContextVar[Callable[[], LargeCall | None]] = ContextVar("call", default=lambda: None)


class Outputs(NamedTuple):
    """What there is to check of one call."""

    checked: int  # the first so many
    gradients: Mapping[int, Tensor]  # those of them that are matrices' gradients, and the matrices
    products: int


def _splits(given: Arguments, outputs: Outputs) -> list[Split]:
    options: dict[str, Any] = {"barely_read": range(len(given.args)), "bounded": True}
    if outputs.products <= MOST_PRODUCTS:
        _current.set(lambda: None)
        return [Split({}, dict.fromkeys(range(outputs.checked), ()), **options)]
    leading = {number: x.shape[:-1] for number, x in outputs.gradients.items()}
    call = options["call"] = LargeCall(given.args, outputs.checked, leading)
    _current.set(weakref.ref(call))
    small = [number for number in range(outputs.checked) if number not in leading]
    parts: list[Split] = [_Part({}, dict.fromkeys(small, ()), **options)]
    for number, shape in leading.items():
        axes = {f"axis_{dim}": Axis(size) for dim, size in enumerate(shape)}
        parts.append(_Part({}, {number: (*axes.values(), None)}, positions=axes, **options))
    return parts


def loss_operator(
    name: str, outputs_of: Callable[[Sequence[Any]], Outputs]
) -> Callable[[Formula], Formula]:
    """Registers `formula(arguments, output count, LargeCall or None)`, which returns a dict."""

    def register(formula: Formula) -> Formula:
        @functools.wraps(formula)
        def piece(*arguments: Any, wanted: Collection[int], **axes: Array) -> Any:
            call = _current.get()()
            if call is None:
                return formula(arguments, len(wanted), None)
            if call.expected is None:
                call.expected = formula(arguments, call.outputs, call)
            found = {number: call.expected.get(number) for number in wanted}
            for number in found.keys() & call.leading.keys():
                if isinstance(rows := found[number], Rows):
                    grid = np.ix_(*axes.values())
                    flat = np.ravel_multi_index(grid, call.leading[number]) if axes else 0
                    found[number] = rows.piece(np.asarray(flat))
            return found

        def splits(given: Arguments) -> list[Split]:
            return _splits(given, outputs_of(given.args))

        options: dict[str, Any] = {"product": "matmul", "knows_wanted": True, "speed": _EVERY_PIECE}
        rule(f"suregrad::{name}", splits, **options)(piece)
        return formula

    return register


def products_of(head: Head | None) -> int:
    """Logits that are given need none, and the time for them grows only as they do."""
    if head is None or head.linear_weight is None:
        return 0
    return head.input.numel() * head.vocab
