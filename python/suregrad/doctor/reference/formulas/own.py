"""suregrad's own operators, in float64 and a range of the vocabulary at a time."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from suregrad.backends.interface import Coefficients
from suregrad.backends.planner.schedule import IN_FORWARD
from suregrad.doctor.host import Array
from suregrad.doctor.reference.rules import Formula, Unverifiable, rule
from suregrad.doctor.reference.sampling import Split
from suregrad.doctor.reference.values import PRECISIONS, Value, precision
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

_TILE_ELEMENTS = 1 << 20
_MOST_PRODUCTS = 1 << 36
_BEFORE_GRADIENTS = LossOutputs._fields.index("input_gradient")


class _Stats(NamedTuple):
    nll: Array
    smooth: Array
    logsumexp: Array
    entropy: Array


def check_size(products: int) -> None:
    if products > _MOST_PRODUCTS:
        raise Unverifiable("it is too large for float64; its backend passed its first-use check")


def _largest(x: Array) -> float:
    return float(np.maximum(x.max(initial=0), -x.min(initial=0)))


def as_rounded(x: Value, dtype: torch.dtype | None) -> Array:
    if dtype is None:
        return x.value
    if dtype == torch.float16:
        return x.value.astype(np.float16).astype(float)
    mantissa, exponent = np.frexp(x.value)
    rounded: Array = np.ldexp(np.rint(mantissa * 256) / 256, exponent)
    return rounded


def likeliest(tiles: Iterable[Array], count: int) -> Array:
    """The entries of each row's largest logits, in order. One that rounding may decide is NaN."""
    kept: list[Array] = []
    start = 0
    for z in tiles:
        both = np.stack([z, np.broadcast_to(np.arange(start, start + z.shape[1]), z.shape)])
        both, start = np.concatenate([*kept, both], 2), start + z.shape[1]
        best = np.argpartition(-both[0], min(count, both.shape[2] - 1), 1)[:, : count + 1]
        kept = [np.take_along_axis(both, best[None], 2)]
    z, entries = np.take_along_axis(kept[0], np.argsort(-kept[0][:1], 2), 2)
    doubt = (1e-3 + precision().unit + precision().product) * (1 + np.abs(z))
    clear = -np.diff(z, prepend=np.inf, append=-np.inf)
    return np.where(np.minimum(clear[:, :-1], clear[:, 1:]) > doubt, entries, np.nan)[:, :count]


