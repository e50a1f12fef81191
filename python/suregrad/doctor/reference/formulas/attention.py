"""Fused attention, under the names and argument orders of each device's kernels."""

import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from suregrad._core import torch_private
from suregrad.doctor.host import Array
from suregrad.doctor.reference.formulas.elementwise import exp, log
from suregrad.doctor.reference.formulas.reductions import softmax_parts
from suregrad.doctor.reference.rules import Arguments, Unverifiable, rule
from suregrad.doctor.reference.sampling import Axis, Key, Split, TensorAxes
from suregrad.doctor.reference.values import (
    Value,
    in_accumulators,
    precision,
    rounded,
    total,
    where,
)

_KERNELS = ("flash_attention_for_cpu", "flash_attention", "efficient_attention", "cudnn_attention")
_SYNONYMS = {"attn_bias": "attn_mask", "grad_out_": "grad_out"}
# An exponential that is about to be rounded to 16 bits may be rough: torch's CPU kernel takes it
# from a cubic, which is off by up to 1.1e-4. That shows in the float32 logsumexp.
_ROUGH_EXPONENTIAL = 2.0**-12
_MOST_COPIES = 1 << 16  # counting more would make long sequences too large to check


class Sample(NamedTuple):
    """The arguments by name, and the positions of the queries and keys that were taken."""

    given: dict[str, Any]
    rows: Array
    columns: Array

    @property
    def scale(self) -> float:
        scale: float | None = self.given.get("scale")
        return 1 / math.sqrt(self.given["query"].shape[-1]) if scale is None else scale

    def per_query_head(self, name: str) -> Value:
        x: Value = self.given[name]
        repeats = self.given["query"].shape[1] // x.shape[1]
        return x.moved(lambda array: array.repeat(repeats, 1))

    def scores(self) -> Value:
        if self.given.get("dropout_p"):
            raise Unverifiable("its dropout mask stays inside the kernel")
        scores: Value = (self.given["query"] @ self.per_query_head("key").mT) * self.scale
        if (mask := self.given.get("attn_mask")) is not None:
            scores = scores + mask
        if self.given.get("is_causal"):
            scores = where(self.rows[:, None] >= self.columns, scores, -np.inf)
        return scores


def _probabilities(p: Value) -> Value:
    """Kernels round the probabilities for the next product. A fully masked row may hold any."""
    value = np.nan_to_num(p.value, nan=0.0, posinf=1.0)
    return rounded(value, np.fmin(p.error, np.maximum(value, 1.0)))


def forward(sample: Sample, wanted: Collection[int]) -> dict[int, Value]:
    with in_accumulators():
        scores = sample.scores()
        shifted, terms, sum_exp = softmax_parts(scores, -1)
        top = scores.value.max(-1)
        logsumexp = log(sum_exp)[..., 0] + Value(top, np.where(np.isfinite(top), 0.0, np.inf))
        p = terms / sum_exp
    output = _probabilities(p) @ sample.per_query_head("value")
    output = output.loosened(np.where(np.isfinite(shifted.value.max(-1, keepdims=True)), 0, np.inf))
    if precision().unit > precision().wide:
        logsumexp = logsumexp.loosened(_ROUGH_EXPONENTIAL)
    return {0: output, 1: rounded(logsumexp.value, logsumexp.error)}


def backward(sample: Sample, wanted: Collection[int]) -> dict[int, Value]:
    given = sample.given
    upstream, query = given["grad_out"], given["query"]
    logsumexp = given.get("row_logsumexp")  # or else torch's own, which may be padded
    if logsumexp is None:
        logsumexp = given["logsumexp"].reshape(*query.shape[:2], -1)[:, :, sample.rows, None]
    with in_accumulators():
        scores = sample.scores()
        p = where(scores.value == -np.inf, 0.0, exp(scores - logsumexp))
    p = _probabilities(p)
    to_p = upstream @ sample.per_query_head("value").mT
    to_scores = p * (to_p - total(upstream * given["out"], -1, keep=True))
    if 0 in wanted:
        return {0: (to_scores @ sample.per_query_head("key")) * sample.scale}
    heads = given["key"].shape[1]
    found = {1: (to_scores.mT @ query) * sample.scale, 2: p.mT @ upstream}
    return {n: total(x.reshape(x.shape[0], heads, -1, *x.shape[2:]), 2) for n, x in found.items()}


def temporaries(query: Any, key: Any, axes: Sequence[Axis], whole: Axis) -> list[Any]:
    """For `Split.work`: the scores, and the keys and values, which each query head gets a copy of.

    `axes` are the batch, the key heads and the sampled side. `whole` is the other side.
    """
    each = query.shape[1] // key.shape[1] * whole.size
    return [(axes, 4 * each), (axes[:2], min(2 * each * key.shape[3], _MOST_COPIES))]


def _register(name: str, is_backward: bool) -> None:
    schema = torch_private.schema(getattr(torch.ops.aten, name).default)
    names = [_SYNONYMS.get(each.name, each.name) for each in schema.arguments]

    def by_name(args: Sequence[Any], kwargs: Any) -> dict[str, Any]:
        return {**dict(zip(names, args, strict=False)), **kwargs}

    def splits(arguments: Arguments) -> list[Split]:
        given = by_name(*arguments)
        query, key = given["query"], given["key"]
        if "for_cpu" not in name and given.get("is_causal") and query.shape[2] != key.shape[2]:
            raise Unverifiable("devices differ on causal masks that are not square")
        batch, heads = Axis(query.shape[0]), Axis(key.shape[1])
        rows, columns = Axis(query.shape[2]), Axis(key.shape[2])

        def split(row: Axis | None, column: Axis | None, results: Sequence[int]) -> Split:
            sampled = row or column
            assert sampled is not None
            axes: dict[str, TensorAxes] = {"attn_mask": [batch, heads, row, column]}
            axes.update(dict.fromkeys(("query", "grad_out", "out"), (batch, heads, row, None)))
            axes.update(dict.fromkeys(("key", "value"), (batch, heads, column, None)))
            if is_backward:
                axes["logsumexp"] = [batch, heads, *[None] * (given["logsumexp"].ndim - 2)]
            keys: dict[Key, TensorAxes] = {names.index(n): x for n, x in axes.items() if n in names}
            numbered = {number: [batch, heads, sampled, None] for number in results}
            if not is_backward and "flash" in name:  # the others pad it
                numbered[1] = [batch, heads, sampled]
            work = temporaries(query, key, (batch, heads, sampled), columns if row else rows)
            return Split({**keys, **axes}, numbered, work, {"rows": rows, "columns": columns})

        queries = split(rows, None, [0])
        return [queries, split(None, columns, [1, 2])] if is_backward else [queries]

    def formula(*args: Any, rows: Array, columns: Array, wanted: Any, **kwargs: Any) -> Any:
        sample = Sample(by_name(args, kwargs), rows, columns)
        return (backward if is_backward else forward)(sample, wanted)

    rule(f"{name}.", splits, knows_wanted=True, product="matmul", speed=8)(formula)


for _kernel in _KERNELS:
    for _suffix in ("", "_backward"):
        if hasattr(torch.ops.aten, _name := f"_scaled_dot_product_{_kernel}{_suffix}"):
            _register(_name, is_backward=bool(_suffix))
