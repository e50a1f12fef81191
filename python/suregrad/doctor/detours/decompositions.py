"""Computes an operation from others: as torch does, or as written here where torch has no way."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from suregrad._core import torch_private
from suregrad.doctor.detours import attention
from suregrad.doctor.reference import operations
from suregrad.doctor.reference.rules import Arguments

# From the arguments and the tensors that the call changes, to its result and their new values.
Decomposition = Callable[[Arguments, list[Tensor]], tuple[Any, list[Tensor]]]
aten = torch.ops.aten


def _linear_backward(x: Tensor, upstream: Tensor, weight: Tensor, wanted: list[bool]) -> Any:
    rows = upstream.reshape(-1, upstream.shape[-1])
    return (
        rows.mm(weight).view(x.shape) if wanted[0] else None,
        rows.t().mm(x.reshape(-1, x.shape[-1])) if wanted[1] else None,
        rows.sum(0) if wanted[2] else None,
    )


def _batched_product(a: Tensor, b: Tensor) -> Tensor:
    products = [x.mm(y) for x, y in zip(a, b, strict=True)]
    return torch.stack(products) if products else a.new_empty(0, a.shape[1], b.shape[2])


_OWN: dict[str, Callable[..., Any]] = {
    "aten.mm.default": lambda a, b: torch.bmm(a[None], b[None])[0],
    "aten.bmm.default": _batched_product,
    "aten.linear_backward.default": _linear_backward,
}


def _item_by_item(operation: Any) -> Callable[..., Any] | None:
    """A foreach operation, as the plain one on each tensor of its lists."""
    name = operations.describe(operation).name.removeprefix("_foreach_")
    plain = getattr(aten, "linalg_vector_norm" if name == "norm" else name, None)
    takes_value = name in ("addcmul", "addcdiv")  # which the plain ones take only by keyword

    def compute(*args: Any, **kwargs: Any) -> list[Tensor]:
        if takes_value and len(args) > 3 and isinstance(args[3], Tensor):
            args = *args[:3], args[3].tolist()
        results = []
        for item in range(max(len(each) for each in args if isinstance(each, list))):
            own = [each[item] if isinstance(each, list) else each for each in args]
            extra = {"value": own.pop()} if takes_value and len(own) > 3 else {}
            extra |= {"dtype": own.pop()} if name == "norm" and len(own) > 2 else {}
            results.append(plain(*own, **kwargs, **extra))  # type: ignore[misc]
        return results

    return compute if plain is not None else None


def _function(operation: Any) -> Callable[..., Any] | None:
    name = operations.describe(operation).name
    if name.startswith("_foreach_"):
        return _item_by_item(operation)
    if attention.is_fused(name):
        return functools.partial(attention.by_products, operation)
    return _OWN.get(str(operation)) or torch_private.decomposition(operation)


@functools.cache
def find(operation: Any) -> Decomposition | None:
    """One that writes to its arguments is computed by the form that returns the values."""
    functional = operations.functional_form(operation)
    function = _function(functional) if functional is not None else None
    if function is None:
        return None
    outs = {x.name for x in torch_private.schema(operation).arguments if x.is_out}

    def compute(given: Arguments, changed: list[Tensor]) -> tuple[Any, list[Tensor]]:
        kwargs = {name: value for name, value in given.kwargs.items() if name not in outs}
        result = function(*given.args, **kwargs)
        if functional is operation:  # batch norm's decomposition updates its statistics itself
            return result, changed
        values = operations.flat_results(result)
        return result, [*changed[: len(changed) - len(values)], *values]

    return compute


def backward_of(operation: Any) -> list[Any]:
    """Fused attention's backward reads what only its own forward is sure to save rightly."""
    name = operations.describe(operation).name
    packet = getattr(aten, f"{name}_backward", None) if attention.is_fused(name) else None
    return [] if packet is None else [packet.default]
