"""`Monitor`: a light check at each optimizer step, for trouble that starts late."""

import inspect
import itertools
import math
import warnings
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from suregrad import torch_private
from suregrad.distributed import world
from suregrad.doctor import branches, host, scan, updates
from suregrad.doctor.places import BACKWARD, OPTIMIZER
from suregrad.doctor.report import ERROR, WARNING, Finding, Report
from suregrad.doctor.subject import Subject, check_count, check_model, grouped, owner_of
from suregrad.errors import TrainingError, TrainingWarning
from suregrad.text import counted

_ROUND = 4  # checks in which every parameter's update is looked at once, in a small model
_MOST_PROBES = 8
_DIAGNOSE = "Run suregrad.diagnose on this batch, to find the operation behind it."


def _largest(tensors: Sequence[Tensor]) -> list[float]:
    """The largest magnitude in each, or NaN. A device is waited for once."""
    sizes = dict.fromkeys(range(len(tensors)), 0.0)
    by_device: dict[torch.device, list[int]] = {}
    for number, tensor in enumerate(tensors):
        if tensor.is_cpu and scan.is_scannable(tensor):
            summary = scan.scan(tensor)
            sizes[number] = summary.largest if summary.finite else math.nan
        elif tensor.numel():
            by_device.setdefault(tensor.device, []).append(number)
    for numbers in by_device.values():
        norms = torch_private.norms([tensors[number] for number in numbers])
        sizes.update(zip(numbers, torch.stack([x.float() for x in norms]).tolist(), strict=True))
    return list(sizes.values())


def _over_shards(parameters: Sequence[Any], sizes: dict[Tensor, float]) -> dict[Tensor, float]:
    """So that all ranks judge alike: a shard may be zero while its gradient is healthy."""
    by_mesh = defaultdict(list)
    for parameter in filter(world.is_dtensor, parameters):
        by_mesh[parameter.device_mesh].append(parameter)
    joined = dict(sizes)
    for mesh, members in by_mesh.items():
        found = torch.tensor([sizes.get(x, 0.0) for x in members], device=mesh.device_type)
        found = found.nan_to_num(math.inf, math.inf)
        for dim in range(mesh.ndim):
            found = world.reduced(found, mesh.get_group(dim), "MAX")
        joined.update(
            (x, size) for x, size in zip(members, found.tolist(), strict=True) if x in sizes
        )
    return joined


def _is_inner_step(optimizer: Optimizer) -> bool:
    """torch also runs the hooks around `super().step()`, once the parent class has an instance."""
    frame, depth = inspect.currentframe(), 0
    while frame is not None:
        if frame.f_code is torch_private.HOOKED_STEP:
            depth += frame.f_locals.get("self") is optimizer
        frame = frame.f_back
    return depth > 1


def _warn_of(finding: Finding) -> None:
    finding.severity = WARNING
    warnings.warn(str(finding), TrainingWarning, stacklevel=2)


