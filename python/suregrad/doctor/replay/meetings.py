"""Lets a rank find out that another will never join a collective, before it enters that one.

A rank that is inside a collective cannot be called back. So while the doctor runs, the ranks meet
before each collective in the process group's key-value store, where waiting can be given up:

1. Each rank adds itself to the meeting's count, and names the collective that it has come for.
2. The last to arrive writes the verdict "go".
3. A rank that is waiting writes another verdict if any rank has failed, or if a member is waiting
   for it at another meeting. So does a rank that has come for another collective than the first.

Only the first verdict is kept, so either all members enter the collective or none does.
"""

import json
import time
import uuid
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import distributed as dist

from suregrad._core import torch_private
from suregrad.distributed import world

_GO, _FAILED, _END = "go", "failed", "the end of the step"
_SHORTEST_PAUSE, _LONGEST_PAUSE = 1e-4, 0.1  # between two looks at the store, in seconds
# How long a rank that has failed waits for the others to read why. The store may end with it.
_FAREWELL_SECONDS = 20.0


class MissedCollectiveError(RuntimeError):
    """A rank of the group will not join the collective that this rank was about to enter."""


class _Meeting(NamedTuple):
    key: str
    collective: str
    members: list[int]


def _polls(seconds: float) -> Iterator[float]:
    """Gives the time waited so far, with ever longer pauses, until `seconds` have passed."""
    start = time.monotonic()
    while (waited := time.monotonic() - start) < seconds:
        yield waited
        time.sleep(min(max(waited / 4, _SHORTEST_PAUSE), _LONGEST_PAUSE))


class Meetings:
    """Every rank must make one at the same time. A stage ends at each call of `end_stage`.

    Attributes:
        missed: Why this rank gave up a collective in this stage, if it did.
        failure: The error of another rank, once this rank has heard of it.
    """

    def __init__(self) -> None:
        self._store = torch_private.default_store(f"suregrad/{world.gathered(uuid.uuid4().hex)[0]}")
        self._seconds = self._store.underlying_store.timeout.total_seconds()
        self._stage = 0
        self._held: Counter[str] = Counter()  # this stage's meetings, by the name of their group
        self.missed: str | None = None
        self.failure: Exception | None = None

    def before_collective(self, group: Any, name: str) -> None:
        """Returns once all of `group` have come for this collective. Raises if one never will."""
        if self.missed is None and dist.get_world_size(group) > 1:
            self._held[group.group_name] += 1
            members, number = dist.get_process_group_ranks(group), self._held[group.group_name]
            key = f"{self._stage}/{group.group_name}/{members[0]}/{number}"
            self.missed = self._meet(_Meeting(key, name, members))
        if self.missed is not None:
            raise MissedCollectiveError(self.missed)

    def end_stage(self) -> None:
        """Waits for all ranks. Any that is waiting for this one in a collective gives that up."""
        meeting = _Meeting(f"{self._stage}/end", _END, list(range(dist.get_world_size())))
        self._stage, self._held, self.missed = self._stage + 1, Counter(), None
        self._meet(meeting)

    def fail(self, error: Exception) -> None:
        """Has every other rank raise at its next meeting. `error` may be the news of another's."""
        if self.failure is None:
            self._store.compare_set(_FAILED, "", json.dumps(world.Failure.of(error)))
        self._store.add("informed", 1)
        for _ in _polls(_FAREWELL_SECONDS if self.failure is None or dist.get_rank() == 0 else 0):
            if self._store.add("informed", 0) == dist.get_world_size():
                return

    def _meet(self, meeting: _Meeting) -> str | None:
        """None if all members have come, or else who has not. Raises another rank's failure."""
        if self.failure is None:
            proposal = self._wait(meeting)
            verdict: str = self._store.compare_set(f"{meeting.key}/verdict", "", proposal).decode()
            if verdict != _FAILED:
                return None if verdict == _GO else verdict
            self.failure = world.Failure(*json.loads(self._store.get(_FAILED))).error()
        raise self.failure

    def _wait(self, meeting: _Meeting) -> str:
        """The verdict that this rank would give, if no other has given one."""
        store, rank, (key, name, members) = self._store, dist.get_rank(), meeting
        if (first := store.compare_set(f"{key}/name", "", name).decode()) != name:
            return f"Rank {rank} came to {name}, and another rank to {first}."
        place, is_announced = store.add(f"{key}/count", 1), False
        for waited in _polls(self._seconds if place < len(members) else 0):
            if store.check([f"{key}/verdict"]):
                break
            if store.check([_FAILED]):
                return _FAILED
            if waited > _LONGEST_PAUSE and not is_announced:
                store.set(f"waiting/{rank}", json.dumps(meeting))
                is_announced = True
            # One rank looks on behalf of all, so that a large group does not swamp the store.
            if is_announced and place == 1 and name != _END and (why := self._deadlock(meeting)):
                return why
        return _GO  # if time is up, the collective's own time-out is left to deal with it

    def _deadlock(self, meeting: _Meeting) -> str | None:
        """Names a member that is waiting for this rank at another meeting."""
        store = self._store
        for member in meeting.members:
            if store.check([f"waiting/{member}"]):
                theirs = _Meeting(*json.loads(store.get(f"waiting/{member}")))
                is_open = theirs.key != meeting.key and not store.check([f"{theirs.key}/verdict"])
                if is_open and dist.get_rank() in theirs.members:
                    return (
                        f"Rank {member} came to {theirs.collective} without joining "
                        f"{meeting.collective}."
                    )
        return None
