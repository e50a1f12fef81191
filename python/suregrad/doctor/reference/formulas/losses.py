"""The negative log-likelihood. Other losses are checked through their decompositions."""

from typing import Any

import numpy as np

from suregrad.doctor.host import Array
from suregrad.doctor.reference.rules import Arguments, axes_for, rule
from suregrad.doctor.reference.sampling import Split
from suregrad.doctor.reference.values import Value, precision, total, where

_NONE, _MEAN = 0, 1


def _weights(target: Value, weight: Value | None, ignore_index: int) -> tuple[Array, Array, Value]:
    """Which tokens are live, their labels with 0 for the others, and their class weights."""
    live = target.value != ignore_index
    labels = np.where(live, target.value, 0)
    return live, labels, where(live, 1.0 if weight is None else weight[labels], 0.0)


def _cascade(x: Value) -> Value:
    """The CPU adds in the working dtype, but on levels of 16 terms each, so it does not stall."""
    levels = np.log2(max(x.value.size, 2)) / 4
    size = np.abs(np.cumsum(x.value)).max(initial=0) + np.linalg.norm(x.value)
    return total(x).loosened(precision().unit * levels * size)


@rule("nll_loss_forward nll_loss2d_forward", barely_read=(0,))
def _nll_loss(x: Value, target: Value, weight: Any, reduction: int, ignore_index: int) -> Any:
    if x.ndim == 1:
        x, target = x[None], target.reshape(1)
    live, labels, weights = _weights(target, weight, ignore_index)
    picked = x.moved(lambda array: np.take_along_axis(array, labels[:, None], 1)[:, 0])
    losses = where(live, -picked * weights, 0.0)
    if reduction == _NONE:
        return losses
    total_weight = _cascade(weights)
    return _cascade(losses) / total_weight if reduction == _MEAN else _cascade(losses), total_weight


def _backward_axes(given: Arguments) -> list[Split]:
    x = given.args[1]
    if x.ndim == 1:
        return []
    tokens = axes_for(x.shape[:1] + x.shape[2:])
    # A row's only nonzero element could hide from a sample of the classes, so rows stay whole.
    return [Split({0: tokens, 2: tokens}, {0: [tokens[0], None, *tokens[1:]]})]


@rule("nll_loss_backward nll_loss2d_backward", _backward_axes, barely_read=(1,), speed=16)
def _nll_loss_backward(
    upstream: Value, x: Value, target: Value, weight: Any, reduction: int, *rest: Any
) -> Value:
    ignore_index, total_weight = rest
    classes = x.shape[min(1, x.ndim - 1)]
    if x.ndim == 1:
        upstream, target = upstream.reshape(1), target.reshape(1)
    live, labels, weights = _weights(target, weight, ignore_index)
    slopes = where(
        live, -(upstream / total_weight if reduction == _MEAN else upstream) * weights, 0.0
    )

    def spread(array: Array) -> Array:
        result = np.zeros((labels.shape[0], classes, *labels.shape[1:]))
        np.put_along_axis(result, labels[:, None], array[:, None], 1)
        return result

    return slopes.moved(spread)
