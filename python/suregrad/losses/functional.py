"""The loss functions that users call. torch.compile traces them, down to one operator each."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from suregrad.distributed import dtensors, world
from suregrad.losses import checks, loss_operator, operands, schedule, stats_operator
from suregrad.losses.labels import LargestLabel
from suregrad.losses.operators import Head


class TokenStats(NamedTuple):
    """Each has the target's shape. Ignored positions hold 0, 0, 0 and -1."""

    logprob: Tensor
    entropy: Tensor
    logsumexp: Tensor
    argmax: Tensor


class DeferredLogits(Tensor):
    """The base of the logits that a fused model returns, which `cross_entropy` must not read."""

    def score(self, target: Tensor, options: dict[str, Any]) -> Tensor:
        raise NotImplementedError


def _check_linear(
    input: Tensor, linear_weight: Tensor, linear_bias: Tensor | None, target: Tensor
) -> torch.dtype | None:
    """Returns what autocast rounds the operands to."""
    checks.check_head(input, linear_weight, linear_bias)
    checks.check_target_of(input, linear_weight.shape[0], target)
    return checks.autocast_dtype(input, linear_weight, linear_bias)


def _loss(
    head: Head,
    target: Tensor,
    *,
    reduction: str,
    ignore_index: int | None,
    label_smoothing: float,
    token_weight: Tensor | None,
    divisor: float | Tensor | None,
    shift: int,
    z_loss: float,
) -> Tensor:
    checks.check_reduction(reduction)
    if token_weight is not None:
        checks.check_token_weight(token_weight, target)
    needs = schedule.needs_of(head)
    options = loss_operator.Options(
        target,
        token_weight,
        checks.divisor_tensor(divisor, reduction),
        reduction,
        checks.ignore_index(ignore_index),
        checks.shift(shift, target),
        checks.label_smoothing(label_smoothing),
        checks.z_loss(z_loss),
        needs,
        schedule.choose(head, needs, target.numel(), scalar_loss=reduction != "none"),
    )
    return loss_operator.compute(head, options)


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int | None = -100,
    label_smoothing: float = 0.0,
    token_weight: Tensor | None = None,
    divisor: float | Tensor | None = None,
    shift: int = 0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    memory_budget: int | None = None,
    backend: str = "auto",
) -> Tensor:
    """The cross-entropy of ``F.linear(input, linear_weight, linear_bias)``, without the logits.

    Args:
        input: Hidden states, ``[..., D]``. The rows of ignored tokens are never read.
        linear_weight: The head, ``[V, D]``. It may be a DTensor that is sharded on V.
        target: Labels, ``[...]``, of any integer dtype.
        linear_bias: ``[V]``.
        weight: Class weights, ``[V]``.
        reduction: ``"mean"``, ``"sum"`` or ``"none"``. The mean divides by the sum of
            ``token_weight * weight[target]`` over the live tokens.
        ignore_index: The label of tokens that do not count.
        label_smoothing: As in ``F.cross_entropy``.
        token_weight: Multiplies each token's loss. It has ``target``'s shape.
        divisor: Replaces the mean's denominator, as under gradient accumulation.
        shift: Position t is scored against ``target[..., t + shift]`` and its ``token_weight``.
        logit_scale: Multiplies the logits.
        softcap: Then turns each logit z into ``softcap * tanh(z / softcap)``.
        z_loss: Adds ``z_loss * logsumexp(z) ** 2`` to each token's loss.
        memory_budget: Bytes of scratch memory; 256 MiB by default.
        backend: ``"auto"``, ``"native"``, ``"portable"``, ``"gpu"`` or ``"reference"``.

    Returns:
        The loss, in float32 (float64 for float64 inputs). A mean over no live token is 0, with zero
        gradients and a `NoLabelsWarning`.

    Raises:
        IndexError: A label is outside the vocabulary.
        BackendError: The backend cannot run, or failed its first-use check.
    """
    head_options: dict[str, Any] = {
        "logit_scale": logit_scale,
        "softcap": softcap,
        "memory_budget": memory_budget,
        "backend": backend,
    }
    loss_options: dict[str, Any] = {
        "reduction": reduction,
        "ignore_index": ignore_index,
        "label_smoothing": label_smoothing,
        "token_weight": token_weight,
        "divisor": divisor,
        "shift": shift,
        "z_loss": z_loss,
    }
    if world.is_dtensor(linear_weight) or world.is_dtensor(input):
        options = {"linear_bias": linear_bias, "weight": weight, **head_options, **loss_options}
        return dtensors.cross_entropy(linear_cross_entropy, input, linear_weight, target, **options)  # type: ignore[no-any-return]
    round_to = _check_linear(input, linear_weight, linear_bias, target)
    if not torch.compiler.is_compiling():
        LargestLabel.check(divisor, linear_weight.shape[0])
    head = operands.head((input, linear_weight, linear_bias), weight, round_to, **head_options)
    return _loss(head, target, **loss_options)


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    reduction: str = "mean",
    ignore_index: int | None = -100,
    label_smoothing: float = 0.0,
    token_weight: Tensor | None = None,
    divisor: float | Tensor | None = None,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    backend: str = "auto",
) -> Tensor:
    """The cross-entropy of logits that exist already. Only their gradient is as large as they are.

    ``input`` is ``[C]``, ``[N, C]`` or ``[N, C, d1, ...]``, as in ``F.cross_entropy``. The other
    arguments are those of `linear_cross_entropy`.
    """
    if isinstance(input, DeferredLogits):
        options = {
            "weight": weight,
            "reduction": reduction,
            "ignore_index": ignore_index,
            "label_smoothing": label_smoothing,
            "token_weight": token_weight,
            "divisor": divisor,
            "logit_scale": logit_scale,
            "softcap": softcap,
            "z_loss": z_loss,
            "backend": backend,
        }
        return input.score(target, options)
    target = checks.check_logits(input, target)
    head = operands.head(
        (input.movedim(1, -1) if input.ndim > 2 else input, None, None),
        weight,
        None,
        logit_scale=logit_scale,
        softcap=softcap,
        memory_budget=None,
        backend=backend,
    )
    return _loss(
        head,
        target,
        reduction=reduction,
        ignore_index=ignore_index,
        label_smoothing=label_smoothing,
        token_weight=token_weight,
        divisor=divisor,
        shift=0,
        z_loss=z_loss,
    )


