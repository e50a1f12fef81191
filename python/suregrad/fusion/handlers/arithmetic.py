"""The arithmetic that the fused kernels can do themselves: scales, softcaps, casts and a bias.

These handlers record the same step as the general rule would, and also what the kernels need to
know of it.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from suregrad._core.argument_checks import FLOATS
from suregrad.fusion.calls import Call
from suregrad.fusion.epilogue import Epilogue
from suregrad.fusion.expression import Expression
from suregrad.fusion.handlers import rowwise
from suregrad.fusion.handlers.registry import handles, is_vocab_dim


def _elementwise(expr: Expression, apply: Callable[[Tensor], Tensor], **known: Any) -> Any:
    meta = expr.meta.to(apply(expr.empty()).dtype, copy=True)
    return expr.then(apply, meta, **known) if rowwise.has_room([expr]) else None


def _on_rows(call: Call) -> Callable[[Tensor], Tensor]:
    """It holds no expression, so a chain of steps keeps none of their cached results alive."""
    return call._replace(args=(None, *call.args[1:])).on


def _only_argument(call: Call) -> Any:
    return call.args[1] if len(call.args) == 2 and not call.kwargs else None


def _finite_number(value: Any) -> float | None:
    if type(value) is Tensor and value.ndim == 0 and not value.requires_grad:
        value = value.item()
    return value if isinstance(value, (int, float)) and math.isfinite(value) else None


def _scaled(expr: Expression, call: Call, factor: float) -> Any:
    if not expr.meta.is_floating_point():
        return None
    return _elementwise(
        expr,
        _on_rows(call),
        epilogue=expr.epilogue and expr.epilogue.times(factor),
        cached_stats=expr.cached_stats,
        log_softmax_scale=expr.log_softmax_scale * factor,
    )


@handles("mul multiply __mul__ __rmul__", aten="mul")
def _multiply(expr: Expression, call: Call) -> Any:
    other = _only_argument(call)
    if call.operator and isinstance(other, Expression):
        product = rowwise.pointwise(call)
        return product and dataclasses.replace(product, factors=(expr, other))
    factor = _finite_number(other)
    return None if factor is None else _scaled(expr, call, factor)


@handles("div divide true_divide __truediv__", aten="div")
def _divide(expr: Expression, call: Call) -> Any:
    divisor = _finite_number(_only_argument(call))
    return _scaled(expr, call, 1 / divisor) if divisor else None


@handles("neg negative __neg__", aten="neg")
def _negate(expr: Expression, call: Call) -> Any:
    return None if call.kwargs else _scaled(expr, call, -1.0)


@handles("tanh", aten="tanh")
def _tanh(expr: Expression, call: Call) -> Any:
    epilogue = expr.epilogue and expr.epilogue.tanh()
    return None if call.kwargs else _elementwise(expr, torch.tanh, epilogue=epilogue)


def _epilogue_after_cast(expr: Expression, dtype: torch.dtype) -> Epilogue | None:
    """None for a cast to less precision than the head's, as the kernels do not round logits."""
    head_dtype = expr.step.sources()[0].meta.dtype
    return expr.epilogue if torch.promote_types(dtype, head_dtype) == dtype else None


def cast(expr: Expression, dtype: torch.dtype) -> Any:
    """To another floating dtype."""
    known: dict[str, Any] = {"epilogue": _epilogue_after_cast(expr, dtype)}
    if known["epilogue"]:
        known.update(cached_stats=expr.cached_stats, log_softmax_scale=expr.log_softmax_scale)
    return _elementwise(expr, lambda logits: logits.to(dtype), **known)


@handles("to float double half bfloat16 type_as cpu cuda", aten="_to_copy", column=True)
def _cast(expr: Expression, call: Call) -> Any:
    if call.has_argument((Expression, torch.memory_format)):
        return None
    after = call.on(before := expr.empty())
    if after is before:
        return expr
    copies = call.kwargs.get("copy") or after.dtype == before.dtype
    if copies or after.device != before.device or expr.row_dim is None:
        return None
    return cast(expr, after.dtype) if {before.dtype, after.dtype} <= set(FLOATS) else None


def _log_softmax(expr: Expression, dtype: torch.dtype | None) -> Any:
    def on_rows(logits: Tensor) -> Tensor:
        return logits.log_softmax(-1, dtype)

    if not (expr.meta.is_floating_point() and rowwise.has_room([expr])):
        return None
    meta = torch.empty(expr.meta.shape, dtype=on_rows(expr.empty()).dtype, device="meta")
    epilogue = _epilogue_after_cast(expr, meta.dtype)
    return expr.then(
        on_rows, meta, epilogue=epilogue and epilogue.log_softmax(), log_softmax_scale=1.0
    )


@handles("log_softmax")
def _torch_log_softmax(expr: Expression, call: Call) -> Any:
    kwargs = {name: x for name, x in call.kwargs.items() if name != "_stacklevel"}
    named = call._replace(kwargs=kwargs).bind("dim", "dtype") or {}
    return _log_softmax(expr, named.get("dtype")) if is_vocab_dim(expr, named.get("dim")) else None


@handles(aten="_log_softmax")
def _aten_log_softmax(expr: Expression, call: Call) -> Any:
    named = call.named()
    if call.writes() or not is_vocab_dim(expr, named["dim"]):
        return None
    return _log_softmax(expr, torch.float32 if named["half_to_float"] else None)


@handles(aten="_softmax exp")
def _softmax(expr: Expression, call: Call) -> Any:
    """Probabilities remember their logits, so that an entropy can be recognised."""
    if call.name == "exp" and expr.log_softmax_scale != 1:
        return None
    found = rowwise.general(call)
    return dataclasses.replace(found, softmax_of=expr) if isinstance(found, Expression) else found


@handles(aten="add")
def _add_bias(expr: Expression, call: Call) -> Any:
    """Some heads add their bias after the linear layer. The kernels can take it as the layer's."""
    bias = _only_argument(call)
    if expr.epilogue != Epilogue() or expr.added_bias is not None or not isinstance(bias, Tensor):
        return None
    (source,) = expr.step.sources()
    is_row = expr.vocab_dim == expr.meta.ndim - 1 and 0 < bias.ndim <= expr.meta.ndim
    if not (is_row and bias.numel() == bias.shape[-1] == expr.vocab):
        return None
    if source.state.autocast is not None or not bias.dtype == expr.meta.dtype == source.meta.dtype:
        return None
    if source.has_bias or (bias.requires_grad and not expr.differentiable):
        return None
    found = rowwise.pointwise(call)
    if not isinstance(found, Expression) or found.rows is not expr.rows:
        return found
    return dataclasses.replace(found, epilogue=Epilogue(), added_bias=bias.reshape(-1))
