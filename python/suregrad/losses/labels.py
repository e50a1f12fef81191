"""Labels and token weights: the shift, the checks on their values, and the mean's denominator.

All that the host must know of them comes over in one transfer.
"""

import math
import warnings
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from suregrad.errors import NoLabelsWarning

ANY_VOCAB = 2**40  # where the head is not known


@dataclass(frozen=True)
class Weighting:
    """How tokens count in a loss."""

    dtype: torch.dtype
    mean: bool = False
    class_weight: Tensor | None = None
    token_weight: Tensor | None = None
    divisor: Tensor | None = None


class Tokens(NamedTuple):
    """Flat tensors, with -1 or 0 where a token is ignored."""

    labels: Tensor
    live: int
    factor: Tensor  # token weight over denominator
    label_factor: Tensor  # times the label's class weight


class LargestLabel(NamedTuple):
    """Of all ranks. It travels with `global_divisor`'s result."""

    label: int
    rank: int

    def attach(self, divisor: Tensor) -> None:
        vars(divisor)["_largest_label"] = tuple(self)

    @staticmethod
    def check(divisor: object, vocab: int) -> None:
        label, rank = getattr(divisor, "_largest_label", (-1, 0))
        if label >= vocab:
            raise IndexError(
                f"The targets that rank {rank} gave to global_divisor hold {label}, but the "
                f"vocabulary has {vocab} entries (0 to {vocab - 1}). Resize the head, or mark the "
                "token with ignore_index."
            )


def ordered_sum(values: Tensor) -> Tensor:
    """A sum of a flat tensor. In float64 on the CPU, its order does not depend on the threads."""
    if values.dtype == torch.float64 and values.device.type == "cpu" and values.numel() > 0:
        return values.cumsum(0)[-1].clone()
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


def _to_host(numbers: dict[str, Tensor]) -> dict[str, int]:
    stacked = torch.stack([number.to(torch.int64) for number in numbers.values()])
    return dict(zip(numbers, stacked.tolist(), strict=True))


def _live_mask(target: Tensor, labels: Tensor, ignore_index: int) -> Tensor:
    if ignore_index < 0 and not target.dtype.is_signed:
        # A huge unsigned label wraps to a negative one, which must not pass for ignore_index.
        return torch.ones_like(labels, dtype=torch.bool)
    return labels != ignore_index


def _denominator(weighting: Weighting, label_factor: Tensor) -> Tensor | float:
    """A number where the host has it already."""
    divisor = weighting.divisor
    if divisor is None:
        return ordered_sum(label_factor) if weighting.mean else 1.0
    if divisor.device.type == "cpu":
        return float(divisor)
    return divisor.to(label_factor.device, weighting.dtype)


def _survey(
    live: Tensor, bad: Tensor, factor: Tensor, denominator: Tensor | float, weighting: Weighting
) -> dict[str, int]:
    """The count of live tokens, and of each thing that may be wrong."""
    numbers = {"live": live.sum(), "bad": bad.sum()}
    if not isinstance(denominator, Tensor):
        known = {"zero": denominator == 0, "not_finite": not math.isfinite(denominator)}
        return {**_to_host(numbers), **known}
    numbers["zero"] = denominator == 0
    if weighting.divisor is not None:
        numbers["not_finite"] = denominator - denominator != 0
    else:
        numbers["overflow"] = denominator.abs() == math.inf
        if weighting.token_weight is not None:
            numbers["negative"] = (factor < 0).sum()
    return _to_host(numbers)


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


def reciprocal(divisor: float) -> float:
    """0 for 0, as for any mean over nothing."""
    if not math.isfinite(divisor):
        raise _not_finite(divisor)
    if divisor == 0:
        _warn_no_labels("divisor is 0")
    return 1 / divisor if divisor else 0.0


def select_tokens(
    target: Tensor, vocab: int, ignore_index: int, shift: int, weighting: Weighting
) -> Tokens:
    """Checks the labels and finds each token's share of the loss."""
    labels = target.to(torch.int64)
    live = _shifted(_live_mask(target, labels, ignore_index), shift)
    labels = _shifted(labels, shift)
    in_range = labels.clamp(0, vocab - 1)
    bad = live & (labels != in_range)

    factor = label_factor = live.to(weighting.dtype)
    if weighting.token_weight is not None:
        weights = _shifted(weighting.token_weight.to(weighting.dtype), shift)
        factor = label_factor = torch.where(live, weights, factor)
    if weighting.class_weight is not None:
        classes = weighting.class_weight.index_select(0, in_range).to(weighting.dtype)
        label_factor = torch.where(live, factor * classes, factor)
    denominator = _denominator(weighting, label_factor)

    found = _survey(live, bad, factor, denominator, weighting)
    if found["bad"]:
        raise _bad_label(name_first("target", target, bad, shift), vocab, ignore_index)
    if found.get("negative") and weighting.token_weight is not None:
        raise ValueError(
            f"{name_first('token_weight', weighting.token_weight, factor < 0, shift)}. Negative "
            'weights have no mean: pass a divisor, or use reduction="sum".'
        )
    if found.get("overflow"):
        raise ValueError(
            f"The tokens' weights sum to infinity in {weighting.dtype}. Scale them down."
        )
    if found.get("not_finite"):
        raise _not_finite(float(denominator))
    if found["zero"]:
        reason = "The tokens' weights sum to 0" if found["live"] else "Every label is ignored"
        _warn_no_labels(reason if weighting.divisor is None else "divisor is 0")
        return Tokens(
            torch.full_like(labels, -1), 0, torch.zeros_like(factor), torch.zeros_like(factor)
        )
    labels = labels.masked_fill(~live, -1)
    return Tokens(labels, found["live"], factor / denominator, label_factor / denominator)