class Monitor:
    """Checks gradients before `optimizer.step()` and weights after it, and raises `TrainingError`.

    A NaN or an infinity in a gradient raises at once, before it reaches the weights. Gradients that
    are zero or missing, and updates that are lost, raise after `patience` checks in a row.

    Args:
        every: Check one step in so many. A NaN in the steps between does reach the weights.
        patience: Counted in checks.
    """

    def __init__(
        self, model: nn.Module, optimizer: Optimizer, *, every: int = 1, patience: int = 3
    ) -> None:
        check_model(model)
        check_count("every", every)
        check_count("patience", patience)
        self._model, self._subject = model, Subject(model, [optimizer])
        self._every, self._patience = every, patience
        self._steps = self._checks = 0
        self._dead: Counter[Tensor] = Counter()
        self._unmoved: Counter[Tensor] = Counter()
        self._parked: Counter[Tensor] = Counter()  # checks in a row at a learning rate of 0
        self._warned_of_rate: set[Tensor] = set()
        self._was_alive: set[Tensor] = set()
        self._came_back: set[Tensor] = set()  # after a gap, as under LayerDrop
        self._warned: set[Tensor] = set()
        self._probes: dict[Tensor, updates.Probe] = {}
        self._alive: list[Tensor] = []
        inner = self._subject.optimizers[0]
        self._handles = [
            inner.register_step_pre_hook(torch_private.opaque_to_compiler(self._before_step)),
            inner.register_step_post_hook(torch_private.opaque_to_compiler(self._after_step)),
        ]

    def close(self) -> None:
        """Removes the hooks. It may be called more than once."""
        for handle in self._handles:
            handle.remove()

    def __enter__(self) -> "Monitor":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _finding(
        self, kind: str, parameters: Sequence[Tensor], what: str, fix: str, phase: str
    ) -> Finding:
        names = Subject(self._model).names_of(parameters)
        message = f"At step {self._steps}, {counted(len(parameters), 'parameter')} {what}"
        return Finding(kind, ERROR, message, fix, names, module=owner_of(names), phase=phase)

    def _stop(self, *findings: Finding) -> NoReturn:
        self._probes = {}
        raise TrainingError(Report(list(findings), verified={"step": self._checks}))

    def _warn(self, parameters: Sequence[Tensor], finding: Finding) -> None:
        if not self._warned.issuperset(parameters):
            self._warned.update(parameters)
            _warn_of(finding)

    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        if _is_inner_step(optimizer):
            return None
        self._probes = {}
        # A GradScaler leaves it to a fused optimizer to skip the step.
        skips = getattr(optimizer, "found_inf", None)
        if skips is not None and bool(skips):
            return None
        self._steps += 1
        if (self._steps - 1) % self._every:
            return None
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if closure is None:
            return self._check(optimizer)
        calls = itertools.count()

        def checked_closure() -> Any:
            loss = closure()
            self._check(optimizer, first=next(calls) == 0)
            return loss

        return (args[0],), {**kwargs, "closure": checked_closure}

    def _check(self, optimizer: Optimizer, first: bool = True) -> None:
        groups = {
            x: group for group, x in grouped(optimizer) if x.requires_grad or x.grad is not None
        }
        with torch.no_grad():
            present = {x: host.local(x.grad) for x in groups if x.grad is not None}
            own = dict(zip(present, _largest(list(present.values())), strict=True))
            sizes = _over_shards(list(groups), own)
            if spoilt := [x for x, size in sizes.items() if not math.isfinite(size)]:
                what = "had NaN or Inf in the gradient. The weights have not been changed."
                self._stop(self._finding("non_finite", spoilt, what, _DIAGNOSE, BACKWARD))
            if first:
                self._checks += 1
                self._alive = [x for x, size in sizes.items() if size > 0]
                self._check_dead(list(groups))
                self._check_rates(groups)
                self._place_probes(groups, own)

    # ---- Gradients that have died ----------------------------------------------------------------

    def _check_dead(self, parameters: list[Tensor]) -> None:
        alive = set(self._alive)
        self._came_back |= alive & self._was_alive & self._dead.keys()
        self._was_alive |= alive
        dead = [x for x in parameters if x not in alive and x.numel()]
        self._dead = Counter({x: self._dead[x] + 1 for x in dead})
        overdue = [x for x in dead if self._dead[x] >= self._patience]
        if not overdue or (alive and self._warned.issuperset(overdue)):
            return
        # Such as LoRA's A, while a warm-up keeps B at zero.
        unborn = [x for x in overdue if x not in self._was_alive and x.grad is not None]
        if unborn and 0 in _largest([host.local(x) for x in self._alive]):
            self._dead.subtract(dict.fromkeys(unborn, self._patience))
            overdue = [x for x in overdue if self._dead[x] >= self._patience]
        idle = branches.idle_branches(self._subject, alive.__contains__)
        excused = {
            x
            for x in overdue
            if x in idle and (idle[x].is_named_expert or not idle[x].leads or x in self._came_back)
        }
        excused |= {x for x in overdue if alive and self._is_optional(x)}
        if found := self._dead_findings([x for x in overdue if x not in excused]):
            self._stop(*(finding for _, finding in found))
        for group, finding in self._dead_findings(list(excused - self._warned)):
            finding.fix = "Nothing, if these batches are not meant to use them."
            self._warn(group, finding)

    def _is_optional(self, parameter: Tensor) -> bool:
        """A part that only some inputs use, such as a vision tower, and that has never trained."""
        name = self._subject.name_of(parameter)
        if name is None or parameter.grad is not None or parameter in self._was_alive:
            return False
        around = (branches.ancestors(each) for each in self._subject.names_of(self._alive))
        ran = {self._subject.modules[each] for names in around for each in names}
        return branches.is_optional(self._subject, name, ran)

    def _dead_findings(self, parameters: list[Tensor]) -> list[tuple[list[Tensor], Finding]]:
        kinds = {
            "zero_gradient": (
                "a gradient of exactly zero",
                [x for x in parameters if x.grad is not None],
            ),
            "no_gradient": ("no gradient", [x for x in parameters if x.grad is None]),
        }
        since = f"for {counted(self._patience, 'check')} in a row."
        fix = f"{_DIAGNOSE} If they are not meant to train, freeze them with requires_grad_(False)."
        return [
            (group, self._finding(kind, group, f"had {what} {since}", fix, BACKWARD))
            for kind, (what, group) in kinds.items()
            if group
        ]

    # ---- Updates that are lost -------------------------------------------------------------------

    def _check_rates(self, groups: dict[Tensor, Any]) -> None:
        parked = [x for x in self._alive if updates.rate_of(groups[x]) == 0]
        self._parked = Counter({x: self._parked[x] + 1 for x in parked})
        overdue = [x for x in parked if self._parked[x] >= self._patience]
        if not self._warned_of_rate.issuperset(overdue):
            self._warned_of_rate.update(overdue)
            what = f"had a learning rate of 0 for {counted(self._patience, 'check')} in a row."
            fix = "Nothing, if that is meant. Otherwise check the group and the schedule's length."
            _warn_of(self._finding("update_lost", overdue, what, fix, OPTIMIZER))

    def _place_probes(self, groups: dict[Tensor, Any], sizes: dict[Tensor, float]) -> None:
        """A few parameters in turn, and all of them for a while once one has failed to move."""
        loudest = max(sizes.values(), default=0.0)
        alive = [x for x in self._alive if sizes[x] > updates.NOISE * loudest]
        alive = [x for x in alive if not updates.is_rate_low(groups[x])]
        if not any(x not in self._warned for x in +self._unmoved) and alive:
            share = min(-(-len(alive) // _ROUND), _MOST_PROBES)
            start = self._checks * share % len(alive)
            chosen = (alive + alive)[start : start + share]
        else:
            chosen = alive
        self._alive = alive
        self._probes = {x: updates.Probe(x, groups[x]) for x in chosen if updates.can_probe(x)}

    def _after_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if not self._probes or _is_inner_step(optimizer):
            return
        probes, self._probes = self._probes, {}
        with torch.no_grad():
            outcomes = {parameter: probe.outcome() for parameter, probe in probes.items()}
        if spoilt := [x for x, (_, finite) in outcomes.items() if not finite]:
            what = "became NaN or Inf in the optimizer, from a finite gradient."
            self._stop(self._finding("non_finite", spoilt, what, _DIAGNOSE, OPTIMIZER))
        for parameter, (moved, _) in outcomes.items():
            self._unmoved[parameter] = 0 if moved else self._unmoved[parameter] + 1
        unmoved = [x for x in self._alive if self._unmoved[x]]
        self._unmoved = Counter({x: self._unmoved[x] for x in unmoved})
        if max(self._unmoved.values(), default=0) < self._patience:
            return
        most = 2 * sum(x.numel() for x in unmoved) > sum(x.numel() for x in self._alive)
        lost = unmoved if most else [x for x in unmoved if self._unmoved[x] >= self._patience]
        if most and len(probes) < len(self._alive):
            self._warned -= set(unmoved)  # look at all of them next time
        elif most or not self._warned.issuperset(lost):
            what = "had a nonzero gradient, but did not move, weight decay aside."
            finding = self._finding("update_lost", lost, what, updates.advice(lost), OPTIMIZER)
            if most:
                self._stop(finding)
            self._warn(lost, finding)
