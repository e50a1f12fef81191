"""suregrad's operators for soft targets, in float64."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from suregrad.backends.planner import soft as planner
from suregrad.backends.planner.schedule import IN_FORWARD
from suregrad.backends.soft import SoftCoefficients
from suregrad.doctor.host import Array
from suregrad.doctor.reference.formulas import own_large as large
from suregrad.doctor.reference.formulas.own import by_position, matrices
from suregrad.doctor.reference.formulas.own_large import LargeCall, Outputs
from suregrad.doctor.reference.formulas.own_soft_blocks import Block, Gradients, blocks, flat
from suregrad.doctor.reference.formulas.own_soft_large import EveryToken
from suregrad.doctor.reference.formulas.own_tokens import LiveTokens, likeliest
from suregrad.doctor.reference.values import Value, precision
from suregrad.losses import budgets
from suregrad.losses.signatures import parse
from suregrad.losses.soft.operator import call_of
from suregrad.losses.soft.signatures import (
    SoftGradientOptions,
    SoftGradientOutputs,
    SoftOptions,
    SoftOutputs,
    SoftTarget,
    has_loss,
    teacher_of,
)

_STATISTICS = "loss", "entropy", "mean_logit", "log_sum_squares", "logprobs"
_BEFORE_GRADIENTS = SoftOutputs._fields.index("input_gradient")


class _Pass:
    """Goes through a call's live tokens, or a sample of a large call's, and sums the gradients."""

    def __init__(
        self, head: Any, target: Any, labels: Array, ids: Array | None, sampled: LargeCall | None
    ) -> None:
        (self._head, self._target), self._ids = flat(head, target), ids
        self.everyone = LiveTokens(self._head, labels)
        self.large, self.at = None, np.flatnonzero(labels >= 0)
        if sampled is not None and len(self.at):
            self.large = EveryToken(sampled, self._head, self._target, labels)
            self.at = self.large.student.at
        self._is_sampled = sampled is not None

    def run(self, needs: Sequence[bool], given: Sequence[Any], visit: Any = None) -> list[Any]:
        """Calls `visit(positions, block)`, and returns the gradients."""
        everyone, sampled = self.everyone, self._is_sampled
        if sampled and self.large is None:
            return large.zero_gradients(needs)
        own_needs = [needs[0], False, False, needs[3]] if sampled else needs
        count = len(self.at if sampled else everyone.live)
        gradients = Gradients(self._head, self._target, count, own_needs)
        for part, block in blocks(self._head, self._target, self.at, self._ids):
            at = self.at[part]
            if visit:
                visit(at, block)
            if any(own_needs):
                gradients.add(part if sampled else at, block, [large.taken(x, at) for x in given])
        found = gradients.values(everyone)
        if self.large is None:
            return found
        found = [x and large.Rows(self.at, x, ~everyone.live) for x in found]
        if any(needs[1:3]):
            found[1:3] = self.large.head_gradients(self._ids, given)
        return [x if needed else None for x, needed in zip(found, needs, strict=True)]


def _products(head: Any, target: Any) -> int:
    return max(large.products_of(head), large.products_of(teacher_of(head, target)))


def _outputs_of_forward(arguments: Sequence[Any]) -> Outputs:
    """The statistics, and the gradients if forward has computed them."""
    call = call_of(*parse((SoftTarget, SoftOptions), arguments))
    budget = budgets.asked(call.head) if call.request.compiled else budgets.usable(call.head)
    products = _products(call.head, call.target)
    if planner.choose_schedule(call.job_from_shapes(budget)) != IN_FORWARD:
        return Outputs(_BEFORE_GRADIENTS, {}, products)
    gradients = matrices(call.head, call.request.needs, _BEFORE_GRADIENTS)
    return Outputs(len(SoftOutputs._fields), gradients, products)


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


@large.loss_operator("soft", _outputs_of_forward)
def _forward(arguments: Sequence[Any], outputs: int, sampled: LargeCall | None) -> dict[int, Any]:
    head, target, options = parse((SoftTarget, SoftOptions), arguments)
    ids, live, factor = _tokens(head, target, options)
    count, labels = len(live), live.astype(np.int64) - 1
    found = {name: np.zeros(count) for name in (*_STATISTICS, "logsumexp")}
    found["logprobs"] = np.zeros((count, target.top_k if ids is None else ids.shape[1]))
    best = np.full((count, max(target.top_k, 1)), -1.0)
    for values in (*found.values(), best):
        values[live] = np.nan  # until the token has been worked out

    def note(at: Array, block: Block) -> None:
        best[at] = likeliest([block.z], best.shape[1])
        for name, values in found.items():
            values[at] = getattr(block.rows, name).reshape(len(at), *values.shape[1:])

    work = _Pass(head, target, labels, ids, sampled)
    needs = options.needs if outputs > _BEFORE_GRADIENTS else [False] * 4
    gradients = work.run(needs, [factor, None, None], note)
    size = 1 + np.abs(found.pop("logsumexp"))
    if work.large is not None:
        student, exact = work.large.student, found["loss"][work.at]
        size = np.where(np.isnan(size), np.median(size[work.at]), size)
        losses = work.large.losses_of_the_backend() if has_loss(target) else np.zeros(live.sum())
        found["loss"][live] = large.corrected(losses, student.sample, exact)

    sizes = {"loss": size * np.abs(factor), "logprobs": size[:, None]}
    found["loss"] *= factor
    if options.reduction != "none":
        found["loss"], sizes["loss"] = found["loss"].sum(), sizes["loss"].sum()
    statistic = work.everyone.statistic
    results = {name: statistic(x, sizes.get(name, size)) for name, x in found.items()}
    results["ids"] = Value(best[:, : target.top_k] if ids is None else ids)
    results |= {"argmax": Value(best[:, 0]), "labels": Value(labels)}
    results["factor"] = statistic(factor, precision().tiny)
    results.update(zip(SoftGradientOutputs._fields[:3], gradients, strict=False))
    return by_position(SoftOutputs, **results)


def _outputs_of_backward(arguments: Sequence[Any]) -> Outputs:
    head, target, options = parse((SoftTarget, SoftGradientOptions), arguments)
    gradients = matrices(head, options.needs, 0)
    if options.needs[3]:
        gradients[3] = target.probabilities
    return Outputs(len(SoftGradientOutputs._fields), gradients, _products(head, target))


@large.loss_operator("soft_gradients", _outputs_of_backward)
def _backward(arguments: Sequence[Any], _: int, sampled: LargeCall | None) -> dict[int, Any]:
    head, target, options = parse((SoftTarget, SoftGradientOptions), arguments)
    labels, ids = options.labels.value, target.ids
    ids = None if ids is None else ids.value.reshape(len(labels), ids.shape[-1])
    coefficients = (getattr(options, name) for name in SoftCoefficients._fields)
    given = [x if x is None else x.value for x in coefficients]
    return dict(enumerate(_Pass(head, target, labels, ids, sampled).run(options.needs, given)))
