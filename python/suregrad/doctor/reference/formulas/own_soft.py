"""suregrad's operators for soft targets, in float64 and a block of whole rows at a time."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np

from suregrad.backends.planner import soft as planner
from suregrad.backends.planner.schedule import IN_FORWARD
from suregrad.backends.soft import SoftCoefficients
from suregrad.doctor.host import Array
from suregrad.doctor.reference.formulas.own import (
    LiveTokens,
    as_rounded,
    by_position,
    likeliest,
    operator,
    whole,
)
from suregrad.doctor.reference.rules import rule
from suregrad.doctor.reference.sampling import Split
from suregrad.doctor.reference.values import Value, precision
from suregrad.losses import budgets
from suregrad.losses.signatures import parse
from suregrad.losses.soft.float64 import Float64Rows, Float64Target
from suregrad.losses.soft.operator import call_of
from suregrad.losses.soft.signatures import (
    SoftGradientOptions,
    SoftGradientOutputs,
    SoftOptions,
    SoftOutputs,
    SoftTarget,
    teacher_of,
)

_BLOCK_ELEMENTS = 1 << 22
_STATISTICS = "loss", "entropy", "mean_logit", "log_sum_squares", "logprobs"
_BEFORE_GRADIENTS = SoftOutputs._fields.index("input_gradient")


class _Block:
    """Some live tokens. `labels` is 0 for them, and -1 for every other token."""

    def __init__(self, head: Any, target: Any, labels: Array, ids: Array | None) -> None:
        self.tokens = tokens = LiveTokens(head, labels)
        z, self.slope = self._logits(tokens)
        exact = Float64Target(kind=target.kind, beta=target.beta, z_loss=target.z_loss)
        if ids is not None:
            exact = exact._replace(ids=ids[tokens.live])
        elif target.top_k:
            exact = exact._replace(ids=np.argsort(-z, 1)[:, : target.top_k])
        elif (teacher := teacher_of(head, target)) is not None:
            exact = exact._replace(teacher=self._logits(LiveTokens(teacher, labels))[0])
        else:
            given = target.probabilities.reshape(-1, head.vocab)[tokens.live].value
            smoothed = (1 - target.label_smoothing) * given + target.label_smoothing / head.vocab
            exact = exact._replace(probabilities=smoothed * tokens.class_weight)
        self.z, self.rows = z, Float64Rows(z, exact)

    @staticmethod
    def _logits(tokens: LiveTokens) -> tuple[Array, Array]:
        tiles = [(z, np.broadcast_to(slope, z.shape)) for _, _, z, slope in tokens.tiles()]
        return np.hstack([z for z, _ in tiles]), np.hstack([slope for _, slope in tiles])


def _blocks(head: Any, target: Any, labels: Array, ids: Array | None) -> Iterator[_Block]:
    positions, size = np.flatnonzero(labels >= 0), max(_BLOCK_ELEMENTS // head.vocab, 1)
    for start in range(0, len(positions), size):
        own = np.full(len(labels), -1)
        own[positions[start : start + size]] = 0
        yield _Block(head, target, own, ids)


class _Gradients:
    """Sums the blocks' gradients of the input, the weight, the bias and the probabilities."""

    def __init__(self, everyone: LiveTokens, target: Any, needs: Sequence[bool]) -> None:
        self._everyone, self._target, head = everyone, target, everyone.head
        operands = zip((*head.operands, target.probabilities), needs, strict=True)
        self._sums = [np.zeros(x.shape, np.float32) if needed else None for x, needed in operands]
        self._term = 0.0

    def add(self, block: _Block, given: Sequence[Any]) -> None:
        tokens, head = block.tokens, block.tokens.head
        own: Any = [0 if x is None else x[tokens.live] for x in given]
        of_z = block.rows.gradient(*own) * block.slope
        # A divergence's gradient is a difference, whose error is that of the probabilities.
        size = max(np.abs(x).max(initial=0) for x in own) * np.abs(block.slope).max()
        of_input, of_weight, of_bias, of_target = self._sums
        of_rows = of_z
        if head.linear_weight is not None:
            weight = as_rounded(head.linear_weight, head.round_to)
            size *= max(np.abs(weight).max(), np.abs(tokens.hidden).max(), 1)
            of_rows = of_z @ weight
        self._term = max(self._term, size)
        if of_input is not None:
            of_input.reshape(len(tokens.live), -1)[tokens.live] = of_rows
        if of_weight is not None:
            of_weight += of_z.T @ tokens.hidden
        if of_bias is not None:
            of_bias += of_z.sum(0)
        if of_target is not None:
            share = (self._target.label_smoothing - 1) * np.reshape(own[0], (-1, 1))
            values = share * tokens.class_weight * block.rows.log_p
            of_target.reshape(len(tokens.live), -1)[tokens.live] = values

    def values(self) -> list[Any]:
        term = self._term * precision().wide / precision().unit
        return [None if x is None else self._everyone.with_tolerance(x, term) for x in self._sums]


