"""Plans a call with soft targets. A chunk of it is whole rows of logits, in float32.

Of the budget, three quarters hold rows and a quarter the tile that is worked on. Backward is given
as many rows as that holds, and computes the others again. Forward does those first, in that room.
"""

from typing import NamedTuple

import torch

from suregrad.backends import library
from suregrad.backends.planner import job as jobs
from suregrad.backends.planner.job import Job
from suregrad.backends.planner.schedule import (
    ENOUGH_KEPT_BYTES,
    FORWARD_ONLY,
    IN_BACKWARD,
    IN_FORWARD,
)
from suregrad.backends.planner.tiling import even_share, is_centred

# The numbers that a tiled backend saves for each token. See portable.soft.passes.RowStats.
SAVED_STATS = 9
# Scratch that the fixed 16 MiB of the memory bound pays for: for rows, and again for a tile.
_FREE_BYTES = 4 << 20
_LEAST_WIDTH = 64


class SoftJob(NamedTuple):
    student: Job
    teacher: Job | None
    needs_probabilities: bool  # they want a gradient
    # Student and teacher nearly agree, so a tiled backend must compute in float64.
    nearly_agree: bool = False


class SoftPlan(NamedTuple):
    """The C library cuts its own chunks and tiles, and reads only `budget`."""

    budget: int  # what is left for the backend
    dtype: torch.dtype  # of logits and sums
    operand_dtypes: tuple[torch.dtype, ...]  # what the student's and the teacher's products take
    centred: bool  # see portable.head.common_part
    kept: int = 0  # the first live tokens, whose rows are in the saved state
    chunk: int = 0
    block: int = 0
    width: int = 0


