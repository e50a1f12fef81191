"""Cross-entropy and `token_stats`: on the fused kernels, or else a chunk of tokens at a time."""

from typing import Any

import torch
from torch import Tensor

from suregrad._core import argument_checks
from suregrad.fusion.calls import Call
from suregrad.fusion.epilogue import Epilogue
from suregrad.fusion.expression import Expression
from suregrad.fusion.handlers import kernels, picks
from suregrad.fusion.handlers.registry import handles
from suregrad.losses import checks, chunks, functional, logit_stats


def _epilogue_of_loss(expr: Expression, options: dict[str, Any]) -> Epilogue | None:
    """The recorded arithmetic and then the loss's own scale and softcap, if the kernels can."""
    epilogue, scale = expr.epilogue, options.get("logit_scale", 1.0)
    if isinstance(scale, Tensor):
        return None
    epilogue = epilogue and epilogue.times(checks.logit_scale(scale))
    if softcap := checks.softcap(options.get("softcap")):
        epilogue = epilogue and epilogue.times(1 / softcap).tanh()
        epilogue = epilogue and epilogue.times(softcap)
    if epilogue is None or epilogue.log_softmax_scale is None:
        return epilogue
    # A log_softmax only shifts each token's logits, which changes the z-loss and nothing else.
    return epilogue if epilogue.log_softmax_scale == 1 and not options.get("z_loss") else None


def _with_backend(expr: Expression, options: dict[str, Any]) -> dict[str, Any]:
    chosen = options.get("backend", "auto")
    return {**options, "backend": expr.settings.backend if chosen == "auto" else chosen}


def _has_classes(expr: Expression, target: Any) -> bool:
    """Whether the vocabulary is where torch's losses expect the classes."""
    fits = expr.row_dim == min(1, expr.meta.ndim - 1) and expr.meta.is_floating_point()
    return fits and type(target) is Tensor and expr.vocab > 0


def cross_entropy(expr: Expression, target: Tensor, options: dict[str, Any]) -> Tensor | None:
    """`suregrad.cross_entropy` with these options, or None if the logits have to be built."""
    if not _has_classes(expr, target):
        return None
    if checks.holds_probabilities(target, tuple(expr.meta.shape), expr.device):
        target = target.movedim(expr.vocab_dim, -1)
    elif target.shape != expr.token_shape or target.is_floating_point():
        return None
    else:
        checks.check_target(target, expr.token_shape, expr.device)
    if target.requires_grad and torch.is_grad_enabled() and not expr.differentiable:
        return None  # the kernels would run with gradients off, and the target would get none
    options = _with_backend(expr, options)
    if kernel_options := kernels.options_of(expr, _epilogue_of_loss(expr, options)):
        options = {**options, **kernel_options, "backend": options["backend"]}
        with kernels.operands_of(expr) as operands:
            if not target.is_floating_point() and expr.added_bias is None:
                operands = expr.step.sources()[0].for_labels(operands)
            hidden, weight, bias = operands
            loss = functional.linear_cross_entropy(
                hidden, weight, target, linear_bias=bias, **options
            )
    else:
        with expr.reading():
            loss = chunks.cross_entropy_by_chunks(
                *expr.chunk_reader(),
                expr.vocab,
                target,
                memory_budget=expr.memory_budget,
                bytes_per_token=expr.bytes_per_token(),
                **options,
            )
    return loss.to(torch.promote_types(expr.meta.dtype, torch.float32))


def _bind_loss(call: Call, *more: str) -> dict[str, Any] | None:
    names = "target", "weight", "size_average", "ignore_index", "reduce", "reduction", *more
    named = call.bind(*names)
    if named is None or any(named.pop(old, None) is not None for old in ("size_average", "reduce")):
        return None
    weight = named.get("weight")
    is_trained = getattr(weight, "requires_grad", False)
    return None if isinstance(weight, Expression) or is_trained else named


def _in_torchs_dtype(expr: Expression, loss: Tensor | None) -> Tensor | None:
    """torch's loss has the logits' dtype, except under autocast."""
    keeps_dtype = argument_checks.active_autocast(expr.device.type) is None
    return loss.to(expr.meta.dtype) if loss is not None and keeps_dtype else loss


@handles("cross_entropy")
def _torch_cross_entropy(expr: Expression, call: Call) -> Any:
    if (named := _bind_loss(call, "label_smoothing")) is None:
        return None
    return _in_torchs_dtype(expr, cross_entropy(expr, named.pop("target", None), named))


@handles("nll_loss")
def _nll_loss(expr: Expression, call: Call) -> Any:
    named = _bind_loss(call) or {}
    target, weight = named.get("target"), named.get("weight")
    if (
        not isinstance(target, Tensor)
        or not _has_classes(expr, target)
        or target.is_floating_point()
    ):
        return None
    if expr.log_softmax_scale == 1:  # their cross-entropy is their negative log-likelihood
        return _torch_cross_entropy(expr, call)
    reduction = named.get("reduction", "mean")
    if (target.shape, target.dtype) != (expr.token_shape, torch.int64):
        return None
    weight_fits = weight is None or weight.shape == (expr.vocab,)
    if reduction not in ("mean", "sum", "none") or not weight_fits:
        return None
    live = target != named.get("ignore_index", -100)
    ids, wide = target * live, torch.promote_types(expr.meta.dtype, torch.float32)
    logprobs = picks.gathered(expr, ids.reshape(-1, 1)).view(ids.shape).to(wide)
    weights = live.to(wide) if weight is None else weight[ids].to(wide) * live
    losses = torch.where(live, -logprobs, 0) * weights
    total = losses if reduction == "none" else losses.sum()
    return _in_torchs_dtype(expr, total / weights.sum() if reduction == "mean" else total)


def token_stats(expr: Expression, target: Tensor, options: dict[str, Any]) -> Any:
    """`suregrad.token_stats` with these options, or None if the logits have to be built."""
    if expr.row_dim != expr.meta.ndim - 1 or not expr.meta.is_floating_point():
        return None
    options = _with_backend(expr, options)
    epilogue = _epilogue_of_loss(expr, options)
    kernel_options = kernels.options_of(expr, epilogue)
    if kernel_options and epilogue and epilogue.log_softmax_scale is None:
        given = {name: options[name] for name in ("backend", "memory_budget") if options[name]}
        with kernels.operands_of(expr) as (hidden, weight, bias):
            options = {**options, **kernel_options, **given, "linear_bias": bias}
            return functional.token_stats(hidden, weight, target, **options)
    tokens = logit_stats.Tokens(expr.empty().new_empty(()).expand(expr.meta.shape), target, options)
    found = expr.by_chunks(lambda logits, chunk: tokens.stats(logits, chunk.tokens))
    return functional.TokenStats(*map(expr.unflattened, found))
