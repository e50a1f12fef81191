"""Counts a pickle's instructions without decoding them, so that a huge one is refused quickly."""

import io
import pickle
import pickletools
from typing import Any

from suregrad.doctor.tools.checkpoints.spans import BLOCK

_ARGUMENTS = {ord(each.code): each.arg.n if each.arg else 0 for each in pickletools.opcodes}
del _ARGUMENTS[ord(pickle.STOP)]
# By first byte: the instruction's size, or 0 if it has no fixed size.
_SIZES = [max(_ARGUMENTS.get(code, -1) + 1, 0) for code in range(256)]
# The bytes in which an argument states its own length.
_WIDTHS = {
    pickletools.TAKEN_FROM_ARGUMENT1: 1,
    pickletools.TAKEN_FROM_ARGUMENT4: 4,
    pickletools.TAKEN_FROM_ARGUMENT4U: 4,
    pickletools.TAKEN_FROM_ARGUMENT8U: 8,
}
_TWO_LINES = pickle.GLOBAL + pickle.INST


def _count(block: bytes) -> tuple[int, int]:
    """The instructions that start the block, up to a STOP or to damage, and their bytes."""
    count, at, end = 0, 0, len(block) - max(_WIDTHS.values())
    while at < end:
        code = block[at]
        if size := _SIZES[code]:
            at += size
        elif (argument := _ARGUMENTS.get(code, 0)) in _WIDTHS:
            data = at + 1 + _WIDTHS[argument]
            at = data + int.from_bytes(block[at + 1 : data], "little")
        else:
            after = block.find(b"\n", at) + 1 if argument == pickletools.UP_TO_NEWLINE else 0
            if after and code in _TWO_LINES:
                after = block.find(b"\n", after) + 1
            if not after:
                break
            at = after
        count += 1
    return count, at


def is_longer_than(most: int, stream: Any) -> bool:
    """It may miss the last few instructions. The stream stays where it was."""
    position = start = stream.tell()
    end, total = stream.seek(0, io.SEEK_END), 0
    while 0 <= most - total < end - position:  # each instruction takes a byte or more
        stream.seek(position)
        count, size = _count(stream.read(BLOCK))
        if not count:
            break
        total, position = total + count, position + size
    stream.seek(start)
    return total > most
