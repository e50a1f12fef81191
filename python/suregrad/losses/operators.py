"""What the `suregrad::` operators share, and the one that computes gradients for all the others.

They are registered with torch.library, so that torch.compile sees each as one opaque call. The
shapes of their outputs follow from the shapes of their inputs, never from the labels.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from suregrad import backends, memory, torch_private
from suregrad.backends.interface import Backend, Coefficients, Gradients, Problem, Wanted
from suregrad.losses import checks, first_use, storage

_LIBRARY = torch.library.Library("suregrad", "DEF")


class Head(NamedTuple):
    """The arguments that every operator starts with.

    Code that torch.compile traces uses only the fields: torch 2.4 cannot follow the rest.
    """

    input: Tensor
    linear_weight: Tensor | None  # None: input holds the logits
    linear_bias: Tensor | None
    class_weight: Tensor | None
    logit_scale: float
    softcap: float
    round_to: torch.dtype | None
    memory_budget: int
    backend: str

    @property
    def operands(self) -> tuple[Tensor, Tensor | None, Tensor | None]:
        return self.input, self.linear_weight, self.linear_bias

    @property
    def vocab(self) -> int:
        return self.input.shape[-1] if self.linear_weight is None else self.linear_weight.shape[0]

    @property
    def stats_dtype(self) -> torch.dtype:
        return backends.BACKENDS[self.backend].stats_dtype(self.input.dtype)

    @property
    def result_dtype(self) -> torch.dtype:
        return torch.promote_types(self.input.dtype, torch.float32)

    def start(self, **others: Tensor | None) -> Backend:
        """The backend, once it has passed its check and every tensor is known to be readable."""
        storage.check_storage(
            input=self.input,
            linear_weight=self.linear_weight,
            linear_bias=self.linear_bias,
            weight=self.class_weight,
            **others,
        )
        first_use.ensure(self.backend, self.input.device, self.input.dtype, self.round_to)
        return backends.BACKENDS[self.backend]

    def problem(self, labels: Tensor, live: int) -> Problem:
        shared = self._asdict()
        del shared["backend"]
        return Problem(**shared, labels=labels, live=live)

    def _saved_layout(self, tokens: int) -> tuple[int, torch.dtype]:
        # Logits are kept in strips of 16 tokens, which are counted here with room to spare.
        kept_logits = 0 if self.linear_weight is None else (tokens + 16) * (self.vocab + 256)
        budget = max(self.memory_budget, 0)
        backend = backends.BACKENDS[self.backend]
        return backend.saved_layout(self.input, tokens, kept_logits, budget)

    def new_saved(self, tokens: int) -> Tensor:
        return memory.scratch(*self._saved_layout(tokens), self.input.device)

    def fake_state(self, tokens: int, keep: bool) -> tuple[Tensor, Tensor, Tensor | None]:
        """The labels, live count and saved state that forward leaves, as the compiler sees them."""
        length, dtype = self._saved_layout(tokens)
        saved = self.input.new_empty(length, dtype=dtype) if keep else None
        return self.input.new_empty(tokens, dtype=torch.int64), live_count(0), saved

    def new_gradients(self, needs: Sequence[bool], at_least_float32: bool = False) -> Gradients:
        """Uninitialised buffers, laid out like their operands so that autograd need not copy."""

        def new(operand: Tensor) -> Tensor:
            widen = at_least_float32 and operand.element_size() < 4
            dtype = torch.float32 if widen else operand.dtype
            if torch_private.is_fake(operand):
                return torch.empty_like(operand, dtype=dtype)
            return memory.gradient_like(operand, dtype)

        pairs = zip(self.operands, needs, strict=True)
        return Gradients(*(new(x) if needed and x is not None else None for x, needed in pairs))

    def present(self, tensors: Sequence[Tensor | None]) -> tuple[Tensor, ...]:
        """An operator cannot return None, so an empty tensor stands for it."""
        return tuple(self.input.new_empty(0) if tensor is None else tensor for tensor in tensors)


HEAD_TENSORS = 4
HEAD_LENGTH = len(Head._fields)
_HEAD_SCHEMA = (
    "Tensor input, Tensor? linear_weight, Tensor? linear_bias, Tensor? class_weight, "
    "float logit_scale, float softcap, ScalarType? round_to, int memory_budget, str backend"
)


def register(
    name: str,
    arguments: str,
    outputs: int,
    *,
    run: Callable[..., Any],
    fake: Callable[..., Any],
    backward: Callable[..., Any],
    setup_context: Callable[..., None] | None = None,
) -> Callable[..., tuple[Tensor, ...]]:
    def kernel(*values: Any) -> Any:
        with torch.no_grad(), torch_private.autocast_off(), memory.memory_errors():
            return run(*values)

    qualified = f"suregrad::{name}"
    _LIBRARY.define(
        f"{name}({arguments}) -> ({', '.join(['Tensor'] * outputs)})",
        tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_fixed_stride_order),
    )
    _LIBRARY.impl(name, torch_private.opaque_to_compiler(kernel), "CompositeExplicitAutograd")
    torch.library.register_fake(qualified, fake, lib=_LIBRARY)
    torch.library.register_autograd(qualified, backward, setup_context=setup_context, lib=_LIBRARY)
    operator: Callable[..., tuple[Tensor, ...]] = getattr(torch.ops.suregrad, name).default
    return operator


def define(
    name: str,
    arguments: str,
    outputs: int,
    *,
    run: Callable[..., Any],
    fake: Callable[..., Any],
    **autograd: Any,
) -> Callable[..., tuple[Tensor, ...]]:
    """Registers a loss's operator. `run` and `fake` take a Head, then its own arguments."""

    def with_head(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *values: function(Head(*values[:HEAD_LENGTH]), *values[HEAD_LENGTH:])

    schema = f"{_HEAD_SCHEMA}, {arguments}"
    return register(name, schema, outputs, run=with_head(run), fake=with_head(fake), **autograd)


def save(ctx: Any, inputs: Sequence[Any], state: Sequence[Tensor]) -> None:
    """Saves an operator's head, and those of its outputs that exist only for backward."""
    ctx.save_for_backward(*inputs[:HEAD_TENSORS], *state)
    ctx.head_options = inputs[HEAD_TENSORS:HEAD_LENGTH]
    ctx.input_count = len(inputs)
    ctx.set_materialize_grads(False)


def restore(ctx: Any, *upstreams: Tensor | None) -> tuple[Head, tuple[Tensor, ...]]:
    for upstream in upstreams:
        if upstream is not None:
            checks.check_no_tangent("The upstream gradient", upstream)
    tensors = ctx.saved_tensors
    return Head(*tensors[:HEAD_TENSORS], *ctx.head_options), tensors[HEAD_TENSORS:]


def needs_in_backward(ctx: Any) -> list[bool]:
    return [bool(needed) for needed in ctx.needs_input_grad[: len(Gradients._fields)]]


def for_every_input(ctx: Any, gradients: Sequence[Tensor | None] = ()) -> tuple[Tensor | None, ...]:
    return (*gradients, *[None] * (ctx.input_count - len(gradients)))


def only_needed(gradients: Sequence[Tensor], needs: Sequence[bool]) -> list[Tensor | None]:
    """None again, where an operator had to return an empty tensor."""
    return [x if needed else None for x, needed in zip(gradients, needs, strict=True)]


def live_count(live: int) -> Tensor:
    """The count stays on the host, so that backward never has to wait for the device."""
    return torch.full((), live, dtype=torch.int64, device="cpu")


def compute_gradients(
    head: Head, needs: list[bool], state: Sequence[Tensor], coefficients: Coefficients
) -> list[Tensor | None]:
    """`state` is forward's labels, live count and saved state, which may be empty."""
    return only_needed(_GRADIENTS(*head, needs, *state, *coefficients), needs)


def _gradients(
    head: Head,
    needs: list[bool],
    labels: Tensor,
    live: Tensor,
    saved: Tensor,
    *given: Tensor | None,
) -> tuple[Tensor, ...]:
    backend = head.start(labels=labels, saved=saved)
    problem = head.problem(labels.contiguous(), int(live))
    # A backend may read these through bare pointers.
    coefficients = Coefficients(
        *(x if x is None else x.to(head.stats_dtype).expand_as(labels).contiguous() for x in given)
    )
    gradients = head.new_gradients(needs)
    if saved.numel() > 0:
        backend.backward(problem, saved.contiguous(), coefficients, gradients)
    else:
        wanted = Wanted(coefficients.smooth is not None, coefficients.entropy is not None)
        backend.forward_backward(problem, wanted, coefficients, gradients)
    return head.present(gradients)


def _fake_gradients(head: Head, needs: list[bool], *others: Any) -> tuple[Tensor, ...]:
    return head.present(head.new_gradients(needs))


def _refuse_double_backward(ctx: Any, *gradients: Tensor) -> None:
    raise NotImplementedError(
        "suregrad's losses have no double backward: their gradients cannot be differentiated "
        "again. For a gradient penalty or a Hessian, use torch.nn.functional.cross_entropy."
    )


_GRADIENTS = define(
    "gradients",
    "bool[] needs, Tensor labels, Tensor live, Tensor saved, "
    + ", ".join(f"Tensor? {name}" for name in Coefficients._fields),
    len(Gradients._fields),
    run=_gradients,
    fake=_fake_gradients,
    backward=_refuse_double_backward,
)
