"""Ranks that must hold the same values do not.

Observes:  a fingerprint of each weight before the steps, and of each gradient in the first step.
Concludes: `ranks_disagree`, if replicas differ. It also gives every rank the others' errors.
Excuses:   shards, which differ by design, and parameters that a `bad_sharding` finding explains.
"""

import dataclasses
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
from suregrad.doctor.checks import Check
from suregrad.doctor.replay.replicas import Replicas
from suregrad.doctor.report import BACKWARD, ERROR, Finding, Report, owner_of
from suregrad.doctor.trace.record import Trace

_SAMPLE, _TOLERANCE = 4096, 1e-4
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

# One rank's fingerprints: by "weights" or "gradients", then by parameter name and `_replica_key`.
_Fingerprints = dict[str, dict[tuple[str, Hashable], tuple[float, float]]]


def _fingerprint(tensor: Tensor | None) -> tuple[float, float]:
    """The norm, and a sample's dot product with a fixed random vector."""
    if tensor is None or not host.is_readable(tensor := host.local(tensor)) or not tensor.numel():
        return 0.0, 0.0
    positions = host.spread(tensor.numel(), _SAMPLE)
    signs = np.random.default_rng(0).standard_normal(len(positions))
    summary = scan.scan(tensor)
    return summary.norm if summary.finite else math.nan, float(host.take(tensor, positions) @ signs)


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


def _differ(found: list[tuple[float, float]]) -> bool:
    """False for a NaN, which non_finite.py reports."""
    return bool((np.ptp(found, axis=0) > _TOLERANCE * max(norm for norm, _ in found)).any())


def _disagreements(ranks: list[_Fingerprints], explained: set[str]) -> Iterator[Finding]:
    for what, fix in _FIXES.items():
        copies = defaultdict(list)
        for rank in ranks:
            for key, fingerprint in rank.get(what, {}).items():
                copies[key].append(fingerprint)
        apart = dict.fromkeys(name for (name, _), found in copies.items() if _differ(found))
        if names := [name for name in apart if name not in explained]:
            message = f"{counted(len(names), 'parameter')}: replicas hold different {what}."
            phase, module = BACKWARD if what == "gradients" else None, owner_of(names)
            yield Finding("ranks_disagree", ERROR, message, fix, names, module=module, phase=phase)


class RanksDisagree(Check):
    order = 200  # last, so that it shares the errors of every other check
    _replicas: Replicas | None = None  # None in a single process, and under `suregrad run`

    def before_steps(self, model: nn.Module, replicas: Replicas, report: Report) -> None:
        self._model, self._replicas = model, replicas if replicas.exist else None
        self._fingerprints: _Fingerprints = {}
        self._note("weights")

    def before_optimizer_step(self, trace: Trace, optimizer: Optimizer) -> None:
        self._note("gradients")

    def after_step_call(self, is_whole_step: bool) -> None:
        if not is_whole_step:
            self._note("gradients")  # in case there is no optimizer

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
        report.findings += _disagreements([fingerprints for fingerprints, _ in everyone], explained)
        report.findings.sort(key=lambda x: (x.severity != ERROR, x.kind in _CONSEQUENCES))
        report.verified["rank"] = len(everyone)
