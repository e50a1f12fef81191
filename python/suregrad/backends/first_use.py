"""The check that a backend passes, once for each device and dtype, before it is trusted.

The backend solves a small problem, and its results are compared with known float64 answers. The
loss and the LSTM each bring their own problem, as a `Questions` function.
"""

import math
import os
import threading
import warnings
from collections.abc import Callable, Hashable, Iterable

import torch

from suregrad import backends
from suregrad._core import memory
from suregrad._core.errors import BackendError
from suregrad.backends import audit, devices

_TOLERANCE = {torch.float64: 1e-7, torch.float32: 1e-4, torch.float16: 2e-3, torch.bfloat16: 1e-2}

# A result's name, what the backend gave, and what is right.
Answer = tuple[str, torch.Tensor, list[float]]
# Runs a small problem, given the backend's name, the device, the dtype and autocast's dtype.
Questions = Callable[[str, torch.device, torch.dtype, torch.dtype | None], Iterable[Answer]]

_passed: set[Hashable] = set()
# Where "auto" had to pass over the gpu backend, and the devices on which it has said so.
_without_gpu: set[Hashable] = set()
_warned: set[torch.device] = set()
_checking = threading.local()


def forget() -> None:
    """Drops every verdict on a device, as is due when one of its kernels has been replaced."""
    for remembered in (_passed, _without_gpu, _warned):
        remembered.clear()
    audit.forget()
    devices.forget()


def _pattern(count: int, step: int) -> list[float]:
    """Eighths from -11/8 to 11/8 in a scrambled order, which leaves random generators alone."""
    return [((step * index * index + index) % 23 - 11) / 8 for index in range(count)]


def fixed_values(step: int, dtype: torch.dtype, *shape: int) -> torch.Tensor:
    values = _pattern(torch.Size(shape).numel(), step)
    return torch.tensor(values, dtype=dtype, device="cpu").view(shape)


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


def _check(
    backend: str,
    device: torch.device,
    dtype: torch.dtype,
    round_to: torch.dtype | None,
    questions: Questions,
) -> None:
    answers = questions(backend, device, dtype, round_to)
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


def _check_and_explain(device: torch.device, check: Callable[[], None]) -> None:
    """The check is quick without an audit. If it fails, one names the operation that is wrong."""
    try:
        with audit.suspended():
            check()
    except Exception as failure:  # after a wrong index or dtype, anything may raise
        if memory.is_out_of_memory(failure):
            raise
        cause = audit.first_fault(device, check)
        if cause is None:
            raise
        if isinstance(failure, BackendError):
            cause.args = (f"{failure} {cause}",)
        raise cause from None


def ensure(
    backend: str,
    device: torch.device,
    dtype: torch.dtype,
    round_to: torch.dtype | None,
    questions: Questions,
) -> None:
    """Raises BackendError unless the backend gets the known answers. Failures are not kept."""
    key = (backend, device, dtype, round_to, questions, os.environ.get("SUREGRAD_ISA"))
    if key in _passed or getattr(_checking, "now", False):
        return
    devices.refuse_first_use_in_a_graph(device)
    backends.warn_if_degraded(backend, device)
    _checking.now = True
    try:
        _check_and_explain(device, lambda: _check(backend, device, dtype, round_to, questions))
    finally:
        _checking.now = False
    _passed.add(key)


def settle(
    backend: str,
    device: torch.device,
    dtype: torch.dtype,
    round_to: torch.dtype | None,
    questions: Questions,
) -> str:
    """The name of a backend that has passed its check. "auto" is `gpu`, or else `portable`."""
    if backend == "auto":
        backend = "gpu" if _gpu_works(device, dtype, round_to, questions) else "portable"
    ensure(backend, device, dtype, round_to, questions)
    return backend


def _gpu_works(
    device: torch.device, dtype: torch.dtype, round_to: torch.dtype | None, questions: Questions
) -> bool:
    if (device, dtype, round_to) in _without_gpu:
        return False
    try:
        backends.check_gpu(device, dtype)
        ensure("gpu", device, dtype, round_to, questions)
    except Exception as error:  # torch's loaders of NVRTC and the driver raise many kinds
        if memory.is_out_of_memory(error) or devices.is_capturing(device):
            raise  # neither says anything about the backend
        _without_gpu.add((device, dtype, round_to))
        if device not in _warned:
            _warned.add(device)
            warnings.warn(
                f'backend="auto" uses the slower "portable" backend on {device}, because "gpu" '
                f"cannot be used there: {error}",
                RuntimeWarning,
                stacklevel=2,
            )
        return False
    return True
