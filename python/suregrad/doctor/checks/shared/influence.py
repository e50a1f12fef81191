"""Measures which predictions depend on which inputs.

The tape is played back twice in float32, once with some of the input's vectors disturbed. All that
the tape holds still stays as it was: dropout, the choice of experts, their capacity. Statistics
over the batch are held too, as batch norm mixes samples on purpose. So a row that changes has read
the disturbed inputs.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from suregrad.doctor import host
from suregrad.doctor.checks.shared.alignment import Source
from suregrad.doctor.checks.shared.scores import Score
from suregrad.doctor.host import Array
from suregrad.doctor.progress import Progress
from suregrad.doctor.reference.rules import Unverifiable
from suregrad.doctor.replay.playback import Playback
from suregrad.doctor.trace.tape import INPUT, Entry, Ref

# Shares of the largest change of any row: above rounding noise, and beyond all doubt.
NOTICED, CERTAIN = 1e-4, 1e-3
_FEATURES = 32  # of each row that are compared
_STATISTICS = ("mean", "sum", "var", "std", "var_mean", "std_mean", "amax", "amin", "max", "min")


def _is_over_batch(entry: Entry, grid: tuple[int, int]) -> bool:
    if entry.name not in _STATISTICS:
        return False
    dims = entry.args[1] if len(entry.args) > 1 else entry.kwargs.get("dim")
    shape, sizes = entry.args[0].shape, (grid[0], grid[0] * grid[1])
    is_stack = shape[1:3] == grid or shape[1:2] == sizes[1:]  # of streams or experts
    is_first = isinstance(dims, list) and 0 in dims and shape and shape[0] in sizes
    return dims in (None, []) or bool(is_first and not is_stack)


def _sketch(values: Tensor, features: int) -> Array:
    """[rows, a few features]"""
    rows = values.movedim(features, -1) if values.ndim > 1 else values[:, None]
    few = rows[..., :: max(rows.shape[-1] // _FEATURES, 1)]
    return host.values(few).reshape(-1, few.shape[-1])


def _disturb(values: Tensor, where: Array) -> None:
    """Signs and zeros stay, so that no input leaves the range that the model can take."""
    found = host.values(values)
    sizes = np.abs(found).reshape(*where.shape, -1).max(-1)
    # No factor changes a vector of zeros, such as the pad id's. So it becomes another token's.
    found[where & (sizes == 0)] = found[np.unravel_index(sizes.argmax(), sizes.shape)]
    factors = np.asarray(np.random.default_rng(0).uniform(0.3, 1.7, found.shape))
    found[where] *= factors[where]
    values.copy_(torch.from_numpy(found).to(values.dtype))


class Influence(Playback):
    """With `batch_first`, sums and means over the first dimension are held as batch norm's are."""

    def __init__(
        self, source: Source, scores: Sequence[Score], progress: Progress, batch_first: bool = True
    ) -> None:
        super().__init__([x.prediction for x in scores], torch.float32, progress)
        self._source, self._scores, self._batch_first = source, scores, batch_first
        self._disturbed: Array | None = None
        self._held: dict[Entry, Any] = {}
        self._watched: dict[Entry, Array] | None = None
        self._before = self._predictions()

    def instead(self, entry: Entry, args: list[Any]) -> Tensor | None:
        if "batch_norm" not in entry.name or "backward" in entry.name:
            return None
        x, weight, bias = args[:3]
        if entry not in self._held:
            self._held[entry] = torch.var_mean(x, [0, *range(2, x.ndim)], correction=0)
        variance, mean = self._held[entry]
        return torch.nn.functional.batch_norm(x, mean, variance, weight, bias)

    def after(self, entry: Entry) -> None:
        results = [x for x in entry.results if x is not None and x.slot in self._memory]
        if entry is self._source.entry and self._disturbed is not None:
            _disturb(self.view(results[0].slot, self._source.layout), self._disturbed)
        elif self._batch_first and _is_over_batch(entry, self._source.grid):
            views = [self.view(x.slot, x.layout) for x in results]
            for view, held in zip(
                views, self._held.setdefault(entry, [x.clone() for x in views]), strict=True
            ):
                view.copy_(held)
        if (
            self._watched is not None
            and results
            and (rows := self._by_token(results[0])) is not None
        ):
            self._watched[entry] = rows

    def _by_token(self, result: Ref) -> Array | None:
        """[the grid's size, a few features], for a result that is laid out as the source is."""
        shape, (first, second) = result.shape, self._source.grid
        if result.layout.dtype.is_complex or len(shape) < 2:
            return None
        values = self.view(result.slot, result.layout)
        is_flat = shape[0] == first * second and len(shape) == 2
        if is_flat or (shape[:2] == (first, second) and len(shape) > 2):
            return _sketch(values.reshape(first * second, -1), -1)
        if shape[:2] == (second, first) and len(shape) == 3:
            return _sketch(values.transpose(0, 1), -1)
        return _sketch(values.reshape(first, -1), -1) if shape[0] == first else None

    def _predictions(self) -> list[Array]:
        return [_sketch(x, y.features) for x, y in zip(self.run(), self._scores, strict=True)]

    def changes(self, disturbed: Array) -> list[Array]:
        """For each score, how much each row changes, as a share of the largest change."""
        self._disturbed = disturbed
        found = list(map(_distance, self._before, self._predictions()))
        largest = max(x.max() for x in found)
        if not 0 < largest < math.inf:
            raise Unverifiable("disturbing the inputs has no measurable effect on the predictions")
        return [x / largest for x in found]

    def first_leak(self, disturbed: Array, closed: Array) -> Entry | None:
        """The first entry whose result changes at a place of the grid that is `closed`."""
        runs: list[dict[Entry, Array]] = []
        for self._disturbed in (None, disturbed):
            self._watched = {}
            self.run()
            runs.append(self._watched)
        self._watched = None
        for entry, before in runs[0].items():
            change = _distance(before, runs[1][entry])
            places = closed.reshape(-1) if len(change) == closed.size else closed.all(1)
            if (change[places] > NOTICED * change.max()).any():
                return _before_copies(entry)
        return None


def _before_copies(entry: Entry) -> Entry:
    """A copy only brings a leak back to the inputs' layout, where it can be seen."""
    while entry.name in ("clone", "_to_copy", "cat", "stack"):
        writers = [x.writer for x in entry.refs if x.writer is not None and not x.is_stopped]
        if not writers or all(x.name == INPUT for x in writers):
            break
        entry = max(writers, key=lambda writer: writer.number)
    return entry


def _distance(before: Array, after: Array) -> Array:
    with np.errstate(invalid="ignore"):
        change = np.where(np.isfinite(before), after - before, 0.0)
    distance: Array = np.linalg.norm(np.nan_to_num(change, nan=np.inf, posinf=np.inf), axis=1)
    return distance
