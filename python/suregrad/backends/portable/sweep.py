"""The loops over chunks of tokens, tiles of the vocabulary, and blocks of a chunk."""

import functools
from collections.abc import Iterator

import torch
from torch import Tensor

from suregrad import memory
from suregrad.backends.interface import Coefficients, Gradients, Problem, Stats, Wanted
from suregrad.backends.portable import plan
from suregrad.backends.portable.cells import Cell, Cells, Scratch
from suregrad.backends.portable.products import Block, GivenLogits, LinearHead, Products
from suregrad.backends.portable.rows import LiveTokens
from suregrad.backends.portable.softmax import Record, TokenGradients

_NO_GRADIENTS = Gradients(None, None, None)


def _slices(start: int, stop: int, step: int) -> list[slice]:
    return [slice(first, min(first + step, stop)) for first in range(start, stop, step)]


def _length(part: slice) -> int:
    return int(part.stop - part.start)


def _dtype(problem: Problem) -> torch.dtype:
    return torch.promote_types(problem.input.dtype, torch.float32)


def _zero(*gradients: Tensor | None) -> None:
    for gradient in gradients:
        if gradient is not None:
            gradient.zero_()


class _Sweep:
    def __init__(
        self,
        kind: type[Cells],
        problem: Problem,
        gradients: Gradients,
        kept: Tensor | None,
        buffers: int,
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
            self.products = LinearHead(problem, self.live, gradients, self.dtype, kind.may_wait)
        self._scratch = Scratch(problem.input, self.cell.block * self.cell.tile)
        self._cells = kind(problem, self.products, self._scratch)
        if problem.live == 0:
            _zero(*gradients)
        elif problem.live < self.live.total:
            _zero(gradients.input)  # the rows of ignored tokens are never written

    def blocks(self, chunk: slice) -> list[Block]:
        step = plan.even_share(_length(chunk), self.cell.block)
        parts = _slices(chunk.start, chunk.stop, step)
        blocks = [Block(part, self.live.select(self.problem.labels, part)) for part in parts]
        for block in blocks:
            self.products.start_block(block)
        return blocks

    def _tiles(self, blocks: list[Block], forward: bool) -> Iterator[Iterator[Cell]]:
        """Each tile's cells, one for each block. A cell lasts until the next is taken."""
        classes = self.problem.class_weight
        for entries in _slices(0, self.problem.vocab, self.cell.tile):
            self.products.start_tile(entries)
            vectors = (
                self.products.bias(),
                None if classes is None else classes[entries].to(self.dtype),
            )
            yield (
                Cell(self._products(blocks, x, entries, forward), x, entries, *vectors)
                for x in blocks
            )

    def _products(self, blocks: list[Block], block: Block, entries: slice, forward: bool) -> Tensor:
        """Cells are kept one after another for as long as they fit."""
        shape = _length(block.part), _length(entries)
        first, tokens = blocks[0].part.start, blocks[-1].part.stop - blocks[0].part.start
        start = entries.start * tokens + (block.part.start - first) * shape[1]
        if self.kept is None or start + shape[0] * shape[1] > len(self.kept):
            self.products.compute(block, values := self._scratch.take("values", shape, self.dtype))
            return values
        kept = self.kept[start : start + shape[0] * shape[1]].view(shape)
        values = (
            self._scratch.take("values", shape, self.dtype) if self._cells.writes_products else kept
        )
        if forward:
            self.products.compute(block, values)
            if values is not kept:
                kept.copy_(values)
        elif values is not kept:
            values.copy_(kept)
        return values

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
        sums = [self._cells.new_totals(block.labels, self.dtype, wanted) for block in blocks]
        for cells in self._tiles(blocks, forward=True):
            for cell, totals in zip(cells, sums, strict=True):
                self._cells.summarize(cell, totals)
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
        for cells in self._tiles(blocks, forward=False):
            for cell in cells:
                self.products.propagate(cell.block, self._cells.differentiate(cell))
            self.products.finish_tile(first_chunk=blocks[0].part.start == 0)
        for block in blocks:
            self.products.finish_block(block)


def _split_saved(problem: Problem, saved: Tensor) -> tuple[Tensor, Tensor]:
    """The records, one row a field, and the kept logits."""
    fields, tokens = len(Record._fields), problem.labels.numel()
    records = saved[: fields * tokens].view(fields, tokens, 1)
    return records, saved[plan.kept_start(tokens, fields) :]


def _two_call_sweep(
    kind: type[Cells], problem: Problem, wanted: Wanted, gradients: Gradients, kept: Tensor | None
) -> _Sweep:
    """Backward must cut kept logits as forward did, though it may want other statistics."""
    if kept is not None and len(kept) > 0:
        return _Sweep(kind, problem, gradients, kept, kind.buffers(problem, None))
    return _Sweep(kind, problem, gradients, None, kind.buffers(problem, wanted))


def forward(kind: type[Cells], problem: Problem, wanted: Wanted, saved: Tensor | None) -> Stats:
    plan.check_budget(problem, _dtype(problem).itemsize)
    table, kept = (None, None) if saved is None else _split_saved(problem, saved)
    sweep = _two_call_sweep(kind, problem, wanted, _NO_GRADIENTS, kept)
    stats = sweep.new_stats(wanted)
    if problem.live == 0:
        return stats
    blocks = sweep.blocks(slice(0, problem.live))
    for block, record in zip(blocks, sweep.summarize(blocks, wanted, stats), strict=True):
        if table is not None:
            table[:, block.part].copy_(torch.stack(record))
    return stats


def backward(
    kind: type[Cells],
    problem: Problem,
    saved: Tensor,
    coefficients: Coefficients,
    gradients: Gradients,
) -> None:
    table, kept = _split_saved(problem, saved)
    sweep = _two_call_sweep(
        kind, problem, Wanted(entropy=coefficients.entropy is not None), gradients, kept
    )
    if problem.live > 0:
        blocks = sweep.blocks(slice(0, problem.live))
        records = [Record(*table[:, block.part].unbind()) for block in blocks]
        sweep.differentiate(blocks, records, coefficients)


def forward_backward(
    kind: type[Cells],
    problem: Problem,
    wanted: Wanted,
    coefficients: Coefficients,
    gradients: Gradients,
) -> Stats:
    dtype = _dtype(problem)
    plan.check_budget(problem, dtype.itemsize)
    # The head's gradients can be summed over chunks only if they are not 16-bit.
    narrow = any(gradient is not None and gradient.itemsize == 2 for gradient in gradients[1:])
    chunk = (None if narrow else plan.choose_chunk(problem, dtype.itemsize)) or problem.live
    logits = 0 if problem.linear_weight is None else chunk * problem.vocab
    length = plan.kept_length(logits, dtype.itemsize, problem.memory_budget, problem.input.device)
    kept = memory.scratch(length, dtype, problem.input.device)
    sweep = _Sweep(kind, problem, gradients, kept, kind.buffers(problem, wanted))
    stats = sweep.new_stats(wanted)
    for part in _slices(0, problem.live, max(chunk, 1)):
        blocks = sweep.blocks(part)
        sweep.differentiate(blocks, sweep.summarize(blocks, wanted, stats), coefficients)
    return stats
