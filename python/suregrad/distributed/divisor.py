"""`global_divisor`: a mean's denominator over all micro-batches and ranks."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch import distributed as dist

from suregrad.distributed import world
from suregrad.losses import checks
from suregrad.losses.labels import ANY_VOCAB, LargestLabel, Weighting, select_tokens


def _listed(name: str, value: Any) -> list[Any]:
    if isinstance(value, Tensor):
        return [value]
    if not isinstance(value, Sequence):
        raise TypeError(f"{name} is a {type(value).__name__}, but must be a list of tensors.")
    return list(value)


def _own_share(
    targets: Any, token_weights: Any, weight: Tensor | None, ignore_index: int | None, shift: int
) -> tuple[float, int]:
    """This rank's denominator, and its largest label."""
    targets = _listed("targets", targets)
    shares = (
        [None] * len(targets) if token_weights is None else _listed("token_weights", token_weights)
    )
    if len(shares) != len(targets):
        raise ValueError(f"There are {len(targets)} targets, but {len(shares)} token_weights.")
    total, largest = 0.0, -1
    for target, token_weight in zip(targets, shares, strict=True):
        checks.check_tensor("target", target)
        checks.check_target(target, tuple(target.shape), (-1,), target.device)
        if token_weight is not None:
            checks.check_token_weight(token_weight, target)
        if weight is not None:
            checks.check_tensor("weight", weight)
            checks.check_per_entry("weight", weight, weight.numel(), weight.device)
        classes = None if weight is None else weight.detach().to(target.device)
        weighting = Weighting(torch.float32, False, classes, token_weight)
        vocab = ANY_VOCAB if weight is None else len(weight)
        ignored, ahead = checks.ignore_index(ignore_index), checks.shift(shift, target)
        tokens = select_tokens(target, vocab, ignored, ahead, weighting)
        if tokens.live:
            total += float(tokens.label_factor.detach().cpu().double().sum())
            largest = max(largest, int(tokens.labels.max()))
    return total, largest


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
    that one beyond the vocabulary makes every rank's loss raise, and none is left waiting.

    Args:
        targets: The labels of each micro-batch of this optimizer step.
        token_weights, weight, ignore_index, shift: As the loss will get them.
        group: The data- and context-parallel ranks, as a process group or a mesh. By default, all.
        averaged: Divide by the group's size, because DDP and FSDP average gradients.
    """
    first = targets if isinstance(targets, Tensor) else next(iter(targets or ()), None)
    device = first.device if isinstance(first, Tensor) else torch.device("cpu")
    dtype = torch.float64 if device.type in ("cpu", "cuda") else torch.float32
    arguments = targets, token_weights, weight, ignore_index, shift
    if not world.is_distributed():
        return torch.tensor(_own_share(*arguments)[0], dtype=dtype, device=device)

    group, failure, (total, largest) = world.process_group(group), None, (0.0, -1)
    size, rank = dist.get_world_size(group), dist.get_rank(group)
    try:
        total, largest = _own_share(*arguments)
    except (IndexError, TypeError, ValueError, NotImplementedError) as error:
        failure = error
    sender, bad_label = world.device_for(group, device), isinstance(failure, IndexError)
    news = [rank if failure else -1, rank if bad_label else -1, largest * size + rank]
    failed, mislabelled, top = world.reduced(
        torch.tensor(news, device=sender), group, "MAX"
    ).tolist()
    if failure is not None:
        raise failure
    if mislabelled >= 0:
        raise IndexError(f"Rank {mislabelled} has a label out of range. Its error says where.")
    if failed >= 0:
        raise ValueError(f"global_divisor failed on rank {failed}. Its error says why.")
    summed = world.reduced(torch.tensor(total, dtype=dtype, device=sender), group)
    divisor = (summed / size if averaged else summed).to(device)
    LargestLabel(*divmod(top, size)).attach(divisor)
    return divisor
