"""The layers of `fuse(model, layers=True)`. Named inputs hold a `Value` in each tensor's place."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from suregrad.doctor.host import Array
from suregrad.doctor.reference.formulas import attention, elementwise
from suregrad.doctor.reference.formulas.own_tokens import as_rounded
from suregrad.doctor.reference.formulas.reductions import moments, softmax_parts
from suregrad.doctor.reference.rules import RULES, Arguments, axes_for, rule
from suregrad.doctor.reference.sampling import Axis, Split, TensorAxes, product_work
from suregrad.doctor.reference.values import (
    Value,
    evaluate,
    in_accumulators,
    joined,
    mean,
    rounded,
    total,
    where,
)
from suregrad.layers import operators


def _at(inputs: Any, **axes: TensorAxes) -> dict[int, TensorAxes]:
    """The axes of those of these arguments that the operator has, by their positions."""
    return {place: axes[name] for place, name in enumerate(inputs._fields) if name in axes}


def _written(x: Value) -> Value:
    """The kernels work in float32, and round once."""
    return rounded(x.value, x.error)


# ---- Products ------------------------------------------------------------------------------------


def _product_rule(
    operator: operators.Operator[Any], results: int, steps: int
) -> Callable[[Any], Any]:
    """`steps` is the elementwise work on each element of the product."""

    def splits(given: Arguments) -> list[Split]:
        rows, columns = Axis(given.args[0][0].shape[0]), Axis(given.args[1][0].shape[1])
        both = [rows, columns]
        axes = _at(
            operator.inputs,
            left=[rows, None],
            right=[None, columns],
            bias=[columns],
            gate=both,
            up=both,
        )
        terms = sum(left.shape[1] for left in given.args[0])
        work = [product_work(both, terms), (both, steps)]
        return [Split(axes, dict.fromkeys(range(results), both), work)]

    return rule(f"suregrad::{operator.name}", splits, speed=16)


def _product(call: Any, bias: Value | None = None, scale: float = 1.0) -> Value:
    def read(x: Value) -> Value:
        return Value(as_rounded(x, call.round_to))

    terms = [read(a) @ read(b) for a, b in zip(call.left, call.right, strict=True)]
    result = sum(terms[1:], terms[0])
    result = result if scale == 1 else result * scale
    return result if bias is None else result + read(bias)


def _activated(name: str, x: Value) -> tuple[Value, Value]:
    """The activation's value and its slope."""
    one = Value(np.ones(x.shape))
    if name.startswith("relu"):
        positive = evaluate(lambda y: np.maximum(y, 0), x, rounds=False)
        squared = name == "relu_squared"
        return (
            (positive * positive, positive * 2)
            if squared
            else (positive, where(x.value > 0, one, 0))
        )
    if name in ("silu", "gelu_sigmoid"):
        scaled = x if name == "silu" else x * 1.702
        return x * elementwise.sigmoid(scaled), RULES["silu_backward"].formula(one, scaled)
    form = "tanh" if name == "gelu_tanh" else "none"
    return RULES["gelu"].formula(x, form), RULES["gelu_backward"].formula(one, x, form)


@_product_rule(operators.multiply, 1, steps=4)
def _multiply(*flat: Any) -> Value:
    call: Any = operators.Multiply(*flat)
    with in_accumulators():
        result = _product(call, call.bias, call.scale)
    return _written(result)


@_product_rule(operators.activate, 2, steps=24)
def _activate(*flat: Any) -> list[Value | None]:
    call: Any = operators.Activate(*flat)
    with in_accumulators():
        up = _product(call, call.bias)
        value, _ = _activated(call.activation, up if call.gate is None else call.gate)
        hidden = value if call.gate is None else value * up
    return [_written(up) if call.needs_up else None, _written(hidden)]


@_product_rule(operators.activation_gradients, 3, steps=32)
def _activation_gradients(*flat: Any) -> list[Value | None]:
    call: Any = operators.ActivationGradients(*flat)
    with in_accumulators():
        upstream = _product(call)
        value, slope = _activated(call.activation, call.up if call.gate is None else call.gate)
        found: list[Value | None] = [None, upstream * slope, value]
        if call.gate is not None:
            found = [upstream * slope * call.up, upstream * value, value * call.up]
    return [None if x is None else _written(x) for x in found[: 2 + call.needs_hidden]]


# ---- Norms ---------------------------------------------------------------------------------------


def _normalised(call: Any) -> tuple[Value, Value]:
    """The input with a mean square of 1, and the factor that gave it that."""
    x = call.input
    centre, variance = moments(x, [-1]) if call.centred else (0.0, mean(x * x, -1, keep=True))
    factor = elementwise.rsqrt(variance + call.epsilon)
    return (x - centre) * factor, factor


def _weighted(call: Any, x: Value) -> Value:
    return x if call.weight is None else x * (call.weight + call.weight_offset)


