"""Labels and token weights: the shift, the checks on their values, and the mean's denominator.

All that the host must know of them comes over in one transfer. While a CUDA graph is being captured
there can be none, so whatever would have raised an error makes every token's factor NaN instead.
"""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from suregrad._core import storage, torch_private
from suregrad._core.errors import NoLabelsWarning
from suregrad.backends import devices
from suregrad.backends.audit import audited
from suregrad.distributed import world
from suregrad.losses.transfers import to_host

ANY_VOCAB = 2**40  # where the head is not known


@dataclass(frozen=True)
class Weighting:
    """How tokens count in a loss."""

    dtype: torch.dtype
    mean: bool = False
    class_weight: Tensor | None = None
    token_weight: Tensor | None = None
    divisor: Tensor | None = None


_UNWEIGHTED = Weighting(torch.float32)


class CheckedLabels(NamedTuple):
    """Each tensor is [tokens]. An ignored token has the label -1 and factors of 0."""

    labels: Tensor
    live: int | None  # how many tokens are not ignored. None in a CUDA graph.
    factor: Tensor  # the token's weight, divided by the mean's denominator
    label_factor: Tensor  # that, times the class weight of the token's label


class LargestLabel(NamedTuple):
    """The largest label on any rank.

    `global_divisor` attaches it to its result, so that every rank can raise the same IndexError,
    instead of one raising while the others wait for it. It is kept with the result's memory, so
    that the operator finds it in compiled code too, which may pass on an alias.
    """

    label: int
    rank: int

    def attach(self, divisor: Tensor, targets: list[Tensor]) -> None:
        storage.notes_of(divisor).update(largest_label=self, targets=targets)

    @staticmethod
    def has_seen(divisor: object, target: Tensor) -> bool:
        """Whether `target` is one that `global_divisor` was given, or a view of one."""
        seen = storage.notes_of(divisor).get("targets", ())
        return any(torch_private.shares_memory(each, target) for each in seen)

    @staticmethod
    def check(divisor: object, vocab: int) -> None:
        label, rank = storage.notes_of(divisor).get("largest_label", (-1, 0))
        if label >= vocab:
            raise IndexError(
                f"The targets that rank {rank} gave to global_divisor hold {label}, but the "
                f"vocabulary has {vocab} entries (0 to {vocab - 1}). Resize the head, or mark the "
                "token with ignore_index."
            )


def ordered_sum(values: Tensor) -> Tensor:
    """A sum of a flat tensor. In float64 on the CPU, its order does not depend on the threads."""
    if values.dtype == torch.float64 and values.device.type == "cpu" and values.numel() > 0:
        return values[:, None].cumsum(0)[-1, 0].clone()
    return values.sum()


def _shifted(values: Tensor, shift: int) -> Tensor:
    """Flattens `values` after moving them `shift` positions earlier, with zeros behind."""
    if shift:
        values = torch.cat([values[..., shift:], torch.zeros_like(values[..., :shift])], dim=-1)
    return values.reshape(-1)


def name_first(name: str, tensor: Tensor, mask: Tensor, shift: int) -> str:
    """Names the first element that the shifted, flat `mask` marks: target[3, 17] is 50257."""
    position = mask.tolist().index(True) + shift
    index: list[int] = []
    for size in reversed(tensor.shape):
        position, place = divmod(position, size)
        index.insert(0, place)
    return f"{name}{index or ''} is {tensor[tuple(index)].item()}"


def _live_mask(target: Tensor, labels: Tensor, ignore_index: int) -> Tensor:
    if ignore_index < 0 and not target.dtype.is_signed:
        # A huge unsigned label wraps to a negative one, which must not pass for ignore_index.
        return torch.ones_like(labels, dtype=torch.bool)
    return labels != ignore_index


def _denominator(weighting: Weighting, label_factor: Tensor) -> Tensor | float:
    """The mean's denominator: a number if the host has it already, else a tensor on the device."""
    divisor = weighting.divisor
    if divisor is None:
        return ordered_sum(label_factor) if weighting.mean else 1.0
    if divisor.device.type == "cpu":
        return float(divisor)
    return divisor.to(label_factor.device, weighting.dtype)


def _bad_label(what: str, vocab: int, ignore_index: int) -> IndexError:
    rule = f"the vocabulary has {vocab} entries (0 to {vocab - 1}). Resize the head, or mark"
    if vocab == ANY_VOCAB:
        rule = "no vocabulary has such an entry. Mark"
    return IndexError(f"{what}, but {rule} the token with ignore_index={ignore_index}.")


def _not_finite(divisor: float) -> ValueError:
    return ValueError(f"divisor is {divisor}, but must be finite.")


def _warn_no_labels(reason: str) -> None:
    warnings.warn(
        f"{reason}, so the mean loss is 0 and its gradients are zeros. If that is not meant, check "
        "the masking and truncation of the labels.",
        NoLabelsWarning,
        stacklevel=2,
    )


@audited
def divided(total: Tensor, divisor: Tensor) -> Tensor:
    """`total / divisor`, or 0 for a divisor of 0, like a mean over no token."""
    if devices.is_capturing(divisor.device):
        divisor = divisor.to(total.dtype)
        factor = divisor.reciprocal().masked_fill(divisor == 0, 0)
        return total * factor.masked_fill(divisor.isinf(), math.nan)
    number = float(divisor)
    if not math.isfinite(number):
        raise _not_finite(number)
    if number == 0:
        _warn_no_labels("divisor is 0")
    return total * (1 / number if number else 0.0)


