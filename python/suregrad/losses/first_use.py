"""The check that a backend passes, once for each device and dtype, before it is trusted."""

import math
import os
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator

import torch

from suregrad import backends
from suregrad.errors import BackendError
from suregrad.losses import known_answers

_TOLERANCE = {torch.float64: 1e-7, torch.float32: 1e-4, torch.float16: 2e-3, torch.bfloat16: 1e-2}

# A result's name, what the backend gave, and what is right.
Answer = tuple[str, torch.Tensor, list[float]]
Questions = Callable[[str, torch.device, torch.dtype], Iterable[Answer]]

_passed: set[Hashable] = set()
_checking = threading.local()


def forget() -> None:
    """Makes every backend take the check again."""
    _passed.clear()


def _allows_reduced_products() -> bool:
    """Whether the user lets float32 products run in TF32 or bfloat16."""
    try:
        return torch.get_float32_matmul_precision() != "highest"
    except RuntimeError:  # it was set for one backend only, which this function will not report
        return True


def _error(found: list[float], expected: list[float]) -> float:
    if len(found) != len(expected):
        return math.inf
    return math.dist(found, expected) / math.hypot(*expected)


def _loss_answers(
    backend: str, device: torch.device, dtype: torch.dtype, round_to: torch.dtype | None
) -> Iterator[Answer]:
    results = known_answers.solve(known_answers.make_problem(device, dtype), round_to, backend)
    return ((name, results[name], right) for name, right in known_answers.stored().items())


def _check(
    backend: str,
    device: torch.device,
    dtype: torch.dtype,
    round_to: torch.dtype | None,
    questions: Questions | None,
) -> None:
    problem = backend, device, dtype
    answers = questions(*problem) if questions else _loss_answers(*problem, round_to)
    tolerance = max(_TOLERANCE[dtype], _TOLERANCE[round_to or dtype])
    if backend in ("portable", "gpu") and dtype != torch.float64 and _allows_reduced_products():
        tolerance = _TOLERANCE[torch.bfloat16]
    for name, result, expected in answers:
        found = result.cpu().reshape(-1).tolist()
        error = _error(found, expected)
        if not error <= tolerance:
            wrong = "is all zeros" if not any(found) else f"has a relative error of {error:.2g}"
            raise BackendError(
                f'The "{backend}" backend failed its first-use check on {device} in '
                f'{round_to or dtype}: in a small problem with known answers, "{name}" {wrong} '
                f"(at most {tolerance:g} is allowed). Nothing was computed. Try another backend, "
                "dtype or device, and report this with your torch and driver versions."
            )


def ensure(
    backend: str,
    device: torch.device,
    dtype: torch.dtype,
    round_to: torch.dtype | None,
    questions: Questions | None = None,
) -> None:
    """Raises BackendError unless the backend gets the known answers. Failures are not kept.

    Without `questions` they are the loss's.
    """
    key = (backend, device, dtype, round_to, questions, os.environ.get("SUREGRAD_ISA"))
    if key in _passed or getattr(_checking, "now", False):
        return
    backends.warn_if_degraded(backend, device)
    _checking.now = True
    try:
        _check(backend, device, dtype, round_to, questions)
    finally:
        _checking.now = False
    _passed.add(key)
