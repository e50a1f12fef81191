"""Which handler gets a call: a special one first, and else the general rule."""

from typing import Any

from torch.nn import functional as F

from suregrad.fusion.calls import Call
from suregrad.fusion.handlers import losses, picks, reductions, registry, rowwise, stacks, writes

__all__ = ["has_rule", "losses", "picks", "result_of"]


def _is_pointwise_loss(call: Call) -> bool:
    return call.operator is not None and call.name in reductions.POINTWISE_LOSSES


def has_rule(call: Call) -> bool:
    """Whether some calls of this function can be handled. It does not look at the arguments."""
    call = writes.copying_form(call) or call
    general = rowwise.is_pointwise(call) or rowwise.is_along_a_dimension(call)
    return (
        general
        or registry.has_handler(call)
        or _is_pointwise_loss(call)
        or call.function is F.kl_div
        or stacks.is_stack(call)
    )


def result_of(call: Call) -> Any:
    """As a handler's: None if the call has to have real logits."""
    if copying := writes.copying_form(call):
        return writes.written(copying)
    if (result := registry.run_handlers(call)) is not None:
        return result
    if stacks.is_stack(call):
        return stacks.stack(call)
    if call.function is F.kl_div:
        return reductions.kl_div(call)
    return reductions.pointwise_loss(call) if _is_pointwise_loss(call) else rowwise.general(call)
