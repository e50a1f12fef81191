"""The loops over a chunk's tiles: one pass for the statistics, and one for the gradients.

Both go through the vocabulary in the outer loop and through the chunk's blocks in the inner one, so
that each row of the head is read, and each row of its gradient written, once a chunk.
"""

import contextlib
import functools
from collections.abc import Iterator

import torch
from torch import Tensor

from suregrad.backends.interface import Coefficients, Gradients, Problem, Stats, Wanted
from suregrad.backends.planner.schedule import EXPONENTIALS, INPUT_SUMS, LOGITS
from suregrad.backends.planner.tiling import even_share, slices, tile_entries
from suregrad.backends.portable import gradients as token_gradients
from suregrad.backends.portable.block import Block, Source
from suregrad.backends.portable.head import LinearHead
from suregrad.backends.portable.kept import KeptTiles
from suregrad.backends.portable.logits import GivenLogits
from suregrad.backends.portable.rows import LiveTokens
from suregrad.backends.portable.softmax import RunningStats, SavedStats, headroom
from suregrad.backends.portable.tiles import Scratch, Tile, TilePasses


class TileLoop:
    def __init__(
        self, passes: type[TilePasses], problem: Problem, gradients: Gradients, kept: Tensor
    ) -> None:
        """`kept` is the flat buffer for the logits or exponentials that the plan keeps."""
        assert problem.tiling is not None
        self._problem, self._tiling, self._kept_buffer = problem, problem.tiling, kept
        self._dtype = torch.promote_types(problem.head.input.dtype, torch.float32)
        self._live = LiveTokens(problem.labels, self._tiling.tokens)
        self._scratch = Scratch(problem.head.input, self._tiling.block * self._tiling.width)
        self._passes = passes(problem, self._scratch)
        self._source: Source
        if problem.head.linear_weight is None:
            self._gradient_dtype = problem.head.input.dtype
            self._source = GivenLogits(
                problem, self._live, gradients.input, self._scratch, passes.reads_in_place
            )
        else:
            self._gradient_dtype = problem.operand_dtype
            self._source = self._head = LinearHead(problem, self._live, gradients, self._scratch)
        self._blocks: list[Block] = []

    def chunks(self) -> Iterator[list[Block]]:
        """Makes each chunk the current one in turn, and gives its blocks."""
        for chunk in slices(0, self._tiling.tokens, self._tiling.chunk):
            step = even_share(chunk.stop - chunk.start, self._tiling.block)
            self._blocks = [self._new_block(x) for x in slices(chunk.start, chunk.stop, step)]
            self._kept = KeptTiles(self._kept_buffer, self._tiling, self._problem.head.vocab, chunk)
            yield self._blocks

    def _new_block(self, part: slice) -> Block:
        labels, ignored = self._live.select(self._problem.labels, part), None
        if self._problem.live != self._tiling.tokens:
            labels, ignored = labels.clamp(min=0), (labels < 0)[:, None]
        block = Block(
            part,
            labels,
            ignored,
            self._live.activation(self._problem.head, part, ignored, self._dtype),
        )
        self._source.start_block(block)
        return block

    def _entries(self) -> Iterator[slice]:
        """Makes each run of the vocabulary's entries the current one in turn."""
        classes = self._problem.head.class_weight
        for entries in tile_entries(self._problem.head.vocab, self._tiling.width):
            self._bias = self._source.start_entries(entries)
            self._classes = None if classes is None else classes[entries].to(self._dtype)
            yield entries
        self._source.start_entries(slice(0, 0))
        self._scratch.release()

    def _tile(self, block: Block, entries: slice, values: Tensor) -> Tile:
        labels = block.labels
        if self._passes.reads_in_place and self._problem.head.linear_weight is None:
            labels = self._problem.labels[block.part]  # so that ignored rows are skipped
        return Tile(values, labels, entries, self._bias, self._classes, block.activation)

    def _new_tile(self, block: Block, entries: slice) -> Tile:
        return self._tile(block, entries, self._source.tile_values(block, None))

    def _tile_of_kept_logits(self, block: Block, entries: slice, logits: Tensor) -> Tile:
        if not self._passes.reads_in_place:
            logits = self._scratch.take("values", logits.shape, logits.dtype).copy_(logits)
        return self._tile(block, entries, logits)

    # ---- Statistics ------------------------------------------------------------------------------

    def new_stats(self, wanted: Wanted) -> Stats:
        labels = self._problem.labels
        needed = (True, True, wanted.smooth, wanted.entropy)
        floats = [torch.zeros_like(labels, dtype=self._dtype) if each else None for each in needed]
        return Stats._make((*floats, torch.full_like(labels, -1) if wanted.argmax else None))

    def summarize(self, wanted: Wanted, stats: Stats) -> list[SavedStats]:
        """Fills in the chunk's `stats`, keeps what the plan says, and returns its saved_stats."""
        running = {block: self._new_running(block, wanted) for block in self._blocks}
        shrinks: dict[Block, list[tuple[Tensor, Tensor]]] = {block: [] for block in self._blocks}
        for entries in self._entries():
            for block in self._blocks:
                self._summarize_tile(block, entries, running[block], shrinks[block])
        if self._tiling.kept == EXPONENTIALS:
            for block in self._blocks:
                self._share_one_reference(running[block], shrinks[block])
        return [self._finish_stats(block, running[block], stats) for block in self._blocks]

    def _new_running(self, block: Block, wanted: Wanted) -> RunningStats:
        running = RunningStats(block.labels, self._dtype, wanted)
        # float16's narrow range needs a reference near the maximum, which the first tile sets.
        if (
            self._tiling.kept in (EXPONENTIALS, INPUT_SUMS)
            and self._gradient_dtype != torch.float16
        ):
            label = block.activation.apply(self._head.precise_label_product(block).clone())
            running.reference.copy_(label.clamp_(min=torch.finfo(self._dtype).min))
        return running

    def _summarize_tile(
        self,
        block: Block,
        entries: slice,
        running: RunningStats,
        shrinks: list[tuple[Tensor, Tensor]],
    ) -> None:
        kept = self._kept.tile(block, entries)
        if self._tiling.kept == INPUT_SUMS:
            values, shrink = self._passes.exponentiate(
                self._new_tile(block, entries), running, None
            )
            if block.input_sums is not None:
                self._passes.scale_rows(block.input_sums, shrink)
            self._head.add_to_input_sums(block, values)
        elif kept is None:
            self._passes.summarize(self._new_tile(block, entries), running)
        elif self._tiling.kept == LOGITS:
            logits = self._source.tile_values(block, kept)
            self._passes.summarize(self._tile_of_kept_logits(block, entries, logits), running)
        else:
            shrinks.append(self._passes.exponentiate(self._new_tile(block, entries), running, kept))

    def _share_one_reference(
        self, running: RunningStats, shrinks: list[tuple[Tensor, Tensor]]
    ) -> None:
        """Each kept tile is multiplied by the shrinks of all tiles after it. Nearly all are 1."""
        factor = None
        if self._tiling.kept_entries < self._problem.head.vocab:
            factor = running.move_reference(headroom(self._gradient_dtype))
        for exponentials, shrink in reversed(shrinks):
            if factor is not None:
                self._passes.scale_rows(exponentials, factor)
            factor = shrink if factor is None else factor * shrink

    def _finish_stats(self, block: Block, running: RunningStats, stats: Stats) -> SavedStats:
        saved = running.finish(self._source.label_product(block, running), block.activation)
        smooth = running.smoothing(saved) if running.wanted.smooth else None
        found = Stats(saved.nll, saved.logsumexp, smooth, saved.entropy, running.argmax)
        for everywhere, column, fill in zip(stats, found, (0, 0, 0, 0, -1), strict=True):
            if everywhere is not None and column is not None:
                self._live.assign(everywhere, block.part, block.masked(column, fill)[:, 0])
        return saved

    # ---- Gradients -------------------------------------------------------------------------------

    def differentiate(self, saved_stats: list[SavedStats], given: Coefficients) -> None:
        """Writes the chunk's part of the gradients."""
        for block, saved in zip(self._blocks, saved_stats, strict=True):
            self._start_gradients(block, saved, given)
        if self._tiling.kept != INPUT_SUMS:
            with contextlib.ExitStack() as stack:
                if self._tiling.kept == EXPONENTIALS:
                    stack.enter_context(self._kept.with_label_values(self._blocks))
                for entries in self._entries():
                    for block in self._blocks:
                        self._differentiate_tile(block, entries)
                    self._source.finish_entries()
        for block in self._blocks:
            self._source.finish_block(block)

    @functools.cached_property
    def _class_total(self) -> Tensor | float:
        classes = self._problem.head.class_weight
        if classes is None:
            return float(self._problem.head.vocab)
        return torch.stack([part.to(self._dtype).sum() for part in classes.split(1 << 18)]).sum()

    def _start_gradients(self, block: Block, saved: SavedStats, given: Coefficients) -> None:
        own = Coefficients._make(
            x if x is None else block.masked(self._live.select(x, block.part)[:, None])
            for x in given
        )
        operands = self._problem, block.labels, block.activation.scale, saved, own
        if self._tiling.kept not in (EXPONENTIALS, INPUT_SUMS):
            class_total = 0.0 if given.smooth is None else self._class_total
            block.gradients = token_gradients.from_logits(*operands, class_total)
            return
        for_head = self._tiling.kept == EXPONENTIALS
        block.gradients = token_gradients.from_exponentials(*operands, for_head=for_head)
        # The factor has made up for the rounding of the kept exponentials, so they count as exact.
        label_value = block.gradients.terms.label_value
        kept_label = label_value.masked_fill(~self._kept.holds_label(block), 0)
        block.exact = block.rounded = saved.rounded + kept_label

    def _differentiate_tile(self, block: Block, entries: slice) -> None:
        kept = self._kept.tile(block, entries)
        if kept is not None and self._tiling.kept == EXPONENTIALS:
            self._head.multiply_out(block, kept)
            return
        if kept is None:
            tile = self._new_tile(block, entries)
        else:
            tile = self._tile_of_kept_logits(block, entries, kept)
        place, terms = self._source.gradient_place(block), block.gradients.terms
        self._source.propagate(
            block, self._passes.differentiate(tile, terms, self._gradient_dtype, place)
        )
