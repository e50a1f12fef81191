"""What a chunk's computation depends on besides its tensors, kept so that it can be repeated."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from suregrad._core import argument_checks, torch_private


def changed_in_place(tensor: Tensor) -> RuntimeError:
    return RuntimeError(
        f"A tensor of shape {list(tensor.shape)} that the loss read was changed in place before "
        "backward, which reads it again. Change a copy of it instead."
    )


class RandomState:
    """The default generators of the CPU and of some tensors' devices, as they are now.

    A plug-in device may not show its generator. It is left out, as `torch.utils.checkpoint` does.
    """

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._cpu = torch.get_rng_state()
        self._devices = {
            device: getattr(torch, device.type).get_rng_state(device)
            for device in {x.device for x in tensors}
            if hasattr(getattr(torch, device.type, None), "get_rng_state")
        }

    def restore(self) -> None:
        torch.set_rng_state(self._cpu)
        for device, state in self._devices.items():
            getattr(torch, device.type).set_rng_state(state, device)


@contextlib.contextmanager
def keeping_random_state(tensors: Sequence[Tensor]) -> Iterator[None]:
    before = RandomState(tensors)
    try:
        yield
    finally:
        before.restore()


class AutocastState:
    """Autocast on the CPU and on some tensors' devices, as it is now."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        kinds = {"cpu", *(x.device.type for x in tensors)}
        self.dtypes = {kind: argument_checks.active_autocast(kind) for kind in kinds}

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        """Autocast's cache is off, or one chunk's graph could run through another chunk's cast."""
        with contextlib.ExitStack() as stack:
            for kind, dtype in self.dtypes.items():
                if dtype is not None or argument_checks.active_autocast(kind) is not None:
                    on = dtype is not None
                    stack.enter_context(torch.autocast(kind, dtype, on, cache_enabled=False))
            yield


class OwnSavedTensors(torch.autograd.graph.saved_tensors_hooks):
    """Hides a short-lived graph from an activation checkpoint or an offloader around it.

    Attributes:
        dtypes: Those of the tensors that were saved.
    """

    def __init__(self) -> None:
        self.dtypes: set[torch.dtype] = set()
        dtypes = self.dtypes

        def pack(tensor: Tensor) -> tuple[Tensor, int]:
            dtypes.add(tensor.dtype)
            return tensor.detach(), torch_private.version(tensor)

        def unpack(packed: tuple[Tensor, int]) -> Tensor:
            tensor, version = packed  # autograd leaves this check to whoever installs hooks
            if torch_private.version(tensor) != version:
                raise changed_in_place(tensor)
            return tensor

        super().__init__(pack, unpack)


_PLAIN_VALUES = (bool, int, float, str, type(None))
_MOST_COPIED_BYTES = 1 << 20  # A larger tensor is taken for a weight, unless it is a vector.


class _Held(NamedTuple):
    """An attribute or a buffer, and a copy of its contents if it is small enough to be state."""

    table: dict[str, Any]
    name: str
    value: Any
    contents: Tensor | None
    version: int


def _held(table: dict[str, Any], name: str, value: Any) -> _Held | None:
    if isinstance(value, torch.Generator):
        return _Held(table, name, value, value.get_state(), 0)
    if type(value) is Tensor and value.layout == torch.strided and not value.requires_grad:
        is_vector = value.ndim < 2 and value.is_floating_point()  # and not a packed weight
        contents = value.clone() if is_vector or value.nbytes <= _MOST_COPIED_BYTES else None
        return _Held(table, name, value, contents, torch_private.version(value))
    return _Held(table, name, value, None, 0) if isinstance(value, _PLAIN_VALUES) else None


class OwnersState:
    """The numbers, flags, generators and small tensors that some modules or objects hold now.

    Examples are `training`, a counter and the running statistics of batch normalisation.
    """

    def __init__(self, owners: Sequence[Any]) -> None:
        tables = [getattr(x, "__dict__", None) for x in owners]
        tables += [torch_private.buffer_table(x) for x in owners if isinstance(x, torch.nn.Module)]
        distinct = {id(x): x for x in tables if isinstance(x, dict)}.values()
        found = (_held(table, *item) for table in distinct for item in table.items())
        self._held = [x for x in found if x is not None]

    def roll_back(self) -> None:
        for table, name, value, contents, _ in self._held:
            table[name] = value
            if isinstance(value, torch.Generator) and contents is not None:
                value.set_state(contents)
            elif contents is not None and value.is_contiguous() and not value.is_inference():
                value.data.copy_(contents)

    @contextlib.contextmanager
    def on_copies(self) -> Iterator[None]:
        """Meanwhile the owners hold copies of this state, so that their own does not move on."""
        copies = [_copy_of(x) for x in self._held]
        current = [x.table.get(x.name, x.value) for x in self._held]
        try:
            self._assign(copies)
            yield
        finally:
            self._assign(current)

    def _assign(self, values: list[Any]) -> None:
        for held, value in zip(self._held, values, strict=True):
            held.table[held.name] = value


def _copy_of(held: _Held) -> Any:
    value, contents = held.value, held.contents
    if contents is None:
        if isinstance(value, Tensor) and torch_private.version(value) != held.version:
            raise changed_in_place(value)
        return value
    if isinstance(value, torch.Generator):
        return torch.Generator(value.device).set_state(contents)
    return contents.clone()
