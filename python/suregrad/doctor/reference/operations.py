"""What torch's schemas say about an operation, and how a formula is called."""

import functools
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch

from suregrad._core import torch_private
from suregrad.doctor.reference import formulas  # noqa: F401 (fills RULES)
from suregrad.doctor.reference.rules import RULES, Arguments, Rule
from suregrad.doctor.reference.sampling import Key
from suregrad.doctor.reference.values import Value

_UNMARKED_VIEWS = ("_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "unsafe_chunk")
_ALLOCATIONS = ("empty", "new_empty", "_efficientzerotensor")
_ASSERTIONS = ("_assert_async", "_assert_tensor_metadata", "_linalg_check_errors")
_BOOKKEEPING = ("record_stream", "set", "resize", *_ASSERTIONS)
_COMMUNICATION = ("c10d", "_c10d_functional", "_c10d_functional_autograd", "_dtensor", "fsdp")


class Description(NamedTuple):
    name: str  # "add" for aten.add_.Tensor, and "suregrad::loss" outside aten
    rule: Rule | None
    written: tuple[Key, ...]  # arguments that the schema marks as changed
    is_view: bool
    reshapes_in_place: bool
    leaves_garbage: bool  # it allocates memory without filling it
    random: bool
    communicates: bool
    per_tensor: bool  # the same operation on each tensor of some lists
    is_composite: bool  # torch defines it by other operations, and hands it on in inference mode
    data_decides_shape: bool


@functools.cache
def describe(operation: Any) -> Description:
    schema = torch_private.schema(operation)
    space, _, name = schema.name.partition("::")
    name = name.strip("_") if name.endswith("__") else name.removesuffix("_")
    per_tensor = name.startswith(("_foreach_", "_amp_foreach_", "_fused_ada", "_fused_sgd"))
    name = name if space == "aten" else f"{space}::{name}"
    rule = RULES.get(f"{name}.{schema.overload_name}") or RULES.get(name)
    if per_tensor and rule is None:
        rule = RULES.get(name.removeprefix("_foreach_"))
    written = tuple(
        argument.name if argument.kwarg_only else position
        for position, argument in enumerate(schema.arguments)
        if argument.alias_info is not None and argument.alias_info.is_write
    )
    return Description(
        name,
        rule,
        written,
        is_view=space == "aten" and (operation.is_view or name in _UNMARKED_VIEWS),
        reshapes_in_place=torch.Tag.inplace_view in operation.tags or name in _BOOKKEEPING,
        leaves_garbage=name.startswith(_ALLOCATIONS),
        random=torch.Tag.nondeterministic_seeded in operation.tags,
        communicates=space in _COMMUNICATION,
        per_tensor=per_tensor,
        is_composite=space == "aten" and torch_private.is_composite(operation),
        data_decides_shape=torch.Tag.dynamic_output_shape in operation.tags or "unique" in name,
    )


def functional_form(operation: Any) -> Any:
    """The overload that returns what this one writes, or None."""
    about = describe(operation)
    if not about.written:
        return operation
    packet = getattr(torch.ops.aten, about.name, None) if "::" not in about.name else None

    def inputs(each: Any) -> list[tuple[str, str]]:
        return [(x.name, str(x.type)) for x in torch_private.schema(each).arguments if not x.is_out]

    for name in packet.overloads() if packet else ():
        other = getattr(packet, name)
        if inputs(other) == inputs(operation) and not describe(other).written:
            return other
    return None


def flat_results(result: Any) -> list[Any]:
    if not isinstance(result, (list, tuple)):
        return [result]
    return [each for part in result for each in flat_results(part)]


def apply(
    rule: Rule, given: Arguments, results: Sequence[Value | None] | None, wanted: Collection[int]
) -> dict[int, Value]:
    """The formula's values by result number."""
    extras: dict[str, Any] = {"results": results} if rule.sees_results else {}
    if rule.knows_wanted:
        extras["wanted"] = wanted
    found = rule.formula(*given.args, **given.kwargs, **extras)
    numbered = found if isinstance(found, dict) else dict(enumerate(flat_results(found)))
    return {number: value for number, value in numbered.items() if value is not None}
