"""Replaces TRL's chunked functions while any model is fused. It holds all that we know of TRL."""

import atexit
import contextlib
import functools
import inspect
import re
import sys
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator
from types import ModuleType, SimpleNamespace
from typing import Any

from torch import nn

from suregrad._core import torch_private
from suregrad._core.errors import NotFusedWarning
from suregrad._core.imports import when_imported
from suregrad._core.patching import patched
from suregrad.fusion import record
from suregrad.fusion.record import Fusion
from suregrad.fusion.trl import functions
from suregrad.losses import usage

_KNOWN_VERSION = "1.21"
_ADDED_AFTER_1_20 = [("vocab_size", None)]
_patches = contextlib.ExitStack()
atexit.register(_patches.close)  # later, the modules that it restores are half gone
# A reference model's head, and the head of the model that a trainer has made it for.
_references: "weakref.WeakKeyDictionary[nn.Module, weakref.ref[nn.Module]]"
_references = weakref.WeakKeyDictionary()


class _Current(threading.local):
    fusion: Fusion | None = None  # of the fused head that TRL is working on


_current = _Current()


def _fusion_of(head: nn.Module) -> Fusion | None:
    followed = _references[head]() if head in _references else None
    return record.fusion_within(head) or (
        None if followed is None else record.fusion_within(followed)
    )


def _standing_in(fusion: Fusion, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    fusion.calls += 1
    with usage.unnoted():
        return function(fusion.settings, *args, **kwargs)


def _takes_the_same(theirs: Any, ours: Callable[..., Any], skipped: int) -> bool:
    """Whether their parameters, after the `skipped` ones, have our names and defaults."""

    def listed(function: Any, start: int) -> list[tuple[str, Any]]:
        parameters = list(inspect.signature(function).parameters.values())
        return [(each.name, each.default) for each in parameters[start:]]

    if not callable(theirs):
        return False
    return listed(ours, 1) in (listed(theirs, skipped), listed(theirs, skipped) + _ADDED_AFTER_1_20)


def _warn_of(module: ModuleType, trainers: str) -> None:
    warnings.warn(
        f"suregrad does not recognise how {module.__name__} of TRL "
        f"{sys.modules['trl'].__version__} computes a head's logits, so in {trainers} fuse() may "
        f"change nothing. The results stay right. Upgrade suregrad, or use TRL {_KNOWN_VERSION}.",
        NotFusedWarning,
        stacklevel=2,
    )


def _has_chunked_functions(module: ModuleType) -> bool:
    is_old = sys.modules["trl"].__version__.startswith("0.")
    return not is_old or any(re.search("chunked|fused_lm", name, re.I) for name in vars(module))


def _globals_of_fused_forward(module: ModuleType) -> set[str]:
    """The names that the forward which `add_fused_lm_head` gives a model looks up."""
    outer = getattr(getattr(module, "add_fused_lm_head", None), "__code__", None)
    inner = [x for x in (outer.co_consts if outer else ()) if inspect.iscode(x)]
    return {name for code in inner for name in code.co_names if hasattr(module, name)}


def _patch_log_probs(module: Any) -> None:
    """TRL's forward enters `align_module_device(head)`, which tells us whose head it is.

    It then asks `_use_triton` whether to drop the ignored tokens, and calls its chunked function.
    """
    names = {"align_module_device", "_use_triton", "_ChunkedLogProbFunction"}
    theirs: Any = getattr(module, "_ChunkedLogProbFunction", None)
    is_known = _takes_the_same(getattr(theirs, "forward", None), functions.log_probs, 1)
    if not (is_known and names <= _globals_of_fused_forward(module)):
        if _has_chunked_functions(module):
            _warn_of(module, "its SFT, DPO, KTO, GRPO and RLOO trainers")
        return
    align, use_triton = module.align_module_device, module._use_triton
    ours = torch_private.graph_break(_standing_in)

    @contextlib.contextmanager
    def working_on(head: nn.Module, *args: Any, **kwargs: Any) -> Iterator[None]:
        with align(head, *args, **kwargs), patched(_current, "fusion", _fusion_of(head)):
            yield

    def apply(*arguments: Any) -> Any:
        if _current.fusion is None:
            return theirs.apply(*arguments)
        return ours(_current.fusion, functions.log_probs, *arguments)

    for name, replacement in (
        ("align_module_device", working_on),
        ("_use_triton", lambda device: _current.fusion is not None or use_triton(device)),
        ("_ChunkedLogProbFunction", SimpleNamespace(apply=apply)),
    ):
        _patches.enter_context(patched(module, name, replacement))


def _patch_divergence(module: Any) -> None:
    """Here the student's head is known by its weight."""
    theirs: Any = getattr(module, "_chunked_divergence_loss", None)
    if not _takes_the_same(theirs, functions.divergence_loss, 0):
        _warn_of(module, "its distillation trainer")
        return

    @torch_private.graph_break
    def loss(*args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(theirs).bind(*args, **kwargs).arguments
        weight = given["student_lm_head_weight"]
        layers = (x for each in record.fusions() for x in each.layers)
        owners = (x for x in layers if getattr(x, "weight", None) is weight)
        if (fusion := next(map(record.fusion_of, owners), None)) is None:
            return theirs(*args, **kwargs)
        gather = sys.modules["trl.trainer.utils"].maybe_gather_lm_head_ctx  # for ZeRO-3
        with (
            gather(weight, given.get("student_lm_head_bias")),
            gather(given["teacher_lm_head_weight"], given.get("teacher_lm_head_bias")),
        ):
            return _standing_in(fusion, functions.divergence_loss, **given)

    _patches.enter_context(patched(module, "_chunked_divergence_loss", loss))


def _patch_trainer(name: str, module: Any) -> None:
    """A reference model that the trainer loads by itself is computed like the trained model.

    In 16 bits the two would otherwise round differently, and disagree before the first step.
    """
    if not hasattr(module, "add_fused_lm_head") or not hasattr(module, name):
        return
    original = getattr(module, name).__init__

    @functools.wraps(original)
    def initialize(trainer: Any, *args: Any, **kwargs: Any) -> None:
        original(trainer, *args, **kwargs)
        given = inspect.signature(original).bind(trainer, *args, **kwargs).arguments
        if given.get("ref_model") is None and getattr(trainer, "ref_model", None) is not None:
            reference, trained = (
                x.get_output_embeddings() for x in (trainer.ref_model, trainer.model)
            )
            _references[reference] = weakref.ref(trained)

    _patches.enter_context(patched(getattr(module, name), "__init__", initialize))


def update() -> None:
    """Call after fusing or unfusing: TRL is patched exactly while some layer is fused."""
    _patches.close()
    if record.fusions():
        callbacks: dict[str, Callable[[ModuleType], None]] = {
            f"trl.trainer.{name.lower()}_trainer": functools.partial(
                _patch_trainer, f"{name}Trainer"
            )
            for name in ("DPO", "KTO", "GRPO", "RLOO")
        }
        callbacks["trl.trainer.utils"] = _patch_log_probs
        callbacks["trl.trainer.distillation_trainer"] = _patch_divergence
        _patches.enter_context(when_imported(callbacks))
