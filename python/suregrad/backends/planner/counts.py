"""What forward and backward of a tiled plan cost, counted without running them.

The matrix products are exact, and the peak is an upper bound. Bytes and launches are right within a
quarter: they leave out the labels, and options that the planner is not told of.
"""

from collections import Counter
from typing import NamedTuple

import torch

from suregrad.backends.planner import job as jobs
from suregrad.backends.planner import schedule as schedules
from suregrad.backends.planner import tiling as tilings
from suregrad.backends.planner.job import Job
from suregrad.backends.planner.schedule import EXPONENTIALS, IN_FORWARD, INPUT_SUMS
from suregrad.backends.planner.tiling import Tiling

# What is done to a tile between the products. See portable.tiles.TilePasses.
SUMMARIZE, EXPONENTIATE, DIFFERENTIATE, SCALE, COPY = range(5)
_BIAS_LAUNCHES = 8  # to add a tile to the gradient of the bias


class Counts(NamedTuple):
    products: float  # in units of one [tokens, D] x [D, V] product
    bytes_moved: int  # read or written outside the products
    launches: int  # of products, kernels and torch operations
    peak_scratch: int  # the most bytes held at once, beyond the inputs and the gradients


class _Cost(NamedTuple):
    launches: int  # for each tile
    bytes_moved: int  # for each logit, unless stated


class _Part(NamedTuple):
    """Of the vocabulary: the tiles that cover it for one block of tokens, and their entries."""

    tiles: int
    entries: int


