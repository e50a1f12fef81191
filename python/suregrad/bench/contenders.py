"""Our loss and its peers, each as a forward and backward pass, and the float64 answer."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from suregrad.bench.workloads import Batch, Workload
from suregrad.losses.functional import linear_cross_entropy

OURS = "suregrad"
PYTORCH_PEERS = "eager", "compile", "chunked"
PEERS = *PYTORCH_PEERS, "liger", "cce"
# Rows for comparison, which never count as the best peer: the bare matrix products, and our loss
# with other options.
PRODUCTS = "products"
VARIANTS: dict[str, dict[str, Any]] = {
    "portable": {"backend": "portable"},
    "1GiB": {"memory_budget": 1 << 30},
}
NAMES = *PEERS, PRODUCTS, *VARIANTS

LossFunction = Callable[[Tensor, Tensor, Tensor], Tensor]


class Outcome(NamedTuple):
    loss: Tensor
    gradients: tuple[Tensor, ...]


def _loss_scale(workload: Workload) -> float:
    """float16 is trained with a loss scale, without which its gradients would be subnormal."""
    return 4096.0 if workload.dtype == "float16" else 1.0


@dataclass(frozen=True)
class Contender:
    name: str
    workload: Workload
    batch: Batch
    function: LossFunction

    def __call__(self) -> Outcome:
        batch = self.batch
        loss = self.function(batch.input, batch.weight, batch.target)
        if self.workload.reduction == "none":
            loss = (loss * batch.token_weight).sum()
        gradients = torch.autograd.grad(loss * _loss_scale(self.workload), batch.trained)
        return Outcome(loss.detach(), gradients)


def _unfused(reduction: str, softcap: float | None) -> LossFunction:
    def loss(input: Tensor, weight: Tensor, target: Tensor) -> Tensor:
        logits = F.linear(input, weight)
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        if softcap:
            logits = softcap * torch.tanh(logits / softcap)
        return F.cross_entropy(logits, target, reduction=reduction)

    return loss


def _chunked(workload: Workload) -> LossFunction:
    options = getattr(torch.nn, "LinearCrossEntropyOptions", None)
    if options is None:
        raise NotImplementedError(f"torch {torch.__version__} does not have it")
    if workload.softcap:
        raise NotImplementedError("it has no softcap")
    function: Callable[..., Tensor] = vars(F)["linear_cross_entropy"]
    return lambda *tensors: function(*tensors, reduction=workload.reduction, options=options())


def _liger(workload: Workload) -> LossFunction:
    kind = import_module("liger_kernel.transformers").LigerFusedLinearCrossEntropyLoss
    loss = kind(reduction=workload.reduction, softcap=workload.softcap)
    return lambda input, weight, target: loss(weight, input, target)


def _cut_cross_entropy(workload: Workload) -> LossFunction:
    """At its defaults, under which it drops small gradients."""
    function = import_module("cut_cross_entropy").linear_cross_entropy
    return functools.partial(function, softcap=workload.softcap, reduction=workload.reduction)


def bare_products(batch: Batch) -> Callable[[], list[Tensor]]:
    """Those that no loss can do without, on the live tokens and with nothing between them."""
    input, weight = batch.live_only().input.detach(), batch.weight.detach()

    def multiply() -> list[Tensor]:
        logits = input @ weight.T
        return [logits @ weight, *([logits.T @ input] if batch.weight.requires_grad else [])]

    return multiply


def ours(workload: Workload, batch: Batch, name: str = OURS, **options: Any) -> Contender:
    options.update(reduction=workload.reduction, softcap=workload.softcap)
    return Contender(
        name, workload, batch, lambda *tensors: linear_cross_entropy(*tensors, **options)
    )


def peer(name: str, workload: Workload, batch: Batch) -> Contender:
    """On the CPU a peer gets its best case: the ignored rows are dropped before the clock starts.

    On a GPU it gets the batch as a trainer gives it.
    """
    special = {"chunked": _chunked, "liger": _liger, "cce": _cut_cross_entropy}.get(name)
    function = special(workload) if special else _unfused(workload.reduction, workload.softcap)
    if name == "compile":
        torch.compiler.reset()
        function = torch.compile(function, dynamic=False)
    return Contender(name, workload, batch.live_only() if batch.input.is_cpu else batch, function)


def exact_outcome(workload: Workload, batch: Batch) -> Outcome:
    """The unfused formula in float64 on the live tokens, some hundreds at a time."""
    batch = batch.live_only()
    input, weight = (x.detach().double().requires_grad_(x.requires_grad) for x in batch[:2])
    shares = batch.token_weight.double()
    if workload.reduction != "none":
        shares.fill_(1 / workload.live if workload.reduction == "mean" else 1)
    function = _unfused("none", workload.softcap)
    total = input.new_zeros(())
    step = max(1, 2**26 // workload.vocab)
    for rows in (slice(start, start + step) for start in range(0, workload.live, step)):
        loss = function(input[rows], weight, batch.target[rows]) @ shares[rows]
        (loss * _loss_scale(workload)).backward()
        total += loss.detach()
    return Outcome(total, tuple(x.grad for x in (input, weight) if x.grad is not None))
