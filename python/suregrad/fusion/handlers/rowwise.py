"""The general rule: an ATen operator that treats each token by itself runs on chunks of tokens.

Its tensors are flattened to [tokens, width], and it is called with `dim=1`. A result that is about
as wide as the vocabulary stays deferred, as one more step. A narrower one is computed at once.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from suregrad._core import torch_private
from suregrad.fusion import steps
from suregrad.fusion.calls import Call, without_repeats
from suregrad.fusion.expression import Expression
from suregrad.fusion.handlers.registry import handles, is_vocab_dim, on_metas
from suregrad.fusion.steps import Compute, Reader, Step

_MOST_STEPS = 64  # each is a level of recursion, and runs again in every later reduction
_ALONG_A_DIMENSION = """
    _softmax _safe_softmax _log_softmax cumsum cumprod cummax cummin logcumsumexp sort flip roll
    narrow_copy glu sum nansum mean prod max min amax amin aminmax argmax argmin all any
    count_nonzero logsumexp linalg_vector_norm norm std var std_mean var_mean median nanmedian
    kthvalue mode topk gather scatter scatter_add scatter_reduce index_select index_fill cat
"""
# Those that torch does not tag as pointwise, in one version or another.
_POINTWISE = frozenset(
    """
    _to_copy copy fill zero zeros_like ones_like full_like where masked_fill lerp clamp clamp_min
    clamp_max nan_to_num relu gelu silu mish elu celu softplus hardtanh hardsigmoid hardswish
    leaky_relu threshold hardshrink softshrink xlogy special_xlog1py special_entr logit rsub
    floor_divide heaviside isnan isinf isposinf isneginf logaddexp logaddexp2
    """.split()  # noqa: SIM905
)
_READ_NO_VALUES = "zero", "zeros_like", "ones_like", "full_like"
_COMPARISONS = "eq", "ne", "lt", "le", "gt", "ge"


def has_room(deferred: Sequence[Expression]) -> bool:
    """Whether one more step may be recorded after these."""
    return len({step for each in deferred for step in each.step.chain()}) < _MOST_STEPS


def _flattened(tensor: Tensor, frame: Sequence[int], dim: int) -> tuple[Compute, Tensor]:
    """Reads a real tensor as [tokens or 1, width]. Also returns what the chunk has to know.

    `frame` is the shape of the call's tokens, with 1 at `dim`.
    """
    shown = tensor[(None,) * (len(frame) - tensor.ndim)].movedim(dim, -1)
    *own, width = shown.shape
    if math.prod(without_repeats(shown).shape[:-1]) == 1:
        row = shown[(0,) * len(own)][None]
        return lambda rows, reader: reader.chunk.whole(row), row
    tokens = [size for place, size in enumerate(frame) if place != dim]
    table = torch.arange(math.prod(own), device=tensor.device).view(own).expand(tokens)
    if tensor.requires_grad or shown.is_contiguous():
        flat = shown.reshape(math.prod(own), width)
        return lambda rows, reader: reader.chunk.rows(flat, reader.looked_up(table, rows)), flat

    def without_a_copy(rows: Tensor, reader: Reader) -> Tensor:
        found = reader.looked_up(table, rows)
        return shown[tuple(found // math.prod(own[n + 1 :]) % own[n] for n in range(len(own)))]

    return without_a_copy, shown


def _step(
    call: Call,
    frame: Sequence[int],
    dim: int,
    size: int,
    whole: Sequence[Tensor],
    run: Callable[[Call, list[Tensor]], Any],
) -> tuple[Step, Tensor, bool]:
    """The call as a step of `size` bytes a token, each token's row of it, and `rows_in_order`."""
    tensors = call.tensors()
    deferred = [each for each in tensors if isinstance(each, Expression)]
    first, reads = deferred[0], []
    readers: dict[int, Any] = {}
    # If only the logits differ between tokens, and all have the same rows, then so has the result.
    same_rows = first.rows.shape == frame and all(each.rows is first.rows for each in deferred)
    for tensor in (each for each in tensors if isinstance(each, Tensor)):
        if tensor.ndim == 0 or any(tensor is each for each in whole):
            readers[id(tensor)] = lambda rows, reader, x=tensor: reader.chunk.whole(x)
            reads.append(tensor)
        else:
            readers[id(tensor)], read = _flattened(tensor, frame, dim)
            reads.append(read)
            if read.shape[:-1].numel() != 1:
                same_rows, size = False, size + steps.token_bytes(read.shape[-1], read.dtype)
    for each in deferred:
        table = each.rows if each.rows.shape == frame else each.rows.expand(*frame)
        direct = same_rows or (each.rows_in_order and table is each.rows)

        def logits(rows: Tensor, reader: Reader, of: Any = (each.step, table, direct)) -> Any:
            step, table, direct = of
            return reader.result(step, rows if direct else reader.looked_up(table, rows))

        readers[id(each)] = logits
    in_turn, bare = [readers[id(x)] for x in tensors], call.mapped(Expression, lambda x: x.meta)
    device = deferred[0].device
    compute = steps.as_recorded(device, lambda *where: run(bare, [x(*where) for x in in_turn]))
    step = Step(compute, size, [each.step for each in deferred], reads)
    if same_rows:
        return step, first.rows, first.rows_in_order
    return step, torch.arange(math.prod(frame), device=device).view(*frame), True


