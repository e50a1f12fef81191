"""The modules and optimizers under examination, and the names of their parts."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from suregrad import torch_private
from suregrad.distributed import fsdp
from suregrad.doctor import host


def memory_of(tensor: Tensor) -> object:
    """An object that all views of the tensor share, on devices that show their storage."""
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


def check_model(model: Any) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}, but must be a torch.nn.Module.")
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if isinstance(tensor, (nn.UninitializedParameter, nn.UninitializedBuffer)):
            raise ValueError(f"{name} is not initialised yet. Run the model once first.")


def check_count(name: str, value: Any) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or value < 1:
        raise ValueError(f"{name} is {value!r}, but must be a whole number, 1 or more.")


def grouped(optimizer: Optimizer) -> list[tuple[dict[str, Any], Tensor]]:
    return [(group, each) for group in optimizer.param_groups for each in group["params"]]


class Subject:
    def __init__(self, model: nn.Module | None = None, optimizers: Iterable[Any] = ()) -> None:
        self.models: list[nn.Module] = []
        self.modules: dict[str, nn.Module] = {}
        self.parameters: dict[str, Tensor] = {}
        self.optimizers: list[Optimizer] = []
        self._names: dict[int, str] = {}
        self._owners: Any = WeakIdKeyDictionary()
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
            self._add_parameter(name, fsdp.sharded_twin(parameter))

    def _add_parameter(self, name: str, parameter: Tensor) -> None:
        if self._names.setdefault(id(parameter), name) == name:
            self.parameters[name] = parameter
            with torch_private.unobserved():
                self._owners[memory_of(host.local(parameter))] = parameter

    def add_unnamed(self, tensor: Tensor) -> None:
        """For a tensor that is trained beside the model, such as a temperature."""
        if self.name_of(tensor) is None:
            self._add_parameter(f"tensor{len(self.parameters)}", tensor)

    def add_optimizer(self, optimizer: Optimizer) -> None:
        if optimizer not in self.optimizers:
            self.optimizers.append(optimizer)

    @property
    def trainable(self) -> list[Tensor]:
        return [parameter for parameter in self.parameters.values() if parameter.requires_grad]

    def name_of(self, part: nn.Module | Tensor | None) -> str | None:
        return self._names.get(id(part))

    def first_name(self, modules: Iterable[nn.Module]) -> str | None:
        """Of the first of them that is part of a model."""
        return next((name for name in map(self.name_of, modules) if name is not None), None)

    def names_of(self, parameters: Iterable[Tensor]) -> list[str]:
        """In the model's order."""
        wanted = set(map(id, parameters))
        return [name for name, parameter in self.parameters.items() if id(parameter) in wanted]

    def parameter_behind(self, tensor: Tensor) -> Tensor | None:
        """The parameter that the tensor is, or is a view of."""
        return tensor if id(tensor) in self._names else self._owners.get(memory_of(tensor))

    def parameters_served_by(self, tensors: Iterable[Tensor]) -> list[Tensor]:
        """Those whose weights, gradients or optimizer state are among the tensors."""
        memories = [memory_of(tensor) for tensor in tensors]

        def is_served(parameter: Tensor) -> bool:
            states = [optimizer.state.get(parameter, {}) for optimizer in self.optimizers]
            parts = [parameter, parameter.grad, *(x for state in states for x in state.values())]
            own = [memory_of(host.local(part)) for part in parts if isinstance(part, Tensor)]
            return any(a is b for a in own for b in memories)

        return list(filter(is_served, self.trainable))


def owner_of(names: list[str]) -> str | None:
    """The innermost module that holds all these parameters."""
    paths = [name.split(".")[:-1] for name in names]
    if not paths:
        return None
    shared = next(
        (depth for depth, parts in enumerate(zip(*paths, strict=False)) if len(set(parts)) > 1),
        min(map(len, paths)),
    )
    return ".".join(paths[0][:shared])
