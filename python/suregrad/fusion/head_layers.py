"""Makes one module of a head return deferred logits."""

import functools
import threading
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F

from suregrad._core import torch_private
from suregrad._core.patching import patched
from suregrad.distributed import deepspeed, ownership
from suregrad.fusion import heads, linear, record, subclass
from suregrad.fusion.head_call import Operands
from suregrad.fusion.record import Fusion, fusion_of
from suregrad.fusion.subclass import Forward
from suregrad.losses.heads import LINEAR_FORWARDS

_WEIGHT_OWNER = "_suregrad_weight_owner"  # of a layer that is passed its weight


class _Thread(threading.local):
    in_head = False  # a head's own forward is running, and defers its inner layers' products


_thread = _Thread()


def _linear(layer: nn.Module, weight_owner: nn.Module, operands: Operands) -> Tensor:
    fusion, hidden = fusion_of(layer), operands.hidden
    quantised = linear.is_quantised(layer)
    if fusion is None or (_thread.in_head and not quantised):
        return F.linear(*operands)
    if not linear.may_defer(fusion, layer, hidden, len(operands.weight)):
        return F.linear(*operands)
    if quantised:
        weights = operands.weights()
        found = linear.quantised_logits(fusion, layer, lambda x: F.linear(x, *weights), hidden)
    else:
        found = linear.logits(fusion, weight_owner, operands)
    return F.linear(*operands) if found is None else found


def _linear_forward(layer: nn.Linear, input: Tensor) -> Tensor:
    if not subclass.is_plain_linear(layer):
        return _deferring(layer, input)  # type: ignore[no-any-return]
    return _linear(layer, layer, Operands(input, layer.weight, layer.bias))


def _tied_forward(layer: nn.Module, x: Tensor, weight: Tensor) -> Tensor:
    """For the module inside torchtune's `TiedLinear`, which is passed the embedding's weight."""
    return _linear(layer, weight_owner_of(layer), Operands(x, weight))


def _deferring(head: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Runs the head's own forward, and defers the product in it."""
    original, fusion, given = subclass.own_forward(head), fusion_of(head), [*args, *kwargs.values()]
    quantised, vocab = linear.is_quantised(head), heads.vocab_of(head)
    if fusion is None or not given or (_thread.in_head and not quantised):
        return original(head, *args, **kwargs)
    may_defer = linear.may_defer(fusion, head, given[0], vocab)
    if may_defer and quantised and len(given) == 1:
        found = linear.quantised_logits(fusion, head, lambda x: original(head, x), given[0])
        if found is not None:
            return found
    with patched(_thread, "in_head", True):
        if not may_defer or quantised:
            return original(head, *args, **kwargs)
        with deepspeed.torchs_linear(), linear.DeferringProducts(fusion, head, given[0], vocab):
            return original(head, *args, **kwargs)


def _own_forward(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def forward(head: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return _deferring(head, *args, **kwargs)

    return forward


@functools.cache
def _outside_compiler(forward: Callable[..., Any]) -> Any:
    forward.__name__ = "forward"  # pickle finds a bound method by its name
    hidden = torch_private.graph_break(
        forward,
        "suregrad.fuse() makes the head a graph break. Compile without fullgraph=True, or compile "
        "the model's layers only, or call suregrad.linear_cross_entropy, which compiles whole.",
    )
    if forward is _linear_forward:
        LINEAR_FORWARDS.append(hidden)
    return hidden


def _head_forward(original: Forward) -> Any:
    is_linear = original is nn.Linear.forward
    return _outside_compiler(_linear_forward if is_linear else _own_forward(original))


def _tied_head_forward(original: Forward) -> Any:
    return _outside_compiler(_tied_forward)


def weight_owner_of(layer: nn.Module) -> nn.Module:
    return vars(layer).get(_WEIGHT_OWNER, layer)  # type: ignore[no-any-return]


def fuse_layer(layer: nn.Module, fusion: Fusion, weight_owner: nn.Module | None = None) -> None:
    """`weight_owner` is the module that holds the weight, if the layer has none of its own."""
    subclass.align_parameters(layer if weight_owner is None else weight_owner)
    if weight_owner is not None:
        vars(layer)[_WEIGHT_OWNER] = weight_owner
    subclass.install(layer, _head_forward if weight_owner is None else _tied_head_forward)
    if (earlier := fusion_of(layer)) is not None:
        earlier.layers.discard(layer)
    vars(layer)[record.ATTRIBUTE] = fusion
    fusion.layers.add(layer)


def unfuse_layer(layer: nn.Module) -> None:
    """If our class has been subclassed in turn, as FSDP does, it stays and only the record goes."""
    if (fusion := vars(layer).pop(record.ATTRIBUTE, None)) is not None:
        fusion.layers.discard(layer)
        ownership.release(weight_owner_of(layer))
    if subclass.remove(layer):
        vars(layer).pop(_WEIGHT_OWNER, None)
