"""`global_divisor`: a mean's denominator over all micro-batches and ranks."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch import distributed as dist

from suregrad._core import argument_checks
from suregrad.backends import devices
from suregrad.backends.audit import audited
from suregrad.distributed import world
from suregrad.losses import checks
from suregrad.losses.labels import (
    ANY_VOCAB,
    LabelScan,
    LargestLabel,
    Weighting,
    name_first,
    ordered_sum,
)
from suregrad.losses.transfers import to_host


class _Batch(NamedTuple):
    """One micro-batch's labels, as the device has scanned them."""

    scan: LabelScan
    token_weight: Tensor | None
    shift: int

    def faults(self) -> dict[str, Tensor]:
        return {**self.scan.faults, "below_zero": (self.scan.factor < 0).sum()}

    def raise_faults(self) -> None:
        found = to_host(self.faults())
        self.scan.raise_faults(found)
        if found["below_zero"] and self.token_weight is not None:
            negative = self.scan.factor < 0
            raise ValueError(
                f"{name_first('token_weight', self.token_weight, negative, self.shift)}. Negative "
                "weights have no mean: leave token_weights out of global_divisor, to divide by the "
                "token count."
            )


def _listed(name: str, value: Any) -> list[Any]:
    if isinstance(value, Tensor):
        return [value]
    if not isinstance(value, Sequence):
        raise TypeError(f"{name} is a {type(value).__name__}, but must be a list of tensors.")
    return list(value)


def _widest_float(device: torch.device) -> torch.dtype:
    return torch.float64 if device.type in ("cpu", "cuda") else torch.float32


def _batch_of(
    target: Any, token_weight: Any, weight: Any, ignore_index: int | None, shift: int
) -> _Batch:
    argument_checks.check_tensor("target", target)
    checks.check_target(target, tuple(target.shape), target.device)
    if token_weight is not None:
        checks.check_token_weight(token_weight, target)
    vocab, classes = ANY_VOCAB, None
    if weight is not None:
        argument_checks.check_tensor("weight", weight)
        checks.check_per_entry("weight", weight, weight.numel(), weight.device)
        vocab, classes = len(weight), weight.detach().to(target.device)
    weighting = Weighting(_widest_float(target.device), False, classes, token_weight)
    ignored, shift = checks.ignore_index(ignore_index), checks.shift(shift, target)
    return _Batch(LabelScan(target, vocab, ignored, shift, weighting), token_weight, shift)


def _batches(targets: Any, token_weights: Any, *options: Any) -> list[_Batch]:
    targets = _listed("targets", targets)
    shares = (
        [None] * len(targets) if token_weights is None else _listed("token_weights", token_weights)
    )
    if len(shares) != len(targets):
        raise ValueError(f"There are {len(targets)} targets, but {len(shares)} token_weights.")
    return [_batch_of(*pair, *options) for pair in zip(targets, shares, strict=True)]


def _device_of(targets: Any) -> torch.device:
    """The targets' device. It never raises: a rank with bad arguments must join the others."""
    first = targets[0] if isinstance(targets, Sequence) and targets else targets
    return first.device if isinstance(first, Tensor) and not first.is_meta else torch.device("cpu")


def _own_share(
    batches: list[_Batch], dtype: torch.dtype, device: torch.device
) -> tuple[Tensor, Tensor]:
    """This rank's part of the denominator, and its status.

    The status is [2]: the number of faults, and the largest label.
    """
    total = torch.zeros((), dtype=dtype, device=device)
    status = torch.full((2,), -1, device=device)
    for batch in batches:
        scan = batch.scan
        total = total + ordered_sum(scan.label_factor.detach()).to(device, dtype)
        largest = torch.cat([scan.labels, scan.labels.new_full((1,), -1)]).amax()
        faults = torch.stack(list(batch.faults().values())).sum()
        status = torch.maximum(status, torch.stack([faults, largest]).to(device))
    return total, status


def _sender(group: Any, data: torch.device) -> torch.device:
    """The device for the all-reduces.

    Its kind must not depend on the targets, which one rank may lack: a group can have a backend for
    each kind, and ranks that use different ones wait for ever.
    """
    if world.is_capturing():
        return torch.device("cuda", torch.cuda.current_device())
    return world.device_for(group, torch.device("cpu"), data)


def _over_ranks(
    total: Tensor, status: Tensor, group: Any, data: torch.device
) -> tuple[Tensor, Tensor]:
    """The sum of the ranks' totals, and the maximum of their statuses.

    Each item of the status becomes value * world_size + rank, so that it says whose it is.
    """
    sender = _sender(group, data)
    status = world.reduced(
        status.to(sender) * dist.get_world_size() + dist.get_rank(), group, "MAX"
    )
    return world.reduced(total.to(sender).to(_widest_float(sender)), group), status


def _raise_fault(error: Exception | None, batches: list[_Batch], groups: list[Any]) -> NoReturn:
    """Raises this rank's error or else another's, once all know that there is one."""
    try:
        for batch in batches:
            batch.raise_faults()
    except (IndexError, ValueError) as found:
        error = found
    elsewhere = world.shared_error(error, groups) if groups else None
    raise error or elsewhere or AssertionError("A fault was counted, but not found.")


@audited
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
    While a CUDA graph is being captured, a bad label or weight makes the result NaN instead.

    Args:
        targets: The labels of each micro-batch of this optimizer step.
        token_weights, weight, ignore_index, shift: As the loss will get them.
        group: The data- and context-parallel ranks, as a process group or a mesh. By default, all.
        averaged: Divide by the group's size, because DDP and FSDP average gradients.
    """
    device, distributed = _device_of(targets), world.is_distributed()
    if distributed:
        group = world.process_group(group)
        if dist.get_rank(group) < 0:
            raise ValueError(
                f"Rank {dist.get_rank()} is not in group. Pass the group that holds it."
            )
    dtype, error = _widest_float(device), None
    try:
        batches = _batches(targets, token_weights, weight, ignore_index, shift)
        total, status = _own_share(batches, dtype, device)
    except Exception as failure:
        if not distributed or world.is_capturing():
            raise
        batches, error = [], failure  # the other ranks are waiting
        total, status = torch.zeros((), device="cpu"), torch.tensor([1, -1], device="cpu")
    ranks = dist.get_world_size() if distributed else 1
    if distributed:
        total, status = _over_ranks(total, status, group, device)
        total = total / dist.get_world_size(group) if averaged else total
    if devices.is_capturing(status.device):
        return total.masked_fill(status[0] >= ranks, math.nan).to(device)

    # Reading the status is the one wait for the device, unless something is wrong.
    (faults, _), largest = (divmod(each, ranks) for each in status.tolist())
    if faults > 0:
        _raise_fault(error, batches, world.groups_of(group))
    divisor = total.to(dtype).to(device)
    if distributed:
        LargestLabel(*largest).attach(divisor, _listed("targets", targets))
    return divisor
