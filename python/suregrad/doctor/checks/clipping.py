"""Gradients are clipped or unscaled at the wrong moment.

Observes:  the operations that write to a few gradients, from one backward pass to the next.
Concludes: `bad_accumulation`, if they are clipped before backward, between micro-batches, after the
           step, or while a GradScaler's scale is still on them; or if that scale is never taken
           off. A `wrong_gradient` warning, if one changes before the step with no operation.
Excuses:   clipping of scaled gradients to a limit that is scaled too.
"""

import math

import torch
from torch.optim import Optimizer

from suregrad._core import torch_private
from suregrad.doctor import host, scan
from suregrad.doctor.checks import Check, Review
from suregrad.doctor.checks.shared import findings, gradient_samples
from suregrad.doctor.checks.shared.gradient_samples import GradientSample
from suregrad.doctor.replay.state import live_instances
from suregrad.doctor.report import ERROR, OPTIMIZER, WARNING, Finding
from suregrad.doctor.trace.dispatch import UNSCALE
from suregrad.doctor.trace.events import OperationCall
from suregrad.doctor.trace.inventory import groups_of, memory_of
from suregrad.doctor.trace.places import Line, Place
from suregrad.doctor.trace.record import Trace
from suregrad.doctor.trace.tape import BackwardPass

