"""Ranks that must hold the same values do not.

Observes:  a fingerprint of each weight before and after the steps, and of each gradient in the
           first step. `suregrad run` and a Monitor compare the weights of ranks that have the same
           gradients, through the process group's store, so that no rank waits for another.
Concludes: `ranks_disagree`, if replicas differ. It also gives every rank the others' errors.
Excuses:   shards, which differ by design, and parameters that a `bad_sharding` finding explains.
"""

import dataclasses
import functools
import hashlib
import itertools
import json
import math
from collections import defaultdict
from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch import distributed as dist
from torch.optim import Optimizer

from suregrad._core import torch_private
from suregrad._core.text import counted
from suregrad.distributed import world
from suregrad.doctor import host, scan
from suregrad.doctor.checks import Check, MonitoredStep, Review
from suregrad.doctor.checks.shared.monitored import largest
from suregrad.doctor.replay.replicas import Replicas
from suregrad.doctor.report import BACKWARD, ERROR, OPTIMIZER, Finding, Report, owner_of
from suregrad.doctor.trace.inventory import groups_of
from suregrad.doctor.trace.record import Trace

_SAMPLE, _TOLERANCE = 4096, 1e-4
# The same update of the same weights can differ only by float32's rounding, on unlike hardware.
_UPDATE_TOLERANCE = 1e-6
_LONGEST_PAUSE = 1024  # a Monitor compares at checks 2, 4, 8 and so on, and then this far apart
_CONSEQUENCES = "zero_gradient", "no_gradient", "update_lost"  # listed after their likely causes
_FIXES = {
    "gradients": (
        "Call the DDP wrapper itself, not ddp.module, and take the last micro-batch out of "
        "no_sync(). Under FSDP, shard the root too. Under tensor parallelism, make replicated "
        "parameters DTensors."
    ),
    "weights": (
        "Give every rank the same weights before training: the same seed or checkpoint, or a "
        "broadcast. Change them on all ranks alike."
    ),
}
_UPDATED = "updated weights"
_PARTED = (
    "had the same gradients on all replicas, but different weights after the optimizer's step."
)
_SAME_UPDATE = (
    "Give every rank the same learning rate, schedule, clipping and optimizer state, and step them "
    "all alike. An optimizer that draws random numbers needs the same seed on each."
)
_numbers = itertools.count()  # a rank's first `_Postings` belongs with the others' first, and so on

# One rank's fingerprints: by a key of _FIXES or _UPDATED, then by parameter name and replica.
_Fingerprints = dict[str, dict[tuple[str, Hashable], tuple[float, float]]]


def _fingerprint(tensor: Tensor | None) -> tuple[float, float]:
    """The norm, and a sample's dot product with a fixed random vector."""
    if tensor is None or not host.is_readable(tensor := host.local(tensor)) or not tensor.numel():
        return 0.0, 0.0
    positions = host.spread(tensor.numel(), _SAMPLE)
    signs = np.random.default_rng(0).standard_normal(len(positions))
    summary = scan.scan(tensor)
    return summary.norm if summary.finite else math.nan, float(host.take(tensor, positions) @ signs)


def _fine_fingerprint(tensor: Tensor, reads_all: bool) -> tuple[float, float]:
    """As `_fingerprint`, but both numbers are of one element's size, so a small update shows."""
    if not host.is_readable(tensor := host.local(tensor)) or not tensor.numel():
        return 0.0, 0.0
    sample = host.take(tensor, host.spread(tensor.numel(), _SAMPLE))
    signs = np.random.default_rng(0).standard_normal(len(sample))
    size = float(np.sqrt(np.mean(np.square(sample))))
    if reads_all and scan.is_scannable(tensor):
        size = scan.scan(tensor).norm / math.sqrt(tensor.numel())
    return size, float(sample @ signs) / math.sqrt(len(sample))


