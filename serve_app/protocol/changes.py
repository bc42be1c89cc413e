"""Keeping a copy of a table in another process, by sending it only the entries that have changed.

An entry is sent whole, so to get it twice does no harm, and None stands for one that has gone.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Generic, TypeVar

K = TypeVar("K")
V = TypeVar("V")


class Unsent(Generic[K]):
    """The keys whose latest entries one reader may lack."""

    def __init__(self, at_once: int, keys: Iterable[K] = ()) -> None:
        self._at_once = at_once  # in one message, which two event loops must encode and decode
        self.keys = set(keys)
        self._unconfirmed: set[K] = set()

    def take(self, read: Callable[[K], V | None], first: Iterable[K] = ()) -> dict[K, V | None]:
        """The next message's entries. Those of the last one come again, unless it was confirmed."""
        taken = self._unconfirmed
        taken.update(first)
        self.keys -= taken
        while self.keys and len(taken) < self._at_once:
            taken.add(self.keys.pop())
        return {key: read(key) for key in taken}

    def confirm(self) -> None:
        self._unconfirmed = set()


def apply(table: dict[K, V], changes: Mapping[K, V | None]) -> None:
    for key, entry in changes.items():
        if entry is None:
            table.pop(key, None)
        else:
            table[key] = entry