def token_stats(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    ignore_index: int | None = -100,
    shift: int = 0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    memory_budget: int | None = None,
    backend: str = "auto",
) -> TokenStats:
    """Each token's log-probability, entropy, logsumexp and argmax, without the logits.

    The first three are differentiable, alone or together. The arguments are those of
    `linear_cross_entropy`.
    """
    options: dict[str, Any] = {
        "ignore_index": ignore_index,
        "shift": shift,
        "logit_scale": logit_scale,
        "softcap": softcap,
        "memory_budget": memory_budget,
        "backend": backend,
    }
    if world.is_dtensor(linear_weight) or world.is_dtensor(input):
        options["linear_bias"] = linear_bias
        return TokenStats(
            *dtensors.token_stats(token_stats, input, linear_weight, target, **options)
        )
    return TokenStats(*all_token_stats((input, linear_weight, linear_bias), target, **options)[:4])


def all_token_stats(
    linear: tuple[Tensor, Tensor, Tensor | None],
    target: Tensor,
    *,
    ignore_index: int | None,
    shift: int = 0,
    smooth: bool = False,
    **head_options: Any,
) -> tuple[Tensor, ...]:
    """Those of `token_stats`, and with `smooth` the sum of -log p over the vocabulary."""
    head = operands.head(linear, None, _check_linear(*linear, target), **head_options)
    options = stats_operator.Options(
        target,
        checks.ignore_index(ignore_index),
        checks.shift(shift, target),
        any(schedule.needs_of(head)),
        smooth,
    )
    return stats_operator.compute(head, options)
