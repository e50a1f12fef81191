"""Follows NaNs, infinities and all-zero tensors from the operation that made them.

Many are harmless, such as a mask's -inf. So a tensor only carries a mark, which becomes a finding
if it reaches the loss, a gradient or a weight.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from suregrad.doctor import host, scan
from suregrad.doctor.places import Site
from suregrad.doctor.scan import Summary
from suregrad.doctor.subject import Subject, memory_of


class NonFinite(NamedTuple):
    site: Site
    what: str  # "NaN" or "Inf"
    remark: str = ""  # on the operation's inputs
    given: bool = False  # it was in an input that no watched operation wrote
    deliberate: bool = False  # a mask's, so an operation that turns it into NaN is the cause


class Zeros(NamedTuple):
    site: Site
    filled: bool = False  # made as zeros, not computed to be
    empty: bool = False  # a sum over no rows
    waits_for: frozenset[Tensor] = frozenset()  # parameters that are zero now, but may move


class Reading(NamedTuple):
    """What one operation read, and how to name it."""

    inputs: Sequence[Tensor]
    site: Callable[[], Site]
    constants: Sequence[Any] = ()
    at_fault: bool = False


def _what(summary: Summary) -> str:
    return "NaN" if summary.nans else "Inf"


class Provenance:
    def __init__(self, subject: Subject) -> None:
        self._subject = subject
        self._non_finite: Any = WeakIdKeyDictionary()
        self._zeros: Any = WeakIdKeyDictionary()

    def non_finite_in(self, tensor: Tensor) -> NonFinite | None:
        return self._non_finite.get(memory_of(tensor))  # type: ignore[no-any-return]

    def zeros_in(self, tensor: Tensor) -> Zeros | None:
        return self._zeros.get(memory_of(tensor))  # type: ignore[no-any-return]

    def observe(self, reading: Reading, output: Tensor, in_place: bool = False) -> None:
        if not scan.is_scannable(output):
            return
        summary, memory = scan.scan(output), memory_of(output)
        if not summary.finite:
            self._non_finite[memory] = self._origin(reading, summary, output if in_place else None)
        elif memory in self._non_finite and _is_all_of(output, memory):
            del self._non_finite[memory]
        if summary.all_zero:
            self._zeros[memory] = self._cause_of_zeros(reading, output if in_place else None)
        else:
            self._zeros.pop(memory, None)

    def observe_parameter(self, reading: Reading, parameter: Tensor) -> None:
        """At its first use. An operation that overwrites it later cannot show what it held."""
        if self.non_finite_in(parameter) or not scan.is_scannable(parameter):
            return
        if not (summary := scan.scan(parameter)).finite:
            self._non_finite[memory_of(parameter)] = self._given(reading, parameter, summary)

    def _origin(self, reading: Reading, made: Summary, overwritten: Tensor | None) -> NonFinite:
        if reading.at_fault:
            return NonFinite(reading.site(), _what(made))
        inherited, largest = [], 0.0
        for tensor in filter(scan.is_scannable, reading.inputs):
            mark = self.non_finite_in(tensor)
            if tensor is overwritten:
                inherited += [(mark.what == "NaN", mark)] if mark else []
            elif not (summary := scan.scan(tensor)).finite:
                inherited.append((summary.nans > 0, mark or self._given(reading, tensor, summary)))
            else:
                largest = max(largest, summary.largest)
        if inherited:
            has_nan, mark = min(
                inherited, key=lambda x: (not x[0], x[1].deliberate, x[1].site.order)
            )
            if has_nan or not (mark.deliberate and made.nans):
                return mark
            return NonFinite(reading.site(), "NaN", "An input holds infinities, as a mask would.")
        deliberate = any(isinstance(x, float) and math.isinf(x) for x in reading.constants)
        remark = f"Its inputs are finite, and at most {largest:.3g} in size."
        return NonFinite(
            reading.site(), _what(made), remark, deliberate=deliberate and not made.nans
        )

    def _given(self, reading: Reading, tensor: Tensor, summary: Summary) -> NonFinite:
        name = self._subject.name_of(self._subject.parameter_behind(tensor))
        holder = f"The parameter {name}" if name else f"Its input of shape {list(tensor.shape)}"
        mask = not (name or summary.nans) and host.is_readable(tensor)
        mask = mask and bool(host.values(tensor).max() < math.inf)
        return NonFinite(reading.site(), _what(summary), f"{holder} held it already.", True, mask)

    def _cause_of_zeros(self, reading: Reading, overwritten: Tensor | None) -> Zeros:
        marks, waits = [], set()
        for tensor in reading.inputs:
            parameter = self._subject.parameter_behind(tensor)
            if tensor.numel() == 0 and tensor.is_floating_point():
                return Zeros(reading.site(), empty=True)
            if parameter is None:
                marks += [mark] if (mark := self.zeros_in(tensor)) else []
            elif tensor is not overwritten and scan.is_scannable(tensor):
                waits |= {parameter} if scan.scan(tensor).all_zero else set()
        waits.update(*(mark.waits_for for mark in marks))
        computed = [mark for mark in marks if not mark.filled]
        if reading.at_fault or not marks or (not computed and len(marks) < len(reading.inputs)):
            return Zeros(reading.site(), filled=not reading.inputs, waits_for=frozenset(waits))
        first = min(computed or marks, key=lambda mark: mark.site.order)
        return first._replace(empty=any(x.empty for x in marks), waits_for=frozenset(waits))

    def observe_boundary(self, reading: Reading, output: Tensor) -> None:
        """For an output of a custom Function, which may have been written behind our back."""
        earlier = self.non_finite_in(output)
        self.observe(reading, output)
        if earlier and self.non_finite_in(output):
            self._non_finite[memory_of(output)] = earlier


def _is_all_of(tensor: Tensor, memory: Any) -> bool:
    return memory is tensor or bool(tensor.numel() * tensor.element_size() >= memory.nbytes())
