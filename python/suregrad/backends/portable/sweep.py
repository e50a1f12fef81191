"""The loops over chunks of tokens, tiles of the vocabulary, and blocks of a chunk."""

import functools
from collections.abc import Iterator

import torch
from torch import Tensor

from suregrad import memory
from suregrad.backends.interface import Coefficients, Gradients, Problem, Stats, Wanted
from suregrad.backends.portable import plan
from suregrad.backends.portable.products import Block, GivenLogits, LinearHead, Products
from suregrad.backends.portable.rows import LiveTokens
from suregrad.backends.portable.softmax import Record, Targets, TokenGradients, Totals, activate

_NO_GRADIENTS = Gradients(None, None, None)


def _slices(start: int, stop: int, step: int) -> list[slice]:
    return [slice(first, min(first + step, stop)) for first in range(start, stop, step)]


def _length(part: slice) -> int:
    return int(part.stop - part.start)


def _dtype(problem: Problem) -> torch.dtype:
    return torch.promote_types(problem.input.dtype, torch.float32)


def _buffer_count(problem: Problem, wanted: Wanted) -> int:
    return 1 + bool(problem.softcap) + (wanted.entropy or wanted.smooth)


class _Sweep:
    def __init__(
        self, problem: Problem, gradients: Gradients, kept: Tensor | None, buffers: int
    ) -> None:
        self.problem, self.kept = problem, kept
        self.dtype = _dtype(problem)
        self.cell = plan.choose_cell(
            problem, self.dtype.itemsize, 0 if kept is None else len(kept), buffers
        )
        self.live = LiveTokens(problem.labels, problem.live)
        self.products: Products
        if problem.linear_weight is None:
            self.products = GivenLogits(problem, self.live, gradients)
        else:
            self.products = LinearHead(problem, self.live, gradients, self.dtype)
        self._buffers: dict[str, Tensor] = {}
        for gradient in gradients if problem.live == 0 else gradients[:1]:
            if gradient is not None and problem.live < max(self.live.total, 1):
                gradient.zero_()

    def blocks(self, chunk: slice) -> list[Block]:
        step = plan.even_share(_length(chunk), self.cell.block)
        parts = _slices(chunk.start, chunk.stop, step)
        blocks = [Block(part, self.live.select(self.problem.labels, part)) for part in parts]
        for block in blocks:
            self.products.start_block(block)
        return blocks

    def _buffer(self, name: str, shape: tuple[int, int], needed: bool = True) -> Tensor:
        """A cell of working memory, allocated once. One that is not needed is empty."""
        if not needed:
            return self.problem.labels[:0]
        if name not in self._buffers:
            length = self.cell.block * self.cell.tile
            self._buffers[name] = self.problem.input.new_empty(length, dtype=self.dtype)
        return self._buffers[name][: shape[0] * shape[1]].view(shape)

    def _tiles(self) -> Iterator[tuple[slice, Tensor | None]]:
        classes = self.problem.class_weight
        for entries in _slices(0, self.problem.vocab, self.cell.tile):
            self.products.start_tile(entries)
            yield entries, None if classes is None else classes[entries].to(self.dtype)

    def _products(self, blocks: list[Block], block: Block, entries: slice, forward: bool) -> Tensor:
        """A cell in working memory. Cells are kept one after another for as long as they fit."""
        shape = _length(block.part), _length(entries)
        values = self._buffer("values", shape)
        first, tokens = blocks[0].part.start, blocks[-1].part.stop - blocks[0].part.start
        start = entries.start * tokens + (block.part.start - first) * shape[1]
        if self.kept is None or start + values.numel() > len(self.kept):
            self.products.compute(block, values)
            return values
        kept = self.kept[start : start + values.numel()].view(shape)
        if forward:
            self.products.compute(block, values)
            kept.copy_(values)
            return values
        return values.copy_(kept)

    @functools.cached_property
    def _class_total(self) -> Tensor | float:
        classes = self.problem.class_weight
        if classes is None:
            return float(self.problem.vocab)
        return torch.stack([part.to(self.dtype).sum() for part in classes.split(1 << 18)]).sum()

    def new_stats(self, wanted: Wanted) -> Stats:
        labels = self.problem.labels
        needed = (True, True, wanted.smooth, wanted.entropy)
        floats = [torch.zeros_like(labels, dtype=self.dtype) if each else None for each in needed]
        return Stats._make((*floats, torch.full_like(labels, -1) if wanted.argmax else None))

    def summarize(self, blocks: list[Block], wanted: Wanted, stats: Stats) -> list[Record]:
        sums = [Totals(block.labels, self.dtype, wanted) for block in blocks]
        for entries, classes in self._tiles():
            for block, totals in zip(blocks, sums, strict=True):
                logits = activate(self._products(blocks, block, entries, True), self.problem)
                needed = wanted.entropy or wanted.smooth
                spare = self._buffer("spare", (len(logits), _length(entries)), needed)
                totals.add(logits, entries, classes, spare)
        records = []
        for block, totals in zip(blocks, sums, strict=True):
            record = totals.finish(self.products.target_logits(block, totals))
            records.append(record)
            smooth = totals.smoothing(record) if wanted.smooth else None
            found = Stats(record.nll, record.logsumexp, smooth, record.entropy, totals.argmax)
            for everywhere, column in zip(stats, found, strict=True):
                if everywhere is not None and column is not None:
                    self.live.assign(everywhere, block.part, column[:, 0])
        return records

    def differentiate(
        self, blocks: list[Block], records: list[Record], given: Coefficients
    ) -> None:
        problem = self.problem
        class_total = 0.0 if given.smooth is None else self._class_total
        for block, record in zip(blocks, records, strict=True):
            own = (x if x is None else self.live.select(x, block.part)[:, None] for x in given)
            block.terms = TokenGradients(
                problem, block.labels, record, Coefficients(*own), class_total
            )
        for entries, classes in self._tiles():
            for block in blocks:
                shape = _length(block.part), _length(entries)
                slopes = self._buffer("slopes", shape) if problem.softcap else None
                logits = activate(self._products(blocks, block, entries, False), problem, slopes)
                targets = Targets(block.labels, entries)
                spare = self._buffer("spare", shape, given.entropy is not None)
                gradients = block.terms.differentiate(logits, targets, classes, spare)
                self.products.propagate(
                    block, gradients if slopes is None else gradients.mul_(slopes), targets
                )
            self.products.finish_tile(first_chunk=blocks[0].part.start == 0)
        for block in blocks:
            self.products.finish_block(block)


