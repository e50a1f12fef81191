"""suregrad's own operators for the cross-entropy of one label a token, in float64."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from suregrad.backends.interface import Coefficients
from suregrad.backends.planner.schedule import IN_FORWARD
from suregrad.doctor.host import Array
from suregrad.doctor.reference.formulas import own_large as large
from suregrad.doctor.reference.formulas.own_large import LargeCall, Outputs
from suregrad.doctor.reference.formulas.own_tokens import TokenStats, live_tokens
from suregrad.doctor.reference.rules import Formula, Unverifiable, rule
from suregrad.doctor.reference.sampling import Split
from suregrad.doctor.reference.values import Value, precision
from suregrad.losses import loss_operator, passes
from suregrad.losses.signatures import (
    GradientOptions,
    GradientOutputs,
    LossOptions,
    LossOutputs,
    StatsOptions,
    StatsOutputs,
    parse,
)

_BEFORE_GRADIENTS = LossOutputs._fields.index("input_gradient")


def check_size(products: int) -> None:
    """For an operator whose formula cannot take a sample."""
    if products > large.MOST_PRODUCTS:
        raise Unverifiable("it is too large for float64; its backend passed its first-use check")


def _shifted(x: Array, shift: int, fill: float) -> Array:
    if not shift:
        return x.reshape(-1)
    result = np.full(x.shape, fill, x.dtype)
    result[..., :-shift] = x[..., shift:]
    return result.reshape(-1)


def _labels(options: Any) -> Array:
    target = options.target.value
    return _shifted(np.where(target == options.ignore_index, -1, target), options.shift, -1)


def whole(given: Any, outputs: int = len(LossOutputs._fields)) -> list[Split]:
    """The call is checked whole, not on a sample of its rows, in its first `outputs` outputs."""
    return [
        Split(
            {}, dict.fromkeys(range(outputs), ()), barely_read=range(len(given.args)), bounded=True
        )
    ]


def by_position(outputs_type: Any, **values: Any) -> dict[int, Any]:
    return {outputs_type._fields.index(name): value for name, value in values.items()}


def operator(name: str) -> Callable[[Formula], Formula]:
    return rule(f"suregrad::{name}", whole, product="matmul")


def matrices(head: Any, needs: Sequence[bool], first: int) -> dict[int, Any]:
    """The input and the weight by the numbers of their gradients, if those are wanted."""
    return {first + n: head.operands[n] for n in range(2) if needs[n]}


def _outputs_of_loss(arguments: Sequence[Any]) -> Outputs:
    """The loss, what backward needs, and the gradients if forward has computed them."""
    head, options = parse(LossOptions, arguments)
    if passes.schedule_of(head, loss_operator.request_of(options)) != IN_FORWARD:
        return Outputs(_BEFORE_GRADIENTS, {}, large.products_of(head))
    gradients = matrices(head, options.needs, _BEFORE_GRADIENTS)
    return Outputs(len(LossOutputs._fields), gradients, large.products_of(head))


@large.loss_operator("loss", _outputs_of_loss)
def _loss(arguments: Sequence[Any], outputs: int, sampled: LargeCall | None) -> dict[int, Any]:
    head, options = parse(LossOptions, arguments)
    labels = _labels(options)
    call = live_tokens(head, labels, sampled)
    factor = np.ones(len(call.labels))
    if options.token_weight is not None:
        factor = _shifted(options.token_weight.value, options.shift, 0)[call.live] * 1.0
    label_weight = call.class_weight[call.labels]
    if options.reduction == "mean":
        divisor = (
            (factor * label_weight).sum() if options.divisor is None else options.divisor.value
        )
        factor, labels = (factor / divisor, labels) if divisor else (factor * 0, labels * 0 - 1)
    stats, smoothing = call.stats(bool(options.label_smoothing), False), options.label_smoothing
    factors = factor * label_weight * (1 - smoothing), factor * smoothing / head.vocab
    losses = factors[0] * stats.nll + factor * options.z_loss * stats.logsumexp**2
    losses = call.for_every_token(losses + (factors[1] * stats.smooth if smoothing else 0))
    sizes = call.for_every_token(np.abs(factor * (label_weight + 1) * (1 + abs(stats.logsumexp))))
    if options.reduction != "none":
        losses, sizes = losses.sum(), sizes.sum()
    found = {"loss": call.statistic(losses, sizes)}
    found["labels"] = Value(labels)
    for name, each in (("factor", factor), ("label_factor", factor * label_weight)):
        found[name] = call.statistic(call.for_every_token(each), precision().tiny)
    if outputs > _BEFORE_GRADIENTS:
        coefficients = *factors, 0, factor * options.z_loss, 0
        gradients = call.gradients(stats, options.needs, coefficients)
        found.update(zip(GradientOutputs._fields, gradients, strict=True))
    return by_position(LossOutputs, **found)


def _outputs_of_stats(arguments: Sequence[Any]) -> Outputs:
    head, _ = parse(StatsOptions, arguments)
    return Outputs(len(StatsOutputs._fields), {}, large.products_of(head))


@large.loss_operator("token_stats", _outputs_of_stats)
def _token_stats(arguments: Sequence[Any], _: int, sampled: LargeCall | None) -> dict[int, Value]:
    head, options = parse(StatsOptions, arguments)
    labels = _labels(options)
    call = live_tokens(head, labels, sampled)
    of_live = call.stats(options.with_smooth, options.with_entropy)
    stats = TokenStats._make(map(call.for_every_token, of_live))
    size = 1 + np.abs(stats.logsumexp)
    exact = {"logprob": -stats.nll, "entropy": stats.entropy, "logsumexp": stats.logsumexp}
    found = {name: call.statistic(values, size) for name, values in exact.items()}
    if options.with_smooth:
        found["smooth"] = call.statistic(stats.smooth, size * np.abs(call.class_weight).sum())
    if options.with_argmax:
        found["argmax"] = Value(call.for_every_token(call.argmax() + 1) - 1)
    found |= {"labels": Value(labels), "factor": Value(call.live * 1.0)}
    return by_position(StatsOutputs, **found)


def _outputs_of_gradients(arguments: Sequence[Any]) -> Outputs:
    head, options = parse(GradientOptions, arguments)
    gradients = matrices(head, options.needs, 0)
    return Outputs(len(GradientOutputs._fields), gradients, large.products_of(head))


@large.loss_operator("gradients", _outputs_of_gradients)
def _gradients(arguments: Sequence[Any], _: int, sampled: LargeCall | None) -> dict[int, Any]:
    head, options = parse(GradientOptions, arguments)
    call, shape = live_tokens(head, options.labels.value, sampled), options.labels.shape
    given = (getattr(options, name) for name in Coefficients._fields)
    factors = [0 if x is None else x.broadcast_to(shape).value[call.live] for x in given]
    stats = call.stats(False, options.entropy is not None)
    return dict(enumerate(call.gradients(stats, options.needs, factors)))
