"""Where an operation runs: its phase, its module and the line that called it.

Modules are read from the Python stack, so the model needs no hooks. An operation in backward has
the place of the forward operation that made its autograd node.
"""

import functools
import linecache
import os
import sys
import sysconfig
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from suregrad import torch_private
from suregrad.distributed import fsdp

FORWARD, BACKWARD, OPTIMIZER = "forward", "backward", "optimizer"
_HIDDEN, _LIBRARY, _OWN, _MODULE_CALL, _COMPILED_CALL = range(5)
_HIDDEN_FOLDERS = tuple(
    folder + os.sep
    for folder in (os.path.dirname(torch.__file__), os.path.dirname(torch_private.__file__))
)
_MOST_TENSORS = 6
LIBRARY_FUNCTION = "GeneratedBackwardFor_"  # how torch.library names its Functions

Line = tuple[str, int]


class Place(NamedTuple):
    phase: str
    modules: tuple[nn.Module, ...] = ()  # the innermost first
    lines: tuple[Line, ...] = ()  # the innermost outside torch, then the user's own
    function: str | None = None  # the custom Function that is running


@dataclass(eq=False)
class Site:
    """One call of an operation."""

    order: int
    op: str
    place: Place
    inputs: list[str]
    parameters: list[Tensor] = field(default_factory=list)
    capture: Any = None  # what a reproducer needs


@functools.cache
def _role(code: CodeType) -> int:
    name = code.co_filename
    if code is torch_private.MODULE_CALL:
        return _MODULE_CALL
    if torch_private.is_compiled_call(code):
        return _COMPILED_CALL
    installed = "site-packages" in name or "dist-packages" in name
    standard = not installed and name.startswith((sysconfig.get_path("stdlib"), "<frozen"))
    if standard or name.startswith(_HIDDEN_FOLDERS):
        return _HIDDEN
    return _LIBRARY if installed else _OWN


def is_foreign(function: type | None) -> bool:
    """Whether this is a custom Function, and not part of torch's or suregrad's machinery."""
    if function is None:
        return False
    if function.__name__.startswith(LIBRARY_FUNCTION):
        return not function.__name__.startswith(f"{LIBRARY_FUNCTION}suregrad_")
    return not function.__module__.startswith(("torch.", "suregrad."))


def source_text(line: Line) -> str:
    return linecache.getline(*line).strip()


def describe_lines(place: Place) -> list[str]:
    return [
        f"{path}:{number}: {source_text((path, number))}".rstrip(": ")
        for path, number in place.lines
    ]


def describe_tensors(tensors: Sequence[Tensor]) -> list[str]:
    def describe(tensor: Tensor) -> str:
        dtype = str(tensor.dtype).removeprefix("torch.")
        if tensor.is_nested or tensor.layout != torch.strided:
            return f"{dtype}, {tensor.layout}, on {tensor.device}"
        return f"{dtype} {list(tensor.shape)}, strides {list(tensor.stride())}, on {tensor.device}"

    more = [f"and {len(tensors) - _MOST_TENSORS} more"] if len(tensors) > _MOST_TENSORS else []
    return [*map(describe, tensors[:_MOST_TENSORS]), *more]


def nodes_from(starts: Sequence[Any]) -> Iterator[Any]:
    """Every autograd node that gradients reach from these."""
    waiting = [node for node in starts if node is not None]
    seen = set(waiting)
    while waiting:
        node = waiting.pop()
        yield node
        for following, _ in node.next_functions:
            if following is not None and following not in seen:
                seen.add(following)
                waiting.append(following)


def leaves_from(starts: Sequence[Any]) -> list[Tensor]:
    return [fsdp.sharded_twin(x.variable) for x in nodes_from(starts) if hasattr(x, "variable")]


class Locator:
    def __init__(self) -> None:
        self.optimizing = False  # from the end of a backward pass to the next forward
        self.saw_compiled_call = False
        self.functions: list[tuple[str, tuple[nn.Module, ...]]] = []  # whose forward is running
        self._made: dict[int, Place] = {}
        # Checkpointing makes nodes during a backward pass, maybe on a thread with its own numbers.
        self._remade: dict[int, tuple[int, Place]] = {}

    def _stack(self) -> tuple[tuple[nn.Module, ...], tuple[Line, ...]]:
        modules: list[nn.Module] = []
        lines: list[Line] = []
        found_own = False
        frame: FrameType | None = sys._getframe(2)
        while frame is not None:
            role = _role(frame.f_code)
            if role == _MODULE_CALL:
                modules.append(frame.f_locals["self"])
            elif role == _COMPILED_CALL:
                self.saw_compiled_call = True
            elif role != _HIDDEN and not found_own and (role == _OWN or not lines):
                lines.append((frame.f_code.co_filename, frame.f_lineno))
                found_own = role == _OWN
            frame = frame.f_back
        return tuple(modules), tuple(lines)

    def place_of(self, node: Any) -> Place:
        number, task = torch_private.node_number(node), torch_private.backward_task()
        remade = self._remade.get(number)
        made = remade[1] if remade and remade[0] != task else self._made.get(number, Place(FORWARD))
        function = node.name() if is_foreign(torch_private.function_of(node)) else None
        return made._replace(phase=BACKWARD, function=function)

    def here(self) -> Place:
        modules, lines = self._stack()
        task, recording = torch_private.backward_task(), torch.is_grad_enabled()
        innermost = self.functions[-1] if self.functions else None
        function = innermost[0] if innermost and len(innermost[1]) == len(modules) else None
        if task >= 0:
            node = torch_private.running_node()
            if node is not None and not (recording and modules) and not innermost:
                return self.place_of(node)
            place = Place(BACKWARD, modules, lines, function)
            self._remade.setdefault(torch_private.latest_node_number(), (task, place))
            return place
        if modules:
            self.optimizing = False
        if self.optimizing and not recording:
            return Place(OPTIMIZER, modules, lines)
        place = Place(FORWARD, modules, lines, function)
        self._made.setdefault(torch_private.latest_node_number(), place)
        self._remade.clear()
        return place
