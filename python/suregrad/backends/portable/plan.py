"""How the logits are cut into cells, each a block of tokens by a tile of the vocabulary."""

from typing import NamedTuple

from suregrad.backends.interface import Problem

_LEAST_BLOCK, _LEAST_TILE = 16, 64
# A CPU is fastest on cells that stay in its cache, and other devices on few, large operations.
_BEST_CPU_CELL, _BEST_DEVICE_CELL = (1024, 2048), (8192, 32768)
_BEST_CPU_LOGITS_CELL = (64, 8192)
# With fewer tokens in a chunk, reading the head again costs more than recomputing the logits.
_LEAST_CHUNK = 64
_BEST_CPU_CHUNK = 1024
# Working memory that the fixed 16 MiB of the memory bound pays for.
_FREE_BYTES = 4 << 20


class Cell(NamedTuple):
    block: int
    tile: int


def kept_share(memory_budget: int) -> int:
    """The bytes that may hold logits for backward. The rest is for the cell that is worked on."""
    return memory_budget // 8 * 5


def kept_start(tokens: int, record_fields: int) -> int:
    """Where kept logits start in saved state. Matrix units want their operands aligned."""
    return (record_fields * tokens // 64 + 1) * 64


def _working_bytes(problem: Problem, cell: Cell, itemsize: int) -> int:
    """Each term counts buffers, temporaries, and slack for what the allocator has not reused."""
    hidden = 0 if problem.linear_weight is None else problem.input.shape[-1]
    return itemsize * (5 * cell.block * cell.tile + hidden * (5 * cell.tile + 3 * cell.block))


def choose_cell(problem: Problem, itemsize: int) -> Cell:
    """Depends on shapes and the budget alone, so backward finds the cells that forward kept."""
    tokens = max(problem.labels.numel(), 1)
    least = Cell(min(_LEAST_BLOCK, tokens), min(_LEAST_TILE, problem.vocab))
    charged = max(_working_bytes(problem, least, itemsize) - _FREE_BYTES, least.block * least.tile * itemsize)
    least_budget = -(-charged // 3) * 8  # see kept_share
    if problem.memory_budget < least_budget:
        raise ValueError(
            f"memory_budget is {problem.memory_budget} bytes, which is too small. The least that "
            f"would do is {least_budget} bytes."
        )
    best = _BEST_DEVICE_CELL
    if problem.input.is_cpu:
        best = _BEST_CPU_LOGITS_CELL if problem.linear_weight is None else _BEST_CPU_CELL
    block, tile = min(best[0], max(problem.live, 1)), min(best[1], problem.vocab)
    if problem.vocab < best[1]:
        block = min(best[0] * best[1] // problem.vocab, 8 * best[0], max(problem.live, 1))
    room = problem.memory_budget - kept_share(problem.memory_budget) + _FREE_BYTES
    while _working_bytes(problem, Cell(block, tile), itemsize) > room:
        if tile > least.tile and (tile > block or block <= least.block):
            tile = max(_smaller(tile, _LEAST_TILE), least.tile)
        else:
            block = max(_smaller(block, _LEAST_BLOCK), least.block)
    return Cell(block, tile)


def _smaller(size: int, multiple: int) -> int:
    return size * 3 // 4 // multiple * multiple


def even_share(count: int, most: int) -> int:
    """The size of the fewest equal pieces, none above `most`, in multiples of 16 where it can be."""
    pieces = -(-count // most)
    return min(-(-count // (16 * pieces)) * 16, most)


def choose_chunk(problem: Problem, itemsize: int) -> int | None:
    """The tokens whose logits can all be kept at once, if that is enough to be worth it."""
    fitting = kept_share(problem.memory_budget) // (itemsize * problem.vocab)
    if fitting < _LEAST_CHUNK:
        return None
    if problem.input.is_cpu:
        fitting = min(fitting, max(_BEST_CPU_CHUNK, 2**21 // problem.vocab))
    return even_share(problem.live, fitting // 16 * 16)
