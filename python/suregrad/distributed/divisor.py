"""`global_divisor`: a mean's denominator over all micro-batches and ranks."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch import distributed as dist

from suregrad.distributed import world
from suregrad.losses import checks
from suregrad.losses.labels import (
    ANY_VOCAB,
    LargestLabel,
    Tokens,
    Weighting,
    name_first,
    select_tokens,
)


def _listed(name: str, value: Any) -> list[Any]:
    if isinstance(value, Tensor):
        return [value]
    if not isinstance(value, Sequence):
        raise TypeError(f"{name} is a {type(value).__name__}, but must be a list of tensors.")
    return list(value)


def _widest_float(device: torch.device) -> torch.dtype:
    return torch.float64 if device.type in ("cpu", "cuda") else torch.float32


def _tokens_of(
    target: Any, token_weight: Any, weight: Any, ignore_index: int | None, shift: int
) -> Tokens:
    checks.check_tensor("target", target)
    checks.check_target(target, tuple(target.shape), (-1,), target.device)
    if token_weight is not None:
        checks.check_token_weight(token_weight, target)
    vocab, classes = ANY_VOCAB, None
    if weight is not None:
        checks.check_tensor("weight", weight)
        checks.check_per_entry("weight", weight, weight.numel(), weight.device)
        vocab, classes = len(weight), weight.detach().to(target.device)
    weighting = Weighting(_widest_float(target.device), False, classes, token_weight)
    ignored, shift = checks.ignore_index(ignore_index), checks.shift(shift, target)
    tokens = select_tokens(target, vocab, ignored, shift, weighting)
    if token_weight is not None and (negative := tokens.factor < 0).any():
        raise ValueError(
            f"{name_first('token_weight', token_weight, negative, shift)}. Negative weights have "
            "no mean: leave token_weights out of global_divisor, to divide by the token count."
        )
    return tokens


def _own_share(targets: Any, token_weights: Any, *options: Any) -> tuple[float, int]:
    """This rank's denominator, and its largest label."""
    targets = _listed("targets", targets)
    shares = (
        [None] * len(targets) if token_weights is None else _listed("token_weights", token_weights)
    )
    if len(shares) != len(targets):
        raise ValueError(f"There are {len(targets)} targets, but {len(shares)} token_weights.")
    total, largest = 0.0, -1
    for target, token_weight in zip(targets, shares, strict=True):
        tokens = _tokens_of(target, token_weight, *options)
        if tokens.live:
            total += float(tokens.label_factor.detach().cpu().double().sum())
            largest = max(largest, int(tokens.labels.max()))
    return total, largest


def _device_of(targets: Any) -> torch.device:
    """It takes anything, because a rank with bad arguments must still join the others."""
    first = targets[0] if isinstance(targets, Sequence) and targets else targets
    return first.device if isinstance(first, Tensor) and not first.is_meta else torch.device("cpu")


def _agree(
    failure: Exception | None, largest: int, group: Any, device: torch.device
) -> LargestLabel:
    """Raises on every rank if any has failed. Ranks are named by their number in the world."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    news = [
        -1 if failure is None else rank,
        rank if isinstance(failure, IndexError) else -1,
        largest * ranks + rank,
    ]
    failed, mislabelled, top = world.reduced(
        torch.tensor(news, device=device), group, "MAX"
    ).tolist()
    if failure is not None:
        raise failure
    if mislabelled >= 0:
        raise IndexError(f"Rank {mislabelled} has a label out of range. Its error says where.")
    if failed >= 0:
        raise ValueError(f"global_divisor failed on rank {failed}. Its error says why.")
    return LargestLabel(*divmod(top, ranks))


def global_divisor(
    targets: Sequence[Tensor] | Tensor,
    *,
    token_weights: Sequence[Tensor] | Tensor | None = None,
    weight: Tensor | None = None,
    ignore_index: int | None = -100,
    shift: int = 0,
    group: Any = None,
    averaged: bool = True,
) -> Tensor:
    """The `divisor` that gives one large batch's mean loss and gradients. A collective call.

    An error on one rank raises on all. The result also carries the largest label of any rank, so
    that one beyond the vocabulary makes every rank's linear loss raise, and none is left waiting.

    Args:
        targets: The labels of each micro-batch of this optimizer step.
        token_weights, weight, ignore_index, shift: As the loss will get them.
        group: The data- and context-parallel ranks, as a process group or a mesh. By default, all.
        averaged: Divide by the group's size, because DDP and FSDP average gradients.
    """
    device = _device_of(targets)
    dtype = _widest_float(device)
    arguments = targets, token_weights, weight, ignore_index, shift
    if not world.is_distributed():
        return torch.tensor(_own_share(*arguments)[0], dtype=dtype, device=device)

    group = world.process_group(group)
    if dist.get_rank(group) < 0:
        raise ValueError(f"Rank {dist.get_rank()} is not in group. Pass the group that holds it.")
    failure, total, largest = None, 0.0, -1
    try:
        total, largest = _own_share(*arguments)
    except Exception as error:  # it is raised once the other ranks know
        failure = error
    sender = world.device_for(group, device)
    largest_label = _agree(failure, largest, group, sender)
    summed = world.reduced(torch.tensor(total, dtype=dtype, device=sender), group)
    divisor = (summed / dist.get_world_size(group) if averaged else summed).to(device)
    largest_label.attach(divisor)
    return divisor
