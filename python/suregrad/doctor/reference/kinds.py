"""Judges the shapes and dtypes of a call's results, whether or not it has a formula.

An operation that works in place must keep them. Any other must give what its meta kernel gives.
Where there is none, or the data decides the shape, the formula's own values have the last word.
"""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from suregrad._core import torch_private
from suregrad.doctor.reference import meta, operations, sampling
from suregrad.doctor.reference.comparison import Expected, Mismatch
from suregrad.doctor.reference.rules import Arguments
from suregrad.doctor.reference.values import Stored

# The later results of such operations are kept for backward, and each device has its own layout.
_KERNELS = ("_", "native_", "cudnn_", "miopen_", "mkldnn_", "mps_", "batch_norm_", "embedding_bag")
# All their results are such state, which a GPU keeps in float32.
_STATISTICS = "batch_norm_stats", "batch_norm_gather_stats", "batch_norm_gather_stats_with_counts"


class Kind(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]


Kinds = list[Kind | None]
Sizes = Mapping[int, int]  # the elements that a formula gave each result that it defines


def _is_dense(x: Tensor) -> bool:
    return x.layout == torch.strided and not (x.is_nested or x.is_quantized)


def of(results: Any) -> Kinds:
    return [
        Kind(x.dtype, tuple(x.shape)) if isinstance(x, Tensor) and _is_dense(x) else None
        for x in operations.flat_results(results)
    ]


def _mismatch(number: int, found: Kind, right: Kind, given: Arguments) -> Mismatch:
    description = (
        f"returned {found.dtype} of shape {list(found.shape)}"
        + (f" as result {number}" if number else "")
        + f", but must return {right.dtype} of shape {list(right.shape)}"
    )
    tensors = [x for _, x in given.tensors()]
    kind = str(right.dtype), list(right.shape)
    return Mismatch(description, tensors, expected_kind=kind, number=number)


def _float_dtypes(given: Arguments) -> list[torch.dtype]:
    dtypes = [x for _, x in given.items() if isinstance(x, torch.dtype)]
    dtypes += [x.dtype for _, x in given.tensors()]
    return [each for each in dtypes if each.is_floating_point or each.is_complex]


def _is_masked_off(number: int, given: Arguments) -> bool:
    """A backward operation may return anything for a gradient that was not asked for."""
    masks = [x for _, x in given.items() if isinstance(x, list) and len(x) > number]
    return any(mask[number] is False for mask in masks)


def _is_right_gradient(number: int, found: Kind, right: Kind, given: Arguments) -> bool:
    """Under mixed precision, devices differ in which argument's dtype a later gradient takes."""
    if _is_masked_off(number, given) or 0 in right.shape:
        return True
    return number > 0 and found.shape == right.shape and found.dtype in _float_dtypes(given)


def _is_right_state(size: int | None, found: Kind, right: Kind, given: Arguments) -> bool:
    """Only its size is fixed, and only if the formula and the meta kernel agree on that."""
    if size != math.prod(right.shape):
        return True
    is_precise = found.dtype in (*_float_dtypes(given), torch.float32)
    return math.prod(found.shape) == size and (is_precise or not right.dtype.is_floating_point)


def _first_difference(
    operation: Any, given: Arguments, found: Kinds, right: Kinds, sizes: Sizes
) -> Mismatch | None:
    about = operations.describe(operation)
    is_kernel = "::" not in about.name and not about.per_tensor
    is_backward = is_kernel and "backward" in about.name
    saves_state = is_kernel and (about.name.startswith(_KERNELS) or about.name.endswith("_forward"))
    if len(found) != len(right) and not (saves_state or is_backward):
        description = f"returned {len(found)} results, but must return {len(right)}"
        return Mismatch(description, [x for _, x in given.tensors()])
    for number, (actual, expected) in enumerate(zip(found, right, strict=False)):
        if actual is None or expected is None or actual == expected:
            continue
        if is_backward:
            # Where the formula sides with the kernel, it is the meta kernel that is wrong.
            if sizes.get(number) == math.prod(actual.shape) != math.prod(expected.shape):
                expected = expected._replace(shape=actual.shape)
            is_right = _is_right_gradient(number, actual, expected, given)
        else:
            is_state = saves_state and number > 0
            is_right = is_state and _is_right_state(sizes.get(number), actual, expected, given)
        if not is_right:
            return _mismatch(number, actual, expected, given)
    return None


