"""Compares compiled steps with the same steps run eagerly, with no hook on the model."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from suregrad import torch_private
from suregrad.doctor import host, scan
from suregrad.doctor.evidence import Evidence
from suregrad.doctor.observer import around_backward
from suregrad.doctor.places import BACKWARD, FORWARD
from suregrad.doctor.report import ERROR, Finding
from suregrad.doctor.steps import Setting, Steps
from suregrad.doctor.subject import owner_of
from suregrad.text import counted

FIX = (
    "Leave this part uncompiled with torch.compiler.disable, or change the version of torch. "
    'If torch.compile(backend="aot_eager") is right, the fault is in code generation.'
)
_SAMPLE = 4096
_LOSS = ""  # no parameter has this name
_NOISE_RUNS, _NOISE_MARGIN = 3, 4.0


class _Sketch(NamedTuple):
    """Enough of a tensor to tell how far it is from another."""

    norm: float
    sample: host.Array  # scaled to have about that norm too

    def distance(self, other: "_Sketch") -> float:
        gaps = abs(self.norm - other.norm), float(np.linalg.norm(self.sample - other.sample))
        return max(gaps) if all(map(math.isfinite, gaps)) else math.inf


Pass = dict[str, _Sketch]  # the loss and the gradients of one backward pass


def _sketch(tensor: Tensor | None, size: int, divisor: float) -> _Sketch:
    positions = host.spread(size, _SAMPLE)
    if tensor is None or not host.is_readable(tensor):
        return _Sketch(0.0, np.zeros(len(positions)))
    summary, weight = scan.scan(tensor), math.sqrt(size / max(len(positions), 1))
    norm = summary.norm if summary.finite else math.nan
    return _Sketch(norm / divisor, host.take(tensor, positions) * weight / divisor)


def _is_finite(sketches: Pass) -> bool:
    return all(math.isfinite(each.norm) for each in sketches.values())


class Comparison:
    def __init__(self, steps: Steps, evidence: Evidence, calls: int, setting: Setting) -> None:
        self._steps, self._setting, self._scaled = steps, setting, evidence.scales_loss
        self._calls = calls + 3 * self._scaled  # either side may overflow once more
        coarsest = max(
            torch.finfo(x).eps for x in (*evidence.dtypes, torch.float32) if x.is_floating_point
        )
        self._epsilon, self._share = coarsest, max(4 * coarsest, 1e-3)

    def _read(self, losses: list[Tensor]) -> Pass:
        loss = host.local(losses[0])
        # Under a GradScaler the two sides may differ in scale. Dividing by the loss cancels that.
        divisor = (scan.scan(loss).norm or 1.0) if self._scaled else 1.0
        found = {_LOSS: _sketch(loss, loss.numel(), divisor)}
        for name, parameter in self._steps.model.named_parameters():
            if parameter.requires_grad:
                gradient = parameter.grad
                gradient = None if gradient is None or gradient.is_sparse else host.local(gradient)
                found[name] = _sketch(gradient, host.local(parameter).numel(), divisor)
        return found

    def _jitter(self, seed: int) -> None:
        """Another rounding of every weight and other random numbers, as a compiler may bring."""
        torch.manual_seed(seed)
        with torch_private.unobserved():
            for parameter in self._steps.model.parameters():
                weights = host.local(parameter)
                if weights.is_floating_point() and host.is_readable(weights):
                    weights.data.mul_(1 + self._epsilon * torch.randn_like(weights))

    def _passes(self, stage: str, eager: bool, seed: int | None = None) -> list[Pass]:
        passes: list[Pass] = []

        @torch_private.opaque_to_compiler
        def after(losses: list[Tensor]) -> None:
            if torch_private.backward_task() < 0 and losses:
                with torch_private.unobserved(), np.errstate(all="ignore"):
                    passes.append(self._read(losses))

        mode = torch_private.without_compiler if eager else contextlib.nullcontext
        with (
            self._steps.afresh(stage, self._setting),
            mode(),
            around_backward(lambda losses: None, after),
        ):
            if seed is not None:
                self._jitter(seed)
            for _ in range(self._calls):
                self._steps.progress.tick()
                self._steps.take()
        return (list(filter(_is_finite, passes))[:1] or passes[:1]) if self._scaled else passes

    def _apart(self, eager: Pass, compiled: Pass, others: list[Pass]) -> list[str]:
        loudest = max((x.norm for name, x in eager.items() if name != _LOSS), default=0.0)

        def is_apart(name: str) -> bool:
            right, found = eager[name], compiled[name]
            size = right.norm if name == _LOSS else max(right.norm, 1e-3 * loudest)
            noise = max((right.distance(other[name]) for other in others), default=0.0)
            # Dropout can bury a gradient's direction in noise, but not its size.
            drift = max((abs(right.norm - other[name].norm) for other in others), default=0.0)
            resized = abs(right.norm - found.norm) > max(2 * _NOISE_MARGIN * drift, 0.4 * size)
            vanished = (
                found.norm == 0 and right.norm == size > 0 and all(x[name].norm for x in others)
            )
            return (
                vanished
                or resized
                or right.distance(found) > self._share * size + _NOISE_MARGIN * noise
            )

        return list(filter(is_apart, eager))

    def run(self, locate: bool) -> Finding | None:
        compiled = self._passes("running the compiled model", eager=False)
        eager = self._passes("running the model eagerly", eager=True)
        noise: list[list[Pass]] = []
        for number, (right, found) in enumerate(zip(eager, compiled, strict=False)):
            if not noise and self._steps.replicas.any(bool(self._apart(right, found, []))):
                stage = "measuring how much rounding matters"
                noise = [self._passes(stage, True, seed) for seed in range(_NOISE_RUNS)]
            names = self._apart(right, found, [x[number] for x in noise if len(x) > number])
            if self._steps.replicas.any(bool(names)):
                return self._finding(right, found, names, locate) if names else None
        return None

    def _finding(self, eager: Pass, compiled: Pass, names: list[str], locate: bool) -> Finding:
        gradients = [name for name in names if name != _LOSS]
        if _LOSS in names:
            phase, module = FORWARD, self._first_module_apart() if locate else None
            found, right = (each[_LOSS].sample.sum() for each in (compiled, eager))
            message = (
                f"The compiled model's loss is {found:.6g}, but run eagerly it is {right:.6g}."
            )
        else:
            phase, module, last = BACKWARD, owner_of(gradients[-1:]), gradients[-1]
            message = (
                f"The compiled model gives other gradients than the same model run eagerly, for "
                f"{counted(len(gradients), 'parameter')}. That of {last} has norm "
                f"{compiled[last].norm:.4g} for {eager[last].norm:.4g}, and is "
                f"{eager[last].distance(compiled[last]):.3g} away."
            )
        return Finding(
            "compile_mismatch", ERROR, message, FIX, gradients, module=module, phase=phase
        )

    @contextlib.contextmanager
    def _recording(self, sizes: list[tuple[str, Tensor]]) -> Iterator[None]:
        """These hooks only add outputs to a compiled graph, and so do not split it."""

        def recorder(name: str) -> Any:
            def record(module: nn.Module, args: Any, output: Any) -> None:
                first = output[0] if isinstance(output, (tuple, list)) and output else output
                if isinstance(first, Tensor) and first.is_floating_point():
                    sizes.append((name, first.detach().float().abs().mean()))

            return record

        with contextlib.ExitStack() as stack:
            for name, module in self._steps.model.named_modules():
                stack.enter_context(module.register_forward_hook(recorder(name)))
            # What was compiled ignores new hooks, and what is compiled now must not outlive them.
            stack.callback(torch.compiler.reset)
            torch.compiler.reset()
            yield

    def _first_module_apart(self) -> str | None:
        runs: list[dict[str, float]] = []
        for mode in (torch_private.without_compiler, contextlib.nullcontext):
            sizes: list[tuple[str, Tensor]] = []
            with (
                self._steps.afresh("looking for the first module that differs", self._setting),
                self._recording(sizes),
                mode(),
                # Whatever the step or the compiler then raises, the outputs so far still tell.
                contextlib.suppress(Exception),
            ):
                self._steps.take()
            runs.append({})
            for name, size in sizes:
                runs[-1].setdefault(name, float(size))
        eager, compiled = runs
        shared = [name for name in eager if name in compiled and math.isfinite(eager[name])]
        for share in (0.2, self._share):
            for name in shared:
                if not abs(compiled[name] - eager[name]) <= share * eager[name]:
                    return name
        return None