def _replica_key(tensor: Any, replicas: Replicas) -> Hashable:
    """Ranks with equal keys must hold equal values. None if no other rank has a copy."""
    if not world.is_dtensor(tensor):
        groups = [wrapper.process_group for wrapper in replicas.wrappers]
        return min(dist.get_process_group_ranks(groups[0])) if groups else "all"
    placements, mesh = tensor.placements, tensor.device_mesh
    if any(x.is_partial() for x in placements) or not any(x.is_replicate() for x in placements):
        return None
    pairs = zip(placements, mesh.get_coordinate(), strict=True)
    return int(mesh.mesh.min()), *(at for placement, at in pairs if not placement.is_replicate())


def _differ(found: list[tuple[float, float]], tolerance: float = _TOLERANCE) -> bool:
    """False for a NaN, which non_finite.py reports."""
    return bool((np.ptp(found, axis=0) > tolerance * max(norm for norm, _ in found)).any())


def _apart(ranks: list[_Fingerprints], what: str, tolerance: float) -> list[str]:
    copies = defaultdict(list)
    for rank in ranks:
        for key, fingerprint in rank.get(what, {}).items():
            copies[key].append(fingerprint)
    return list({name: None for (name, _), found in copies.items() if _differ(found, tolerance)})


def _disagreements(ranks: list[_Fingerprints], explained: set[str]) -> Iterator[Finding]:
    for what, fix in _FIXES.items():
        if names := [name for name in _apart(ranks, what, _TOLERANCE) if name not in explained]:
            message = f"{counted(len(names), 'parameter')}: replicas hold different {what}."
            phase, module = BACKWARD if what == "gradients" else None, owner_of(names)
            yield Finding("ranks_disagree", ERROR, message, fix, names, module=module, phase=phase)


def _parted_at_update(ranks: list[_Fingerprints]) -> Iterator[Finding]:
    """Only what was bitwise equal before counts, because Adam magnifies a gradient's rounding."""
    if any(_apart(ranks, what, _TOLERANCE) for what in _FIXES):
        return
    unequal = {name for what in _FIXES for name in _apart(ranks, what, 0.0)}
    if names := [x for x in _apart(ranks, _UPDATED, _UPDATE_TOLERANCE) if x not in unequal]:
        message, module = f"{counted(len(names), 'parameter')} {_PARTED}", owner_of(names)
        yield Finding(
            "ranks_disagree", ERROR, message, _SAME_UPDATE, names, module=module, phase=OPTIMIZER
        )


class _Postings:
    """Compares this rank's weights with those of the first replica that has had its gradients."""

    def __init__(self, model: nn.Module) -> None:
        self._replicas = Replicas(model)

    @functools.cached_property
    def _store(self) -> Any:
        return torch_private.default_store(f"suregrad/weights/{next(_numbers)}")

    def parted(self, step: int, sizes: dict[Tensor, float]) -> list[Tensor]:
        """`sizes` has the largest magnitude in each of this rank's gradients."""
        if not self._replicas.exist:
            return []
        keys = {
            x: _replica_key(x, self._replicas) for x in sizes if not self._replicas.is_flattened(x)
        }
        by_key: defaultdict[Hashable, list[Tensor]] = defaultdict(list)
        for parameter, key in keys.items():
            by_key[key] += [parameter] if key is not None and sizes[parameter] else []
        found = []
        for key, members in by_key.items():
            own = [_fine_fingerprint(x, reads_all=False) for x in members]
            gradients = hashlib.sha256(
                repr((key, [sizes[x] for x in members])).encode()
            ).hexdigest()
            first = (
                self._store.compare_set(f"{step}/{gradients}", "", json.dumps(own)) if own else "[]"
            )
            pairs = zip(members, own, json.loads(first), strict=True)
            found += [x for x, *pair in pairs if _differ(pair, _UPDATE_TOLERANCE)]
        return found


