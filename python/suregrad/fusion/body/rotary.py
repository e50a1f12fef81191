"""Recognises rotary embeddings, which models write as functions that their attention calls.

A fused module runs a copy of its forward that finds our stand-in under the function's name. The
function itself, and every other module, stay as they were.
"""

import functools
import inspect
import itertools
import types
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from suregrad._core import argument_checks
from suregrad.fusion.body import probing, record
from suregrad.fusion.body.record import Layer, Unfit
from suregrad.layers import rotary

# The ways in which a table of cosines gets one for each element of a row.
_SPREADS: list[Callable[[Tensor], Tensor]] = [
    lambda x: x,
    lambda x: torch.cat([x, x], -1),
    lambda x: x.repeat_interleave(2, -1),
    lambda x: x[..., : x.shape[-1] // 2].repeat_interleave(2, -1),
]
_SMALL_SIZES = 3, 4, 5, 6, 7, 8
# What its other arguments may be. A larger number might count heads, which a probe has few of.
_OPTIONS = None, -2, -1, 0, 1, 2


class _Plan(NamedTuple):
    new_dim: int | None  # that the tables get, for the heads
    spread: int
    interleaved: bool
    dtypes: Sequence[torch.dtype] = ()  # of the results

    def table(self, given: Tensor) -> Tensor:
        return _SPREADS[self.spread](
            given if self.new_dim is None else given.unsqueeze(self.new_dim)
        )


def _probe(
    function: Any, bound: dict[str, Any], rotated: list[str], shapes: dict[str, Any]
) -> _Plan:
    """In float32 for the form, and then in the call's own dtypes for those of the results."""
    plans = [
        _Plan(*each)
        for each in itertools.product((None, 1, 2, 0), range(len(_SPREADS)), (False, True))
    ]
    values = probing.Values()

    def rotary_embedding(named: dict[str, Any]) -> Any:
        return function(**named)

    for exact in (True, False):
        with probing.apart(None if exact else argument_checks.active_autocast("cpu")):
            given = {
                name: values(shape, torch.float32 if exact else bound[name].dtype)
                for name, shape in shapes.items()
            }
            found = probing.run(rotary_embedding, bound | given, is_first=exact)
            found = list(found) if type(found) is tuple and len(rotated) > 1 else [found]
            tolerance = max(probing.TOLERANCE[x.dtype] for x in given.values())
            plans = [
                y for y in plans if _agrees(y, found, [given[x] for x in rotated], given, tolerance)
            ][:1]
    if not plans:
        raise Unfit("its rotary embedding is none that the kernel has")
    return plans[0]._replace(dtypes=[each.dtype for each in found])


def _agrees(
    plan: _Plan, found: list[Any], inputs: list[Tensor], given: dict[str, Tensor], tolerance: float
) -> bool:
    try:
        cos, sin = (plan.table(given[name].double()) for name in ("cos", "sin"))
        pairs = [
            (mine, x, rotary.formula(x.double(), cos, sin, plan.interleaved))
            for mine, x in zip(found, inputs, strict=True)
        ]
    except (RuntimeError, IndexError, ValueError):  # the shapes do not fit this plan
        return False
    if not all(
        right.shape == x.shape and probing.error(mine, right) <= tolerance
        for mine, x, right in pairs
    ):
        return False
    for mine, x, right in pairs:
        probing.check_gradients(mine, right, [x], tolerance)
    return True


@functools.lru_cache(256)
def _parameters(function: Any) -> list[str]:
    return list(inspect.signature(getattr(function, "forward", function)).parameters)


_known: dict[Hashable, _Plan | str] = {}


def forget() -> None:
    """A library may have patched what a function calls since its probe."""
    _known.clear()


def _run(layer: Layer, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    bound = dict(zip(_parameters(function), args, strict=False)) | kwargs
    tensors = {name: x for name, x in bound.items() if isinstance(x, Tensor)}
    others = tuple((name, x) for name, x in bound.items() if name not in tensors)
    rotated = [name for name in tensors if name not in ("cos", "sin")]
    record.check_tensors(tensors.values())
    fits = len(tensors) == len(rotated) + 2 and len(bound) == len(args) + len(kwargs)
    fits = fits and all(isinstance(x, str) or x in _OPTIONS for _, x in others)
    if (
        not fits
        or not rotated
        or any(tensors[x].ndim != 4 or not tensors[x].numel() for x in rotated)
    ):
        raise Unfit("its rotary embedding takes arguments that the kernel does not")
    if torch.is_grad_enabled() and (tensors["cos"].requires_grad or tensors["sin"].requires_grad):
        raise Unfit("its rotary angles are trained")
    if record.is_too_few(tensors["cos"].shape[:-1].numel()):
        return None
    # The probe is small. It has equal sizes where the call has, and the same last dimensions.
    sizes = dict.fromkeys(size for x in tensors.values() for size in x.shape[:-1] if size > 1)
    small = dict(zip(sizes, _SMALL_SIZES, strict=False))
    shapes = {
        name: (*(small.get(n, n) for n in x.shape[:-1]), *x.shape[-1:])
        for name, x in tensors.items()
    }
    dtypes = *(x.dtype for x in tensors.values()), argument_checks.active_autocast("cpu")
    if (plan := _known.get(key := (function, others, dtypes, *shapes.items()))) is None:
        try:
            plan = _probe(function, bound, rotated, shapes)
        except Unfit as reason:
            plan = str(reason)
        _known[key] = plan
    if isinstance(plan, str):
        raise Unfit(plan)
    cos, sin = plan.table(tensors["cos"]), plan.table(tensors["sin"])
    pairs = zip(rotated, plan.dtypes, strict=True)
    results = tuple(
        rotary.rotate(tensors[x], cos, sin, plan.interleaved, dtype) for x, dtype in pairs
    )
    layer.kernels["rotary embedding"] = None
    return results if len(results) > 1 else results[0]


class _Globals(dict[str, Any]):
    """A forward's globals as they are at each moment, with stand-ins for rotary functions."""

    def __init__(self, real: dict[str, Any], names: set[str], current: Callable[[], Layer]) -> None:
        super().__init__({key: real[key] for key in ("__name__", "__builtins__") if key in real})
        self._real, self._names, self._current = real, names, current

    def __missing__(self, name: str) -> Any:
        value = self._real[name]
        if name not in self._names or not _is_rotary(value):
            return value

        def stand_in(*args: Any, **kwargs: Any) -> Any:
            layer = self._current()
            found = record.attempt(layer, lambda: _run(layer, value, args, kwargs))
            return value(*args, **kwargs) if found is None else found

        return stand_in


def _is_rotary(value: Any) -> bool:
    """The `kernels` package turns such a function into a module."""
    is_function = isinstance(value, (types.FunctionType, nn.Module))
    return is_function and {"cos", "sin"} <= set(_parameters(value))


def rebound(forward: Any, current: Callable[[], Layer]) -> Any:
    """A forward that calls the stand-ins. `current` gives the running module's record."""
    if not isinstance(forward, types.FunctionType):
        return forward
    scope, closure = forward.__globals__, forward.__closure__ or ()
    if inner := getattr(forward, "__wrapped__", None):  # a decorator holds it in its closure
        new = types.CellType(rebound(inner, current))
        closure = tuple(new if cell == types.CellType(inner) else cell for cell in closure)
    elif names := {name for name in forward.__code__.co_names if _is_rotary(scope.get(name))}:
        scope = _Globals(scope, names, current)
    copy = types.FunctionType(
        forward.__code__, scope, forward.__name__, forward.__defaults__, closure
    )
    copy.__kwdefaults__ = forward.__kwdefaults__
    return copy
