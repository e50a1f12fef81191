"""Finds which of the model's input tokens each label is, by comparing their values.

A model of floats, such as a forecaster, is treated alike: each vector of features is a token.
"""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from suregrad.doctor import host
from suregrad.doctor.checks.shared.scores import Score, constant, scores
from suregrad.doctor.host import Array
from suregrad.doctor.trace import tape
from suregrad.doctor.trace.tape import BackwardPass, Entry, Layout, Ref

_MOST_OFFSET = 4
_BITS = 16  # of evidence, before a match counts as more than chance
_RUN = 5  # tokens in a row, by which labels are found that are not laid out as a grid


class Source(NamedTuple):
    """Where a batch enters the model: the result of an embedding, or a float argument."""

    entry: Entry
    layout: Layout  # in the slot of the entry's result. The first two dimensions are the grid.
    tokens: Array | None  # of the grid's shape

    @property
    def grid(self) -> tuple[int, int]:
        return self.layout.shape[0], self.layout.shape[1]

    @property
    def is_text(self) -> bool:
        return self.entry.name != tape.INPUT


class Alignment(NamedTuple):
    score: Score
    source: Source
    time: int  # the grid's dimension of positions. The other is the batch.
    samples: Array  # [rows]: each row's sample, or -1 if that is not known
    places: Array  # [rows]: the position of each row's label among the inputs, maybe past them
    shift: int | None  # of the labels' grid against the inputs', if they are one

    @property
    def tokens(self) -> Array:
        """[batch, time]"""
        assert self.source.tokens is not None
        return self.source.tokens if self.time else self.source.tokens.T

    @property
    def covers_all_positions(self) -> bool:
        """Whether no row was sliced off, so that `shift` is each label's distance from its row."""
        return self.shift is not None and len(self.samples) == self.tokens.size


def _as_tokens(vectors: Array) -> Array:
    """One number for each vector along the last dimension."""
    weights = np.random.default_rng(0).uniform(1, 2, vectors.shape[-1])
    tokens: Array = (vectors * weights).sum(-1).astype(np.float32)
    return tokens


def input_values(ref: Ref, layout: Layout | None = None) -> Array | None:
    """The values of a constant, or of a part of the memory that the model was given."""
    if ref.writer is None or ref.writer.name != tape.INPUT or ref.writer.is_released:
        return constant(ref)
    (whole,), (shape, stride, offset, _) = ref.writer.refs, layout or ref.layout
    assert whole.kept is not None
    return host.values(whole.kept.tensor.as_strided(shape, stride, offset))


def sources(backward: BackwardPass) -> list[Source]:
    """In the order of forward. Each has a batch and one more dimension, in either order."""
    found = []
    for entry in backward.entries:
        result = next(iter(entry.results), None)
        if result is None or entry.is_released:
            continue
        if entry.window is not None and len(entry.window.shape) >= 3:
            is_sequence = len(entry.window.shape) == 3
            whole = Ref(entry.window, result.slot, entry)
            values = input_values(whole) if is_sequence else None
            tokens = None if values is None else _as_tokens(values)
            found.append(Source(entry, entry.window, tokens))
        elif entry.name in ("embedding", "index") and len(result.shape) == 3:
            table, *indices = entry.refs
            is_table = table.writer is None or table.writer.name == "_to_copy"
            ids = constant(indices[0]) if len(indices) == 1 and is_table else None
            if ids is not None and ids.shape == result.shape[:2]:
                found.append(Source(entry, result.layout, ids))
    return found


def _labels(score: Score, source: Source) -> Array | None:
    if source.is_text or score.target is None:
        return score.labels if source.is_text else None
    is_alike = score.target.shape[-1] == source.layout.shape[-1]
    values = input_values(score.target) if is_alike else None
    return None if values is None else _as_tokens(values).reshape(-1)


def _agree(labels: Array, tokens: Array) -> bool:
    """Whether two sequences are the same, and too varied for that to be chance."""
    if len(labels) < 4 or (labels == tokens).mean() < 0.97:
        return False
    changes = 1 + np.count_nonzero(labels[1:] != labels[:-1])
    return bool(changes * math.log2(len(np.unique(labels))) >= _BITS)


