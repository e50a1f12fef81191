"""Takes a snapshot of all that training steps change, in host memory, and puts it back."""

import functools
import gc
import random
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from suregrad._core import torch_private
from suregrad.doctor import host
from suregrad.doctor.replay import interrupts
from suregrad.doctor.replay.reach import Reach
from suregrad.doctor.trace.randomness import RandomState

_COMPRESSED = torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc
_GENERATORS = (
    torch.Generator,
    random.Random,
    np.random.Generator,
    np.random.RandomState,
    np.random.BitGenerator,
)


def _rewinder(generator: Any) -> Callable[[], Any]:
    """A function that gives one of _GENERATORS its present state again."""
    if isinstance(generator, random.SystemRandom):
        return lambda: None  # it has no state
    if isinstance(generator, random.Random):
        return functools.partial(generator.setstate, generator.getstate())
    if isinstance(generator, torch.Generator):
        return functools.partial(generator.set_state, generator.get_state())
    if isinstance(generator, np.random.RandomState):
        return functools.partial(generator.set_state, generator.get_state(legacy=False))
    bits = getattr(generator, "bit_generator", generator)
    return functools.partial(setattr, bits, "state", bits.state)


def live_instances(base: type) -> list[Any]:
    """Every object of this class or a subclass, found through the garbage collector."""
    classes = [base]
    for each in classes:
        classes += each.__subclasses__()
    return [found for found in gc.get_referrers(*classes) if issubclass(type(found), base)]


def _is_leaf(tensor: Tensor) -> bool:
    """Autograd raises when asked about a view whose base has changed, such as FSDP1 leaves."""
    try:
        return tensor.is_leaf
    except RuntimeError:
        return False


class _SavedTensor:
    def __init__(self, tensor: Tensor) -> None:
        self._tensor, self._requires_grad = tensor, tensor.requires_grad
        self._gradient = tensor.grad if _is_leaf(tensor) else None
        self._data, self._values = tensor.data, None
        if host.has_data(tensor):
            self._values = host.copy(tensor)
        elif tensor.layout in (torch.sparse_coo, *_COMPRESSED):
            self._values = tensor.detach().to("cpu", copy=True)
        self._unhooked = [hooks is None for hooks in torch_private.tensor_hooks(tensor)]

    def restore(self) -> None:
        tensor, data = self._tensor, self._data
        if self._values is not None and self._values.layout != torch.strided:
            if tensor.layout in _COMPRESSED:  # their copy_ needs as many elements on both sides
                tensor.resize_as_sparse_(self._values.to(tensor.device))
            tensor.copy_(self._values)
        elif self._values is not None:
            if not torch_private.shares_memory(tensor, data) or tensor.shape != data.shape:
                tensor.data = data
            host.overwrite(tensor, self._values)
        if _is_leaf(tensor):
            if tensor.requires_grad != self._requires_grad:
                tensor.requires_grad_(self._requires_grad)
            if tensor.grad is not self._gradient:
                tensor.grad = self._gradient
        for hooks, unhooked in zip(torch_private.tensor_hooks(tensor), self._unhooked, strict=True):
            if hooks and unhooked:
                hooks.clear()


def _mirrors_hidden_state(module: nn.Module) -> bool:
    """DDP's and FSDP1's attributes must not be restored: they match state that we cannot reach."""
    return (
        isinstance(module, nn.parallel.DistributedDataParallel)
        or type(module).__name__ == "FullyShardedDataParallel"
    )


class Snapshot:
    """Restores in place, refilling containers and overwriting tensors, so references stay valid."""

    def __init__(self, model: nn.Module) -> None:
        self._seen: dict[int, Any] = {}
        self._containers: list[tuple[Any, Any]] = []
        self._tensors: list[_SavedTensor] = []
        self._generators: list[Callable[[], Any]] = []  # each rewinds one
        with torch_private.unobserved():
            self._random_state = RandomState(tensor.device for tensor in model.parameters())
        for module in model.modules():
            if not _mirrors_hidden_state(module):
                self.add(vars(module))
        for scaler in live_instances(torch.amp.GradScaler):
            self.add(vars(scaler))
        for average in live_instances(torch.optim.swa_utils.AveragedModel):
            self.add([*average.parameters(), *average.buffers()])

    def add_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        """Saves it with its learning-rate schedulers, which the steps would otherwise advance."""
        if id(vars(optimizer)) in self._seen:
            return
        self.add(vars(optimizer))
        for scheduler in live_instances(torch.optim.lr_scheduler.LRScheduler):
            if getattr(scheduler, "optimizer", None) is optimizer:
                self.add(vars(scheduler))

    def add(self, value: Any) -> None:
        """Saves tensors, generators and nested containers of them, unless it has saved them."""
        with torch_private.unobserved():
            self._add(value)

    def add_generators(self, roots: Iterable[Any]) -> None:
        """Saves the random generators that these functions and objects can reach."""
        self.add([x for x in Reach(roots) if issubclass(type(x), _GENERATORS)])

    def add_buffers(self, module: nn.Module) -> None:
        """Saves those of a module that the step calls beside the model, such as a teacher."""
        for buffer in module.buffers(recurse=False):
            if not isinstance(buffer, nn.parameter.UninitializedBuffer):
                self.add(buffer)

    def add_shallow(self, container: Any) -> None:
        """Saves which objects a container holds, but not what is inside them."""
        self._containers.append((container, _contents(container)))

    def _add(self, value: Any) -> None:
        kinds = Tensor, *_GENERATORS, dict, list, set, deque, tuple
        if not isinstance(value, kinds) or id(value) in self._seen:
            return
        self._seen[id(value)] = value
        parts: list[Any] = []
        if isinstance(value, _GENERATORS):
            self._generators.append(_rewinder(value))
        elif isinstance(value, Tensor):
            self._tensors.append(_SavedTensor(value))
            inner = value.__tensor_flatten__()[0] if hasattr(value, "__tensor_flatten__") else ()
            parts = [getattr(value, name) for name in inner]
            parts += [value.grad if _is_leaf(value) else None, *torch_private.tensor_hooks(value)]
        else:
            parts = list(value.values() if isinstance(value, dict) else value)
            if not isinstance(value, tuple):
                self._containers.append((value, _contents(value)))
        for part in parts:
            self._add(part)

    def restore(self) -> None:
        """A Ctrl-C that comes meanwhile is raised once everything is back."""
        interrupts.complete(self._restore)

    def _restore(self) -> None:
        # An autocast block around the caller would go on using its casts of the trained weights.
        torch.clear_autocast_cache()
        with torch_private.unobserved():
            for container, contents in self._containers:
                if list(map(id, _contents(container))) != list(map(id, contents)):
                    _refill(container, contents)
            for saved in self._tensors:
                saved.restore()
            for rewind in self._generators:
                rewind()
            self._random_state.restore()


def _contents(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def _refill(container: Any, contents: list[Any]) -> None:
    container.clear()
    if isinstance(container, dict):
        half = len(contents) // 2
        for key, value in zip(contents[:half], contents[half:], strict=True):
            container[key] = value
    elif isinstance(container, set):
        container.update(contents)
    else:
        container.extend(contents)
