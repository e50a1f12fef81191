"""Compares what the ranks hold, and gives them all one report."""

import contextlib
import dataclasses
import math
from collections import defaultdict
from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch import distributed as dist
from torch.nn.parallel import DistributedDataParallel

from suregrad import torch_private
from suregrad.distributed import fsdp, world
from suregrad.doctor import host, scan
from suregrad.doctor.evidence import Evidence
from suregrad.doctor.places import BACKWARD
from suregrad.doctor.report import ERROR, Finding, Report
from suregrad.doctor.state import live_instances
from suregrad.doctor.subject import Subject, owner_of
from suregrad.patching import patched
from suregrad.text import counted

_SAMPLE, _TOLERANCE = 4096, 1e-4
_CONSEQUENCES = "zero_gradient", "no_gradient", "update_lost"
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

# By "weights" or "gradients", and the parameter's name: `_copies` and `_fingerprint`.
_Notes = dict[tuple[str, str], tuple[Hashable, Any]]


def _fingerprint(tensor: Tensor | None) -> tuple[float, float]:
    """The norm, and a signed sum of a sample that has about that size."""
    if tensor is None or not host.is_readable(tensor := host.local(tensor)) or not tensor.numel():
        return 0.0, 0.0
    positions = host.spread(tensor.numel(), _SAMPLE)
    signs = np.random.default_rng(0).standard_normal(len(positions))
    summary = scan.scan(tensor)
    return summary.norm if summary.finite else math.nan, float(host.take(tensor, positions) @ signs)


def _differ(prints: list[tuple[float, float]]) -> bool:
    """A NaN is another finding's business."""
    return bool((np.ptp(prints, axis=0) > _TOLERANCE * max(norm for norm, _ in prints)).any())


def _disagreements(ranks: list[_Notes], explained: set[str]) -> Iterator[Finding]:
    prints = defaultdict(list)
    for notes in ranks:
        for (what, name), (copies, found) in notes.items():
            prints[what, name, copies].append(found)
    apart = dict.fromkeys(key[:2] for key, found in prints.items() if _differ(found))
    for what, fix in _FIXES.items():
        if names := [name for kind, name in apart if kind == what and name not in explained]:
            message = f"{counted(len(names), 'parameter')}: replicas hold different {what}."
            phase = BACKWARD if what == "gradients" else None
            yield Finding(
                "ranks_disagree", ERROR, message, fix, names, module=owner_of(names), phase=phase
            )


class Replicas:
    """Notes are taken on each rank alone. `any`, `join_shards` and `conclude` are collective."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._notes: _Notes = {}
        self._wrappers: list[Any] = []
        self._units = fsdp.owners_of(model.modules())
        self.exist = world.is_distributed() and dist.get_world_size() > 1
        if self.exist:
            own = set(model.parameters())
            wrappers = (x for x in live_instances(DistributedDataParallel) if hasattr(x, "reducer"))
            self._wrappers = [x for x in wrappers if own.intersection(x.parameters())]
            self.exist = bool(self._wrappers or self._units) or any(map(world.is_dtensor, own))

    def _copies(self, tensor: Any) -> Hashable:
        """The same on those ranks that must hold the same values. None if no other need."""
        if not world.is_dtensor(tensor):
            groups = [wrapper.process_group for wrapper in self._wrappers]
            return min(dist.get_process_group_ranks(groups[0])) if groups else "all"
        placements, mesh = tensor.placements, tensor.device_mesh
        if any(x.is_partial() for x in placements) or not any(x.is_replicate() for x in placements):
            return None
        pairs = zip(placements, mesh.get_coordinate(), strict=True)
        return int(mesh.mesh.min()), *(
            at for placement, at in pairs if not placement.is_replicate()
        )

    def _note(self, what: str) -> None:
        if not self.exist or any(key[0] == what for key in self._notes):
            return
        with torch_private.unobserved():
            for name, parameter in self._model.named_parameters():
                tensor = parameter if what == "weights" else parameter.grad
                copies = self._copies(parameter if tensor is None else tensor)
                self._notes[what, name] = copies, None if copies is None else _fingerprint(tensor)

    def note_weights(self) -> None:
        for unit in self._units:
            unit.reshard()
        self._note("weights")

    def note_gradients(self) -> None:
        self._note("gradients")

    def any(self, flag: bool) -> bool:
        return any(world.gathered(flag)) if self.exist else flag

    def join_shards(self, subject: Subject, evidence: Evidence) -> None:
        """A parameter is alive, or has moved, if any rank's shard is or has."""
        if not self.exist:
            return
        named = subject.parameters.items()
        own = {name: evidence.history(x) for name, x in named if world.is_dtensor(x)}
        facts = {
            name: (x.had_nonzero_gradient, x.moved, x.ended_at_zero) for name, x in own.items()
        }
        for others, labelled in world.gathered((facts, evidence.saw_labels)):
            evidence.saw_labels |= labelled
            for name in own.keys() & others.keys():
                own[name].had_nonzero_gradient |= others[name][0]
                own[name].moved |= others[name][1]
                own[name].ended_at_zero &= others[name][2]
        evidence.all_shards = True

    @contextlib.contextmanager
    def syncing(self) -> Iterator[None]:
        """Backward reduces the gradients, even in the middle of an accumulation."""
        with contextlib.ExitStack() as stack:
            for wrapper in self._wrappers:
                stack.enter_context(patched(wrapper, "require_backward_grad_sync", True))
            for unit in self._units:
                stack.enter_context(unit.syncing())
            yield

    def conclude(self, report: Report) -> None:
        """Adds where replicas differ, and the errors that only other ranks found."""
        if not self.exist:
            return
        notes = {key: note for key, note in self._notes.items() if note[0] is not None}
        everyone = world.gathered((notes, report.errors))
        known = {(finding.kind, finding.op) for finding in report.errors}
        for rank, (_, errors) in enumerate(everyone):
            new = [x for x in errors if (x.kind, x.op) not in known]
            known |= {(x.kind, x.op) for x in new}
            report.findings += [
                dataclasses.replace(x, message=f"On rank {rank}: {x.message}") for x in new
            ]
        explained = {
            x for each in report.errors if each.kind == "bad_sharding" for x in each.parameters
        }
        report.findings += _disagreements([each for each, _ in everyone], explained)
        report.findings.sort(key=lambda x: (x.severity != ERROR, x.kind in _CONSEQUENCES))
        report.verified["rank"] = len(everyone)
