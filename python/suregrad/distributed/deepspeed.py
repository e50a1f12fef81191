"""All that we know of DeepSpeed's private state. DeepSpeed itself is never imported."""

import contextlib
import sys
from types import FrameType
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import functional as F

from suregrad._core import torch_private
from suregrad._core.patching import patched

_ENGINE = "deepspeed.runtime.engine"
_ZERO3_HOOKS = "deepspeed.runtime.zero.parameter_offload"


def is_partitioned(weight: Tensor) -> bool:
    """Whether ZeRO-3 empties this parameter outside its module's forward and backward.

    It does so by assigning to `.data`, so a view that was taken before keeps the gathered values.
    """
    return hasattr(weight, "ds_id")


def has_replaced_linear() -> bool:
    return getattr(F.linear, "__module__", "") == "deepspeed.runtime.zero.linear"


def torchs_linear() -> contextlib.AbstractContextManager[Any]:
    """ZeRO-3 replaces F.linear by a custom Function, which hides the call. This puts torch's back.

    ZeRO-3 is right with either. Its own only lets go of the gathered weight sooner.
    """
    if not has_replaced_linear():
        return contextlib.nullcontext()
    return patched(F, "linear", torch_private.LINEAR)


def engine_class() -> type | None:
    return getattr(sys.modules.get(_ENGINE), "DeepSpeedEngine", None)


def has_optimizer(engine: Any) -> bool:
    """False for an engine that only runs a model, or whose construction has not come so far."""
    return vars(engine).get("basic_optimizer") is not None


def updates_copies(engine: Any) -> bool:
    """Whether a wrapper, as for ZeRO or 16 bits, has put copies in the optimizer's groups."""
    return engine.optimizer is not engine.basic_optimizer


def stateful_parts(engine: Any) -> list[Any]:
    """The objects whose attributes a step changes."""
    parts = [engine, engine.optimizer, engine.basic_optimizer, engine.lr_scheduler]
    parts += [getattr(engine.optimizer, x, None) for x in ("loss_scaler", "loss_scale_config")]
    return [each for each in parts if hasattr(each, "__dict__")]


class Step(NamedTuple):
    """One step of an engine. It calls the torch optimizer once for each group of parameters.

    That optimizer holds flat copies, so it does not show which parameters it updates.
    """

    number: int
    trained: set[int]  # the ids of the model's parameters that it updates


def running_step() -> Step | None:
    """The step that this thread is in, if any."""
    frame = sys._getframe() if _ENGINE in sys.modules else None
    while frame is not None:
        if frame.f_code.co_name == "_take_model_step" and frame.f_globals["__name__"] == _ENGINE:
            engine = frame.f_locals["self"]
            trained = {id(x) for x in engine.module.parameters() if x.requires_grad}
            return Step(engine.global_steps, trained)
        frame = frame.f_back
    return None


def forward_of_hook(hook: Any) -> Any:
    """The engine puts a hook on each output. This is shared by those of one forward, else None."""
    if getattr(hook, "__module__", "") != "deepspeed.runtime.utils":
        return None
    cells = dict(zip(hook.__code__.co_freevars, hook.__closure__ or (), strict=True))
    return cells["self"].cell_contents if "self" in cells else None


def is_marker(node: Any) -> bool:
    """ZeRO-3 passes each module's inputs and outputs through such a node.

    Its backward gathers or frees the module's weights, and leaves the gradient as it is.
    """
    return getattr(torch_private.function_of(node), "__module__", "") == _ZERO3_HOOKS


def is_marking() -> bool:
    """Whether the nearest caller outside torch and suregrad is the forward of such a node."""
    frame: FrameType | None = sys._getframe()
    while frame and f"{frame.f_globals.get('__name__')}.".startswith(("torch.", "suregrad.")):
        frame = frame.f_back
    return frame is not None and frame.f_globals.get("__name__") == _ZERO3_HOOKS
