"""Linear layers with LoRA folded in, and MLPs with their activation in a product's epilogue."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from suregrad._core import torch_private
from suregrad.layers import again, known_answers, operators

_aten = torch.ops.aten  # a formula must not follow a library's patch of torch.nn.functional
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": _aten.relu,
    "relu_squared": lambda x: _aten.relu(x).square(),
    "silu": _aten.silu,
    "gelu": _aten.gelu,
    "gelu_tanh": lambda x: _aten.gelu(x, approximate="tanh"),
    "gelu_sigmoid": lambda x: x * torch.sigmoid(1.702 * x),
}

Terms = list[tuple[Tensor, Tensor]]  # a sum of matrix products
_TENSORS = 4  # of a projection


class Projection(NamedTuple):
    """x @ weight.T + bias + scale * x @ lora_a.T @ lora_b.T"""

    weight: Tensor  # [out, in]
    bias: Tensor | None = None  # [out]
    lora_a: Tensor | None = None  # [rank, in]
    lora_b: Tensor | None = None  # [out, rank]
    scale: float = 1.0

    def formula(self, x: Tensor, dropped: Tensor | None = None) -> Tensor:
        result: Tensor = torch_private.LINEAR(x, self.weight, self.bias)
        if self.lora_a is None or self.lora_b is None:
            return result
        low = torch_private.LINEAR(x if dropped is None else dropped, self.lora_a)
        return result.add(self.scale * torch_private.LINEAR(low, self.lora_b))


class _Products(NamedTuple):
    """The products of one call, forward and backward."""

    round_to: torch.dtype | None  # autocast's dtype

    def sum(
        self, terms: Terms, like: Tensor, bias: Tensor | None = None, scale: float = 1
    ) -> Tensor:
        """The result has the dtype of `like`."""
        return operators.multiply(*_sides(terms), bias, self.round_to, like.dtype, scale)[0]

    def forward(
        self, x: Tensor, of: Projection, dropped: Tensor | None = None
    ) -> tuple[Terms, Any]:
        """The output's terms, and the adapter's hidden values, [tokens, rank], or None."""
        terms = [(x, of.weight.t())]
        if of.lora_a is None or of.lora_b is None:
            return terms, None
        given = x if dropped is None else dropped
        low = self.sum([(given, of.lora_a.t())], of.lora_a, scale=of.scale)
        return [(low, of.lora_b.t()), *terms], low

    def backward(self, upstream: Tensor, of: Projection) -> tuple[Terms, Any]:
        """The terms of the input's gradient, and the gradient of x @ lora_a.T, or None."""
        terms = [(upstream, of.weight)]
        if of.lora_a is None or of.lora_b is None:
            return terms, None
        low = self.sum([(upstream, of.lora_b)], of.lora_b, scale=of.scale)
        return [(low, of.lora_a), *terms], low

    def of_weight(self, upstream: Tensor, x: Tensor, weight: Any) -> Tensor:
        """upstream.T @ x. A narrow or a transposed weight's is quicker the other way round."""
        if weight.stride(1) > 1 or weight.shape[1] <= 64 < weight.shape[0]:
            return self.sum([(x.t(), upstream)], weight).t()
        return self.sum([(upstream.t(), x)], weight)

    def of_tensors(
        self, of: Projection, needs: Sequence[bool], upstream: Any, inputs: Any, lows: Any
    ) -> list[Tensor | None]:
        """The gradients of the projection's tensors.

        `inputs` are the weight's and the adapter's. `lows` are from `forward` and `backward`.
        """
        of_weight = self.of_weight(upstream, inputs[0], of.weight) if needs[0] else None
        of_bias = _column_sums(upstream, of.bias) if needs[1] else None
        of_a = self.of_weight(lows[1], inputs[1], of.lora_a) if needs[2] else None
        of_b = self.of_weight(upstream, lows[0], of.lora_b) if needs[3] else None
        return [of_weight, of_bias, of_a, of_b]


def _column_sums(upstream: Tensor, bias: Any) -> Tensor:
    """A bias has the same gradient in every layer, and the norm's kernel sums it in float64."""
    needs = [False, False, True]
    return operators.norm_gradients(upstream, None, bias, 1.0, 0.0, False, upstream, needs)[2]


def _sides(terms: Terms) -> tuple[list[Tensor], list[Tensor]]:
    return [left for left, _ in terms], [right for _, right in terms]


