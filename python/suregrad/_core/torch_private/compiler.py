"""`torch.compile`."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from types import CodeType
from typing import Any

import torch

from suregrad._core.patching import patched


def is_compiled_call(code: CodeType) -> bool:
    """Whether this is the wrapper that torch.compile puts around a function."""
    if not code.co_filename.endswith("eval_frame.py"):
        return False
    return code.co_name == "compile_wrapper" or (
        code.co_name == "_fn" and "cleanups" in code.co_varnames
    )


def without_compiler() -> AbstractContextManager[Any]:
    """Compiled functions run eagerly, and what was compiled for them is kept."""
    import torch._dynamo.eval_frame as frames

    if hasattr(torch.compiler, "set_stance"):
        stance: AbstractContextManager[Any] = torch.compiler.set_stance("force_eager")
        return stance
    set_callback = frames.set_eval_frame  # type: ignore[attr-defined]
    return patched(frames, "set_eval_frame", lambda callback: set_callback(None))


def reading_swapped_parameters() -> AbstractContextManager[Any]:
    """An old compiler keeps the parameters that a module first had, so it is turned off."""
    is_old = torch.__version__ < "2.5" and "torch._dynamo" in sys.modules
    return without_compiler() if is_old else contextlib.nullcontext()


def graph_break(function: Callable[..., Any], reason: str | None = None) -> Any:
    """Makes torch.compile run a function eagerly. Calling the function imports the compiler.

    With a `reason`, which torch shows under fullgraph=True, a recent torch imports it at once.
    """
    if reason and "reason" in inspect.signature(torch.compiler.disable).parameters:
        return torch.compiler.disable(function, reason=reason)
    hidden = torch._disable_dynamo(function)  # type: ignore[attr-defined]
    if reason:  # an older torch shows only this name
        hidden.__qualname__ += f" ({reason})"
    return hidden


def opaque_to_compiler(function: Callable[..., Any]) -> Callable[..., Any]:
    """Keeps the compiler out of a kernel or a hook, but never imports it, which takes a second."""
    disabled = functools.cache(lambda: torch.compiler.disable(function))

    @functools.wraps(function)
    def call(*arguments: Any) -> Any:
        return (disabled() if "torch._dynamo" in sys.modules else function)(*arguments)

    return call
