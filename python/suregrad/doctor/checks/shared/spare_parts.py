"""Parts of a model that sound training leaves without a gradient."""

import functools
from collections.abc import Callable, Iterable

from torch import Size, Tensor, nn

from suregrad.doctor.trace.inventory import Inventory, ancestors

_STACKS = nn.ModuleList, nn.ModuleDict, nn.Sequential
_Structure = tuple[type, tuple[tuple[str, Size], ...]]  # a class, and its parameters by name


def _parent(name: str) -> str:
    return name.rpartition(".")[0]


def _structure(module: nn.Module) -> _Structure:
    return type(module), tuple((name, x.shape) for name, x in module.named_parameters())


class SpareParts:
    """`order` lists parameters as forward uses them, or else as the model declares them."""

    def __init__(
        self, inventory: Inventory, has_gradient: Callable[[Tensor], bool], order: Iterable[Tensor]
    ) -> None:
        self._inventory = inventory
        self._places = {parameter: place for place, parameter in enumerate(order)}
        # By the name of a module, the place of the last parameter in it that gets a gradient.
        self._last: dict[str, int] = {}
        for parameter in filter(has_gradient, inventory.parameters.values()):
            for name in self._around(parameter):
                self._last[name] = max(self._last.get(name, -1), self._places.get(parameter, -1))
        self._is_template: dict[str, bool] = {}

    def _around(self, parameter: Tensor) -> list[str]:
        return list(ancestors(self._inventory.name_of(parameter) or ""))

    def part_of(self, parameter: Tensor) -> str | None:
        """The outermost module around it that gets no gradient, inside one that does."""
        around = [x for x in self._around(parameter) if x not in self._last]
        return around[-1] if around and _parent(around[-1]) in self._last else None

    def is_last(self, parameter: Tensor) -> bool:
        """Whether nothing that learns follows its part, inside the module around that part."""
        part = self.part_of(parameter)
        return part is not None and self._places.get(parameter, -1) > self._last[_parent(part)]

    def is_pooler(self, parameter: Tensor) -> bool:
        """Encoders such as BERT carry one, which only some of their tasks use."""
        return "pooler" in (self.part_of(parameter) or "").rpartition(".")[2].lower()

    def is_beside_used_parts(self, parameter: Tensor, ran: set[nn.Module]) -> bool:
        """Whether it belongs to a submodule that is never called, but whose other parts are."""
        holder = self._inventory.modules.get(name := _parent(self.part_of(parameter) or ""))
        return bool(name) and holder not in ran and self.is_last(parameter)

    @functools.cached_property
    def _copies(self) -> set[tuple[str, _Structure]]:
        """The structure of the like layers in each stack that learns, with each module above."""
        found: set[tuple[str, _Structure]] = set()
        for name, stack in self._inventory.modules.items():
            is_stack = isinstance(stack, _STACKS) and name in self._last
            if is_stack and len(structures := set(map(_structure, stack.children()))) == 1:
                found.update((x, y) for x in ancestors(name) for y in structures)
        return found

    def is_template(self, parameter: Tensor) -> bool:
        """Whether it belongs to a layer that is kept beside a stack of its copies."""
        part = self.part_of(parameter)
        if part is None or part not in self._inventory.modules:
            return False
        if part not in self._is_template:
            structure = _structure(self._inventory.modules[part])
            self._is_template[part] = (_parent(part), structure) in self._copies
        return self._is_template[part]
