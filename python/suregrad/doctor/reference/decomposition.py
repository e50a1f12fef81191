"""A formula for an operation that has none: torch's decomposition of it, down to those that do.

The decomposition runs on meta tensors, so torch computes nothing. Each carries a `Value`. This also
serves composite operators such as `batch_norm`, which reach the doctor whole in inference mode.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from suregrad._core import torch_private
from suregrad.doctor.reference import meta, meta_values, operations
from suregrad.doctor.reference.rules import Arguments, Rule, Unverifiable, elementwise
from suregrad.doctor.reference.sampling import LARGEST_PIECE
from suregrad.doctor.reference.values import Stored, Value


def _refuse_raw_memory(operation: Any) -> None:
    """A Value has the elements of a tensor, and not the memory that lies round them."""
    name = operation.__name__
    if "as_strided" in name or name in ("view.dtype", "view_copy.dtype"):
        raise Unverifiable("it reinterprets memory")


def view_of(operation: Any, x: Value, others: Arguments) -> list[Value]:
    """What a view operation gives. The meta kernel tells where each element comes from."""
    _refuse_raw_memory(operation)
    if "_reshape_alias" in operation.__name__:
        return [x.reshape(*others.args[0])]
    views = operation(torch.empty(x.shape, device=meta.META), *others.args, **others.kwargs)

    def mover(view: Tensor) -> Callable[[Any], Any]:
        layout = meta_values.layout_of(view)
        return lambda array: meta_values.window(np.ascontiguousarray(array).reshape(-1), layout)

    return [x.moved(mover(view)) for view in operations.flat_results(views)]


def _definition(operation: Any) -> Callable[..., Any] | None:
    """A composite operator's own definition is what really ran, so it comes first."""
    if operations.describe(operation).is_composite:
        return torch_private.composite(operation)
    return torch_private.decomposition(operation)


def _unknown(tensor: Tensor | None) -> Value | None:
    if not isinstance(tensor, Tensor):
        return None
    return Value(np.broadcast_to(np.nan if tensor.is_floating_point() else 0, tensor.shape), np.inf)


def _on_meta(given: Arguments) -> Arguments:
    return given.mapped(lambda _, x: x if x.is_meta else meta.like(x))


class _Evaluator(torch_private.DispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self._open: list[Any] = []

    def expand(self, operation: Any, given: Arguments) -> Any:
        decomposition = _definition(operation)
        if decomposition is None or self._open.count(operation) > 1:
            is_outermost = not self._open or operation is self._open[0]
            what = "it" if is_outermost else f"it rests on {operation}, which"
            raise Unverifiable(f"{what} has no float64 reference")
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
        if about.is_composite and not about.rule:
            return self.expand(operation, given)
        if about.random and not _dropout_is_off(operation, given):
            raise Unverifiable(f"it is random: it rests on {operation}")
        if about.is_view or about.reshapes_in_place:
            if operation.__name__ == "view.dtype":
                raise Unverifiable("it reinterprets memory")
            return operation(*args, **given.kwargs) if about.written or about.is_view else None
        if about.leaves_garbage:
            result = meta.run(operation, _on_meta(given))
            meta_values.write(result, Value(0.0, np.inf))
            return result
        if about.rule is None:
            return self.expand(operation, given)
        return _by_formula(operation, about.rule, given)


def _dropout_is_off(operation: Any, given: Arguments) -> bool:
    """Attention is marked as random, though it is so only with dropout."""
    if all(each.name != "dropout_p" for each in torch_private.schema(operation).arguments):
        return False
    return not torch_private.named_arguments(operation, *given).get("dropout_p")


def _decided_by_data(operation: Any, rule: Rule, given: Arguments) -> Any:
    """A Python number, or tensors whose shapes no meta kernel can tell."""
    inputs = given.mapped(lambda _, x: meta_values.read(x))
    found = operations.apply(rule, inputs, None, range(8))
    returns = [str(each.type) for each in torch_private.schema(operation).returns]
    if returns != ["Tensor"] * len(returns):
        if not found[0].is_float and np.any(found[0].error):
            raise Unverifiable("rounding decides what it does")
        return found[0].value.item()
    first, results = given.args[0].dtype, []
    for number in range(len(returns)):
        value = found.get(number, Value(np.zeros(0, np.int64)))
        dtype = {"f": first, "b": torch.bool}.get(value.value.dtype.kind, torch.int64)
        results.append(torch.empty(value.shape, dtype=dtype, device=meta.META))
        meta_values.write(results[-1], value)
    return results[0] if len(results) == 1 else tuple(results)


def _by_formula(operation: Any, rule: Rule, given: Arguments) -> Any:
    if torch.Tag.data_dependent_output in operation.tags:
        return _decided_by_data(operation, rule, given)
    about = operations.describe(operation)
    try:
        result = meta.run(operation, _on_meta(given))
    except (RuntimeError, NotImplementedError):
        if about.written:
            raise
        return _decided_by_data(operation, rule, given)
    tensors = operations.flat_results(result)
    if any(isinstance(x, Tensor) and x.numel() > LARGEST_PIECE for x in tensors):
        raise Unverifiable("it is too large to check whole, and cannot be sampled")
    inputs = Arguments(
        given.args, {name: x for name, x in given.kwargs.items() if name not in about.written}
    ).mapped(lambda _, x: meta_values.read(x))
    # No kernel has run, so a formula that looks at the kernel's results gets only their shapes.
    is_guessed = rule.sees_results and not rule.results_optional
    seen = list(map(_unknown, tensors)) if is_guessed else None
    for number, value in operations.apply(rule, inputs, seen, range(len(tensors))).items():
        tensor = tensors[number] if 0 <= number < len(tensors) else None
        if isinstance(tensor, Tensor) and tensor.numel():
            is_choice = is_guessed and not tensor.is_floating_point()
            meta_values.write(tensor, Value(0, np.inf) if is_choice else value)
    for tensor in tensors:
        if isinstance(tensor, Tensor) and not meta_values.has_value(tensor):
            meta_values.write(tensor, Value(0.0, np.inf))
    return result


def _stand_in(argument: Any) -> Any:
    if isinstance(argument, list):
        return [_stand_in(each) for each in argument]
    if not isinstance(argument, Value):
        return meta.META if isinstance(argument, torch.device) else argument
    assert isinstance(argument, Stored)
    tensor = torch.empty(argument.shape, dtype=argument.dtype, device=meta.META)
    meta_values.write(tensor, argument)
    return tensor


def _value_of(number: int, result: Any) -> Value | None:
    if not isinstance(result, Tensor):
        return Value(result) if isinstance(result, (bool, int, float)) else None
    value = meta_values.read(result)
    # A later result of which nothing is known may be state, whose shape depends on the device.
    return None if number and not np.isfinite(value.errors).any() else value


def rule_for(operation: Any) -> Rule | None:
    functional = operations.functional_form(operation)
    if functional is None or _definition(functional) is None:
        return None

    def formula(*args: Any, **kwargs: Any) -> list[Value | None]:
        _refuse_raw_memory(functional)
        given = Arguments(_stand_in(list(args)), {k: _stand_in(v) for k, v in kwargs.items()})
        results = operations.flat_results(_Evaluator().expand(functional, given))
        return [_value_of(number, each) for number, each in enumerate(results)]

    if torch.Tag.pointwise in functional.tags:
        return Rule(formula, elementwise)
    return Rule(formula, product="any")
