"""Counts the losses that are given a fused head directly, and notices steps that go round us."""

import weakref
from collections.abc import Container
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from suregrad._core import torch_private
from suregrad.distributed import deepspeed
from suregrad.fusion import head_layers, record
from suregrad.fusion.record import Fusion
from suregrad.fusion.warning import warn_of_unfused_step

_UNKNOWN_CAUSE = (
    "the head was not called, or its logits were not read. Most likely the trainer or the model "
    "multiplies by the head's weight itself, as a chunked or fused loss of its own does"
)
# For each optimizer, one gradient of its last step, and how often that had been written.
_last_gradient: "weakref.WeakKeyDictionary[Optimizer, tuple[Any, int]]"
_last_gradient = weakref.WeakKeyDictionary()
# For each optimizer that DeepSpeed drives, the number of the engine's last step.
_last_step: "weakref.WeakKeyDictionary[Optimizer, int]" = weakref.WeakKeyDictionary()


def _weights(fusion: Fusion) -> list[Tensor]:
    return [x for layer in fusion.layers for x in head_layers.weight_owner_of(layer).parameters()]


def _belongs_to(fusion: Fusion, part: Tensor | nn.Module) -> bool:
    if isinstance(part, Tensor):
        return any(torch_private.same_start(part, x) for x in _weights(fusion))
    return any(record.fusion_of(x) is fusion for x in part.modules())


def on_use(*parts: Tensor | nn.Module) -> None:
    """One loss of ours was given these heads or weights directly."""
    for fusion in record.fusions():
        fusion.calls += any(_belongs_to(fusion, x) for x in parts)


def _has_new_gradients(optimizer: Optimizer) -> bool:
    """False for a second step on the same ones, as when a subclass's `step` calls its base's."""
    parameters = (x for group in optimizer.param_groups for x in group["params"])
    if (gradient := next((x.grad for x in parameters if x.grad is not None), None)) is None:
        return False
    last, version = _last_gradient.get(optimizer, (lambda: None, 0))
    _last_gradient[optimizer] = weakref.ref(gradient), torch_private.version(gradient)
    return last() is not gradient or version != torch_private.version(gradient)


def _is_new_step(optimizer: Optimizer, step: deepspeed.Step | None) -> bool:
    if step is None:
        return _has_new_gradients(optimizer)
    before, _last_step[optimizer] = _last_step.get(optimizer), step.number
    return before != step.number


def _trains(model: nn.Module, held: Container[int], step: deepspeed.Step | None) -> bool:
    return any(
        (id(x) in held and x.grad is not None) or (step is not None and id(x) in step.trained)
        for x in model.parameters()
    )


def _head_is_idle(fusion: Fusion, held: Container[int]) -> bool:
    """A trained head that got no gradient had no work, as when only a value head is trained."""
    # Under FSDP1 a rank may hold no part of a weight, and then gets no gradient for it.
    trained = [x for x in _weights(fusion) if x.requires_grad and id(x) in held and x.numel()]
    return bool(trained) and all(x.grad is None for x in trained)


def after_step(optimizer: Optimizer) -> None:
    if not _is_new_step(optimizer, step := deepspeed.running_step()):
        return
    for fusion in record.fusions():
        before, now = fusion.seen_by.get(optimizer, 0), fusion.calls + fusion.builds
        fusion.seen_by[optimizer] = now
        if now > before or fusion.warned or (model := fusion.model) is None:
            continue
        held = {id(x) for group in optimizer.param_groups for x in group["params"]}
        if _trains(model, held, step) and not _head_is_idle(fusion, held):
            fusion.warned = not fusion.settings.strict
            warn_of_unfused_step(fusion, fusion.obstacle or _UNKNOWN_CAUSE)
