"""`suregrad inspect`: finds NaNs, zeros and weights that never moved in a checkpoint."""

import os
import re
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import torch

from suregrad._core.text import counted, listed
from suregrad.doctor import scan
from suregrad.doctor.progress import Progress
from suregrad.doctor.report import ERROR, WARNING, Finding, Report, owner_of
from suregrad.doctor.scan import Summary
from suregrad.doctor.tools.checkpoints.folders import Checkpoint, Part
from suregrad.doctor.tools.checkpoints.pairing import Counterparts
from suregrad.doctor.tools.checkpoints.spans import CheckpointError, Span, explained
from suregrad.doctor.tools.checkpoints.tensors import Saved

_RUN = "Run the training script under `suregrad run`, to find the cause."
_NO_FLOATS = "empty, or of integers, which cannot be NaN"
_NOT_COMPARED = "not compared, as the other checkpoint has no single tensor of that name and shape"
_OPTIMIZER_STATE = re.compile(
    r"(^|\.)(opt|optim|\w*optimizer\w*|state\.\d+)\."
    r"|(^|\.)(\w*exp_avg\w*|exp_inf|momentum_buffer|square_avg)$"
)
# For each trouble: its kind, its severity, what the tensors are like, and the fix.
_TROUBLES = {
    "nan": ("non_finite", ERROR, "NaN or Inf", f"Go back to an earlier checkpoint. {_RUN}"),
    "zero matrix": (
        "zero_gradient",
        ERROR,
        "only zeros, as a matrix that starts at zero (such as LoRA's B) has if it never learns",
        _RUN,
    ),
    "same matrix": (
        "update_lost",
        ERROR,
        "the same values in both checkpoints",
        f"{_RUN} If they are frozen, nothing is wrong.",
    ),
    "mask": ("non_finite", WARNING, "infinities", "Nothing, if they are masks or bookkeeping."),
    "metric": (
        "non_finite",
        WARNING,
        "NaN or Inf in NumPy vectors",
        "Nothing, if they are metrics.",
    ),
    "zero vector": ("zero_gradient", WARNING, "only zeros", "Nothing, if they are not trained."),
    "zero state": (
        "zero_gradient",
        WARNING,
        "only zeros in an optimizer's state, so their parameters have had no gradient",
        "Nothing, if those are unused, or are LoRA's A after the first step.",
    ),
    "same vector": (
        "update_lost",
        WARNING,
        "the same values in both checkpoints",
        "Nothing, if they are frozen or buffers. In 16 bits, small updates to them are lost.",
    ),
    "same state": (
        "update_lost",
        WARNING,
        "the same optimizer state in both checkpoints",
        "Nothing, if those parameters were not used in between.",
    ),
}


class _Values(NamedTuple):
    summary: Summary
    changed: bool | None  # None if it was not compared


def _read(tensor: Saved, other: Saved | None, progress: Progress) -> _Values:
    """The other tensor is read only as far as the first difference."""
    total, changed = Summary(), False if other else None
    for chunk in tensor.chunks:
        for box in chunk.pieces():
            progress.tick(tensor.name)
            beside = other.read(box) if other and changed is False else None
            if changed is False and beside is None:
                changed = None
            found = scan.scan(chunk.read(box), beside)
            total, changed = total.merged(found), True if found.different else changed
    return _Values(total, changed)


def _is_mask(tensor: Saved, found: Summary) -> bool:
    """Whether a tensor's infinities look meant: by its name, or by where they are."""
    last = tensor.name.rpartition(".")[2].lower()
    if "mask" in last and not re.search("token|emb|weight", last):
        return True
    if last.endswith("weight") or "lora_" in tensor.name or _OPTIMIZER_STATE.search(tensor.name):
        return False
    additive = found.zeros > 0 and found.zeros + found.infinities == found.elements
    if not additive and len(tensor.shape) < 2:
        return False
    for chunk in tensor.chunks:
        for box in chunk.pieces():
            values = chunk.read(box)[..., 0]
            if values.isposinf().any():
                return False
            if not additive:  # such as ALiBi's slopes, with -inf for every later position
                rows, columns = (torch.arange(x.start, x.stop, device="cpu") for x in box[-2:])
                if (values.isinf() != (columns > rows[:, None])).any():
                    return False
    return True


def _form(tensor: Saved) -> str:
    """Vectors are often biases at zero, or buffers, so only matrices of weights make errors."""
    if _OPTIMIZER_STATE.search(tensor.name) and not tensor.name.endswith("weight"):
        return "state"
    is_matrix = sum(size > 1 for size in tensor.shape) > 1 or "lora_" in tensor.name
    return "matrix" if is_matrix else "vector"


def _trouble(tensor: Saved, values: _Values, beside_torch: bool) -> str | None:
    found, form = values.summary, _form(tensor)
    aside = tensor.from_numpy and beside_torch
    if not found.finite:
        if not found.nans and (not tensor.shape or _is_mask(tensor, found)):
            return "mask"
        return "metric" if aside and form == "vector" else "nan"
    form = "vector" if aside else form
    if found.all_zero:
        return f"zero {form}"
    return f"same {form}" if values.changed is False else None


