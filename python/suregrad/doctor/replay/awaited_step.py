"""Tells an accumulation of gradients from a loop that will never call `optimizer.step()`.

At first the two look alike: backward passes, and no step. The wait is given up early only on
evidence: that no code within reach calls `step()`, or that the gradients are thrown away unread.
"""

import dis
import functools
import itertools
import re
from collections.abc import Callable, Iterable
from types import CodeType, MethodType
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from suregrad._core import torch_private
from suregrad.doctor import host, scan
from suregrad.doctor.replay.reach import Reach, is_installed
from suregrad.doctor.report import BACKWARD
from suregrad.doctor.trace.events import Listener, OperationCall
from suregrad.doctor.trace.inventory import memory_of
from suregrad.doctor.trace.record import Trace

# If the code does call step(), it may be that zero_grad() is misplaced inside an accumulation. That
# is best explained once the step has been seen, so this many passes are allowed to be lost.
_MOST_DISCARDED = 32
_CLEARING = "zero", "_foreach_zero", "fill"
_STEPPERS = re.compile("opt|scaler|engine")


class _Code(NamedTuple):
    """What the code within reach says."""

    steps: bool  # it may call step() on an optimizer
    counts: bool  # a function that does so also compares or takes a remainder, as a counter needs
    reads_gradients: bool  # it may update the weights by hand


def _calls_step(code: CodeType) -> bool:
    pairs = itertools.pairwise(dis.get_instructions(code)) if "step" in code.co_names else ()
    owners = [
        str(owner.argval).lower()
        for owner, each in pairs
        if each.opname in ("LOAD_ATTR", "LOAD_METHOD") and each.argval == "step"
    ]
    if is_installed(code.co_filename):  # there `step` is mostly that of a range or a slice
        return any(map(_STEPPERS.search, owners))
    return any("sched" not in owner for owner in owners)


def _counts(code: CodeType) -> bool:
    return any(
        each.opname in ("COMPARE_OP", "BINARY_MODULO") or each.argrepr == "%"
        for each in dis.get_instructions(code)
    )


def _is_cleared(parameter: Tensor) -> bool:
    if parameter.grad is None:
        return True
    gradient = host.local(parameter.grad)
    return scan.is_scannable(gradient) and scan.scan(gradient).all_zero


class AwaitedStep(Listener):
    """`roots` gives the running code, as for `Reach`."""

    def __init__(self, roots: Callable[[], Iterable[Any]]) -> None:
        self._roots = roots
        self._waiting: list[Tensor] = []  # the parameters that the last pass left a gradient in
        self._gradients: Any = WeakIdKeyDictionary()  # the memory of those gradients
        self._passes = self._discarded = 0
        self._is_used = False  # some gradient has served a purpose

    def on_operation(self, call: OperationCall) -> None:
        about = call.about
        if self._waiting and call.place.phase != BACKWARD and not about.is_view:
            reads = any(memory_of(x) in self._gradients for x in call.inputs)
            self._is_used |= reads and about.name not in _CLEARING

    def on_leaf(self, leaf: Tensor) -> None:
        self._is_used |= not isinstance(leaf, nn.Parameter)  # as in an adversarial attack
        if self._waiting:
            self._discarded += all(map(_is_cleared, self._waiting))
            self._waiting = []

    def after_backward(self, trace: Trace) -> None:
        if self._is_used or trace.optimizer.steps:
            return
        self._passes += 1
        gradients = {x: x.grad for x in trace.inventory.trainable if x.grad is not None}
        self._waiting = list(gradients)
        with torch_private.unobserved():
            self._gradients.update({memory_of(host.local(x)): None for x in gradients.values()})

    @functools.cached_property
    def _code(self) -> _Code:
        reach, reads_gradients = Reach(self._roots(), libraries=True), False
        for found in reach:
            if type(found) is MethodType and getattr(found, "__name__", "") == "step":
                return _Code(True, True, True)
            if type(found) is CodeType:
                if _calls_step(found):
                    return _Code(True, _counts(found), True)
                reads_gradients |= "grad" in found.co_names and not is_installed(found.co_filename)
        return _Code(not reach.is_complete, True, reads_gradients)

    def is_in_vain(self, trace: Trace, has_seen_all_code: bool = False) -> bool:
        """Whether to stop waiting for the first step of an optimizer.

        Args:
            has_seen_all_code: The code has run from its start to its end, as a step function has.
        """
        if trace.optimizer.steps or trace.optimizer.has_scaler or not trace.backward.passes:
            return False
        if self._is_used or self._discarded < self._passes - 1:
            return not (self._code.steps or self._code.reads_gradients)
        if not self._code.steps:
            return bool(self._discarded) or not self._code.reads_gradients
        is_due = has_seen_all_code and not self._code.counts
        return self._discarded >= (1 if is_due else _MOST_DISCARDED)
