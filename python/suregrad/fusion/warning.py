"""Tells the user that fusing does not do what they expect."""

import sys
import warnings
from collections.abc import Sequence

from suregrad._core.errors import LogitsMaterializedWarning, NotFusedWarning
from suregrad.fusion.record import Fusion

_LIBRARIES = "torch.", "suregrad."


class _BuiltError(LogitsMaterializedWarning, RuntimeError):
    """A RuntimeError that can also be caught as the warning, as under an "error" filter."""


class _NotFusedError(NotFusedWarning, RuntimeError):
    """Likewise."""


def _warn(fusion: Fusion, message: str, warning: type[Warning], error: type[Exception]) -> None:
    if fusion.settings.strict:
        raise error(f"{message} This is an error because of strict=True.")
    _warn_outside(message, warning)


def _warn_outside(message: str, warning: type[Warning]) -> None:
    """At the nearest line outside torch and suregrad."""
    frame, level = sys._getframe(), 1
    while frame.f_back and f"{frame.f_globals.get('__name__')}.".startswith(_LIBRARIES):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, warning, stacklevel=level)


def warn_of_building(fusion: Fusion, cause: str, shape: Sequence[int], where: str = "") -> None:
    fusion.built[cause] = None
    fusion.builds += 1
    # Python shows a warning again whenever its text differs, and each batch has its own length.
    first = fusion.first_shapes.setdefault(cause, list(shape))
    message = (
        f"{cause}{where} needs the real logits, {first} at first, so suregrad builds them. The "
        "values are right, but the memory and time that fuse() saves are lost."
    )
    _warn(fusion, message, LogitsMaterializedWarning, _BuiltError)


def warn_of_stored_tensor(name: str) -> None:
    _warn_outside(
        f"fuse(layers=True) ran {name} on random values, and it stored a tensor outside itself. It "
        "is left to torch. If it collects activations or losses, that one is among them: clear "
        "them, and discard a step that has used them.",
        UserWarning,
    )


def warn_of_unfused_step(fusion: Fusion, cause: str) -> None:
    message = (
        f"A fused {type(fusion.model).__name__} took an optimizer step, but suregrad computed none "
        f"of its logits: {cause}. The results are right, but fuse() saves nothing. "
        "suregrad.fusion_report(model) shows what was fused."
    )
    _warn(fusion, message, NotFusedWarning, _NotFusedError)
