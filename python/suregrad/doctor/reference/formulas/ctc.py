"""The loss of connectionist temporal classification, by the forward-backward algorithm."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from suregrad.doctor.host import Array
from suregrad.doctor.reference.rules import Arguments, rule
from suregrad.doctor.reference.sampling import Axis, Split, TensorAxes
from suregrad.doctor.reference.values import Value, precision, rounded, sum_unit


class _Alignments(NamedTuple):
    """Of one sequence. The tables are [time, state]; the states are its labels amid blanks."""

    states: Array
    log_alpha: Array
    occupancy: Array  # the probability of each state, given the whole sequence
    loss: float
    error: float  # of any of the logarithms that matter


def _log_alpha(scores: Array, states: Array) -> Array:
    """The log-probability of all paths that are in each state at each time."""
    skips = np.where(states[2:] != states[:-2], 0.0, -np.inf)
    table = np.full(scores.shape, -np.inf)
    table[:1, :2] = scores[:1, :2]
    for time in range(1, len(scores)):
        before, now = table[time - 1], table[time - 1].copy()
        now[1:] = np.logaddexp(now[1:], before[:-1])
        now[2:] = np.logaddexp(now[2:], before[:-2] + skips)
        table[time] = now + scores[time]
    return table


def _align(log_probs: Value, labels: Array, blank: int) -> _Alignments:
    states = np.full(2 * len(labels) + 1, blank)
    states[1::2] = labels
    chosen = log_probs[:, states]
    scores = chosen.value
    alpha, beta = _log_alpha(scores, states), np.flip(_log_alpha(np.flip(scores), states[::-1]))
    if not len(scores):
        return _Alignments(states, alpha, alpha, np.inf if len(labels) else 0.0, 0.0)
    loss = -np.logaddexp.reduce(alpha[-1, -2:])
    possible = np.isfinite(alpha + beta)
    occupancy = np.where(possible, np.exp(alpha + beta - scores + loss), 0.0)
    size = np.sum(occupancy * np.abs(scores), where=possible) + len(scores)
    error = sum_unit(len(scores)) / 4 * size + np.sum(occupancy * chosen.errors, where=possible)
    return _Alignments(states, alpha, occupancy, float(loss), float(error))


def _integers(lengths: Any) -> Array:
    return np.ravel(lengths.value if isinstance(lengths, Value) else lengths)


def _sequences(
    log_probs: Value, targets: Value, lengths: tuple[Any, Any], blank: int, rows: Array | None
) -> Iterator[_Alignments]:
    """`rows` says which of the batch's sequences `log_probs` holds."""
    times, counts = map(_integers, lengths)
    for place, row in enumerate(range(len(times)) if rows is None else rows):
        labels = targets.value[row] if targets.ndim == 2 else targets.value[counts[:row].sum() :]
        yield _align(log_probs[: times[row], place], labels[: counts[row]], blank)


def _forward_axes(given: Arguments) -> list[Split]:
    batch = Axis(given.args[0].shape[1])
    results: dict[int, TensorAxes] = {0: [batch], 1: [batch, None, None]}
    return [Split({0: [batch, None]}, results, positions={"rows": batch})]


@rule("_ctc_loss", _forward_axes, sees_results=True, results_optional=True)
def _ctc_loss(
    log_probs: Value, targets: Value, *rest: Any, results: Any, rows: Array | None = None
) -> list[Value | None]:
    found = list(_sequences(log_probs, targets, rest[:2], rest[2] if rest[2:] else 0, rows))
    losses = rounded(np.array([x.loss for x in found]), np.array([x.error for x in found]))
    width = 2 * _integers(rest[1]).max(initial=0) + 1
    if not results or results[1].shape != (len(found), log_probs.shape[0], width):
        return [losses, None]
    # A kernel need not fill in the states that no likely path visits.
    table, errors = np.zeros(results[1].shape), np.full(results[1].shape, np.inf)
    for place, each in enumerate(found):
        filled: Any = place, *map(slice, each.log_alpha.shape)
        table[filled] = each.log_alpha
        errors[filled] = np.where(each.occupancy > 1e-4, 2 * each.error, np.inf)
    return [losses, rounded(table, errors)]


def _backward_axes(given: Arguments) -> list[Split]:
    batch = Axis(given.args[1].shape[1])
    arguments: dict[int, TensorAxes] = {0: [batch], 1: [batch, None]}
    return [Split(arguments, {0: [batch, None]}, positions={"rows": batch}, barely_read=(6,))]


@rule("_ctc_loss_backward", _backward_axes)
def _ctc_loss_backward(
    upstream: Value, log_probs: Value, targets: Value, *rest: Any, rows: Array | None = None
) -> Value:
    """torch gives the gradient of the logits behind a log-softmax, which adds the probabilities."""
    blank, zero_infinity = (*rest[4:], False)[:2]
    slopes, errors = np.zeros((2, *log_probs.shape))
    for place, each in enumerate(_sequences(log_probs, targets, rest[:2], blank, rows)):
        live = slice(len(each.occupancy)), place
        if each.loss == np.inf:
            errors[live] = 0.0 if zero_infinity else np.inf
            continue
        probabilities, by_class = np.exp(log_probs.value[live]), np.zeros(slopes[live].shape)
        np.add.at(by_class.T, each.states, each.occupancy.T)
        slopes[live] = probabilities - by_class
        errors[live] = (by_class + 1e-6) * np.expm1(2 * each.error)
        errors[live] += np.where(probabilities > 0, precision().unit * probabilities, np.inf)
    return Value(slopes, errors) * upstream.reshape(-1, 1)
