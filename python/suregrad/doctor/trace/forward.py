"""What is recorded about forward passes: which modules ran, and which parameters they used."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from suregrad.distributed import fsdp
from suregrad.doctor.trace.inventory import Inventory
from suregrad.doctor.trace.places import Place

# The operations with which a mixture of experts chooses its experts.
_ROUTING = ("topk", "argmax", "argmin", "max", "sort", "multinomial", "nonzero")


class ForwardRecord:
    def __init__(self, inventory: Inventory) -> None:
        self._inventory = inventory
        self.modules: set[nn.Module] = set()
        self.routers: set[nn.Module] = set()  # those that called a routing operation
        self.first_use: dict[Tensor, Place] = {}  # of each trainable parameter, in any model
        self.used_with_grad: set[Tensor] = set()  # at least once outside torch.no_grad()

    def note(self, name: str, inputs: Sequence[Tensor], place: Place) -> None:
        """Takes in one operation of a forward pass."""
        self.modules.update(place.modules)
        if name in _ROUTING:
            self.routers.update(place.modules[:1])
        for tensor in inputs:
            if tensor.requires_grad and (
                isinstance(tensor, nn.Parameter) or self._inventory.name_of(tensor) is not None
            ):
                parameter = fsdp.sharded_parameter(tensor)
                self.first_use.setdefault(parameter, place)
                # A custom Function's forward always runs with gradients off.
                if torch.is_grad_enabled() or place.function is not None:
                    self.used_with_grad.add(parameter)