class _Linear(torch.autograd.Function):
    """Takes the input, the same after the adapter's dropout or None, and a projection's tensors."""

    @staticmethod
    def forward(ctx: Any, products: _Products, scale: float, x: Tensor, *rest: Any) -> Tensor:
        dropped, *tensors = rest
        layer = Projection(*tensors, scale)  # type: ignore[call-arg]
        terms, low = products.forward(x, layer, dropped)
        keeps_x = layer.weight.requires_grad or (low is not None and dropped is None)
        ctx.save_for_backward(x if keeps_x else None, *rest, low)
        ctx.products, ctx.scale, ctx.like = products, scale, x.new_empty(0)
        dtype = products.round_to or x.dtype
        return operators.multiply(*_sides(terms), layer.bias, products.round_to, dtype, 1.0)[0]

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        x, dropped, *tensors, low = ctx.saved_tensors
        products, needs = ctx.products, ctx.needs_input_grad[2:]
        layer = Projection(*tensors, ctx.scale)  # type: ignore[call-arg]
        if again.is_needed(upstream):
            if x is None:  # no gradient depends on its values
                x = ctx.like.new_zeros(
                    upstream.shape[-2], layer.weight.shape[1], requires_grad=True
                )

            def formula(x: Tensor, dropped: Tensor, *tensors: Any) -> Tensor:
                return Projection(*tensors, ctx.scale).formula(x, dropped)  # type: ignore[call-arg]

            return None, None, *again.gradients(formula, [x, dropped, *tensors], needs, upstream)
        terms, low_gradient = products.backward(upstream, layer)
        of_x = products.sum(terms if dropped is None else terms[1:], ctx.like) if needs[0] else None
        of_dropped = products.sum(terms[:1], dropped) if needs[1] else None
        inputs = x, x if dropped is None else dropped
        others = products.of_tensors(layer, needs[2:], upstream, inputs, (low, low_gradient))
        return None, None, of_x, of_dropped, *others


def linear(
    x: Tensor, layer: Projection, round_to: torch.dtype | None, dropped: Tensor | None = None
) -> Tensor:
    """`dropped` takes the place of x in the adapter."""
    known_answers.ensure(x.dtype, round_to)
    rows = [each if each is None else each.reshape(-1, x.shape[-1]) for each in (x, dropped)]
    result: Tensor = _Linear.apply(_Products(round_to), layer.scale, *rows, *layer[:_TENSORS])
    return result.view(*x.shape[:-1], result.shape[1])


class _Shape(NamedTuple):
    """An MLP, without its tensors. Its projections are down, up and perhaps gate, in that order."""

    activation: str
    scales: Sequence[float]
    products: _Products

    def projections(self, tensors: Sequence[Any]) -> list[Projection]:
        return [
            Projection(*tensors[_TENSORS * n : _TENSORS * (n + 1)], scale)  # type: ignore[call-arg]
            for n, scale in enumerate(self.scales)
        ]

    def formula(self, x: Tensor, *tensors: Any) -> Tensor:
        down, up, *gate = self.projections(tensors)
        activate, values = ACTIVATIONS[self.activation], up.formula(x)
        return down.formula(activate(gate[0].formula(x)) * values if gate else activate(values))


class _MLP(torch.autograd.Function):
    """It keeps what goes into the activation. Backward's first epilogue computes `hidden` again."""

    @staticmethod
    def forward(ctx: Any, shape: _Shape, keep: bool, x: Tensor, *tensors: Any) -> Tensor:
        down, up, *gates = shape.projections(tensors)
        products, lows = shape.products, [None] * 3
        like = x.new_empty(0, dtype=products.round_to)
        gate = None
        if gates:
            terms, lows[2] = products.forward(x, gates[0])
            gate = products.sum(terms, like, gates[0].bias)
        terms, lows[1] = products.forward(x, up)
        options = products.round_to, like.dtype, shape.activation
        values, hidden = operators.activate(*_sides(terms), up.bias, *options, gate, keep)
        terms, lows[0] = products.forward(hidden, down)
        ctx.save_for_backward(x, gate, values, *lows, *tensors)
        ctx.shape = shape
        return products.sum(terms, like, down.bias)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        x, gate, values, *rest = ctx.saved_tensors
        shape, lows, tensors = ctx.shape, rest[:3], rest[3:]
        if again.is_needed(upstream):
            needs = ctx.needs_input_grad[2:]
            return None, None, *again.gradients(shape.formula, [x, *tensors], needs, upstream)
        products, needs = shape.products, ctx.needs_input_grad[3:]
        down, *inner = shape.projections(tensors)
        terms, low = products.backward(upstream, down)
        of_gate, of_up, hidden = operators.activation_gradients(
            *_sides(terms), products.round_to, shape.activation, gate, values, needs[0] or needs[2]
        )
        found = products.of_tensors(down, needs, upstream, (hidden, hidden), (lows[0], low))
        del hidden
        all_terms = []
        for n, (layer, gradient) in enumerate(zip(inner, (of_up, of_gate), strict=False), 1):
            terms, low = products.backward(gradient, layer)
            all_terms += terms
            own = needs[_TENSORS * n :]
            found += products.of_tensors(layer, own, gradient, (x, x), (lows[n], low))
        return None, None, products.sum(all_terms, x) if ctx.needs_input_grad[2] else None, *found


def mlp(
    x: Tensor, activation: str, layers: Sequence[Projection], round_to: torch.dtype | None
) -> Tensor:
    """`layers` are down, up and perhaps gate."""
    known_answers.ensure(x.dtype, round_to)
    shape = _Shape(activation, [each.scale for each in layers], _Products(round_to))
    tensors: list[Any] = [
        x.reshape(-1, x.shape[-1]),
        *(y for each in layers for y in each[:_TENSORS]),
    ]
    keep = torch.is_grad_enabled() and any(y is not None and y.requires_grad for y in tensors)
    result: Tensor = _MLP.apply(shape, keep, *tensors)
    return result.view(*x.shape[:-1], result.shape[1])