def _on_grids(score: Score, source: Source, labels: Array) -> Iterator[Alignment]:
    assert source.tokens is not None
    rows, counts = np.arange(len(labels)), score.counts
    for time, tokens in ((1, source.tokens), (0, source.tokens.T)):
        batch, length = tokens.shape
        kept, rest = divmod(len(labels), batch)
        if rest or not 1 < kept <= length + 1:
            continue
        orders = [divmod(rows, kept), divmod(rows, batch)[::-1]][: 1 + (batch > 1)]
        cut = max(length - kept, 0)  # from the start, if only the last logits were computed
        near = range(-2, _MOST_OFFSET + 1)
        for samples, columns in orders:
            for shift in sorted({*near, *(cut + x for x in near)}):
                places = columns + shift
                seen = counts & (places >= 0) & (places < length)
                is_most = 2 * seen.sum() >= counts.sum()
                if is_most and _agree(labels[seen], tokens[samples[seen], places[seen]]):
                    yield Alignment(score, source, time, samples, places, shift)


def _runs_in(source: Source) -> dict[bytes, int]:
    """Where each run of tokens starts, counted over the whole batch, or -1 if it occurs twice."""
    assert source.tokens is not None
    length, where = source.grid[1], dict[bytes, int]()
    for sample, tokens in enumerate(source.tokens):
        for place in range(length - _RUN + 1):
            run = tokens[place : place + _RUN].tobytes()
            where[run] = -1 if run in where else sample * length + place
    return where


def _by_runs(
    score: Score, source: Source, labels: Array, where: dict[bytes, int]
) -> Iterator[Alignment]:
    """For a loss that takes only some rows: those that are not ignored, or a chunk."""
    found, length = np.full(len(labels), -1), source.grid[1]
    for row in np.flatnonzero(score.counts):
        if (start := where.get(labels[row : row + _RUN].tobytes(), -1)) >= 0:
            found[row : row + _RUN] = start + np.arange(_RUN)
    known = found[found >= 0]
    if 2 * len(known) > score.counts.sum() and (np.diff(known) > 0).all():
        samples = np.where(found >= 0, found // length, -1)
        yield Alignment(score, source, 1, samples, found % length, None)


def alignments(backward: BackwardPass) -> list[Alignment]:
    """Every way in which a score's labels are an input's tokens. The likeliest come first."""
    if alignments not in backward.shared:
        found: list[Alignment] = []
        for source in reversed([x for x in sources(backward) if x.tokens is not None]):
            runs = functools.cache(functools.partial(_runs_in, source))
            for score in scores(backward):
                if (labels := _labels(score, source)) is not None:
                    grids = list(_on_grids(score, source, labels))
                    is_loose = source.is_text and not grids
                    found += _by_runs(score, source, labels, runs()) if is_loose else grids
        backward.shared[alignments] = sorted(found, key=lambda x: x.shift not in (1, None))
    result: list[Alignment] = backward.shared[alignments]
    return result


def batch_arrays(backward: BackwardPass, source: Source, time: int) -> Iterator[Array]:
    """The other integer inputs with a value for each token, such as masks, as [batch, time]."""
    given = [x for call in backward.calls for x in call.arguments if 1 <= x.ndim <= 2]
    arrays = [host.values(x) for x in given if x.numel() <= math.prod(source.grid)]
    lookups = [x.args[1] for x in backward.entries if x.name == "embedding" and x.args]
    arrays += [ids for ids in map(constant, lookups) if ids is not None]
    batch, length = source.grid[1 - time], source.grid[time]
    for array in arrays:
        if source.tokens is not None and np.array_equal(array, source.tokens):
            continue
        if array.shape in (source.grid, (batch, length)):
            yield array.T if array.shape == source.grid and not time else array
        elif array.size == length and length in array.shape:
            yield np.broadcast_to(array.reshape(1, length), (batch, length))
