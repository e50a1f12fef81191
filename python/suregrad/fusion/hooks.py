"""The process-wide hooks and patches, which are in place exactly while some model is fused."""

import contextlib
import threading
from typing import Any

from torch.nn.modules.module import register_module_module_registration_hook
from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from suregrad._core import torch_private
from suregrad.fusion import head_call, record, replacement, sources, watch
from suregrad.fusion.trl import patches as trl_patches
from suregrad.losses import usage

_lock = threading.RLock()
_installed: list[contextlib.ExitStack] = []


def _after_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    head_call.after_step(optimizer, args, kwargs)
    watch.after_step(optimizer)


def _install() -> contextlib.ExitStack:
    stack, opaque = contextlib.ExitStack(), torch_private.opaque_to_compiler
    stack.enter_context(register_module_module_registration_hook(replacement.on_registration))
    stack.enter_context(register_optimizer_step_pre_hook(opaque(sources.before_step)))
    stack.enter_context(register_optimizer_step_post_hook(opaque(_after_step)))
    usage.observers.append(watch.on_use)
    stack.callback(usage.observers.remove, watch.on_use)
    return stack


def update() -> None:
    """Call it after fusing or unfusing."""
    with _lock:
        needed = bool(record.fusions())
        if needed and not _installed:
            _installed.append(_install())
        elif _installed and not needed:
            _installed.pop().close()
        trl_patches.update()
