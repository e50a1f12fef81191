"""Acts on a module of another library as soon as it is imported, without importing it."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Mapping
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

Callbacks = Mapping[str, Callable[[ModuleType], None]]


class _Finder:
    def __init__(self, callbacks: Callbacks) -> None:
        self._callbacks = callbacks

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        spec: Any = PathFinder.find_spec(name, path) if name in self._callbacks else None
        if spec is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_call(module: ModuleType) -> None:
            execute(module)
            self._callbacks[name](module)

        spec.loader.exec_module = execute_and_call
        return spec  # type: ignore[no-any-return]


@contextlib.contextmanager
def when_imported(callbacks: Callbacks) -> Iterator[None]:
    """Gives each named module to its callback: now, or when it is imported within the context."""
    for name, callback in callbacks.items():
        if name in sys.modules:
            callback(sys.modules[name])
    sys.meta_path.insert(0, finder := _Finder(callbacks))
    try:
        yield
    finally:
        sys.meta_path.remove(finder)
