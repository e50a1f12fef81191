"""How `portable` and `gpu` cut the [tokens, vocabulary] logits to fit the budget.

chunk   tokens that get their statistics, and then their gradients, before the next ones do
block   a chunk's tokens that one matrix product takes
tile    the logits of a block and of `width` entries of the vocabulary
"""

from typing import NamedTuple

import torch

from suregrad.backends.planner import job as jobs
from suregrad.backends.planner import schedule as schedules
from suregrad.backends.planner.job import Job
from suregrad.backends.planner.schedule import EXPONENTIALS, IN_FORWARD, LOGITS, NOTHING

_LEAST_BLOCK, _LEAST_WIDTH = 16, 64
# Scratch that the fixed 16 MiB of the memory bound pays for.
_FREE_BYTES = 4 << 20
# An accelerator's products are at full speed on blocks of this many tokens.
_BEST_BLOCK, _MOST_BLOCK = 4096, 16384
# Matrix units truncate their sums, so the error of the input's gradient grows with the width.
_MOST_WIDTH = 16384
# Every chunk rounds a bfloat16 gradient once more. One more would break the bound on its error.
MOST_BFLOAT16_CHUNKS = 3
# A product with a smaller result may be split by cuBLAS, which then adds the parts in 16 bits.
_LEAST_DIRECT_PRODUCT = 1 << 21


class Tiling(NamedTuple):
    """All are integers, so that forward can pass them to backward in a tensor."""

    tokens: int  # those that are computed
    chunk: int
    block: int
    width: int
    kept: int  # what is kept: NOTHING, LOGITS, EXPONENTIALS or INPUT_SUMS
    kept_entries: int  # of logits or exponentials. The entries from here on are computed twice.
    sums_head: int  # 1 if the head's 16-bit gradients are summed over the chunks in float32


def slices(start: int, stop: int, step: int) -> list[slice]:
    return [slice(first, min(first + step, stop)) for first in range(start, stop, step)]


