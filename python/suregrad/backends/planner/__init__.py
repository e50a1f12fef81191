"""The one planner: how a call of a loss meets its memory budget, and what that costs.

`plan` is a pure function of a `Job`. Its steps are `schedule.py`, `tiling.py` and `counts.py`.
"""

from typing import NamedTuple

from suregrad.backends.planner import job as jobs
from suregrad.backends.planner.counts import Counts, count
from suregrad.backends.planner.job import Job
from suregrad.backends.planner.schedule import IN_FORWARD, choose_schedule, forward_gradient_bytes
from suregrad.backends.planner.tiling import Tiling, choose_tiling, least_budget

__all__ = ["Counts", "Job", "Plan", "Tiling", "plan"]


class Plan(NamedTuple):
    """The C library cuts its own tiles within `budget`, so its plans have no tiling or counts."""

    schedule: str
    budget: int  # what is left for the backend
    tiling: Tiling | None
    counts: Counts | None


def plan(job: Job, schedule: str | None = None, *, keeps: bool = True) -> Plan:
    """Plans forward and backward together.

    Args:
        schedule: The one that was chosen already, when the operator's outputs were.
        keeps: False for a backward that has no use for what forward kept.

    Raises:
        ValueError: The budget is too small for the smallest tile.
    """
    schedule = schedule or choose_schedule(job)
    budget = job.budget - (forward_gradient_bytes(job) if schedule == IN_FORWARD else 0)
    if not jobs.is_tiled(job):
        return Plan(schedule, budget, None, None)
    if budget < (least := least_budget(job)):
        raise ValueError(
            f"memory_budget is {job.budget} bytes, which is too small. The least that would do is "
            f"{least} bytes."
        )
    tiling = choose_tiling(job, schedule, keeps=keeps)
    return Plan(schedule, budget, tiling, count(job, schedule, tiling))
