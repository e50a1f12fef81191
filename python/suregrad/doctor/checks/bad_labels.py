"""The labels are shifted wrongly, or the wrong ones are scored.

Observes:  which input token each label is (see shared/alignment.py), which rows count in the loss,
           and which rows a disturbed token reaches (see shared/probes.py).
Concludes: `bad_labels`, if a causal model predicts the token that it was just given, or the one
           after the next; if padding is scored; if the end token is masked with the padding.
Excuses:   models that see both ways, as masked ones do; a further head that looks farther ahead.
"""

from collections import Counter
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np

from suregrad._core.text import counted
from suregrad.doctor.checks import Check, Review
from suregrad.doctor.checks.shared import alignment, findings, probes, scores
from suregrad.doctor.checks.shared.alignment import Alignment
from suregrad.doctor.checks.shared.influence import NOTICED
from suregrad.doctor.checks.shared.probes import Probe
from suregrad.doctor.host import Array
from suregrad.doctor.reference.rules import Unverifiable
from suregrad.doctor.report import ERROR, WARNING, Finding
from suregrad.doctor.trace.record import Trace
from suregrad.doctor.trace.tape import BackwardPass

_MIXERS = ("attention", "bmm", "convolution", "rnn", "lstm")  # operations that read other tokens
_SHIFT_ONCE = (
    "Shift exactly once, so that logits[:, t] is scored against input[:, t + 1]. Most causal "
    "models of transformers shift the labels themselves, and want them equal to the input ids. "
    "Decoders taken from an encoder-decoder, such as BartForCausalLM, want them shifted."
)
_PADDING_FIX = "Set the labels to -100 wherever the input is padding, or weigh those tokens by 0."
_END_FIX = (
    "Mask the labels by position (attention_mask == 0, or each sequence's length) and not by the "
    "pad id's value, or give padding an id of its own."
)

_APPEND_END = "Append the end token to each text, as many tokenizers do not."


class _Trouble(NamedTuple):
    severity: str
    message: str
    fix: str


# ---- The shift -----------------------------------------------------------------------------------


def _misplaced(offset: int, is_certain: bool) -> _Trouble:
    if offset > 1:
        what = f"the token {offset} places on, and not the next: the labels are shifted too far"
        what += ", as when both the collator and the model do it"
    elif offset == 0:
        what = "the token that it was just given: the labels are not shifted, so it learns to copy"
    else:
        what = "a token that it has already read: the labels are shifted the wrong way"
    return _Trouble(
        ERROR if is_certain else WARNING, f"Each position predicts {what}.", _SHIFT_ONCE
    )


def _shift(probe: Probe) -> _Trouble | None:
    aligned, lag = probe.aligned, probe.lag
    if lag is not None and lag > 1 and (probe.rows & (aligned.places == probe.start + 1)).any():
        # New heads on a frozen model may be meant to look ahead, and so may its adapters.
        mixers = [x for x in probe.influence.entries if any(y in x.name for y in _MIXERS)]
        if mixers and not any(x.has_gradient for x in mixers):
            return None
        return _misplaced(lag, is_certain=aligned.source.entry.has_gradient)
    if probe.offset is None or probe.offset > 0:
        return None
    changed = (aligned.samples == probe.sample) & (probe.changes > NOTICED)
    sees_ahead = aligned.places[changed].min() - probe.offset < probe.start
    return None if sees_ahead else _misplaced(probe.offset, _reads_back(probe))


def _reads_back(probe: Probe) -> bool:
    """Whether rows read earlier tokens, unlike those of a model that takes each token alone."""
    changes = probe.influence.changes(probe.window(probe.start - 1, probe.start))
    return any(np.count_nonzero(each > NOTICED) > 1 for each in changes)


def _shift_of_all(probed: list[Probe]) -> _Trouble | None:
    """One head that predicts the next token excuses the others, as do heads at several offsets."""
    if any(x.lag == 1 for x in probed) or len({x.aligned.shift for x in probed}) > 1:
        return None
    return next(filter(None, map(_shift, probed)), None)


