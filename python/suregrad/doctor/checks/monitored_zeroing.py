"""Gradients are never zeroed, or are zeroed too often. This is the Monitor's view of it.

Observes:  one parameter's `.grad`, just before each backward pass adds to it.
Concludes: `bad_accumulation`, after `patience` checks in a row, if the gradient that a step applied
           is still there; a warning, if one pass's gradient is gone when the next arrives.
Excuses:   passes between which the weights move or another optimizer steps, as in SAM or a GAN;
           passes for the input's gradient, as in adversarial training.
"""

import contextlib

from torch import Tensor
from torch.utils.hooks import unserializable_hook

from suregrad._core import torch_private
from suregrad.doctor.checks import Check, MonitoredStep
from suregrad.doctor.checks.shared.gradient_samples import DISCARDED, NEVER_ZEROED, GradientSample
from suregrad.doctor.checks.shared.other_optimizers import OtherOptimizers
from suregrad.doctor.report import BACKWARD, ERROR, WARNING, Finding
from suregrad.doctor.trace.tape import ModelCall


class MonitoredZeroing(Check):
    order = 86

    def __init__(self) -> None:
        self._hooks = contextlib.ExitStack()
        self._applied: GradientSample | None = None  # until the next backward pass
        self._version: int | None = None  # of the weight, when a pass last added to its gradient
        self._is_carried = self._is_discarded = self._needs_input_gradient = False
        self._carried = self._discarded = 0  # checks in a row
        self._others: OtherOptimizers | None = None

    def _watch(self, parameter: Tensor) -> None:
        def before(gradient: Tensor) -> None:
            with torch_private.unobserved():
                self._before_adding(parameter)

        def after(parameter: Tensor) -> None:
            self._version = torch_private.version(parameter)

        hook = unserializable_hook(torch_private.opaque_to_compiler(before))
        self._hooks.enter_context(parameter.register_hook(hook))
        self._hooks.enter_context(parameter.register_post_accumulate_grad_hook(after))

    def _before_adding(self, parameter: Tensor) -> None:
        if self._applied is not None:
            self._is_carried, self._applied = self._applied.factor_since() == 1, None
        elif parameter.grad is None or not GradientSample.of(parameter).is_telling:
            self._is_carried = False
            self._is_discarded |= self._version == torch_private.version(parameter)

    def monitor_forward(self, step: MonitoredStep, call: ModelCall) -> None:
        self._needs_input_gradient |= any(x.requires_grad for x in call.arguments)

    def monitor_gradients(self, step: MonitoredStep) -> None:
        self._hooks.close()
        self._carried = (self._carried + 1) * self._is_carried
        self._discarded = (self._discarded + 1) * self._is_discarded
        if self._carried >= step.patience:
            message = f"At step {step.number}: {NEVER_ZEROED[0]}"
            step.stop(Finding("bad_accumulation", ERROR, message, NEVER_ZEROED[1], phase=BACKWARD))
        if self._discarded and not self._needs_input_gradient:
            self._others = self._others or OtherOptimizers(step)
            if self._discarded == max(step.patience, 2) and not self._others.have_stepped():
                message = f"At step {step.number}: {DISCARDED[0]}"
                step.warn(
                    Finding("bad_accumulation", WARNING, message, DISCARDED[1], phase=BACKWARD)
                )

    def monitor_weights(self, step: MonitoredStep) -> None:
        self._is_carried = self._is_discarded = False
        self._version = None
        # The largest gradient is neither rounding noise nor that of a branch that is seldom used.
        dense = [
            x for x in step.nonzero if x.requires_grad and x.is_leaf and x.ndim <= 1
        ] or step.nonzero
        if (
            dense
            and (sample := GradientSample.of(max(dense, key=step.sizes.__getitem__))).is_telling
        ):
            self._applied = sample
            self._watch(sample.parameter)

    def stop_monitoring(self) -> None:
        self._hooks.close()
