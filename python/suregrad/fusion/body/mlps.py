"""Recognises gated and plain MLPs."""

import itertools
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from suregrad._core import argument_checks, torch_private
from suregrad.fusion.body import linears, probing, record
from suregrad.fusion.body.record import Unfit
from suregrad.layers.linear import ACTIVATIONS, Projection, mlp


class Part(NamedTuple):
    name: str  # of a linear layer
    half: int | None = None  # of its output, where one layer makes both the gate and up


def _half(layer: Projection, half: int) -> Projection:
    weight, bias, b = (x if x is None else x.chunk(2)[half] for x in (*layer[:2], layer.lora_b))
    return layer._replace(weight=weight, bias=bias, lora_b=b)  # type: ignore[arg-type]


class MLP(NamedTuple):
    activation: str
    down: str
    inner: list[Part]  # up, and perhaps the gate
    dropout: str | None  # which follows `down`

    @property
    def kernel(self) -> str:
        return f"{'gated' if len(self.inner) > 1 else 'plain'} MLP with {self.activation}"

    def run(self, module: nn.Module, x: Tensor) -> Tensor:
        children = torch_private.children(module)
        record.check_unobserved(
            y for y in list(module.modules())[1:] if y is not children.get(self.dropout or "")
        )
        found = {y.name: linears.projection_of(module.get_submodule(y.name), x) for y in self.inner}
        inner = [
            found[y.name] if y.half is None else _half(found[y.name], y.half) for y in self.inner
        ]
        dtype = argument_checks.active_autocast("cpu") or x.dtype
        hidden = x.new_empty(1, dtype=dtype).expand(*x.shape[:-1], len(inner[0].weight))
        down = linears.projection_of(module.get_submodule(self.down), hidden)
        linears.rounding(hidden, [down])
        result = mlp(x, self.activation, [down, *inner], linears.rounding(x, inner))
        return module.get_submodule(self.dropout)(result) if self.dropout else result


def might_be_mlp(module: nn.Module) -> bool:
    children = [x for x in torch_private.children(module).values() if x is not None]
    others = [x for x in children if not linears.is_linear(x)]
    return len(children) - len(others) in (2, 3) and not any(
        any(True for _ in x.parameters()) for x in others
    )


def probe_mlp(module: nn.Module, like: Tensor) -> MLP:
    """Each linear layer has a stand-in, so only what lies between them is probed."""
    autocast = argument_checks.active_autocast("cpu")
    plan = _probe(module, like, torch.float32, None)
    if (like.dtype, autocast) != (torch.float32, None):
        _probe(module, like, like.dtype, autocast, [plan.activation])
    return plan


def _probe(
    module: nn.Module,
    like: Tensor,
    dtype: torch.dtype,
    autocast: torch.dtype | None,
    activations: Iterable[str] = ACTIVATIONS,
) -> MLP:
    values, tokens = probing.Values(), probing.token_shape(like)
    children = {name: x for name, x in torch_private.children(module).items() if x is not None}
    with probing.apart(autocast):
        x = values([*tokens, like.shape[-1]], dtype)
        layers = {
            name: probing.StandIn(
                values([*tokens, linears.sizes_of(each)[1]], autocast or dtype, 3),
                weight=x.new_empty(0),
            )
            for name, each in children.items()
            if linears.is_linear(each)
        }
        dropouts = {
            name: probing.StandIn(values([*tokens, like.shape[-1]], autocast or dtype))
            for name, each in children.items()
            if type(each) is nn.Dropout and each.training and each.p > 0
        }
        stand_ins = {children[name]: each for name, each in (layers | dropouts).items()}
        found = probing.run(
            probing.replica(module, stand_ins), x, is_first=activations is ACTIVATIONS
        )
        dropouts = {name: each for name, each in dropouts.items() if each.inputs}
        if any(len(each.inputs) != 1 for each in (layers | dropouts).values()) or len(dropouts) > 1:
            raise Unfit("it does not call each of its linear layers once, with one dropout at most")
        dropout = next(iter(dropouts), None)
        if dropout:
            if not _is_same(found, dropouts[dropout].output[0]):
                raise Unfit("it has dropout before its last layer")
            found = dropouts[dropout].inputs[0]
        inner = [name for name, each in layers.items() if _is_same(each.inputs[0], x)]
        down = [name for name, each in layers.items() if _is_same(found, each.output[0])]
        if len(down) != 1 or sorted(inner + down) != sorted(layers):
            raise Unfit("its input does not go straight to its layers, or its result is not theirs")
        outputs = {name: layers[name].output[0] for name in inner}
        activation, parts = _between(outputs, layers[down[0]].inputs[0], activations)
    return MLP(activation, down[0], parts, dropout)


def _is_same(found: Any, source: Tensor) -> bool:
    return getattr(found, "dtype", None) == source.dtype and probing.is_copy(found, source)


def _between(
    outputs: dict[str, Tensor], hidden: Tensor, activations: Iterable[str]
) -> tuple[str, list[Part]]:
    """How `hidden` follows from the first layers' outputs."""
    first = next(iter(outputs.values()))
    parts, tolerance = [Part(name) for name in outputs], probing.TOLERANCE[first.dtype]
    if len(outputs) == 1 and first.shape[-1] == 2 * hidden.shape[-1]:
        parts = [parts[0]._replace(half=half) for half in range(2)]

    def values(part: Part) -> Tensor:
        whole = outputs[part.name].double()
        return whole if part.half is None else whole.chunk(2, -1)[part.half]

    if all(values(each).shape == hidden.shape for each in parts):
        for name, (up, *gate) in itertools.product(activations, itertools.permutations(parts)):
            activate = ACTIVATIONS[name]
            expected = activate(values(*gate)) * values(up) if gate else activate(values(up))
            if probing.error(hidden, expected) <= tolerance:
                probing.check_gradients(hidden, expected, list(outputs.values()), tolerance)
                return name, [up, *gate]
    raise Unfit("its activation is none that the kernels have")