def _rows(given: Arguments) -> list[Split]:
    rows = [Axis(given.args[0].shape[0]), None]
    by_row = Split(_at(operators.NormGradients, input=rows, upstream=rows), {0: rows})
    is_backward = len(given.args) == len(operators.NormGradients._fields)
    return (
        [by_row, Split({}, {1: (), 2: ()})] if is_backward and any(given.args[-1][1:]) else [by_row]
    )


@rule("suregrad::norm", _rows)
def _norm(*flat: Any) -> Value:
    call: Any = operators.Norm(*flat)
    with in_accumulators():
        result = _weighted(call, _normalised(call)[0])
        result = result if call.bias is None else result + call.bias
    return _written(result)


@rule("suregrad::norm_gradients", _rows, knows_wanted=True)
def _norm_gradients(*flat: Any, wanted: Collection[int]) -> dict[int, Value]:
    call: Any = operators.NormGradients(*flat)
    with in_accumulators():
        normal, factor = _normalised(call)
        if 0 in wanted:
            scaled = _weighted(call, call.upstream)
            centred = scaled - mean(scaled, -1, keep=True) if call.centred else scaled
            found = {0: (centred - normal * mean(scaled * normal, -1, keep=True)) * factor}
        else:
            found = {1: total(call.upstream * normal, 0), 2: total(call.upstream, 0)}
    return {number: _written(x) for number, x in found.items() if call.needs[number]}


# ---- Rotary embeddings and attention -------------------------------------------------------------


def _heads(given: Arguments) -> list[Split]:
    axes = axes_for(given.args[0].shape, [3])
    return [Split(dict.fromkeys(range(3), axes), {0: axes})]


@rule("suregrad::rotate", _heads)
def _rotate(*flat: Any) -> Value:
    call: Any = operators.Rotate(*flat)
    width = call.cos.shape[-1]
    places, gap = np.arange(width), 1 if call.interleaved else max(width // 2, 1)
    is_first = places // gap % 2 == 0
    others = np.where(is_first, places + gap, places - gap)
    with in_accumulators():
        turned = call.input[..., others] * (call.sin[..., others] if call.transposed else call.sin)
        result = call.input[..., :width] * call.cos + where(
            is_first != call.transposed, -turned, turned
        )
    return _written(
        joined(lambda parts: np.concatenate(parts, -1), [result, call.input[..., width:]])
    )


def _queries_and_keys(given: Arguments) -> list[Split]:
    query, key = given.args[:2]
    batch, heads = Axis(query.shape[0]), Axis(key.shape[1])
    rows, columns = Axis(query.shape[2]), Axis(key.shape[2])

    def split(row: Axis | None, column: Axis | None, results: Sequence[int]) -> Split:
        sampled, whole = (rows, columns) if row else (columns, rows)
        axes: dict[str, TensorAxes] = {"mask": [batch, heads, row, column]}
        axes |= dict.fromkeys(
            ("query", "output", "statistics", "upstream"), (batch, heads, row, None)
        )
        axes |= dict.fromkeys(("key", "value"), (batch, heads, column, None))
        work = attention.temporaries(query, key, (batch, heads, sampled), whole)
        numbered = dict.fromkeys(results, (batch, heads, sampled, None))
        return Split(
            _at(operators.AttentionGradients, **axes),
            numbered,
            work,
            {"rows": rows, "columns": columns},
        )

    if len(given.args) == len(operators.Attention._fields):
        return [split(rows, None, [0, 1])]
    return [split(rows, None, [0]), split(None, columns, [1, 2])]


def _sample(call: Any, rows: Array, columns: Array, **more: Any) -> attention.Sample:
    named = {"query": call.query, "key": call.key, "value": call.value, "scale": call.scale}
    return attention.Sample(
        named | {"attn_mask": call.mask, "is_causal": call.causal} | more, rows, columns
    )


@rule("suregrad::attention", _queries_and_keys, speed=8)
def _attention(*flat: Any, rows: Array, columns: Array) -> list[Value]:
    sample = _sample(operators.Attention(*flat), rows, columns)
    with in_accumulators():
        scores = sample.scores()
        top = Value(scores.value.max(-1, keepdims=True), scores.errors.max(-1, keepdims=True))
        both = joined(lambda x: np.concatenate(x, -1), [top, softmax_parts(scores, -1)[2]])
    statistics = both.loosened(np.where(np.isfinite(top.value), 0, np.inf))
    return [attention.forward(sample, [0])[0], statistics]


@rule("suregrad::attention_gradients", _queries_and_keys, knows_wanted=True, speed=8)
def _attention_gradients(*flat: Any, rows: Array, columns: Array, wanted: Any) -> dict[int, Value]:
    call: Any = operators.AttentionGradients(*flat)
    with in_accumulators():
        logsumexp = call.statistics[..., 0] + elementwise.log(call.statistics[..., 1])
    more = {"grad_out": call.upstream, "out": call.output, "row_logsumexp": logsumexp[..., None]}
    return attention.backward(_sample(call, rows, columns, **more), wanted)