class LiveTokens:
    """The live tokens of an operator's call, whose head holds a Value for each tensor."""

    def __init__(self, head: Any, labels: Array) -> None:
        self.head, self.live = head, labels >= 0
        self.labels = labels[self.live]
        rows = head.input.reshape(-1, head.input.shape[-1])[self.live]
        check_size(rows.shape[0] * rows.shape[1] * (head.vocab if head.linear_weight else 1))
        self.rows = rows
        self.hidden: Any = as_rounded(rows, head.round_to) if head.linear_weight else None
        self.scale = np.asarray(head.logit_scale)
        if head.token_scale is not None:
            self.scale = self.scale * head.token_scale.value[self.live, None]
        weights = head.class_weight
        self.class_weight = np.ones(head.vocab) if weights is None else weights.value

    def tiles(self) -> Iterator[tuple[slice, Any, Array, Array]]:
        """Each tile's entries, rows of the head, logits, and the logits' slopes."""
        head = self.head
        length = max(_TILE_ELEMENTS // max(len(self.labels), 1024), 1)
        for entries in (slice(at, at + length) for at in range(0, head.vocab, length)):
            if self.hidden is None:
                weight, z = None, self.rows[:, entries].value
            else:
                weight = as_rounded(head.linear_weight[entries], head.round_to)
                z = self.hidden @ weight.T
                if head.linear_bias is not None:
                    z += as_rounded(head.linear_bias[entries], head.round_to)
            z, slope = z * self.scale, self.scale
            if head.softcap:
                squashed = np.tanh(z / head.softcap)
                z, slope = head.softcap * squashed, slope * (1 - squashed * squashed)
            yield entries, weight, z, slope

    def _labels_in(self, entries: slice) -> tuple[Array, Array]:
        """The rows whose label is among these entries, and its column in their tile."""
        rows = np.flatnonzero((entries.start <= self.labels) & (self.labels < entries.stop))
        return rows, self.labels[rows] - entries.start

    def stats(self) -> _Stats:
        lse = np.full(len(self.labels), -np.inf)
        picked, weighted, expected = np.zeros((3, len(self.labels)))
        for entries, _, z, _ in self.tiles():
            top = np.maximum(np.maximum(lse, z.max(1)), -1e300)
            terms, earlier = np.exp(z - top[:, None]), np.exp(lse - top)
            sum_exp = earlier + terms.sum(1)
            moment = earlier * expected + np.where(terms > 0, terms * z, 0).sum(1)
            lse, expected = top + np.log(sum_exp), np.where(sum_exp > 0, moment / sum_exp, 0)
            rows, columns = self._labels_in(entries)
            picked[rows] = z[rows, columns]
            weighted += z @ self.class_weight[entries]
        return _Stats(lse - picked, lse * self.class_weight.sum() - weighted, lse, lse - expected)

    def gradients(self, stats: _Stats, needs: Sequence[bool], factors: Sequence[Any]) -> list[Any]:
        """Of the sum of nll, smooth, logsumexp, its square and entropy, each times its factor."""
        nll, smooth, plain, squared, entropy = (np.reshape(each, (-1, 1)) for each in factors)
        lse, head = stats.logsumexp[:, None], self.head
        of_p = nll + smooth * self.class_weight.sum() + plain + 2 * squared * lse
        to_rows = np.zeros(self.rows.shape, np.float32 if self.hidden is None else float)
        to_weight, to_bias, terms = [], [], np.zeros(3)
        for entries, weight, z, slope in self.tiles():
            p = np.exp(z - lse)
            surprise = np.where(p > 0, z - lse + stats.entropy[:, None], 0) if entropy.any() else 0
            to_z, (rows, columns) = p * (of_p - entropy * surprise), self._labels_in(entries)
            to_z[rows, columns] -= np.broadcast_to(nll, lse.shape)[rows, 0]
            to_z = slope * (to_z - smooth * self.class_weight[entries])
            if weight is None:
                to_rows[:, entries] = to_z
            else:
                sizes = [_largest(each) for each in (to_z, weight, self.hidden)]
                terms = np.maximum(terms, sizes[0] * np.array([*sizes[1:], 1]))
                to_rows += to_z @ weight
                to_weight.append((to_z.T @ self.hidden).astype(np.float32) if needs[1] else None)
                to_bias.append(to_z.sum(0))
        found = [self.for_every_token(to_rows).reshape(head.input.shape) if needs[0] else None]
        found += [
            np.concatenate(x) if need else None
            for x, need in zip((to_weight, to_bias), needs[1:], strict=True)
        ]
        pairs = zip(found, terms, strict=True)
        return [None if x is None else self.with_tolerance(x, term) for x, term in pairs]

    def for_every_token(self, values: Array) -> Array:
        result = np.zeros((len(self.live), *values.shape[1:]), values.dtype)
        result[self.live] = values
        return result

    def with_tolerance(self, values: Array, term: float) -> Value:
        """Relative to the whole gradient, or to the largest `term` of its sums if those cancel."""
        now = PRECISIONS.get(self.head.round_to, precision())
        unit = max(4 * (now.unit + precision().product), 1e-3)
        return Value(
            values, float(unit * np.abs(values).max(initial=0) + now.unit * term + now.tiny)
        )

    def statistic(self, values: Array, size: Any) -> Value:
        return Value(values, (1e-4 + precision().product) * (np.abs(values) + size))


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


def _results_of_loss(given: Any) -> list[Split]:
    """The loss, what backward needs, and the gradients if forward has computed them."""
    head, options = parse(LossOptions, given.args)
    has_gradients = passes.schedule_of(head, loss_operator.request_of(options)) == IN_FORWARD
    return whole(given) if has_gradients else whole(given, _BEFORE_GRADIENTS)


@rule("suregrad::loss", _results_of_loss, product="matmul", knows_wanted=True)
def _loss(*arguments: Any, wanted: Collection[int]) -> dict[int, Any]:
    head, options = parse(LossOptions, arguments)
    labels = _labels(options)
    call = LiveTokens(head, labels)
    factor = np.ones(len(call.labels))
    if options.token_weight is not None:
        factor = _shifted(options.token_weight.value, options.shift, 0)[call.live] * 1.0
    label_weight = call.class_weight[call.labels]
    if options.reduction == "mean":
        divisor = (
            (factor * label_weight).sum() if options.divisor is None else options.divisor.value
        )
        factor, labels = (factor / divisor, labels) if divisor else (factor * 0, labels * 0 - 1)
    stats, smoothing = call.stats(), options.label_smoothing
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
    if len(wanted) > _BEFORE_GRADIENTS:
        coefficients = *factors, 0, factor * options.z_loss, 0
        gradients = call.gradients(stats, options.needs, coefficients)
        found.update(zip(GradientOutputs._fields, gradients, strict=True))
    return by_position(LossOutputs, **found)


@operator("token_stats")
def _token_stats(*arguments: Any) -> dict[int, Value]:
    head, options = parse(StatsOptions, arguments)
    labels = _labels(options)
    call = LiveTokens(head, labels)
    stats = _Stats._make(map(call.for_every_token, call.stats()))
    size = 1 + np.abs(stats.logsumexp)
    exact = {"logprob": -stats.nll, "entropy": stats.entropy, "logsumexp": stats.logsumexp}
    found = {name: call.statistic(values, size) for name, values in exact.items()}
    if options.with_smooth:
        found["smooth"] = call.statistic(stats.smooth, size * np.abs(call.class_weight).sum())
    if options.with_argmax:
        best = likeliest((z for _, _, z, _ in call.tiles()), 1)
        found["argmax"] = Value(call.for_every_token(best + 1) - 1)
    found |= {"labels": Value(labels), "factor": Value(call.live * 1.0)}
    return by_position(StatsOutputs, **found)


@operator("gradients")
def _gradients(*arguments: Any) -> list[Any]:
    head, options = parse(GradientOptions, arguments)
    call, shape = LiveTokens(head, options.labels.value), options.labels.shape
    given = (getattr(options, name) for name in Coefficients._fields)
    factors = [0 if x is None else x.broadcast_to(shape).value[call.live] for x in given]
    return call.gradients(call.stats(), options.needs, factors)
