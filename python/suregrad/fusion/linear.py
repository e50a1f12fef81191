"""Defers the product that makes a head's logits, or notes why it cannot."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from suregrad._core import torch_private
from suregrad.distributed import fsdp, world
from suregrad.fusion import split_sources, tensor_parallel
from suregrad.fusion.calls import Call
from suregrad.fusion.deferred_logits import defer
from suregrad.fusion.handlers.registry import functions
from suregrad.fusion.head_call import Operands
from suregrad.fusion.record import Fusion
from suregrad.fusion.sources import FrozenSource, LinearSource
from suregrad.fusion.warning import warn_of_building
from suregrad.losses import checks, chunk_loop, usage

_MATMUL, _ADDMM = functions("matmul mm __matmul__"), functions("addmm")


def may_defer(fusion: Fusion, head: nn.Module, hidden: Any, vocab: int | None) -> bool:
    """False where deferring is impossible whatever the weights are, or would save nothing."""
    usage.note_part(head)
    if not isinstance(hidden, Tensor) or not hidden.ndim or chunk_loop.in_chunk():
        return False
    grad = torch.is_grad_enabled()
    if not grad and hidden.ndim > 2 and hidden.shape[-2] == 1:  # one position a sequence
        return False
    if torch_private.in_function_forward():
        fusion.obstacle = "it ran inside a custom Function, such as a reentrant checkpoint"
        return False
    if grad and any(map(torch_private.has_backward_hooks, head.modules())):
        shape = *hidden.shape[:-1], *([vocab] if vocab else [])
        warn_of_building(fusion, "A backward hook on the head", shape)
        return False
    return True


def _obstacle(operands: Operands) -> str | None:
    """What the kernels do not accept goes to F.linear, which gives its own result or error."""
    if world.is_dtensor(operands.weight):
        return tensor_parallel.obstacle(operands) or _obstacle(split_sources.parts(operands))
    are_plain = all(map(torch_private.has_only_values, operands.tensors()))
    if not are_plain or torch_private.is_transforming():
        return "it was given a tensor subclass, or ran under vmap, a trace or forward-mode autograd"
    try:
        checks.check_head(*operands)
        checks.autocast_dtype(*operands)
    except (TypeError, ValueError, NotImplementedError) as error:
        return f"the kernels do not take its tensors ({error})"
    # A rank without rows must take the others' path, so that it joins the same collectives.
    hidden = operands.hidden
    has_work = hidden.numel() > 0 or (world.is_distributed() and hidden.shape[-1] > 0)
    return None if has_work else "it was given no tokens"


def logits(fusion: Fusion, weight_owner: nn.Module, operands: Operands) -> Tensor | None:
    """`F.linear` of the operands, deferred. None if it has to be computed."""
    obstacle = _obstacle(operands)
    if torch_private.backward_task() == -1:  # a checkpoint's second run does not mend its first
        fusion.obstacle = obstacle
    if obstacle is None and world.is_dtensor(operands.weight):
        return tensor_parallel.defer(fusion, weight_owner, operands)
    if obstacle is None:
        return defer(LinearSource(fusion, weight_owner, operands))
    weight = operands.weight
    if torch.is_grad_enabled() and type(weight.data) is not Tensor and not weight.is_meta:
        cause = f"A head whose weight is a {type(weight.data).__name__}"
        warn_of_building(fusion, cause, (*operands.hidden.shape[:-1], len(weight)))
    return None


def _operands_of(call: Call) -> Operands | None:
    """Of a call that multiplies hidden states by a matrix, in the order of F.linear."""
    if call.function is F.linear and call.args and (named := call.bind("weight", "bias")):
        found = Operands(call.args[0], **named)
    elif call.function in _MATMUL and len(call.args) == 2 and not call.kwargs:
        found = Operands(*call.args)
    elif call.function in _ADDMM and len(call.args) == 3 and not call.kwargs:
        found = Operands(call.args[1], call.args[2], call.args[0])
    else:
        return None
    if not all(isinstance(each, Tensor) for each in found.tensors()) or found.weight.ndim != 2:
        return None
    return found if call.function is F.linear else found._replace(weight=found.weight.t())


class DeferringProducts(TorchFunctionMode):
    """While a head's own forward runs, defers each product that is as wide as the vocabulary.

    All else in that forward runs once, on all tokens, as it would unfused. So dropout, counters and
    running statistics are as they were.
    """

    def __init__(self, fusion: Fusion, head: nn.Module, hidden: Tensor, vocab: int | None) -> None:
        """Without a `vocab`, any product that changes the width of the hidden states will do."""
        super().__init__()
        self._fusion, self._head, self._shape, self._vocab = fusion, head, hidden.shape, vocab
        fusion.obstacle = f"the forward of {type(head).__name__} has no F.linear or matmul to defer"

    def _makes_logits(self, operands: Operands) -> bool:
        width, tokens = operands.weight.shape[0], operands.hidden.shape[:-1].numel()
        is_wide = width != self._shape[-1] if self._vocab is None else width == self._vocab
        is_nested = chunk_loop.in_chunk() or torch_private.in_function_forward()
        return is_wide and tokens == self._shape[:-1].numel() and not is_nested

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        call = Call(function, args, kwargs or {}).with_input_first()
        if (operands := _operands_of(call)) is not None and self._makes_logits(operands):
            layers = reversed(list(self._head.modules()))
            owners = (x for x in layers if torch_private.holds(x, operands.weight))
            if (found := logits(self._fusion, next(owners, self._head), operands)) is not None:
                return found
        return call.run()


def is_quantised(layer: nn.Module) -> bool:
    """As torchao, bitsandbytes and GPTQ leave a layer. Only its own code can compute it."""
    weight = next(layer.parameters(recurse=False), None)
    if weight is None or type(weight) in (Tensor, nn.Parameter) or world.is_dtensor(weight):
        return any(name == "qweight" for name, _ in layer.named_buffers(recurse=False))
    return not torch_private.is_fake(weight)


def quantised_logits(
    fusion: Fusion, layer: nn.Module, forward: Callable[[Tensor], Tensor], hidden: Tensor
) -> Tensor | None:
    """Deferred logits that call `forward` on chunks of tokens, or None if that would be wrong."""
    weights = [*layer.parameters(), *layer.buffers()]
    fusion.obstacle = f"its quantised {type(layer).__name__} is trained, sharded or given no tokens"
    if any(x.requires_grad for x in weights) or fsdp.owners_of([layer]) or not hidden.numel():
        return None
    if not torch_private.has_only_values(hidden):
        return None
    row = hidden.detach().reshape(-1, hidden.shape[-1])[:1].nan_to_num(0, 0, 0)
    with torch.no_grad():
        alone, beside = chunk_loop.run(
            lambda chunk: tuple(forward(torch.cat([row, row * n]))[:1] for n in (1, 64)),
            [slice(0, 1)],
            [],
        )
    if not torch.equal(alone, beside):
        fusion.obstacle = "its quantised layer gives a token logits that depend on the other tokens"
        return None
    fusion.obstacle = None
    return defer(FrozenSource(fusion, forward, weights, hidden, alone))
