"""`MonitoredStep`: what a check is given by a `Monitor`, and how it raises or warns."""

import math
import warnings
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from suregrad._core import torch_private
from suregrad._core.text import counted
from suregrad.distributed import world
from suregrad.doctor import host, scan
from suregrad.doctor.report import (
    BACKWARD,
    ERROR,
    WARNING,
    Finding,
    Report,
    TrainingError,
    TrainingWarning,
    owner_of,
)
from suregrad.doctor.trace.inventory import Inventory, groups_of

DIAGNOSE = "Run suregrad.diagnose on this batch, to find the operation behind it."


def largest(tensors: dict[Tensor, Tensor]) -> dict[Tensor, float]:
    """The largest magnitude in each value, or NaN. It waits for each device only once."""
    sizes, by_device = dict.fromkeys(tensors, 0.0), defaultdict(list)
    for key, tensor in tensors.items():
        if tensor.is_cpu and scan.is_scannable(tensor):
            summary = scan.scan(tensor)
            sizes[key] = summary.largest if summary.finite else math.nan
        elif tensor.numel():
            by_device[tensor.device].append(key)
    for keys in by_device.values():
        norms = torch_private.norms([tensors[key] for key in keys])
        sizes.update(zip(keys, torch.stack([x.float() for x in norms]).tolist(), strict=True))
    return sizes


def loss_scale(optimizer: Optimizer) -> float:
    """The factor that a GradScaler has left in the gradients, for a fused optimizer to take out."""
    scale = getattr(optimizer, "grad_scale", None)
    return float(scale) if isinstance(scale, Tensor) else 1.0


def _over_shards(parameters: Any, sizes: dict[Tensor, float]) -> dict[Tensor, float]:
    """The largest on any rank, because one shard of a healthy gradient may be zero."""
    by_mesh = defaultdict(list)
    for parameter in filter(world.is_dtensor, parameters):
        by_mesh[parameter.device_mesh].append(parameter)
    for mesh, members in by_mesh.items():
        found = torch.tensor([sizes.get(x, 0.0) for x in members], device=mesh.device_type)
        found = found.nan_to_num(math.inf, math.inf)
        for dim in range(mesh.ndim):
            found = world.reduced(found, mesh.get_group(dim), "MAX")
        pairs = zip(members, found.tolist(), strict=True)
        sizes = sizes | {x: size for x, size in pairs if x in sizes}
    return sizes


class MonitoredStep:
    """The optimizer step that a Monitor is checking. One object serves for all of its steps."""

    def __init__(self, model: nn.Module, optimizer: Optimizer, patience: int) -> None:
        self.model, self.inventory = model, Inventory(model, [optimizer])
        self.patience = patience
        self.number = 0  # of this step, from 1
        self.checks = 0  # how many steps have been checked
        self.is_excused = False  # the user has said that its gradients may be zero
        self.warned: set[Tensor] = set()  # the parameters that a warning has named already

    def read_gradients(self, optimizer: Optimizer) -> None:
        """A collective call if the model is sharded. A rank that fails in it still takes part."""
        held = groups_of(optimizer).items()
        self.groups = {x: group for x, group in held if x.requires_grad or x.grad is not None}
        # The largest magnitude in each gradient that is not None: on this rank, and on any rank.
        self.local_sizes: dict[Tensor, float] = {}
        try:
            gradients = {x: host.local(x.grad) for x in self.groups if x.grad is not None}
            self.local_sizes = largest(gradients)
        finally:
            self.sizes = _over_shards(self.groups, self.local_sizes)
        self.nonzero = [x for x, size in self.sizes.items() if size > 0]

    def finding(
        self, kind: str, parameters: Sequence[Tensor], what: str, fix: str, phase: str = BACKWARD
    ) -> Finding:
        names = Inventory(self.model).names_of(parameters)  # the model may have gained layers
        message = f"At step {self.number}, {counted(len(parameters), 'parameter')} {what}"
        return Finding(kind, ERROR, message, fix, names, module=owner_of(names), phase=phase)

    def stop(self, *findings: Finding) -> NoReturn:
        raise TrainingError(Report(list(findings), verified={"step": self.checks}))

    def warn(self, finding: Finding, parameters: Sequence[Tensor] = ()) -> None:
        self.warned.update(parameters)
        finding.severity = WARNING
        warnings.warn(str(finding), TrainingWarning, stacklevel=2)
