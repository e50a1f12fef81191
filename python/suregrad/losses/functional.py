"""The loss functions that users call. torch.compile traces them, down to one operator each."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from suregrad.backends.audit import audited
from suregrad.backends.interface import Head, Wanted
from suregrad.distributed import world
from suregrad.losses import (
    arguments,
    checks,
    dtensors,
    logit_stats,
    loss_operator,
    multi_head,
    stats_operator,
)
from suregrad.losses.signatures import (
    LossOptions,
    StatsOptions,
    StatsOutputs,
)
from suregrad.losses.soft.functional import cross_entropy_of_probabilities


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

    def token_stats(self, target: Tensor, options: dict[str, Any]) -> Any:
        raise NotImplementedError


def _check_linear(
    input: Tensor, linear_weight: Tensor, linear_bias: Tensor | None
) -> torch.dtype | None:
    """Returns what autocast rounds the operands to."""
    checks.check_head(input, linear_weight, linear_bias)
    return checks.autocast_dtype(input, linear_weight, linear_bias)


def _loss(
    head: Head,
    target: Tensor,
    *,
    reduction: str,
    ignore_index: int | None,
    label_smoothing: float = 0.0,
    token_weight: Tensor | None = None,
    divisor: float | Tensor | None = None,
    shift: int = 0,
    z_loss: float = 0.0,
    live: int | None = None,
) -> Tensor:
    checks.check_reduction(reduction)
    if token_weight is not None:
        checks.check_token_weight(token_weight, target)
    options = LossOptions(
        target,
        token_weight,
        checks.divisor_tensor(divisor, reduction),
        reduction,
        checks.ignore_index(ignore_index),
        checks.shift(shift, target),
        checks.label_smoothing(label_smoothing),
        checks.z_loss(z_loss),
        arguments.needs_of(head),
        torch.compiler.is_compiling(),
        live,
    )
    return loss_operator.compute(head, options).loss


def _linear_loss(
    linear: tuple[Tensor, Tensor, Tensor | None],
    target: Tensor,
    round_to: torch.dtype | None,
    *,
    weight: Tensor | None,
    logit_scale: float | Tensor,
    softcap: float | None,
    memory_budget: int | None,
    backend: str,
    **options: Any,
) -> Tensor:
    """The loss of a [V, D] head that has been checked."""
    input, vocab = linear[0], linear[1].shape[0]
    is_soft = checks.holds_probabilities(target, (*input.shape[:-1], vocab), input.device)
    if not is_soft:
        checks.check_target_of(input, target)
    head = arguments.head(
        *linear,
        weight,
        round_to,
        logit_scale=logit_scale,
        softcap=softcap,
        memory_budget=memory_budget,
        backend=backend,
    )
    return (cross_entropy_of_probabilities if is_soft else _loss)(head, target, **options)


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
    logit_scale: float | Tensor = 1.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    memory_budget: int | None = None,
    backend: str = "auto",
) -> Tensor:
    """The cross-entropy of ``F.linear(input, linear_weight, linear_bias)``, within a memory budget.

    Args:
        input: Hidden states, ``[..., D]``. The rows of ignored tokens are never read.
        linear_weight: The head, ``[V, D]``. It may be a DTensor that is sharded on V. As in torch,
            ``[V, d1, ..., D]`` is one head for each position in the extra dimensions.
        target: Labels, ``[...]``, of any integer dtype, or class probabilities, ``[..., V]``.
        linear_bias: ``[V]``.
        weight: Class weights, ``[V]``.
        reduction: ``"mean"``, ``"sum"`` or ``"none"``. The mean divides by the sum of
            ``token_weight * weight[target]`` over the live tokens.
        ignore_index: The label of tokens that do not count.
        label_smoothing: As in ``F.cross_entropy``.
        token_weight: Multiplies each token's loss. It has ``target``'s shape.
        divisor: Replaces the mean's denominator, as under gradient accumulation.
        shift: Position t is scored against ``target[..., t + shift]`` and its ``token_weight``.
        logit_scale: Multiplies the logits. A tensor broadcasts to one value for each position.
        softcap: Then turns each logit z into ``softcap * tanh(z / softcap)``.
        z_loss: Adds ``z_loss * logsumexp(z) ** 2`` to each token's loss.
        memory_budget: Bytes of scratch memory. The default is 256 MiB, or 1/32 of an accelerator's
            memory if that is more, and it gives way if an allocation fails.
        backend: ``"auto"``, ``"native"``, ``"portable"``, ``"gpu"`` or ``"reference"``.

    Returns:
        The loss, in float32 (float64 for float64 inputs). A mean over no live token is 0, with zero
        gradients and a `NoLabelsWarning`.

    Raises:
        IndexError: A label is outside the vocabulary.
        BackendError: The backend cannot run, or one of its operations gave a wrong result.
    """
    options: dict[str, Any] = {
        "weight": weight,
        "logit_scale": logit_scale,
        "softcap": softcap,
        "memory_budget": memory_budget,
        "backend": backend,
        "reduction": reduction,
        "ignore_index": ignore_index,
        "label_smoothing": label_smoothing,
        "token_weight": token_weight,
        "divisor": divisor,
        "shift": shift,
        "z_loss": z_loss,
    }
    if world.is_dtensor(linear_weight) or world.is_dtensor(input):
        options["linear_bias"] = linear_bias
        return dtensors.cross_entropy(linear_cross_entropy, input, linear_weight, target, **options)  # type: ignore[no-any-return]
    if isinstance(linear_weight, Tensor) and linear_weight.ndim > 2:
        options["linear_bias"] = linear_bias
        return multi_head.cross_entropy(_linear_loss, input, linear_weight, target, **options)  # type: ignore[no-any-return]
    round_to = _check_linear(input, linear_weight, linear_bias)
    return _linear_loss((input, linear_weight, linear_bias), target, round_to, **options)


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
    logit_scale: float | Tensor = 1.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    backend: str = "auto",
) -> Tensor:
    """The cross-entropy of logits that exist already. Only their gradient is as large as they are.

    ``input`` is ``[C]``, ``[N, C]`` or ``[N, C, d1, ...]``, as in ``F.cross_entropy``, and class
    probabilities have its shape. The other arguments are those of `linear_cross_entropy`.
    """
    options: dict[str, Any] = {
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
    return score_logits(input, target, **options)


def score_logits(
    input: Tensor, target: Tensor, *, live: int | None = None, **options: Any
) -> Tensor:
    """`cross_entropy`. A caller that has checked the labels gives their `live` count."""
    if isinstance(input, DeferredLogits):
        return input.score(target, options)
    target = checks.check_logits(input, target)
    head = arguments.head(
        input.movedim(1, -1) if input.ndim > 2 else input,
        None,
        None,
        options.pop("weight"),
        None,
        logit_scale=options.pop("logit_scale", 1.0),
        softcap=options.pop("softcap", None),
        backend=options.pop("backend", "auto"),
    )
    if target.is_floating_point():
        return cross_entropy_of_probabilities(head, target, **options)
    return _loss(head, target, live=live, **options)


@audited
def _stats_of_logits(logits: Tensor, target: Tensor, options: dict[str, Any]) -> TokenStats:
    if isinstance(logits, DeferredLogits):
        return logits.token_stats(target, options)  # type: ignore[no-any-return]
    if not isinstance(logits, Tensor) or not logits.is_floating_point() or not logits.ndim:
        raise TypeError("Without a linear_weight, input must be floating-point logits, [..., V].")
    tokens = logit_stats.Tokens(logits, target, options)
    found = tokens.stats(logits.reshape(-1, logits.shape[-1]), slice(None))
    return TokenStats(*(each.view(target.shape) for each in found))


def token_stats(
    input: Tensor,
    linear_weight: Tensor | None = None,
    target: Tensor | None = None,
    *,
    linear_bias: Tensor | None = None,
    ignore_index: int | None = -100,
    shift: int = 0,
    logit_scale: float | Tensor = 1.0,
    softcap: float | None = None,
    memory_budget: int | None = None,
    backend: str = "auto",
) -> TokenStats:
    """Each token's log-probability, entropy, logsumexp and argmax, without the logits.

    The first three are differentiable, alone or together. The arguments are those of
    `linear_cross_entropy`. ``token_stats(logits, target)`` takes a fused model's deferred logits,
    ``[..., V]``, in the place of the hidden states and the weight. Real logits will do too.
    """
    options: dict[str, Any] = {
        "ignore_index": ignore_index,
        "shift": shift,
        "logit_scale": logit_scale,
        "softcap": softcap,
        "memory_budget": memory_budget,
        "backend": backend,
    }
    if target is None:
        if not isinstance(linear_weight, Tensor) or linear_weight.is_floating_point():
            raise TypeError(
                "token_stats needs a target, which holds an integer label for each token."
            )
        target = linear_weight
        linear_weight = None
    if linear_weight is None:
        if linear_bias is not None:
            raise ValueError("linear_bias is given without a linear_weight. Add it to the logits.")
        return _stats_of_logits(input, target, options)
    if world.is_dtensor(linear_weight) or world.is_dtensor(input):
        options["linear_bias"] = linear_bias
        return TokenStats(
            *dtensors.token_stats(token_stats, input, linear_weight, target, **options)
        )
    wanted = Wanted(entropy=True, argmax=True)
    found = chosen_token_stats((input, linear_weight, linear_bias), target, wanted, **options)
    return TokenStats(found.logprob, found.entropy, found.logsumexp, found.argmax)


def chosen_token_stats(
    linear: tuple[Tensor, Tensor, Tensor | None],
    target: Tensor,
    wanted: Wanted,
    *,
    ignore_index: int | None,
    shift: int = 0,
    live: int | None = None,
    **head_options: Any,
) -> StatsOutputs:
    """`token_stats`, with a choice of those that cost extra. `live` is as for `score_logits`."""
    round_to = _check_linear(*linear)
    checks.check_target_of(linear[0], target)
    head = arguments.head(*linear, None, round_to, **head_options)
    options = StatsOptions(
        target,
        checks.ignore_index(ignore_index),
        checks.shift(shift, target),
        wanted.smooth,
        wanted.entropy,
        wanted.argmax,
        arguments.needs_of(head),
        torch.compiler.is_compiling(),
        live,
    )
    return stats_operator.compute(head, options)