class RanksDisagree(Check):
    order = 200  # last, so that it shares the errors of every other check
    _replicas: Replicas | None = None  # None in a single process, and under `suregrad run`

    def __init__(self) -> None:
        self._calls = 0  # of the step, under `diagnose`
        self._postings: _Postings | None = None
        self._parted: list[Tensor] = []  # under `suregrad run`

    def before_steps(self, model: nn.Module, replicas: Replicas, report: Report) -> None:
        self._model, self._replicas = model, replicas if replicas.exist else None
        self._fingerprints: _Fingerprints = {}
        self._note("weights")

    def before_optimizer_step(self, trace: Trace, optimizer: Optimizer) -> None:
        self._note("gradients")
        steps = trace.optimizer.steps
        if self._replicas is None and world.is_distributed() and steps[optimizer]:
            self._postings = self._postings or _Postings(nn.ModuleList(trace.inventory.models))
            with torch_private.unobserved():
                held = groups_of(optimizer)
                sizes = largest({x: host.local(x.grad) for x in held if x.grad is not None})
                self._parted = self._parted or self._postings.parted(steps.total(), sizes)

    def conclude(self, review: Review) -> None:
        review.add("ranks_disagree", self._parted, _PARTED, _SAME_UPDATE, phase=OPTIMIZER)

    def monitor_gradients(self, step: MonitoredStep) -> None:
        is_due = step.checks > 1 and (
            step.checks.bit_count() == 1 or not step.checks % _LONGEST_PAUSE
        )
        if is_due and world.is_distributed():
            self._postings = self._postings or _Postings(step.model)
            if parted := self._postings.parted(step.number, step.local_sizes):
                step.stop(step.finding("ranks_disagree", parted, _PARTED, _SAME_UPDATE, OPTIMIZER))

    def after_step_call(self, is_whole_step: bool) -> None:
        if not is_whole_step:
            self._note("gradients")  # in case there is no optimizer
        self._calls += 1
        if self._replicas is not None:
            self._note_updated(self._replicas)

    def _note_updated(self, replicas: Replicas) -> None:
        """Not in the optimizer's hook, because a step may share its new weights after that."""
        found = self._fingerprints[_UPDATED] = {}
        with torch_private.unobserved():
            for name, parameter in self._model.named_parameters():
                key = _replica_key(parameter, replicas)
                if (
                    parameter.requires_grad
                    and key is not None
                    and not replicas.is_flattened(parameter)
                ):
                    found[name, (key, self._calls)] = _fine_fingerprint(parameter, reads_all=True)

    def _note(self, what: str) -> None:
        if self._replicas is None or what in self._fingerprints:
            return
        found = self._fingerprints[what] = {}
        with torch_private.unobserved():
            for name, parameter in self._model.named_parameters():
                tensor = parameter if what == "weights" else parameter.grad
                key = _replica_key(parameter if tensor is None else tensor, self._replicas)
                if key is not None and not self._replicas.is_flattened(parameter):
                    found[name, key] = _fingerprint(tensor)

    def finish(self, report: Report) -> None:
        if self._replicas is None:
            return
        everyone = self._replicas.gathered((self._fingerprints, report.errors))
        known = {(finding.kind, finding.op) for finding in report.errors}
        for rank, (_, errors) in enumerate(everyone):
            new = [x for x in errors if (x.kind, x.op) not in known]
            known |= {(x.kind, x.op) for x in new}
            for finding in new:
                message = f"On rank {rank}: {finding.message}"
                report.findings.append(dataclasses.replace(finding, message=message))
        bad_sharding = [finding for finding in report.errors if finding.kind == "bad_sharding"]
        explained = {name for finding in bad_sharding for name in finding.parameters}
        ranks = [fingerprints for fingerprints, _ in everyone]
        report.findings += [*_disagreements(ranks, explained), *_parted_at_update(ranks)]
        report.findings.sort(key=lambda x: (x.severity != ERROR, x.kind in _CONSEQUENCES))
        report.verified["rank"] = len(everyone)
