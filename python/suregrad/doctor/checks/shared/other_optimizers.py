"""Tells a Monitor whether a second model is being trained, as in a GAN or an actor and a critic."""

from torch.optim import Optimizer

from suregrad._core import torch_private
from suregrad.doctor.checks.shared.monitored import MonitoredStep
from suregrad.doctor.replay.state import live_instances
from suregrad.doctor.trace.inventory import groups_of


class OtherOptimizers:
    """Searching for them takes long, so make this only once there is a suspicion."""

    def __init__(self, step: MonitoredStep) -> None:
        found = [x for x in live_instances(Optimizer) if "param_groups" in vars(x)]
        weights = [x for optimizer in found for x in groups_of(optimizer) if x not in step.groups]
        self._versions = {x: torch_private.version(x) for x in weights}

    def have_stepped(self) -> bool:
        return any(torch_private.version(x) != version for x, version in self._versions.items())
