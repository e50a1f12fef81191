"""The models, parameters and optimizers that the doctor looks at, and their names."""

from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from suregrad._core import torch_private
from suregrad.distributed import fsdp
from suregrad.doctor import host

Group = dict[str, Any]  # one of an optimizer's param_groups


def memory_of(tensor: Tensor) -> object:
    """The storage that all views of the tensor share, or the tensor if its device has none."""
    try:
        return tensor.untyped_storage()
    except (RuntimeError, NotImplementedError):
        return tensor


def unwrapped(optimizer: Any) -> Optimizer:
    """The optimizer inside wrappers such as accelerate's."""
    while isinstance(getattr(optimizer, "optimizer", None), Optimizer):
        optimizer = optimizer.optimizer
    if not isinstance(optimizer, Optimizer):
        raise TypeError(
            f"optimizer is a {type(optimizer).__name__}, but must be a torch.optim.Optimizer."
        )
    return optimizer


def groups_of(optimizer: Optimizer) -> dict[Tensor, Group]:
    """Each parameter that the optimizer holds, with its group."""
    return {each: group for group in optimizer.param_groups for each in group["params"]}


class Inventory:
    def __init__(self, model: nn.Module | None = None, optimizers: Iterable[Any] = ()) -> None:
        self.models: list[nn.Module] = []
        self.modules: dict[str, nn.Module] = {}
        self.parameters: dict[str, Tensor] = {}
        self.optimizers: list[Optimizer] = []
        self._names: dict[int, str] = {}  # by the id of a module or parameter
        self._places: dict[int, int] = {}  # in `parameters`, by the id of a parameter
        self._by_memory: Any = WeakIdKeyDictionary()
        if model is not None:
            self.add_model(model)
        for optimizer in optimizers:
            self.add_optimizer(unwrapped(optimizer))

    def add_model(self, model: nn.Module, prefix: str = "") -> None:
        self.models.append(model)
        for name, module in model.named_modules(prefix=prefix):
            if self._names.setdefault(id(module), name) == name:
                self.modules[name] = module
        for name, parameter in model.named_parameters(prefix=prefix):
            self._add_parameter(name, fsdp.sharded_parameter(parameter))

    def _add_parameter(self, name: str, parameter: Tensor) -> None:
        if self._names.setdefault(id(parameter), name) == name:
            self.parameters[name] = parameter
            self._places.setdefault(id(parameter), len(self._places))
            with torch_private.unobserved():
                self._by_memory[memory_of(host.local(parameter))] = parameter

    def add_unnamed(self, tensor: Tensor) -> None:
        """Adds a tensor that is trained beside the model, such as a temperature."""
        if self.name_of(tensor) is None:
            self._add_parameter(f"tensor{len(self.parameters)}", tensor)

    def add_optimizer(self, optimizer: Optimizer) -> None:
        if optimizer not in self.optimizers:
            self.optimizers.append(optimizer)

    @property
    def trainable(self) -> list[Tensor]:
        return [parameter for parameter in self.parameters.values() if parameter.requires_grad]

    @property
    def optimized(self) -> set[Tensor]:
        """Every tensor that an optimizer holds."""
        return {each for optimizer in self.optimizers for each in groups_of(optimizer)}

    def name_of(self, part: nn.Module | Tensor | None) -> str | None:
        return self._names.get(id(part))

    def first_name(self, modules: Iterable[nn.Module]) -> str | None:
        """The name of the first of these modules that belongs to a model."""
        return next((name for name in map(self.name_of, modules) if name is not None), None)

    def names_of(self, parameters: Iterable[Tensor]) -> list[str]:
        """Their names, in the order of `named_parameters()`."""
        known = filter(self._places.__contains__, set(map(id, parameters)))
        return [self._names[each] for each in sorted(known, key=self._places.__getitem__)]

    def parameter_behind(self, tensor: Tensor) -> Tensor | None:
        """The parameter that the tensor is, or is a view of."""
        return tensor if id(tensor) in self._names else self._by_memory.get(memory_of(tensor))

    def parameters_using(self, tensors: Iterable[Tensor]) -> list[Tensor]:
        """The parameters whose weights, gradients or optimizer state are among the tensors."""
        memories = {id(memory): memory for memory in map(memory_of, tensors)}

        def uses_one(parameter: Tensor) -> bool:
            states = [optimizer.state.get(parameter, {}) for optimizer in self.optimizers]
            parts = [parameter, parameter.grad, *(x for state in states for x in state.values())]
            own = [memory_of(host.local(part)) for part in parts if isinstance(part, Tensor)]
            return any(id(memory) in memories for memory in own)

        return list(filter(uses_one, self.trainable))


def ancestors(name: str) -> Iterator[str]:
    """The names of the modules that hold this parameter or module, the innermost first."""
    while name:
        name = name.rpartition(".")[0]
        yield name
