"""The store in a SQLite file, which the gateways of one machine may share."""

import asyncio
import copy
import math
import sqlite3
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, Self

import msgspec

from serve_app.core.errors import StartFailed
from serve_app.gateway.jobs.job import Job, Kind
from serve_app.gateway.jobs.sqlite_file import PREFIXES, attend, attended, connect, empty_log, transaction
from serve_app.gateway.jobs.store import Batcher, Holding, StoreUnavailable
from serve_app.gateway.jobs.tables import SqliteTables

_Statements = Callable[[], Any]

# Deleted text is overwritten. More than this in one transaction would keep other writers waiting.
_ERASE_BYTES = 2**23


class SqliteStore:
    """One connection on a thread of its own, so waiting for the disk or a lock stalls no stream.

    In a statement, `@` stands for the prefix of this kind's tables.
    """

    spans_machines = False

    def __init__(self, db: sqlite3.Connection, thread: ThreadPoolExecutor, path: Path) -> None:
        self._path = path
        self._whole = self  # the parts that `of` makes share its state of erasing
        self._erased_bytes = 0  # since the log was last emptied
        self._db = db
        self._thread = thread
        self._prefix = ""
        self._reads: Batcher[_Statements] = Batcher(
            lambda calls: self._on_thread(lambda: [c() for c in calls])
        )
        self._write: Batcher[_Statements] = Batcher(
            lambda calls: self._on_thread(lambda: self._commit(calls))
        )

    @classmethod
    async def open(cls, path: Path) -> Self:
        thread = ThreadPoolExecutor(1, thread_name_prefix="job-store")
        try:
            return cls(await asyncio.wrap_future(thread.submit(connect, path)), thread, path)
        except (OSError, sqlite3.Error) as error:
            raise StartFailed(
                f"The job store {path} cannot be opened: {error}. Set jobs.path to a file that "
                "Forebay may write, or jobs.store to 'off'."
            ) from error

    def of(self, kind: Kind) -> Self:
        part = copy.copy(self)
        part._prefix = PREFIXES[kind]
        return part

    def tables(self) -> SqliteTables:
        return SqliteTables(self._db, self._reads, self._write)

    def memory_bytes(self) -> float:
        return math.inf

    async def add(
        self, job: Job, job_input: bytes, steps: Sequence[bytes] = (), *, max_jobs: int, max_bytes: int
    ) -> bool:
        def write() -> bool:
            totals = "SELECT total(jobs), total(size_bytes) FROM @holdings WHERE owner = ?"
            jobs, size_bytes = self._run(totals, job.owner).fetchone()
            if jobs >= max_jobs or size_bytes + job.size_bytes > max_bytes:
                return False
            self._run("INSERT INTO @jobs VALUES (?, ?, ?, ?, ?)", job.id, *_columns(job))
            self._run("INSERT INTO @inputs VALUES (?, ?)", job.id, job_input)
            self._append(job.id, 0, steps)
            self._index(job)
            return True

        return bool(await self._write(write))

    async def swap(self, old: Job, new: Job | None, steps: Sequence[bytes] = ()) -> bool:
        def write() -> bool:
            statement = "DELETE FROM @jobs"
            if new is not None:
                statement = "UPDATE @jobs SET version = ?, expires_at = ?, size_bytes = ?, record = ?"
            if not self._run(f"{statement} WHERE id = ? AND version = ?", *values).rowcount:
                return False
            self._append(old.id, old.steps, steps)
            if new is None:
                self._run("DELETE FROM @inputs WHERE job_id = ?", old.id)
                self._run("DELETE FROM @labels WHERE job_id = ?", old.id)
            elif (new.status, new.runner, new.winding_up) != (old.status, old.runner, old.winding_up):
                self._index(new)
            if new is None or (old.steps and not new.steps):
                self._erase_steps(old, at_once=new is not None and not new.finished)
            return True

        values = (*(_columns(new) if new else ()), old.id, old.version)
        return bool(await self._write(write))

    async def get(self, job_id: str) -> Job | None:
        found = await self._read("SELECT record FROM @jobs WHERE id = ?", job_id)
        return msgspec.json.decode(found[0], type=Job) if found else None

    async def input(self, job_id: str) -> bytes | None:
        found: list[bytes] = await self._read(
            "SELECT CAST(input AS BLOB) FROM @inputs WHERE job_id = ?", job_id
        )
        return found[0] if found else None

    async def steps(self, job_id: str, start: int, stop: int) -> list[bytes]:
        query = (
            "SELECT CAST(step AS BLOB) FROM @steps WHERE job_id = ? AND number >= ? AND number < ?"
            " ORDER BY number"
        )
        return await self._read(query, job_id, start, stop)

    async def labels(self, start: str) -> list[str]:
        # "0" is the character after "/".
        query = "SELECT DISTINCT label FROM @labels WHERE label >= ? AND label < ? ORDER BY label"
        return await self._read(query, f"{start}/", f"{start}0")

    async def ids(self, label: str, limit: int | None = None) -> list[str]:
        query = "SELECT job_id FROM @labels WHERE label = ? ORDER BY queued_at LIMIT ?"
        return await self._read(query, label, -1 if limit is None else limit)

    async def count(self, label: str) -> int:
        return int((await self._read("SELECT count(*) FROM @labels WHERE label = ?", label))[0])

    async def usage(self) -> dict[str, Holding]:
        rows = await self._reads(lambda: self._run("SELECT * FROM @holdings WHERE jobs").fetchall())
        return {owner: Holding(*held) for owner, *held in rows}

    async def expired(self, now: float, limit: int) -> list[str]:
        # Gateways call this all the time, so it also goes on with whatever is still to be erased.
        if await self._read("SELECT 1 FROM @erasing LIMIT 1") or self._whole._erased_bytes:
            with suppress(StoreUnavailable):
                await self._write(self._erase_more)
        return await self._read("SELECT id FROM @jobs WHERE expires_at <= ? LIMIT ?", now, limit)

    async def renew(self, runner: str, lease_s: float) -> None:
        def write() -> None:
            now = time.time()
            self._run("INSERT OR REPLACE INTO leases VALUES (?, ?)", runner, now + lease_s)
            self._run("DELETE FROM leases WHERE expires_at <= ?", now)

        await self._write(write)

    async def leased(self, runner: str) -> bool:
        query = "SELECT 1 FROM leases WHERE runner = ? AND expires_at > ?"
        return bool(await self._read(query, runner, time.time()))

    async def deployments(self) -> bytes:
        return b"".join(await self._read("SELECT CAST(list AS BLOB) FROM deployments"))

    async def swap_deployments(self, old: bytes, new: bytes) -> bool:
        statement = "UPDATE deployments SET list = ? WHERE list = ?"
        return bool(await self._write(lambda: self._run(statement, new.decode(), old.decode()).rowcount))

    async def attend(self, cluster: str) -> Callable[[], None]:
        leave: Callable[[], None] = await self._on_thread(partial(attend, self._path, cluster))
        return leave

    async def attended(self, cluster: str) -> bool:
        return bool(await self._on_thread(partial(attended, self._path, cluster)))

    async def close(self) -> None:
        await self._reads.idle()
        await self._write.idle()
        await self._on_thread(self._db.close)
        self._thread.shutdown(wait=False)

    def _run(self, statement: str, *values: object) -> sqlite3.Cursor:
        return self._db.execute(statement.replace("@", self._prefix), values)

    def _append(self, job_id: str, start: int, steps: Sequence[bytes]) -> None:
        rows = [(job_id, number, step) for number, step in enumerate(steps, start)]
        self._db.executemany(f"INSERT INTO {self._prefix}steps VALUES (?, ?, ?)", rows)

    def _index(self, job: Job) -> None:
        self._run("DELETE FROM @labels WHERE job_id = ?", job.id)
        for label in job.labels:
            self._run("INSERT INTO @labels VALUES (?, ?, ?)", job.id, label, job.queued_at)

    def _erase_steps(self, job: Job, *, at_once: bool) -> None:
        whole = self._whole
        whole._erased_bytes += job.size_bytes
        if at_once or whole._erased_bytes <= _ERASE_BYTES:
            self._run("DELETE FROM @steps WHERE job_id = ?", job.id)
        else:
            self._run("INSERT OR IGNORE INTO @erasing VALUES (?)", job.id)

    def _erase_more(self) -> None:
        erased_bytes = 0
        for (job_id,) in self._run("SELECT job_id FROM @erasing LIMIT 1000").fetchall():
            query = "SELECT number, length(step) FROM @steps WHERE job_id = ? ORDER BY number LIMIT 16"
            while steps := self._run(query, job_id).fetchall():
                self._run("DELETE FROM @steps WHERE job_id = ? AND number <= ?", job_id, steps[-1][0])
                self._whole._erased_bytes = erased_bytes = erased_bytes + sum(size for _, size in steps)
                if erased_bytes > _ERASE_BYTES:
                    return
            self._run("DELETE FROM @erasing WHERE job_id = ?", job_id)

    def _commit(self, calls: list[_Statements]) -> list[Any]:
        with transaction(self._db):
            results = [call() for call in calls]
        if self._erased_bytes and empty_log(self._db):
            self._erased_bytes = 0
        return results

    async def _read(self, query: str, *values: object) -> list[Any]:
        found: list[Any] = await self._reads(lambda: [row[0] for row in self._run(query, *values)])
        return found

    async def _on_thread(self, call: _Statements) -> Any:
        try:
            return await asyncio.wrap_future(self._thread.submit(call))
        except (OSError, sqlite3.Error) as error:
            raise StoreUnavailable(f"The job store failed: {error}. Try again.") from error


def _columns(job: Job) -> tuple[int, float, int, str]:
    return job.version, job.expires_at, job.size_bytes, msgspec.json.encode(job).decode()