class LabelScan:
    """What the device works out about the labels, before the host looks at any of it.

    Attributes:
        labels: Flat and shifted, with -1 where ignored. A bad one is clamped into the vocabulary.
        factor, label_factor: As in `CheckedLabels`, but not yet divided by the denominator.
        counts: Of the live tokens, and whether the denominator is zero.
        faults: Each is nonzero if something is wrong.
    """

    def __init__(
        self,
        target: Tensor,
        vocab: int,
        ignore_index: int,
        shift: int,
        weighting: Weighting = _UNWEIGHTED,
        name: str = "target",
    ) -> None:
        self._name = name
        self._errors: dict[str, Callable[[], Exception]] = {"bad": self.bad_label}
        self._target, self._vocab, self._ignore_index = target, vocab, ignore_index
        self._shift, self._weighting = shift, weighting
        labels = target.to(torch.int64)
        live = _shifted(_live_mask(target, labels, ignore_index), shift)
        labels = _shifted(labels, shift)
        in_range = labels.clamp(0, vocab - 1)
        self._bad = live & (labels != in_range)
        self.labels = in_range.masked_fill(~live, -1)

        self.factor = self.label_factor = live.to(weighting.dtype)
        if weighting.token_weight is not None:
            weights = _shifted(weighting.token_weight.to(weighting.dtype), shift)
            self.factor = self.label_factor = torch.where(live, weights, self.factor)
        if weighting.class_weight is not None:
            classes = weighting.class_weight.index_select(0, in_range).to(weighting.dtype)
            self.label_factor = torch.where(live, self.factor * classes, self.factor)
        self._denominator = denominator = _denominator(weighting, self.label_factor)

        self.counts, self.faults = {"live": live.sum()}, {"bad": self._bad.sum()}
        if isinstance(denominator, Tensor):
            self.counts["zero"] = denominator == 0
            if weighting.divisor is not None:
                self.faults["not_finite"] = denominator - denominator != 0
            else:
                self.faults["overflow"] = denominator.abs() == math.inf
                if weighting.token_weight is not None:
                    self.faults["negative"] = (self.factor < 0).sum()
        elif not math.isfinite(denominator):
            raise _not_finite(denominator)

    def bad_label(self) -> IndexError:
        what = name_first(self._name, self._target, self._bad, self._shift)
        return _bad_label(what, self._vocab, self._ignore_index)

    def check_also(self, name: str, fault: Tensor, error: Callable[[], Exception]) -> None:
        """Adds a 0-d tensor to `faults`, so that it is read in the same transfer."""
        self.faults[name], self._errors[name] = fault, error

    def check_scale(self, name: str, token_scale: Tensor | None) -> None:
        """A live token's own logit scale must be finite."""
        if token_scale is None:
            return
        bad = (self.labels >= 0) & (token_scale - token_scale != 0)

        def error() -> ValueError:
            return ValueError(
                f"{name_first(name, token_scale.view(self._target.shape), bad, 0)}, but must be "
                "finite. If it is 1 / temperature, use a temperature above 0."
            )

        self.check_also(name, bad.sum(), error)

    def is_faulty(self) -> Tensor:
        return torch.stack([fault != 0 for fault in self.faults.values()]).any()

    def read(self, asks: dict[str, Tensor] | None = None) -> tuple[CheckedLabels, dict[str, int]]:
        """Checks the labels. `asks` holds 0-d tensors to read in the same transfer.

        In a CUDA graph nothing is read, and the second result is empty.
        """
        if devices.is_capturing(self.labels.device):
            return self.unread(self.is_faulty()), {}
        numbers = {**self.counts, **self.faults, **(asks or {})}
        if vote := world.open_vote(self.labels.device):
            numbers["failed_anywhere"] = vote.cast(self.is_faulty())
        found = to_host(numbers)
        if vote:
            vote.result = bool(found["failed_anywhere"])
        self.raise_faults(found)
        if vote and vote.result:
            raise world.FailedElsewhereError
        if found.get("zero", not isinstance(self._denominator, Tensor) and self._denominator == 0):
            reason = "The tokens' weights sum to 0" if found["live"] else "Every label is ignored"
            _warn_no_labels(reason if self._weighting.divisor is None else "divisor is 0")
            zeros = torch.zeros_like(self.factor), torch.zeros_like(self.factor)
            return CheckedLabels(torch.full_like(self.labels, -1), 0, *zeros), found
        return self.checked(found["live"]), found

    def checked(self, live: int) -> CheckedLabels:
        """For labels that are known to be good, and a denominator that is not zero."""
        factors = self.factor / self._denominator, self.label_factor / self._denominator
        return CheckedLabels(self.labels, live, *factors)

    def unread(self, faulty: Tensor) -> CheckedLabels:
        """For a CUDA graph. If the 0-d `faulty` is true, every factor is NaN."""
        denominator = self._denominator
        if not isinstance(denominator, Tensor):
            denominator = self.factor.new_full((), denominator)
        empty = (denominator == 0) & ~faulty
        factors = (
            (x / denominator).masked_fill(empty, 0).masked_fill(faulty, math.nan)
            for x in (self.factor, self.label_factor)
        )
        return CheckedLabels(self.labels.masked_fill(empty, -1), None, *factors)

    def raise_faults(self, found: dict[str, int]) -> None:
        """`found` holds the faults as the host has read them."""
        weighting, shift = self._weighting, self._shift
        for name, error in self._errors.items():
            if found[name]:
                raise error()
        if found.get("negative") and weighting.token_weight is not None:
            raise ValueError(
                f"{name_first('token_weight', weighting.token_weight, self.factor < 0, shift)}. "
                'Negative weights have no mean: pass a divisor, or use reduction="sum".'
            )
        if found.get("overflow"):
            raise ValueError(
                f"The tokens' weights sum to infinity in {weighting.dtype}. Scale them down."
            )
        if found.get("not_finite"):
            raise _not_finite(float(self._denominator))
