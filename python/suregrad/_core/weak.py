"""A set of weak references that several threads may use."""

import weakref
from collections.abc import Iterator
from typing import Generic, TypeVar

Item = TypeVar("Item")


class SharedWeakSet(Generic[Item]):
    """Iterating over a `weakref.WeakSet` raises if another thread adds to it meanwhile.

    Here each method is one atomic operation on a plain set. A lock would not do, as the garbage
    collector removes items at any moment, even in a thread that holds the lock.
    """

    def __init__(self) -> None:
        self._references: set[weakref.ref[Item]] = set()

    def add(self, item: Item) -> None:
        self._references.add(weakref.ref(item, self._references.discard))

    def discard(self, item: Item) -> None:
        self._references.discard(weakref.ref(item))

    def __iter__(self) -> Iterator[Item]:
        return (item for each in self._references.copy() if (item := each()) is not None)
