"""Losses that torch does not decompose. The others are checked through their decompositions."""

from typing import Any

import numpy as np

from suregrad.doctor.host import Array
from suregrad.doctor.reference.formulas.elementwise import compare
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


def _hinge_slopes(margins: Value, counted: Array, p: float) -> Value:
    """Of max(margin, 0) ** p. Where rounding decides a margin's sign, either slope will do."""
    if p == 2:
        return where(counted, 2 * compare(np.maximum, margins, 0), 0.0)
    is_positive = compare(np.greater, margins, 0)
    return Value(counted * is_positive.value * 1.0, counted * (is_positive.errors != 0) * 1.0)


def _added_up(slopes: Value, dim: int) -> Value:
    """The CPU adds them in the working dtype, and their doubts need not cancel."""
    drift = slopes.shape[dim] * 2.0 ** -precision().digits * np.abs(slopes.value).sum(dim)
    return total(Value(slopes.value), dim).loosened(slopes.errors.sum(dim) + drift)


def _per_score(upstream: Value, slopes: Value, reduction: int, like: Value) -> Value:
    """These losses take the mean over the classes, whatever the reduction."""
    rows, classes = slopes.shape
    divisor = float(classes * rows if reduction == _MEAN else classes)
    return (slopes * upstream.reshape(-1, 1) / divisor).reshape(*like.shape)


@rule("multi_margin_loss_backward")
def _multi_margin_backward(
    upstream: Value,
    x: Value,
    target: Value,
    p: float,
    margin: float,
    weight: Value | None = None,
    reduction: int = _MEAN,
) -> Value:
    scores, labels = x.moved(np.atleast_2d), target.value.reshape(-1, 1)
    is_label = labels == np.arange(scores.shape[1])
    own = scores.moved(lambda array: np.take_along_axis(array, labels, 1))
    slopes = _hinge_slopes(margin - own + scores, ~is_label, p)
    slopes = where(is_label, -_added_up(slopes, 1)[:, None], slopes)
    return _per_score(upstream, slopes if weight is None else slopes * weight[labels], reduction, x)


@rule("multilabel_margin_loss_backward")
def _multilabel_margin_backward(
    upstream: Value, x: Value, target: Value, reduction: int, is_target: Value
) -> Value:
    scores, labels = x.moved(np.atleast_2d), np.atleast_2d(target.value)
    listed = np.logical_and.accumulate(labels >= 0, 1)  # the first negative label ends a row's list
    rows, others = np.arange(len(labels))[:, None], np.atleast_2d(is_target.value) == 0
    slopes = Value(np.zeros(scores.shape))
    for place in range(listed.sum(1).max(initial=0)):
        label = labels[:, place, None]
        terms = _hinge_slopes(1 - scores[rows, label] + scores, others & listed[:, place, None], 1)
        is_label = label == np.arange(scores.shape[1])
        slopes = slopes + where(is_label, -_added_up(terms, 1)[:, None], terms)
    return _per_score(upstream, slopes, reduction, x)
