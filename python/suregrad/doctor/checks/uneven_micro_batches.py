"""Micro-batches with different numbers of labels each contribute their own mean.

Observes:  the weight of each label in the loss, in each backward pass of one optimizer step.
Concludes: a `bad_accumulation` warning, if the passes weigh the same in total though they have
           different numbers of labels, so that a label's weight depends on its micro-batch.
Excuses:   labels that are weighted one by one, as by advantages; passes over different losses.
"""

from collections import defaultdict
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np
from torch.optim import Optimizer

from suregrad.doctor.checks import Check, Review
from suregrad.doctor.checks.shared import findings, scores
from suregrad.doctor.report import WARNING, Finding
from suregrad.doctor.trace.record import Trace
from suregrad.doctor.trace.tape import BackwardPass, Entry

_NOTICED = 1.2  # the ratio of two labels' weights
_FIX = (
    "Sum each micro-batch's losses, and divide by the number of labels in the whole step. "
    "suregrad.global_divisor counts them. In the transformers Trainer, use num_items_in_batch."
)


class _MicroBatch(NamedTuple):
    labels: int
    total: float  # of their weights
    entry: Entry


class UnevenMicroBatches(Check):
    order = 49
    subject = "the weights of micro-batches"

    def __init__(self) -> None:
        self._seen: defaultdict[Hashable, list[_MicroBatch]] = defaultdict(list)  # by loss
        self._finding: Finding | None = None

    def after_pass(self, trace: Trace, backward: BackwardPass) -> None:
        for score in scores.scores(backward):
            weights = np.zeros(0) if score.weights is None else score.weights[score.counts]
            if len(weights) and weights.min() > 0.99 * weights.max() > 0:
                found = _MicroBatch(len(weights), float(weights.sum()), score.entry)
                self._seen[backward.place.lines, score.entry.place.lines].append(found)

    def on_overflow(self, trace: Trace) -> None:
        self._seen.clear()

    def before_optimizer_step(self, trace: Trace, optimizer: Optimizer) -> None:
        for batches in self._seen.values():
            counts, totals = [x.labels for x in batches], [x.total for x in batches]
            ratio = max(counts) / min(counts)
            if ratio > _NOTICED and max(totals) < 1.001 * min(totals):
                message = (
                    f"Micro-batches of {min(counts):,} and {max(counts):,} labels each contribute "
                    f"their own mean. A label of the smaller weighs {ratio:.3g} times as much, so "
                    "the result differs from that of one large batch."
                )
                self._finding = self._finding or findings.at(
                    trace, batches[0].entry, "bad_accumulation", WARNING, message, _FIX
                )
        self._seen.clear()

    def conclude(self, review: Review) -> None:
        review.report.findings += [self._finding] if self._finding else []
