"""Every step, or every rank, gets the same batch.

Observes:  a checksum of the tensors that the model is given, until two steps differ.
Concludes: `suspect_setup`, if all the steps have one batch although there is more data; or if all
           the ranks of a data-parallel model have one batch.
Excuses:   `diagnose`, which repeats its batch by design; one tensor that is all the data, as in
           full-batch training; a few steps on one batch with a clipped ratio, as in PPO.
"""

import contextlib
import gc
import zlib
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch import distributed as dist
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from suregrad._core import storage, torch_private
from suregrad.distributed import fsdp, world
from suregrad.doctor import host
from suregrad.doctor.checks import Check, MonitoredStep, Review
from suregrad.doctor.checks.shared import findings, scores
from suregrad.doctor.replay.replicas import Replicas
from suregrad.doctor.replay.state import live_instances
from suregrad.doctor.report import WARNING, Finding, Report
from suregrad.doctor.trace.inventory import memory_of
from suregrad.doctor.trace.record import Trace
from suregrad.doctor.trace.tape import BackwardPass, ModelCall

_KIND = "suspect_setup"
_MONITORED_STEPS = 5  # more than policy gradient methods take on one batch
_STEP_FIX = (
    "Make the data loader's iterator and set the seed once, before the loop, and advance the "
    "index. Nothing, if you mean to overfit one batch."
)
_RANK_MESSAGE = "Every rank got the same batch, so they all compute one gradient."
_RANK_FIX = (
    "Use a DistributedSampler, or shard the data by rank, or add the rank to the data's seed."
)


def _is_part_of_more(tensors: list[Tensor]) -> bool:
    """Whether the largest is a slice of memory of which the step leaves half unread."""
    largest = max(tensors, key=Tensor.numel)
    memory: Any = memory_of(largest)
    size = sum(storage.span(x) * x.element_size() for x in tensors if memory_of(x) is memory)
    return memory is not largest and bool(memory.nbytes() >= 2 * size)


def _has_several_batches(loader: DataLoader[Any]) -> bool:
    with contextlib.suppress(TypeError, AttributeError):
        return len(loader) > 1
    return False


def _some_loader_has_more() -> bool:
    """One that only waits for the garbage collector does not count."""
    if not any(map(_has_several_batches, live_instances(DataLoader))):
        return False
    gc.collect()
    return any(map(_has_several_batches, live_instances(DataLoader)))


def _data_parallel_ranks(model: nn.Module) -> list[int]:
    """Those that should each have other data. Tensor-parallel ranks share theirs."""
    replicas = Replicas(model)
    if wrappers := [*replicas.wrappers, *replicas.fsdp1_wrappers]:
        return list(dist.get_process_group_ranks(wrappers[0].process_group))
    sharded: list[Any] = list(filter(world.is_dtensor, model.parameters()))
    meshes = {mesh for unit in fsdp.units_in(model) for mesh in unit.meshes}
    is_plain = len(meshes) == 1 and all(x.device_mesh in meshes for x in sharded)
    return meshes.pop().mesh.flatten().tolist() if is_plain else []


class RepeatedBatch(Check):
    order = 122
    subject = "whether batches repeat"

    def __init__(self) -> None:
        self._first: list[ModelCall] = []  # of the first step
        self._checksums = [0]  # of each step so far, and of the running one
        self._is_made_anew = False
        self._steps_differ = False  # or are excused

    def _see(self, call: ModelCall) -> None:
        batch = [x for x in call.arguments if x.ndim > 1 and not x.requires_grad]
        if not (batch and call.grad_enabled) or (self._steps_differ and len(self._checksums) > 1):
            return
        for tensor in batch:
            values = np.ascontiguousarray(host.bits(tensor))
            self._checksums[-1] = zlib.crc32(values.data, self._checksums[-1])
        if len(self._checksums) == 1:
            self._first.append(call)
        else:
            known = {id(memory_of(x)) for first in self._first for x in first.arguments}
            self._is_made_anew |= not any(id(memory_of(x)) in known for x in batch)

    def _publish(self) -> None:
        """Through the key-value store, so that no rank ever waits for another."""
        if world.is_distributed() and len(self._checksums) == 1 and self._first:
            self._store().set(str(dist.get_rank()), "")

    def _store(self) -> Any:
        return torch_private.default_store(f"suregrad/batch/{self._checksums[0]}")

    def _end_step(self) -> None:
        self._steps_differ |= self._checksums[-1] != self._checksums[0] or not self._first
        if len(self._checksums) == 1 or not self._steps_differ:
            self._checksums.append(0)

    def _same_on_all_ranks(self) -> bool:
        if not (world.is_distributed() and self._first):
            return False
        ranks = _data_parallel_ranks(self._first[0].module)
        return len(ranks) > 1 and bool(self._store().check(list(map(str, ranks))))

    def _same_in_all_steps(self, least: int) -> str | None:
        if self._steps_differ or len(self._checksums) <= least:
            return None
        batch = [x for call in self._first for x in call.arguments]
        has_more = self._is_made_anew or _is_part_of_more(batch)
        if not (has_more or _some_loader_has_more()):
            return None
        return (
            f"The model was given the very same batch in each of {len(self._checksums) - 1} steps."
        )

    # ---- diagnose and suregrad run ---------------------------------------------------------------

    def before_steps(self, model: nn.Module, replicas: Replicas, report: Report) -> None:
        self._steps_differ = True

    def on_model_call(self, trace: Trace, call: ModelCall) -> None:
        self._see(call)

    def before_pass(self, trace: Trace, backward: BackwardPass) -> None:
        self._publish()
        names = {entry.name for entry in scores.loss_arithmetic(backward)}
        self._steps_differ |= "exp" in names and bool(names & {"clamp", "minimum", "maximum"})

    def after_optimizer_step(self, trace: Trace, optimizer: Optimizer) -> None:
        if self._checksums[-1]:
            self._end_step()

    def conclude(self, review: Review) -> None:
        message, fix = self._same_in_all_steps(least=2), _STEP_FIX
        if message is None and self._same_on_all_ranks():
            message, fix = _RANK_MESSAGE, _RANK_FIX
        if message is not None:
            place = self._first[0].caller
            review.report.findings.append(
                findings.at(review.trace, place, _KIND, WARNING, message, fix)
            )

    # ---- Monitor ---------------------------------------------------------------------------------

    def monitor_forward(self, step: MonitoredStep, call: ModelCall) -> None:
        if step.checks <= _MONITORED_STEPS:
            self._see(call)

    def monitor_gradients(self, step: MonitoredStep) -> None:
        if step.checks > _MONITORED_STEPS:
            return
        self._publish()
        self._end_step()
        if step.checks == 2 and self._same_on_all_ranks():
            step.warn(Finding(_KIND, WARNING, _RANK_MESSAGE, _RANK_FIX))
        if step.checks == _MONITORED_STEPS:
            if message := self._same_in_all_steps(least=_MONITORED_STEPS):
                step.warn(Finding(_KIND, WARNING, message, _STEP_FIX))
            self._first = []
