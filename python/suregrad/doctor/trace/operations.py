"""What is recorded about the operations of the traced steps."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from suregrad.doctor.reference.operations import Description
from suregrad.doctor.trace.places import Site


@dataclass
class Fault:
    """An operation or custom Function that a check has found to give a wrong result."""

    site: Site  # its first wrong call
    description: str  # completes "The operation ..."
    fix: str
    certain: bool  # False if it may be meant, as in a gradient reversal layer
    calls: int = 1  # how many were wrong


class OperationRecord:
    def __init__(self) -> None:
        self.names: set[str] = set()  # as in Description.name, such as "add"
        self.dtypes: set[torch.dtype] = set()
        self.devices: set[str] = set()
        self.collectives = 0  # calls that communicated with other ranks
        self.verified: Counter[str] = Counter()  # calls that were compared with a reference, by op
        self.faults: dict[str, Fault] = {}  # by Site.op
        self.skipped: Counter[tuple[str, str]] = Counter()  # unverified calls, by op and reason
        self.imprecise: set[Tensor] = set()  # parameters whose gradient a 16-bit sum has spoiled
        # Custom Functions whose backward may differ from their forward's slope on purpose.
        self.surrogates: set[str] = set()

    def note(self, about: Description, inputs: Sequence[Tensor]) -> None:
        self.names.add(about.name)
        self.collectives += about.communicates
        for tensor in inputs:
            self.dtypes.add(tensor.dtype)
            self.devices.add(tensor.device.type)

    def add_fault(self, site: Site, description: str, fix: str, certain: bool = True) -> None:
        known = self.faults.get(site.op)
        if known is None or (certain and not known.certain):
            self.faults[site.op] = Fault(site, description, fix, certain)
        else:
            known.calls += 1
            known.site.parameters += site.parameters

    @property
    def has_certain_fault(self) -> bool:
        return any(fault.certain for fault in self.faults.values())