class _Inspection:
    """Judges the parts of one checkpoint in turn, and then writes the report."""

    def __init__(self, checkpoint: Checkpoint, progress: Progress) -> None:
        self._checkpoint, self._progress = checkpoint, progress
        self._troubles: dict[str | None, list[tuple[str, str, Path]]] = defaultdict(list)
        self._skipped: dict[str, list[str]] = defaultdict(list)
        self._unread: dict[tuple[Path, str], list[str]] = defaultdict(list)
        self.labels: dict[str, None] = {}  # an ordered set
        self.forms_read: set[str] = set()
        self.forms_compared: set[str] = set()

    def _label(self, part: Part, tensor: Saved) -> str:
        """A tensor's name, after its file's where that is needed to find it."""
        label = tensor.name
        if part.folder != Path() or label in self.labels:
            label = f"{self._place(tensor.file)}:{label}"
        self.labels[label] = None
        return label

    def _place(self, file: Path) -> str:
        return Path(os.path.relpath(file, self._checkpoint.root)).as_posix()

    def add(self, part: Part, pairs: dict[Saved, Saved], comparing: bool) -> None:
        beside_torch = not all(each.from_numpy for each in part.tensors)
        # Tied weights and views share their data, which is then read once.
        known: dict[object, _Values] = {}
        intact: dict[Span, bool] = {}
        for tensor in part.tensors:
            label, other = self._label(part, tensor), pairs.get(tensor)
            try:
                with explained():
                    self._verify(tensor, intact)
                    if not tensor.has_floats:
                        self._skipped[_NO_FLOATS].append(label)
                        continue
                    if (key := (tensor.chunks, other and other.chunks)) not in known:
                        known[key] = _read(tensor, other, self._progress)
                    trouble = _trouble(tensor, known[key], beside_torch)
            except CheckpointError as error:
                self._unread[tensor.file, str(error)].append(tensor.name)
                continue
            self._troubles[trouble].append((label, tensor.name, tensor.file))
            self.forms_read.add(_form(tensor))
            if known[key].changed is not None:
                self.forms_compared.add(_form(tensor))
            elif comparing:
                self._skipped[_NOT_COMPARED].append(label)

    def _verify(self, tensor: Saved, intact: dict[Span, bool]) -> None:
        """Data that fails its checksum is still scanned: a NaN there is worth knowing of."""
        if tensor.problem:
            raise CheckpointError(tensor.problem)
        storages = {chunk.view.storage for chunk in tensor.chunks}
        for storage in storages.difference(intact):
            self._progress.tick(tensor.name)
            intact[storage] = storage.matches_checksum()
        if not all(intact[storage] for storage in storages):
            why = "is damaged: its data does not match the checksum that was saved with it"
            self._unread[tensor.file, why].append(tensor.name)

    def report(self, unread_files: list[str], notes: list[str]) -> Report:
        total = sum(map(len, self._troubles.values()))
        report = Report(verified={"tensor": total})
        for trouble, (kind, severity, what, fix) in _TROUBLES.items():
            if found := self._troubles[trouble]:
                labels, names, files = map(list, zip(*found, strict=True))
                places = [x for x in map(self._place, dict.fromkeys(files)) if x != "."]
                where = (
                    f" In {listed(places)}." if places and self._checkpoint.path.is_dir() else ""
                )
                message = f"{len(found):,} of {counted(total, 'tensor')}: {what}.{where}"
                report.findings.append(
                    Finding(kind, severity, message, fix, labels, module=owner_of(names) or None)
                )
        unread = unread_files + [
            f"In {file}, {'each of ' * (len(names) > 1)}{listed(names, 2)} {why}."
            for (file, why), names in self._unread.items()
        ]
        skipped = [f"{listed(names, 2)}: {why}" for why, names in self._skipped.items()]
        report.unchecked, report.complete = unread + skipped + notes, not unread
        return report


def _lies_in(part: Part, checkpoint: Checkpoint, other: Checkpoint) -> bool:
    """Whether the part is the other checkpoint itself, as in `out --against out/checkpoint-1`."""
    ours, theirs, file = (
        x.resolve() if x.is_dir() else x.parent.resolve() / x.name  # a file may be a link to a blob
        for x in (checkpoint.path, other.path, part.tensors[0].file)
    )
    return theirs != ours and theirs.is_relative_to(ours) and file.is_relative_to(theirs)


def inspect(path: Path, against: Path | None = None) -> Report:
    """Raises `CheckpointError` if there is nothing to read, or nothing to compare."""
    checkpoint, other = Checkpoint(path), Checkpoint(against) if against else None
    with Progress() as progress:
        theirs = []
        for part in other.parts() if other else ():
            progress.tick(part.tensors[0].file)
            theirs.append(part)
        counterparts = Counterparts(theirs, checkpoint.folders)
        inspection = _Inspection(checkpoint, progress)
        for part in checkpoint.parts():
            progress.stage = str(part.folder / part.name)
            comparing = other is not None and not _lies_in(part, checkpoint, other)
            inspection.add(part, counterparts.of(part) if comparing else {}, comparing)
    report = inspection.report(
        checkpoint.unread + (other.unread if other else []), checkpoint.notes
    )
    # To have compared only a saved loss or the optimizer's state says nothing about the weights.
    needed = {"matrix"} & inspection.forms_read or {"matrix", "vector", "state"}
    if other and not needed & inspection.forms_compared:
        first = listed(list(inspection.labels), 2)
        second = listed([each.name for part in theirs for each in part.tensors], 2)
        message = (
            f"{path} and {against} share no floating-point weight by name and shape. The first "
            f"holds {first}; the second holds {second}."
        )
        if report.complete and not report.errors:
            raise CheckpointError(message)
        report.unchecked.append(message)
        report.complete = False
    return report
