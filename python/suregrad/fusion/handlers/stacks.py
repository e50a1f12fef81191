"""`torch.stack` of logits, where the next call reduces the new dimension away.

That is how a mixture of distributions or an ensemble's mean is written, and it treats each token by
itself. Any other call on the stack builds it, as reading one part would compute all of them.
"""

from typing import Any

import torch
from torch import Tensor

from suregrad.fusion import steps
from suregrad.fusion.calls import Call
from suregrad.fusion.expression import Expression
from suregrad.fusion.handlers import rowwise, views
from suregrad.fusion.handlers.registry import functions, handles, on_metas
from suregrad.fusion.steps import Reader, Step

_REDUCTIONS = "logsumexp sum mean amax amin"
_REDUCING_FUNCTIONS = functions(_REDUCTIONS)


def is_stack(call: Call) -> bool:
    return call.operator == "aten::stack" and not call.writes()


def stack(call: Call) -> Expression | None:
    """Each token's parts are laid side by side in one row, as `cat` along the vocabulary does."""
    parts, meta = call.args[0], on_metas(call)
    first = next(each for each in parts if isinstance(each, Expression))
    if meta is None or first.row_dim is None or not meta.numel():
        return None
    cat = Call(torch.ops.aten.cat.default, (parts, first.row_dim), {})
    if not isinstance(joined := rowwise.along_vocabulary(first, cat), Expression):
        return None
    dim, count, vocab = call.named()["dim"] % meta.ndim, len(parts), first.vocab

    def compute(rows: Tensor, reader: Reader) -> Any:
        found = reader.result(joined.step, rows // count).unflatten(1, (count, vocab))
        return found[torch.arange(len(rows), device=rows.device), rows % count]

    return Expression(
        Step(compute, steps.token_bytes(vocab, meta.dtype), [joined.step]),
        meta,
        row_dim=first.row_dim + (dim <= first.row_dim),
        rows=torch.stack([joined.rows * count + part for part in range(count)], dim),
        rows_in_order=False,
        differentiable=joined.differentiable,
        stacked=(joined, dim),
    )


def _reduces_parts(expr: Expression, call: Call) -> bool:
    if expr.stacked is None or call.function not in _REDUCING_FUNCTIONS:
        return False
    dim = (call.bind("dim", "keepdim") or {}).get("dim")
    return type(dim) is int and expr.stacked[1] in (dim, dim + expr.meta.ndim)


def must_be_built(expr: Expression, call: Call) -> bool:
    return expr.stacked is not None and not _reduces_parts(expr, call)


@handles(_REDUCTIONS)
def _reduce_parts(expr: Expression, call: Call) -> Any:
    if not (expr.stacked and _reduces_parts(expr, call)) or (meta := on_metas(call)) is None:
        return None
    (joined, dim), reduce = expr.stacked, call.function
    sizes, keeps_dim = (expr.meta.shape[dim], expr.vocab), meta.ndim == expr.meta.ndim
    meta = meta.to(reduce(expr.empty(1, 0), 0).dtype)  # autocast may change it
    reduced = joined.then(
        lambda row: reduce(row.unflatten(1, sizes), 1), meta.squeeze(dim) if keeps_dim else meta
    )
    return views.viewed(reduced, lambda x: x.unsqueeze(dim)) if keeps_dim else reduced
