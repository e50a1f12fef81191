"""Finds the objects and the code that a function can reach, without running any of it.

A function reaches its closure, its defaults and the globals that it names. An instance or a
container reaches all that it holds. A module or a class reaches the attributes that are named
anywhere in the code found so far.
"""

import functools
import gc
import os
import sysconfig
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch

# A data set may hold millions of records, so the search is cut short.
_MOST_PARTS, _MOST_OBJECTS = 1_000, 200_000
_LEAVES = str, bytes, int, float, type(None), torch.Tensor, np.ndarray, np.generic, FrameType
_FOUNDATIONS = tuple(
    str(folder) + os.sep
    for folder in (Path(torch.__file__).parent, Path(np.__file__).parent, Path(__file__).parents[2])
)
_IMPLICIT = "__init__", "__call__", "__iter__", "__next__", "__getitem__", "__enter__", "__exit__"


def is_installed(path: str) -> bool:
    return "site-packages" in path or "dist-packages" in path


@functools.cache
def _is_read(path: str, libraries: bool) -> bool:
    """The code of Python, torch, NumPy and suregrad is never read, and the user's own always."""
    if path.startswith(_FOUNDATIONS):
        return False
    if is_installed(path):
        return libraries
    return not path.startswith((sysconfig.get_path("stdlib"), "<frozen"))


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


class Reach:
    """Iterate over it once, for the objects and the code objects, the nearest first.

    Args:
        roots: Any objects. A frame among them stands for its code and its variables.
        libraries: Whether to read the code of installed packages too.
    """

    def __init__(self, roots: Iterable[Any], libraries: bool = False) -> None:
        self._libraries = libraries
        self._seen: dict[int, Any] = {}
        self._waiting: deque[Any] = deque()
        self._names = {"forward", *_IMPLICIT}
        self._unnamed: defaultdict[str, list[Any]] = defaultdict(list)  # attributes, by their name
        self.is_complete = False  # the search has ended, and not because it was cut short
        for root in roots:
            if type(root) is not FrameType:
                self._add([root])
            elif _is_read(root.f_code.co_filename, libraries):
                self._add_code(root.f_code, root.f_globals)
                self._add(list(root.f_locals.values()) if root.f_code.co_name != "<module>" else [])

    def __iter__(self) -> Iterator[Any]:
        for _ in range(len(self._waiting) + _MOST_OBJECTS):
            if not self._waiting:
                self.is_complete = True
                return
            value = self._waiting.popleft()
            yield value
            self._add_parts(value)

    def _add(self, values: Iterable[Any]) -> None:
        for value in values:
            # isinstance() would ask a proxy for its __class__, which may run any code.
            if id(value) not in self._seen and not issubclass(type(value), _LEAVES):
                self._seen[id(value)] = value
                self._waiting.append(value)

    def _add_code(self, outermost: CodeType, variables: Mapping[str, Any]) -> None:
        for code in _nested(outermost) if _is_read(outermost.co_filename, self._libraries) else ():
            self._add([code, *map(variables.get, code.co_names)])
            self._names.update(code.co_names)
            for name in code.co_names:
                self._add(self._unnamed.pop(name, ()))

    def _add_attributes(self, attributes: Mapping[str, Any]) -> None:
        for name, value in list(attributes.items()):
            if name in self._names:
                self._add([value])
            else:
                self._unnamed[name].append(value)

    def _add_parts(self, value: Any) -> None:
        kind = type(value)
        if kind is FunctionType:
            self._add_code(value.__code__, value.__globals__)
            self._add([value.__closure__, value.__defaults__, value.__kwdefaults__])
        elif issubclass(kind, ModuleType):
            variables = object.__getattribute__(value, "__dict__")
            if _is_read(str(variables.get("__file__") or "<frozen"), self._libraries):
                self._add_attributes(variables)
        elif issubclass(kind, type):
            self._add_attributes(type.__getattribute__(value, "__dict__"))
            self._add(type.__getattribute__(value, "__bases__"))
        elif kind is not CodeType and not str(kind.__module__).startswith("suregrad.doctor."):
            # The doctor's own hooks would lead to everything that it has seen.
            self._add(gc.get_referents(value)[:_MOST_PARTS])
