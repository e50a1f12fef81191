"""A loss's statistics and gradients in float64, a range of the vocabulary at a time."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from suregrad.backends.interface import Head
from suregrad.doctor import host
from suregrad.doctor.host import Array
from suregrad.doctor.reference.formulas import own_large as large
from suregrad.doctor.reference.values import PRECISIONS, Value, precision
from suregrad.losses import stats_operator, usage
from suregrad.losses.signatures import StatsOptions

_TILE_ELEMENTS = 1 << 20
_NO_ENTRY = 1 << 40  # a label that lies in no tile


class TokenStats(NamedTuple):
    nll: Array
    smooth: Array
    logsumexp: Array
    entropy: Array


def largest(x: Array) -> float:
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
        self.scale = np.asarray(head.logit_scale)
        if head.token_scale is not None:
            self.scale = self.scale * head.token_scale.value[self.live, None]
        weights = head.class_weight
        self.class_weight = np.ones(head.vocab) if weights is None else weights.value
        self.class_total = self.class_weight.sum()

    @functools.cached_property
    def rows(self) -> Any:
        return large.flat_head(self.head).input[self.live]

    @functools.cached_property
    def hidden(self) -> Any:
        return as_rounded(self.rows, self.head.round_to) if self.head.linear_weight else None

    def _activated(self, products: Array) -> tuple[Array, Array]:
        """The logits, and their slopes."""
        z, softcap = products * self.scale, self.head.softcap
        if not softcap:
            return z, self.scale
        squashed = np.tanh(z / softcap)
        return softcap * squashed, self.scale * (1 - squashed * squashed)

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
            yield entries, weight, *self._activated(z)

    def _labels_in(self, entries: slice) -> tuple[Array, Array]:
        """The rows whose label is among these entries, and its column in their tile."""
        rows = np.flatnonzero((entries.start <= self.labels) & (self.labels < entries.stop))
        return rows, self.labels[rows] - entries.start

    def stats(self, smooth: bool = True, entropy: bool = True) -> TokenStats:
        """A statistic that is not asked for may hold anything."""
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
        return TokenStats(lse - picked, lse * self.class_total - weighted, lse, lse - expected)

    def argmax(self) -> Array:
        return likeliest((z for _, _, z, _ in self.tiles()), 1)

    def gradients(
        self, stats: TokenStats, needs: Sequence[bool], factors: Sequence[Any]
    ) -> list[Any]:
        """Of the sum of nll, smooth, logsumexp, its square and entropy, each times its factor."""
        pairs = zip(*self.sums(stats, needs, factors), strict=True)
        return [None if x is None else self.with_tolerance(x, term) for x, term in pairs]

    def sums(
        self, stats: TokenStats, needs: Sequence[bool], factors: Sequence[Any]
    ) -> tuple[list[Any], Array]:
        """Those gradients, and a bound on the terms of each."""
        nll, smooth, plain, squared, entropy = (np.reshape(each, (-1, 1)) for each in factors)
        lse, head = stats.logsumexp[:, None], self.head
        of_p = nll + smooth * self.class_total + plain + 2 * squared * lse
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
                sizes = [largest(each) for each in (to_z, weight, self.hidden)]
                terms = np.maximum(terms, sizes[0] * np.array([*sizes[1:], 1]))
                if needs[0]:
                    to_rows += to_z @ weight
                to_weight.append((to_z.T @ self.hidden).astype(np.float32) if needs[1] else None)
                to_bias.append(to_z.sum(0))
        found = [self.for_every_token(to_rows).reshape(head.input.shape) if needs[0] else None]
        found += [
            np.concatenate(x) if need else None
            for x, need in zip((to_weight, to_bias), needs[1:], strict=True)
        ]
        return found, terms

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


class SampledTokens(LiveTokens):
    """The live tokens of a call that is too large for float64. `own_large.py` has the method."""

    def __init__(self, head: Any, labels: Array, call: large.LargeCall, given: Head) -> None:
        """`given` is the head with its real tensors."""
        super().__init__(large.flat_head(head), labels)
        self._call, self._given, self._every_label = call, given, labels
        self.positions = np.flatnonzero(self.live)
        self.at = large.sampled_tokens(head, self.live)
        self.sample = np.searchsorted(self.positions, self.at)  # among the live tokens
        self._exact = LiveTokens(large.of_tokens(self.head, self.at), labels[self.at])
        self._worst_error = 0.0

    def doubt(self, logsumexp: Array) -> Array:
        """How far those of `stats` may be off: by rounding, and as the sample's were."""
        rounding: Array = (precision().wide + precision().product) * (1 + np.abs(logsumexp))
        return rounding + self._worst_error

    def _stats_of_the_backend(self, smooth: bool, entropy: bool) -> list[Array]:
        labels, live = self._call.on_device(self._every_label), len(self.labels)
        options = StatsOptions(labels, -1, 0, smooth, entropy, False, [False] * 3, False, live)
        with usage.unnoted():
            found = stats_operator.compute(self._given, options)
        return [
            host.values(x).reshape(-1)[self.live] if wanted else np.zeros(live)
            for x, wanted in (
                (found.smooth, smooth),
                (found.logsumexp, True),
                (found.entropy, entropy),
            )
        ]

    def _label_logits(self) -> Array:
        head, products = self.head, []
        for block in large.token_blocks(len(self.labels), head.input.shape[-1]):
            pair = head.input[self.positions[block]], head.linear_weight[self.labels[block]]
            products.append(np.einsum("ij,ij->i", *(as_rounded(x, head.round_to) for x in pair)))
        z = np.concatenate(products)
        if head.linear_bias is not None:
            z += as_rounded(head.linear_bias[self.labels], head.round_to)
        return self._activated(z[:, None])[0][:, 0]

    def stats(self, smooth: bool = True, entropy: bool = True) -> TokenStats:
        if not len(self.labels):
            return TokenStats(*np.zeros((4, 0)))
        exact, found = self._exact.stats(), self._stats_of_the_backend(smooth, entropy)
        others = [large.corrected(x, self.sample, y) for x, y in zip(found, exact[1:], strict=True)]
        errors = np.abs(found[1][self.sample] - exact.logsumexp)
        self._worst_error = errors[np.isfinite(errors)].max(initial=0)
        return TokenStats(others[1] - self._label_logits(), *others)

    def argmax(self) -> Array:
        best = np.full((len(self.labels), 1), np.nan)
        best[self.sample] = self._exact.argmax()
        return best

    def gradients(
        self, stats: TokenStats, needs: Sequence[bool], factors: Sequence[Any]
    ) -> list[Any]:
        if not len(self.labels):
            return large.zero_gradients(needs)
        factors = [np.broadcast_to(each, self.labels.shape) for each in factors]
        of_input = None
        if needs[0]:
            own = TokenStats._make(x[self.sample] for x in stats)
            only_input, chosen = (True, False, False), [x[self.sample] for x in factors]
            rows = self._exact.gradients(own, only_input, chosen)[0]
            of_input = large.Rows(self.at, rows, ~self.live)
        of_head = self._head_gradients(stats, factors) if any(needs[1:]) else [None, None]
        return [
            of_input,
            *(x if need else None for x, need in zip(of_head, needs[1:], strict=True)),
        ]

    def _head_gradients(self, stats: TokenStats, factors: Sequence[Array]) -> list[Any]:
        count, vocab = len(self.labels), self.head.vocab
        entries = large.sampled_entries(self.head, count, self.labels)
        narrow = large.of_entries(self.head, entries)
        labels = large.places_among(entries, self.labels, _NO_ENTRY)
        of_weight: Any = 0.0
        of_bias: Any = 0.0
        terms, size = np.zeros(3), 0.0
        for block in large.token_blocks(count, self.head.input.shape[-1]):
            tokens = LiveTokens(large.of_tokens(narrow, self.positions[block]), labels[block])
            tokens.class_total = self.class_total
            own = TokenStats._make(x[block] for x in stats)
            sums, term = tokens.sums(own, (False, True, True), [x[block] for x in factors])
            of_weight, of_bias = of_weight + sums[1], of_bias + sums[2]
            terms, size = np.maximum(terms, term), max(size, largest(tokens.hidden))
        # A confident token's p - 1 is no more precise than the logsumexp that the backend gave.
        doubt = self.doubt(stats.logsumexp).max() * largest(factors[0]) * largest(self.scale)
        doubt *= np.sqrt(np.bincount(self.labels).max())
        weight = self.with_tolerance(of_weight, terms[1]).loosened(doubt * size)
        bias = self.with_tolerance(of_bias, terms[2]).loosened(doubt)
        return [large.Rows(entries, weight), large.of_every_entry(entries, bias, vocab)]


def live_tokens(head: Any, labels: Array, call: large.LargeCall | None) -> LiveTokens:
    if call is None:
        return LiveTokens(head, labels)
    return SampledTokens(head, labels, call, call.head)
