"""Calls that reduce the vocabulary: by the fused kernels, or else a chunk of logits at a time."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from suregrad.fusion import graph
from suregrad.fusion.calls import Call, blank, handles, is_vocabulary
from suregrad.fusion.recipe import Form, Recipe
from suregrad.losses import checks, chunks
from suregrad.losses.functional import all_token_stats, linear_cross_entropy

_NO_LABEL_IS_IGNORED = -(2**63)
_NUMPY_NAMES = {"axis": "dim", "keepdims": "keepdim"}


@contextlib.contextmanager
def _reading(recipe: Recipe) -> Iterator[None]:
    differentiable = recipe.differentiable and torch.is_grad_enabled()
    recipe.family.bypassed |= differentiable
    with torch.set_grad_enabled(differentiable), recipe.readable():
        yield


@contextlib.contextmanager
def _fused(recipe: Recipe) -> Iterator[tuple[Tensor, Tensor, Tensor | None]]:
    """The kernels' operands, under the head's own autocast."""
    (source,) = recipe.sources
    hidden, weight, *bias = source.operands
    with _reading(recipe), source.mode.for_reading().resumed():
        hidden = hidden.reshape(-1, hidden.shape[-1])
        if not recipe.in_order:
            hidden = hidden.index_select(0, recipe.rows.reshape(-1))
        hidden = hidden.reshape(*recipe.token_shape, hidden.shape[-1])
        yield hidden, weight, bias[0] if bias else None


def _shared_by_chunks(recipe: Recipe) -> list[Tensor]:
    return recipe.operands if torch.is_grad_enabled() else recipe.constants()


def _kernel_options(recipe: Recipe, form: Form | None) -> dict[str, Any] | None:
    options, settings = form and form.options(), recipe.family.settings
    if not options:
        return None
    return {**options, "memory_budget": settings.memory_budget, "backend": settings.backend}


def _stats(recipe: Recipe, options: dict[str, Any], labels: Tensor | None) -> tuple[Tensor, ...]:
    """Label smoothing gathers from a log_softmax and then sums it, which one pass serves."""
    smooth = recipe.form is not None and recipe.form.normalized is not None
    key = torch.is_grad_enabled() and recipe.differentiable
    if labels is None and key in recipe.memo and smooth:
        return recipe.memo[key]  # type: ignore[no-any-return]
    labels = recipe.rows.new_zeros(recipe.token_shape) if labels is None else labels
    with _fused(recipe) as operands:
        found = all_token_stats(
            operands, labels, ignore_index=_NO_LABEL_IS_IGNORED, smooth=smooth, **options
        )
    if smooth:
        recipe.memo[key] = found
    return found


def _by_chunks(recipe: Recipe, reduce: Callable[[Tensor, slice], Tensor]) -> Tensor:
    """`reduce` takes some tokens' logits and their flat positions, and gives a number for each."""
    read, budget = recipe.reader(), recipe.family.settings.memory_budget

    def function(chunk: slice, stand_ins: Sequence[Tensor]) -> Tensor:
        return reduce(read(chunk, stand_ins), chunk)

    parts = chunks.chunks_within(budget, recipe.rows.numel(), recipe.vocab)
    with _reading(recipe):
        values = torch.cat(chunks.by_chunks(function, parts, _shared_by_chunks(recipe)))
        return values.reshape(recipe.token_shape)


def _finished(recipe: Recipe, values: Tensor, dtype: torch.dtype, keepdim: bool = False) -> Tensor:
    values = values.unsqueeze(recipe.axis) if keepdim else values
    return graph.tied(values.to(dtype, copy=True), recipe)


def _along_vocabulary(recipe: Recipe, call: Call, *others: str) -> dict[str, Any] | None:
    kwargs = {_NUMPY_NAMES.get(name, name): value for name, value in call.kwargs.items()}
    named = call._replace(kwargs=kwargs).named("dim", "keepdim", *others)
    return named if named and is_vocabulary(recipe, named.get("dim")) and recipe.vocab else None


@handles("logsumexp")
def _logsumexp(recipe: Recipe, call: Call) -> Any:
    if (named := _along_vocabulary(recipe, call)) is None:
        return None
    options = _kernel_options(recipe, recipe.form)
    if options and recipe.form and recipe.form.normalized is None:
        values = _stats(recipe, options, None)[2]
    else:
        values = _by_chunks(recipe, lambda logits, chunk: logits.logsumexp(-1))
    dtype = blank(recipe, 0, 1).logsumexp(-1).dtype
    return _finished(recipe, values, dtype, named.get("keepdim", False))