def _shift_by_layout(aligned: list[Alignment]) -> _Trouble | None:
    """Without a playback, it is not known whether the model is causal, or shifts by itself."""
    shifts = {x.shift for x in aligned}
    is_sliced = any(len(x.samples) + 2 * len(x.tokens) <= x.tokens.size for x in aligned)
    return _misplaced(2, is_certain=False) if shifts == {2} and not is_sliced else None


# ---- Padding and the end token -------------------------------------------------------------------


class _Padding(NamedTuple):
    token: int
    leading: Array  # [batch, time]: in a run of that token at the start of its sample
    trailing: Array
    attended: Array | None  # according to a mask that the model was given

    @property
    def first(self) -> Array:
        """Of each trailing run. If the pad id is also the end id, this is the end token."""
        before = np.pad(self.trailing, ((0, 0), (1, 0)))[:, :-1]
        first: Array = self.trailing & ~before
        return first

    @property
    def lengths(self) -> Array:
        lengths: Array = np.maximum(self.leading.sum(1), self.trailing.sum(1))
        return lengths


def _padding(backward: BackwardPass, aligned: Alignment) -> _Padding:
    """The token with the longest runs at the samples' ends, which may not be padding at all."""
    tokens = aligned.tokens

    def runs_of(token: int) -> _Padding:
        leading = np.logical_and.accumulate(tokens == token, 1)
        trailing = np.logical_and.accumulate(tokens[:, ::-1] == token, 1)[:, ::-1]
        return _Padding(int(token), leading & leading[:, 1:2], trailing, None)

    edges = Counter([*tokens[:, -1], *tokens[tokens[:, 0] == tokens[:, 1], 0]]).most_common(4)
    found = max((runs_of(token) for token, _ in edges), key=lambda x: x.lengths.sum())
    padded = found.leading | found.trailing
    for array in alignment.batch_arrays(backward, aligned.source, aligned.time):
        for hidden in (array == 0, array == 1) if np.isin(array, (0, 1)).all() else ():
            if (
                hidden.any()
                and not (hidden & ~padded).any()
                and (padded & ~hidden).sum(1).max() < 2
            ):
                return found._replace(attended=~hidden)
    return found


def _configured(backward: BackwardPass, name: str) -> list[Any]:
    """The ids that a transformers config gives this name."""
    models = [call.module for call in backward.calls]
    modules = models + [child for model in models for child in model.children()]
    ids = [getattr(getattr(module, "config", None), name, None) for module in modules]
    return [x for each in ids for x in (each if isinstance(each, list) else [each])]


def _scored_places(aligned: Alignment) -> Array:
    """[batch, time]: the tokens that are scored as labels."""
    scored: Array = np.zeros(aligned.tokens.shape, bool)
    rows = aligned.score.counts & (aligned.samples >= 0)
    rows &= (aligned.places >= 0) & (aligned.places < scored.shape[1])
    scored[aligned.samples[rows], aligned.places[rows]] = True
    return scored


def _scored_padding(
    backward: BackwardPass, aligned: Alignment, padding: _Padding, is_next_token: bool
) -> _Trouble | None:
    entry, lengths = aligned.source.entry, padding.lengths
    padding_idx = entry.args[2:3] if entry.name == "embedding" else []
    is_declared = padding.token in padding_idx + _configured(backward, "pad_token_id")
    tokens, is_text = aligned.tokens, ~(padding.leading | padding.trailing)
    repeats = (tokens[:, 1:] == tokens[:, :-1])[is_text[:, 1:]]  # runs are no sign if text has them
    is_rare = (tokens[is_text] == padding.token).sum() <= lengths.sum() / 4
    is_rare &= 4 * repeats.sum() < repeats.size
    is_plain = is_next_token and is_rare and lengths.max() >= 4 and lengths.min() < lengths.max()
    scored = _scored_places(aligned) & (padding.leading | padding.trailing & ~padding.first)
    if scored.sum() < 2 or not (padding.attended is not None or is_declared or is_plain):
        return None
    message = (
        f"Padding is scored: {scored.sum():,} of the {aligned.score.counts.sum():,} labels that "
        f"count lie in the runs of id {padding.token} that fill the samples up. They make the loss "
        "look low, and dilute the gradient."
    )
    return _Trouble(WARNING, message, _PADDING_FIX)


