"""The SQLite file: its tables, how it is opened, and which clusters have it open."""

import fcntl
import secrets
import sqlite3
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from serve_app.gateway.jobs.job import Kind
from serve_app.gateway.jobs.store import FORMAT_VERSION, check_format
from serve_app.gateway.jobs.tables import SQLITE_TABLE

PREFIXES: dict[Kind, str] = {"job": "", "response": "response_", "batch": "batch_", "file": "file_"}
"""Of each kind's tables."""

_APPLICATION_ID = int.from_bytes(b"FBAY")
_BUSY_TIMEOUT_S = 5
_MIGRATION_TIMEOUT_S = 600  # how long a gateway waits for another that is migrating the file
# The write-ahead log needs shared memory. On any other file system, such as NFS, it may corrupt the file.
_LOCAL_FILE_SYSTEMS = frozenset(
    {"apfs", "bcachefs", "btrfs", "ext2", "ext3", "ext4", "f2fs", "hfs", "overlay", "tmpfs", "xfs", "zfs"}
)


def _tables(prefix: str) -> list[str]:
    """Format 1 had some of these."""
    table, index = f"CREATE TABLE IF NOT EXISTS {prefix}", f"CREATE INDEX IF NOT EXISTS {prefix}"
    trigger, job_id = f"CREATE TRIGGER {prefix}", "job_id TEXT NOT NULL"

    def count(row: str, sign: int, source: str = "") -> str:
        deployment, key_name = (
            f"json_extract({row}.record, '$.{name}')" for name in ("deployment", "key_name")
        )
        owner = f"coalesce(nullif({deployment}, '') || '/', '') || {key_name}"  # as `Job.owner`
        return (
            f"INSERT INTO {prefix}holdings SELECT {owner}, {sign}, {sign} * {row}.size_bytes {source}"
            " WHERE true ON CONFLICT (owner) DO UPDATE SET jobs = jobs + excluded.jobs,"
            " size_bytes = size_bytes + excluded.size_bytes;"
        )

    return [
        f"{table}jobs (id TEXT PRIMARY KEY, version INTEGER NOT NULL, expires_at REAL NOT NULL,"
        " size_bytes INTEGER NOT NULL, record TEXT NOT NULL)",
        f"{index}jobs_by_expiry ON {prefix}jobs (expires_at, size_bytes)",
        f"{table}inputs ({job_id} PRIMARY KEY, input TEXT NOT NULL)",
        f"{table}steps ({job_id}, number INTEGER NOT NULL, step TEXT NOT NULL, PRIMARY KEY (job_id, number))",
        f"{table}labels ({job_id}, label TEXT NOT NULL, queued_at REAL NOT NULL,"
        " PRIMARY KEY (job_id, label))",
        f"{index}labels_in_order ON {prefix}labels (label, queued_at)",
        f"{table}erasing ({job_id} PRIMARY KEY)",
        f"{table}holdings (owner TEXT PRIMARY KEY, jobs INTEGER NOT NULL, size_bytes INTEGER NOT NULL)",
        count("stored", 1, f"FROM {prefix}jobs AS stored"),
        f"{trigger}added AFTER INSERT ON {prefix}jobs BEGIN {count('new', 1)} END",
        f"{trigger}changed AFTER UPDATE ON {prefix}jobs BEGIN {count('old', -1)} {count('new', 1)} END",
        f"{trigger}removed AFTER DELETE ON {prefix}jobs BEGIN {count('old', -1)} END",
    ]


def _migrate(db: sqlite3.Connection) -> None:
    """From an empty file, or from format 1."""
    # Format 1 left deleted text in free pages. Using those pages once overwrites it.
    db.execute("CREATE TABLE filler (zeros BLOB)")
    while pages := _pragma(db, "freelist_count"):
        db.execute("INSERT INTO filler VALUES (zeroblob(?))", [min(pages, 1000) * _pragma(db, "page_size")])
    db.execute("DROP TABLE filler")
    for prefix in PREFIXES.values():
        for statement in _tables(prefix):
            db.execute(statement)
    db.execute("CREATE TABLE IF NOT EXISTS leases (runner TEXT PRIMARY KEY, expires_at REAL NOT NULL)")
    db.execute("CREATE TABLE deployments AS SELECT '' AS list")
    db.execute(f"PRAGMA application_id = {_APPLICATION_ID}")
    db.execute(f"PRAGMA user_version = {FORMAT_VERSION}")