def row_pitch(vocab: int) -> int:
    """Rows of logits start this far apart, which suits the matrix units."""
    return -(-vocab // 64) * 64


def kept_start(tokens: int) -> int:
    """Where rows start in a tiled backend's saved state. The statistics may be float64."""
    return (2 * SAVED_STATS * tokens // 64 + 1) * 64


def _heads(job: SoftJob) -> list[Job]:
    return [job.student] if job.teacher is None else [job.student, job.teacher]


def _logit_size(job: SoftJob) -> int:
    return 8 if job.nearly_agree else jobs.logit_size(job.student)


def _row_bytes(job: SoftJob) -> int:
    return len(_heads(job)) * row_pitch(job.student.vocab) * _logit_size(job)


def wide_gradient_bytes(job: SoftJob) -> int:
    """What float32 gradients of a 16-bit head take from the budget, if forward computes them."""
    head = job.student
    if head.weight_dtype is None or head.weight_dtype.itemsize > 2:
        return 0
    return 4 * head.vocab * ((head.hidden if head.needs_weight else 0) + int(head.needs_bias))


def _all_rows_fit(job: SoftJob) -> bool:
    head = job.student
    room = head.budget // 4 * 3
    return head.tokens * _row_bytes(job) <= (room if head.on_cpu else min(room, ENOUGH_KEPT_BYTES))


def choose_schedule(job: SoftJob) -> str:
    """As for the cross-entropy: the gradients come in forward if they only need scaling later."""
    head = job.student
    if not (jobs.needs_gradients(head) or job.needs_probabilities):
        return FORWARD_ONLY
    if head.weight_dtype is None or head.upstream == jobs.PER_STATISTIC or job.needs_probabilities:
        return IN_BACKWARD
    if not jobs.trains_head(head):
        return IN_FORWARD
    if head.upstream == jobs.PER_TOKEN or _all_rows_fit(job):
        return IN_BACKWARD
    return IN_FORWARD if 2 * wide_gradient_bytes(job) <= head.budget else IN_BACKWARD


def _kept_tokens(job: SoftJob) -> int:
    head = job.student
    if head.weight_dtype is None or head.backend == "reference":
        return 0
    # The C library's tiles are smaller. What it leaves unwritten takes no memory.
    room = head.budget // 4 * 3 if jobs.is_tiled(head) else head.budget
    return min(head.tokens, max(room, 0) // _row_bytes(job))


def saved_layout(job: SoftJob) -> tuple[int, torch.dtype]:
    """The length and dtype of the state that forward leaves for backward, whatever the data."""
    job, head = job._replace(nearly_agree=False), job.student
    kept = _kept_tokens(job) * _row_bytes(job)
    if not jobs.is_tiled(head):
        least = library.SAVED_HEADER_BYTES + library.SOFT_SAVED_TOKEN_BYTES * head.tokens
        return least + kept, torch.uint8
    size = _logit_size(job)
    return kept_start(head.tokens) + kept // size, torch.float64 if size == 8 else torch.float32


def _tile_bytes(job: SoftJob, block: int, width: int) -> int:
    """Temporaries of a tile's shape, and copies of its hidden states and of its rows of a head."""
    head = job.student
    hidden = sum(each.hidden for each in _heads(job) if each.weight_dtype is not None)
    on_kernel = head.backend == "gpu" and not job.nearly_agree
    temporaries = 5 if on_kernel else 8 if job.teacher is None else 20
    values = temporaries * block * width + 3 * hidden * (block + width)
    return values * _logit_size(job) * (3 if head.on_cpu else 2) // 2


def least_budget(job: SoftJob) -> int:
    """For one row and the smallest tile, even in float64."""
    job = job._replace(nearly_agree=job.teacher is not None)
    needed = max(_row_bytes(job), _tile_bytes(job, 1, _LEAST_WIDTH))
    return 4 * max(needed - _FREE_BYTES, 1)


def _fit_tile(job: SoftJob, tokens: int, room: int) -> tuple[int, int]:
    """Halves the longer side of the best tile, a CPU's being one that stays in its cache."""
    head = job.student
    block, width = (512, 1024) if head.on_cpu else (4096, 16384)
    width = width * max(block // tokens, 1) if head.on_cpu else width
    block, width = min(block, tokens), min(width, row_pitch(head.vocab))
    while _tile_bytes(job, block, width) > room and (block > 1 or width > _LEAST_WIDTH):
        if width > max(block, _LEAST_WIDTH):
            width = row_pitch(width // 2)
        else:
            block = -(-block // 2)
    return block, width


def plan(job: SoftJob, schedule: str, saved_length: int, *, backward: bool = False) -> SoftPlan:
    """Raises ValueError if the budget is too small for one row."""
    head, budget = job.student, job.student.budget
    dtype = torch.float64 if _logit_size(job) == 8 else torch.float32
    operands = tuple(dtype if job.nearly_agree else jobs.operand_dtype(x) for x in _heads(job))
    left = budget - (wide_gradient_bytes(job) if schedule == IN_FORWARD else 0)
    made = SoftPlan(left, dtype, operands, is_centred(head))
    if not jobs.is_tiled(head):
        return made
    if budget < (least := least_budget(job)):
        raise ValueError(
            f"memory_budget is {budget} bytes, which is too small. The least that would do is "
            f"{least} bytes."
        )
    tokens = head.tokens if head.live is None else head.live
    kept_bytes = max(saved_length - kept_start(head.tokens), 0) * jobs.logit_size(head)
    kept = min(kept_bytes // _row_bytes(job), tokens)
    room = max(left // 4 * 3 - kept_bytes, 0) + _FREE_BYTES
    fitting = max(min(room, ENOUGH_KEPT_BYTES) // _row_bytes(job), kept)
    chunk = even_share(max(tokens - kept, 1), max(fitting, 1))
    at_once = tokens if backward else max(chunk, kept)
    block, width = _fit_tile(job, max(at_once, 1), left // 4 + _FREE_BYTES)
    return made._replace(kept=kept, chunk=chunk, block=block, width=width)
