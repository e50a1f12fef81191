"""Gradients are never zeroed, or are zeroed before they are used.

Observes:  a sample of a few gradients after each backward pass, before the next, and round each
           optimizer step; the operations that read them.
Concludes: `bad_accumulation`, if a gradient that was applied is still there at the next step, or if
           one is cleared unused. It is a warning if that happens once, or between two losses.
Excuses:   a gradient that is read before it is cleared, as for per-task gradients or an adversarial
           example; passes between which any weight moves, as in SAM or a GAN.
"""

from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from suregrad._core import torch_private
from suregrad.doctor.checks import Check, Review
from suregrad.doctor.checks.shared import findings, gradient_samples
from suregrad.doctor.checks.shared.gradient_samples import DISCARDED, NEVER_ZEROED, GradientSample
from suregrad.doctor.report import ERROR, WARNING, Finding
from suregrad.doctor.trace import tape
from suregrad.doctor.trace.events import OperationCall
from suregrad.doctor.trace.inventory import groups_of, memory_of
from suregrad.doctor.trace.places import Place
from suregrad.doctor.trace.record import Trace
from suregrad.doctor.trace.tape import BackwardPass

_KIND = "bad_accumulation"


@dataclass
class _Gradient:
    """One parameter's `.grad`, since the backward pass that last added to it."""

    sample: GradientSample
    place: Place  # of that pass
    carried: str | None  # a severity, if it still holds what an earlier step applied
    applied: str | None = None  # the same, once a step has applied it


class Zeroing(Check):
    order = 47
    subject = "the zeroing of gradients"

    def __init__(self) -> None:
        self._gradients: dict[Tensor, _Gradient] = {}
        self._carried: dict[Tensor, str | None] = {}  # into the running pass
        self._leaves: set[Tensor] = set()  # of the last pass
        self._memory: Any = WeakIdKeyDictionary()  # of all the gradients that it left
        self._was_used = False  # they have served a purpose
        self._took_norm = False
        self._inputs: list[Tensor] = []  # all the running pass's leaves, parameters or not
        self._kept: list[str] = []  # the parameters that held a gradient when one was carried
        self._never_zeroed: Finding | None = None
        self._discarded: Finding | None = None

    def before_pass(self, trace: Trace, backward: BackwardPass) -> None:
        leaves = set(tape.leaves_of(backward.entries))
        is_repeat, self._leaves, self._carried = leaves == self._leaves, leaves, {}
        lost = []
        for parameter, gradient in self._gradients.items():
            factor, severity = gradient.sample.factor_since(), gradient.applied or gradient.carried
            if factor != 0:
                self._carried[parameter] = severity if factor == 1 else severity and WARNING
            elif is_repeat and not (self._was_used or gradient.applied):
                lost.append(gradient)
        if any(self._carried.values()) and not self._kept:
            samples = map(GradientSample.of, trace.inventory.trainable)
            self._kept = trace.inventory.names_of(x.parameter for x in samples if x.is_telling)
        if lost and any(x.sample.parameter in trace.inventory.optimized for x in lost):
            self._note_discarded(trace, lost[0].place, lost[0].place.lines == backward.place.lines)

    def _note_discarded(self, trace: Trace, place: Place, is_one_loop: bool) -> None:
        if is_one_loop or not self._took_norm:
            severity = ERROR if is_one_loop and self._discarded else WARNING
            place = trace.backward.zeroed_at or place
            self._discarded = findings.at(trace, place, _KIND, severity, *DISCARDED)

    def after_pass(self, trace: Trace, backward: BackwardPass) -> None:
        reached = gradient_samples.reached(trace, backward)
        for parameter in reached:
            self._gradients.pop(parameter, None)
        for sample in gradient_samples.of_a_few(reached):
            carried = self._carried.get(sample.parameter)
            self._gradients[sample.parameter] = _Gradient(sample, backward.place, carried)
        self._memory.clear()
        for leaf in (x for x in {*reached, *self._inputs} if x.grad is not None):
            self._memory[gradient_samples.memory(leaf)] = None
        self._was_used = self._took_norm = False
        self._inputs = []

    def on_leaf(self, leaf: Tensor) -> None:
        self._inputs.append(leaf)

    def before_kernel(self, call: OperationCall) -> None:
        if self._was_used or not call.inputs or torch_private.backward_task() >= 0:
            return
        if call.about.written:
            self._was_used = call.trace.inventory.parameter_behind(call.inputs[0]) is not None
        if call.about.name in gradient_samples.NORMS:  # for clipping, or for a log
            self._took_norm = True
        else:
            read = (x for key, x in call.given.tensors() if key not in call.about.written)
            self._was_used |= any(memory_of(x) in self._memory for x in read)

    def on_overflow(self, trace: Trace) -> None:
        self._was_used = True

    def before_optimizer_step(self, trace: Trace, optimizer: Optimizer) -> None:
        self._was_used = True
        for gradient in filter(None, map(self._gradients.get, groups_of(optimizer))):
            if gradient.carried and not gradient.applied and self._never_zeroed is None:
                with torch_private.unobserved():
                    is_there = gradient.sample.factor_since() != 0
                where = trace, gradient.place, _KIND, gradient.carried
                self._never_zeroed = findings.at(*where, *NEVER_ZEROED) if is_there else None

    def after_optimizer_step(self, trace: Trace, optimizer: Optimizer) -> None:
        for gradient in filter(None, map(self._gradients.get, groups_of(optimizer))):
            with torch_private.unobserved():
                gradient.sample = GradientSample.of(gradient.sample.parameter)
            gradient.applied = ERROR
            if not gradient.sample.is_telling:
                del self._gradients[gradient.sample.parameter]

    def after_step_call(self, is_whole_step: bool) -> None:
        """The loop that calls the step in training may be what zeroes the gradients."""
        self._was_used |= not is_whole_step
        for gradient in self._gradients.values():
            gradient.applied = gradient.applied and WARNING

    def conclude(self, review: Review) -> None:
        if self._never_zeroed is not None:
            self._never_zeroed.parameters = self._kept
        if review.root is None and review.trace.optimizer.steps:
            review.report.findings += filter(None, [self._never_zeroed, self._discarded])
