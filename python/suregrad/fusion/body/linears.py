"""Recognises linear layers, and LoRA adapters around them."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from suregrad._core import argument_checks, torch_private
from suregrad.fusion import subclass
from suregrad.fusion.body import probing, record
from suregrad.fusion.body.record import Unfit, layer_of
from suregrad.layers.linear import Projection, linear


def rounding(x: Tensor, layers: list[Projection]) -> torch.dtype | None:
    """Autocast's dtype. It raises for what torch would refuse, so that torch gives its error."""
    autocast = argument_checks.active_autocast("cpu")
    for each in layers:
        record.check_tensors(each[:4])
        dtypes = {x.dtype, *(y.dtype for y in (each.weight, each.bias) if y is not None)}
        fits = each.weight.ndim == 2 and (
            each.bias is None or each.bias.shape == each.weight.shape[:1]
        )
        if (autocast is None and len(dtypes) > 1) or not fits or not each.weight.numel():
            raise Unfit("its tensors do not fit together")
    if x.shape[-1] != layers[-1].weight.shape[1]:
        raise Unfit("its tensors do not fit together")
    return autocast


class Linear(NamedTuple):
    transposed: bool  # the weight is [in, out], as in GPT-2's Conv1D
    has_bias: bool  # or might get one
    kernel: str = "linear"

    def projection(self, module: nn.Module, x: Tensor) -> Projection:
        weight: Any = module.weight
        bias: Any = module.bias if self.has_bias else None
        record.check_tensors([weight, bias])
        # As in torch, backward reads a view, which keeps the values should `.data` be replaced.
        # ZeRO-3 replaces it in order to free them, and brings them back in time.
        kept = weight if hasattr(weight, "ds_id") else weight[...]
        return Projection(kept.t() if self.transposed else kept, bias)

    def run(self, module: nn.Module, x: Tensor) -> Tensor:
        layer = self.projection(module, x)
        return linear(x, layer, rounding(x, [layer]))


def might_be_linear(module: nn.Module) -> bool:
    """An embedding has such a weight too, but no bias and no width of its output."""
    weight = torch_private.own_tensors(module).get("weight")
    is_matrix = weight is not None and weight.ndim == 2 and not torch_private.children(module)
    return isinstance(module, nn.Linear) or (is_matrix and hasattr(module, "bias"))


def probe_linear(module: nn.Module, like: Tensor) -> Linear:
    if subclass.is_plain_linear(module):
        return Linear(transposed=False, has_bias=True)
    weight, bias = module.weight, getattr(module, "bias", None)
    if not isinstance(weight, Tensor) or weight.ndim != 2 or not isinstance(bias, Tensor | None):
        raise Unfit("its weight is not a matrix")
    values, autocast = probing.Values(), argument_checks.active_autocast("cpu")
    for dtype, rounded in dict.fromkeys([(torch.float32, None), (like.dtype, autocast)]):
        with probing.apart(rounded):
            tensors = {"weight": values(weight.shape, dtype)}
            tensors |= {} if bias is None else {"bias": values(bias.shape, dtype)}
            x = values([*probing.token_shape(like), like.shape[-1]], dtype)
            found = probing.run(probing.replica(module, tensors), x, is_first=rounded is None)
            plan = _fitting(found, x, tensors, probing.TOLERANCE[rounded or dtype])
            if found.dtype != (rounded or dtype):
                raise Unfit("it changes the dtype")
    return plan


def _fitting(found: Tensor, x: Tensor, tensors: dict[str, Tensor], tolerance: float) -> Linear:
    weight, *bias = (each.double() for each in tensors.values())
    for transposed, matrix in enumerate((weight, weight.t())):
        if matrix.shape[1] == x.shape[-1] and all(y.shape == matrix.shape[:1] for y in bias):
            expected = Projection(matrix, *bias).formula(x.double())  # type: ignore[arg-type]
            if probing.error(found, expected) <= tolerance:
                probing.check_gradients(found, expected, [x, *tensors.values()], tolerance)
                return Linear(bool(transposed), bool(bias))
    raise Unfit("it does not compute x @ weight + bias")


# ---- LoRA ----------------------------------------------------------------------------------------


class LoRA(NamedTuple):
    """Its parts, by their names within the module."""

    base: str
    a: str | None = None  # None while its adapters are merged or disabled
    b: str = ""
    dropout: str | None = None  # if one is active
    scale: float = 1.0
    dtype: torch.dtype = torch.float32  # of the dropout's input

    @property
    def kernel(self) -> str:
        return "linear with LoRA" if self.a else "linear"

    def projection(self, module: nn.Module, x: Tensor) -> Projection:
        record.check_unobserved(list(module.modules())[1:])
        base = projection_of(module.get_submodule(self.base), x)
        if self.a is None:
            return base
        a = projection_of(module.get_submodule(self.a), x)
        b = projection_of(
            module.get_submodule(self.b), x.new_empty(1).expand(*x.shape[:-1], len(a.weight))
        )
        if any(each is not None for each in (a.bias, b.bias, base.lora_a, a.lora_a, b.lora_a)):
            raise Unfit("its adapter has a bias, or is nested in another")
        return base._replace(lora_a=a.weight, lora_b=b.weight, scale=self.scale)

    def run(self, module: nn.Module, x: Tensor) -> Tensor:
        layer = self.projection(module, x)
        autocast = rounding(x, [layer])
        dropped = module.get_submodule(self.dropout)(x.to(self.dtype)) if self.dropout else None
        return linear(x, layer, autocast, dropped)


