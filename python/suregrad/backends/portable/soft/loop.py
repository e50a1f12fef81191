"""The loops over a chunk of whole rows of logits.

1. `fill` computes the rows, the student's and the teacher's.
2. `summarize` finds each row's top entry, then its normaliser, then its loss.
3. `differentiate` goes through the vocabulary once more, and recomputes the rows that it lacks.
"""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from suregrad.backends.planner.tiling import even_share, slices, tile_entries
from suregrad.backends.portable.soft.passes import Logits, RowStats, SoftPasses, Terms, shifted
from suregrad.backends.portable.soft.products import GradientWriter, HeadReader, Tokens
from suregrad.backends.portable.softmax import Activation
from suregrad.backends.soft import SoftCoefficients, SoftGradients, SoftProblem, SoftStats


def _within(part: slice, outer: slice) -> slice:
    return slice(part.start - outer.start, part.stop - outer.start)


def _cut(tile: Logits, entries: slice) -> Logits:
    return tile._replace(values=tile.values[:, entries], top=tile.top - entries.start)


class RowLoop:
    """A `part` or a `chunk` is a slice of the computed tokens. `rows` is [heads, tokens, vocab]."""

    def __init__(self, passes: type[SoftPasses], problem: SoftProblem) -> None:
        self._problem, self._plan, self._passes = problem, problem.plan, passes(problem)
        self.tokens = Tokens(problem)
        heads = zip((problem.head, problem.teacher), self._plan.operand_dtypes, strict=False)
        self._readers = [HeadReader(x, self.tokens, self._plan, dtype) for x, dtype in heads if x]
        self._entries = tile_entries(problem.head.vocab, self._plan.width)

    def _blocks(self, start: int, stop: int) -> list[slice]:
        return slices(start, stop, even_share(max(stop - start, 1), self._plan.block))

    def _column(self, values: Tensor, part: slice) -> Tensor:
        chosen = self.tokens.select(values, part).to(self._plan.dtype)
        return self.tokens.masked(chosen.reshape(len(chosen), -1), part)

    def _targets(self, part: slice, entries: slice) -> Tensor:
        """A tile of the probabilities, smoothed and times the class weights."""
        problem, dtype = self._problem, self._plan.dtype
        assert problem.probabilities is not None
        given = self.tokens.read(problem.probabilities, part, entries)
        return self._weighted(self.tokens.masked(given, part).to(dtype), entries)

    def _weighted(self, given: Tensor, entries: slice | Tensor) -> Tensor:
        head, smoothing = self._problem.head, self._problem.label_smoothing
        if smoothing:
            given = given * (1 - smoothing) + smoothing / head.vocab
        return given if head.class_weight is None else given * head.class_weight[entries].to(given)

    # ---- Forward ---------------------------------------------------------------------------------

    def fill(self, chunk: slice, rows: Tensor) -> None:
        for reader, own in zip(self._readers, rows, strict=True):
            for entries in self._entries:
                for part in self._blocks(chunk.start, chunk.stop):
                    reader.fill(part, entries, own[_within(part, chunk), entries])

    def summarize(self, chunk: slice, rows: Tensor, stats: SoftStats) -> RowStats:
        """Fills in the chunk's `stats`."""
        blocks = self._blocks(chunk.start, chunk.stop)
        found = [self._summarize(x, rows[:, _within(x, chunk)], stats) for x in blocks]
        return RowStats._make(map(torch.cat, zip(*found, strict=True)))

    def _summed(self, of_tile: Callable[[slice], Tensor]) -> Tensor:
        return torch.stack([of_tile(entries) for entries in self._entries]).sum(0)

    def _normalized(self, reader: HeadReader, part: slice, rows: Tensor) -> tuple[Logits, Tensor]:
        """Whole rows with their top entry and normaliser, and their `SoftPasses.moments`."""
        largest, top = rows.max(1, keepdim=True)
        if reader.head.linear_weight is not None:
            # A huge logit is left as it is: the others, as inexact, might exceed it by far.
            largest = torch.where(largest.abs() < 1e4, reader.precise(part, top), largest)
        largest = Activation(1.0, reader.head.softcap).apply(largest)
        whole = Logits(rows, reader.head.softcap, top, largest, largest)
        moments = self._summed(lambda entries: self._passes.moments(_cut(whole, entries)))
        # A row whose largest logit is not finite has no softmax.
        return whole._replace(log_sum=moments[0].log1p() + (largest - largest)), moments

    def _summarize(self, part: slice, rows: Tensor, stats: SoftStats) -> RowStats:
        problem = self._problem
        student, (sum_exp, moment, squares, sum_x) = self._normalized(
            self._readers[0], part, rows[0]
        )
        teacher, log_sum = student, student.log_sum
        loss = others = total = torch.zeros_like(log_sum)
        if problem.teacher is not None:
            teacher, _ = self._normalized(self._readers[1], part, rows[1])
            loss, total = self._divergence(student, teacher)
        elif problem.probabilities is not None:
            loss, others, total = self._cross_entropy(student, part)
        if problem.z_loss:
            loss = loss + problem.z_loss * (student.max + log_sum).square()
        entropy = log_sum - moment / (1 + sum_exp)
        found = {
            "loss": loss,
            "entropy": entropy,
            "mean_logit": student.max + sum_x / problem.head.vocab,
            "log_sum_squares": squares.log1p() - 2 * log_sum,
        }
        for name, column in found.items():
            self.tokens.assign(getattr(stats, name), part, self.tokens.masked(column, part)[:, 0])
        self.tokens.assign(stats.argmax, part, self.tokens.masked(student.top, part, -1)[:, 0])
        if stats.logprobs.numel():
            self._gather(student, part, stats)
        return RowStats(*student[2:], *teacher[2:], entropy, others, total)

    def _divergence(self, student: Logits, teacher: Logits) -> tuple[Tensor, Tensor]:
        """The loss, and the student's own term of it."""
        of_teacher, of_student = self._summed(
            lambda entries: self._passes.divergence(_cut(student, entries), _cut(teacher, entries))
        )
        if self._problem.kind != "jsd":
            return of_teacher + of_student, of_student  # one of the two is 0
        return torch.lerp(of_student, of_teacher, self._problem.beta), of_student

    def _cross_entropy(self, student: Logits, part: slice) -> tuple[Tensor, Tensor, Tensor]:
        """The loss, and the sums of the targets: of all entries but the top one, and of all."""
        at_top = torch.zeros_like(student.max)

        def of_tile(entries: slice) -> Tensor:
            tile, targets = _cut(student, entries), self._targets(part, entries)
            column = tile.top.clamp(0, targets.shape[1] - 1)
            at_top.copy_(torch.where(column == tile.top, targets.gather(1, column), at_top))
            return self._passes.cross_entropy(tile, targets)

        weighted, others = self._summed(of_tile)
        return (others + at_top) * student.log_sum - weighted, others, others + at_top

    def _gather(self, student: Logits, part: slice, stats: SoftStats) -> None:
        if self._problem.ids is not None:
            ids = self.tokens.select(self._problem.ids, part)
        else:
            ids = student.values.topk(stats.top_ids.shape[1]).indices
            self.tokens.assign(stats.top_ids, part, self.tokens.masked(ids, part, -1))
        z = Activation(1.0, student.softcap).apply(student.values.gather(1, ids.clamp(min=0)))
        # The top logit was computed again, more precisely. No other may now come out above it.
        x = z.sub_(student.max).clamp_(max=0).masked_fill_(ids == student.top, 0)
        logprobs = x.sub_(student.log_sum).masked_fill_(ids < 0, 0)
        self.tokens.assign(stats.logprobs, part, self.tokens.masked(logprobs, part))

    # ---- Backward --------------------------------------------------------------------------------

    def _sparse(self, part: slice, given: SoftCoefficients) -> tuple[Tensor, Tensor]:
        """The ids and their coefficients, [tokens, K] each."""
        assert self._problem.ids is not None
        assert given.logprobs is not None
        ids = self.tokens.select(self._problem.ids, part)
        return ids, self._column(given.logprobs, part).masked_fill(ids < 0, 0)

    def _terms(self, part: slice, saved: RowStats, given: SoftCoefficients) -> tuple[Terms, Tensor]:
        """And the sum of each row's gradients, before the softcap."""
        problem, zeros = self._problem, torch.zeros_like(saved.max)
        of_loss, of_entropy = (
            zeros if x is None else self._column(x, part) for x in (given.loss, given.entropy)
        )
        # The gradient is `total` times the softmax, less `others` and `at_top` where they belong.
        total = others = zeros
        if problem.probabilities is not None:
            total, others = of_loss * saved.total, of_loss * saved.others
        if given.logprobs is not None:
            ids, weights = self._sparse(part, given)
            total = -weights.sum(1, keepdim=True)
            others = -weights.masked_fill(ids == saved.top, 0).sum(1, keepdim=True)
        of_logsumexp = 2 * problem.z_loss * of_loss * (saved.max + saved.log_sum)
        top = (-saved.log_sum).exp()
        shared = of_logsumexp - of_entropy * (saved.entropy - saved.log_sum)
        top_value = total * (-saved.log_sum).expm1() + others + shared * top
        scale = self._readers[0].scale(part).scale
        if given.logprobs is not None:
            of_loss = -torch.ones_like(zeros)  # the ids' coefficients stand in for the targets
        values = (total + shared) * top, -of_entropy * top, top_value, of_loss
        return Terms._make([*(x * scale for x in values), saved.total]), of_logsumexp * scale

    def _gradient_targets(
        self, part: slice, entries: slice, given: SoftCoefficients
    ) -> Tensor | None:
        if self._problem.probabilities is not None:
            return self._targets(part, entries)
        if given.logprobs is None:
            return None
        (ids, weights), width = self._sparse(part, given), entries.stop - entries.start
        columns = (ids - entries.start).clamp_(0, width - 1)
        weights = weights.masked_fill(columns + entries.start != ids, 0)
        return weights.new_zeros(len(ids), width).scatter_add_(1, columns, weights)

    def _tiles(
        self, part: slice, entries: slice, saved: RowStats, kept: Tensor | None
    ) -> list[Logits]:
        """The student's and the teacher's. `kept` holds the part's rows, if it has any."""
        tiles = []
        for side, reader in enumerate(self._readers):
            top, largest, log_sum = saved[3 * side : 3 * side + 3]
            if kept is None:
                empty = largest.new_empty(len(top), entries.stop - entries.start)
                values = reader.fill(part, entries, empty)
            else:
                values = kept[side, :, entries]
            tiles.append(Logits(values, reader.head.softcap, top - entries.start, largest, log_sum))
        return tiles

    def _write_target_gradient(
        self, part: slice, entries: slice, tile: Logits, of_loss: Tensor, out: Tensor
    ) -> None:
        head, factor = self._problem.head, self._problem.label_smoothing - 1
        values = shifted(tile).sub_(tile.log_sum).mul_(self._column(of_loss, part) * factor)
        if head.class_weight is not None:
            values.mul_(head.class_weight[entries].to(values))
        self.tokens.write(out, part, values, entries)

    def differentiate(
        self,
        chunk: slice,
        rows: Tensor,
        saved: RowStats,
        given: SoftCoefficients,
        out: SoftGradients,
    ) -> None:
        """Adds the chunk's part to the gradients. `rows` holds those of its first tokens."""
        split = chunk.start + rows.shape[1]
        blocks = self._blocks(chunk.start, split) + self._blocks(split, chunk.stop)
        own: Sequence[RowStats] = [
            RowStats._make(x[_within(part, chunk)] for x in saved) for part in blocks
        ]
        terms_of = functools.partial(self._terms, given=given)
        terms, totals = zip(*map(terms_of, blocks, own), strict=True)
        writer = GradientWriter(self._readers[0], out, chunk, self._plan.centred)
        for entries in self._entries:
            writer.start_entries(entries)
            for part, stats, block_terms in zip(blocks, own, terms, strict=True):
                kept = rows[:, _within(part, chunk)] if part.stop <= split else None
                student, *teacher = self._tiles(part, entries, stats, kept)
                if out.probabilities is not None and given.loss is not None:
                    self._write_target_gradient(
                        part, entries, student, given.loss, out.probabilities
                    )
                targets = self._gradient_targets(part, entries, given)
                tile = self._passes.gradient(
                    student, block_terms, targets, next(iter(teacher), None)
                )
                writer.add(part, self.tokens.masked(tile, part))
            writer.finish_entries()
        writer.finish(torch.cat(totals) if self._problem.z_loss else None)
