"""The operators `suregrad::soft` and `suregrad::soft_gradients`.

They follow `suregrad::loss`: forward checks the data in one wait for the device, and may compute
the gradients too, which backward then only scales.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from suregrad._core import argument_checks, custom_ops, storage
from suregrad.backends import first_use
from suregrad.backends.audit import audited
from suregrad.backends.interface import Head
from suregrad.backends.planner import job as jobs
from suregrad.backends.soft import SoftCoefficients
from suregrad.losses import arguments, operators, passes, usage
from suregrad.losses.labels import CheckedLabels, LabelScan, Weighting, ordered_sum
from suregrad.losses.signatures import parse
from suregrad.losses.soft import known_answers
from suregrad.losses.soft import passes as soft_passes
from suregrad.losses.soft.passes import Call, Facts
from suregrad.losses.soft.signatures import (
    TARGET_TENSORS,
    SoftGradientOptions,
    SoftGradientOutputs,
    SoftOptions,
    SoftOutputs,
    SoftTarget,
    has_loss,
    teacher_of,
)

_FORWARD, _BACKWARD = (SoftTarget, SoftOptions), (SoftTarget, SoftGradientOptions)
_PROBABILITIES = len(Head._fields)  # their place among the operator's arguments


def call_of(head: Head, target: SoftTarget, options: SoftOptions) -> Call:
    upstream = jobs.PER_TOKEN if options.reduction == "none" else jobs.SCALAR
    upstream = upstream if has_loss(target) else jobs.PER_STATISTIC
    tokens = head.input.shape[:-1].numel()
    request = passes.Request(tokens, options.needs, upstream, jobs.ALWAYS, options.compiled)
    return Call(head, target, request)


def _started(head: Head, target: SoftTarget, **others: Tensor | None) -> Head:
    head = passes.started(head, **others)
    storage.check_storage(**{x: getattr(target, x) for x in SoftTarget._fields[:TARGET_TENSORS]})
    if (teacher := teacher_of(head, target)) is not None:
        passes.check_limits(teacher)
    device, dtype = head.input.device, head.input.dtype
    first_use.ensure(head.backend, device, dtype, head.round_to, known_answers.questions)
    return head


def _read(call: Call, options: SoftOptions) -> tuple[Call, CheckedLabels, Facts]:
    """Checks the ids, the weights and the scales, in the call's one wait for the device."""
    head, target, shape = call.head, call.target, call.head.input.shape[:-1]
    mask, id_scan = options.mask, None
    if target.ids is not None:
        id_scan = LabelScan(target.ids, head.vocab, target.ignore_index, 0, name="ids")
        ids = id_scan.labels.view(target.ids.shape)
        call, mask = call._replace(target=target._replace(ids=ids)), (ids >= 0).any(-1)
    labels = head.input.new_zeros(shape, dtype=torch.int64) if mask is None else mask.long() - 1
    mean, dtype = options.reduction == "mean", passes.stats_dtype(head)
    weighting = Weighting(dtype, mean, None, options.token_weight, options.divisor)
    scan = LabelScan(labels, 1, -1, 0, weighting)
    scan.check_scale("logit_scale", head.token_scale)
    scan.check_scale("teacher_logit_scale", target.teacher_token_scale)
    if id_scan is not None:
        scan.check_also("bad_id", id_scan.faults["bad"], id_scan.bad_label)
    asks, facts = soft_passes.questions_for_the_device(call, scan.labels)
    checked, answers = scan.read(asks)
    answered: dict[str, Any] = {name: bool(answers[name]) for name in asks}
    return call, checked, facts._replace(live=checked.live, **answered)


def _outputs(call: Call, reduction: str, found: soft_passes.Forward, factor: Tensor) -> list[Any]:
    head, stats, shape = call.head, found.stats, call.head.input.shape[:-1]

    def result(values: Tensor) -> Tensor:
        return values.to(head.result_dtype).view((*shape, *values.shape[1:])).clone()

    losses = stats.loss * factor
    loss = result(losses) if reduction == "none" else ordered_sum(losses).to(head.result_dtype)
    # The factor of a token with ids is 1, unless a bad id in a CUDA graph has made it NaN.
    logprobs = stats.logprobs * factor[:, None]
    ids = stats.top_ids if call.target.ids is None else call.target.ids
    ids = ids.reshape((*shape, ids.shape[-1])).to(torch.int64, copy=True).contiguous()
    floats = map(result, (stats.entropy, stats.mean_logit, stats.log_sum_squares, logprobs))
    return [
        loss,
        *floats,
        stats.argmax.view(shape).clone(),
        ids,
        *found.state,
        factor,
        *found.gradients,
    ]


def _run(head: Head, target: SoftTarget, options: SoftOptions) -> list[Tensor | None]:
    usage.note_head(head.linear_weight)
    head = _started(head, target, mask=options.mask, token_weight=options.token_weight)
    call, checked, facts = _read(call_of(head, target, options), options)
    found = soft_passes.forward(call, checked.labels, facts, checked.factor)
    return _outputs(call, options.reduction, found, checked.factor)


