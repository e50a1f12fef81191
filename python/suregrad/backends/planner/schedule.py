"""When a call computes its gradients, what it keeps for them, and how much of the budget that gets.

The shapes of the operators' outputs follow from this, so under torch.compile the sizes are symbols.
"""

import torch

from suregrad.backends import library
from suregrad.backends.planner import job as jobs
from suregrad.backends.planner.job import Job

FORWARD_ONLY = "forward only"
IN_FORWARD = "gradients in forward"  # backward multiplies them by the upstream gradient
IN_BACKWARD = "gradients in backward"  # forward leaves saved state

# What the pass for the statistics keeps for the gradients.
NOTHING = 0
LOGITS = 1  # in float32
EXPONENTIALS = 2  # in bfloat16, ready to be multiplied
INPUT_SUMS = 3  # exponentials times the head, [tokens, D]: all that a frozen head needs

# The numbers that a tiled backend saves for each token. See portable.softmax.SavedStats.
SAVED_STATS = 10
# On an accelerator, the tile that is worked on never needs more than this.
_MOST_WORKING_BYTES = 512 << 20
# And the products are at full speed on chunks that keep this much, so more would be waste.
ENOUGH_KEPT_BYTES = 1 << 30


def kept_room(job: Job, budget: int) -> int:
    """The part of `budget` that may hold logits or exponentials."""
    if not jobs.is_tiled(job):
        return budget
    return max(budget // 8 * 5, budget - _MOST_WORKING_BYTES)


def least_chunk(job: Job) -> int:
    """With fewer tokens in a chunk, reading the head again costs more than recomputing logits."""
    return 1024 if job.multiplies_16_bits and not job.on_cpu else 256


def what_is_kept(job: Job) -> int:
    if job.weight_dtype is None or not jobs.needs_gradients(job):
        return NOTHING
    if job.needs_logits == jobs.ALWAYS:
        return LOGITS
    logit_bytes = job.tokens * job.vocab * jobs.logit_size(job)
    if job.needs_logits == jobs.MAYBE and logit_bytes <= kept_room(job, job.budget):
        return LOGITS
    if not jobs.trains_head(job):
        return INPUT_SUMS
    # float16 lacks the range for exponentials that are not normalised, and float32 saves no room.
    return EXPONENTIALS if jobs.operand_dtype(job) == torch.bfloat16 else LOGITS


def kept_size(job: Job) -> int:
    """The bytes of a kept logit or exponential."""
    if jobs.is_tiled(job):
        return 2 if what_is_kept(job) == EXPONENTIALS else jobs.logit_size(job)
    return 2 if job.multiplies_16_bits and not job.softcap else 4


def forward_gradient_dtype(job: Job, dtype: torch.dtype, *, of_weight: bool) -> torch.dtype:
    """The dtype of a gradient that forward computes, for an operand of `dtype`.

    It has yet to be multiplied by the upstream gradient, so it is not rounded to 16 bits. A tiled
    backend does round a bfloat16 weight's, which is as large as the head.
    """
    rounded = of_weight and dtype == torch.bfloat16 and jobs.is_tiled(job)
    if rounded or job.upstream == jobs.KNOWN or dtype == torch.float64:
        return dtype
    return torch.float32


def forward_gradient_bytes(job: Job) -> int:
    """What the head's gradients take from the budget, when they are wider than the head."""
    total = 0
    for needed, dtype, of_weight in (
        (job.needs_weight, job.weight_dtype, True),
        (job.needs_bias, job.bias_dtype, False),
    ):
        if not needed or dtype is None:
            continue
        if forward_gradient_dtype(job, dtype, of_weight=of_weight) != dtype:
            total += 4 * job.vocab * (job.hidden if of_weight else 1)
    return total


def choose_schedule(job: Job, *, compiled: bool = False) -> str:
    """FORWARD_ONLY, IN_FORWARD or IN_BACKWARD. docs/architecture.md has them as a table."""
    if not jobs.needs_gradients(job):
        return FORWARD_ONLY
    if job.upstream == jobs.KNOWN:
        return IN_FORWARD
    if job.weight_dtype is None or job.upstream == jobs.PER_STATISTIC:
        return IN_BACKWARD
    if not jobs.trains_head(job):
        return IN_FORWARD  # a token's upstream gradient only scales its own row
    if job.upstream == jobs.PER_TOKEN:
        return IN_BACKWARD  # the weight's gradient mixes the tokens, so it has to wait for theirs

    token_bytes = job.vocab * kept_size(job)
    room = kept_room(job, job.budget)
    if not job.on_cpu:
        # Compiled code fixes the size of saved state, which could then not shrink if memory is out.
        room = 0 if compiled else min(room, ENOUGH_KEPT_BYTES)
    if job.tokens * token_bytes <= room:
        return IN_BACKWARD
    gradient_bytes = forward_gradient_bytes(job)
    chunk_bytes = least_chunk(job) * (token_bytes + 32 * job.hidden) + (1 << 20)
    fits = gradient_bytes == 0 or gradient_bytes + chunk_bytes <= job.budget
    return IN_FORWARD if fits else IN_BACKWARD


def kept_start(tokens: int) -> int:
    """Where kept values start in a tiled backend's saved state, aligned for the matrix units."""
    return (SAVED_STATS * tokens // 64 + 1) * 64


def saved_kept_bytes(job: Job) -> int:
    """The room for kept values in a tiled backend's saved state, whichever tokens are ignored."""
    job = job._replace(live=None)
    kept = what_is_kept(job)
    if kept == NOTHING:
        return 0
    if kept == INPUT_SUMS:
        return job.tokens * job.hidden * jobs.logit_size(job)
    # The float32 logits of a few live tokens must fit in the room of everyone's exponentials.
    spare_tokens = jobs.LEAST_16_BIT_TOKENS if kept == EXPONENTIALS else 0
    wanted = (job.tokens + spare_tokens) * job.vocab * kept_size(job)
    room = kept_room(job, max(job.budget, 0))
    if wanted <= room:
        return wanted
    return room if is_worth_keeping(room, wanted) else 0


def is_worth_keeping(part: int, whole: int) -> bool:
    """Keeping under an eighth of the logits saves less time than larger tiles would."""
    return 8 * part >= whole


def saved_layout(job: Job) -> tuple[int, torch.dtype]:
    """The length and dtype of the state that forward leaves for backward."""
    if jobs.is_tiled(job):
        size = jobs.logit_size(job)
        # One element more takes the writes that belong to no kept tile.
        length = kept_start(job.tokens) + saved_kept_bytes(job) // size + 2
        return length, torch.float64 if size == 8 else torch.float32
    kept = 0
    if job.backend == "native" and job.weight_dtype is not None:
        # Pages that are never written take no memory, so an upper bound will do. The library keeps
        # logits in strips of 16 tokens.
        kept = min(4 * (job.tokens + 16) * (job.vocab + 256), max(job.budget, 0))
    return library.SAVED_HEADER_BYTES + library.SAVED_TOKEN_BYTES * job.tokens + kept, torch.uint8
