"""The layers' C functions as operators. Each takes one named tuple, and returns new tensors."""

from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from suregrad._core import custom_ops, memory, storage, torch_private
from suregrad.backends import library
from suregrad.backends.interrupt import interruptible

# In the order of `sg_activation`.
ACTIVATIONS = "relu", "relu_squared", "silu", "gelu", "gelu_tanh", "gelu_sigmoid"

Inputs = TypeVar("Inputs", bound=tuple[Any, ...])
Viewer = Callable[[Tensor | None], library.View]


class Operator(Generic[Inputs]):
    def __init__(
        self,
        name: str,
        inputs: type[Inputs],
        outputs: str,
        empty: Callable[[Inputs], Sequence[Tensor]],
        arguments: Callable[..., tuple[Any, ...]],
    ) -> None:
        """
        Args:
            outputs: Their names, separated by spaces. One that is not needed has shape [0].
            empty: Allocates them.
            arguments: Takes the inputs, a `Viewer` and a view of each output. It gives the name of
                the C function, and its arguments.
        """
        self.name, self.inputs, self._empty, self._arguments = name, inputs, empty, arguments

        def returned(tensors: Sequence[Tensor]) -> Any:
            return tuple(tensors) if len(tensors) > 1 else tensors[0]

        self._registered = custom_ops.register(
            name,
            custom_ops.schema_of(inputs),
            outputs.split(),
            run=lambda *flat: returned(self.run(inputs(*flat))),
            fake=lambda *flat: returned(empty(inputs(*flat))),
            backward=self._refuse_backward,
        )

    def _refuse_backward(self, ctx: Any, *gradients: Tensor) -> None:
        raise NotImplementedError(f"suregrad::{self.name} has no gradient of its own.")

    def run(self, call: Inputs, backend: int = library.NATIVE) -> Sequence[Tensor]:
        kept = []  # any copies must outlive the call

        def view(tensor: Tensor | None) -> library.View:
            storage.check_storage(tensor=tensor)
            kept.append(tensor := memory.aligned(tensor))
            return library.view(tensor)

        outputs = self._empty(call)
        views = (library.view(None if x.shape == (0,) else x) for x in outputs)
        function, *arguments = self._arguments(call, view, *views)
        with interruptible() as cancel:
            library.call(function, library.Context(backend, cancel=cancel), *arguments)
        return outputs

    def __call__(self, *flat: Any) -> Sequence[Tensor]:
        """It goes through torch's dispatcher only if a mode, such as the doctor's, must see it."""
        if not torch_private.has_modes():
            return self.run(self.inputs(*flat))
        results: Any = self._registered(*flat)
        return (results,) if isinstance(results, Tensor) else results


def _like(tensor: Tensor | None, needed: bool, other: Tensor) -> Tensor:
    return other.new_empty(0) if tensor is None or not needed else torch.empty_like(tensor)


# ---- Products ------------------------------------------------------------------------------------


class Multiply(NamedTuple):
    """scale * (left[0] @ right[0] + left[1] @ right[1] + ...) + bias"""

    left: list[Tensor]
    right: list[Tensor]
    bias: Tensor | None
    round_to: torch.dtype | None
    dtype: torch.dtype  # of the result
    scale: float


class Activate(NamedTuple):
    """The product is `up`, and `hidden` is activation(gate) * up, or else activation(up)."""

    left: list[Tensor]
    right: list[Tensor]
    bias: Tensor | None
    round_to: torch.dtype | None
    dtype: torch.dtype
    activation: str
    gate: Tensor | None
    needs_up: bool


class ActivationGradients(NamedTuple):
    """The product is the gradient of `hidden`."""

    left: list[Tensor]
    right: list[Tensor]
    round_to: torch.dtype | None
    activation: str
    gate: Tensor | None
    up: Tensor
    needs_hidden: bool


def _product(
    call: Multiply | Activate | ActivationGradients,
    view: Viewer,
    bias: Tensor | None = None,
    scale: float = 1.0,
) -> library.Product:
    round_to = 0 if call.round_to is None else library.DTYPES[call.round_to]
    left, right = tuple(map(view, call.left)), tuple(map(view, call.right))
    return library.Product(left, right, view(bias), scale, round_to)


def _result(call: Multiply | Activate, needed: bool = True) -> Tensor:
    shape = call.left[0].shape[0], call.right[0].shape[1]
    return call.left[0].new_empty(shape if needed else 0, dtype=call.dtype)


