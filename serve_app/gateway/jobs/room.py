"""How a kind's bounds are divided among keys. No key takes another's room, or loses data to make room."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence

from serve_app.core.errors import InvalidRequest, QueueFull
from serve_app.gateway.frontend.keys import Keyring
from serve_app.gateway.jobs.deployment import Index
from serve_app.gateway.jobs.job import UNFINISHED, Job, parts_of
from serve_app.gateway.jobs.retention import Retention
from serve_app.gateway.jobs.store import Holding, change_all

_EVICTION_ROUNDS = 12  # each takes twice as many as the one before
_OVERRUN = 1.25  # how far past its room the results of a key's jobs go before its next jobs wait


def room_for(key_name: str, bound: int, held: Mapping[str, int], listed: Collection[str]) -> int:
    """The most that a key may hold: all that other keys neither hold nor have reserved.

    The other keys' reservations come to half the bound, however many they are. A key gets its own reservation
    even in a full store, which one that was added later may find.
    """
    others = {*listed, *held} - {key_name}
    reserved = max(1, bound // max(1, 2 * len(others)))
    taken = sum(max(held.get(other, 0), reserved if other in listed else 0) for other in others)
    return max(reserved, bound - taken)


class Room:
    def __init__(self, index: Index, retention: Retention, keys: Keyring) -> None:
        self.retention = retention
        self._store, self._index, self._keys = index.store, index, keys
        self._granted_bytes: dict[str, int] = {}  # by key: its room when all that it held last fitted

    @property
    def max_bytes(self) -> int:
        return int(min(self.retention.max_bytes, self._store.memory_bytes() * self.retention.memory_share))

    def ceiling_bytes(self, key_name: str) -> int:
        """The key's room while no other key holds anything. Nothing that they do can change it."""
        return room_for(key_name, self.max_bytes, {}, self._keys.names)

    async def of(self, key_name: str) -> tuple[Holding, Holding]:
        """What the key holds, and the most that it may."""
        return await self._divide(await self._store.usage(), key_name)

    async def add(self, job: Job, job_input: bytes, events: Sequence[bytes]) -> None:
        if job.size_bytes > self.max_bytes:
            raise InvalidRequest(
                f"The input ({job.size_bytes} bytes) is larger than the whole job store, which holds "
                f"{self._limits()}. Send less, or raise the limit.",
                "input",
            )
        for round_number in range(_EVICTION_ROUNDS):
            usage = await self._store.usage()
            held, room = await self._divide(usage, job.key_name)
            if job.size_bytes > room.size_bytes:
                break
            # The store counts again as it writes, so that racing calls cannot pass the bound.
            owned = usage.get(job.owner, Holding())
            max_jobs = room.jobs - held.jobs + owned.jobs
            max_bytes = self._allowed_bytes(job.key_name, held, room) - held.size_bytes + owned.size_bytes
            if await self._store.add(job, job_input, events, max_jobs=max_jobs, max_bytes=max_bytes):
                return
            if not self.retention.evicts or not await self._evict(job.key_name, round_number):
                break
        raise self._refusal(job.size_bytes, room)

    async def check(self, key_name: str, more_bytes: int, item_bytes: int) -> None:
        """For an item that is stored piece by piece. It has `item_bytes` so far."""
        held, room = await self.of(key_name)
        if held.size_bytes + more_bytes > room.size_bytes:
            raise self._refusal(item_bytes, room)

    async def may_grow(self, key_name: str) -> bool:
        """Whether more of a key's work may start. A result's size is not known when its work is accepted."""
        held, room = await self.of(key_name)
        if self.retention.evicts:
            # Its latest results take the place of its oldest.
            allowed_bytes = self._allowed_bytes(key_name, held, room)
            for round_number in range(_EVICTION_ROUNDS):
                if held.size_bytes <= allowed_bytes or not await self._evict(key_name, round_number):
                    break
                held, _ = await self.of(key_name)
            return True
        if held.size_bytes <= room.size_bytes * _OVERRUN:
            return True
        # The work waits for finished results to expire, if there are any.
        return all(parts_of(name)[-1] in UNFINISHED for name in await self._index.labels("status", key_name))

    def _refusal(self, size_bytes: int, room: Holding) -> QueueFull:
        retention, share = self.retention, ""
        if room.size_bytes < self.max_bytes:
            count = f"{room.jobs} jobs and " * (retention.kind == "job")
            share = f" Other keys have a part of that, so this one may hold {count}{room.size_bytes} bytes."
        refusal = QueueFull(
            f"This key has no space for a {retention.kind} of {size_bytes} bytes: the job store holds "
            f"at most {self._limits()}, results included.{share} {retention.remedy}, or raise the limit.",
            retry_after_s=10,
        )
        refusal.should_retry = retention.kind != "file" and size_bytes <= room.size_bytes
        return refusal

    def _allowed_bytes(self, key_name: str, held: Holding, room: Holding) -> int:
        """A new key, or another's large result, can shrink a room. That must not push out what is in it."""
        if held.size_bytes <= room.size_bytes or not self.retention.evicts:
            self._granted_bytes[key_name] = room.size_bytes
        granted_bytes = self._granted_bytes.setdefault(key_name, min(held.size_bytes, self.max_bytes))
        return max(room.size_bytes, granted_bytes)

    async def _divide(self, usage: Mapping[str, Holding], key_name: str) -> tuple[Holding, Holding]:
        ours = ("", await self._index.deployment.name())
        jobs, sizes = Counter[str](), Counter[str]()
        for owner, held in usage.items():
            deployment, _, name = owner.rpartition("/")
            if deployment in ours:
                jobs[name] += held.jobs
                sizes[name] += held.size_bytes
        listed = self._keys.names
        return Holding(jobs[key_name], sizes[key_name]), Holding(
            room_for(key_name, self.retention.max_jobs, jobs, listed),
            room_for(key_name, self.max_bytes, sizes, listed),
        )

    async def _evict(self, key_name: str, round_number: int) -> bool:
        oldest = await self._index.ids("finished", key_name, limit=2**round_number)
        await change_all(self._store, oldest, lambda _: None)
        return bool(oldest)

    def _limits(self) -> str:
        if self.max_bytes == (retention := self.retention).max_bytes:
            return retention.limits
        return f"{self.max_bytes} bytes of this kind ({retention.memory_share:.1%} of Redis's maxmemory)"
