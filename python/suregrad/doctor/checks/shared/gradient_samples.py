"""A few elements of a gradient: enough to tell later whether it was kept, scaled or cleared."""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from suregrad.doctor import host
from suregrad.doctor.host import Array

_ELEMENTS = 256

# What to say, and the fix.
NEVER_ZEROED = (
    "The gradients are not zeroed between optimizer steps, so each step also applies all the "
    "earlier gradients again.",
    "Call optimizer.zero_grad() once for each optimizer.step().",
)
DISCARDED = (
    "A backward pass's gradients are zeroed before any optimizer step has used them, so only the "
    "last micro-batch counts.",
    "Move zero_grad() out of the accumulation loop, to just after optimizer.step().",
)


class GradientSample(NamedTuple):
    parameter: Tensor
    values: Array | None  # None if there was no dense gradient

    @classmethod
    def of(cls, parameter: Tensor) -> "GradientSample":
        gradient = parameter.grad
        if (
            gradient is None
            or gradient.is_sparse
            or not host.is_readable(local := host.local(gradient))
        ):
            return cls(parameter, None)
        return cls(parameter, host.take(local, host.spread(local.numel(), _ELEMENTS)))

    @property
    def is_telling(self) -> bool:
        """Whether it is finite, and not all zeros."""
        return self.values is not None and bool(
            np.isfinite(self.values).all() and self.values.any()
        )

    def factor_since(self) -> float | None:
        """What the gradient has been multiplied by, so 0 if cleared. None for any other change."""
        before, now = self.values, GradientSample.of(self.parameter).values
        assert before is not None
        if now is None or now.shape != before.shape or not now.any():
            return 0.0
        if np.array_equal(now, before):
            return 1.0
        factor = float(now @ before / (before @ before))
        return (
            factor if np.linalg.norm(now - factor * before) <= 0.02 * np.linalg.norm(now) else None
        )
