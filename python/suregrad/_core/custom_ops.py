"""Registers the `suregrad::` operators, so that torch.compile sees each as one opaque call."""

from collections.abc import Callable, Sequence
from typing import Any, get_type_hints

import torch
from torch import Tensor

from suregrad._core import memory, torch_private

_LIBRARY = torch.library.Library("suregrad", "DEF")
_SCHEMA_TYPES: dict[Any, str] = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    list[Tensor]: "Tensor[]",
    torch.dtype: "ScalarType",
    torch.dtype | None: "ScalarType?",
    int: "int",
    int | None: "int?",
    float: "float",
    bool: "bool",
    list[bool]: "bool[]",
    str: "str",
}


def schema_of(*records: type) -> str:
    """The fields of some NamedTuples, as the arguments of an operator's schema."""
    fields = (field for record in records for field in get_type_hints(record).items())
    return ", ".join(f"{_SCHEMA_TYPES[kind]} {name}" for name, kind in fields)


def register(
    name: str,
    arguments: str,
    outputs: Sequence[str],
    *,
    run: Callable[..., Any],
    fake: Callable[..., Any],
    backward: Callable[..., Any],
    setup_context: Callable[..., None] | None = None,
    uses_host: bool = False,
) -> Callable[..., tuple[Tensor, ...]]:
    """Defines an operator that returns a tensor for each name in `outputs`, and returns it.

    One that `uses_host` reads or returns tensors on the CPU, whatever its device. A CUDA graph does
    not replay that, so the compiler is told to leave it out of those of mode="reduce-overhead".
    """

    def kernel(*values: Any) -> Any:
        with torch.no_grad(), torch_private.autocast_off(), memory.memory_errors():
            return run(*values)

    tags = [torch.Tag.pt2_compliant_tag, torch.Tag.needs_fixed_stride_order]
    if uses_host and hasattr(torch.Tag, "cudagraph_unsafe"):  # from torch 2.8
        tags.append(torch.Tag.cudagraph_unsafe)
    qualified = f"suregrad::{name}"
    _LIBRARY.define(
        f"{name}({arguments}) -> ({', '.join(f'Tensor {output}' for output in outputs)})",
        tags=tags,
    )
    _LIBRARY.impl(name, torch_private.opaque_to_compiler(kernel), "CompositeExplicitAutograd")
    torch.library.register_fake(qualified, fake, lib=_LIBRARY)
    torch.library.register_autograd(qualified, backward, setup_context=setup_context, lib=_LIBRARY)
    operator: Callable[..., tuple[Tensor, ...]] = getattr(torch.ops.suregrad, name).default
    return operator


def only_needed(gradients: Sequence[Tensor], needs: Sequence[bool]) -> list[Tensor | None]:
    """An operator returns an empty tensor for a gradient that is not needed. This makes it None."""
    return [x if needed else None for x, needed in zip(gradients, needs, strict=True)]
