"""Recognises parts of a model that a healthy step may leave out, such as an idle expert."""

import inspect
from collections.abc import Callable, Iterator
from typing import NamedTuple

from torch import Tensor, nn

from suregrad.doctor.subject import Subject

_CONTAINERS = nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict


class Branch(NamedTuple):
    """A member of a container that gets no gradient at all, while another member does."""

    container: str
    leads: bool  # no member before it gets one either, as below a cut in a stack of layers

    @property
    def is_named_expert(self) -> bool:
        return "expert" in self.container.lower()


def ancestors(name: str) -> Iterator[str]:
    """The names of the modules that hold this parameter or module, the innermost first."""
    while name:
        name = name.rpartition(".")[0]
        yield name


def _members(container: nn.Module) -> dict[str, list[Tensor]]:
    members: dict[str, list[Tensor]] = {}
    for name, parameter in container.named_parameters():
        if parameter.requires_grad:
            members.setdefault(name.partition(".")[0], []).append(parameter)
    return members


def idle_branches(subject: Subject, is_alive: Callable[[Tensor], bool]) -> dict[Tensor, Branch]:
    """Each parameter of an idle branch, with the innermost such branch."""
    found = {}
    for name, module in subject.modules.items():
        if isinstance(module, _CONTAINERS) or name.rpartition(".")[2] == "experts":
            members = list(_members(module).values())
            alive = [any(map(is_alive, member)) for member in members]
            for place, member in enumerate(members):
                if any(alive) and not alive[place]:
                    found.update(dict.fromkeys(member, Branch(name, not any(alive[:place]))))
    return found


def has_router(subject: Subject, branch: Branch, routers: set[nn.Module]) -> bool:
    """Whether a module beside the container, or just above it, made a choice in forward."""
    near = list(ancestors(branch.container))[:2]
    names = [name for name in map(subject.name_of, routers) if name is not None]
    outside = (name for name in names if not name.startswith(branch.container + "."))
    return any(name in near or name.rpartition(".")[0] in near for name in outside)


def is_optional(subject: Subject, name: str, ran: set[nn.Module]) -> bool:
    """Whether the innermost module around a parameter that did run takes optional inputs."""
    for module in map(subject.modules.get, ancestors(name)):
        if module is not None and module in ran:
            try:
                arguments = inspect.signature(module.forward).parameters.values()
            except (TypeError, ValueError):
                return False
            return any(argument.default is None for argument in arguments)
    return False
