"""`detour`: routes an operation round its kernel, for the whole process."""

import contextlib
import functools
import re
import threading
from collections.abc import Iterator
from typing import Any

import torch

from suregrad._core import torch_private
from suregrad.backends import first_use
from suregrad.doctor import host
from suregrad.doctor.detours import decompositions, routes
from suregrad.doctor.reference import operations
from suregrad.doctor.reference.rules import Arguments
from suregrad.doctor.report import Detour

COMPILE, EAGER = "torch.compile", "eager"


class _Routing(threading.local):
    """The detours that this thread is inside. Their own calls go straight to the kernel."""

    def __init__(self) -> None:
        self.inside: set[Detour] = set()


_routing = _Routing()
_installed: dict[Any, tuple[list[Detour], contextlib.ExitStack]] = {}  # by overload; the last rules


def _operation_named(op: Any) -> Any:
    if not isinstance(op, str) and torch_private.schema(op) is None:
        raise TypeError(
            f'op is a {type(op).__name__}, but must be a name such as "aten.mm.default".'
        )
    space, name, overload, *extra = [*str(op).replace("::", ".").split("."), "", ""]
    packet = getattr(getattr(torch.ops, space, None), name, None) if space and name else None
    if not hasattr(packet, "overloads") or any(extra):
        raise ValueError(
            f"torch has no operation {op!r}. Name it as a finding's `op` does, such as "
            '"aten.mm.default".'
        )
    overloads = packet.overloads()  # type: ignore[union-attr]
    if overload not in overloads:
        choices = ", ".join(f"{space}.{name}.{each}" for each in overloads)
        raise ValueError(f"{op!r} does not name one operation. Choose from {choices}.")
    return getattr(packet, overload)


def _require_routable(operation: Any, via: str) -> None:
    if via not in routes.WAYS:
        raise ValueError(f"via is {via!r}, but must be one of {', '.join(map(repr, routes.WAYS))}.")
    about = operations.describe(operation)
    if not routes.computes_values(about):
        raise ValueError(f"{operation} views, allocates or sends memory, so it has no detour.")
    if not torch_private.reaches_a_kernel(operation):
        raise ValueError(
            f"{operation} has no kernel to route round: torch turns it into other operations. "
            "suregrad.diagnose names the one that is at fault."
        )
    saves_state = about.name.startswith("suregrad::") or re.search("rnn|lstm", about.name)
    if saves_state and via != routes.CONTIGUOUS:
        raise ValueError(
            f"{operation} shares state between forward and backward in its kernel's own form, so "
            f"its only detour is {routes.CONTIGUOUS!r}."
        )
    if via == routes.FLOAT32 and about.name in ("nan_to_num", "nextafter"):
        raise ValueError(f"{operation} would mean something else in float32.")
    if via == routes.DECOMPOSITION and decompositions.find(operation) is None:
        raise ValueError(f"{operation} has no decomposition into other operations.")


def _overloads_of(operation: Any, via: str) -> list[Any]:
    """With its out= form, which compiled code calls, and a backward that reads what it saves."""
    packet = operation.overloadpacket
    forms = [getattr(packet, name) for name in packet.overloads()]
    with_out = [
        x for x in forms if x is not operation and operations.functional_form(x) is operation
    ]
    backward = decompositions.backward_of(operation) if via == routes.DECOMPOSITION else []
    return [operation, *with_out, *backward]


def _route(operation: Any, detours: list[Detour], args: Any, kwargs: Any) -> Any:
    chosen, given = detours[-1], Arguments(args, kwargs)
    if chosen in _routing.inside:
        routes.refuse_circle(chosen)
        return NotImplemented
    if not all(host.has_data(tensor) for _, tensor in given.tensors()):
        return NotImplemented  # sparse, nested and quantized tensors have kernels of their own
    _routing.inside.add(chosen)
    try:
        return routes.run(chosen, operation, given)
    finally:
        _routing.inside.remove(chosen)


@contextlib.contextmanager
def _routed(target: Any, made: Detour) -> Iterator[None]:
    """Several detours of one overload, or of the compiler, may be removed in any order."""
    detours, stack = _installed.get(target) or ([], contextlib.ExitStack())
    detours.append(made)
    if target not in _installed:
        route = functools.partial(_route, target, detours)
        stack.enter_context(
            torch_private.without_compiler()
            if target == COMPILE
            else torch_private.before_kernels(target, route)
        )
        _installed[target] = detours, stack
    try:
        yield
    finally:
        if detours == [made]:
            stack.close()
            del _installed[target]
        detours.remove(made)
        first_use.forget()  # our losses may have passed their checks only thanks to it


def detour(op: str, via: str) -> Detour:
    """Routes an operation round its kernel, from now on, on every device and thread.

    Nothing is verified here. ``preflight(..., cure=True)`` finds the detours that work.

    Args:
        op: As a finding names it, such as ``"aten.nll_loss_backward.default"``.
        via: ``"contiguous"`` runs the kernel on contiguous copies. ``"float32"`` widens 16-bit
            arguments, and the masks and integers that are combined with floats.
            ``"decomposition"`` computes it from other operations. ``"cpu"`` runs it there.
            ``detour("torch.compile", "eager")`` makes compiled code run eagerly.

    Returns:
        The detour, which stays until its ``remove()``, or the end of its ``with`` block.
    """
    if op == COMPILE and via != EAGER:
        raise ValueError(f"via is {via!r}, but the only way round {COMPILE} is {EAGER!r}.")
    targets: list[Any] = [COMPILE]
    if op != COMPILE:
        operation = _operation_named(op)
        _require_routable(operation, via)
        targets = _overloads_of(operation, via)
    made = Detour(str(targets[0]), via)
    with contextlib.ExitStack() as stack:
        for each in targets:
            stack.enter_context(_routed(each, made))
        made.undo.enter_context(stack.pop_all())
    return made


def installed() -> list[Detour]:
    return list(dict.fromkeys(each for detours, _ in _installed.values() for each in detours))
