"""Autograd's nodes, its running pass, and checkpoints."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any

import torch
from torch import nn
from torch.autograd import forward_ad

# The last Python frame before autograd's engine, and the one that runs a Function's backward.
ENGINE_CALL: CodeType = torch.autograd.graph._engine_run_backward.__code__
FUNCTION_BACKWARD: CodeType = torch.autograd.function.BackwardCFunction.apply.__code__


@contextlib.contextmanager
def recording() -> Iterator[None]:
    """Turns autograd on, even in an operator's `setup_context`, which torch may run below it."""
    key = torch._C.DispatchKey.AutogradFunctionality
    with torch.enable_grad(), torch._C._SetExcludeDispatchKeyGuard(key, False):
        yield


def is_transforming() -> bool:
    """Whether torch.func is at work, or hooks on saved tensors are forbidden, as under that."""
    forbidden = not torch._C._autograd._saved_tensors_hooks_is_enabled()  # type: ignore[attr-defined]
    return forbidden or torch._C._are_functorch_transforms_active()


def in_function_forward() -> bool:
    """Whether the forward of a custom Function is running, which turns forward mode off."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def _saving_hooks() -> Any:
    top = getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", None)
    return top and top(False)


def checkpoint_depth() -> int:
    """A number that is larger inside an activation checkpoint than outside it, on any torch."""
    frame: Any = sys._getframe()
    depth = 0
    while (frame := frame.f_back) is not None:
        depth += frame.f_globals.get("__name__") == "torch.utils.checkpoint"
    return depth


def running_checkpoint() -> Any:
    """An object that identifies the innermost running non-reentrant activation checkpoint.

    None outside one, or on an old torch.
    """
    hooks = _saving_hooks()
    ours = hooks and getattr(hooks[0], "__module__", "") == "torch.utils.checkpoint"
    return hooks[0] if ours else None


@contextlib.contextmanager
def leaving_checkpoints(until: Any) -> Iterator[None]:
    """Suspends the activation checkpoints inside `until`, so that autograd saves as usual."""
    autograd: Any = torch._C._autograd
    with contextlib.ExitStack() as stack:
        while running_checkpoint() not in (None, until):
            stack.callback(autograd._push_saved_tensors_default_hooks, *_saving_hooks())
            autograd._pop_saved_tensors_default_hooks()
        yield


def is_ddp_sink(node: Any) -> bool:
    """DDP passes a model's outputs through this node, which leaves their gradients as they are."""
    return function_of(node) is nn.parallel.distributed._DDPSink


def backward_task() -> int:
    """The number of the backward pass that this thread is running, or -1."""
    return torch._C._current_graph_task_id()


def unless_graph_is_kept(ctx: Any, free: Callable[[], None]) -> None:
    """Within a Function's backward, calls `free` unless the pass was given retain_graph.

    An old torch does not say, so there it waits for the end of the pass.
    """
    if ask := getattr(torch._C._autograd, "_get_current_graph_task_keep_graph", None):
        if not ask():
            free()
        return

    def check() -> None:
        try:
            _ = ctx.saved_tensors  # it raises once the node has been released
        except RuntimeError:
            free()

    torch.autograd.Variable._execution_engine.queue_callback(check)


def is_transformed() -> bool:
    """Whether forward-mode differentiation or a transform of torch.func, such as vmap, is on."""
    return forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()


def loss_scale(scaler: Any) -> torch.Tensor | None:
    """The tensor by which a GradScaler multiplies the loss, once it has done so."""
    return getattr(scaler, "_scale", None)


def running_node() -> Any:
    return torch._C._current_autograd_node()


def latest_node_number() -> int:
    """The sequence number of the autograd node that this thread made last."""
    return int(torch._C._autograd._get_sequence_nr()) - 1


def node_number(node: Any) -> int:
    return int(node._sequence_nr())


def function_of(node: Any) -> type | None:
    """The `torch.autograd.Function` that made the node, if any did."""
    return getattr(node, "_forward_cls", None)