def _fake(head: Head, target: SoftTarget, options: SoftOptions) -> list[Tensor | None]:
    call = call_of(head, target, options)
    found = soft_passes.fake_forward(call)
    return _outputs(call, options.reduction, found, torch.empty_like(found.stats.loss))


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    (head, target, _), outputs = parse(_FORWARD, inputs), SoftOutputs(*output)
    differentiable = ("loss",) if has_loss(target) else ("entropy", "logprobs")
    ctx.mark_non_differentiable(
        *(x for n, x in outputs._asdict().items() if n not in differentiable)
    )
    # Backward takes the ids as checked, or as found, and then has no more use for the options.
    target = target._replace(ids=None if has_loss(target) else outputs.ids, top_k=0)
    for_backward: list[Tensor | None] = [None] * SoftOutputs._fields.index("labels")
    for_backward += outputs[len(for_backward) :]
    operators.save(ctx, head, for_backward, target[:TARGET_TENSORS])
    ctx.target_options = target[TARGET_TENSORS:]
    ctx.computed_in_forward = [not operators.is_absent(x) for x in outputs[-3:]]


@audited
def _coefficients(labels: Tensor, factor: Tensor, *upstreams: Tensor | None) -> SoftCoefficients:
    *of_token, logprobs = upstreams
    loss, entropy = (x if x is None else operators.per_token(x, labels) * factor for x in of_token)
    if logprobs is not None:
        logprobs = logprobs.reshape(len(factor), logprobs.shape[-1]) * factor[:, None]
    return SoftCoefficients(loss, entropy, logprobs)


def _backward(ctx: Any, *upstreams: Any) -> tuple[Tensor | None, ...]:
    upstream = SoftOutputs(*upstreams)
    given: Sequence[Tensor | None] = upstream.loss, upstream.entropy, upstream.logprobs
    if all(each is None for each in given):
        return operators.for_every_input(ctx)
    head, tensors = operators.restore(ctx, lambda *saved: saved, given)
    target = SoftTarget(*tensors[:TARGET_TENSORS], *ctx.target_options)
    forward, needs = SoftOutputs(*tensors[TARGET_TENSORS:]), operators.needs_in_backward(ctx)
    if operators.can_scale_forward_gradients(ctx) and any(needs):
        gradients = operators.scale_forward_gradients(ctx, head, forward, upstream.loss)
        return operators.for_every_input(ctx, gradients)
    differentiable = (given[0], None, None) if has_loss(target) else (None, *given[1:])
    coefficients = _coefficients(forward.labels, forward.factor, *differentiable)
    needs.append(bool(ctx.needs_input_grad[_PROBABILITIES]))
    state = forward.labels, forward.saved_plan, forward.saved
    found = _GRADIENTS(*head, *target, *SoftGradientOptions(needs, *state, *coefficients))
    *of_head, of_probabilities = custom_ops.only_needed(found, needs)
    between = [None] * (_PROBABILITIES - len(of_head))
    return operators.for_every_input(ctx, [*of_head, *between, of_probabilities])


def backward_call(head: Head, target: SoftTarget, options: SoftGradientOptions) -> Call:
    request = passes.Request(len(options.labels), options.needs, jobs.PER_STATISTIC, jobs.ALWAYS)
    return Call(head, target, request)


def _gradients(head: Head, target: SoftTarget, options: SoftGradientOptions) -> Sequence[Any]:
    # The C library reads these through bare pointers, so they must be dense.
    head = _started(head, target, labels=options.labels, saved=options.saved)
    saved = None if operators.is_absent(options.saved) else options.saved.contiguous()
    state = passes.State(options.labels.contiguous(), options.saved_plan, saved)
    given = (getattr(options, name) for name in SoftCoefficients._fields)
    dtype = passes.stats_dtype(head)
    dense = SoftCoefficients._make(x if x is None else x.to(dtype).contiguous() for x in given)
    return soft_passes.backward(backward_call(head, target, options), state, dense)


_GRADIENTS = operators.define(
    "soft_gradients",
    _BACKWARD,
    SoftGradientOutputs,
    run=_gradients,
    fake=lambda *given: soft_passes.new_gradients(backward_call(*given)),
    backward=operators.refuse_double_backward,
)
_OPERATOR = operators.define(
    "soft",
    _FORWARD,
    SoftOutputs,
    run=_run,
    fake=_fake,
    backward=_backward,
    setup_context=_setup_context,
)


def compute(
    head: Head,
    target: SoftTarget,
    mask: Tensor | None = None,
    token_weight: Tensor | None = None,
    divisor: Tensor | None = None,
    reduction: str = "none",
) -> SoftOutputs:
    needs = arguments.needs_of(head, target.probabilities)
    argument_checks.check_limit("The number of tokens", head.input.numel() // head.input.shape[-1])
    compiled = torch.compiler.is_compiling()
    options = SoftOptions(mask, token_weight, divisor, reduction, needs, compiled)
    return SoftOutputs(*_OPERATOR(*head, *target, *options))
