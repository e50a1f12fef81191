"""Gradients are zeroed, clipped or unscaled at the wrong moment.

Observes:  a sample of a few gradients after each backward pass, before the next, and round each
           optimizer step; the operations that read or write them.
Concludes: `bad_accumulation`, if a gradient that was applied is still there at the next step; if
           one is cleared unused; if it is clipped between micro-batches, after the step, or while a
           GradScaler's scale is still on it. `wrong_gradient`, if it changes with no operation.
Excuses:   a gradient that is read before it is cleared, as for per-task gradients or an adversarial
           example; one that another optimizer's step separates from the next, as in a GAN.
"""

import itertools
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from suregrad._core import torch_private
from suregrad.doctor import host, scan
from suregrad.doctor.checks import Check, Review
from suregrad.doctor.checks.shared import findings
from suregrad.doctor.checks.shared.gradient_samples import DISCARDED, NEVER_ZEROED, GradientSample
from suregrad.doctor.replay.state import live_instances
from suregrad.doctor.report import ERROR, OPTIMIZER, WARNING, Finding
from suregrad.doctor.trace import tape
from suregrad.doctor.trace.dispatch import UNSCALE
from suregrad.doctor.trace.events import OperationCall
from suregrad.doctor.trace.inventory import groups_of, memory_of
from suregrad.doctor.trace.places import Place
from suregrad.doctor.trace.record import Trace
from suregrad.doctor.trace.tape import BackwardPass

_WATCHED = 4  # parameters of each backward pass
_SMALLEST_SOUND_NORM = 0.01  # to which anyone clips
_CLEARS = ("zero", "_foreach_zero", "fill")
_NORMS = ("linalg_vector_norm", "_foreach_norm", "norm")

_CLIPPED_EARLY = (
    "The gradients are clipped between micro-batches, so the earlier ones count for less.",
    "Clip once, after the last backward pass and before optimizer.step().",
)
_CLIPPED_LATE = (
    "The gradients are clipped after the optimizer has used them, so the clipping does nothing.",
    "Clip between backward() and optimizer.step().",
)
_STILL_SCALED = (
    "The loss was multiplied by a GradScaler's scale, but the optimizer steps on gradients that "
    "were never unscaled or checked for overflow.",
    "Call scaler.step(optimizer) and scaler.update() in place of optimizer.step().",
)
_CHANGED_UNSEEN = (
    "A gradient changed between backward and the optimizer's step, but no operation wrote to it.",
    "Look for an extension or NumPy code that writes to a gradient's memory. If there is none, the "
    "device or its driver is at fault.",
)


class _Gradient:
    """One parameter's `.grad`, since the backward pass that last added to it."""

    def __init__(self, sample: GradientSample, place: Place, carried: str | None) -> None:
        self.sample, self.place = sample, place
        self.carried = carried  # a severity, if it still holds what an earlier step applied
        self.applied: str | None = None  # the same, once a step has applied it
        self.memory = memory_of(host.local(sample.parameter.grad))  # type: ignore[arg-type]
        self.written_at: Place | None = None


def _is_scaled(backward: BackwardPass) -> bool:
    """Whether a GradScaler's scale is a factor of the loss."""
    scales = [torch_private.loss_scale(x) for x in live_instances(torch.amp.GradScaler)]
    factors = [x.kept.tensor for entry in backward.entries[-3:] for x in entry.refs if x.kept]
    return any(x is not None and torch_private.shares_memory(x, y) for x in scales for y in factors)


def _norm(parameters: Iterable[Tensor]) -> float:
    gradients = [host.local(x.grad) for x in parameters if x.grad is not None]
    return float(sum(scan.scan(x).norm ** 2 for x in filter(scan.is_scannable, gradients)) ** 0.5)


