"""A compiled model does not do what it does eagerly.

Observes:  the loss and gradients of the same steps, run compiled and eagerly with no tracing.
Concludes: `compile_mismatch`, with the first module whose output differs.
Excuses:   as much difference as other rounding and other random numbers make in eager runs.
"""

import contextlib
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from suregrad._core import torch_private
from suregrad._core.text import counted
from suregrad.doctor import host, scan
from suregrad.doctor.checks import Check, Review
from suregrad.doctor.replay.runner import StepRunner
from suregrad.doctor.report import BACKWARD, ERROR, FORWARD, Finding, owner_of
from suregrad.doctor.trace.backward import around_backward
from suregrad.doctor.trace.inventory import groups_of
from suregrad.doctor.trace.record import Trace

_FIX = (
    "Leave this part uncompiled with torch.compiler.disable, or change the version of torch. "
    'If torch.compile(backend="aot_eager") is right, the fault is in code generation.'
)
_SAMPLE = 4096
_LOSS = ""  # the key of the loss, among the parameters' names
_NOISE_RUNS, _NOISE_MARGIN = 3, 4.0


class _Sketch(NamedTuple):
    """Enough of a tensor to tell how far it is from another."""

    norm: float
    sample: host.Array  # scaled to have about that norm too

    def distance(self, other: "_Sketch") -> float:
        gaps = abs(self.norm - other.norm), float(np.linalg.norm(self.sample - other.sample))
        return max(gaps) if all(map(math.isfinite, gaps)) else math.inf


_Pass = dict[str, _Sketch]  # the loss and the gradients of one backward pass


def _sketch(tensor: Tensor | None, size: int, divisor: float) -> _Sketch:
    positions = host.spread(size, _SAMPLE)
    if tensor is None or not host.is_readable(tensor):
        return _Sketch(0.0, np.zeros(len(positions)))
    summary, weight = scan.scan(tensor), math.sqrt(size / max(len(positions), 1))
    norm = summary.norm if summary.finite else math.nan
    return _Sketch(norm / divisor, host.take(tensor, positions) * weight / divisor)


def _is_finite(sketches: _Pass) -> bool:
    return all(math.isfinite(each.norm) for each in sketches.values())


def _mismatch(message: str, names: list[str], module: str | None, phase: str) -> Finding:
    return Finding("compile_mismatch", ERROR, message, _FIX, names, module=module, phase=phase)


