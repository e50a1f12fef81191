"""What looks like trouble with a parameter, but is part of healthy training.

These rules serve both the review of traced steps and the Monitor.
"""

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
        for index, member in enumerate(members.values()):
            if any(active) and not active[index]:
                branch = IdleBranch(name, "expert" in name.lower(), not any(active[:index]))
                found.update(dict.fromkeys(member, branch))
    return found


def is_routed(branch: IdleBranch | None, trace: Trace) -> bool:
    """Whether the branch is an expert: by its name, or because a module near it made a choice."""
    if branch is None or branch.is_expert:
        return branch is not None
    near = list(ancestors(branch.container))[:2]
    names = [
        name for name in map(trace.inventory.name_of, trace.forward.routers) if name is not None
    ]
    outside = (name for name in names if not name.startswith(branch.container + "."))
    return any(name in near or name.rpartition(".")[0] in near for name in outside)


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
