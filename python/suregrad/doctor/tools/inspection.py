"""`suregrad inspect`: finds NaNs, zeros and weights that never moved in a checkpoint."""

from collections import defaultdict
from collections.abc import Collection
from pathlib import Path

from suregrad._core.text import counted, listed
from suregrad.doctor import scan
from suregrad.doctor.progress import Progress
from suregrad.doctor.report import ERROR, WARNING, Finding, Report, owner_of
from suregrad.doctor.scan import Summary
from suregrad.doctor.tools.checkpoints import Checkpoint, CheckpointError, pieces_of

_RUN = "Run the training script under `suregrad run`, to find the cause."
_NOT_COMPARED = "not compared, as the other checkpoint has none of that name and shape"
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
    """Pairs the names. One side may have a prefix, from DDP, torch.compile or a nested dict."""
    same = {name: name for name in ours if name in theirs}
    return same or _unwrapped(ours, theirs) or {v: k for k, v in _unwrapped(theirs, ours).items()}


def _shape(checkpoint: Checkpoint, name: str) -> tuple[int, ...] | None:
    """None for a tensor that cannot be scanned. No tensor is kept, so its pages can be freed."""
    tensor = checkpoint.tensor(name)
    return tuple(tensor.shape) if scan.is_scannable(tensor) and tensor.numel() else None


def inspect(path: Path, against: Path | None = None) -> Report:
    checkpoint, other = Checkpoint(path), Checkpoint(against) if against else None
    pairs = _counterparts(checkpoint.places, other.places if other else ())
    troubles, skipped, compared = defaultdict(list), defaultdict(list), 0
    with Progress() as progress:
        for number, name in enumerate(checkpoint.places):
            progress.tick(f"{number:,} of {counted(len(checkpoint.places), 'tensor')}")
            if (shape := _shape(checkpoint, name)) is None:
                skipped["empty, or not dense floating-point tensors"].append(name)
                continue
            paired = other is not None and name in pairs and _shape(other, pairs[name]) == shape
            compared += paired
            if other and not paired:
                skipped[_NOT_COMPARED].append(name)
            found = Summary()
            for index in pieces_of(shape):
                beside = other.piece(pairs[name], index) if other and paired else None
                found = found.merged(scan.scan(checkpoint.piece(name, index), beside))
            troubles[_trouble(name, shape, found, paired)].append(name)
    if other and not compared:
        ours, theirs = (listed(list(x.places), 2) or "nothing" for x in (checkpoint, other))
        raise CheckpointError(
            f"{path} and {against} share no floating-point tensor by name and shape. The first "
            f"holds {ours}; the second holds {theirs}."
        )
    total = sum(map(len, troubles.values()))
    report = Report(verified={"tensor": total})
    for trouble, (kind, severity, what, fix) in _TROUBLES.items():
        if names := troubles[trouble]:
            message = f"{len(names):,} of {counted(total, 'tensor')}: {what}."
            report.findings.append(
                Finding(kind, severity, message, fix, names, module=owner_of(names) or None)
            )
    report.unchecked = [f"{listed(names, 2)}: {why}" for why, names in skipped.items()]
    return report
