"""Follows a pickle's instructions, but imports nothing and calls nothing.

Where Python would call a function or build an object, the result is a `Placeholder` that only
records the name and the arguments.

A `pickle.Unpickler` with its own `find_class` would not do. It allocates whatever sizes the file
claims, and it hashes keys, which a deeply nested tuple turns into a crash. So `pickletools` parses
the instructions, and here no value from the file is hashed or compared but a string or a number.
"""

import pickletools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from suregrad.doctor.tools.checkpoints.pickle_length import is_longer_than
from suregrad.doctor.tools.checkpoints.spans import CheckpointError, check_size

MOST_STEPS = 10_000_000  # a tensor takes about 30
DICT, PERSISTENT = "dict", "persistent id"


@dataclass(frozen=True, slots=True)
class Global:
    """The name of a class, a function or a constant, such as "torch.float32"."""

    name: str


@dataclass(eq=False, repr=False, slots=True)
class Placeholder:
    """Stands for a dict, an object or the result of a call.

    Attributes:
        maker: The name of the class or the function.
        state: What `__setstate__` would be given: as a rule, a dict of attributes.
        entries: What would be stored by key: a key, its value, the next key and so on.
        elements: What would be appended.
    """

    maker: str
    arguments: tuple[Any, ...] = ()
    state: Any = None
    entries: list[Any] = field(default_factory=list)
    elements: list[Any] = field(default_factory=list)

    def items(self) -> Iterator[tuple[Any, Any]]:
        entries = iter(self.entries)
        return zip(entries, entries, strict=True)


def _global(module: Any, name: Any) -> Global:
    if not (isinstance(module, str) and isinstance(name, str)):
        raise TypeError("the name of a class is not text")
    return Global(f"{module[:200]}.{name[:200]}")


def _call(function: Any, arguments: Any) -> Placeholder:
    if not isinstance(arguments, tuple):
        raise TypeError("the arguments of a call are not a tuple")
    if isinstance(function, Global):
        return Placeholder(function.name, arguments)
    return Placeholder("object", (function, arguments))


# Instructions whose argument is the value to push.
_LITERALS = frozenset(
    each.name
    for each in pickletools.opcodes
    if each.arg and not each.stack_before and each.stack_after
) - {"GET", "BINGET", "LONG_BINGET", "GLOBAL", "PERSID", "EXT1", "EXT2", "EXT4"}
# Instructions that replace so many values by one. None is all that came since the last MARK.
_BUILDERS: dict[str, tuple[int | None, Callable[[list[Any]], Any]]] = {
    "NONE": (0, lambda _: None),
    "NEWTRUE": (0, lambda _: True),
    "NEWFALSE": (0, lambda _: False),
    "EMPTY_TUPLE": (0, tuple),
    "TUPLE1": (1, tuple),
    "TUPLE2": (2, tuple),
    "TUPLE3": (3, tuple),
    "TUPLE": (None, tuple),
    "EMPTY_LIST": (0, list),
    "EMPTY_SET": (0, list),
    "LIST": (None, list),
    "FROZENSET": (None, list),
    "EMPTY_DICT": (0, lambda _: Placeholder(DICT)),
    "DICT": (None, lambda values: Placeholder(DICT, entries=values)),
    "STACK_GLOBAL": (2, lambda values: _global(*values)),
    "REDUCE": (2, lambda values: _call(*values)),
    "NEWOBJ": (2, lambda values: _call(*values)),
    "NEWOBJ_EX": (3, lambda values: _call(values[0], tuple(values[1:]))),
    "OBJ": (None, lambda values: _call(values[0], tuple(values[1:]))),
}
# Instructions that put so many values into the object below them.
_FILLERS = {"APPEND": 1, "APPENDS": None, "ADDITEMS": None, "SETITEM": 2, "SETITEMS": None}


class Pickle:
    """Reads one pickle from a stream, and leaves the stream at its end.

    Attributes:
        value: What was pickled.
        references: The persistent ids in it, by which `torch.save` refers to storages.
        steps: How many instructions it has.
    """

    def __init__(self, stream: Any, most_steps: int | None = None) -> None:
        self.references: list[Placeholder] = []
        self._stack: list[Any] = []
        self._marks: list[int] = []
        self._memo: dict[int, Any] = {}
        start, most_steps = stream.tell(), most_steps or MOST_STEPS
        self.steps = 0
        is_too_long = is_longer_than(most_steps, stream)
        for opcode, argument, position in pickletools.genops(stream):
            self.steps += 1
            if is_too_long or self.steps > most_steps:
                raise CheckpointError(
                    f"has a pickle of more than {most_steps:,} instructions, which is the limit"
                )
            check_size((position or start) - start)
            self._follow(opcode.name, argument)
        (self.value,) = self._pop(1)
        self._memo.clear()

    def _pop(self, count: int | None) -> list[Any]:
        start = self._marks.pop() if count is None else len(self._stack) - count
        if not 0 <= start <= len(self._stack):
            raise ValueError("the pickle takes more values than it gave")
        values = self._stack[start:]
        del self._stack[start:]
        return values

    def _follow(self, name: str, argument: Any) -> None:
        stack = self._stack
        if name in _LITERALS:
            stack.append(bytes(argument) if isinstance(argument, bytearray) else argument)
        elif name in ("BINPUT", "LONG_BINPUT", "PUT"):
            self._memo[argument & 0xFFFFFFFF] = stack[-1]
        elif name in ("BINGET", "LONG_BINGET", "GET"):
            stack.append(self._memo[argument])
        elif name in _BUILDERS:
            count, build = _BUILDERS[name]
            stack.append(build(self._pop(count)))
        elif name == "MEMOIZE":
            self._memo[len(self._memo)] = stack[-1]
        elif name == "MARK":
            self._marks.append(len(stack))
        elif name in _FILLERS:
            self._fill(self._pop(_FILLERS[name]), by_key=name.startswith("SET"))
        else:
            self._follow_rare(name, argument)

    def _fill(self, values: list[Any], by_key: bool) -> None:
        target = self._stack[-1]
        if isinstance(target, Placeholder):
            (target.entries if by_key else target.elements).extend(values)
        elif isinstance(target, list) and not by_key:
            target.extend(values)
        else:
            raise TypeError("the pickle adds to something that is no container")

    def _follow_rare(self, name: str, argument: Any) -> None:
        stack = self._stack
        match name:
            case "GLOBAL":
                stack.append(_global(*argument.split(" ", 1)))
            case "INST":
                stack.append(_call(_global(*argument.split(" ", 1)), tuple(self._pop(None))))
            case "EXT1" | "EXT2" | "EXT4":
                stack.append(Global(f"extension {argument}"))
            case "BINPERSID":
                self.references.append(_call(Global(PERSISTENT), stack.pop()))
                stack.append(self.references[-1])
            case "BUILD":
                state = stack.pop()
                if not isinstance(stack[-1], Placeholder):
                    raise TypeError("the pickle sets the state of something that is no object")
                stack[-1].state = state
            case "DUP":
                stack.append(stack[-1])
            case "POP" | "POP_MARK":
                at_mark = name == "POP_MARK" or self._marks[-1:] == [len(stack)]
                self._pop(None if at_mark else 1)
            case "PROTO" | "FRAME" | "STOP" | "READONLY_BUFFER":
                pass
            case _:
                raise CheckpointError(f"has a pickle that refers to data outside it ({name})")