_SMALLEST_SOUND_NORM = 0.01  # to which anyone clips
# What to say, and the fix.
_CLIPPED_EARLY = (
    "The gradients are clipped between micro-batches, so the earlier ones count for less.",
    "Clip once, after the last backward pass and before optimizer.step().",
)
_CLIPPED_LATE = (
    "The gradients are clipped after the optimizer has used them, so the clipping does nothing.",
    "Clip between backward() and optimizer.step().",
)
_CLIPS_NOTHING = (
    "clip_grad_norm_ finds no gradients here, so the clipping does nothing.",
    "Clip after backward() and before optimizer.step(). Call model.parameters() anew each time: "
    "it is a generator, which can be read only once.",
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


def _is_scaled(backward: BackwardPass) -> bool:
    """Whether a GradScaler's scale is a factor of the loss."""
    scales = [torch_private.loss_scale(x) for x in live_instances(torch.amp.GradScaler)]
    factors = [x.kept.tensor for entry in backward.entries[-3:] for x in entry.refs if x.kept]
    return any(x is not None and torch_private.shares_memory(x, y) for x in scales for y in factors)


def _norm(trace: Trace) -> float:
    gradients = [host.local(x.grad) for x in trace.inventory.trainable if x.grad is not None]
    return math.hypot(*(scan.scan(x).norm for x in filter(scan.is_scannable, gradients)))


class _Gradient:
    """One parameter's `.grad`, since the last backward pass."""

    def __init__(self, sample: GradientSample, place: Place) -> None:
        self.sample, self.place = sample, place
        self.memory = gradient_samples.memory(sample.parameter)
        self.written_at: Place | None = None
        self.is_applied = self.is_unscaled = False


class Clipping(Check):
    order = 48
    subject = "the clipping and scaling of gradients"

    def __init__(self) -> None:
        self._gradients: list[_Gradient] = []
        self._findings: dict[str, Finding] = {}
        self._clips: dict[tuple[Line, ...], bool] = {}  # whether each has only ever been idle
        self._is_scaled: bool | None = None
        self._in_step = self._took_norm = False

    def _note(self, trace: Trace, place: Place, severity: str, text: tuple[str, str]) -> None:
        kind = "wrong_gradient" if text is _CHANGED_UNSEEN else "bad_accumulation"
        self._findings.setdefault(text[1], findings.at(trace, place, kind, severity, *text))

    def before_pass(self, trace: Trace, backward: BackwardPass) -> None:
        if self._is_scaled is None:
            self._is_scaled = _is_scaled(backward)
        reached = set(gradient_samples.reached(trace, backward)) if self._took_norm else set()
        for gradient in (x for x in self._gradients if x.sample.parameter in reached):
            factor = None if gradient.is_applied else gradient.sample.factor_since()
            if factor and 0 < factor < 1 and gradient.written_at:
                self._note(trace, gradient.written_at, WARNING, _CLIPPED_EARLY)
        self._gradients = []

    def after_pass(self, trace: Trace, backward: BackwardPass) -> None:
        samples = gradient_samples.of_a_few(gradient_samples.reached(trace, backward))
        self._gradients = [_Gradient(sample, backward.place) for sample in samples]
        self._in_step = self._took_norm = False

    def on_operation(self, call: OperationCall) -> None:
        """With no gradient to clip, all that clip_grad_norm_ does is to make a 0 to return."""
        if call.place.torch_function == "clip_grad_norm_":
            is_idle = call.about.name == "lift_fresh" or not self._gradients
            self._clips[call.place.lines] = self._clips.get(call.place.lines, True) and is_idle

    def before_kernel(self, call: OperationCall) -> None:
        if self._in_step or not self._gradients:
            return
        name = call.about.name
        self._took_norm |= name in gradient_samples.NORMS and not call.grad_enabled
        written = {id(memory_of(x)) for key, x in call.given.tensors() if key in call.about.written}
        for gradient in (x for x in self._gradients if id(x.memory) in written):
            if name == UNSCALE and not gradient.is_unscaled:
                gradient.is_unscaled = True
                self._before_unscaling(call.trace, gradient)
            elif gradient.is_applied and self._took_norm and name in ("mul", "_foreach_mul"):
                self._note(call.trace, call.place, WARNING, _CLIPPED_LATE)
            gradient.written_at = call.place

    def _before_unscaling(self, trace: Trace, gradient: _Gradient) -> None:
        factor = gradient.sample.factor_since()
        is_clipped = factor is None or (self._took_norm and 0 < factor < 1)
        if gradient.written_at is None or not is_clipped:
            return
        scale = max((x.get_scale() for x in live_instances(torch.amp.GradScaler)), default=1.0)
        if scale > 1 and (norm := _norm(trace) / scale) < _SMALLEST_SOUND_NORM:
            message = (
                f"The gradients are clipped while the GradScaler's scale of {scale:g} is still on "
                f"them. Unscaled, their norm is then only {norm:.2g}."
            )
            is_certain = factor is not None and norm < _SMALLEST_SOUND_NORM / 10
            text = message, "Call scaler.unscale_(optimizer) before you clip."
            self._note(trace, gradient.written_at, ERROR if is_certain else WARNING, text)

    def before_optimizer_step(self, trace: Trace, optimizer: Optimizer) -> None:
        self._in_step, groups = True, groups_of(optimizer)
        for gradient in self._gradients:
            parameter = gradient.sample.parameter
            if parameter not in groups or gradient.is_applied:
                continue
            gradient.is_applied = True
            with torch_private.unobserved():
                factor = gradient.sample.factor_since()
                is_in_place = gradient_samples.memory(parameter) is gradient.memory
            if self._is_scaled and factor == 1 and not trace.optimizer.has_scaler:
                self._note(trace, gradient.place, WARNING, _STILL_SCALED)
            is_explained = gradient.written_at or trace.operations.collectives
            if factor != 1 and is_in_place and not is_explained:
                self._note(trace, gradient.place, WARNING, _CHANGED_UNSEEN)

    def after_optimizer_step(self, trace: Trace, optimizer: Optimizer) -> None:
        self._in_step = self._took_norm = False

    def conclude(self, review: Review) -> None:
        for lines in (x for x, is_idle in self._clips.items() if is_idle):
            self._note(review.trace, Place(OPTIMIZER, lines=lines), WARNING, _CLIPS_NOTHING)
        if review.root is None and review.trace.optimizer.steps:
            review.report.findings += self._findings.values()