def _split_saved(problem: Problem, saved: Tensor) -> tuple[Tensor, Tensor]:
    """The records, one row a field, and the kept logits."""
    fields, tokens = len(Record._fields), problem.labels.numel()
    return saved[: fields * tokens].view(fields, tokens, 1), saved[
        plan.kept_start(tokens, fields) :
    ]


def _two_call_sweep(
    problem: Problem, wanted: Wanted, gradients: Gradients, kept: Tensor | None
) -> _Sweep:
    """Backward must cut kept logits as forward did, though it may want other statistics."""
    if kept is not None and len(kept) > 0:
        return _Sweep(problem, gradients, kept, plan.MOST_BUFFERS)
    return _Sweep(problem, gradients, None, _buffer_count(problem, wanted))


def forward(problem: Problem, wanted: Wanted, saved: Tensor | None) -> Stats:
    plan.check_budget(problem, _dtype(problem).itemsize)
    table, kept = (None, None) if saved is None else _split_saved(problem, saved)
    sweep = _two_call_sweep(problem, wanted, _NO_GRADIENTS, kept)
    stats = sweep.new_stats(wanted)
    if problem.live == 0:
        return stats
    blocks = sweep.blocks(slice(0, problem.live))
    for block, record in zip(blocks, sweep.summarize(blocks, wanted, stats), strict=True):
        if table is not None:
            table[:, block.part].copy_(torch.stack(record))
    return stats


def backward(
    problem: Problem, saved: Tensor, coefficients: Coefficients, gradients: Gradients
) -> None:
    table, kept = _split_saved(problem, saved)
    sweep = _two_call_sweep(
        problem, Wanted(entropy=coefficients.entropy is not None), gradients, kept
    )
    if problem.live > 0:
        blocks = sweep.blocks(slice(0, problem.live))
        records = [Record(*table[:, block.part].unbind()) for block in blocks]
        sweep.differentiate(blocks, records, coefficients)


def forward_backward(
    problem: Problem, wanted: Wanted, coefficients: Coefficients, gradients: Gradients
) -> Stats:
    dtype = _dtype(problem)
    plan.check_budget(problem, dtype.itemsize)
    # The head's gradients can be summed over chunks only if they are not 16-bit.
    narrow = any(gradient is not None and gradient.itemsize == 2 for gradient in gradients[1:])
    chunk = (None if narrow else plan.choose_chunk(problem, dtype.itemsize)) or problem.live
    logits = 0 if problem.linear_weight is None else chunk * problem.vocab
    length = plan.kept_length(logits, dtype.itemsize, problem.memory_budget, problem.input.device)
    kept = memory.scratch(length, dtype, problem.input.device)
    sweep = _Sweep(problem, gradients, kept, _buffer_count(problem, wanted))
    stats = sweep.new_stats(wanted)
    for part in _slices(0, problem.live, max(chunk, 1)):
        blocks = sweep.blocks(part)
        sweep.differentiate(blocks, sweep.summarize(blocks, wanted, stats), coefficients)
    return stats