def is_linear(module: nn.Module | None) -> bool:
    """Whether it was taken for a linear layer, with or without an adapter."""
    layer = None if module is None else layer_of(module)
    return layer is not None and layer.probe in (probe_linear, probe_lora)


def might_be_lora(module: nn.Module) -> bool:
    return is_linear(torch_private.child(module, "base_layer"))


def projection_of(module: nn.Module, x: Tensor) -> Projection:
    """The tensors of a module that `is_linear`, for an input like x, if its dropout is idle."""
    layer = layer_of(module)
    assert layer is not None
    plan = layer.plan(module, x)
    assert isinstance(plan, (Linear, LoRA))
    if isinstance(plan, LoRA) and plan.dropout:
        raise Unfit("an adapter in it has dropout, so its parts are fused singly")
    found = plan.projection(module, x)
    layer.note(plan.kernel)
    return found


def sizes_of(module: nn.Module) -> tuple[int, int]:
    """The widths of the input and the output of a module that `is_linear`."""
    if base := torch_private.child(module, "base_layer"):
        return sizes_of(base)
    if isinstance(module, nn.Linear):
        return module.in_features, module.out_features
    rows, columns = getattr(module.weight, "ds_shape", module.weight.shape)  # type: ignore[misc]
    bias = getattr(module, "bias", None)
    return (rows, columns) if isinstance(bias, Tensor) and len(bias) != rows else (columns, rows)


def stand_in(module: nn.Module, output: Tensor) -> probing.StandIn:
    """For a module that `is_linear`. Its owner may ask for the weight's dtype."""
    dtype = next((each.dtype for each in module.parameters()), output.dtype)
    return probing.StandIn(output, weight=torch.empty(0, dtype=dtype))


def probe_lora(module: nn.Module, like: Tensor) -> LoRA:
    """Each linear layer and dropout in it has a stand-in. The calls that they get show its form."""
    values, tokens = probing.Values(), probing.token_shape(like)
    autocast = argument_checks.active_autocast("cpu")
    named = {each: name for name, each in module.named_modules() if each is not module}
    with probing.apart(autocast):
        x = values([*tokens, like.shape[-1]], like.dtype)
        parts = {
            each: stand_in(each, values([*tokens, sizes_of(each)[1]], autocast or _dtype_of(each)))
            for each in named
            if is_linear(each)
        }
        dropouts = [y for y in named if type(y) is nn.Dropout and y.training and y.p > 0]
        parts |= {each: probing.StandIn(values(x.shape, torch.float32)) for each in dropouts}
        found = probing.run(probing.replica(module, parts), x, is_first=True)
        called = {named[each]: part for each, part in parts.items() if part.inputs}
        if any(len(part.inputs) > 1 for part in called.values()) or "base_layer" not in called:
            raise Unfit("it does not call each of its parts once")
        base = called.pop("base_layer")
        if (
            not probing.is_copy(base.inputs[0], x)
            or getattr(found, "dtype", 0) != base.output[0].dtype
        ):
            raise Unfit("it changes its base layer's input or dtype")
        if not called and probing.is_copy(found, base.output[0]):
            return LoRA("base_layer")
        plan = _chain(called, x, {named[each] for each in dropouts})
        return plan._replace(scale=_scale(module, parts, x, base, called[plan.b]))


def _dtype_of(module: nn.Module) -> torch.dtype:
    dtype = next((each.dtype for each in module.parameters()), torch.float32)
    if dtype not in record.DTYPES:
        raise Unfit(f"the kernels take no {dtype}")
    return dtype


def _chain(called: dict[str, probing.StandIn], x: Tensor, dropouts: set[str]) -> LoRA:
    """The parts must have been called one on the other: perhaps a dropout, then A, then B."""
    order: list[str] = []
    while len(order) < len(called):
        following = [name for name, part in called.items() if probing.is_copy(part.inputs[0], x)]
        if len(following) != 1:
            break
        order += following
        x = called[order[-1]].output[0]
    if [name in dropouts for name in order] not in ([False] * 2, [True, False, False]) or len(
        order
    ) < len(called):
        raise Unfit("it is more than one plain LoRA adapter, so its parts are fused singly")
    dropout = order[0] if len(order) == 3 else None
    return LoRA("base_layer", order[-2], order[-1], dropout, dtype=called[order[0]].inputs[0].dtype)


def _scale(
    module: nn.Module, parts: Any, x: Tensor, base: probing.StandIn, b: probing.StandIn
) -> float:
    """Read from a run in which the base gives 0 and B gives 1, and then checked."""
    given = [each.output[0].detach().float().requires_grad_() for each in (base, b)]
    base.output[0], b.output[0] = torch.zeros_like(given[0]), torch.ones_like(given[1])
    scale = float(probing.run(probing.replica(module, parts), x).flatten()[0])
    base.output[0], b.output[0] = given
    found, expected = (
        probing.run(probing.replica(module, parts), x),
        given[0].double() + scale * given[1].double(),
    )
    if not probing.error(found, expected) <= probing.TOLERANCE[torch.float32]:
        raise Unfit("it does not add its adapter's result to its base layer's")
    probing.check_gradients(found, expected, given, probing.TOLERANCE[torch.float32])
    return scale