def _runs_with_labels(aligned: Alignment, padding: _Padding) -> Array:
    """The length of each trailing run. A label past the last input may be a part of it."""
    lengths: Array = padding.trailing.sum(1)
    is_past = (aligned.places == aligned.tokens.shape[1]) & (aligned.score.labels == padding.token)
    lengths[aligned.samples[is_past]] += 1
    return lengths


def _unscored_end(backward: BackwardPass, aligned: Alignment, padding: _Padding) -> _Trouble | None:
    tokens, scored, score = aligned.tokens, _scored_places(aligned), aligned.score
    assert score.labels is not None
    if (score.labels[score.counts] == padding.token).any():
        return None
    ends = (tokens[:, 1:] == padding.token) & scored[:, :-1]  # each follows a scored token
    last = tokens[:, :-1][ends]
    if not len(last) or (len(last) > 1 and len(set(last)) == 1):
        return None  # the sequences have another end token, which is scored
    fix = _END_FIX
    if padding.attended is not None and padding.attended[:, 1:][ends].all():
        evidence = "the attention mask counts it as a part of the text"
    elif padding.token in _configured(backward, "eos_token_id"):
        evidence = "it is the model's eos_token_id"
        if padding.lengths.min() == 0:  # so a text lacks it, and no masking can score it there
            evidence += ", and the longest text does not end with it"
            fix = f"{_APPEND_END} {_END_FIX}"
    elif len(last) > 1 and _runs_with_labels(aligned, padding).min() == 1:
        evidence = "even the longest sample ends with it"
    elif (ends[:, :-1] & scored[:, 2:]).sum() > 1:
        evidence = "it also stands between scored tokens"
    else:
        return None
    message = (
        f"The end token is never scored, so the model will not learn to stop. Id {padding.token} "
        f"ends {counted(len(last), 'sequence')}, and is ignored as padding, but {evidence}."
    )
    return _Trouble(WARNING, message, fix)


def _tagging(backward: BackwardPass) -> list[Alignment]:
    """A label for each token, which is a class and not a token."""
    source = next((x for x in alignment.sources(backward) if x.is_text), None)
    found = [x for x in scores.scores(backward) if x.labels is not None]
    if source is None or not found or found[0].rows != np.prod(source.grid):
        return []
    samples, places = np.divmod(np.arange(found[0].rows), source.grid[1])
    return [Alignment(found[0], source, 1, samples, places, None)]


class BadLabels(Check):
    order = 43
    subject = "the labels"

    def __init__(self) -> None:
        self._tests: Counter[Hashable] = Counter()
        self._findings: dict[str, Finding] = {}  # by their fix

    def _note(self, trace: Trace, aligned: Alignment, trouble: _Trouble | None) -> None:
        if trouble is not None:
            finding = findings.at(trace, aligned.score.entry, "bad_labels", *trouble)
            self._findings.setdefault(trouble.fix, finding)

    def _check_shift(self, trace: Trace, backward: BackwardPass, aligned: list[Alignment]) -> None:
        try:
            trouble = _shift_of_all(probes.probes(backward, trace.progress))
        except Unverifiable:
            trouble = _shift_by_layout(aligned)
        self._note(trace, aligned[0], trouble)

    def after_pass(self, trace: Trace, backward: BackwardPass) -> None:
        if trace.has_numeric_error:
            return
        aligned = [x for x in alignment.alignments(backward) if x.source.is_text]
        if aligned and backward.is_due(self._tests):
            self._tests[backward.kind] += 1
            self._check_shift(trace, backward, aligned)
        for first in (aligned or _tagging(backward))[:1]:
            if first.tokens.shape[1] > 2:
                padding = _padding(backward, first)
                self._note(trace, first, _scored_padding(backward, first, padding, bool(aligned)))
                if (first.shift or 0) >= 1 and len({x.score.entry for x in aligned}) == 1:
                    self._note(trace, first, _unscored_end(backward, first, padding))

    def conclude(self, review: Review) -> None:
        if review.root is None:
            review.report.findings += self._findings.values()
