"""What the loss operators share, and `suregrad::gradients`, which is the backward of them all."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from suregrad import backends
from suregrad._core import argument_checks, custom_ops, saving, torch_private
from suregrad.backends.audit import audited
from suregrad.backends.interface import Coefficients, Gradients, Head
from suregrad.losses import passes
from suregrad.losses.signatures import GradientOptions, GradientOutputs, parse, records_of

_HEAD_TENSORS = 5  # a Head's first fields are its tensors


def define(
    name: str,
    options_type: Any,
    outputs_type: Any,
    *,
    run: Callable[..., Sequence[Tensor | None]],
    fake: Callable[..., Sequence[Tensor | None]],
    **autograd: Any,
) -> Callable[..., tuple[Tensor, ...]]:
    """Registers `suregrad::name`. `fake` gives outputs of the right shapes, for the compiler."""

    def flat(function: Callable[..., Sequence[Tensor | None]]) -> Callable[..., Any]:
        def call(*arguments: Any) -> tuple[Tensor, ...]:
            head, *options = parse(options_type, arguments)
            # An operator cannot return None, so a tensor of shape [0] stands for it.
            outputs = function(head, *options)
            return tuple(head.input.new_empty(0) if x is None else x for x in outputs)

        return call

    schema, outputs = custom_ops.schema_of(*records_of(options_type)), outputs_type._fields
    kernel = flat(audited(run))
    return custom_ops.register(
        name, schema, outputs, run=kernel, fake=flat(fake), uses_host=True, **autograd
    )


def is_absent(output: Tensor) -> bool:
    return output.ndim == 1 and output.shape[0] == 0


def save(
    ctx: Any, head: Head, outputs: Sequence[Tensor | None], inputs: Sequence[Tensor | None] = ()
) -> None:
    """Saves an operator's head, other inputs, and outputs. What backward does not read is None."""
    given = [*passes.tensors_of(head).values(), *inputs]
    ctx.save_for_backward(*saving.aliases(given), *outputs)
    ctx.head_options = head[_HEAD_TENSORS:]
    ctx.set_materialize_grads(False)


def restore(ctx: Any, outputs_type: Any, upstreams: Sequence[Tensor | None]) -> tuple[Head, Any]:
    for upstream in upstreams:
        if upstream is not None:
            argument_checks.check_no_tangent("The upstream gradient", upstream)
    tensors = ctx.saved_tensors
    head = Head(*tensors[:_HEAD_TENSORS], *ctx.head_options)
    return head, outputs_type(*tensors[_HEAD_TENSORS:])


def needs_in_backward(ctx: Any) -> list[bool]:
    """Whether the input, the weight and the bias want a gradient."""
    return [bool(needed) for needed in ctx.needs_input_grad[: len(Gradients._fields)]]


def for_every_input(ctx: Any, gradients: Sequence[Tensor | None] = ()) -> tuple[Tensor | None, ...]:
    """Autograd wants a result for each argument, and only the first three can have a gradient."""
    return (*gradients, *[None] * (len(ctx.needs_input_grad) - len(gradients)))


# ---- Gradients that forward has computed --------------------------------------------------------


def can_scale_forward_gradients(ctx: Any) -> bool:
    """Under create_graph the gradients must come from an operator, to refuse a double backward."""
    return ctx.computed_in_forward == needs_in_backward(ctx) and not torch.is_grad_enabled()


def per_token(upstream: Tensor, labels: Tensor) -> Tensor:
    """[tokens], with 0 for an ignored token even if its upstream gradient is NaN."""
    return upstream.reshape(-1).expand_as(labels).masked_fill(labels < 0, 0)


def scale_forward_gradients(
    ctx: Any, head: Head, forward: Any, upstream: Tensor
) -> list[Tensor | None]:
    """Multiplies the gradients among an operator's outputs in float32, and only then rounds."""
    needs = ctx.computed_in_forward
    in_place = torch_private.is_plain(upstream) and torch_private.is_plain(forward.input_gradient)
    if in_place:
        ctx.computed_in_forward = None  # the buffers are used up, so a second backward recomputes
    computed = forward.input_gradient, forward.weight_gradient, forward.bias_gradient
    return _scaled(head, needs, computed, forward.labels, upstream, in_place)


@audited
def _scaled(
    head: Head,
    needs: Sequence[bool],
    computed: Sequence[Tensor],
    labels: Tensor,
    upstream: Tensor,
    in_place: bool,
) -> list[Tensor | None]:
    # Without a live token the gradients are zeros, even if the caller divided the loss by 0.
    for_head = upstream.masked_fill((labels < 0).all(), 0)
    scales = (per_token(upstream, labels).view(*head.input.shape[:-1], 1), for_head, for_head)
    gradients: list[Tensor | None] = []
    for needed, operand, gradient, scale in zip(
        needs, head.operands, computed, scales, strict=True
    ):
        if not needed or operand is None:
            gradients.append(None)
        elif in_place:
            # .data has a version counter of its own, which leaves the saved tensor usable.
            gradients.append(_scaled_in_place(head, gradient.data, scale).to(operand.dtype))
        else:
            gradients.append((gradient.to(head.result_dtype) * scale).to(operand.dtype))
    return gradients


def _scaled_in_place(head: Head, gradient: Tensor, scale: Tensor) -> Tensor:
    if scale.ndim:
        return gradient.mul_(scale)
    backends.BACKENDS[passes.checked_backend(head)].scale_gradient(gradient, scale)
    return gradient


# ---- suregrad::gradients -------------------------------------------------------------------------


def compute_gradients(
    head: Head, needs: list[bool], forward: Any, coefficients: Coefficients
) -> list[Tensor | None]:
    """`forward` holds the outputs of the operator that is being differentiated."""
    options = GradientOptions(
        needs, forward.labels, forward.saved_plan, forward.saved, *coefficients
    )
    return custom_ops.only_needed(_GRADIENTS(*head, *options), needs)


def _gradients(head: Head, options: GradientOptions) -> Gradients:
    # The C library reads these through bare pointers, so they must be dense.
    head = passes.started(head, labels=options.labels, saved=options.saved)
    labels, dtype = options.labels.contiguous(), passes.stats_dtype(head)
    saved = None if is_absent(options.saved) else options.saved.contiguous()
    given = (getattr(options, name) for name in Coefficients._fields)
    coefficients = Coefficients._make(
        x if x is None else x.to(dtype).expand_as(labels).contiguous() for x in given
    )
    state = passes.State(labels, options.saved_plan, saved)
    return passes.backward(head, options.needs, state, coefficients)


def refuse_double_backward(ctx: Any, *gradients: Tensor) -> None:
    raise NotImplementedError(
        "suregrad's losses have no double backward: their gradients cannot be differentiated "
        "again. For a gradient penalty or a Hessian, use torch.nn.functional.cross_entropy."
    )


_GRADIENTS = define(
    "gradients",
    GradientOptions,
    GradientOutputs,
    run=_gradients,
    fake=lambda head, options: passes.new_gradients(head, options.needs),
    backward=refuse_double_backward,
)
