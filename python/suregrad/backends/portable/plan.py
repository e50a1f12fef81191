"""How the logits are cut into cells, each a block of tokens by a tile of the vocabulary."""

from typing import NamedTuple

import torch

from suregrad.backends.interface import Problem


class Cell(NamedTuple):
    block: int
    tile: int


_LEAST_CELL = Cell(16, 64)
# A CPU is fastest on cells that stay in its cache, and other devices on few, large operations.
_BEST_CPU_CELL, _BEST_DEVICE_CELL = Cell(1024, 2048), Cell(8192, 32768)
_BEST_CPU_LOGITS_CELL = Cell(64, 8192)
# With fewer tokens in a chunk, reading the head again costs more than recomputing the logits.
_LEAST_CPU_CHUNK, _LEAST_DEVICE_CHUNK = 64, 4096
_BEST_CPU_CHUNK = 1024
# Working memory that the fixed 16 MiB of the memory bound pays for.
_FREE_BYTES = 4 << 20
# The most cells of working memory: the logits, a softcap's slopes, and a spare one.
MOST_BUFFERS = 3


def kept_share(memory_budget: int) -> int:
    """The bytes that may hold logits for backward. The rest is for the cell that is worked on."""
    return memory_budget // 8 * 5


def kept_length(logits: int, itemsize: int, memory_budget: int, device: torch.device) -> int:
    """How many logits forward keeps. Off the CPU, a larger cell is worth more than some of them."""
    room = kept_share(memory_budget) // itemsize
    if logits <= room:
        return logits
    return room if device.type == "cpu" and logits <= 4 * room else 0


def kept_start(tokens: int, record_fields: int) -> int:
    """Where kept logits start in saved state. Matrix units want their operands aligned."""
    return (record_fields * tokens // 64 + 1) * 64


def _working_bytes(problem: Problem, cell: Cell, itemsize: int, buffers: int) -> int:
    logits = cell.block * cell.tile
    if problem.linear_weight is None:
        return itemsize * (buffers + 2) * logits
    # A cell rounded to 16 bits; a tile of the weight, its centred copy and two of its gradient; two
    # products the size of a block's hidden states.
    values = (
        buffers * logits + logits // 2 + problem.input.shape[-1] * (4 * cell.tile + 2 * cell.block)
    )
    # The CPU's allocator does not reuse all that is freed.
    return itemsize * (values * 3 // 2 if problem.input.is_cpu else values)


def _least_cell(problem: Problem) -> Cell:
    tokens = max(problem.labels.numel(), 1)
    return Cell(min(_LEAST_CELL.block, tokens), min(_LEAST_CELL.tile, problem.vocab))


def check_budget(problem: Problem, itemsize: int) -> None:
    least = _least_cell(problem)
    working = _working_bytes(problem, least, itemsize, MOST_BUFFERS)
    charged = max(working - _FREE_BYTES, least.block * least.tile * itemsize)
    least_budget = -(-charged // 3) * 8  # see kept_share
    if problem.memory_budget < least_budget:
        raise ValueError(
            f"memory_budget is {problem.memory_budget} bytes, which is too small. The least that "
            f"would do is {least_budget} bytes."
        )


def choose_cell(problem: Problem, itemsize: int, kept: int, buffers: int) -> Cell:
    """The largest good cell that fits beside `kept` logits, with `buffers` copies of it."""
    best, least = _BEST_DEVICE_CELL, _least_cell(problem)
    if problem.input.is_cpu:
        best = _BEST_CPU_LOGITS_CELL if problem.linear_weight is None else _BEST_CPU_CELL
    tile = min(best.tile, problem.vocab)
    block = min(best.block * best.tile // tile, 8 * best.block, max(problem.live, 1))
    room = problem.memory_budget - kept * itemsize + _FREE_BYTES
    while _working_bytes(problem, Cell(block, tile), itemsize, buffers) > room:
        if tile > least.tile and (tile > block or block <= least.block):
            tile = max(_smaller(tile, _LEAST_CELL.tile), least.tile)
        else:
            block = max(_smaller(block, _LEAST_CELL.block), least.block)
    return Cell(block, tile)


def _smaller(size: int, multiple: int) -> int:
    return size * 7 // 8 // multiple * multiple


def even_share(count: int, most: int) -> int:
    """The size of the fewest equal pieces, none above `most`, in multiples of 16 if it can be."""
    pieces = -(-count // most)
    return min(-(-count // (16 * pieces)) * 16, most)


def choose_chunk(problem: Problem, itemsize: int) -> int | None:
    """The tokens whose logits can all be kept at once, if that is enough to be worth it."""
    fitting = kept_share(problem.memory_budget) // (itemsize * problem.vocab)
    if fitting < (_LEAST_CPU_CHUNK if problem.input.is_cpu else _LEAST_DEVICE_CHUNK):
        return None
    if problem.input.is_cpu:
        fitting = min(fitting, max(_BEST_CPU_CHUNK, 2**21 // problem.vocab))
    return min(even_share(max(problem.live, 1), fitting // 16 * 16), problem.live)