def even_share(count: int, most: int, multiple: int = _LEAST_BLOCK) -> int:
    """The size of the fewest equal pieces, none above `most`, in multiples if it can be."""
    pieces = -(-count // most)
    return min(-(-count // (multiple * pieces)) * multiple, most)


def aligned_entries(vocab: int) -> int:
    """Matrix units are slow on an odd width, so an odd end of the vocabulary is its own tile."""
    if vocab % 8 == 0 or vocab < jobs.LEAST_16_BIT_VOCAB:
        return vocab
    return vocab - vocab % _LEAST_WIDTH


def tile_entries(vocab: int, width: int) -> list[slice]:
    """The entries of the vocabulary that each of a block's tiles covers."""
    aligned = aligned_entries(vocab)
    return slices(0, aligned, width) + slices(aligned, vocab, width)


def is_direct(entries: int, hidden: int) -> bool:
    """Whether one product may write so many rows of a bfloat16 weight's gradient, in bfloat16."""
    return entries * hidden >= _LEAST_DIRECT_PRODUCT


def has_bfloat16_products(job: Job) -> bool:
    """Whether a trained weight, its gradient and the products' operands are all bfloat16."""
    return job.needs_weight and job.weight_dtype == jobs.operand_dtype(job) == torch.bfloat16


def writes_directly(job: Job, tiling: Tiling) -> bool:
    """Whether the products write a bfloat16 weight's gradient, with no float32 sums between."""
    one_product = tiling.block >= tiling.chunk and not tiling.sums_head
    return one_product and has_bfloat16_products(job) and is_direct(tiling.width, job.hidden)


def is_centred(job: Job) -> bool:
    """Whether what the head's rows have in common is subtracted for the input's gradient."""
    return job.needs_input and (job.has_offset or jobs.operand_dtype(job).itemsize > 2)


def logit_bytes(job: Job, *, keeps_exponentials: bool = False) -> int:
    """The scratch for each logit of a tile. Exponentials that are all kept are not scratch."""
    size, operand = jobs.logit_size(job), jobs.operand_dtype(job).itemsize
    if job.backend == "gpu":
        writes = jobs.needs_gradients(job) and not keeps_exponentials
        return size + (operand if writes else 0)
    slopes = job.softcap and jobs.needs_gradients(job)
    spare = job.needs_logits != jobs.NEVER
    rounded = operand == 2 and jobs.needs_gradients(job) and not keeps_exponentials
    return size * (1 + slopes + spare) + 2 * rounded


def head_tile_bytes(job: Job, tiling: Tiling) -> int:
    """The scratch for each value of a tile's rows of the head: copies, and their gradient."""
    operand = jobs.operand_dtype(job)
    copies = (job.weight_dtype != operand) + is_centred(job)
    sums = 2 if job.needs_weight and not writes_directly(job, tiling) else 0
    return copies * operand.itemsize + sums * jobs.logit_size(job)


def working_bytes(job: Job, tiling: Tiling) -> int:
    """The scratch for one tile."""
    logits = tiling.block * tiling.width
    if job.weight_dtype is None:
        return logits * (logit_bytes(job) + 2 * jobs.logit_size(job))  # copies in and out
    keeps_all = tiling.kept == EXPONENTIALS and tiling.kept_entries == job.vocab
    total = logits * logit_bytes(job, keeps_exponentials=keeps_all)
    return total + tiling.width * job.hidden * head_tile_bytes(job, tiling)


def _charged_bytes(job: Job, tiling: Tiling) -> int:
    """What a tile takes from the budget."""
    total = working_bytes(job, tiling)
    if job.weight_dtype is None:
        return total
    total += 2 * jobs.logit_size(job) * tiling.block * job.hidden  # the labels' rows of the head
    return total * 3 // 2 if job.on_cpu else total  # the CPU's allocator does not reuse everything


def least_budget(job: Job) -> int:
    """The smallest budget that serves any call on these shapes, whatever gradients it wants."""
    block, width = min(_LEAST_BLOCK, max(job.tokens, 1)), min(_LEAST_WIDTH, job.vocab)
    values = 5 * block * width
    if job.weight_dtype is not None:
        values = 7 * block * width // 2 + job.hidden * (4 * width + 2 * block)
        values = values * 3 // 2 if job.on_cpu else values
    size = jobs.logit_size(job)
    working = max(size * values - _FREE_BYTES, size * block * width)
    return -(-working // 3) * 8  # a tile is sure of three eighths of the budget


def head_sum_bytes(job: Job) -> int:
    """Float32 sums for those of the head's gradients that forward has to write in 16 bits."""
    values = 0
    for needed, dtype, of_weight in (
        (job.needs_weight, job.weight_dtype, True),
        (job.needs_bias, job.bias_dtype, False),
    ):
        if not needed or dtype is None:
            continue
        if schedules.forward_gradient_dtype(job, dtype, of_weight=of_weight).itemsize == 2:
            values += job.vocab * (job.hidden if of_weight else 1)
    return 4 * values


def _choose_chunk(job: Job, tokens: int, budget: int) -> tuple[int, bool]:
    """For gradients in forward: a chunk's tokens, and whether the head needs float32 sums."""
    token_bytes = job.vocab * schedules.kept_size(job)
    enough = max(_BEST_BLOCK, schedules.ENOUGH_KEPT_BYTES // token_bytes)
    least = schedules.least_chunk(job)
    if job.on_cpu:
        enough, least = max(1024, 2**21 // job.vocab), 64

    def chunk_within(budget: int) -> int | None:
        fitting = schedules.kept_room(job, budget) // token_bytes
        if fitting >= tokens and tokens <= enough * 5 // 4:
            return tokens
        return even_share(tokens, min(fitting, enough) // 16 * 16) if fitting >= least else None

    chunk, sum_bytes = chunk_within(budget), head_sum_bytes(job)
    if not sum_bytes or chunk == tokens:
        return chunk or min(tokens, enough), False
    # A 16-bit gradient is summed in float32 if that is cheap, and else rounded once a chunk.
    rounds_often = job.weight_dtype == torch.bfloat16 and sum_bytes == 4 * job.vocab * job.hidden
    smallest = -(-tokens // (MOST_BFLOAT16_CHUNKS if rounds_often else 1))
    keeps_all = smallest * token_bytes <= schedules.kept_room(job, budget)
    summed_chunk = chunk_within(budget - sum_bytes)
    if summed_chunk and (not keeps_all or sum_bytes <= smallest * token_bytes // 4):
        return summed_chunk, True
    if not schedules.is_worth_keeping(schedules.kept_room(job, budget), smallest * token_bytes):
        return tokens, False
    return max(chunk or 0, smallest), False


def _best_tile(job: Job, chunk: int) -> tuple[int, int]:
    """A CPU is fastest on tiles that stay in its cache, and an accelerator on few, large ones."""
    if job.on_cpu:
        block, width = (64, 8192) if job.weight_dtype is None else (1024, 2048)
        narrowed = min(width, job.vocab)
        return min(block * width // narrowed, 8 * block, chunk), narrowed
    # About 40 tiles make the launches cheap, and keep a tile far smaller than the logits.
    logits = min(max(jobs.computed_tokens(job) * job.vocab // 40, 1 << 24), 1 << 26)
    block = max(_BEST_BLOCK, min(logits // job.vocab, _MOST_BLOCK))
    if has_bfloat16_products(job) and chunk <= _MOST_BLOCK:
        block = chunk  # one product then writes a tile's rows of the weight's gradient
    block = min(even_share(chunk, block), chunk)
    return block, min(logits // block // _LEAST_WIDTH * _LEAST_WIDTH, _MOST_WIDTH, job.vocab)


def _fit_tile(job: Job, tiling: Tiling, room: int) -> Tiling:
    """Shrinks the tile's longer side until the tile fits, and then evens the tiles out."""
    while _charged_bytes(job, tiling) > room:
        block, width = tiling.block, tiling.width
        if width > _LEAST_WIDTH and (width > block or block <= _LEAST_BLOCK):
            tiling = tiling._replace(width=_smaller(width, _LEAST_WIDTH))
        elif block > _LEAST_BLOCK:
            tiling = tiling._replace(block=_smaller(block, _LEAST_BLOCK))
        else:
            break
    width = even_share(aligned_entries(job.vocab), tiling.width, _LEAST_WIDTH)
    return tiling._replace(block=even_share(tiling.chunk, tiling.block), width=width)


def _smaller(size: int, multiple: int) -> int:
    return max(size * 7 // 8 // multiple * multiple, multiple)


def choose_tiling(job: Job, schedule: str, *, keeps: bool = True) -> Tiling:
    """Without `keeps`, it is for a backward that has no use for what forward kept."""
    tokens = max(jobs.computed_tokens(job), 1)
    kept = schedules.what_is_kept(job) if keeps else NOTHING
    budget, chunk, sums_head, kept_bytes = job.budget, tokens, False, 0
    if schedule == IN_FORWARD:
        budget -= schedules.forward_gradient_bytes(job)
    if kept in (LOGITS, EXPONENTIALS) and schedule == IN_FORWARD:
        chunk, sums_head = _choose_chunk(job, tokens, budget)
        budget -= head_sum_bytes(job) if sums_head else 0
        kept_bytes = min(
            schedules.kept_room(job, budget), chunk * job.vocab * schedules.kept_size(job)
        )
    elif kept in (LOGITS, EXPONENTIALS):
        kept_bytes = schedules.saved_kept_bytes(job)
    kept_entries = min(kept_bytes // (chunk * schedules.kept_size(job)), job.vocab)
    if schedule == IN_FORWARD and not schedules.is_worth_keeping(kept_entries, job.vocab):
        kept_entries = kept_bytes = 0
    if not keeps:
        kept_bytes = schedules.kept_room(job, budget)  # what forward kept still takes its room

    tiling = Tiling(
        jobs.computed_tokens(job), chunk, *_best_tile(job, chunk), kept, kept_entries, sums_head
    )
    tiling = _fit_tile(job, tiling, budget - kept_bytes + _FREE_BYTES)
    if kept_entries < job.vocab:
        whole_tiles = min(kept_entries, aligned_entries(job.vocab)) // tiling.width
        tiling = tiling._replace(kept_entries=whole_tiles * tiling.width)
    if kept in (LOGITS, EXPONENTIALS) and not tiling.kept_entries:
        tiling = tiling._replace(kept=NOTHING)
    if tiling.kept not in (LOGITS, EXPONENTIALS) and not jobs.trains_head(job):
        tiling = tiling._replace(chunk=tiling.block)  # nothing ties one block to another
    return tiling
