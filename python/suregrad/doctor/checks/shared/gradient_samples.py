"""A few elements of a gradient: enough to tell later whether it was kept, scaled or cleared."""

import itertools
from typing import NamedTuple

import numpy as np
from torch import Tensor

from suregrad.distributed import fsdp
from suregrad.doctor import host
from suregrad.doctor.host import Array
from suregrad.doctor.trace import tape
from suregrad.doctor.trace.inventory import memory_of
from suregrad.doctor.trace.record import Trace
from suregrad.doctor.trace.tape import BackwardPass

_ELEMENTS, _PARAMETERS = 256, 3
NORMS = ("linalg_vector_norm", "_foreach_norm", "norm")  # the operations with which clipping begins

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


def memory(parameter: Tensor) -> object | None:
    """The storage of its gradient."""
    return None if parameter.grad is None else memory_of(host.local(parameter.grad))


def reached(trace: Trace, backward: BackwardPass) -> list[Tensor]:
    """The parameters that a pass adds to, or all of them if the tape does not show which."""
    leaves = dict.fromkeys(map(fsdp.sharded_parameter, tape.leaves_of(backward.entries)))
    trainable = trace.inventory.trainable or list(leaves)
    return [x for x in trainable if x in leaves] or trainable


def of_a_few(parameters: list[Tensor]) -> list[GradientSample]:
    """Of the first and last few that have a gradient. A script treats the others alike."""
    found: dict[Tensor, GradientSample] = {}
    for ordered in (parameters, parameters[::-1]):
        telling = (x for x in map(GradientSample.of, ordered) if x.is_telling)
        found.update((x.parameter, x) for x in itertools.islice(telling, _PARAMETERS))
    return list(found.values())
