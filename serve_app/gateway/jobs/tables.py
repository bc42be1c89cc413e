"""The tables of `accounts` in each store. They hold no rule: only reading, listing and a guarded write."""

import sqlite3
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from msgspec import json

from serve_app.gateway.accounts.tables import Changes, Guard

SQLITE_TABLE = (
    "CREATE TABLE IF NOT EXISTS accounts (name TEXT NOT NULL, field TEXT NOT NULL, value NOT NULL,"
    " PRIMARY KEY (name, field))"
)

_OnThread = Callable[[Callable[[], Any]], Awaitable[Any]]
_REDIS_PREFIX = "forebay:accounts:"
# Redis refuses a script's first write when it is full, and lets the later ones through.
_REDIS_WRITE = """
if (redis.call('HGET', ARGV[1], ARGV[2]) or '') ~= ARGV[3] then return 0 end
redis.call('HSET', ARGV[1], ARGV[2], ARGV[4])
for at = 5, #ARGV, 4 do
  redis.call(unpack(ARGV, at, ARGV[at] == 'HDEL' and at + 2 or at + 3))
end
return 1
"""


class SqliteTables:
    def __init__(self, db: sqlite3.Connection, reading: _OnThread, writing: _OnThread) -> None:
        self._db, self._reading, self._writing = db, reading, writing

    async def read(self, table: str, fields: Sequence[str] | None = None) -> dict[str, bytes]:
        return dict(await self._reading(lambda: self._select(table, fields)))

    async def fields(self, table: str) -> list[str]:
        query = "SELECT field FROM accounts WHERE name = ?"
        return list(await self._reading(lambda: [field for (field,) in self._db.execute(query, [table])]))

    async def write(self, guard: Guard, changes: Changes) -> bool:
        def write() -> bool:
            if dict(self._select(guard.table, [guard.field])).get(guard.field, b"") != guard.old:
                return False
            for cell, value in [(guard[:2], guard.new), *changes.items()]:
                if value is None:
                    self._db.execute("DELETE FROM accounts WHERE name = ? AND field = ?", cell)
                else:
                    self._db.execute(
                        "INSERT INTO accounts VALUES (?, ?, ?) ON CONFLICT (name, field) DO UPDATE"
                        f" SET value = {'' if isinstance(value, bytes) else 'value +'} excluded.value",
                        (*cell, value),
                    )
            return True

        return bool(await self._writing(write))

    def _select(self, table: str, fields: Sequence[str] | None) -> list[tuple[str, bytes]]:
        query = "SELECT field, CAST(value AS BLOB) FROM accounts WHERE name = ?"
        if fields is None:
            return self._db.execute(query, [table]).fetchall()
        query += " AND field IN (SELECT value FROM json_each(?))"
        return self._db.execute(query, [table, json.encode(fields).decode()]).fetchall()


class RedisTables:
    def __init__(self, ask: Callable[[tuple[Any, ...]], Awaitable[Any]]) -> None:
        self._ask = ask

    async def read(self, table: str, fields: Sequence[str] | None = None) -> dict[str, bytes]:
        if fields is None:
            found = await self._ask(("HGETALL", _REDIS_PREFIX + table))
            return {field.decode(): value for field, value in found.items()}
        values = await self._ask(("HMGET", _REDIS_PREFIX + table, *fields)) if fields else []
        return {field: value for field, value in zip(fields, values, strict=True) if value is not None}

    async def fields(self, table: str) -> list[str]:
        return [field.decode() for field in await self._ask(("HKEYS", _REDIS_PREFIX + table))]

    async def write(self, guard: Guard, changes: Changes) -> bool:
        arguments: list[object] = [_REDIS_PREFIX + guard.table, *guard[1:]]
        for (table, field), value in changes.items():
            command = "HDEL" if value is None else "HSET" if isinstance(value, bytes) else "HINCRBYFLOAT"
            arguments += command, _REDIS_PREFIX + table, field, b"" if value is None else value
        return bool(await self._ask(("EVAL", _REDIS_WRITE, 0, *arguments)))
