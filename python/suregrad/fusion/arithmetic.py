"""What models do to their logits before the loss: scales, softcaps, casts, biases, adapters."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from suregrad.fusion.calls import Call, blank, handles, is_vocabulary
from suregrad.fusion.recipe import Form, Operands, Recipe
from suregrad.fusion.source import Mode
from suregrad.losses import checks


def _elementwise(
    recipe: Recipe, step: Callable[[Tensor], Tensor], form: Form | None, **changes: Any
) -> Recipe:
    twin = recipe.twin.to(step(blank(recipe)).dtype, copy=True)
    return recipe.child(step, step, twin=twin, form=form, **changes)


def _number(value: Any) -> float | None:
    if type(value) is Tensor and value.ndim == 0 and not value.requires_grad:
        value = value.item()
    return value if isinstance(value, (int, float)) and math.isfinite(value) else None


def _scaled(recipe: Recipe, call: Call, factor: float) -> Recipe:
    args = [x.clone() if isinstance(x, Tensor) else x for x in call.args]
    form = recipe.form and recipe.form.times(factor)
    kept = {"memo": recipe.memo, "log_probabilities": recipe.log_probabilities * factor}
    return _elementwise(recipe, call._replace(args=args).on, form, **kept)


def _only_argument(call: Call) -> Any:
    return call.args[0] if len(call.args) == 1 and not call.kwargs else None


@handles("mul multiply __mul__ __rmul__")
def _times(recipe: Recipe, call: Call) -> Any:
    factor = _number(_only_argument(call))
    return None if factor is None else _scaled(recipe, call, factor)


@handles("div divide true_divide __truediv__")
def _over(recipe: Recipe, call: Call) -> Any:
    divisor = _number(_only_argument(call))
    return _scaled(recipe, call, 1 / divisor) if divisor else None


@handles("neg negative __neg__")
def _negated(recipe: Recipe, call: Call) -> Any:
    return None if call.kwargs else _scaled(recipe, call, -1.0)


@handles("tanh")
def _tanh(recipe: Recipe, call: Call) -> Any:
    return (
        None if call.kwargs else _elementwise(recipe, call.on, recipe.form and recipe.form.tanh())
    )


def _form_in(recipe: Recipe, dtype: torch.dtype) -> Form | None:
    """The kernels round no logit, so they cannot stand for a cast that loses more than the head."""
    source = recipe.sources[0]
    own = source.mode.autocast or source.operands[0].dtype
    return recipe.form if torch.promote_types(dtype, own) == dtype else None


@handles("to float double half bfloat16 type_as cpu cuda")
def _converted(recipe: Recipe, call: Call) -> Any:
    given = *call.args, *call.kwargs.values()
    if any(isinstance(each, (Recipe, torch.memory_format)) for each in given):
        return None
    result = call.on(probe := blank(recipe))
    if result is probe:
        return recipe
    copies = call.kwargs.get("copy") or result.dtype == probe.dtype
    if copies or result.device != probe.device or result.dtype not in checks.FLOATS:
        return None
    dtype = result.dtype
    form = _form_in(recipe, dtype)
    kept = {"memo": recipe.memo, "log_probabilities": recipe.log_probabilities} if form else {}
    return _elementwise(recipe, lambda x: x.to(dtype), form, **kept)


@handles("log_softmax")
def _log_softmax(recipe: Recipe, call: Call) -> Any:
    given = call._replace(kwargs={k: v for k, v in call.kwargs.items() if k != "_stacklevel"})
    named = given.named("dim", "dtype")
    if named is None or not is_vocabulary(recipe, named.get("dim")):
        return None

    def step(values: Tensor) -> Tensor:
        return values.log_softmax(-1, named.get("dtype"))

    twin = torch.empty(recipe.twin.shape, dtype=step(blank(recipe)).dtype, device="meta")
    form = _form_in(recipe, twin.dtype)
    return recipe.child(
        call.on, step, twin=twin, form=form and form.log_softmax(), log_probabilities=1.0
    )


def _sum_of_heads(recipe: Recipe, other: Recipe) -> Recipe | None:
    """As under LoRA. The two must be made from the same tokens."""
    alike = (recipe.twin.shape, recipe.axis) == (other.twin.shape, other.axis)
    if not (alike and recipe.in_order and other.in_order) or other.family.built:
        return None
    recipe.family.absorb(other.family)
    first, second, mode = recipe.rows_of, other.rows_of, Mode.now(recipe.rows.device)

    def rows_of(wanted: Tensor, operands: Operands) -> Tensor:
        return first(wanted, operands) + second(wanted, operands)

    return recipe.child(
        torch.add,
        rows_of=rows_of,
        parents=(recipe, other),
        sources=tuple(dict.fromkeys(recipe.sources + other.sources)),
        twin=recipe.twin.to(torch.promote_types(recipe.twin.dtype, other.twin.dtype), copy=True),
        form=None,
        log_probabilities=0.0,
        differentiable=(recipe.differentiable or other.differentiable) and mode.grad,
        anchors=recipe.anchors + other.anchors,
    )


@handles("add __add__ __radd__")
def _plus(recipe: Recipe, call: Call) -> Any:
    other = _only_argument(call)
    if isinstance(other, Recipe):
        return _sum_of_heads(recipe, other)
    if not isinstance(other, Tensor) or other.requires_grad or recipe.axis < recipe.twin.ndim - 1:
        return None
    per_entry = (
        0 < other.ndim <= recipe.twin.ndim and other.numel() == other.shape[-1] == recipe.vocab
    )
    if not per_entry or other.device != recipe.rows.device or other.dtype not in checks.FLOATS:
        return None
    bias = other.detach().reshape(-1).clone()
    twin = recipe.twin.to(torch.promote_types(recipe.twin.dtype, bias.dtype), copy=True)
    return recipe.child(lambda x: x + bias, lambda x: x + bias, twin=twin, form=None)
