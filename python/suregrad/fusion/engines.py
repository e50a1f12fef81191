"""What training engines expect of a model's output, and deferred logits must give.

An engine needs to run when backward reaches an output, to gather weights or to prepare for the
gradients. The gradient of a fused loss goes round the logits, so each way to ask has its answer:

- FSDP and DeepSpeed register a hook on the output. The hook is moved to what is computed from it.
- DDP and ZeRO-3 pass the output through a custom Function that changes nothing. The logits stay
  deferred, and what is computed from them depends on that Function's node, so backward visits it.
"""

from collections.abc import Iterable
from typing import Any

from torch import Tensor

from suregrad._core import torch_private
from suregrad.distributed import deepspeed, fsdp


def is_hook(hook: Any) -> bool:
    """Whether a hook on logits is an engine's, and so at most scales their gradient."""
    return fsdp.is_hook(hook) or deepspeed.forward_of_hook(hook) is not None


def _distinct(hooks: Iterable[Any]) -> list[Any]:
    """DeepSpeed's hook may scale the gradient, so it runs once even if several outputs had it."""
    return list({deepspeed.forward_of_hook(hook) or hook: hook for hook in hooks}.values())


def attach(hooks: Iterable[Any], result: Tensor) -> None:
    """Has the hooks run before the backward of anything that `result` was computed from."""
    if result.requires_grad:
        for hook in _distinct(hooks):
            result.register_hook(hook)


def run(hooks: Iterable[Any], gradient: Tensor) -> Tensor:
    """Runs the hooks on a gradient that has reached the deferred logits themselves."""
    for hook in _distinct(hooks):
        changed = hook(gradient)
        gradient = gradient if changed is None else changed
    return gradient


def passes_on(function: Any) -> bool:
    """Whether this call, in a custom Function's forward, is how an engine returns its input."""
    name = getattr(function, "__name__", "")
    return name == "clone" or (name == "detach" and deepspeed.is_marking())


def adopt(node: Any) -> bool:
    """Whether the node is an engine's, and leaves the gradient as it is.

    If so it is told to accept no gradient, for which autograd would make zeros of the logits' size.
    """
    known = torch_private.is_ddp_sink(node) or deepspeed.is_marker(node)
    if known:
        node.set_materialize_grads(False)
    return known
