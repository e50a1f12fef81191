"""The arithmetic of fused attention. Tensors are [..., head, position, feature]."""

import contextlib
import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from suregrad.doctor.host import Array
from suregrad.doctor.reference.formulas.elementwise import exp, log
from suregrad.doctor.reference.formulas.reductions import softmax_parts
from suregrad.doctor.reference.sampling import Axis
from suregrad.doctor.reference.values import (
    Value,
    in_accumulators,
    precision,
    rounded,
    total,
    where,
)

# An exponential that is about to be rounded to 16 bits may be rough: torch's CPU kernel takes it
# from a cubic, which is off by up to 1.1e-4. That shows in the float32 logsumexp.
_ROUGH_EXPONENTIAL = 2.0**-12
_HUGE_MASK = 1e3  # models use -1e4, -1e9 and the dtype's least number
_MOST_COPIES = 1 << 16  # counting more would make long sequences too large to check


class Sample(NamedTuple):
    """The arguments by name, and the positions of the queries and keys that were taken."""

    given: dict[str, Any]
    rows: Array
    columns: Array
    visible: Array | None = None  # [row, column]. If given, it takes the place of `is_causal`.
    rounds_scores: bool = False  # the kernel may hold them in the tensors' own dtype

    @property
    def scale(self) -> float:
        scale: float | None = self.given.get("scale")
        return 1 / math.sqrt(self.given["query"].shape[-1]) if scale is None else scale

    def per_query_head(self, name: str) -> Value:
        x: Value = self.given[name]
        repeats = self.given["query"].shape[-3] // x.shape[-3]
        return x.moved(lambda array: array.repeat(repeats, -3))

    def in_score_precision(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext() if self.rounds_scores else in_accumulators()

    def scores(self) -> Value:
        scores: Value = (self.given["query"] @ self.per_query_head("key").mT) * self.scale
        if (mask := self.given.get("attn_mask")) is not None:
            scores = scores + mask if mask.is_float else where(mask, scores, -np.inf)
        if self.visible is not None:
            return where(self.visible, scores, -np.inf)
        if self.given.get("is_causal"):
            return where(self.rows[:, None] >= self.columns, scores, -np.inf)
        return scores

    def plain_logsumexp(self) -> Array:
        """Without error bounds, which take ten times as long."""
        keys = self.per_query_head("key").value.swapaxes(-1, -2)
        scores = (self.given["query"].value * self.scale) @ keys
        if (mask := self.given.get("attn_mask")) is not None:
            scores += mask.value if mask.is_float else np.where(mask.value, 0, -np.inf)
        if self.visible is not None:
            scores += np.where(self.visible, 0, -np.inf)
        top = scores.max(-1, keepdims=True)
        result: Array = np.log(np.exp(scores - top).sum(-1)) + top[..., 0]
        return result


def _probabilities(p: Value) -> Value:
    """Kernels round the probabilities for the next product. A fully masked row may hold any."""
    value = np.nan_to_num(p.value, nan=0.0, posinf=1.0)
    return rounded(value, np.fmin(p.error, np.maximum(value, 1.0)))


def forward(sample: Sample, wanted: Collection[int] = ()) -> dict[int, Value]:
    """The output and the logsumexp."""
    with sample.in_score_precision():
        scores = sample.scores()
    with in_accumulators():
        shifted, terms, sum_exp = softmax_parts(scores, -1)
        top = scores.value.max(-1)
        logsumexp = log(sum_exp)[..., 0] + Value(top, np.where(np.isfinite(top), 0.0, np.inf))
        p = terms / sum_exp
    output = _probabilities(p) @ sample.per_query_head("value")
    output = output.loosened(np.where(np.isfinite(shifted.value.max(-1, keepdims=True)), 0, np.inf))
    if precision().unit > precision().wide:
        logsumexp = logsumexp.loosened(_ROUGH_EXPONENTIAL)
    return {0: output, 1: rounded(logsumexp.value, logsumexp.error)}


def _summed_to(x: Value, shape: Sequence[int]) -> Value:
    """The gradient of a tensor that was broadcast to x's shape."""
    padded = [1] * (x.ndim - len(shape)) + list(shape)
    dims = [dim for dim, size in enumerate(padded) if size != x.shape[dim]]
    return (total(x, dims, keep=True) if dims else x).reshape(*shape)


def _per_key_head(x: Value, shape: Sequence[int]) -> Value:
    grouped = x.reshape(*x.shape[:-3], shape[-3], -1, *x.shape[-2:])
    return _summed_to(total(grouped, -3), shape)


def backward(sample: Sample, wanted: Collection[int]) -> dict[int, Value]:
    """The gradients of the query (0), or of the key and the value (1, 2), or of the mask (3)."""
    given = sample.given
    upstream, query = given["grad_out"], given["query"]
    with sample.in_score_precision():
        scores = sample.scores()
    with in_accumulators():
        p = where(scores.value == -np.inf, 0.0, exp(scores - given["row_logsumexp"]))
    # In a row that a huge finite number masks throughout, the logsumexp has lost the row's length.
    # Its probabilities are then all off the same way, and their errors do not average out.
    is_masked = ~(given["row_logsumexp"].value > -_HUGE_MASK)
    is_lost = is_masked & ~(p.errors < np.fmax(p.value, 1.0))
    p = _probabilities(p)
    if is_lost.any():
        p = p.loosened(np.where(is_lost, math.sqrt(max(p.shape[-2:])) * p.errors, 0.0))
    to_p = upstream @ sample.per_query_head("value").mT
    if (to_logsumexp := given.get("row_grad_logsumexp")) is not None:
        to_p = to_p + to_logsumexp
    to_scores = p * (to_p - total(upstream * given["out"], -1, keep=True))
    if 0 in wanted:
        to_query = (to_scores @ sample.per_query_head("key")) * sample.scale
        return {0: _summed_to(to_query, query.shape)}
    if 3 in wanted:
        return {3: _summed_to(to_scores, given["attn_mask"].shape)}
    return {
        1: _per_key_head((to_scores.mT @ query) * sample.scale, given["key"].shape),
        2: _per_key_head(p.mT @ upstream, given["value"].shape),
    }


def work(group: int, features: int, axes: Sequence[Axis], whole: Axis) -> list[Any]:
    """For `Split.work`: the scores, and the keys and values, which each query head gets a copy of.

    `axes` are the batch, the key heads and the sampled side. `whole` is the other side. A key head
    serves a `group` of query heads.
    """
    each = group * whole.size
    return [(axes, 4 * each), (axes[:-1], min(2 * each * features, _MOST_COPIES))]


def temporaries(query: Any, key: Any, axes: Sequence[Axis], whole: Axis) -> list[Any]:
    return work(query.shape[-3] // key.shape[-3], key.shape[-1], axes, whole)
