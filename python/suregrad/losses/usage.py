"""Tells whoever listens that a loss has stood in for a model's head."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from suregrad._core.patching import patched

# Each is called once for a loss, with the modules and weights that served as its head.
observers: list[Callable[..., None]] = []
_thread = threading.local()


def _tell_observers(*heads: Any) -> None:
    for observer in tuple(observers):
        observer(*heads)


def note_head(weight: torch.Tensor | None) -> None:
    """For an operator, which is a loss of its own unless it runs within `standing_in`."""
    if weight is None:  # it scores logits that exist already
        return
    if getattr(_thread, "parts", None) is None:
        _tell_observers(weight)
    else:
        note_part(weight)


def note_part(part: Any) -> None:
    """Within `standing_in`, notes a layer or a parameter that the head turns out to use."""
    parts = getattr(_thread, "parts", None)
    if parts is not None and isinstance(part, (nn.Module, nn.Parameter)):
        parts[id(part)] = part


def unnoted() -> contextlib.AbstractContextManager[None]:
    """For a caller that has counted its call itself, so that the operators within do not."""
    return patched(_thread, "parts", {})


@contextlib.contextmanager
def _collecting(head: nn.Module) -> Iterator[None]:
    parts: dict[int, Any] = {}
    with patched(_thread, "parts", parts):
        yield
    _tell_observers(head, *parts.values())


def standing_in(head: nn.Module) -> contextlib.AbstractContextManager[None]:
    """Surrounds a loss module's work. Compiled code leaves the noting to its operator."""
    return contextlib.nullcontext() if torch.compiler.is_compiling() else _collecting(head)
