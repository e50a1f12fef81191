"""What looks like trouble with a parameter, but is part of healthy training.

These rules serve both the review of traced steps and the Monitor.
"""

import functools
import inspect
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import NamedTuple

from torch import Tensor, nn

from suregrad.doctor.trace.inventory import Inventory, ancestors
from suregrad.doctor.trace.record import Trace

NOT_ROUTED = "no token of this batch was routed to them"
_CONTAINERS = nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict
_NOISE = 1e-5


def above_noise(sizes: dict[Tensor, float]) -> list[Tensor]:
    """The parameters whose gradient should move them.

    One that is far below the largest is only rounding noise, as that of a bias before a norm is.
    """
    floor = _NOISE * max(sizes.values(), default=0.0)
    return [parameter for parameter, size in sizes.items() if size > floor]


def is_most(part: Iterable[Tensor], whole: Iterable[Tensor]) -> bool:
    """By elements. Healthy training may leave a few weights unmoved, but never most of them."""
    return 2 * sum(x.numel() for x in part) > sum(x.numel() for x in whole)


class IdleBranch(NamedTuple):
    """A member of a container, such as a ModuleList, that gets no gradient while another does."""

    container: str  # the container's name
    is_expert: bool  # by that name
    is_leading: bool  # no earlier member gets one either, as below a cut in a stack of layers


def idle_branches(
    inventory: Inventory, has_gradient: Callable[[Tensor], bool]
) -> dict[Tensor, IdleBranch]:
    """Each parameter of an idle branch, with the innermost such branch."""
    found: dict[Tensor, IdleBranch] = {}
    for name, module in inventory.modules.items():
        if not isinstance(module, _CONTAINERS) and name.rpartition(".")[2] != "experts":
            continue
        members = defaultdict(list)
        for path, parameter in module.named_parameters():
            if parameter.requires_grad:
                members[path.partition(".")[0]].append(parameter)
        active = [any(map(has_gradient, member)) for member in members.values()]
        if True not in active:
            continue
        first = active.index(True)
        for index, member in enumerate(members.values()):
            if not active[index]:
                branch = IdleBranch(name, "expert" in name.lower(), index < first)
                found.update(dict.fromkeys(member, branch))
    return found


def routed(idle: dict[Tensor, IdleBranch], trace: Trace) -> set[Tensor]:
    """The idle experts: by their name, or because a module near them made a choice."""
    routers = defaultdict(list)  # by their own name, and by their parent's
    for name in map(trace.inventory.name_of, trace.forward.routers):
        for key in () if name is None else {name, name.rpartition(".")[0]}:
            routers[key].append(name or "")

    @functools.cache
    def has_router(container: str) -> bool:
        near = (name for key in list(ancestors(container))[:2] for name in routers[key])
        return any(not name.startswith(container + ".") for name in near)

    return {x for x, branch in idle.items() if branch.is_expert or has_router(branch.container)}


def is_vector(parameter: Tensor) -> bool:
    return parameter.numel() == max(parameter.shape, default=1)


def lone_biases(inventory: Inventory, zero: Iterable[Tensor]) -> set[Tensor]:
    """Among parameters with a gradient of zero, the biases whose layer's weight is not.

    A bias cancels from a loss that compares two scores, and before a norm or a softmax.
    """
    names = {x: inventory.name_of(x) or "" for x in zero}
    biases = {x for x, name in names.items() if "bias" in name and is_vector(x)}
    dead_layers = {name.rpartition(".")[0] for x, name in names.items() if x not in biases}
    return {x for x in biases if names[x].rpartition(".")[0] not in dead_layers}


def stale_tensors(trace: Trace) -> list[Tensor]:
    """Those that an optimizer holds, although they belong to no model and get no gradient."""
    inventory, gradients = trace.inventory, trace.backward.gradients
    unnamed = (x for x in inventory.optimized if x.requires_grad and inventory.name_of(x) is None)
    return [x for x in unnamed if not gradients[x].present]


def left_out(trace: Trace) -> set[Tensor]:
    """The parameters of whole layers that no optimizer holds, while others train as they should.

    That may be how they are frozen. It is not if an optimizer holds what they have replaced.
    """
    inventory, optimized = trace.inventory, trace.inventory.optimized
    trains = any(trace.backward.gradients[x].nonzero for x in optimized & trace.backward.leaves)
    if not trains or stale_tensors(trace):
        return set()
    held = {layer for name in inventory.names_of(optimized) for layer in ancestors(name)}
    named = inventory.parameters.items()
    return {x for name, x in named if name.rpartition(".")[0] not in held and x not in optimized}


def is_optional(inventory: Inventory, parameter: Tensor, ran: set[nn.Module]) -> bool:
    """Whether only some batches may need the parameter, as with a vision tower.

    That is so if the innermost module around it that did run has an argument that defaults to None.
    """
    for module in map(inventory.modules.get, ancestors(inventory.name_of(parameter) or "")):
        if module is not None and module in ran:
            try:
                arguments = inspect.signature(module.forward).parameters.values()
            except (TypeError, ValueError):
                return False
            return any(argument.default is None for argument in arguments)
    return False


def untrained_models(trace: Trace) -> set[Tensor]:
    """The parameters of models that only run beside the one being trained, such as a teacher."""
    inventory, gradients = trace.inventory, trace.backward.gradients
    optimized, found = inventory.optimized, set[Tensor]()
    if any(x in optimized and gradients[x].nonzero for x in inventory.trainable):
        for model in inventory.models if len(inventory.models) > 1 else ():
            own = [x for x in model.parameters() if x.requires_grad]
            if not any(x in optimized or gradients[x].present for x in own):
                found.update(own)
    return found
