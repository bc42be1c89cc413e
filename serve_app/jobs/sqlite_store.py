"""Jobs in a SQLite file, which the gateways of one machine may share."""

import asyncio
import sqlite3
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self, TypeVar

import msgspec

from serve_app.core.errors import StartFailed
from serve_app.jobs.job import Job
from serve_app.jobs.store import FORMAT_VERSION, StoreUnavailable, check_format

T = TypeVar("T")

_APPLICATION_ID = int.from_bytes(b"FBAY")
_BUSY_TIMEOUT_S = 5
_OWNER = "job_id TEXT NOT NULL REFERENCES jobs ON DELETE CASCADE"
_SCHEMA = (
    "CREATE TABLE jobs (id TEXT PRIMARY KEY, version INTEGER NOT NULL, expires_at REAL NOT NULL,"
    " size_bytes INTEGER NOT NULL, record TEXT NOT NULL)",
    "CREATE INDEX jobs_by_expiry ON jobs (expires_at, size_bytes)",
    f"CREATE TABLE inputs ({_OWNER} PRIMARY KEY, input TEXT NOT NULL)",
    f"CREATE TABLE steps ({_OWNER}, number INTEGER NOT NULL, step TEXT NOT NULL,"
    " PRIMARY KEY (job_id, number))",
    f"CREATE TABLE labels ({_OWNER}, label TEXT NOT NULL, queued_at REAL NOT NULL,"
    " PRIMARY KEY (job_id, label))",
    "CREATE INDEX labels_in_order ON labels (label, queued_at)",
    "CREATE TABLE leases (runner TEXT PRIMARY KEY, expires_at REAL NOT NULL)",
    f"PRAGMA application_id = {_APPLICATION_ID}",
    f"PRAGMA user_version = {FORMAT_VERSION}",
)


class SqliteStore:
    """One connection on a thread of its own, so waiting for the disk or a lock stalls no stream."""

    def __init__(self, db: sqlite3.Connection, thread: ThreadPoolExecutor) -> None:
        self._db = db
        self._thread = thread

    @classmethod
    async def open(cls, path: Path) -> Self:
        thread = ThreadPoolExecutor(1, thread_name_prefix="job-store")
        try:
            return cls(await asyncio.wrap_future(thread.submit(_connect, path)), thread)
        except (OSError, sqlite3.Error) as error:
            raise StartFailed(
                f"The job store {path} cannot be opened: {error}. Set jobs.path to a file that "
                "Forebay may write, or jobs.store to 'off'."
            ) from error

    async def add(self, job: Job, job_input: bytes, *, max_jobs: int, max_bytes: int) -> bool:
        def write(db: sqlite3.Connection) -> bool:
            jobs, size_bytes = db.execute("SELECT count(*), total(size_bytes) FROM jobs").fetchone()
            if jobs >= max_jobs or size_bytes + job.size_bytes > max_bytes:
                return False
            db.execute("INSERT INTO jobs VALUES (?, ?, ?, ?, ?)", (job.id, *_columns(job)))
            db.execute("INSERT INTO inputs VALUES (?, ?)", (job.id, job_input.decode()))
            _index(db, job)
            return True

        return await self._write(write)

    async def swap(self, old: Job, new: Job | None, step: bytes | None = None) -> bool:
        def write(db: sqlite3.Connection) -> bool:
            unchanged = (old.id, old.version)
            if new is None:
                return bool(db.execute("DELETE FROM jobs WHERE id = ? AND version = ?", unchanged).rowcount)
            update = (
                "UPDATE jobs SET version = ?, expires_at = ?, size_bytes = ?, record = ?"
                " WHERE id = ? AND version = ?"
            )
            if not db.execute(update, (*_columns(new), *unchanged)).rowcount:
                return False
            if step is not None:
                db.execute("INSERT INTO steps VALUES (?, ?, ?)", (old.id, old.steps, step.decode()))
            elif old.steps and not new.steps:
                db.execute("DELETE FROM steps WHERE job_id = ?", (old.id,))
            if new.labels != old.labels:
                _index(db, new)
            return True

        return await self._write(write)

    async def get(self, job_id: str) -> Job | None:
        found = await self._read("SELECT record FROM jobs WHERE id = ?", job_id)
        return msgspec.json.decode(found[0], type=Job) if found else None

    async def input(self, job_id: str) -> bytes | None:
        found: list[bytes] = await self._read(
            "SELECT CAST(input AS BLOB) FROM inputs WHERE job_id = ?", job_id
        )
        return found[0] if found else None

    async def steps(self, job_id: str, start: int, stop: int) -> list[bytes]:
        return await self._read(
            "SELECT CAST(step AS BLOB) FROM steps WHERE job_id = ? AND number >= ? AND number < ?"
            " ORDER BY number",
            job_id,
            start,
            stop,
        )

    async def labels(self, kind: str) -> list[str]:
        # "0" is the character after "/".
        query = "SELECT DISTINCT label FROM labels WHERE label >= ? AND label < ? ORDER BY label"
        return await self._read(query, f"{kind}/", f"{kind}0")

    async def ids(self, label: str, limit: int | None = None) -> list[str]:
        query = "SELECT job_id FROM labels WHERE label = ? ORDER BY queued_at LIMIT ?"
        return await self._read(query, label, -1 if limit is None else limit)

    async def count(self, label: str) -> int:
        return int((await self._read("SELECT count(*) FROM labels WHERE label = ?", label))[0])

    async def expired(self, now: float, limit: int) -> list[str]:
        return await self._read("SELECT id FROM jobs WHERE expires_at <= ? LIMIT ?", now, limit)

    async def renew(self, runner: str, lease_s: float) -> None:
        def write(db: sqlite3.Connection) -> None:
            now = time.time()
            db.execute("INSERT OR REPLACE INTO leases VALUES (?, ?)", (runner, now + lease_s))
            db.execute("DELETE FROM leases WHERE expires_at <= ?", (now,))

        await self._write(write)

    async def leased(self, runner: str) -> bool:
        query = "SELECT 1 FROM leases WHERE runner = ? AND expires_at > ?"
        return bool(await self._read(query, runner, time.time()))

    async def close(self) -> None:
        await self._on_thread(self._db.close)
        self._thread.shutdown(wait=False)

    async def _read(self, query: str, *values: object) -> list[Any]:
        return await self._on_thread(lambda: [row[0] for row in self._db.execute(query, values)])

    async def _write(self, write: Callable[[sqlite3.Connection], T]) -> T:
        def atomically() -> T:
            with _transaction(self._db):
                return write(self._db)

        return await self._on_thread(atomically)

    async def _on_thread(self, call: Callable[[], T]) -> T:
        try:
            return await asyncio.wrap_future(self._thread.submit(call))
        except sqlite3.Error as error:
            raise StoreUnavailable(f"The job store failed: {error}. Try again.") from error


