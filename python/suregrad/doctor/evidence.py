"""What is gathered while steps are watched, before anything is concluded from it."""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor, nn

from suregrad.doctor.places import Place, Site
from suregrad.doctor.provenance import NonFinite, Zeros

LOSS, GRADIENTS, WEIGHTS = "the loss", "the gradients", "the weights"
# Why a call was skipped, when it says nothing against the operation.
UNDETERMINED = "its inputs leave its result undetermined"


@dataclass
class Fault:
    """The first call of an operation that disagreed with its reference."""

    site: Site
    description: str
    calls: int = 1
    certain: bool = True  # False where the disagreement may be by design


class Arrival(NamedTuple):
    """A NaN or an infinity where it does harm."""

    origin: NonFinite | None
    reached: str  # LOSS, GRADIENTS or WEIGHTS
    parameters: list[Tensor]


@dataclass
class History:
    """Of one parameter."""

    used_at: Place | None = None
    used_with_grad: bool = False
    had_gradient: bool = False
    had_nonzero_gradient: bool = False
    gradient_size: float = 0.0  # the largest root mean square
    zeros: Zeros | None = None  # why the latest gradient was zero
    ended_at_zero: bool = False  # after the latest backward pass that gave it a gradient
    copied_into: bool = False  # as from a master copy
    moved: bool = False
    share_moved: float = 0.0  # of its elements with a gradient: the most in one step
    unmoved_because: str = ""  # see updates.py
    rate: float | None = None
    dropped_by: Site | None = None  # a custom Function that gave it None


@dataclass
class Evidence:
    faults: dict[str, Fault] = field(default_factory=dict)
    arrival: Arrival | None = None
    histories: dict[Tensor, History] = field(default_factory=dict)
    checked: Counter[str] = field(default_factory=Counter)
    skipped: Counter[tuple[str, str]] = field(default_factory=Counter)  # by operation and reason
    leaves: set[Tensor] = field(default_factory=set)  # every nn.Parameter that a loss depends on
    functions_checked: int = 0
    backward_passes: int = 0
    overflows: int = 0  # steps that a GradScaler skipped, since the last that it let through
    scales_loss: bool = False
    communications: int = 0
    all_shards: bool = False  # the histories cover the other ranks' shards too

    unlabelled: Site | None = None  # the first loss whose labels were all ignored
    saw_labels: bool = False
    dtypes: set[torch.dtype] = field(default_factory=set)
    devices: set[str] = field(default_factory=set)
    fused_attention: bool = False
    random: bool = False
    ran: set[nn.Module] = field(default_factory=set)
    routers: set[nn.Module] = field(default_factory=set)  # modules that chose among things
    detachments: list[tuple[Site, list[Tensor]]] = field(default_factory=list)
    frozen_checkpoint: bool = False  # reentrant, with no input that needs a gradient

    def history(self, parameter: Tensor) -> History:
        return self.histories.setdefault(parameter, History())

    def add_fault(self, site: Site, description: str, certain: bool = True) -> None:
        known = self.faults.get(site.op)
        if known is None or (certain and not known.certain):
            self.faults[site.op] = Fault(site, description, certain=certain)
        else:
            known.calls += 1
            known.site.parameters += site.parameters

    @property
    def has_numeric_error(self) -> bool:
        return self.arrival is not None or any(fault.certain for fault in self.faults.values())
