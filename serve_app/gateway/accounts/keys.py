"""The keys that operators make over HTTP. Each gateway has a copy, which outlasts an outage."""

import asyncio
import math
import secrets
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any, Literal

from msgspec import Struct, json
from msgspec.structs import replace

from serve_app.config.keys import digest
from serve_app.core.background import every
from serve_app.core.errors import Conflict, Unauthorized, Unavailable
from serve_app.gateway.accounts.tables import Cell, Guard, Tables, read_one

SECRET_PREFIX = "fb-"
MAX_KEYS = 10_000
KEPT_CHANGES = 10_000
READ_EVERY_S = 0.5
_FIRST_READ_S = 2
_MAX_CONFLICTS = 100
_KEYS, _CHANGES = "keys", "key-changes"

Action = Literal["create", "update", "rotate", "revoke"]


class StoredKey(Struct, frozen=True, kw_only=True):
    """Its fields are part of the stored format. Times are Unix seconds."""

    name: str
    digest: bytes = b""
    hint: str = ""  # the secret's last characters
    limits: dict[str, Any] = {}  # fields of `Share`
    expires_at: int | None = None
    created_at: int
    created_by: str
    revoked_at: int | None = None
    changed_at: float = 0

    def status(self, now: float) -> Literal["active", "expired", "revoked"]:
        if self.revoked_at is not None:
            return "revoked"
        return "expired" if self.expires_at is not None and self.expires_at <= now else "active"

    def with_secret(self, secret: str) -> "StoredKey":
        return replace(self, digest=digest(secret), hint=secret[-4:])


class KeyChange(Struct):
    number: int
    time: int
    by: str  # the name of the operator's key
    action: Action
    name: str
    settings: dict[str, Any]  # what was set, with null for what was removed


def new_secret() -> str:
    return SECRET_PREFIX + secrets.token_hex(24)


class StoredKeys:
    """Nothing is cached on disk, so a gateway that starts while the store is down cannot revive a key."""

    def __init__(self) -> None:
        self.by_name: dict[str, StoredKey] = {}  # replaced, never changed
        self.by_digest: dict[bytes, StoredKey] = {}
        self.clock: Callable[[], float] = time.time
        self.reads: float = math.inf  # how many have succeeded. With no store, there is nothing to wait for.
        self._version: bytes | None = None
        self._reading, self._changing = asyncio.Lock(), asyncio.Lock()
        self._requests: defaultdict[str, set[asyncio.Timeout]] = defaultdict(set)

    @asynccontextmanager
    async def running(
        self, tables: Tables, clock: Callable[[], float], after_read: Callable[[], None]
    ) -> AsyncIterator[None]:
        self._tables, self.clock, self._after_read, self.reads = tables, clock, after_read, 0
        tried = asyncio.Event()

        async def follow() -> None:
            with suppress(Unavailable):
                await self.read()
            tried.set()

        following = asyncio.create_task(every(READ_EVERY_S, follow))
        try:
            with suppress(TimeoutError):
                await asyncio.wait_for(tried.wait(), _FIRST_READ_S)
            yield
        finally:
            following.cancel()

    async def read(self) -> bytes:
        """Bring the copy up to date, and return the version that it is a copy of."""
        async with self._reading:
            version = await read_one(self._tables, "versions", _KEYS)
            lost = self._take(await self._tables.read(_KEYS)) if version != self._version else {}
            self.reads += 1
            self._after_read()
            if not lost:
                self._version = version
            elif await self._tables.write(guard := _next(version), lost):
                self._version = version = guard.new
            return version

    async def change(
        self,
        name: str,
        rule: Callable[[StoredKey | None], StoredKey],
        by: str,
        action: Action,
        settings: dict[str, Any],
    ) -> StoredKey:
        """Store what `rule` makes of the key, and the record of who did it, in one write."""
        async with self._changing:
            for _ in range(_MAX_CONFLICTS):
                guard, now = _next(await self.read()), self.clock()
                if (new := rule(old := self.by_name.get(name))) == old:
                    return new
                new = replace(new, changed_at=max(now, old.changed_at + 0.001 if old else 0))
                record = KeyChange(number := int(guard.new.split()[0]), int(now), by, action, name, settings)
                changes: dict[Cell, bytes | None] = {} if old else self._make_room()
                changes[_KEYS, name] = json.encode(new)
                changes[_CHANGES, str(number % KEPT_CHANGES)] = json.encode(record)
                if await self._tables.write(guard, changes):
                    with suppress(Unavailable):  # the change is made, and a new secret must still be shown
                        await self.read()
                    return new
        raise Unavailable("Too many requests are changing keys at once. Try again.")

    async def changes(self) -> list[KeyChange]:
        """The newest first."""
        stored = (await self._tables.read(_CHANGES)).values()
        return sorted((json.decode(raw, type=KeyChange) for raw in stored), key=lambda each: -each.number)

    @asynccontextmanager
    async def until_revoked(self, name: str) -> AsyncIterator[None]:
        """End the block with `Unauthorized` as soon as the key is revoked."""
        scope = asyncio.timeout(0 if self._is_revoked(name) else None)
        try:
            async with scope:
                self._requests[name].add(scope)
                yield
        except TimeoutError:
            if not scope.expired():
                raise
            raise Unauthorized(f"The key '{name}' was revoked while this request was open.") from None
        finally:
            self._requests[name].discard(scope)

    def _is_revoked(self, name: str) -> bool:
        return name not in self.by_name or self.by_name[name].revoked_at is not None

    def _take(self, stored: dict[str, bytes]) -> dict[Cell, bytes]:
        """Returns the changes that the store has lost, as a Redis does that fails over or is restored."""
        keys = {name: json.decode(raw, type=StoredKey) for name, raw in stored.items()}
        known = self.by_name
        lost = {
            name: known[name]
            for name in keys.keys() & known
            if known[name].changed_at > keys[name].changed_at
        }
        self.by_name = keys | lost
        self.by_digest = {key.digest: key for key in self.by_name.values()}
        for name, scopes in self._requests.items():
            if self._is_revoked(name):
                for scope in (scope for scope in scopes if not scope.expired()):
                    scope.reschedule(0)
        return {(_KEYS, name): json.encode(key) for name, key in lost.items()}

    def _make_room(self) -> dict[Cell, bytes | None]:
        if len(self.by_name) < MAX_KEYS:
            return {}
        revoked = [key for key in self.by_name.values() if key.revoked_at is not None]
        if not revoked:
            raise Conflict(f"The store has {MAX_KEYS} keys, which is the most. Revoke one first.")
        return {(_KEYS, min(revoked, key=lambda key: key.changed_at).name): None}


def _next(version: bytes) -> Guard:
    """A version is a count and a random word, since a restored store counts the same numbers again."""
    count = int(version.split()[0]) if version else 0
    return Guard("versions", _KEYS, version, f"{count + 1} {secrets.token_hex(8)}".encode())