def by_rows(
    call: Call,
    metas: Any,
    frame: Sequence[int],
    dim: int,
    *,
    whole: Sequence[Tensor] = (),
    run: Callable[[Call, list[Tensor]], Any] = Call.run,
) -> Any:
    """The results of a call that works row by row, or None if its tensors do not fit together.

    Args:
        call: As it applies to tensors of shape [tokens, width].
        metas: The results of the user's own call, as meta tensors.
        frame: The shape of the tokens, with 1 at `dim`. Tensors broadcast to it.
        whole: The real tensors that every chunk reads as they are.
        run: Takes the call and one chunk's tensors.
    """
    tensors = call.tensors()
    deferred = [each for each in tensors if isinstance(each, Expression)]
    device, frame = deferred[0].device, torch.Size(frame)
    if metas is None or any(x.device != device for x in tensors if not _is_number(x)):
        return None
    if any(x.row_dim is None or x.row_dim + len(frame) - x.meta.ndim != dim for x in deferred):
        return None
    if not has_room(deferred):
        return None
    single = isinstance(metas, Tensor)
    results = [metas] if single else list(metas)
    widths = [x.shape[dim] if x.ndim == len(frame) else 0 for x in results]  # 0: it has no `dim`
    size = sum(steps.token_bytes(n, x.dtype) for n, x in zip(widths, results, strict=True))
    step, rows, in_order = _step(call, frame, dim, size, whole, run)
    trained = [x.differentiable if isinstance(x, Expression) else x.requires_grad for x in tensors]
    differentiable = any(trained) and torch.is_grad_enabled() and call.name not in _READ_NO_VALUES

    def expression(place: int) -> Expression:
        meta = results[place]
        own = step if single else Step(lambda r, x: x.result(step, r)[place], 0, [step])
        return Expression(own, meta, dim, rows, in_order, differentiable and _has_gradient(meta))

    narrow = [n for n, x in enumerate(widths) if 2 * x <= max(each.vocab for each in deferred)]
    found: list[Any] = [expression(place) for place in range(len(results))]
    if narrow:
        tokens = Expression(
            step, torch.empty(frame, device="meta"), dim, rows, in_order, differentiable
        )
        computed = tokens.by_chunks(
            lambda x, chunk: (x,) if single else tuple(x[n] for n in narrow)
        )
        for place, values in zip(narrow, computed, strict=True):
            found[place] = tokens.unflattened(values).reshape(results[place].shape).contiguous()
    return found[0] if single else tuple(found)


def _is_number(tensor: Tensor | Expression) -> bool:
    return isinstance(tensor, Tensor) and tensor.ndim == 0