def _parts(job: Job, tiling: Tiling) -> tuple[_Part, _Part]:
    """The one that is kept for the gradients, and the rest."""
    aligned = tilings.aligned_entries(job.vocab)
    tiles = -(-aligned // tiling.width) + -(-(job.vocab - aligned) // tiling.width)
    kept = tiles if tiling.kept_entries == job.vocab else tiling.kept_entries // tiling.width
    return _Part(kept, tiling.kept_entries), _Part(tiles - kept, job.vocab - tiling.kept_entries)


def _blocks(tiling: Tiling) -> int:
    chunks, rest = divmod(tiling.tokens, tiling.chunk)
    return chunks * -(-tiling.chunk // tiling.block) + -(-rest // tiling.block)


def _passes(job: Job, tiling: Tiling, *, is_kept: bool) -> list[int]:
    """All that are made over one tile."""
    if not jobs.needs_gradients(job):
        return [SUMMARIZE]
    if tiling.kept == INPUT_SUMS or (is_kept and tiling.kept == EXPONENTIALS):
        return [EXPONENTIATE] if tiling.kept == INPUT_SUMS else [EXPONENTIATE, SCALE]
    # The kernel reads logits where they lie. Torch operations work on a copy.
    copies = job.backend != "gpu" and (is_kept or job.weight_dtype is None)
    return [SUMMARIZE, DIFFERENTIATE, *[COPY, COPY] * copies]


def _products(job: Job, tiling: Tiling, *, is_kept: bool) -> int:
    """Those that one tile takes part in."""
    if job.weight_dtype is None:
        return 0
    recomputed = jobs.needs_gradients(job) and not is_kept and tiling.kept != INPUT_SUMS
    return 1 + recomputed + job.needs_input + job.needs_weight


def _kernel_cost(job: Job, step: int) -> _Cost:
    read = job.input_dtype.itemsize if job.weight_dtype is None else 4
    written = read if job.weight_dtype is None else jobs.operand_dtype(job).itemsize
    # Nearly all factors of a SCALE are 1, and the kernel leaves those rows alone.
    return _Cost(1, {SUMMARIZE: read, SCALE: 0}.get(step, read + written))


def _torch_cost(job: Job, step: int) -> _Cost:
    size, rounds = jobs.logit_size(job), jobs.operand_dtype(job).itemsize == 2
    given = job.input_dtype.itemsize if job.weight_dtype is None else size
    if step in (SCALE, COPY):
        return _Cost(2, 4) if step == SCALE else _Cost(1, given + size)
    # Each row holds launches, and how often they read or write the tile's float32 values.
    rows = [(10, 6) if step == DIFFERENTIATE else (23, 6)]
    rows += [(1, 2)] * (job.bias_dtype is not None)
    rows += [(3, 6) if step == SUMMARIZE else (10, 21)] * job.softcap
    rows += [(1, 2) if step == DIFFERENTIATE else (14, 6)] * (job.needs_logits == jobs.ALWAYS)
    launches, visits = map(sum, zip(*rows, strict=True))
    if step == EXPONENTIATE:
        return _Cost(launches + (23 if rounds else 7), visits * size + (size + 4) * rounds)
    if step == DIFFERENTIATE and job.weight_dtype is None:
        return _Cost(launches + 2, visits * size + size + 3 * given)
    if step == DIFFERENTIATE and rounds:
        return _Cost(launches + 3, visits * size + size + 4)
    return _Cost(launches, visits * size)


def _head_bytes(job: Job, tiling: Tiling, blocks: int) -> int:
    """What is moved for each value of the head: copies of it, and the sums of its gradient."""
    if job.weight_dtype is None:
        return 0
    chunks, operand = -(-tiling.tokens // tiling.chunk), jobs.operand_dtype(job).itemsize
    size, stored = jobs.logit_size(job), job.weight_dtype.itemsize
    sweeps = 2 if jobs.needs_gradients(job) and tiling.kept != INPUT_SUMS else 1
    total = chunks * sweeps * (stored + operand) * (stored != operand)
    total += chunks * 2 * operand * tilings.is_centred(job)
    gradient = schedules.forward_gradient_dtype(job, job.weight_dtype, of_weight=True).itemsize
    if job.needs_weight and operand == 2 and not tilings.writes_directly(job, tiling):
        if job.precision == torch.float16:
            total += (5 * blocks - 3 * chunks) * size  # each block's sums are scaled, then added
        if job.precision == torch.float16 or (gradient == 2 and not tiling.sums_head):
            total += chunks * (size + stored)
    return total + (size + stored) * tiling.sums_head


def _block_cost(job: Job, tiling: Tiling) -> _Cost:
    """Of the work on a block's [tokens] and [tokens, D] values. Its bytes are for each of D."""
    if job.weight_dtype is None:
        return _Cost(50 + 20 * job.needs_input, 0)
    for_gradients = {EXPONENTIALS: 75, INPUT_SUMS: 55}.get(tiling.kept, 45)
    launches = 50 + for_gradients * jobs.needs_gradients(job)
    return _Cost(launches, 24 + 36 * job.needs_input)


def _peak_scratch(job: Job, schedule: str, tiling: Tiling) -> int:
    size, tile = jobs.logit_size(job), tilings.working_bytes(job, tiling)
    total = 64 * size * job.tokens  # the statistics, and the factors of each token's gradient
    if schedule == IN_FORWARD:
        total += tiling.chunk * tiling.kept_entries * schedules.kept_size(job)
        total += schedules.forward_gradient_bytes(job)
        total += tilings.head_sum_bytes(job) if tiling.sums_head else 0
        # Until backward, the input's gradient is wider than the input.
        total += job.needs_input * job.tokens * job.hidden * (size - job.input_dtype.itemsize)
    elif schedule == schedules.IN_BACKWARD:
        total += schedules.saved_layout(job)[0] * size
    if job.weight_dtype is None:
        return total + tile
    # A chunk's hidden states: a copy as the products take them, a scaled one, and their gradient.
    operand = jobs.operand_dtype(job)
    copies = (tiling.tokens < job.tokens or operand != job.input_dtype) + job.needs_weight
    total += tiling.chunk * job.hidden * (copies * operand.itemsize + job.needs_input * size)
    # The labels' rows of the head are worked on before a block's tiles, and after them.
    label_rows = (2 + tilings.is_centred(job)) * size * tiling.block * job.hidden
    return total + max(tile, label_rows)


def count(job: Job, schedule: str, tiling: Tiling) -> Counts:
    blocks, cost_of = _blocks(tiling), _kernel_cost if job.backend == "gpu" else _torch_cost
    block = _block_cost(job, tiling)
    total = Counter(launches=blocks * block.launches)
    total["bytes"] = tiling.tokens * job.hidden * block.bytes_moved
    total["bytes"] += job.vocab * job.hidden * _head_bytes(job, tiling, blocks)
    for part, is_kept in zip(_parts(job, tiling), (True, False), strict=True):
        costs = [cost_of(job, step) for step in _passes(job, tiling, is_kept=is_kept)]
        products = _products(job, tiling, is_kept=is_kept)
        total["entries"] += products * part.entries
        launches = products + sum(cost.launches for cost in costs) + _BIAS_LAUNCHES * job.needs_bias
        total["launches"] += blocks * part.tiles * launches
        total["bytes"] += tiling.tokens * part.entries * sum(x.bytes_moved for x in costs)
    return Counts(
        products=total["entries"] / job.vocab,
        bytes_moved=total["bytes"],
        launches=total["launches"],
        peak_scratch=_peak_scratch(job, schedule, tiling),
    )