def _predict(operation: Any, given: Arguments) -> Kinds | None:
    """None where the data decides a shape, or there is no meta kernel."""
    about = operations.describe(operation)
    # Without a meta kernel, a custom operator might run its real code on tensors with no memory.
    if "::" in about.name and not torch_private.has_meta_kernel(operation):
        return None

    def stand_in(key: object, x: Tensor) -> Tensor:
        is_out = isinstance(key, str) and key in about.written and "::" not in about.name
        return torch.empty(0, dtype=x.dtype, device=meta.META) if is_out else meta.like(x)

    try:
        stand_ins = given.mapped(stand_in)
        result = meta.run(operation, stand_ins)
        return of(stand_ins.kwargs.get("out") if result is None else result)
    except Exception:  # meta kernels raise whatever they like
        return None


def _predict_again(operation: Any, given: Arguments) -> Kinds | None:
    """For this very call. A custom operator's meta kernel may also ask which device it is on."""
    if "::" not in operations.describe(operation).name:
        return _predict(operation, given)
    try:
        return of(torch_private.call_on_fakes(operation, given.args, given.kwargs))
    except Exception:
        return _predict(operation, given)


def _changed_in_place(operation: Any, given: Arguments, before: Kinds) -> Mismatch | None:
    after = of(given.args[0])
    if after == before:
        return None
    # A few, such as addbmm_, broadcast the tensor itself to the shape of their result.
    functional, first = operations.functional_form(operation), before[0]
    if functional is not None and first is not None and isinstance(given.args[0], Tensor):
        original = torch.empty(first.shape, dtype=first.dtype, device=meta.META)
        grown = _predict(functional, Arguments([original, *given.args[1:]], given.kwargs))
        if grown == after and given.args[0].dtype == first.dtype:
            return None
    return _first_difference(operation, given, after, before, {})


class Judge(NamedTuple):
    """For one call. `objection` takes its result, and what its formula says of sizes."""

    is_known: bool  # False if only the formula can tell the shapes
    objection: Callable[[Any, Sizes], Mismatch | None]


class Predictions:
    """Asks a meta kernel once for all calls with the same signature."""

    def __init__(self) -> None:
        self._known: dict[Hashable, Kinds | None] = {}

    def judge(self, operation: Any, given: Arguments, signature: Hashable) -> Judge:
        """Call before the operation runs."""
        about = operations.describe(operation)
        in_place = 0 in about.written and torch_private.schema(operation).name.endswith("_")
        if in_place and "::" not in about.name:
            before = of(given.args[0])
            return Judge(True, lambda *_: _changed_in_place(operation, given, before))
        if signature not in self._known:
            self._known[signature] = _predict(operation, given)
        right = self._known[signature]

        def objection(result: Any, sizes: Sizes) -> Mismatch | None:
            found = of(result)
            if right is None or found == right:
                return None
            if not _first_difference(operation, given, found, right, sizes):
                return None
            again = _predict_again(operation, given)  # the signature leaves out values of floats
            self._known[signature] = again
            return _first_difference(operation, given, found, again, sizes) if again else None

        return Judge(right is not None, objection)


def _dtype_by_formula(
    operation: Any, given: Arguments, expected: Expected, found: torch.dtype, is_exact: bool
) -> torch.dtype:
    value, floats = expected.value, _float_dtypes(given)
    if is_exact and not value.is_float:
        return value.dtype if isinstance(value, Stored) else torch.int64
    if not (value.is_float and floats) or operations.describe(operation).name == "bincount":
        return found
    is_state = expected.number or operations.describe(operation).name in _STATISTICS
    allowed: Sequence[torch.dtype] = [*floats, *([torch.float32] if is_state else [])]
    return found if found.to_real() in [each.to_real() for each in allowed] else floats[0]


def against_formula(
    operation: Any, given: Arguments, expected: Expected, result: Tensor
) -> Mismatch | None:
    """A formula may give other dimensions than the kernel, unless the data decides them."""
    found = Kind(result.dtype, tuple(result.shape))
    is_exact = operations.describe(operation).data_decides_shape
    shape = sampling.whole_shape(expected.value.shape, expected.dims, expected.sample)
    if len(shape) != result.ndim and not is_exact:
        fits = not shape or expected.sample or math.prod(shape) == result.numel()
        shape = found.shape if fits else shape
    right = Kind(_dtype_by_formula(operation, given, expected, found.dtype, is_exact), shape)
    return None if found == right else _mismatch(expected.number, found, right, given)