def _has_gradient(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


# ---- Pointwise -----------------------------------------------------------------------------------


def is_pointwise(call: Call) -> bool:
    if call.operator is None or call.writes():
        return False
    return call.name in _POINTWISE or torch_private.is_pointwise(call.function)


def _compared_with_picks(call: Call, picks: list[Tensor]) -> Callable[[Call, list[Tensor]], Any]:
    """For `logits < threshold`, where the threshold is one of the logits, as in top-k filtering.

    Computed again, that logit may differ in its last bit, and fall on the wrong side of itself. So
    the row's nearest logit takes the threshold's place.
    """
    place = 1 if isinstance(call.args[0], Expression) else 0
    known = torch.cat([each.flatten().to(call.args[place].dtype) for each in picks])

    def run(call: Call, tensors: list[Tensor]) -> Any:
        threshold, logits = tensors[place].detach(), tensors[1 - place].detach()
        threshold = threshold.reshape(-1, 1).expand(len(logits), 1)
        nearest = logits.gather(
            1, (logits - threshold).abs_().nan_to_num_(math.inf).argmin(1, True)
        )
        close = (nearest - threshold).abs() <= 2**-6 * threshold.abs() + 1e-4
        tensors[place] = torch.where(close & torch.isin(threshold, known), nearest, threshold)
        return call.run(tensors)

    return run


def pointwise(call: Call) -> Any:
    """Deferred logits may be any of its arguments."""
    deferred = [each for each in call.tensors() if isinstance(each, Expression)]
    expr, options = max(deferred, key=lambda each: each.vocab), dict(call.kwargs)
    device = options.pop("device", None)
    if expr.row_dim is None or device not in (None, expr.device) or options.get("pin_memory"):
        return None
    if options.get("layout") not in (None, torch.strided):
        return None
    if (meta := on_metas(call._replace(kwargs=options))) is None or not isinstance(meta, Tensor):
        return None
    options.pop("memory_format", None)
    dim = expr.row_dim + meta.ndim - expr.meta.ndim
    frame = *meta.shape[:dim], 1, *meta.shape[dim + 1 :]
    run, real = Call.run, [each for each in call.tensors() if isinstance(each, Tensor)]
    picks = [each for source in expr.step.sources() for each in source.picked]
    if call.name in _COMPARISONS and picks and real and real[0].is_floating_point():
        back = meta.ndim - dim
        if expr.meta.is_floating_point() and (real[0].ndim < back or real[0].shape[-back] == 1):
            run = _compared_with_picks(call, picks)  # type: ignore[assignment]
    return by_rows(call._replace(kwargs=options), meta, frame, dim, run=run)


# ---- Along the vocabulary ------------------------------------------------------------------------


def along_vocabulary(expr: Expression, call: Call) -> Any:
    """None unless its `dim` is the vocabulary's, and its tensors have the same tokens."""
    named = call.named()
    name = "dims" if "dims" in named else "dim"
    if expr.row_dim is None or call.writes() or not is_vocab_dim(expr, named.get(name)):
        return None
    on_rows = call.changed(**{name: [1] if isinstance(named[name], (list, tuple)) else 1})
    whole = [named["index"]] if call.name.startswith("index_") else []
    for each in call.tensors():
        shape = (each.meta if isinstance(each, Expression) else each).shape
        if any(each is x for x in whole):
            if isinstance(each, Expression):
                return None
        elif shape and (*shape[: expr.row_dim], 1, *shape[expr.row_dim + 1 :]) != expr.rows.shape:
            return None

    deferred = [isinstance(each, Expression) for each in call.tensors()]

    def run(call: Call, tensors: list[Tensor]) -> Any:
        """These operators do not broadcast a row that all tokens share."""
        tokens = next(len(x) for x, own in zip(tensors, deferred, strict=True) if own)
        return call.run(x.expand(tokens, -1) if x.ndim == 2 else x for x in tensors)

    metas = on_metas(call)
    return by_rows(on_rows, metas, expr.rows.shape, expr.row_dim, whole=whole, run=run)


def is_along_a_dimension(call: Call) -> bool:
    return call.operator is not None and call.name in _ALONG_A_DIMENSION.split()


@handles(aten="mm mv bmm native_layer_norm")
def _on_last_dimension(expr: Expression, call: Call) -> Any:
    """Such as probabilities times an embedding. The other tensors are the same for all tokens."""
    if expr.vocab_dim != expr.meta.ndim - 1 or call.has_argument(Expression) or call.writes():
        return None
    metas = on_metas(call)
    if call.name == "bmm":
        if len(other := call.args[1]) > 1 and other.stride(0):
            return None
        call = Call(torch.mm, (expr, other[0]), {})
    elif call.name == "native_layer_norm" and len(call.args[1]) > 1:
        return None
    return by_rows(call, metas, expr.rows.shape, expr.vocab_dim, whole=call.tensors()[1:])


@handles("linear")
def _linear(expr: Expression, call: Call) -> Any:
    if expr.vocab_dim != expr.meta.ndim - 1 or call.has_argument(Expression):
        return None
    if (meta := on_metas(call)) is None:
        return None
    meta = meta.to(call.on(expr.empty(0, expr.vocab)).dtype)  # autocast may change it
    return by_rows(call, meta, expr.rows.shape, expr.vocab_dim, whole=call.tensors()[1:])


def general(call: Call) -> Any:
    """The results of any operator that is known to work row by row, or None."""
    if is_pointwise(call):
        return pointwise(call)
    if is_along_a_dimension(call):
        return along_vocabulary(next(x for x in call.tensors() if isinstance(x, Expression)), call)
    return None