def _units(call: Activate | ActivationGradients, view: Viewer, *others: Any) -> library.Units:
    return library.Units(1 + ACTIVATIONS.index(call.activation), view(call.gate), *others)


multiply = Operator(
    "multiply",
    Multiply,
    "result",
    lambda call: [_result(call)],
    lambda call, view, result: ("sg_multiply", _product(call, view, call.bias, call.scale), result),
)
activate = Operator(
    "activate",
    Activate,
    "up hidden",
    lambda call: [_result(call, call.needs_up), _result(call)],
    lambda call, view, up, hidden: (
        "sg_activation_forward",
        _product(call, view, call.bias),
        _units(call, view, up, hidden),
    ),
)
activation_gradients = Operator(
    "activation_gradients",
    ActivationGradients,
    "gate_gradient up_gradient hidden",
    lambda call: [
        _like(call.up, needed, call.up)
        for needed in (call.gate is not None, True, call.needs_hidden)
    ],
    lambda call, view, gate_gradient, up_gradient, hidden: (
        "sg_activation_backward",
        _product(call, view),
        _units(call, view, view(call.up), hidden),
        gate_gradient,
        up_gradient,
    ),
)

# ---- Norms ---------------------------------------------------------------------------------------


class Norm(NamedTuple):
    """The fields of `sg_norm`, and the result's dtype."""

    input: Tensor
    weight: Tensor | None
    bias: Tensor | None
    epsilon: float
    weight_offset: float
    centred: bool
    dtype: torch.dtype


class NormGradients(NamedTuple):
    input: Tensor
    weight: Tensor | None
    bias: Tensor | None
    epsilon: float
    weight_offset: float
    centred: bool
    upstream: Tensor
    needs: list[bool]  # for the first three


def _norm(call: Norm | NormGradients, view: Viewer) -> library.Norm:
    tensors = map(view, (call.input, call.weight, call.bias))
    return library.Norm(*tensors, call.epsilon, call.weight_offset, call.centred)


norm = Operator(
    "norm",
    Norm,
    "output",
    lambda call: [call.input.new_empty(call.input.shape, dtype=call.dtype)],
    lambda call, view, output: ("sg_norm_forward", _norm(call, view), output),
)
norm_gradients = Operator(
    "norm_gradients",
    NormGradients,
    "input_gradient weight_gradient bias_gradient",
    lambda call: [_like(*pair, call.input) for pair in zip(call[:3], call.needs, strict=True)],
    lambda call, view, *gradients: (
        "sg_norm_backward",
        _norm(call, view),
        view(call.upstream),
        library.Gradients(*gradients),
    ),
)

# ---- Rotary embeddings and attention -------------------------------------------------------------


class Rotate(NamedTuple):
    """The fields of `sg_rotary`, and the result's dtype."""

    input: Tensor
    cos: Tensor
    sin: Tensor
    interleaved: bool
    transposed: bool
    dtype: torch.dtype


class Attention(NamedTuple):
    """The fields of `sg_attention`."""

    query: Tensor
    key: Tensor
    value: Tensor
    mask: Tensor | None
    scale: float
    causal: bool


class AttentionGradients(NamedTuple):
    query: Tensor
    key: Tensor
    value: Tensor
    mask: Tensor | None
    scale: float
    causal: bool
    output: Tensor
    statistics: Tensor
    upstream: Tensor


def _attention(call: Attention | AttentionGradients, view: Viewer) -> library.Attention:
    return library.Attention(*map(view, call[:4]), call.scale, call.causal)


rotate = Operator(
    "rotate",
    Rotate,
    "output",
    lambda call: [torch.empty_like(call.input, dtype=call.dtype)],
    lambda call, view, output: (
        "sg_rotate",
        library.Rotary(*map(view, call[:3]), call.interleaved, call.transposed),
        output,
    ),
)
attention = Operator(
    "attention",
    Attention,
    "output statistics",
    lambda call: [
        torch.empty_like(call.query),
        call.query.new_empty((*call.query.shape[:3], 2), dtype=torch.float32),
    ],
    lambda call, view, *outputs: ("sg_attention_forward", _attention(call, view), *outputs),
)
attention_gradients = Operator(
    "attention_gradients",
    AttentionGradients,
    "query_gradient key_gradient value_gradient",
    lambda call: [torch.empty_like(each) for each in call[:3]],
    lambda call, view, *gradients: (
        "sg_attention_backward",
        _attention(call, view),
        *map(view, (call.output, call.statistics, call.upstream)),
        library.AttentionGradients(*gradients),
    ),
)
