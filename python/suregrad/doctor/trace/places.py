"""Where an operation runs: its phase, its module and the line that called it.

Modules are read from the Python stack, so the model needs no hooks. An operation in backward has
the place of the forward operation that made its autograd node.
"""

import contextlib
import functools
import linecache
import os
import sys
import sysconfig
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from suregrad._core import torch_private
from suregrad.distributed import fsdp
from suregrad.doctor.report import BACKWARD, FORWARD, OPTIMIZER

# What a stack frame can be: code of torch, suregrad or Python itself, which a report leaves out;
# another installed package; the user's own code; a module's call; torch.compile's wrapper; or a
# function of torch.nn.functional.
_HIDDEN, _LIBRARY, _OWN, _MODULE_CALL, _COMPILED_CALL, _FUNCTIONAL = range(6)
_HIDDEN_FOLDERS = tuple(
    folder + os.sep for folder in (os.path.dirname(torch.__file__), str(Path(__file__).parents[2]))
)
_MOST_TENSORS = 6
_MODE = "__torch_dispatch__"  # the method of a dispatch mode
_LIBRARY_FUNCTION = "GeneratedBackwardFor_"  # how torch.library names its Functions

Line = tuple[str, int]  # a file's path and a line number


class Place(NamedTuple):
    phase: str
    modules: tuple[nn.Module, ...] = ()  # the innermost first
    lines: tuple[Line, ...] = ()  # the innermost line outside torch, then the user's own line
    function: str | None = None  # the custom Function that is running
    torch_function: str = ""  # of torch.nn.functional, such as "kl_div", or "clip_grad_norm_"


@dataclass(eq=False)
class Site:
    """One call of an operation or custom Function, as a finding names it."""

    order: int  # a later call has a higher number
    op: str
    place: Place
    inputs: list[str]  # a description of each tensor
    parameters: list[Tensor] = field(default_factory=list)  # those that a fault here affects
    capture: Any = None  # a reproducer.Capture, if the trace keeps them

    @property
    def described(self) -> str:
        """The operation, and the custom Function around it, to begin a sentence with."""
        function = self.place.function
        return f"{self.op}, inside {function}," if function and function != self.op else self.op


@functools.cache
def _role(code: CodeType) -> int:
    name = code.co_filename
    if code is torch_private.MODULE_CALL:
        return _MODULE_CALL
    if torch_private.is_compiled_call(code):
        return _COMPILED_CALL
    clips = code.co_name == "clip_grad_norm_" and name.startswith(_HIDDEN_FOLDERS)
    if clips or name == nn.functional.__file__:
        return _FUNCTIONAL
    installed = "site-packages" in name or "dist-packages" in name
    standard = not installed and name.startswith((sysconfig.get_path("stdlib"), "<frozen"))
    if standard or name.startswith(_HIDDEN_FOLDERS):
        return _HIDDEN
    return _LIBRARY if installed else _OWN


def is_from_library(function: type) -> bool:
    """Whether torch.library has made this Function, around an operator that is dispatched."""
    return function.__name__.startswith(_LIBRARY_FUNCTION)


def is_custom(function: type | None) -> bool:
    """Whether this autograd Function is defined outside torch and suregrad."""
    if function is None:
        return False
    if is_from_library(function):
        return not function.__name__.startswith(f"{_LIBRARY_FUNCTION}suregrad_")
    return not function.__module__.startswith(("torch.", "suregrad."))


def model_caller() -> Place:
    """The line that called the outermost running module, and the user's own line that led there."""
    lines: list[Line] = []
    found_own = False
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if (role := _role(frame.f_code)) == _MODULE_CALL:
            lines, found_own = [], False
        elif not found_own and (role == _OWN or (role == _LIBRARY and not lines)):
            lines.append((frame.f_code.co_filename, frame.f_lineno))
            found_own = role == _OWN
        frame = frame.f_back
    return Place(FORWARD, lines=tuple(lines))


