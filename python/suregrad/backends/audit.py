"""Checks the torch operations of a loss one by one, on the first call of each kind.

The first-use check solves one small problem, so it misses a kernel that is wrong only for some
strides or sizes. So each function of the losses that runs torch operations is marked `@audited`:

1. Its arguments' dtypes, layouts, rough sizes and options make the call's kind (`call_kinds.py`).
2. A kind that has passed runs as it is. That lookup is all that the steady state pays.
3. A new kind runs under a dispatch mode that hands each operation and its real arguments to the
   `Judge`. A wrong result raises before anything is computed from it.
4. The autograd nodes that the function makes run under that mode too, until a backward has passed.

A marked function must not call the user's code, whose operations are the doctor's to check.
"""

import contextlib
import functools
import sys
import threading
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from typing import Any, Protocol, TypeVar, cast

import torch
from torch import Tensor

from suregrad._core import torch_private
from suregrad._core.errors import BackendError
from suregrad._core.patching import patched
from suregrad.backends import devices
from suregrad.backends.call_kinds import first_tensor, kind_of

Function = TypeVar("Function", bound=Callable[..., Any])

# How often one line's operation is checked on one kind of arguments: in a call, and in all. In a
# loop's first round many values are still zeros, which would hide a fault.
_CHECKS_IN_A_CALL, _CHECKS_IN_ALL = 2, 4
# These have no values to read, or compile a program for each value that is read.
_UNREADABLE_DEVICES = frozenset(["meta", "xla", "lazy"])


class FaultyOperationError(BackendError):
    """`op` is the operation's name, as `detour` takes it."""

    op = ""


class Judge(Protocol):
    """The doctor supplies it, because the float64 formulas are the doctor's."""

    def is_diagnosing(self) -> bool:
        """Whether the doctor is running this call, and would rather report a fault itself."""

    def watch(self, operation: Any, args: Any, kwargs: Any) -> Callable[[Any], str | None]:
        """What it returns takes the result, and completes "The operation ..." if that is wrong."""


_judge: Judge | None = None
_passed: set[Hashable] = set()
_passed_backward: set[Hashable] = set()
_checks: Counter[Hashable] = Counter()
_thread = threading.local()


def appoint(judge: Judge) -> None:
    global _judge
    _judge = judge


def forget() -> None:
    for remembered in (_passed, _passed_backward, _checks):
        remembered.clear()


def suspended() -> contextlib.AbstractContextManager[None]:
    """No audit starts within it."""
    return patched(_thread, "suspended", True)


def _is_readable(tensor: Tensor) -> bool:
    """Another process may write to shared weights at any time, as in Hogwild."""
    if not torch_private.has_only_values(tensor) or tensor.layout != torch.strided:
        return False
    return not (tensor.is_cpu and tensor.is_floating_point() and tensor.is_shared())


def _refusal(operation: Any, tensors: list[Tensor], device: Any, fault: str) -> BackendError:
    given = "; ".join(f"{x.dtype} {list(x.shape)}, strides {list(x.stride())}" for x in tensors)
    error = FaultyOperationError(
        f"The loss cannot be trusted on {device}: {operation} {fault}. Its tensors were: "
        f'{given or "none"}. Route it round with suregrad.detour("{operation}", via), or try '
        "another dtype or device, and report this with your torch and driver versions."
    )
    error.op = str(operation)
    return error