def _columns(job: Job) -> tuple[int, float, int, str]:
    return job.version, job.expires_at, job.size_bytes, msgspec.json.encode(job).decode()


def _index(db: sqlite3.Connection, job: Job) -> None:
    db.execute("DELETE FROM labels WHERE job_id = ?", (job.id,))
    db.executemany("INSERT INTO labels VALUES (?, ?, ?)", [(job.id, x, job.queued_at) for x in job.labels])


@contextmanager
def _transaction(db: sqlite3.Connection) -> Iterator[None]:
    # A transaction that reads first would fail, not wait, if another process then wrote.
    db.execute("BEGIN IMMEDIATE")
    with db:
        yield


def _connect(path: Path) -> sqlite3.Connection:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not path.exists():
        path.touch(mode=0o600)  # it will hold prompts
    db = sqlite3.connect(path, timeout=_BUSY_TIMEOUT_S, isolation_level=None)
    try:
        with _transaction(db):
            if not db.execute("SELECT 1 FROM sqlite_master").fetchall():
                for statement in _SCHEMA:
                    db.execute(statement)
            if db.execute("PRAGMA application_id").fetchone()[0] != _APPLICATION_ID:
                raise sqlite3.DatabaseError("it is another program's database")
            check_format(db.execute("PRAGMA user_version").fetchone()[0], str(path))
        _use_write_ahead_log(db)
        db.execute("PRAGMA synchronous = NORMAL")
        db.execute("PRAGMA foreign_keys = ON")
    except BaseException:
        db.close()
        raise
    return db


def _use_write_ahead_log(db: sqlite3.Connection) -> None:
    # This switch ignores the busy time-out, and gateways start together.
    deadline = time.monotonic() + _BUSY_TIMEOUT_S
    while True:
        try:
            db.execute("PRAGMA journal_mode = WAL")
            return
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                raise
            time.sleep(0.01)
