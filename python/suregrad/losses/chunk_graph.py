"""Finds out from one chunk's autograd graph whether it can be differentiated on its own."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.utils.checkpoint import CheckpointFunction

from suregrad._core import torch_private


class Survey(NamedTuple):
    # It reaches nothing but the anchor that was made before the chunk.
    is_closed: bool
    # Its backward is known to be linear in the upstream gradient. A custom Function's need not be:
    # it may clip the gradient, or add that of an auxiliary loss.
    is_linear: bool = False


def _is_linear(function: type | None) -> bool:
    if function is None or function.__module__.startswith(("suregrad.", "torch.distributed.")):
        return True
    return "_suregrad_" in function.__name__  # made by torch.library for one of our operators


def survey(results: Sequence[Tensor], anchor: Tensor, first_node: int) -> Survey:
    """`first_node` is the sequence number of the first node that the chunk can have made."""
    if any(x.requires_grad and x.grad_fn is None for x in results):
        return Survey(is_closed=False)
    last_node, waiting = torch_private.latest_node_number(), [x.grad_fn for x in results]
    seen: set[Any] = {None}
    is_linear = True
    while waiting:
        node: Any = waiting.pop()
        if node in seen or getattr(node, "variable", None) is anchor:
            continue
        function = torch_private.function_of(node)
        is_own = first_node <= torch_private.node_number(node) <= last_node
        # A reentrant checkpoint's backward reaches tensors that its node does not show.
        if not is_own or function is CheckpointFunction:
            return Survey(is_closed=False)
        is_linear = is_linear and _is_linear(function)
        seen.add(node)
        waiting += [parent for parent, _ in node.next_functions]
    return Survey(is_closed=True, is_linear=is_linear)