@contextmanager
def transaction(db: sqlite3.Connection) -> Iterator[None]:
    # A transaction that reads first would fail, not wait, if another process then wrote.
    db.execute("BEGIN IMMEDIATE")
    with db:
        yield


def connect(path: Path) -> sqlite3.Connection:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not path.exists():
        path.touch(mode=0o600)  # it will hold prompts
    db = sqlite3.connect(path, timeout=_BUSY_TIMEOUT_S, isolation_level=None)
    try:
        # A commit is on the disk before it returns. macOS needs the second of these for that.
        db.execute("PRAGMA synchronous = EXTRA")
        db.execute("PRAGMA fullfsync = ON")
        db.execute("PRAGMA secure_delete = ON")
        if _format(db, path) < FORMAT_VERSION:
            with _waiting(db, _MIGRATION_TIMEOUT_S), transaction(db):
                if _format(db, path) < FORMAT_VERSION:
                    _migrate(db)
        db.execute(SQLITE_TABLE)  # earlier releases pass over it, so it is no new format
        _use_journal(db, "WAL" if _file_system(path) in _LOCAL_FILE_SYSTEMS else "DELETE")
        empty_log(db)
    except BaseException:
        db.close()
        raise
    return db


def empty_log(db: sqlite3.Connection) -> bool:
    """The write-ahead log holds old copies of deleted text. False if a reader, such as a backup, needs it."""
    with _waiting(db, 0.05):
        return not _pragma(db, "wal_checkpoint(TRUNCATE)")


def attend(path: Path, cluster: str) -> Callable[[], None]:
    """Lock a file named for the cluster. A lock dies with its process, and shows across containers."""
    (folder := _lock_folder(path)).mkdir(mode=0o700, exist_ok=True)
    unnamed = folder / secrets.token_hex(8)
    file = unnamed.open("w")
    fcntl.flock(file, fcntl.LOCK_EX)
    named = unnamed.rename(folder / f"{cluster}.{unnamed.name}")

    def leave() -> None:
        named.unlink(missing_ok=True)
        file.close()

    return leave


def attended(path: Path, cluster: str) -> bool:
    for named in _lock_folder(path).glob(f"{cluster}.*"):
        try:
            with suppress(FileNotFoundError), named.open() as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                named.unlink()
        except BlockingIOError:
            return True
    return False


def _lock_folder(path: Path) -> Path:
    return Path(f"{path.resolve()}-gateways")


def _format(db: sqlite3.Connection, path: Path) -> int:
    query = "SELECT (SELECT count(*) FROM sqlite_master), * FROM pragma_application_id, pragma_user_version"
    tables, application_id, version = db.execute(query).fetchone()
    if tables and application_id != _APPLICATION_ID:
        raise sqlite3.DatabaseError("it is another program's database")
    check_format(version, str(path))
    return int(version) if tables else 0


def _file_system(path: Path) -> str:
    """The type of the innermost mount that holds the path. Of two at one place, the later hides the other."""
    real = path.resolve()
    mounts = [
        each for each in reversed(psutil.disk_partitions(all=True)) if real.is_relative_to(each.mountpoint)
    ]
    return max(mounts, key=lambda each: len(each.mountpoint)).fstype if mounts else ""


def _use_journal(db: sqlite3.Connection, mode: str) -> None:
    # This switch ignores the busy time-out, and gateways start together.
    deadline = time.monotonic() + _BUSY_TIMEOUT_S
    while True:
        try:
            db.execute(f"PRAGMA journal_mode = {mode}")
            return
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                raise
            time.sleep(0.01)


@contextmanager
def _waiting(db: sqlite3.Connection, timeout_s: float) -> Iterator[None]:
    db.execute(f"PRAGMA busy_timeout = {timeout_s * 1000:.0f}")
    try:
        yield
    finally:
        db.execute(f"PRAGMA busy_timeout = {_BUSY_TIMEOUT_S * 1000}")


def _pragma(db: sqlite3.Connection, name: str) -> int:
    return int(db.execute(f"PRAGMA {name}").fetchall()[0][0])
