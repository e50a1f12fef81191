"""Finds the objects that a function names, without calling it."""

import dis
import functools
from typing import Any

from torch import nn


@functools.cache
def chains_in(code: Any) -> list[tuple[str, ...]]:
    """Each chain such as `name.a[0].b` in a function, with local aliases expanded."""
    chains: list[list[str]] = []
    aliases: dict[str, list[str]] = {}
    following, steps = False, list(dis.get_instructions(code))
    for each, after in zip(steps, [*steps[1:], steps[-1]], strict=True):
        name = each.argval[-1] if isinstance(each.argval, tuple) and each.argval else each.argval
        if "LOAD_FAST" in each.opname or each.opname in ("LOAD_DEREF", "LOAD_GLOBAL"):
            chains.append(list(aliases.get(name, [name])))
            following = True
        elif following and each.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            chains[-1].append(name)
        elif following and each.opname in ("LOAD_CONST", "LOAD_SMALL_INT") and _subscripts(after):
            chains[-1].append(str(each.argval))
        elif each.opname == "STORE_FAST":
            aliases[name], following = chains[-1] if following else [""], False
        elif each.opname != "EXTENDED_ARG" and not _subscripts(each):
            following = False
    return [tuple(chain) for chain in chains]


def _subscripts(step: dis.Instruction) -> bool:
    return step.opname == "BINARY_SUBSCR" or (step.opname, step.argrepr) == ("BINARY_OP", "[]")


def part_of(holder: Any, name: str) -> Any:
    """What the next name of a chain leads to, or None. It runs no property."""
    if isinstance(holder, (nn.Sequential, nn.ModuleList, list, tuple)):
        place = int(name) if name.removeprefix("-").isdecimal() else len(holder)
        if -len(holder) <= place < len(holder):
            return holder[place]
    children = dict(holder.named_children()) if isinstance(holder, nn.Module) else {}
    return children.get(name, getattr(holder, "__dict__", {}).get(name))
