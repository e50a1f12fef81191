"""Keeps the ranks of a DDP, FSDP or tensor-parallel model in step while the doctor runs."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from torch import distributed as dist
from torch.nn.parallel import DistributedDataParallel

from suregrad._core import torch_private
from suregrad._core.patching import patched
from suregrad.distributed import fsdp, world
from suregrad.doctor.replay.meetings import Meetings
from suregrad.doctor.replay.state import live_instances
from suregrad.doctor.trace.record import Trace


def _wrappers_around(parameters: set[Any], kind: type | None, attribute: str) -> list[Any]:
    """A wrapper whose constructor has failed lacks `attribute`."""
    built = (x for x in live_instances(kind) if hasattr(x, attribute)) if kind else ()
    return [x for x in built if parameters.intersection(x.parameters())]


class Replicas:
    """`in_step`, `gathered`, `any` and `join_shards` are collective calls: all ranks make them."""

    def __init__(self, model: nn.Module) -> None:
        self.wrappers: list[Any] = []  # the DDP wrappers around the model or its parts
        self.fsdp1_wrappers: list[Any] = []
        self._meetings: Meetings | None = None
        self._units = fsdp.owners_of(model.modules())
        self.exist = world.is_distributed() and dist.get_world_size() > 1
        if self.exist:
            own = set(model.parameters())
            fsdp1 = getattr(
                sys.modules.get("torch.distributed.fsdp"), "FullyShardedDataParallel", None
            )
            self.wrappers = _wrappers_around(own, DistributedDataParallel, "reducer")
            self.fsdp1_wrappers = _wrappers_around(own, fsdp1, "params")
            is_wrapped = bool(self.wrappers or self.fsdp1_wrappers or self._units)
            self.exist = is_wrapped or any(map(world.is_dtensor, own))
        self._flattened = {x for wrapper in self.fsdp1_wrappers for x in wrapper.parameters()}

    def is_flattened(self, parameter: Tensor) -> bool:
        """Whether FSDP1 holds it, so that it is a plain tensor with only this rank's part."""
        return parameter in self._flattened

    def reshard(self) -> None:
        for unit in self._units:
            unit.reshard()

    @contextlib.contextmanager
    def in_step(self) -> Iterator[None]:
        """An error that leaves the body on one rank is raised on all, at their next collective."""
        if not self.exist:
            yield
            return
        meetings = self._meetings = Meetings()
        try:
            yield
            self.gathered(None)  # so that no rank exits while another still reads its store
        except Exception as error:
            with contextlib.suppress(RuntimeError):  # the store may have ended with another rank
                meetings.fail(error)
            if meetings.failure is None or meetings.failure is error:
                raise
            raise meetings.failure from error  # torch or the step has wrapped it on its way here
        finally:
            self._meetings = None

    def before_collective(self, name: str, group: Any = None) -> None:
        """Raises if another rank of the group, by default of all, will not join it."""
        if self._meetings is not None:
            self._meetings.before_collective(dist.group.WORLD if group is None else group, name)

    @property
    def missed(self) -> str | None:
        """Why `before_collective` has raised since the last call of `gathered`, if it has."""
        return None if self._meetings is None else self._meetings.missed

    def gathered(self, value: Any) -> list[Any]:
        """Every rank's value. This rank joins no other collective until it has them."""
        if not self.exist:
            return [value]
        if self._meetings is not None:
            self._meetings.end_stage()
        with torch_private.unobserved():
            return world.gathered(value)

    def any(self, flag: bool) -> bool:
        return any(self.gathered(flag))

    def join_shards(self, trace: Trace) -> None:
        """A sharded parameter has a gradient, or has moved, if that is true on any rank."""
        if not self.exist:
            return
        own = {
            name: (trace.backward.gradients[x], trace.optimizer.updates[x])
            for name, x in trace.inventory.parameters.items()
            if world.is_dtensor(x) or self.is_flattened(x)
        }
        facts = {
            name: (x.nonzero, x.ended_at_zero, y.moved, y.forecast) for name, (x, y) in own.items()
        }
        for others in self.gathered(facts):
            for name in own.keys() & others.keys():
                gradient, update = own[name]
                nonzero, ended_at_zero, moved, forecast = others[name]
                gradient.nonzero |= nonzero
                gradient.ended_at_zero &= ended_at_zero
                update.moved |= moved
                update.add_forecast(forecast)
        trace.backward.covers_all_shards = True

    @contextlib.contextmanager
    def syncing(self) -> Iterator[None]:
        """Makes backward reduce the gradients, even in the middle of an accumulation."""
        with contextlib.ExitStack() as stack:
            for wrapper in self.wrappers:
                stack.enter_context(patched(wrapper, "require_backward_grad_sync", True))
            for unit in self._units:
                stack.enter_context(unit.syncing())
            yield
