"""Finds the traces of a failed run in a checkpoint: NaNs, zeros, and weights that never moved."""

from collections import defaultdict
from collections.abc import Collection
from pathlib import Path

from suregrad.doctor import scan
from suregrad.doctor.checkpoints import Checkpoint, CheckpointError, pieces_of
from suregrad.doctor.progress import Progress
from suregrad.doctor.report import ERROR, WARNING, Finding, Report
from suregrad.doctor.scan import Summary
from suregrad.doctor.subject import owner_of
from suregrad.text import counted, listed

_RUN = "Run the training script under `suregrad run`, to find the cause."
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
    "zero vector": ("zero_gradient", WARNING, "only zeros", "Nothing, if they are not trained."),
    "same vector": (
        "update_lost",
        WARNING,
        "the same values in both checkpoints",
        "Nothing, if they are frozen or buffers. In 16 bits, small updates to them are lost.",
    ),
}


def _trouble(name: str, shape: tuple[int, ...], found: Summary, compared: bool) -> str | None:
    """Vectors are often biases at zero, or buffers, so only matrices make errors."""
    form = "matrix" if sum(size > 1 for size in shape) > 1 or "lora_" in name else "vector"
    if not found.finite:
        return "mask" if not found.nans and (not shape or "mask" in name.lower()) else "nan"
    if found.all_zero:
        return f"zero {form}"
    return f"same {form}" if compared and not found.different else None


def _unwrapped(long: Collection[str], short: Collection[str]) -> dict[str, str]:
    """Pairs names by taking off the prefix that pairs the most, unless another does as well."""
    by_prefix: dict[str, dict[str, str]] = defaultdict(dict)
    for name in long:
        for at, character in enumerate(name):
            if character == "." and name[at + 1 :] in short:
                by_prefix[name[:at]][name] = name[at + 1 :]
    best, second = [*sorted(by_prefix.values(), key=len, reverse=True), {}, {}][:2]
    return best if len(best) > len(second) else {}


def _counterparts(ours: Collection[str], theirs: Collection[str]) -> dict[str, str]:
    """One may be wrapped: by DDP or torch.compile, or in a dict beside the optimizer's state."""
    same = {name: name for name in ours if name in theirs}
    return same or _unwrapped(ours, theirs) or {v: k for k, v in _unwrapped(theirs, ours).items()}


class _Inspection:
    def __init__(self, checkpoint: Checkpoint, other: Checkpoint | None) -> None:
        self._checkpoint, self._other = checkpoint, other
        self._names = _counterparts(checkpoint.places, other.places if other else ())
        self.troubles: dict[str | None, list[str]] = defaultdict(list)
        self.skipped: dict[str, list[str]] = defaultdict(list)
        self.compared = 0

    def _partner(self, name: str, shape: tuple[int, ...]) -> Checkpoint | None:
        other = self._other
        if other is None:
            return None
        if (
            name in self._names
            and other.tensor(self._names[name]).shape == shape
            and scan.is_scannable(other.tensor(self._names[name]))
        ):
            self.compared += 1
            return other
        why = "not compared, as the other checkpoint has none of that name and shape"
        self.skipped[why].append(name)
        return None

    def examine(self, name: str) -> None:
        tensor = self._checkpoint.tensor(name)
        shape, readable = tuple(tensor.shape), scan.is_scannable(tensor) and tensor.numel() > 0
        del tensor  # it would keep the file's pages in memory
        if not readable:
            self.skipped["empty, or not dense floating-point tensors"].append(name)
            return
        other, found = self._partner(name, shape), Summary()
        for index in pieces_of(shape):
            beside = other.piece(self._names[name], index) if other else None
            found = found.merged(scan.scan(self._checkpoint.piece(name, index), beside))
        self.troubles[_trouble(name, shape, found, other is not None)].append(name)


def inspect(path: Path, against: Path | None = None) -> Report:
    checkpoint, other = Checkpoint(path), Checkpoint(against) if against else None
    inspection = _Inspection(checkpoint, other)
    with Progress() as progress:
        for number, name in enumerate(checkpoint.places):
            progress.tick(f"{number:,} of {counted(len(checkpoint.places), 'tensor')}")
            inspection.examine(name)
    if other and not inspection.compared:
        ours, theirs = (listed(list(x.places), 2) or "nothing" for x in (checkpoint, other))
        raise CheckpointError(
            f"{path} and {against} share no floating-point tensor by name and shape. The first "
            f"holds {ours}; the second holds {theirs}."
        )
    total = sum(map(len, inspection.troubles.values()))
    report = Report(verified={"tensor": total})
    for trouble, (kind, severity, what, fix) in _TROUBLES.items():
        if names := inspection.troubles[trouble]:
            message = f"{len(names):,} of {counted(total, 'tensor')}: {what}."
            report.findings.append(
                Finding(kind, severity, message, fix, names, module=owner_of(names) or None)
            )
    report.unchecked = [f"{listed(names, 2)}: {why}" for why, names in inspection.skipped.items()]
    return report