class _Audit(torch_private.QuietMode):
    def __init__(self, judge: Judge, device: torch.device) -> None:
        super().__init__()
        self._judge, self._device = judge, device
        self._checks: Counter[Hashable] = Counter()
        self._line: Hashable = None  # of the losses' code, while its operation is taken apart

    def __torch_dispatch__(
        self, operation: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if types or operation.namespace != "aten":
            return operation(*args, **kwargs)
        caller, outer = sys._getframe().f_back, self._line
        line = outer or (caller and (caller.f_code, caller.f_lasti))
        # Inside an operator, torch has not yet turned such as `reshape` into what kernels run.
        if definition := torch_private.composite_on(operation, self._device):
            self._line = line
            try:
                return self.run(definition, args, kwargs)
            finally:
                self._line = outer
        if operation.is_view:
            result = operation(*args, **kwargs)
            view = first_tensor([result])
            if view is None or torch_private.shares_memory(view, args[0]):
                return result
        key = line, operation, kind_of((args, kwargs))
        if self._checks[key] >= _CHECKS_IN_A_CALL or _checks[key] >= _CHECKS_IN_ALL:
            return operation(*args, **kwargs)
        result = self._checked(operation, args, kwargs)
        self._checks[key] += 1
        _checks[key] += 1
        return result

    def _checked(self, operation: Any, args: Any, kwargs: Any) -> Any:
        tensors = [x for x in torch_private.leaves((args, kwargs)) if isinstance(x, Tensor)]
        if not all(map(_is_readable, tensors)):
            return operation(*args, **kwargs)
        finish = torch_private.call_unobserved(self._judge.watch, operation, args, kwargs)
        result = operation(*args, **kwargs)
        if fault := torch_private.call_unobserved(finish, result):
            forget()  # what has passed may use this operation too, on values that hid the fault
            raise _refusal(operation, tensors, self._device, fault)
        return result


def _is_running() -> bool:
    return any(isinstance(mode, _Audit) for mode in torch_private.running_modes())


def _new_audit(device: torch.device) -> _Audit | None:
    """None if this is no moment for one."""
    if _judge is None or devices.is_capturing(device) or torch_private.is_transformed():
        return None
    leaves_it_to_the_doctor = _judge.is_diagnosing() and not getattr(_thread, "explaining", False)
    return None if leaves_it_to_the_doctor else _Audit(_judge, device)


def _nodes_behind(result: Any, first: int) -> Iterator[Any]:
    """The autograd nodes from number `first` on that lead to the result."""
    tensors = [x for x in torch_private.leaves(result) if type(x) is Tensor]
    waiting, seen = [x.grad_fn for x in tensors], set()
    while waiting:
        node = waiting.pop()
        if node is not None and node.next_functions and node not in seen:  # a leaf has none
            seen.add(node)
            if torch_private.node_number(node) >= first:
                waiting += [earlier for earlier, _ in node.next_functions]
                yield node


def _watch(node: Any, kind: Hashable, device: torch.device) -> None:
    """Autograd takes the mode off again, once it has added the node's results to earlier ones."""
    number = torch_private.node_number(node)

    @torch_private.opaque_to_compiler
    def before(gradients: Any) -> None:
        running = torch_private.running_node()  # compiled autograd calls hooks outside any
        if running is None or torch_private.node_number(running) != number or _is_running():
            return
        if audit := _new_audit(device):
            audit.switch_on()

    @torch_private.opaque_to_compiler
    def after(results: Any, gradients: Any) -> None:
        if _is_running():
            _passed_backward.add(kind)

    node.register_prehook(before)
    node.register_hook(after)


@torch_private.opaque_to_compiler
def _first_call(
    function: Callable[..., Any], kind: Hashable, device: torch.device, args: Any, kwargs: Any
) -> Any:
    tensor = first_tensor(args)
    audit = _new_audit(device) if tensor is None or torch_private.has_only_values(tensor) else None
    if audit is None:
        return function(*args, **kwargs)
    first_node = torch_private.latest_node_number() + 1
    if kind in _passed or _is_running():
        result = function(*args, **kwargs)
    else:
        result = audit.run(function, args, kwargs)
    _passed.add(kind)
    nodes = list(_nodes_behind(result, first_node))
    for node in nodes:
        _watch(node, kind, device)
    if not nodes:
        _passed_backward.add(kind)
    return result


def first_fault(device: torch.device, work: Callable[[], None]) -> FaultyOperationError | None:
    """Audits all of `work`, which has failed before. It does so under the doctor too."""
    if _judge is None or _is_exempt(device):
        return None
    forget()
    try:
        with patched(_thread, "explaining", True):
            _Audit(_judge, device).run(work, (), {})
    except Exception as error:
        return error if isinstance(error, FaultyOperationError) else None
    return None


@functools.cache
def _is_exempt(device: torch.device) -> bool:
    """On NVIDIA the host must not wait, and the libraries there are the best tested."""
    return device.type in _UNREADABLE_DEVICES or (device.type == "cuda" and not torch.version.hip)


def audited(function: Function) -> Function:
    """The device is that of the first positional tensor, or else it is the first argument."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return function(*args, **kwargs)
        tensor = first_tensor(args)
        device = next(iter(args), None) if tensor is None else tensor.device
        if not isinstance(device, torch.device) or _is_exempt(device):
            return function(*args, **kwargs)
        kind = function, torch.is_grad_enabled(), kind_of(args), kind_of(kwargs) if kwargs else ()
        if kind in _passed_backward or getattr(_thread, "suspended", False):
            return function(*args, **kwargs)
        return _first_call(function, kind, device, args, kwargs)

    return cast(Function, call)
