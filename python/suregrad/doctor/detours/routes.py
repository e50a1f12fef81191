"""The four ways round a kernel. Each gives what the kernel should: values, dtypes and layout."""

import contextvars
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from suregrad._core import torch_private
from suregrad._core.argument_checks import HALVES
from suregrad.doctor import host
from suregrad.doctor.detours import decompositions
from suregrad.doctor.reference import meta, operations
from suregrad.doctor.reference.rules import Arguments
from suregrad.doctor.report import Detour
from suregrad.doctor.trace.events import tensors_in

WAYS = CONTIGUOUS, FLOAT32, DECOMPOSITION, CPU = "contiguous", "float32", "decomposition", "cpu"
_SELECTORS = "condition", "mask"  # arguments that must stay bool
_MOST_PREDICTIONS = 4096

_decomposing = contextvars.ContextVar[tuple[Detour, ...]]("decomposing", default=())
_predictions: dict[Hashable, Tensor | None] = {}
_kernel_dtypes: dict[Hashable, list[torch.dtype | None]] = {}


def _named(operation: Any, given: Arguments) -> dict[str, Any]:
    return torch_private.named_arguments(operation, *given)


def computes_values(about: operations.Description) -> bool:
    """False for an operation that is about memory itself, and so cannot work on a copy."""
    moves_memory = about.reshapes_in_place or about.leaves_garbage or about.communicates
    return not (about.is_view or moves_memory or about.name.startswith("as_strided"))


def changed_by(operation: Any, given: Arguments) -> list[Tensor]:
    """The tensors that this call may write to."""
    named = _named(operation, given)
    return tensors_in([named.get(name) for name in torch_private.changed_arguments(operation)])


def _predicted(operation: Any, given: Arguments) -> Tensor | None:
    """The first result's dtype and strides, where the data does not decide them."""
    key = operation, meta.signature([given.args, list(given.kwargs.items())])
    if key not in _predictions:
        if len(_predictions) >= _MOST_PREDICTIONS:
            _predictions.clear()
        _predictions[key] = meta.first_result(operation, given)
    return _predictions.get(key)


# ---- The arguments that the kernel gets instead --------------------------------------------------


def _converted(operation: Any, given: Arguments, convert: Callable[[str, Any], Any]) -> Arguments:
    """A tensor that is passed twice stays one tensor."""
    done: dict[int, Any] = {}

    def each(name: str, value: Any) -> Any:
        if isinstance(value, (list, tuple)):
            return [each(name, item) for item in value]
        if not isinstance(value, Tensor) or name in _SELECTORS:
            return convert(name, value)
        if id(value) not in done:
            done[id(value)] = convert(name, value)
        return done[id(value)]

    values = {name: each(name, value) for name, value in _named(operation, given).items()}
    kwargs = {name: values.pop(name) for name in given.kwargs}
    return Arguments(list(values.values()), kwargs)


def _contiguous(name: str, value: Any) -> Any:
    """Also for a tensor that torch calls contiguous, but that has an offset or odd strides."""
    if not isinstance(value, Tensor):
        return value
    plain = torch.empty(value.shape, device="meta").stride()
    is_plain = value.stride() == plain and not value.storage_offset()
    return value if is_plain else value.clone(memory_format=torch.contiguous_format)


def _on_cpu(name: str, value: Any) -> Any:
    if isinstance(value, torch.device):
        return torch.device("cpu")
    return host.fetch(value) if isinstance(value, Tensor) else value


def _widening(operation: Any, given: Arguments) -> Callable[[str, Any], Any]:
    """Does a pointwise operation's type promotion too, so that its kernel sees only one dtype."""
    functional = operations.functional_form(operation) or operation
    result = _predicted(operation, given) if torch_private.is_pointwise(functional) else None
    promotes = result is not None and result.is_floating_point()
    common = torch.promote_types(result.dtype, torch.float32) if result is not None else None

    def widen(name: str, value: Any) -> Any:
        if isinstance(value, Tensor):
            is_count = not (value.is_floating_point() or value.is_complex() or name in _SELECTORS)
            if promotes and is_count:
                return value.to(common)
            return value.float() if value.dtype in HALVES else value
        if isinstance(value, torch.dtype) and value in HALVES:
            return torch.float32
        return False if name == "half_to_float" else value

    return widen


def _prepared(via: str, operation: Any, given: Arguments) -> Arguments:
    convert = {CONTIGUOUS: _contiguous, CPU: _on_cpu}.get(via) or _widening(operation, given)
    return _converted(operation, given, convert)


def applies(via: str, operation: Any, given: Arguments) -> bool:
    """Whether this way would run the call any differently."""
    if via == DECOMPOSITION:
        return decompositions.find(operation) is not None
    before, after = (
        operations.flat_results(list(_named(operation, each).values()))
        for each in (given, _prepared(via, operation, given))
    )
    return any(
        old is not new if isinstance(old, Tensor) else old != new
        for old, new in zip(before, after, strict=True)
    )


# ---- The results that the caller expects ---------------------------------------------------------


def _device_of(given: Arguments) -> torch.device:
    """A tensor of one number may be on the CPU beside the others."""
    others = (tensor.device for _, tensor in given.tensors() if not tensor.is_cpu)
    return given.kwargs.get("device") or next(others, torch.device("cpu"))


