"""A formula for an operation that has none: torch's decomposition of it, down to those that do.

The decomposition runs on meta tensors, so torch computes nothing. Each carries a `Value`.
"""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from suregrad._core import torch_private
from suregrad.doctor.reference import meta, operations
from suregrad.doctor.reference.rules import Arguments, Rule, Unverifiable, elementwise
from suregrad.doctor.reference.running_sums import RunningSum
from suregrad.doctor.reference.values import Stored, Value


def _carry(tensor: Tensor, value: Value) -> None:
    if tensor.is_complex():
        raise Unverifiable("it computes with complex numbers")
    if isinstance(value, RunningSum):  # the steps that follow could not give it a second look
        value = value.in_any_order()
    kind = float if tensor.is_floating_point() else bool if tensor.dtype == torch.bool else np.int64
    converted = Value(value.value.astype(kind, copy=False), value.error)
    tensor.__dict__["reference"] = converted.broadcast_to(tensor.shape)


def _carried(key: object, tensor: Tensor) -> Value:
    if "reference" in tensor.__dict__:
        value: Value = tensor.__dict__["reference"]
        return value
    if tensor.is_meta:
        raise Unverifiable("its decomposition reads a tensor that it never wrote")
    return Stored.of(tensor)


def view_of(operation: Any, x: Value, others: Arguments) -> list[Value]:
    """What a view operation gives. The meta kernel tells where each element comes from."""
    if "as_strided" in operation.__name__ or operation.__name__ == "view.dtype":
        raise Unverifiable("it reinterprets memory")
    if "_reshape_alias" in operation.__name__:
        return [x.reshape(*others.args[0])]
    views = operation(torch.empty(x.shape, device=meta.META), *others.args, **others.kwargs)

    def mover(view: Tensor) -> Callable[[Any], Any]:
        def move(array: Any) -> Any:
            flat = np.ascontiguousarray(array).reshape(-1)[view.storage_offset() :]
            strides = [stride * flat.itemsize for stride in view.stride()]
            return np.lib.stride_tricks.as_strided(flat, tuple(view.shape), strides)

        return move

    return [x.moved(mover(view)) for view in operations.flat_results(views)]


class _Evaluator(torch_private.DispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self._open: list[Any] = []
        self._aliased: list[Tensor] = []

    def expand(self, operation: Any, given: Arguments) -> Any:
        decomposition = torch_private.decomposition(operation)
        if decomposition is None or self._open.count(operation) > 1:
            raise Unverifiable(f"it rests on {operation}, which has no float64 reference")
        self._open.append(operation)
        with self:
            result = decomposition(*given.args, **given.kwargs)
        self._open.pop()
        if result is NotImplemented:
            raise Unverifiable("it has no float64 reference for these arguments")
        return result

    def __torch_dispatch__(
        self, operation: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        given, about = Arguments(args, kwargs or {}), operations.describe(operation)
        if about.name == "_local_scalar_dense":
            return _carried(0, args[0]).value.item()
        if about.reshapes_in_place or about.random:
            raise Unverifiable(f"its decomposition uses {operation}")
        if not (about.rule or about.is_view or about.leaves_garbage):
            return self.expand(operation, given)
        if about.written and any(args[0] is tensor for tensor in self._aliased):
            raise Unverifiable("its decomposition writes through a view")
        result = meta.run(operation, given.mapped(lambda _, x: x if x.is_meta else meta.like(x)))
        tensors = operations.flat_results(result)
        values: Iterable[Value | None]
        if about.leaves_garbage:
            values = [Value(0.0, np.inf)]
        elif about.is_view:
            values = view_of(operation, _carried(0, args[0]), Arguments(args[1:], given.kwargs))
            self._aliased += [args[0], *tensors]
        else:
            assert about.rule is not None
            found = operations.apply(about.rule, given.mapped(_carried), None, range(len(tensors)))
            values = map(found.get, range(len(tensors)))
        for tensor, value in zip(tensors, values, strict=True):
            if tensor is not None and value is not None:
                _carry(tensor, value)
        return result


def _stand_in(argument: Any) -> Any:
    if isinstance(argument, list):
        return [_stand_in(each) for each in argument]
    if not isinstance(argument, Value):
        return meta.META if isinstance(argument, torch.device) else argument
    assert isinstance(argument, Stored)
    tensor = torch.empty(argument.shape, dtype=argument.dtype, device=meta.META)
    _carry(tensor, argument)
    return tensor


def rule_for(operation: Any) -> Rule | None:
    functional = operations.functional_form(operation)
    if functional is None or torch_private.decomposition(functional) is None:
        return None

    def formula(*args: Any, **kwargs: Any) -> list[Value | None]:
        given = Arguments(_stand_in(list(args)), {k: _stand_in(v) for k, v in kwargs.items()})
        tensors = operations.flat_results(_Evaluator().expand(functional, given))
        return [None if x is None else x.__dict__.get("reference") for x in tensors]

    return Rule(formula, elementwise if torch.Tag.pointwise in functional.tags else None)