class _Comparison:
    def __init__(self, runner: StepRunner, trace: Trace) -> None:
        self._runner, self._scaled = runner, trace.optimizer.has_scaler
        self._calls = runner.calls + 3 * self._scaled  # a GradScaler may skip a few more steps
        dtypes = *trace.operations.dtypes, torch.float32
        coarsest = max(torch.finfo(dtype).eps for dtype in dtypes if dtype.is_floating_point)
        self._epsilon, self._share = coarsest, max(4 * coarsest, 1e-3)

    def _read(self, losses: list[Tensor]) -> _Pass:
        loss = host.local(losses[0])
        # Under a GradScaler the two sides may differ in scale. Dividing by the loss cancels that.
        divisor = (scan.scan(loss).norm or 1.0) if self._scaled else 1.0
        found = {_LOSS: _sketch(loss, loss.numel(), divisor)}
        for name, parameter in self._runner.model.named_parameters():
            if parameter.requires_grad:
                gradient = parameter.grad
                gradient = None if gradient is None or gradient.is_sparse else host.local(gradient)
                found[name] = _sketch(gradient, host.local(parameter).numel(), divisor)
        return found

    def _jitter(self, seed: int) -> None:
        """Changes what a compiler may: the rounding of each weight, and the random numbers."""
        torch.manual_seed(seed)
        with torch_private.unobserved():
            for parameter in self._runner.model.parameters():
                weights = host.local(parameter)
                if weights.is_floating_point() and host.is_readable(weights):
                    weights.data.mul_(1 + self._epsilon * torch.randn_like(weights))

    def _passes(self, stage: str, eager: bool, seed: int | None = None) -> list[_Pass]:
        passes: list[_Pass] = []

        @torch_private.opaque_to_compiler
        def after(losses: list[Tensor]) -> None:
            if torch_private.backward_task() < 0 and losses:
                with torch_private.unobserved(), np.errstate(all="ignore"):
                    passes.append(self._read(losses))

        mode = torch_private.without_compiler if eager else contextlib.nullcontext
        with self._runner.from_snapshot(stage), mode(), around_backward(after=after):
            if seed is not None:
                self._jitter(seed)
            for _ in range(self._calls):
                self._runner.progress.tick()
                self._runner.run()
        return (list(filter(_is_finite, passes))[:1] or passes[:1]) if self._scaled else passes

    def _differing(self, eager: _Pass, compiled: _Pass, others: list[_Pass]) -> list[str]:
        """The keys that differ by more than they do in `others`, the jittered eager passes."""
        largest = max((x.norm for name, x in eager.items() if name != _LOSS), default=0.0)

        def differs(name: str) -> bool:
            right, found = eager[name], compiled[name]
            size = right.norm if name == _LOSS else max(right.norm, 1e-3 * largest)
            noise = max((right.distance(other[name]) for other in others), default=0.0)
            # Dropout can bury a gradient's direction in noise, but not its size.
            drift = max((abs(right.norm - other[name].norm) for other in others), default=0.0)
            resized = abs(right.norm - found.norm) > max(2 * _NOISE_MARGIN * drift, 0.4 * size)
            vanished = (
                found.norm == 0 and right.norm == size > 0 and all(x[name].norm for x in others)
            )
            tolerance = self._share * size + _NOISE_MARGIN * noise
            return vanished or resized or right.distance(found) > tolerance

        return list(filter(differs, eager))

    def run(self) -> Finding | None:
        compiled = self._passes("running the compiled model", eager=False)
        eager = self._passes("running the model eagerly", eager=True)
        noise: list[list[_Pass]] = []
        for number, (right, found) in enumerate(zip(eager, compiled, strict=False)):
            if not noise and self._runner.replicas.any(bool(self._differing(right, found, []))):
                stage = "measuring how much rounding matters"
                noise = [self._passes(stage, True, seed) for seed in range(_NOISE_RUNS)]
            names = self._differing(right, found, [x[number] for x in noise if len(x) > number])
            if self._runner.replicas.any(bool(names)):
                return self._finding(right, found, names) if names else None
        return None

    def _finding(self, eager: _Pass, compiled: _Pass, names: list[str]) -> Finding:
        gradients = [name for name in names if name != _LOSS]
        if _LOSS in names:
            locate = self._runner.cure is None and not self._runner.replicas.exist
            phase, module = FORWARD, self._first_module_differing() if locate else None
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
        return _mismatch(message, gradients, module, phase)

    @contextlib.contextmanager
    def _recording(self, sizes: list[tuple[str, Tensor]]) -> Iterator[None]:
        """Records each module's mean output size, with hooks that cause no graph break."""

        def recorder(name: str) -> Any:
            def record(module: nn.Module, args: Any, output: Any) -> None:
                first = output[0] if isinstance(output, (tuple, list)) and output else output
                if isinstance(first, Tensor) and first.is_floating_point():
                    sizes.append((name, first.detach().float().abs().mean()))

            return record

        with contextlib.ExitStack() as stack:
            for name, module in self._runner.model.named_modules():
                stack.enter_context(module.register_forward_hook(recorder(name)))
            # Code that is compiled already ignores new hooks, and new code must not keep them.
            stack.callback(torch.compiler.reset)
            torch.compiler.reset()
            yield

    def _first_module_differing(self) -> str | None:
        runs: list[dict[str, float]] = []
        for mode in (torch_private.without_compiler, contextlib.nullcontext):
            sizes: list[tuple[str, Tensor]] = []
            with (
                self._runner.from_snapshot("looking for the first module that differs"),
                self._recording(sizes),
                mode(),
                # If the step or the compiler raises, the outputs so far can still be compared.
                contextlib.suppress(Exception),
            ):
                self._runner.run()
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


class CompileMismatch(Check):
    def replay(self, review: Review, runner: StepRunner) -> None:
        report = review.report
        if not review.trace.locator.saw_compiled_call:
            return
        if runner.replicas.any(bool(report.errors)):
            report.unchecked.append("the compiled model: it has an error when run eagerly too")
        elif not review.trace.backward.passes:
            report.unchecked.append("the compiled model: the step does not call backward()")
        else:
            if finding := _Comparison(runner, review.trace).run():
                report.findings.insert(0, finding)
            report.verified["compiled model"] = 1


def judge_later_step(trace: Trace, optimizer: Optimizer, losses: list[Tensor]) -> Finding | None:
    """For `suregrad run`, which cannot repeat a step: looks only for NaN and all-zero gradients."""
    trained = [x for x in groups_of(optimizer) if trace.backward.gradients[x].nonzero]
    found = {x: scan.scan(host.local(x.grad)) for x in trained if x.grad is not None}
    affected = [x for x, summary in found.items() if not summary.finite]
    phase, what = BACKWARD, "NaN or Inf in its gradients"
    if not all(scan.scan(host.local(loss)).finite for loss in losses):
        phase, what, affected = FORWARD, "a loss of NaN or Inf", trained
    elif trace.optimizer.has_scaler:
        return None
    elif not affected and all(summary.all_zero for summary in found.values()):
        what, affected = "no gradient but zeros", trained
    names = trace.inventory.names_of(affected)
    message = f"Run eagerly the model was healthy, but compiled it has {what}."
    return _mismatch(message, names, owner_of(names), phase) if names else None
