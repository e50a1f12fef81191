"""The sums that the kernels know, and reductions over both tokens and vocabulary."""

import dataclasses
import math
from typing import Any

import torch
from torch import Tensor

from suregrad._core.argument_checks import FLOATS
from suregrad.backends import devices
from suregrad.fusion.calls import Call
from suregrad.fusion.expression import Expression
from suregrad.fusion.handlers import kernels, rowwise
from suregrad.fusion.handlers.registry import handles, is_vocab_dim, on_metas

_NUMPY_NAMES = {"axis": "dim", "keepdims": "keepdim"}


def _bind(expr: Expression, call: Call, *others: str) -> dict[str, Any] | None:
    """The arguments by name, or None unless the call reduces the vocabulary and nothing else."""
    kwargs = {_NUMPY_NAMES.get(name, name): value for name, value in call.kwargs.items()}
    named = call._replace(kwargs=kwargs).bind("dim", "keepdim", *others)
    return {"keepdim": False, **named} if named and is_vocab_dim(expr, named.get("dim")) else None


def _result(expr: Expression, values: Tensor, dtype: torch.dtype, keepdim: bool) -> Tensor:
    """One value a token, as torch would return it. It is a copy, as `values` may be cached."""
    return (values.unsqueeze(expr.vocab_dim) if keepdim else values).to(dtype, copy=True)


@handles("logsumexp", aten="logsumexp")
def _logsumexp(expr: Expression, call: Call) -> Any:
    named, options = _bind(expr, call), kernels.options_of(expr, expr.epilogue)
    if not (named and options and expr.epilogue and expr.epilogue.log_softmax_scale is None):
        return None
    # A bias can make a whole row -inf, or a logit +inf, for which the kernels give NaN.
    biased = expr.added_bias is not None or expr.step.sources()[0].has_bias
    if biased and devices.is_capturing(expr.device):
        return None
    values = kernels.token_stats(expr, kernels.sharing_budget(expr, options)).logsumexp
    if biased and not bool(values.isfinite().all()):
        return None
    return _result(expr, values, expr.empty(0, 1).logsumexp(-1).dtype, named["keepdim"])


def _same_logits(a: Expression, b: Expression) -> bool:
    """Whether the kernels compute both alike, up to a log_softmax."""
    if a.epilogue is None or b.epilogue is None or a.epilogue[:2] != b.epilogue[:2]:
        return False
    same_rows = a.rows is b.rows or (a.rows_in_order and b.rows_in_order)
    same_head = a.step.sources() == b.step.sources() and a.added_bias is b.added_bias
    return same_rows and same_head and (a.meta.shape, a.row_dim) == (b.meta.shape, b.row_dim)


def _expectation(product: Expression) -> Tensor | None:
    """The sum of softmax(z) * log_softmax(z), or of softmax(z) * z, from the kernels' entropy."""
    for probabilities, other in (product.factors, product.factors[::-1]):
        logits, options = probabilities.softmax_of, kernels.options_of(other, other.epilogue)
        if logits is None or not options or not _same_logits(logits, other):
            continue
        assert logits.epilogue
        assert other.epilogue
        alike = product.differentiable == probabilities.differentiable == other.differentiable
        if alike and logits.epilogue.log_softmax_scale in (None, 1):
            stats = kernels.token_stats(other, options, entropy=True)
            scale = other.epilogue.log_softmax_scale
            return stats.logsumexp - stats.entropy if scale is None else stats.entropy * -scale
    return None


@handles("sum", aten="sum")
def _sum(expr: Expression, call: Call) -> Any:
    if (named := _bind(expr, call, "dtype")) is None:
        return None
    dtype, options = (
        expr.empty().sum(dtype=named.get("dtype")).dtype,
        kernels.options_of(expr, expr.epilogue),
    )
    values = None
    if dtype in FLOATS and expr.factors:
        values = _expectation(expr)
    elif dtype in FLOATS and options and expr.epilogue and expr.epilogue.log_softmax_scale:
        values = kernels.token_stats(expr, options).smooth * -expr.epilogue.log_softmax_scale
    return None if values is None else _result(expr, values, dtype, named["keepdim"])


# ---- Over more than the vocabulary: each row first, and then the rows ----------------------------


def _reduced_dims(expr: Expression, call: Call) -> list[int] | None:
    """None unless they include the vocabulary and more, or the call names none."""
    dims = call.named().get("dim")
    if call.writes() or call.has_argument(Expression) or isinstance(dims, int):
        return None
    if dims == [] and call.name in ("all", "any"):
        return None  # here it means no dimension, and elsewhere all of them
    if on_metas(call) is None or not expr.meta.numel() or (dims and len(dims) == 1):
        return None
    found = [dim % expr.meta.ndim for dim in dims or range(expr.meta.ndim)]
    return found if expr.vocab_dim in found else None


def _of_each_row(expr: Expression, *functions: Any) -> list[Tensor]:
    """Each function takes [tokens, vocab] and gives [tokens]. The results keep the dimension."""
    found = expr.by_chunks(lambda logits, chunk: tuple(each(logits) for each in functions))
    return [expr.unflattened(each[:, None]) for each in found]


