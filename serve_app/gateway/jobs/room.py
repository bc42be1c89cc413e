"""How a kind's bounds are divided among keys. No key takes another's room, or loses data to make room."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence

from serve_app.core.errors import InvalidRequest, QueueFull
from serve_app.gateway.frontend.keys import Keyring
from serve_app.gateway.jobs.deployment import Index
from serve_app.gateway.jobs.job import UNFINISHED, Job, parts_of
from serve_app.gateway.jobs.retention import Retention
from serve_app.gateway.jobs.store import Store, Usage, change_all

_EVICTION_ROUNDS = 12  # each takes twice as many as the one before
_OVERRUN = 1.25  # how far past its bound the results of accepted work may take a kind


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
    def __init__(self, store: Store, index: Index, retention: Retention, keys: Keyring) -> None:
        self._store, self._index, self._retention, self._keys = store, index, retention, keys

    @property
    def max_bytes(self) -> int:
        return int(min(self._retention.max_bytes, self._store.memory_bytes() * self._retention.memory_share))

    async def of(self, key_name: str) -> tuple[Usage, Usage]:
        """What the key holds, and the most that it may."""
        return await self._divide(await self._store.usage(), key_name)

    async def add(self, job: Job, job_input: bytes, events: Sequence[bytes]) -> None:
        keep_bytes = None
        for round_number in range(_EVICTION_ROUNDS):
            usage = await self._store.usage()
            held, room = await self._divide(usage, job.key_name)
            if job.size_bytes > self.max_bytes:
                raise InvalidRequest(
                    f"The input ({job.size_bytes} bytes) is larger than the whole job store, which holds "
                    f"{self._limits()}. Send less, or raise the limit.",
                    "input",
                )
            if job.size_bytes > room.size_bytes:
                break
            if keep_bytes is None:
                # A key whose room has shrunk comes down to it little by little.
                keep_bytes = held.size_bytes - job.size_bytes if self._retention.evicts else 0
            # The store counts again as it writes, so that racing calls cannot pass the bound.
            owned = usage.get(job.owner, Usage())
            max_jobs = room.jobs - held.jobs + owned.jobs
            max_bytes = max(room.size_bytes, keep_bytes) - held.size_bytes + owned.size_bytes
            if await self._store.add(job, job_input, events, max_jobs=max_jobs, max_bytes=max_bytes):
                return
            if not self._retention.evicts or not await self._evict(job.key_name, 2**round_number):
                break
        raise self.full(job.size_bytes, room)

    async def may_grow(self, key_name: str) -> bool:
        """Whether more of a key's work may start. A result's size is not known when its work is accepted."""
        held, room = await self.of(key_name)
        if held.size_bytes <= room.size_bytes * _OVERRUN:
            return True
        if self._retention.evicts:
            await self._evict(key_name, 8)
            return True
        # The work waits for finished results to expire, if there are any.
        return all(parts_of(name)[-1] in UNFINISHED for name in await self._index.labels("status", key_name))

    def full(self, size_bytes: int, room: Usage) -> QueueFull:
        retention, share = self._retention, ""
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

    async def _divide(self, usage: Mapping[str, Usage], key_name: str) -> tuple[Usage, Usage]:
        ours = ("", await self._index.deployment.name())
        jobs, sizes = Counter[str](), Counter[str]()
        for owner, held in usage.items():
            deployment, _, name = owner.rpartition("/")
            if deployment in ours:
                jobs[name] += held.jobs
                sizes[name] += held.size_bytes
        listed = self._keys.names
        return Usage(jobs[key_name], sizes[key_name]), Usage(
            room_for(key_name, self._retention.max_jobs, jobs, listed),
            room_for(key_name, self.max_bytes, sizes, listed),
        )

    async def _evict(self, key_name: str, count: int) -> bool:
        oldest = await self._index.ids("finished", key_name, limit=count)
        await change_all(self._store, oldest, lambda _: None)
        return bool(oldest)

    def _limits(self) -> str:
        retention = self._retention
        if self.max_bytes == retention.max_bytes:
            return retention.limits
        return f"{self.max_bytes} bytes of this kind ({retention.memory_share:.1%} of Redis's maxmemory)"