def users_line(since: FrameType) -> Line | None:
    """The innermost running line outside torch and suregrad, if it was called from that frame."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame is not since:
        if _role(frame.f_code) in (_OWN, _LIBRARY) and frame.f_code.co_name != _MODE:
            return frame.f_code.co_filename, frame.f_lineno
        frame = frame.f_back
    return None


def running_hook() -> Place | None:
    """During a backward pass: the user's hook that autograd has called, if it has called one."""
    lines: list[Line] = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code is not torch_private.ENGINE_CALL:
        is_users = _role(frame.f_code) in (_OWN, _LIBRARY)
        is_mode = is_users and frame.f_code.co_name == _MODE
        is_recomputing = frame.f_globals.get("__name__") == "torch.utils.checkpoint"
        if is_mode or is_recomputing or frame.f_code is torch_private.FUNCTION_BACKWARD:
            return None
        lines += [(frame.f_code.co_filename, frame.f_lineno)] * is_users
        frame = frame.f_back
    return Place(BACKWARD, lines=(lines[-1],)) if lines else None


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
    """Every autograd node that gradients reach from these nodes."""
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
    return [
        fsdp.sharded_parameter(x.variable) for x in nodes_from(starts) if hasattr(x, "variable")
    ]


class _RunningFunction(NamedTuple):
    name: str
    depth: int  # how many module calls were on the stack when its forward began


class _Recomputed(NamedTuple):
    task: int  # the backward pass during which the node was made
    place: Place


class Locator:
    """Tells the place of the running operation, and remembers that of each autograd node."""

    def __init__(self) -> None:
        self.optimizing = False  # True from the end of a backward pass to the next forward
        self.saw_compiled_call = False
        self.outermost_call: Any = None  # the locals of that module call, as of the last `here`
        self._functions: list[_RunningFunction] = []
        self._nodes: dict[int, Place] = {}  # by the node's sequence number
        # Checkpointing makes nodes during backward, maybe on a thread that has its own sequence
        # numbers. They are kept apart, so that they cannot be taken for the nodes of forward.
        self._recomputed: dict[int, _Recomputed] = {}

    @contextlib.contextmanager
    def inside(self, function: str) -> Iterator[None]:
        """Operations belong to this custom Function, unless it calls a module that runs them."""
        self._functions.append(_RunningFunction(function, len(self.here().modules)))
        try:
            yield
        finally:
            self._functions.pop()

    def _stack(self) -> tuple[tuple[nn.Module, ...], tuple[Line, ...], str]:
        modules: list[nn.Module] = []
        lines: list[Line] = []
        found_own, self.outermost_call, torch_function = False, None, ""
        frame: FrameType | None = sys._getframe(2)
        while frame is not None:
            role = _role(frame.f_code)
            if role == _MODULE_CALL:
                self.outermost_call = frame.f_locals
                modules.append(self.outermost_call["self"])
            elif role == _COMPILED_CALL:
                self.saw_compiled_call = True
            elif role == _FUNCTIONAL:
                torch_function = torch_function if lines else frame.f_code.co_name
            elif role != _HIDDEN and not found_own and (role == _OWN or not lines):
                lines.append((frame.f_code.co_filename, frame.f_lineno))
                found_own = role == _OWN
            frame = frame.f_back
        return tuple(modules), tuple(lines), torch_function

    def place_of(self, node: Any) -> Place:
        """The place of an autograd node's backward."""
        number = torch_private.node_number(node)
        place = self._nodes.get(number, Place(FORWARD))
        recomputed = self._recomputed.get(number)
        if recomputed and recomputed.task != torch_private.backward_task():
            place = recomputed.place
        function = node.name() if is_custom(torch_private.function_of(node)) else None
        return place._replace(phase=BACKWARD, function=function)

    def here(self) -> Place:
        modules, lines, torch_function = self._stack()
        task, grad_enabled = torch_private.backward_task(), torch.is_grad_enabled()
        innermost = self._functions[-1] if self._functions else None
        function = innermost.name if innermost and innermost.depth == len(modules) else None
        if task >= 0:
            node = torch_private.running_node()
            runs_forward_again = (grad_enabled and modules) or innermost
            if node is not None and not runs_forward_again:
                return self.place_of(node)
            place = Place(BACKWARD, modules, lines, function)
            number = torch_private.latest_node_number()
            self._recomputed.setdefault(number, _Recomputed(task, place))
            return place
        if modules:
            self.optimizing = False
        if self.optimizing and not grad_enabled:
            return Place(OPTIMIZER, modules, lines, None, torch_function)
        place = Place(FORWARD, modules, lines, function, torch_function)
        self._nodes.setdefault(torch_private.latest_node_number(), place)
        self._recomputed.clear()
        return place
