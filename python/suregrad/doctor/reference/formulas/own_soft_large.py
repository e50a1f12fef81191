"""What a large call with soft targets needs of every token. `own_large.py` has the method."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from suregrad.doctor import host
from suregrad.doctor.host import Array
from suregrad.doctor.reference.formulas import own_large as large
from suregrad.doctor.reference.formulas.own_soft_blocks import Block, of_tokens, weighted_targets
from suregrad.doctor.reference.formulas.own_tokens import (
    LiveTokens,
    SampledTokens,
    largest,
)
from suregrad.losses import usage
from suregrad.losses.signatures import parse
from suregrad.losses.soft import operator
from suregrad.losses.soft.signatures import SoftTarget, teacher_of

# The step of a finite difference in beta, as a share of its distance from 0 or 1, and the relative
# error that is allowed for the result.
_BETA_STEP, _DIVERGENCE_DOUBT = 0.05, 2e-3


class EveryToken:
    """`head` and `target` are flat, and hold Values. Arrays have an element for each live token."""

    def __init__(self, call: large.LargeCall, head: Any, target: Any, labels: Array) -> None:
        self._call, self._head, self._target, self._labels = call, head, target, labels
        self._given = parse(SoftTarget, call.arguments)
        self.student = SampledTokens(head, labels, call, self._given[0])

    def losses_of_the_backend(self, **changes: Any) -> Array:
        head, target = self._given
        live = self.student.live
        with usage.unnoted():
            found = operator.compute(head, target._replace(**changes), self._call.on_device(live))
        return host.values(found.loss).reshape(-1)[live]

    def _slope_sums(self) -> Array:
        """The sum over the vocabulary of the loss's gradient with respect to each log p."""
        head, target, positions = self._head, self._target, self.student.positions
        if target.probabilities is not None:
            blocks = (positions[x] for x in large.token_blocks(len(positions), head.vocab))
            parts = (target.probabilities[x].value for x in blocks)
            weighted = (weighted_targets(x, self.student, target, head.vocab) for x in parts)
            return -np.concatenate([x.sum(1) for x in weighted])
        if target.teacher_input is None or target.kind == "kl":
            return np.full(len(positions), 0.0 if target.teacher_input is None else -1.0)
        losses, beta = self.losses_of_the_backend(), target.beta
        if target.kind == "reverse_kl":
            return losses
        # The slope of the loss in beta is KL(t || m) - KL(s || m), which gives the student's term.
        step = _BETA_STEP * min(beta, 1 - beta)
        above, below = (self.losses_of_the_backend(beta=beta + x) for x in (step, -step))
        own: Array = (1 - beta) * (losses - beta * (above - below) / (2 * step))
        return own

    def _logsumexp_of_teacher(self) -> tuple[Array | None, Any]:
        """And how far it may be off."""
        teacher, given = teacher_of(self._head, self._target), teacher_of(*self._given)
        if teacher is None or given is None:
            return None, 0.0
        tokens = SampledTokens(teacher, self._labels, self._call, given)
        logsumexp = tokens.stats(False, False).logsumexp
        return logsumexp, tokens.doubt(logsumexp)

    def head_gradients(self, ids: Array | None, given: Sequence[Any]) -> list[Any]:
        """Of the weight and the bias. `ids` and the coefficients have a row for every token."""
        student, head, positions = self.student, self._head, self.student.positions
        targets = np.zeros(1, np.int64) if ids is None else ids[student.live].clip(min=0)
        entries = large.sampled_entries(head, len(positions), targets)
        stats, slope_sums = student.stats(False, given[1] is not None), self._slope_sums()
        of_teacher, teacher_doubt = self._logsumexp_of_teacher()
        of_loss, of_entropy, of_ids = (0 if x is None else x[student.live] for x in given)
        totals = of_loss * slope_sums + of_entropy * stats.entropy
        sizes = np.abs(of_loss * slope_sums) + np.abs(of_entropy) * (1 + stats.entropy)
        if ids is not None:
            counted = np.where(ids[student.live] >= 0, of_ids, 0)
            totals, sizes = totals + counted.sum(1), sizes + np.abs(counted).sum(1)
        doubts = (sizes + np.abs(of_loss)) * student.doubt(stats.logsumexp)
        if of_teacher is not None:
            doubts += np.abs(of_loss) * teacher_doubt
            doubts += _DIVERGENCE_DOUBT * sizes * (self._target.kind != "kl")

        narrow = large.of_entries(head, entries)
        of_weight, of_bias = np.zeros((len(entries), head.input.shape[-1])), np.zeros(len(entries))
        variance, size, term = np.zeros(len(entries)), 0.0, 0.0
        for part in large.token_blocks(len(positions), max(head.input.shape[-1], len(entries))):
            at = positions[part]
            own_ids = None if ids is None else large.places_among(entries, ids[at], -1)
            own = of_tokens(narrow, self._target, at, entries)
            normalisers = stats.logsumexp[part], large.taken(of_teacher, part)
            block = Block(*own, own_ids, head.vocab, normalisers)
            loss, entropy, logprobs = (0 if x is None else x[at] for x in given)
            of_z = block.rows.gradient(loss, entropy, logprobs, totals[part]) * block.slope
            of_weight += of_z.T @ block.tokens.hidden
            of_bias += of_z.sum(0)
            variance += np.square(block.rows.likelier * block.slope * doubts[part, None]).sum(0)
            size, term = max(size, largest(block.tokens.hidden)), max(term, largest(of_z))
        return _judged(student, entries, of_weight, of_bias, np.sqrt(variance.max()), size, term)


def _judged(
    tokens: LiveTokens, entries: Array, of_weight: Array, of_bias: Array, *bounds: float
) -> list[Any]:
    doubt, size, term = bounds
    weight = tokens.with_tolerance(of_weight, term * size).loosened(doubt * size)
    bias = tokens.with_tolerance(of_bias, term).loosened(doubt)
    return [large.Rows(entries, weight), large.of_every_entry(entries, bias, tokens.head.vocab)]