@handles("argmax")
def _argmax(recipe: Recipe, call: Call) -> Any:
    if (named := _along_vocabulary(recipe, call)) is None:
        return None
    options, source, values = _kernel_options(recipe, recipe.form), recipe.sources[0], None
    # Rounding to 16 bits and a saturated softcap make ties, which only the real values show.
    wide = source.mode.autocast is None and source.operands[0].element_size() > 2
    with torch.no_grad():
        if options and wide and recipe.form and recipe.form[1:] == (None, None):
            stats = _stats(recipe, options, None)
            values = stats[3] if bool(stats[2].isfinite().all()) else None
        if values is None:
            values = _by_chunks(recipe, lambda logits, chunk: logits.argmax(-1))
    return _finished(recipe, values, torch.int64, named.get("keepdim", False))


@handles("sum")
def _sum(recipe: Recipe, call: Call) -> Any:
    named = _along_vocabulary(recipe, call, "dtype")
    if named is None or not recipe.log_probabilities:
        return None
    dtype = blank(recipe).sum(dtype=named.get("dtype")).dtype
    if dtype not in checks.FLOATS:
        return None
    options = _kernel_options(recipe, recipe.form)
    if options and recipe.form and recipe.form.normalized is not None:
        values = _stats(recipe, options, None)[4] * -recipe.form.normalized
    else:
        values = _by_chunks(recipe, lambda logits, chunk: logits.sum(-1, dtype=dtype))
    return _finished(recipe, values, dtype, named.get("keepdim", False))


@handles("gather")
def _gather(recipe: Recipe, call: Call) -> Any:
    named = call.named("dim", "index") or {}
    index = named.get("index")
    if type(index) is not Tensor or not is_vocabulary(recipe, named.get("dim")):
        return None
    rows = recipe.rows
    if (index.shape, index.dtype, index.device) != (rows.shape, torch.int64, rows.device):
        return None
    labels, options = index.squeeze(recipe.axis).clone(), _kernel_options(recipe, recipe.form)
    if options and recipe.form:
        logprob, _, logsumexp, *_ = _stats(recipe, options, labels)
        factor = recipe.form.normalized
        values = logprob + logsumexp if factor is None else logprob * factor
    else:
        flat = labels.reshape(-1, 1)
        values = _by_chunks(recipe, lambda logits, chunk: logits.gather(1, flat[chunk])[:, 0])
    return _finished(recipe, values, recipe.twin.dtype, keepdim=True)


def cross_entropy(recipe: Recipe, target: Tensor, options: dict[str, Any]) -> Tensor | None:
    """`options` are those of `suregrad.cross_entropy`."""
    shapes_fit = type(target) is Tensor and target.shape == recipe.token_shape and recipe.vocab
    if recipe.axis != min(1, recipe.twin.ndim - 1) or not shapes_fit or target.is_floating_point():
        return None
    checks.check_target(target, recipe.token_shape, (), recipe.rows.device)
    settings, options = recipe.family.settings, dict(options)
    if options.get("backend", "auto") == "auto":
        options["backend"] = settings.backend
    form = recipe.form and recipe.form.times(checks.logit_scale(options.get("logit_scale", 1.0)))
    if cap := checks.softcap(options.get("softcap")):
        form = form and form.times(1 / cap).tanh()
        form = form and form.times(cap)
    unshifted = form and (
        form.normalized is None or (form.normalized == 1 and not options.get("z_loss"))
    )
    if unshifted and (fused := _kernel_options(recipe, form)):
        with _fused(recipe) as (hidden, weight, bias):
            given = {**options, **fused, "backend": options["backend"]}
            loss = linear_cross_entropy(hidden, weight, target, linear_bias=bias, **given)
    else:
        with _reading(recipe):
            loss = chunks.cross_entropy_by_chunks(
                recipe.reader(),
                _shared_by_chunks(recipe),
                recipe.vocab,
                target,
                memory_budget=settings.memory_budget,
                **options,
            )
    return graph.tied(loss.to(torch.promote_types(recipe.twin.dtype, torch.float32)), recipe)


@handles("cross_entropy")
def _torch_loss(recipe: Recipe, call: Call) -> Any:
    names = "weight", "size_average", "ignore_index", "reduce", "reduction", "label_smoothing"
    named = call.named("target", *names)
    if named is None or any(named.pop(old, None) is not None for old in ("size_average", "reduce")):
        return None
    weight = named.get("weight")
    if weight is not None and (isinstance(weight, Recipe) or weight.requires_grad):
        return None
    loss = cross_entropy(recipe, named.pop("target", None), named)
    keeps_dtype = checks.active_autocast(recipe.rows.device.type) is None
    return loss.to(recipe.twin.dtype) if loss is not None and keeps_dtype else loss


@handles("nll_loss")
def _nll_loss(recipe: Recipe, call: Call) -> Any:
    """The cross-entropy of log-probabilities is their negative log-likelihood."""
    return _torch_loss(recipe, call) if recipe.log_probabilities == 1 else None
