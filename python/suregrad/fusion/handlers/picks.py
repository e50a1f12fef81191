"""Calls that pick a few entries of each row: `gather`, `argmax`, `max` and `topk`."""

from typing import Any

import torch
from torch import Tensor

from suregrad.backends import devices
from suregrad.fusion.calls import Call
from suregrad.fusion.epilogue import Epilogue
from suregrad.fusion.expression import Expression
from suregrad.fusion.handlers import kernels, rowwise
from suregrad.fusion.handlers.registry import handles, is_vocab_dim
from suregrad.losses import chunk_loop
from suregrad.losses.soft.functional import token_logprobs, top_logprobs

_FEW = 16  # a kernel pays if at most one entry in this many is picked


def _is_few(expr: Expression, count: int) -> bool:
    return 0 < count <= max(expr.vocab // _FEW, 1)


def _dot_products(expr: Expression, epilogue: Epilogue, ids: Tensor) -> Tensor:
    """Each picked logit from its own row of the weight. The others are never computed."""
    (source,) = expr.step.sources()
    dtype, (tokens, count) = source.meta.dtype, ids.shape
    wide = torch.promote_types(dtype, torch.float32)
    # This raises torch's own error for an id that is out of range.
    ids = torch.arange(expr.vocab, device=expr.device).expand(tokens, -1).gather(1, ids)
    with kernels.operands_of(expr) as (hidden, weight, bias):
        hidden = hidden.reshape(tokens, width := hidden.shape[-1])

        def logits(chunk: chunk_loop.Chunk) -> tuple[Tensor]:
            def read(tensor: Tensor, positions: Any) -> Tensor:
                return chunk.rows(tensor, positions).to(dtype).to(wide)

            own = ids[chunk.tokens].reshape(-1)
            products = (
                read(weight, own).view(-1, count, width) * read(hidden, chunk.tokens)[:, None]
            )
            sums = products.sum(-1)  # [tokens, count]
            return (sums if bias is None else sums + read(bias, own).view(-1, count),)

        size = min(32 * count * width, expr.memory_budget)
        slices = chunk_loop.chunks_within(expr.memory_budget, tokens, size, expr.device)
        (values,) = chunk_loop.run(logits, slices, [hidden, weight, bias])
    values = values * epilogue.scale
    return values if epilogue.tanh_scale is None else values.tanh() * epilogue.tanh_scale


def _handed_out(expr: Expression, values: Tensor) -> Tensor:
    """Notes values that the user may compare with the logits. See `rowwise.pointwise`."""
    if values.is_floating_point():
        for source in expr.step.sources():
            source.picked.append(values.detach().clone())
    return values


def gathered(expr: Expression, ids: Tensor) -> Tensor:
    """Some entries of each row. `ids` and the result are [tokens, count]."""
    options, epilogue, count = kernels.options_of(expr, expr.epilogue), expr.epilogue, ids.shape[1]
    if not (options and epilogue and _is_few(expr, count)):
        (values,) = expr.by_chunks(lambda x, chunk: (x.gather(1, ids[chunk.tokens]),), ids)
    elif (scale := epilogue.log_softmax_scale) is None:
        values = _dot_products(expr, epilogue, ids)
    elif count == 1:
        values = kernels.token_stats(expr, options, ids.reshape(expr.token_shape)).logprob * scale
    else:
        with kernels.operands_of(expr) as (hidden, weight, bias):
            options.update(linear_bias=bias, ignore_index=kernels.NO_LABEL_IS_IGNORED)
            values = (
                token_logprobs(hidden.reshape(len(ids), hidden.shape[-1]), weight, ids, **options)
                * scale
            )
    return _handed_out(expr, values.reshape(ids.shape).to(expr.meta.dtype))


@handles("gather", aten="gather")
def _gather(expr: Expression, call: Call) -> Any:
    named = call.bind("dim", "index") or {}
    index, dim = named.get("index"), expr.vocab_dim
    if type(index) is not Tensor or not is_vocab_dim(expr, named.get("dim")):
        return None
    if (index.ndim, index.dtype, index.device) != (expr.meta.ndim, torch.int64, expr.device):
        return None
    shape = *index.shape[:dim], 1, *index.shape[dim + 1 :]
    if 2 * index.shape[dim] > max(expr.vocab, 2) or any(map(int.__gt__, shape, expr.rows.shape)):
        return None
    if shape != expr.rows.shape:  # torch reads the leading tokens
        corner = tuple(slice(None if d == dim else size) for d, size in enumerate(shape))
        expr = expr.moved(expr.meta[corner], dim, expr.rows[corner])
    ids = index.movedim(dim, -1).reshape(expr.rows.numel(), index.shape[dim])
    return expr.unflattened(gathered(expr, ids)).contiguous()


def _largest_ids(expr: Expression, count: int) -> Tensor | None:
    """[tokens, count], from the kernels. None unless they would choose as torch does.

    Rounding to 16 bits, or a saturated softcap, can tie logits that the kernels tell apart.
    """
    options = kernels.options_of(expr, expr.epilogue)
    if not (options and expr.epilogue and _is_few(expr, count)):
        return None
    if expr.epilogue.tanh_scale is not None or expr.epilogue.log_softmax_scale not in (None, 1):
        return None
    if expr.step.sources()[0].meta.element_size() <= 2 or devices.is_capturing(expr.device):
        return None
    with torch.no_grad():
        if count == 1:
            stats = kernels.token_stats(expr, options, argmax=True)
            values, ids = stats.logsumexp, stats.argmax
        else:
            with kernels.operands_of(expr) as (hidden, weight, bias):
                values, ids = top_logprobs(hidden, weight, count, linear_bias=bias, **options)
    return ids.reshape(-1, count) if bool(values.isfinite().all()) else None


@handles(aten="argmax max topk")
def _largest(expr: Expression, call: Call) -> Any:
    named = call.named()
    if call.writes() or not is_vocab_dim(expr, named.get("dim")) or not named.get("largest", True):
        return None
    if (ids := _largest_ids(expr, named.get("k", 1))) is None:
        return None

    def shaped(found: Tensor) -> Tensor:
        return expr.unflattened(found if named.get("keepdim", True) else found[:, 0]).contiguous()

    if call.name == "argmax":
        return shaped(ids)
    values, order = gathered(expr, ids).sort(dim=1, descending=True, stable=True)
    return shaped(values), shaped(ids.gather(1, order))


@handles(aten="max min amax amin topk kthvalue median nanmedian")
def _other_picks(expr: Expression, call: Call) -> Any:
    found = rowwise.general(call)
    values = found[0] if isinstance(found, tuple) else found
    if isinstance(values, Tensor):
        _handed_out(expr, values)
    return found
