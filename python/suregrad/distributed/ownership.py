"""Keeps the weights that a module's forward has used readable after that forward.

By then an engine may have freed them. Each engine has its own answer:

- FSDP2 is told to keep them gathered until backward. With gradients off they are copied.
- FSDP1 keeps its root's weights gathered until backward. Any other unit's are copied.
- ZeRO-3 empties the parameter, but a view of it keeps the gathered values.

Only a read after backward, under FSDP, needs a collective.
"""

import contextlib
from collections.abc import Container, Iterator, Sequence

import torch
from torch import Tensor, nn

from suregrad.distributed import deepspeed, fsdp, fsdp1, world


def _is_computed(weight: Tensor) -> bool:
    """Whether forward has made the weight, in memory that no engine owns."""
    return weight.grad_fn is not None and not weight._is_view()


class Ownership:
    """Create it during the forward of `owner`, which holds the weights or computes them."""

    def __init__(self, owner: nn.Module, weights: Sequence[Tensor]) -> None:
        self.weights = list(weights)  # to use in their place, within `gathered`
        self._parameters = [*weights, *owner.parameters()]  # what an optimizer's step would update
        self._fsdp1_shards: list[Tensor] = []
        self._fsdp_units: list[fsdp.Unit] = []
        self._fsdp1_units: list[fsdp1.Unit] = []
        if not world.is_distributed():
            return
        if units := fsdp.owners_of(owner.modules()):
            self._under_fsdp(units)
        elif fsdp1.manages(owner):
            running = fsdp1.running_units()
            self.weights = [self._under_fsdp1(owner, each, running) for each in weights]
        else:
            self.weights = [x.view_as(x) if deepspeed.is_partitioned(x) else x for x in weights]

    def _under_fsdp(self, units: list[fsdp.Unit]) -> None:
        for unit in units:
            unit.keep_gathered()
        self._parameters += [fsdp.sharded_parameter(each) for each in self._parameters]
        if torch.is_grad_enabled() or not any(unit.frees_after_forward for unit in units):
            self._fsdp_units = units
        else:
            # Gathering the weights again would take every rank, but in an evaluation a single
            # rank may read the logits.
            self.weights = [each.clone() for each in self.weights]

    def _under_fsdp1(self, owner: nn.Module, weight: Tensor, running: list[fsdp1.Unit]) -> Tensor:
        unit = next((each for each in running if each.holds(weight)), None)
        if unit is None:  # as under `summon_full_params`
            return weight if _is_computed(weight) else weight.clone()
        self._fsdp1_shards += unit.shards_of(owner)
        if unit.frees_after_forward:
            return weight.clone()
        self._fsdp1_units.append(unit)
        return weight

    def is_updated_by(self, held: Container[int], step: deepspeed.Step | None) -> bool:
        """Whether an optimizer's step has changed the weights. `held` has its parameters' ids."""
        if any(id(x) in held and x.grad is not None for x in self._parameters):
            return True
        # All ranks must agree, and here a rank that has no part of a weight has no gradient for it.
        if any(id(x) in held and x.requires_grad for x in self._fsdp1_shards):
            return True
        return step is not None and any(id(x) in step.trained for x in self._parameters)

    @contextlib.contextmanager
    def gathered(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for unit in self._fsdp_units:
                stack.enter_context(unit.gathered(until_backward=False))
            for wrapper in self._fsdp1_units:
                stack.enter_context(wrapper.gathered())
            yield


def release(owner: nn.Module) -> None:
    """Undoes what an `Ownership` has asked of the engine."""
    for unit in fsdp.owners_of(owner.modules()):
        unit.keep_gathered(False)