class BadAccumulation(Check):
    order = 47
    subject = "the zeroing and clipping of gradients"

    def __init__(self) -> None:
        self._gradients: dict[Tensor, _Gradient] = {}
        self._carried: dict[Tensor, str | None] = {}  # into the running pass
        self._leaves: Any = WeakIdKeyDictionary()  # the memory of the last pass's leaves' gradients
        self._reached: set[Tensor] = set()  # by the last pass
        self._findings: dict[str, Finding] = {}
        self._is_scaled: bool | None = None
        self._begin_interval()

    def _begin_interval(self) -> None:
        """Forgets what has happened since the last backward pass."""
        self._was_used = self._was_unscaled = self._in_step = self._took_norm = False

    def _note(self, trace: Trace, place: Place, severity: str, text: tuple[str, str]) -> None:
        kind = "wrong_gradient" if text is _CHANGED_UNSEEN else "bad_accumulation"
        self._findings.setdefault(text[1], findings.at(trace, place, kind, severity, *text))

    # ---- Backward passes -------------------------------------------------------------------------

    def before_pass(self, trace: Trace, backward: BackwardPass) -> None:
        if self._is_scaled is None:
            self._is_scaled = _is_scaled(backward)
        self._carried, leaves = {}, set(tape.leaves_of(backward.entries))
        is_same_model, self._reached = leaves == self._reached, leaves
        for parameter, gradient in self._gradients.items():
            factor, severity = gradient.sample.factor_since(), gradient.applied or gradient.carried
            if factor != 0:
                self._carried[parameter] = severity if factor == 1 else severity and WARNING
            if gradient.applied or not is_same_model or (leaves and parameter not in leaves):
                continue
            if factor == 0 and not self._was_used and parameter in trace.inventory.optimized:
                is_same_loop = gradient.place.lines == backward.place.lines
                self._note(trace, gradient.place, ERROR if is_same_loop else WARNING, DISCARDED)
            elif factor and factor < 1 and self._took_norm and gradient.written_at:
                self._note(trace, gradient.written_at, WARNING, _CLIPPED_EARLY)
        self._leaves.clear()

    def after_pass(self, trace: Trace, backward: BackwardPass) -> None:
        leaves = dict.fromkeys(tape.leaves_of(backward.entries))
        for leaf in (x for x in leaves if x.grad is not None):
            self._leaves[memory_of(host.local(leaf.grad))] = leaf  # type: ignore[arg-type]
        trainable = trace.inventory.trainable or list(leaves)
        reached = [x for x in trainable if x in leaves] or trainable
        samples = filter(lambda x: x.is_telling, map(GradientSample.of, reversed(reached)))
        for parameter in reached:
            self._gradients.pop(parameter, None)
        for sample in itertools.islice(samples, _WATCHED):
            carried = self._carried.get(sample.parameter)
            self._gradients[sample.parameter] = _Gradient(sample, backward.place, carried)
        self._begin_interval()

    # ---- Between backward and the step -----------------------------------------------------------

    def before_kernel(self, call: OperationCall) -> None:
        if self._in_step or not self._gradients or torch_private.backward_task() >= 0:
            return
        name, given = call.about.name, call.given.tensors()
        written = {id(memory_of(x)) for key, x in given if key in call.about.written}
        touched = [x for x in self._gradients.values() if id(x.memory) in written]
        moves_weights = (
            written and call.trace.inventory.parameter_behind(call.inputs[0]) is not None
        )
        reads = name not in _CLEARS and any(memory_of(x) in self._leaves for x in call.inputs)
        self._took_norm |= name in _NORMS and not call.grad_enabled
        self._was_used |= bool(moves_weights) or (reads and name not in _NORMS and not written)
        if name == UNSCALE and touched:
            self._before_unscaling(call, touched[0])
        for gradient in touched:
            gradient.written_at = call.place
            if gradient.applied and self._took_norm and name in ("mul", "_foreach_mul"):
                self._note(call.trace, call.place, WARNING, _CLIPPED_LATE)

    def _before_unscaling(self, call: OperationCall, gradient: _Gradient) -> None:
        factor, was_unscaled, self._was_unscaled = (
            gradient.sample.factor_since(),
            self._was_unscaled,
            True,
        )
        if was_unscaled or factor == 1 or gradient.written_at is None:
            return
        scales = [x.get_scale() for x in live_instances(torch.amp.GradScaler)]
        scale, norm = max(scales, default=1.0), _norm(call.trace.inventory.trainable)
        is_clipped = factor is None or (self._took_norm and 0 < factor < 1)
        if is_clipped and scale > 1 and norm / scale < _SMALLEST_SOUND_NORM:
            message = (
                f"The gradients are clipped while the GradScaler's scale of {scale:g} is still on "
                f"them. Unscaled, their norm is then only {norm / scale:.2g}."
            )
            fix = "Call scaler.unscale_(optimizer) before you clip."
            is_certain = factor is not None and norm / scale < _SMALLEST_SOUND_NORM / 10
            self._note(
                call.trace, gradient.written_at, ERROR if is_certain else WARNING, (message, fix)
            )

    def on_overflow(self, trace: Trace) -> None:
        self._was_used = True

    # ---- The step --------------------------------------------------------------------------------

    def before_optimizer_step(self, trace: Trace, optimizer: Optimizer) -> None:
        self._in_step = True
        for gradient in filter(None, map(self._gradients.get, groups_of(optimizer))):
            factor, current = gradient.sample.factor_since(), gradient.sample.parameter.grad
            if factor == 0 or gradient.applied:
                continue
            if gradient.carried:
                self._note(trace, gradient.place, gradient.carried, NEVER_ZEROED)
            if (
                self._is_scaled
                and not self._was_unscaled
                and factor == 1
                and not trace.optimizer.has_scaler
            ):
                self._note(
                    trace, trace.locator.here()._replace(phase=OPTIMIZER), WARNING, _STILL_SCALED
                )
            is_same_memory = memory_of(host.local(current)) is gradient.memory  # type: ignore[arg-type]
            if (
                factor != 1
                and is_same_memory
                and not (gradient.written_at or trace.operations.collectives)
            ):
                self._note(trace, gradient.place, WARNING, _CHANGED_UNSEEN)

    def after_optimizer_step(self, trace: Trace, optimizer: Optimizer) -> None:
        self._in_step, self._was_used, self._took_norm = False, True, False
        for gradient in filter(None, map(self._gradients.get, groups_of(optimizer))):
            with torch_private.unobserved():
                sample = GradientSample.of(gradient.sample.parameter)
            if sample.is_telling:
                gradient.sample, gradient.applied = sample, ERROR
            else:
                del self._gradients[sample.parameter]

    def after_step_call(self, is_whole_step: bool) -> None:
        """The loop that calls the step in training may be what zeroes the gradients."""
        self._was_used |= not is_whole_step
        for gradient in self._gradients.values():
            gradient.applied = gradient.applied and WARNING

    def conclude(self, review: Review) -> None:
        if review.root is None and review.trace.optimizer.steps:
            review.report.findings += self._findings.values()