def _finished(call: Call, values: Tensor) -> Tensor:
    meta = on_metas(call)
    return values.reshape(meta.shape).to(meta.dtype)


@handles(aten="sum nansum mean count_nonzero")
def _total(expr: Expression, call: Call) -> Any:
    """16-bit values are added up in float32."""
    if (dims := _reduced_dims(expr, call)) is None:
        return None
    dtype = on_metas(call).dtype
    wide = torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else dtype
    add, counts = torch.nansum if call.name == "nansum" else torch.sum, call.name == "count_nonzero"
    (sums,) = _of_each_row(expr, lambda x: add(x != 0 if counts else x.to(dtype), 1, dtype=wide))
    count = math.prod(expr.meta.shape[dim] for dim in dims)
    return _finished(call, sums.sum(dims) / count if call.name == "mean" else sums.sum(dims))


@handles(aten="all any logsumexp linalg_vector_norm")
def _twice(expr: Expression, call: Call) -> Any:
    """The result for the rows' results is the result for all."""
    order = call.named().get("ord", 2)
    if (dims := _reduced_dims(expr, call)) is None or not 0 < order < math.inf:
        return None
    reduce, wide = (
        getattr(torch.ops.aten, call.name),
        torch.promote_types(on_metas(call).dtype, torch.float32),
    )
    if call.name in ("all", "any"):
        return call.on(*_of_each_row(expr, lambda x: reduce(x, 1)))
    first = (order,) if call.name == "linalg_vector_norm" else ()
    (rows,) = _of_each_row(expr, lambda x: reduce(x.to(wide), *first, [1]))
    return _finished(call, reduce(rows, *first, dims))


@handles(aten="max min amax amin")
def _extreme(expr: Expression, call: Call) -> Any:
    if call.has_argument(Tensor) or (dims := _reduced_dims(expr, call)) is None:
        return None
    best = torch.amax if "max" in call.name else torch.amin
    rows, ties = _of_each_row(expr, lambda x: best(x, 1), lambda x: (x == best(x, 1, True)).sum(1))
    found = best(rows, dims, True)
    if rows.requires_grad:  # torch shares the gradient evenly among tied logits, not tied rows
        tied = rows == found
        share = ties * tied.sum(dims, True) / (ties * tied).sum(dims, True).clamp(min=1)
        rows.register_hook(lambda x: x if x is None else x * share.to(x.dtype))
    for source in expr.step.sources():
        source.picked.append(found.detach().clone())
    return _finished(call, found)


@handles(aten="var std")
def _spread(expr: Expression, call: Call) -> Any:
    """The variance is that within the rows, and that between them."""
    if (dims := _reduced_dims(expr, call)) is None or "correction" not in (named := call.named()):
        return None
    wide = torch.promote_types(expr.meta.dtype, torch.float32)
    means, within = _of_each_row(
        expr, lambda x: x.to(wide).mean(1), lambda x: x.to(wide).var(1, correction=0)
    )
    count = math.prod(expr.meta.shape[dim] for dim in dims)
    correction = 1 if named["correction"] is None else named["correction"]
    if count <= correction:
        return None
    variance = (within.mean(dims) + means.var(dims, correction=0)) * (count / (count - correction))
    return _finished(call, variance.sqrt() if call.name == "std" else variance)


_MEAN, _SUM = 1, 2  # ATen's numbers for a loss's reduction
POINTWISE_LOSSES = """
    mse_loss smooth_l1_loss huber_loss soft_margin_loss binary_cross_entropy
    binary_cross_entropy_with_logits
""".split()  # noqa: SIM905


def pointwise_loss(call: Call) -> Any:
    """Deferred logits may be its input, its target or both."""
    reduction = call.named()["reduction"]
    losses = None if call.writes() else rowwise.pointwise(call.changed(reduction=0))
    if not isinstance(losses, Expression) or reduction not in (_MEAN, _SUM):
        return losses if reduction == 0 else None
    total = torch.ops.aten.mean.default if reduction == _MEAN else torch.ops.aten.sum.default
    return _total(losses, Call(total, (losses,), {}))


def kl_div(call: Call) -> Any:
    """As one step. Traced, its operators on a real target would each make a tensor of that size."""
    named = call.bind("target", "size_average", "reduce", "reduction", "log_target") or {}
    reduction = named.get("reduction")
    if reduction not in ("none", "sum", "batchmean") or {
        named["size_average"],
        named["reduce"],
    } != {None}:
        return None
    call = call._replace(kwargs={**call.kwargs, "reduction": "none"})
    if not isinstance(losses := rowwise.pointwise(call), Expression):
        return None
    # Autocast may change the dtype.
    dtype = call.run(
        x.empty() if isinstance(x, Expression) else x.new_empty(0) for x in call.tensors()
    ).dtype
    losses = dataclasses.replace(losses, meta=losses.meta.to(dtype))
    if reduction == "none":
        return losses
    total = _total(losses, Call(torch.ops.aten.sum.default, (losses,), {}))
    logits = call.args[0].meta if isinstance(call.args[0], Expression) else call.args[0]
    return (
        total / len(logits)
        if total is not None and reduction == "batchmean" and logits.ndim
        else total
    )