def _dtypes_of_kernel(operation: Any, given: Arguments) -> list[torch.dtype | None]:
    """Saved statistics have other dtypes on each device. One call of its kernel shows them."""
    leaves = operations.flat_results(list(_named(operation, given).values()))
    kinds = [x.dtype if isinstance(x, Tensor) else x for x in leaves]
    key = operation, _device_of(given), *(x for x in kinds if isinstance(x, (bool, torch.dtype)))
    if key not in _kernel_dtypes:
        changed = set(map(id, changed_by(operation, given)))
        spare = given.mapped(lambda key, x: x.clone() if id(x) in changed else x)
        try:
            found = operations.flat_results(torch_private.call_kernel(operation, *spare))
        except RuntimeError:  # the device lacks this kernel, or this dtype for it
            found = []
        _kernel_dtypes[key] = [x.dtype if isinstance(x, Tensor) else None for x in found]
    return _kernel_dtypes[key]


class _Conformer:
    """Gives each new result its device, dtype and strides. Call it on every result, in order."""

    def __init__(self, via: str, operation: Any, given: Arguments, count: int) -> None:
        self._first, self._device = _predicted(operation, given), _device_of(given)
        self._dtypes: dict[int, torch.dtype | None] = {}
        if via != CONTIGUOUS and (count > 1 or self._first is None):
            self._dtypes.update(enumerate(_dtypes_of_kernel(operation, given)))
            halves = [x.dtype for _, x in given.tensors() if x.dtype in HALVES]
            self._narrow = halves[0] if halves and via == FLOAT32 and not self._dtypes else None
        else:
            self._narrow = None
        if via != CONTIGUOUS and self._first is not None:
            self._dtypes[0] = self._first.dtype
        self._inputs, self._number = [tensor for _, tensor in given.tensors()], -1

    def __call__(self, result: Any) -> Any:
        self._number += 1
        if not isinstance(result, Tensor):
            return result
        narrowed = self._narrow if result.is_floating_point() else None
        dtype = self._dtypes.get(self._number) or narrowed or result.dtype
        result = result.to(dtype).to(self._device)
        like = self._first if self._number == 0 else None
        if like is not None and like.shape == result.shape and like.stride() != result.stride():
            return result.new_empty_strided(like.shape, like.stride()).copy_(result)
        # A decomposition may give back its input, where the kernel makes a new tensor.
        is_input = any(torch_private.shares_memory(result, x) for x in self._inputs)
        return result.clone() if is_input else result


def _each(result: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(result, (list, tuple)):
        parts = [_each(part, change) for part in result]
        return parts if isinstance(result, list) else tuple(parts)
    return change(result)


def _finish(via: str, operation: Any, given: Arguments, result: Any, written: list[Tensor]) -> Any:
    """`written` has the new values of the tensors that the call changes."""
    is_out = any(x.is_out for x in torch_private.schema(operation).arguments)
    for old, new in zip(changed_by(operation, given), written, strict=True):
        if not ((is_out or old.shape == new.shape) and torch.can_cast(new.dtype, old.dtype)):
            raise RuntimeError(
                f"{operation} cannot write {new.dtype} of shape {list(new.shape)} to a tensor of "
                f"{old.dtype} and shape {list(old.shape)}."
            )
        if old is not new:
            (old if old.shape == new.shape else old.resize_(new.shape)).copy_(new)
    returns = torch_private.schema(operation).returns
    if not returns:
        return None
    if returns[0].alias_info is not None:  # it returns the arguments that it wrote to
        named = _named(operation, given)
        by_alias = {
            frozenset(x.alias_info.before_set): named.get(x.name)
            for x in torch_private.schema(operation).arguments
            if x.alias_info is not None
        }
        own = [by_alias[frozenset(x.alias_info.before_set)] for x in returns]
        return own[0] if len(own) == 1 else tuple(own)
    count = len(operations.flat_results(result))
    return _each(result, _Conformer(via, operation, given, count))


def _decomposed(detour: Detour, operation: Any, given: Arguments) -> Any:
    function, changed = decompositions.find(operation), changed_by(operation, given)
    assert function is not None
    token = _decomposing.set((*_decomposing.get(), detour))
    try:
        result, written = function(given, changed)
    finally:
        _decomposing.reset(token)
    return _finish(DECOMPOSITION, operation, given, result, written)


def refuse_circle(detour: Detour) -> None:
    """Many of torch's decompositions end at the kernel that they were to avoid."""
    if detour in _decomposing.get():
        raise RuntimeError(
            f"The decomposition of {detour.op} calls {detour.op} again. Take another detour."
        )


def _may_overlap(operation: Any, given: Arguments) -> bool:
    """Whether one item of an in-place foreach operation may write to what another reads."""
    about = operations.describe(operation)
    if not about.name.startswith("_foreach_") or about.written != (0,):
        return False
    return len({x.untyped_storage().data_ptr() for x in given.args[0]}) < len(given.args[0])


def _item(operation: Any, given: Arguments, at: int) -> Arguments:
    def part(name: str, value: Any) -> Any:
        return value[at : at + 1] if isinstance(value, list) or name == "scalars" else value

    args = [part(*each) for each in _named(operation, Arguments(given.args, {})).items()]
    return Arguments(args, given.kwargs)


def run(detour: Detour, operation: Any, given: Arguments) -> Any:
    """The result of one call by this detour."""
    if _may_overlap(operation, given):  # copies made all at once would miss each other's changes
        for at in range(len(given.args[0])):
            run(detour, operation, _item(operation, given, at))
        return None
    if detour.via == DECOMPOSITION:
        return _decomposed(detour, operation, given)
    prepared = _prepared(detour.via, operation, given)
    result = torch_private.call_kernel(operation, *prepared)
    return _finish(detour.via, operation, given, result, changed_by(operation, prepared))
