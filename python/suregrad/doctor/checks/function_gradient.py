"""A custom autograd Function's backward does not match its forward.

Observes:  the arguments, outputs and gradients of the first calls of each Function in each pass.
Concludes: `wrong_result`, if a gradient disagrees with finite differences of the forward.
Excuses:   a forward that is flat, rough or cannot be run again is left unchecked. It is only a
           warning if the Function gives None, or passes its input on, as gradient reversal does.
"""

import functools
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from suregrad._core import torch_private
from suregrad.doctor import host, scan
from suregrad.doctor.checks import Check, Review
from suregrad.doctor.reference import meta
from suregrad.doctor.reference.rules import Unverifiable
from suregrad.doctor.replay.finite_differences import Disagreement
from suregrad.doctor.replay.functions import FunctionCapture, Recording, float_copies, is_float
from suregrad.doctor.trace import places
from suregrad.doctor.trace.events import FunctionCall

# Calls with the same shapes are tested in each pass until they add up to this many elements.
_ELEMENTS, _MOST_CALLS = 1 << 18, 16
_NO_REFERENCE = "its forward has no reference; its gradients were held to finite differences of it"
_FIX = (
    "Mend this Function's backward, or use the plain torch operations that it replaces. If it "
    "calls a library, check that call's status."
)


class _Wrong(NamedTuple):
    position: int  # of the argument
    found: Disagreement
    returned: bool  # backward gave a tensor for it, and not None
    nonzero: bool


def _add_fault(call: FunctionCall, recording: Recording, wrong: list[_Wrong]) -> None:
    position, found, returned, nonzero = wrong[0]
    x, site = recording.args[position], call.backward_site
    passes_on = any(
        y is not None and y.shape == x.shape and not scan.scan(x, y).different
        for y in recording.outputs
    )
    what = "a wrong gradient" if nonzero else "a gradient of zeros" if returned else "no gradient"
    which = " and ".join(str(each.position) for each in wrong)
    description = (
        f"gave {what} for argument{'s' * (len(wrong) > 1)} {which}: along one direction its "
        f"backward has a slope of {found.claimed:.4g}, where finite differences of its forward "
        f"give {found.measured:.4g} (tolerance {found.tolerance:.1g})"
    )
    if call.trace.captures:
        site.capture = FunctionCapture(recording, position, found)
    certain = returned and not (passes_on and nonzero)
    fix = _FIX if certain else f"Nothing, if the Function is meant to do that. Otherwise: {_FIX}"
    call.trace.operations.surrogates.add(call.name)
    call.trace.operations.add_fault(site, description, fix, certain)


class FunctionGradient(Check):
    """`call.notes[self]` holds the Recording of each call that is being tested."""

    order = 20

    def __init__(self) -> None:
        self._elements: Counter[Hashable] = Counter()  # tested so far, by pass, Function and shapes
        self._verified = 0

    def before_function(self, call: FunctionCall, args: Sequence[Any], kwargs: Any) -> None:
        tensors = [each for each in args if isinstance(each, Tensor)]
        if not any(each.requires_grad for each in tensors):
            return
        key = call.trace.backward.passes, call.function, meta.signature(list(args))
        if self._elements[key] < _ELEMENTS:
            self._elements[key] += max(sum(x.numel() for x in tensors), _ELEMENTS // _MOST_CALLS)
            try:
                call.notes[self] = Recording(call.function, args, kwargs)
            except Unverifiable as reason:
                call.skip(str(reason))

    def _keeps_recording(self, call: FunctionCall) -> bool:
        if not call.is_self_contained and call.notes.pop(self, None):
            call.skip("it communicates or runs a backward pass, so it cannot be run again")
        return self in call.notes

    def after_function(self, call: FunctionCall, outputs: Sequence[Any]) -> None:
        if self._keeps_recording(call):
            call.notes[self].outputs = float_copies(outputs)

    def before_function_backward(self, call: FunctionCall, upstream: Sequence[Any]) -> None:
        if self in call.notes:
            call.notes[self].upstream = float_copies(upstream)

    def after_function_backward(self, call: FunctionCall, gradients: Any, edges: Any) -> None:
        if self._keeps_recording(call):
            try:
                with torch_private.modes_off(), torch.no_grad(), np.errstate(all="ignore"):
                    self._test(call, call.notes.pop(self), gradients, edges)
            except Unverifiable as reason:
                call.skip(str(reason))

    def _test(self, call: FunctionCall, recording: Recording, gradients: Any, edges: Any) -> None:
        if (slopes := recording.slope_test()) is None:
            return
        wrong = []
        for position, gradient, edge in zip(recording.devices, gradients, edges, strict=True):
            x = recording.args[position]
            if edge is None or not is_float(x) or x.numel() == 0:
                continue
            claimed = np.zeros(x.shape) if gradient is None else host.values(gradient)
            if not np.isfinite(claimed).all():
                continue
            try:
                found = slopes.check(functools.partial(recording.rerun, position), x, claimed)
            except Unverifiable as reason:
                call.skip(f"for argument {position}, {reason}")
                call.trace.operations.surrogates.add(call.name)
                continue
            self._verified += 1
            if found:
                wrong.append(_Wrong(position, found, gradient is not None, bool(claimed.any())))
                call.backward_site.parameters += places.leaves_from([edge])
        call.skip(_NO_REFERENCE)
        if wrong:
            _add_fault(call, recording, wrong)

    def find_causes(self, review: Review) -> None:
        review.report.verified["custom gradient"] = self._verified
