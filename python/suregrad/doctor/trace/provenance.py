"""Follows NaNs, infinities and all-zero tensors from the operation that made them.

Many are harmless, such as the -inf in a mask. So the memory of such a tensor is only marked with
the call where its values began, and outputs inherit the marks of their inputs. A mark matters once
it reaches the loss, a gradient or a weight.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from suregrad.doctor import host, scan
from suregrad.doctor.scan import Summary
from suregrad.doctor.trace.inventory import Inventory, memory_of
from suregrad.doctor.trace.places import Site

LOSS, GRADIENTS, WEIGHTS = "the loss", "the gradients", "the weights"


class NonFinite(NamedTuple):
    """The mark of a tensor that holds a NaN or an Inf."""

    site: Site
    what: str  # "NaN" or "Inf"
    remark: str = ""  # a sentence about the operation's inputs
    given: bool = False  # no traced operation made it: `site` is the first call that read it
    is_mask: bool = False  # an Inf put there on purpose, so whatever turns it into NaN is the cause


class Zeros(NamedTuple):
    """The mark of a tensor that is all zeros."""

    site: Site
    filled: bool = False  # created as zeros, as by torch.zeros, rather than computed
    empty: bool = False  # computed from an empty tensor, as for an expert that got no token
    waits_for: frozenset[Tensor] = frozenset()  # the all-zero parameters that it was computed from


class Arrival(NamedTuple):
    """The first NaN or Inf that reached a place where it does harm."""

    origin: NonFinite | None  # None if it came from code that the dispatcher does not see
    reached: str  # LOSS, GRADIENTS or WEIGHTS
    parameters: list[Tensor]


class Producer(NamedTuple):
    """The call that made a tensor."""

    inputs: Sequence[Tensor]
    site: Callable[[], Site]  # called only for a new mark, which most calls never need
    constants: Sequence[Any] = ()
    is_wrong: bool = False  # its result disagrees with the reference


class _Inherited(NamedTuple):
    has_nan: bool
    mark: NonFinite


def _what(summary: Summary) -> str:
    return "NaN" if summary.nans else "Inf"


class Provenance:
    def __init__(self, inventory: Inventory) -> None:
        self._inventory = inventory
        self._non_finite: Any = WeakIdKeyDictionary()
        self._zeros: Any = WeakIdKeyDictionary()
        self.arrival: Arrival | None = None

    @property
    def origin(self) -> Site | None:
        """The call that made the NaN or Inf which did harm, if one did and the call is known."""
        return self.arrival.origin.site if self.arrival and self.arrival.origin else None

    def non_finite_in(self, tensor: Tensor) -> NonFinite | None:
        return self._non_finite.get(memory_of(tensor))  # type: ignore[no-any-return]

    def zeros_in(self, tensor: Tensor) -> Zeros | None:
        return self._zeros.get(memory_of(tensor))  # type: ignore[no-any-return]

    def note_arrival(self, reached: str, tensors: list[Tensor], parameters: list[Tensor]) -> None:
        """These tensors, which are losses, gradients or weights, hold a NaN or an Inf."""
        marks = [self.non_finite_in(host.local(tensor)) for tensor in tensors]
        origin = min(filter(None, marks), key=lambda mark: mark.site.order, default=None)
        if self.arrival is None:
            self.arrival = Arrival(origin, reached, parameters)
        elif not self.arrival.parameters:
            self.arrival = self.arrival._replace(parameters=parameters)

    def mark(self, producer: Producer, output: Tensor, in_place: bool = False) -> None:
        if not scan.is_scannable(output):
            return
        summary, memory = scan.scan(output), memory_of(output)
        if not summary.finite:
            self._non_finite[memory] = self._origin(producer, summary, output if in_place else None)
        elif memory in self._non_finite and _is_all_of(output, memory):
            del self._non_finite[memory]
        if summary.all_zero:
            self._zeros[memory] = self._cause_of_zeros(producer, output if in_place else None)
        else:
            self._zeros.pop(memory, None)

    def mark_parameter(self, producer: Producer, parameter: Tensor) -> None:
        """Scans a parameter at its first use, before an in-place operation can change it."""
        if self.non_finite_in(parameter) or not scan.is_scannable(parameter):
            return
        if not (summary := scan.scan(parameter)).finite:
            self._non_finite[memory_of(parameter)] = self._given(producer, parameter, summary)

    def _origin(self, producer: Producer, made: Summary, overwritten: Tensor | None) -> NonFinite:
        if producer.is_wrong:
            return NonFinite(producer.site(), _what(made))
        inherited, largest = [], 0.0
        for tensor in filter(scan.is_scannable, producer.inputs):
            mark = self.non_finite_in(tensor)
            if tensor is overwritten:
                inherited += [_Inherited(mark.what == "NaN", mark)] if mark else []
            elif not (summary := scan.scan(tensor)).finite:
                mark = mark or self._given(producer, tensor, summary)
                inherited.append(_Inherited(summary.nans > 0, mark))
            else:
                largest = max(largest, summary.largest)
        if inherited:
            # Prefer a NaN to an Inf, an accident to a mask, and then the earliest.
            has_nan, mark = min(
                inherited, key=lambda x: (not x.has_nan, x.mark.is_mask, x.mark.site.order)
            )
            if has_nan or not (mark.is_mask and made.nans):
                return mark
            return NonFinite(producer.site(), "NaN", "An input holds infinities, as a mask would.")
        is_mask = any(isinstance(x, float) and math.isinf(x) for x in producer.constants)
        remark = f"Its inputs are finite, and at most {largest:.3g} in size."
        return NonFinite(producer.site(), _what(made), remark, is_mask=is_mask and not made.nans)

    def _given(self, producer: Producer, tensor: Tensor, summary: Summary) -> NonFinite:
        name = self._inventory.name_of(self._inventory.parameter_behind(tensor))
        holder = f"The parameter {name}" if name else f"Its input of shape {list(tensor.shape)}"
        mask = not (name or summary.nans) and host.is_readable(tensor)
        mask = mask and bool(host.values(tensor).max() < math.inf)
        return NonFinite(producer.site(), _what(summary), f"{holder} held it already.", True, mask)

    def _cause_of_zeros(self, producer: Producer, overwritten: Tensor | None) -> Zeros:
        marks, waits = [], set()
        for tensor in producer.inputs:
            parameter = self._inventory.parameter_behind(tensor)
            if tensor.numel() == 0 and tensor.is_floating_point():
                return Zeros(producer.site(), empty=True)
            if parameter is None:
                marks += [mark] if (mark := self.zeros_in(tensor)) else []
            elif tensor is not overwritten and scan.is_scannable(tensor):
                waits |= {parameter} if scan.scan(tensor).all_zero else set()
        waits.update(*(mark.waits_for for mark in marks))
        computed = [mark for mark in marks if not mark.filled]
        if producer.is_wrong or not marks or (not computed and len(marks) < len(producer.inputs)):
            return Zeros(producer.site(), filled=not producer.inputs, waits_for=frozenset(waits))
        first = min(computed or marks, key=lambda mark: mark.site.order)
        return first._replace(empty=any(x.empty for x in marks), waits_for=frozenset(waits))

    def mark_function_output(self, producer: Producer, output: Tensor) -> None:
        """Keeps the mark from an operation inside the Function, which is the more exact."""
        earlier = self.non_finite_in(output)
        self.mark(producer, output)
        if earlier and self.non_finite_in(output):
            self._non_finite[memory_of(output)] = earlier


def _is_all_of(tensor: Tensor, memory: Any) -> bool:
    """Whether the tensor covers its whole storage, and is not a slice of it."""
    return memory is tensor or bool(tensor.numel() * tensor.element_size() >= memory.nbytes())
