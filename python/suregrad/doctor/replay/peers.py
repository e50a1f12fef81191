"""The ranks whose Monitors stop together.

All ranks of a sharded model must have a Monitor, since each sees a part of every gradient. Under
DDP one rank alone may have one, and it must not wait for the others. So each Monitor signs in, in
the process group's key-value store, and a group stops together only if all its ranks have signed.
"""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Iterator
from typing import Any

from torch import distributed as dist
from torch import nn

from suregrad._core import torch_private
from suregrad.distributed import world
from suregrad.doctor.replay.replicas import Replicas
from suregrad.doctor.report import Report, TrainingError

_numbers = itertools.count()  # a rank's first Monitor belongs with the others' first, and so on


class Peers:
    def __init__(self, model: nn.Module, every: int) -> None:
        self._model, self._store = model, None
        if world.groups_of(None):
            prefix = f"suregrad/monitor/{next(_numbers)}/{every}"
            self._store = torch_private.default_store(prefix)
            self._store.set(f"signed/{dist.get_rank()}", "")

    def withdraw(self) -> None:
        """Tells the others not to count on a Monitor that was closed before its first check."""
        if self._store is not None and "_groups" not in vars(self):
            with contextlib.suppress(RuntimeError):  # the store may have ended with another rank
                self._store.set("withdrawn", "")

    def _have_signed(self, group: Any) -> bool:
        """The first rank to ask answers for all, so a late signature cannot divide them."""
        assert self._store is not None
        keys = [f"signed/{rank}" for rank in dist.get_process_group_ranks(group)]
        answer = str(self._store.check(keys) and not self._store.check(["withdrawn"]))
        return bool(self._store.compare_set(f"group/{group.group_name}", "", answer) == b"True")

    @functools.cached_property
    def _groups(self) -> list[Any]:
        """Found at the first check, because DDP or FSDP may wrap the model after the Monitor."""
        if self._store is None:
            return []
        parameters: list[Any] = list(filter(world.is_dtensor, self._model.parameters()))
        meshes = list(dict.fromkeys(x.device_mesh for x in parameters))
        replicas = Replicas(self._model)
        wrappers = [*replicas.wrappers, *replicas.fsdp1_wrappers]
        if any(map(torch_private.lets_ranks_finish_early, wrappers)):
            return []
        groups = world.groups_of([wrapper.process_group for wrapper in wrappers])
        groups.sort(key=lambda group: group.group_name)  # every rank must take the same order
        return world.groups_of([*meshes, *filter(self._have_signed, groups)])

    @contextlib.contextmanager
    def stopping_together(self) -> Iterator[None]:
        """As `world.raising_together`, but a `TrainingError` reaches the others with its report."""
        if not self._groups:
            yield
            return
        vote, own = world.Vote(self._groups), None
        try:
            yield
        except Exception as error:
            own = error
        if (elsewhere := vote.close(own)) is None:
            return
        reported = [(dist.get_rank(), own.report)] if isinstance(own, TrainingError) else []
        reports = dict(world.gathered_over(reported, self._groups))
        if own is not None:
            raise own
        raise TrainingError(_from_rank(*min(reports.items()))) if reports else elsewhere


def _from_rank(rank: int, report: Report) -> Report:
    findings = [
        dataclasses.replace(x, message=f"On rank {rank}: {x.message}") for x in report.findings
    ]
    return dataclasses.replace(report, findings=findings)
