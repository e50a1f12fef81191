"""The autograd nodes that keep deferred logits in the graph."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from suregrad import torch_private
from suregrad.fusion.recipe import Recipe


class Placed(torch.autograd.Function):
    """Makes a placeholder. DDP follows its edges, and a foreign Function sends it a gradient."""

    @staticmethod
    def forward(ctx: Any, kind: type, recipe: Recipe, *operands: Tensor) -> Any:
        ctx.recipe = recipe
        ctx.set_materialize_grads(False)
        return torch_private.without_storage(kind, recipe.twin, recipe.rows.device)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        recipe, needs = ctx.recipe, ctx.needs_input_grad[2:]
        if upstream is None:
            return (None,) * len(ctx.needs_input_grad)
        for hook in recipe.family.hooks:
            hook(upstream)
        flat = upstream.movedim(recipe.axis, -1).reshape(recipe.rows.numel(), recipe.vocab)
        with torch.enable_grad(), recipe.readable():
            given = [
                x.detach().requires_grad_(n) for x, n in zip(recipe.operands, needs, strict=True)
            ]
            logits = recipe.reader()(slice(None), given)
            wanted = [x for x in given if x.requires_grad and logits.requires_grad]
            found = torch.autograd.grad(logits, wanted, flat, allow_unused=True) if wanted else ()
        gradients = dict(zip(wanted, found, strict=True))
        return None, None, *map(gradients.get, given)


class Filled(torch.autograd.Function):
    """Real values, whose gradient goes to a placeholder's node."""

    @staticmethod
    def forward(ctx: Any, placeholder: Tensor, values: list[Tensor]) -> Tensor:
        return values[0].detach()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        return upstream, None


class Tied(torch.autograd.Function):
    """Makes backward visit the nodes of other tensors, without a gradient."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, *others: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return values.detach()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        return upstream, *[None] * (len(ctx.needs_input_grad) - 1)


def tied(result: Tensor, recipe: Recipe) -> Tensor:
    """A result that bypassed the placeholders still does what wrappers hung on them."""
    if not result.requires_grad:
        return result
    for hook in recipe.family.hooks:
        result.register_hook(hook)
    if recipe.anchors:
        return Tied.apply(result, *recipe.anchors)  # type: ignore[no-any-return]
    return result
