"""A prediction depends on a token, a sample or a document that it must not see.

Observes:  which predictions change when the tape is played back with a few inputs disturbed (see
           shared/probes.py), and which input tokens the labels are.
Concludes: `information_leak`, if a row can read its own label or what follows it, another sample,
           or an earlier document of a row whose position ids restart.
Excuses:   later tokens, unless the labels are the inputs moved along; rows that are not scored,
           as a prefix is; statistics over the batch; losses that compare samples, and mixup.
"""

from collections import Counter
from collections.abc import Hashable

import numpy as np
from torch import nn

from suregrad.doctor.checks import Check, Review
from suregrad.doctor.checks.shared import alignment, findings, probes, scores
from suregrad.doctor.checks.shared.alignment import Source
from suregrad.doctor.checks.shared.influence import CERTAIN, NOTICED, Influence
from suregrad.doctor.checks.shared.probes import Probe
from suregrad.doctor.checks.shared.scores import Score
from suregrad.doctor.reference.rules import Unverifiable
from suregrad.doctor.report import ERROR, WARNING, Finding
from suregrad.doctor.trace.record import Trace
from suregrad.doctor.trace.tape import BackwardPass, Entry

_KIND = "information_leak"
_SHUFFLES = ("index", "index_select", "roll", "flip", "gather", "index_add", "scatter_add")
_FUTURE_FIX = (
    "Make this part causal. A float mask is added to the scores, so it needs -inf where attention "
    "is forbidden and 0 elsewhere. Split heads with view(B, T, H, -1).transpose(1, 2), and pad "
    "convolutions on the left only."
)
_SAMPLE_FIX = (
    "Check which dimension is the batch here. nn.LSTM, nn.TransformerEncoderLayer and the like "
    "need batch_first=True for [batch, time, features], and view cannot stand in for transpose."
)
_DOCUMENT_FIX = (
    "Give attention a mask that is causal within each document and closed between them, or use an "
    "attention implementation that reads the boundaries from the position ids."
)


def _finding(
    trace: Trace, where: Entry | None, score: Score, severity: str, message: str, fix: str
) -> Finding:
    if where is not None:
        message += f" It first shows in the result of {where.op}."
    return findings.at(trace, where or score.entry, _KIND, severity, message, fix)


def _is_meant(backward: BackwardPass, where: Entry | None) -> bool:
    """Whether samples meet only in the loss, as in a contrastive one, or are shuffled by index."""
    if where is None or where.name in _SHUFFLES:
        return True
    in_layer = any(isinstance(x, nn.RNNBase | nn.RNNCellBase) for x in where.place.modules)
    return not in_layer and where in scores.loss_arithmetic(backward)


def _among_tokens(trace: Trace, backward: BackwardPass, probe: Probe) -> Finding | None:
    first, disturbed = probe.aligned, probe.window(probe.start, probe.end)
    score, length = first.score, first.tokens.shape[1]

    def severity(change: float) -> str:
        return ERROR if change > CERTAIN and first.source.is_text else WARNING

    is_next_token = probe.offset is None or probe.offset >= 1
    if probe.in_other_samples > NOTICED:
        where = probe.influence.first_leak(disturbed, ~probe.window(0, length))
        if where is None or not _is_meant(backward, where):
            message = (
                f"Samples of the batch see each other: changing tokens of sample {probe.sample} "
                "changes the predictions for other samples."
            )
            level = severity(probe.in_other_samples) if is_next_token else WARNING
            return _finding(trace, where, score, level, message, _SAMPLE_FIX)
    if probe.in_earlier_rows:
        message = (
            f"The model can read the token that it must predict: changing the input from position "
            f"{probe.start} on changes the prediction for the token at position "
            f"{probe.start + (probe.lag or 0)}. The loss will fall, and generation will not work."
        )
        where = probe.influence.first_leak(disturbed, probe.window(0, probe.start))
        return _finding(trace, where, score, severity(probe.in_earlier_rows), message, _FUTURE_FIX)
    if probe.in_later_documents > NOTICED:
        message = (
            f"Packed documents see each other: the position ids of sample {probe.sample} restart "
            f"at position {probe.end}, but the predictions after it depend on the tokens before."
        )
        where = probe.influence.first_leak(disturbed, probe.window(probe.end, length))
        return _finding(trace, where, score, WARNING, message, _DOCUMENT_FIX)
    return None


def _has_row_for_each_sample(source: Source, score: Score) -> bool:
    first, second = source.grid
    if first == 1 or (second == 1 and len(source.layout.shape) == 3):
        return False  # there may be only one sample
    return score.rows in (first, first * second) or score.prediction.shape[0] == first


def _among_samples(
    trace: Trace, backward: BackwardPass, source: Source, score: Score
) -> Finding | None:
    """The labels do not show which dimension is the batch, so either may keep samples apart."""
    (first, second), played = source.grid, Influence(source, [score], trace.progress)
    rows, columns = np.indices(source.grid)
    if (played.changes(rows == 0)[0] > NOTICED).mean() <= 1 / first:
        return None
    message = "Samples of the batch see each other: changing one changes the others' predictions."
    if len(source.layout.shape) == 3:
        try:
            is_apart = (played.changes(columns == second - 1)[0] > NOTICED).mean() <= 1 / second
        except Unverifiable:
            is_apart = False
        is_packed = source.layout.stride[0] >= source.layout.stride[1]
        if is_apart and not (score.rows == first * second and first < second and is_packed):
            return None  # it is [time, batch, features]
        if is_apart:
            message = (
                f"The input has shape {list(source.layout.shape)}, and the model mixes along its "
                "first dimension alone. If that is the batch, its samples see each other."
            )
    where = played.first_leak(rows == 0, rows != 0)
    if _is_meant(backward, where):
        return None
    return _finding(trace, where, score, WARNING, message, _SAMPLE_FIX)


class InformationLeak(Check):
    order = 42
    subject = "which inputs each prediction sees"

    def __init__(self) -> None:
        self._tests: Counter[Hashable] = Counter()
        self._finding: Finding | None = None
        self._unchecked: str | None = None
        self._verified = 0

    def after_pass(self, trace: Trace, backward: BackwardPass) -> None:
        if self._finding or trace.has_numeric_error or not backward.is_due(self._tests):
            return
        self._tests[backward.kind] += 1
        sources, found = alignment.sources(backward), scores.scores(backward)
        try:
            if probed := probes.probes(backward, trace.progress):
                leaks = (_among_tokens(trace, backward, probe) for probe in probed)
                self._finding = next(filter(None, leaks), None)
            elif sources and found and _has_row_for_each_sample(sources[0], found[0]):
                self._finding = _among_samples(trace, backward, sources[0], found[0])
        except Unverifiable as reason:
            self._unchecked = str(reason)
        else:
            self._verified += 1

    def conclude(self, review: Review) -> None:
        if review.root is None and self._finding is not None:
            review.report.findings.append(self._finding)
        elif review.root is None and self._unchecked and not self._verified:
            review.report.unchecked.append(f"{self.subject}: {self._unchecked}")
