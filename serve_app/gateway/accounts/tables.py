"""The three things that accounts need of a store: read fields, list them, and write some on a condition."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import NamedTuple, Protocol

Cell = tuple[str, str]
"""A table and a field in it."""
Changes = Mapping[Cell, bytes | float | None]
"""Bytes replace a value, a number is added to it, and None deletes it. A sum is read as decimal text."""


class Guard(NamedTuple):
    """A write happens only if this field holds `old`, and then it holds `new`. Absent is empty."""

    table: str
    field: str
    old: bytes
    new: bytes


class Tables(Protocol):
    """Each call is atomic. After `Unavailable`, a write may or may not have happened."""

    async def read(self, table: str, fields: Sequence[str] | None = None) -> dict[str, bytes]:
        """Those of the fields that exist, or with None the whole table."""

    async def fields(self, table: str) -> list[str]: ...

    async def write(self, guard: Guard, changes: Changes) -> bool: ...


class OwnTables:
    """One deployment's part of a store. Its name is found at first use, as the store may be down at first."""

    def __init__(self, store: Tables, find_name: Callable[[], Awaitable[str]]) -> None:
        self._store, self._find_name = store, find_name
        self._name: str | None = None

    async def read(self, table: str, fields: Sequence[str] | None = None) -> dict[str, bytes]:
        return await self._store.read(await self._prefix() + table, fields)

    async def fields(self, table: str) -> list[str]:
        return await self._store.fields(await self._prefix() + table)

    async def write(self, guard: Guard, changes: Changes) -> bool:
        prefix = await self._prefix()
        own = {(prefix + table, field): value for (table, field), value in changes.items()}
        return await self._store.write(guard._replace(table=prefix + guard.table), own)

    async def _prefix(self) -> str:
        self._name = self._name or await self._find_name()
        return f"{self._name}/"


async def read_one(tables: Tables, table: str, field: str) -> bytes:
    return (await tables.read(table, [field])).get(field, b"")
