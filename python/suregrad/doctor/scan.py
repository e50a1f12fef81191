"""What a float tensor holds, and how it differs from another: one pass in C."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from suregrad._core import memory
from suregrad.backends import library
from suregrad.doctor import host

_PIECE = 1 << 20


class Summary(NamedTuple):
    """The fields of `sg_summary` in suregrad.h."""

    elements: int = 0
    nans: int = 0
    infinities: int = 0
    zeros: int = 0
    largest: float = 0.0
    norm: float = 0.0
    different: int = 0
    largest_error: float = 0.0
    error_norm: float = 0.0

    @property
    def finite(self) -> bool:
        return not (self.nans or self.infinities)

    @property
    def all_zero(self) -> bool:
        return self.zeros == self.elements

    def merged(self, other: "Summary") -> "Summary":
        return Summary(
            self.elements + other.elements,
            self.nans + other.nans,
            self.infinities + other.infinities,
            self.zeros + other.zeros,
            max(self.largest, other.largest),
            math.hypot(self.norm, other.norm),
            self.different + other.different,
            max(self.largest_error, other.largest_error),
            math.hypot(self.error_norm, other.error_norm),
        )


def is_scannable(tensor: Tensor) -> bool:
    return (tensor.is_floating_point() or tensor.is_complex()) and host.has_data(tensor)


def _real(tensor: Tensor) -> Tensor:
    tensor = host.fetch(tensor)
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.detach().resolve_conj())
    if tensor.dtype not in library.DTYPES:
        tensor = tensor.detach().float()
    if not memory.is_aligned(tensor):
        tensor = host.copy(tensor)
    return tensor.detach().reshape(-1) if tensor.ndim > library.MAX_DIMS else tensor


def _magnitudes(values: host.Array) -> tuple[float, float]:
    largest = float(np.abs(values).max(initial=0))
    return largest, largest * float(np.linalg.norm(values / largest)) if largest else 0.0


def _scan_piece(values: host.Array, other: host.Array | None) -> Summary:
    nans, infinities, zeros = (
        int(x.sum()) for x in (np.isnan(values), np.isinf(values), values == 0)
    )
    found = Summary(values.size, nans, infinities, zeros, *_magnitudes(values[np.isfinite(values)]))
    if other is None:
        return found
    errors = (values - other)[(values != other) & ~(np.isnan(values) & np.isnan(other))]
    largest, norm = _magnitudes(errors) if np.isfinite(errors).all() else (math.inf, math.inf)
    return found._replace(different=errors.size, largest_error=largest, error_norm=norm)


def _scan_without_library(tensor: Tensor, other: Tensor | None) -> Summary:
    def piece(whole: Tensor, start: int) -> host.Array:
        return host.widen(host.raw(whole).flat[start : start + _PIECE], whole.dtype)

    total = Summary()
    with np.errstate(all="ignore"):
        for start in range(0, tensor.numel(), _PIECE):
            beside = None if other is None else piece(other, start)
            total = total.merged(_scan_piece(piece(tensor, start), beside))
    return total


def scan(tensor: Tensor, other: Tensor | None = None) -> Summary:
    """A tensor on another device is copied to the host, because that device may be at fault."""
    tensor, other = _real(tensor), None if other is None else _real(other)
    if library.LOAD_ERROR:
        return _scan_without_library(tensor, other)
    found = library.Summary()
    beside = None if other is None else library.view(other)
    library.call("sg_scan", library.Context(), library.view(tensor), beside, found)
    return Summary(found.count, *(getattr(found, name) for name in Summary._fields[1:]))
