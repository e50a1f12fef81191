"""For a model whose labels are its own inputs: which rows a disturbed token reaches.

One disturbance tests everything. It starts at a label in the middle of one sample, and ends with
that label's document. In a sound causal model it changes only the rows of later labels, in that
sample and that document.
"""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from suregrad.doctor.checks.shared import alignment
from suregrad.doctor.checks.shared.alignment import Alignment
from suregrad.doctor.checks.shared.influence import NOTICED, Influence
from suregrad.doctor.host import Array
from suregrad.doctor.progress import Progress
from suregrad.doctor.reference.rules import Unverifiable
from suregrad.doctor.trace.tape import BackwardPass, Entry

_MOST_READINGS = 3


class Probe(NamedTuple):
    """What disturbing one sample from `start` to `end` did to the rows of one score."""

    aligned: Alignment
    influence: Influence
    sample: int
    start: int
    end: int
    changes: Array  # [rows]
    offset: int | None = None  # from a row's own position to its label's, if `lag` is under 1

    def window(self, start: int, end: int) -> Array:
        """Those positions of the sample, on the source's grid."""
        chosen = np.zeros(self.aligned.tokens.shape, bool)
        chosen[self.sample, start:end] = True
        return chosen if self.aligned.time else chosen.T

    @property
    def rows(self) -> Array:
        """The sample's rows that count, but for the first if it is before the disturbance.

        That one may be the last of some left padding. Masked throughout, it attends to everything.
        """
        places = self.aligned.places
        rows: Array = (self.aligned.samples == self.sample) & self.aligned.score.counts
        if (first := places[rows].min(initial=self.start)) < self.start:
            rows &= places != first
        return rows

    @property
    def lag(self) -> int | None:
        """From the first disturbed token to the first label whose row changes. 1 is right."""
        changed = self.aligned.places[self.rows & (self.changes > NOTICED)]
        return int(changed.min()) - self.start if len(changed) else None

    @property
    def in_earlier_rows(self) -> float:
        """The largest change of a row that would have read its own label, or a later token."""
        if self.offset is None or self.offset < 1:
            return 0.0
        return float(self.changes[self.rows & (self.aligned.places <= self.start)].max())

    @property
    def in_other_samples(self) -> float:
        samples = self.aligned.samples
        rows = self.aligned.score.counts & (samples != self.sample) & (samples >= 0)
        return float(self.changes[rows].max(initial=0))

    @property
    def in_later_documents(self) -> float:
        rows = self.rows & (self.aligned.places > self.end + 1)
        return float(self.changes[rows].max(initial=0))


def _document_starts(backward: BackwardPass, aligned: Alignment) -> Array:
    """[batch, time]: where position ids count up, fall back to their start, and count up again."""
    starts = np.zeros(aligned.tokens.shape, bool)
    for ids in alignment.batch_arrays(backward, aligned.source, aligned.time):
        if ids.dtype.kind == "i" and ids.max() > 1:
            rises, is_first = np.diff(ids) == 1, ids[:, 1:] == ids[:, :1]
            if rises.mean() > 0.5:
                starts[:, 2:-1] |= is_first[:, 1:-1] & rises[:, :-2] & rises[:, 2:]
    return starts


def _window(aligned: Alignment, starts: Array) -> tuple[int, int, int] | None:
    """A sample, and a range from the middle of a document's labels to that document's end."""
    length, options = aligned.tokens.shape[1], []
    for sample in np.unique(aligned.samples[aligned.samples >= 0]):
        places = aligned.places[(aligned.samples == sample) & aligned.score.counts]
        edges = [0, *np.flatnonzero(starts[sample]), length]
        for first, end in itertools.pairwise(edges):
            if len(inside := np.sort(places[(places > first) & (places < end)])):
                is_followed = end < length and bool((places > end + 1).any())
                middle = int(inside[(len(inside) - 1) // 2])
                # Of equals take the first sample: a recurrence over the batch runs that way.
                rank = is_followed, min(len(inside), 4), -sample
                options.append((rank, (int(sample), middle, int(end))))
    return max(options)[1] if options else None


def _probes(backward: BackwardPass, group: list[Alignment], progress: Progress) -> Iterator[Probe]:
    first = group[0]
    if (window := _window(first, _document_starts(backward, first))) is None:
        return
    played = Influence(first.source, [x.score for x in group], progress, first.time == 1)
    blank = Probe(first, played, *window, np.zeros(0))
    changes, of_one = played.changes(blank.window(blank.start, blank.end)), None
    for number, aligned in enumerate(group):
        probe = blank._replace(aligned=aligned, changes=changes[number])
        if probe.lag is None or probe.lag >= 1:
            yield probe
        elif aligned.covers_all_positions:
            yield probe._replace(offset=aligned.shift)
        else:  # a token changes the row at its own position most
            of_one = of_one or played.changes(blank.window(blank.start, blank.start + 1))
            row = np.argmax(np.where(aligned.samples == probe.sample, of_one[number], -1))
            yield probe._replace(offset=int(aligned.places[row]) - probe.start)


def _mixes_samples(found: list[Probe]) -> bool:
    return any(x.in_other_samples > NOTICED for x in found)


def _is_sound(found: list[Probe]) -> bool:
    leaks = _mixes_samples(found) or any(x.in_earlier_rows for x in found)
    return any(x.lag == 1 for x in found) and not leaks


def _best_reading(backward: BackwardPass, progress: Progress) -> list[Probe]:
    groups: dict[Any, dict[Entry, Alignment]] = {}
    for each in alignment.alignments(backward):
        groups.setdefault((each.source.entry, each.time), {}).setdefault(each.score.entry, each)
    likeliest: list[Probe] = []
    failure = None
    for group in list(groups.values())[:_MOST_READINGS]:
        try:
            found = list(_probes(backward, list(group.values()), progress))
        except Unverifiable as reason:  # as for a second embedding, behind a gate that is shut
            failure, found = reason, []
        if _is_sound(found):
            return found
        # Labels that are not shifted do not show which dimension is time, but the flow does.
        if not likeliest or (found and _mixes_samples(likeliest) and not _mixes_samples(found)):
            likeliest = found
    if failure is not None and not likeliest:
        raise failure
    return likeliest


def probes(backward: BackwardPass, progress: Progress) -> list[Probe]:
    """One for each score. Of several readings of the labels, it takes one that shows no fault.

    An encoder may hold the labels too, as in a copying task, and is meant to be seen in full.
    """
    if probes not in backward.shared:
        try:
            backward.shared[probes] = _best_reading(backward, progress)
        except Unverifiable as reason:
            backward.shared[probes] = str(reason)
    found: list[Probe] | str = backward.shared[probes]
    if isinstance(found, str):
        raise Unverifiable(found)
    return found