def _results_of_forward(given: Any) -> list[Split]:
    """The statistics, and the gradients if forward has computed them."""
    call = call_of(*parse((SoftTarget, SoftOptions), given.args))
    budget = budgets.asked(call.head) if call.request.compiled else budgets.usable(call.head)
    has_gradients = planner.choose_schedule(call.job_from_shapes(budget)) == IN_FORWARD
    return whole(given, len(SoftOutputs._fields) if has_gradients else _BEFORE_GRADIENTS)


def _tokens(head: Any, target: Any, options: Any) -> tuple[Array | None, Array, Array]:
    """Each token's ids with -1 where ignored, whether it is live, and its factor in the loss."""
    count, ids = int(np.prod(head.input.shape[:-1])), None
    live = np.ones(count, bool) if options.mask is None else options.mask.value.reshape(-1)
    if target.ids is not None:
        ids = target.ids.value.reshape(count, target.ids.shape[-1]).astype(np.int64)
        ids = np.where(ids == target.ignore_index, -1, ids)
        live = (ids >= 0).any(1)
    factor = live * (
        1.0 if options.token_weight is None else options.token_weight.value.reshape(-1)
    )
    if options.reduction == "mean":
        divisor = factor.sum() if options.divisor is None else options.divisor.value
        factor, live = (factor / divisor, live) if divisor else (factor * 0, live & False)
    return ids, live, factor


@rule("suregrad::soft", _results_of_forward, product="matmul", knows_wanted=True)
def _forward(*arguments: Any, wanted: Collection[int]) -> dict[int, Any]:
    head, target, options = parse((SoftTarget, SoftOptions), arguments)
    ids, live, factor = _tokens(head, target, options)
    count = len(live)
    labels = live.astype(np.int64) - 1
    everyone, has_gradients = LiveTokens(head, labels), len(wanted) > _BEFORE_GRADIENTS
    gradients = _Gradients(everyone, target, options.needs if has_gradients else [False] * 4)
    found = {name: np.zeros(count) for name in (*_STATISTICS, "logsumexp")}
    found["logprobs"] = np.zeros((count, target.top_k if ids is None else ids.shape[1]))
    best = np.full((count, max(target.top_k, 1)), -1.0)
    for block in _blocks(head, target, labels, ids):
        best[block.tokens.live] = likeliest([block.z], best.shape[1])
        for name, values in found.items():
            own = getattr(block.rows, name)
            values[block.tokens.live] = own.reshape(len(own), *values.shape[1:])
        if has_gradients:
            gradients.add(block, [factor, None, None])

    size = 1 + np.abs(found.pop("logsumexp"))
    sizes = {"loss": size * np.abs(factor), "logprobs": size[:, None]}
    found["loss"] *= factor
    if options.reduction != "none":
        found["loss"], sizes["loss"] = found["loss"].sum(), sizes["loss"].sum()
    results = {name: everyone.statistic(x, sizes.get(name, size)) for name, x in found.items()}
    results["ids"] = Value(best[:, : target.top_k] if ids is None else ids)
    results |= {"argmax": Value(best[:, 0]), "labels": Value(labels)}
    results["factor"] = everyone.statistic(factor, precision().tiny)
    results.update(zip(SoftGradientOutputs._fields[:3], gradients.values(), strict=False))
    return by_position(SoftOutputs, **results)


@operator("soft_gradients")
def _backward(*arguments: Any) -> list[Any]:
    head, target, options = parse((SoftTarget, SoftGradientOptions), arguments)
    labels, ids = options.labels.value, target.ids
    ids = None if ids is None else ids.value.reshape(len(labels), ids.shape[-1])
    coefficients = (getattr(options, name) for name in SoftCoefficients._fields)
    given = [x if x is None else x.value for x in coefficients]
    gradients = _Gradients(LiveTokens(head, labels), target, options.needs)
    for block in _blocks(head, target, labels, ids):
        gradients.add(block, given)
    return gradients.values()
