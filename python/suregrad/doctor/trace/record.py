"""`Trace`: the facts about the traced steps that several checks need.

What only one check needs is not kept here. That check gathers it from the events in events.py.
"""

import itertools
from collections.abc import Iterable, Sequence

from torch import Tensor

from suregrad._core import torch_private
from suregrad.doctor.progress import Progress
from suregrad.doctor.trace.backward import BackwardRecord
from suregrad.doctor.trace.forward import ForwardRecord
from suregrad.doctor.trace.inventory import Inventory
from suregrad.doctor.trace.operations import OperationRecord
from suregrad.doctor.trace.optimizer import MOST_OVERFLOWS, OptimizerRecord
from suregrad.doctor.trace.places import Locator, Place, Site, describe_tensors
from suregrad.doctor.trace.provenance import GRADIENTS, Provenance


class Trace:
    def __init__(self, inventory: Inventory, captures: bool = False) -> None:
        self.inventory = inventory
        self.captures = captures  # keep the inputs of each call, so that a reproducer can be saved
        self.locator = Locator()
        self.progress = Progress()  # for checks that take long
        self.failures: dict[str, str] = {}  # the error that ended a listener, by its subject
        self.provenance = Provenance(inventory)
        self.operations = OperationRecord()
        self.forward = ForwardRecord(inventory)
        self.backward = BackwardRecord(self.provenance)
        self.optimizer = OptimizerRecord(self.backward)
        self._order = itertools.count(1)

    def new_site(self, op: str, place: Place, inputs: Sequence[Tensor]) -> Site:
        return Site(next(self._order), op, place, describe_tensors(inputs))

    def read_gradients(self, parameters: Iterable[Tensor]) -> set[Tensor]:
        """Records each one's `.grad`, and returns those whose gradient is nonzero."""
        with torch_private.unobserved():
            nonzero = self.backward.read(parameters)
            self.optimizer.note_gradients(nonzero)
        return nonzero

    def finish(self) -> None:
        """Call this once, after the last step."""
        with torch_private.unobserved():
            self.optimizer.finish()

    @property
    def side_effects(self) -> int:
        """How many collectives and backward passes there have been. Neither can be repeated."""
        return self.operations.collectives + self.backward.passes

    @property
    def has_numeric_error(self) -> bool:
        """A result was wrong, or a NaN or Inf reached the loss, a gradient or a weight."""
        return self.provenance.arrival is not None or self.operations.has_certain_fault

    @property
    def may_be_overflow(self) -> bool:
        """The NaN or Inf is only in gradients, and a GradScaler could still mend that."""
        arrival = self.provenance.arrival
        in_gradients = arrival is not None and arrival.reached == GRADIENTS
        return in_gradients and self.optimizer.overflows < MOST_OVERFLOWS

    @property
    def has_failed(self) -> bool:
        """`has_numeric_error`, for use between micro-batches, before a GradScaler has looked."""
        if self.may_be_overflow and not self.optimizer.stepped_on_non_finite:
            return self.operations.has_certain_fault
        return self.has_numeric_error
