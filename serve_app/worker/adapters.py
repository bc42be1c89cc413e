"""A replica's adapters: each is loaded by its first request, and kept while there is a place for it."""

import asyncio
import fcntl
import logging
import os
import shutil
import tempfile
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from cachetools import LRUCache

from serve_app.config.model import ModelSettings
from serve_app.core.adapters import Adapter, AdapterCapacity
from serve_app.core.background import in_background
from serve_app.core.engine import Cancel, Engine, Listener
from serve_app.core.errors import AdapterRefused, GenerationFailed, TransientFailure, Unavailable
from serve_app.core.request import Work
from serve_app.core.status import ReplicaStatus
from serve_app.models.adapter_files import copy_adapter
from serve_app.models.hub import adapter_folder
from serve_app.policy.capacity import Need
from serve_app.protocol.messages import Assignment
from serve_app.worker.occupancy import Reservation

logger = logging.getLogger("forebay")

_RETRY_S = 10  # before a refused adapter is tried again
_REFUSALS = 256
_LINGER_S = 10  # vLLM reads a copy again if a cancelled request takes one more step
_CLAIM_BEATS = 6  # longer than a waiting gateway takes to ask again
_PREFIX, _LOCK = "forebay-adapters-", "lock"


class ReplicaAdapters:
    """An adapter needs a place to stay loaded, and one of the fewer slots to run."""

    def __init__(self, model: ModelSettings, engine: Engine) -> None:
        self._engine, self._places = engine, model.kept_adapters
        self._slots, self._copies = _Slots(model.max_loras), _Copies()
        self._loaded: dict[str, Path] = {}  # by digest, the least recently used first
        self._loading: dict[str, dict[Listener, Callable[[Exception | None], None]]] = {}
        self._refused: LRUCache[str, tuple[str, float]] = LRUCache(_REFUSALS)  # why, and until when
        self._one_at_a_time = asyncio.Lock()
        self._capacity: AdapterCapacity | None = None
        self._loads = 0

    @property
    def waiting(self) -> int:
        """Requests whose adapter is on its way. An engine with only these is idle, not stalled."""
        return sum(map(len, self._loading.values()))

    def capacity(self) -> AdapterCapacity:
        if self._capacity is None:
            loaded = frozenset((*self._loaded, *self._loading, *self._slots.users))
            self._capacity = AdapterCapacity(loaded, *self._slots.offer(), max(self._places - len(loaded), 0))
        return self._capacity

    def admits(self, adapter: Adapter, assignment: Assignment) -> bool:
        if self.capacity().fits(adapter.digest):
            return True
        if assignment.claims_adapter_slot:
            self._capacity = None
            for reservation in self._slots.claim(assignment.gateway_id, adapter.digest, assignment.need):
                reservation.preempt()
        return False

    def add(self, adapter: Adapter, reservation: Reservation) -> None:
        self._slots.add(adapter.digest, reservation)
        self._capacity = None

    def remove(self, adapter: Adapter, reservation: Reservation) -> None:
        self._slots.remove(adapter.digest, reservation)
        self._capacity = None
        if adapter.digest in self._loaded:
            self._loaded[adapter.digest] = self._loaded.pop(adapter.digest)

    def beat(self) -> None:
        self._slots.beat()
        self._capacity = None

    def describe(self, status: ReplicaStatus) -> None:
        status.adapters, status.adapter_loads = list(self._loaded), self._loads
        status.refused_adapters = {digest: why for digest, (why, _) in self._refused.items()}

    def submit(self, adapter: Adapter, work: Work, listener: Listener) -> Cancel:
        """As `Engine.submit`, between `add` and `remove`."""
        if adapter.digest in self._loaded:
            return self._engine.submit(work, listener)
        why, until_s = self._refused.get(adapter.digest, ("", 0))
        if time.monotonic() < until_s:
            raise _naming(adapter, AdapterRefused(why))
        if adapter.digest not in self._loading:
            self._loading[adapter.digest] = {}
            in_background(self._load_for_waiting(adapter))
        waiting, cancels = self._loading[adapter.digest], list[Cancel]()

        def resume(error: Exception | None) -> None:
            try:
                if error:
                    raise _naming(adapter, error)
                cancels.append(self._engine.submit(work, listener))
            except Exception as failure:
                listener.fail(failure)

        def cancel() -> None:
            if not waiting.pop(listener, None) and cancels:
                cancels[0]()

        waiting[listener] = resume
        return cancel

    async def _load_for_waiting(self, adapter: Adapter) -> None:
        error = None
        try:
            await self._load(adapter)
        except Exception as failure:
            error = failure
            if isinstance(error, AdapterRefused):
                logger.warning("The adapter '%s' is refused: %s", adapter.name, error)
                self._refused[adapter.digest] = str(error), time.monotonic() + _RETRY_S
        waiting, self._capacity = self._loading.pop(adapter.digest), None
        while waiting:
            waiting.pop(next(iter(waiting)))(error)

    async def _load(self, adapter: Adapter) -> None:
        folder = await asyncio.to_thread(self._copies.make, adapter)
        try:
            async with self._one_at_a_time:
                if not self._loading[adapter.digest]:
                    return
                # Some loaded adapter is idle: there are no more slots than places, and this one has a slot.
                if len(self._loaded) >= self._places:
                    idle = next(digest for digest in self._loaded if digest not in self._slots.users)
                    _remove_later(self._loaded.pop(idle))
                    await self._engine.unload_adapter(idle)
                await self._engine.load_adapter(adapter.digest, folder)
                self._loaded[adapter.digest] = folder
                self._loads += 1
                self._refused.pop(adapter.digest, None)
        finally:
            if adapter.digest not in self._loaded:
                _remove_later(folder)


@dataclass
class _SlotClaim:
    digest: str
    need: Need
    leaving: str = ""  # the adapter that gets no new requests, so that its slot comes free
    beats_left: int = _CLAIM_BEATS


class _Slots:
    """Which adapters run at once, and how one that waits gets its turn.

    A popular adapter always has a request running, and would never give up its slot by itself.
    """

    def __init__(self, slots: int) -> None:
        self._slots = slots
        self.users: dict[str, set[Reservation]] = {}  # by digest
        self._claims: dict[str, _SlotClaim] = {}  # by gateway, oldest first

    def offer(self) -> tuple[frozenset[str], int]:
        """The adapters that have a slot for new requests, and the slots left for others."""
        running, free = set(self.users), self._slots - len(self.users)
        for claim in sorted(self._claims.values(), key=lambda claim: -claim.need.priority):
            if claim.digest in running or claim.digest in self.users:
                continue
            if free:
                running.add(claim.digest)
                free -= 1
            elif others := self._may_leave(running.intersection(self.users), claim.need):
                if claim.leaving not in others:
                    claim.leaving = min(others, key=self._busy)
                running.remove(claim.leaving)
        return frozenset(running), free

    def claim(self, gateway_id: str, digest: str, need: Need) -> list[Reservation]:
        """Keep the next slot for the adapter. Returns the attempts that must make way now."""
        claim = self._claims.setdefault(gateway_id, _SlotClaim(digest, need))
        claim.digest, claim.need, claim.beats_left = digest, need, _CLAIM_BEATS
        if digest in (running := self.offer()[0]) or claim.leaving in running:
            return []
        users = self.users.get(claim.leaving, set())
        # To pause a live stream gains nothing while another keeps the slot.
        if all(each.makes_way_for(need) for each in users):
            return list(users)
        return [each for each in users if each.need.preemptible and each.makes_way_for(need)]

    def add(self, digest: str, reservation: Reservation) -> None:
        self.users.setdefault(digest, set()).add(reservation)
        self._claims = {id: claim for id, claim in self._claims.items() if claim.digest != digest}

    def remove(self, digest: str, reservation: Reservation) -> None:
        self.users[digest].remove(reservation)
        if not self.users[digest]:
            del self.users[digest]

    def beat(self) -> None:
        for claim in self._claims.values():
            claim.beats_left -= 1
        self._claims = {id: claim for id, claim in self._claims.items() if claim.beats_left}

    def _may_leave(self, digests: set[str], need: Need) -> list[str]:
        """Those whose requests would all make way, or else those that serve no higher priority."""
        digests = digests - {each.digest for each in self._claims.values() if _outranks(each.need, need)}
        at_once = [it for it in digests if all(each.makes_way_for(need) for each in self.users[it])]
        return at_once or [
            it for it in digests if not any(_outranks(each.need, need) for each in self.users[it])
        ]

    def _busy(self, digest: str) -> tuple[int, str]:
        return sum(not reservation.need.preemptible for reservation in self.users[digest]), digest


class _Copies:
    """A replica's own copies of adapters, which no one overwrites while an engine reads them."""

    def __init__(self) -> None:
        self._root = Path(tempfile.mkdtemp(prefix=_PREFIX))
        lock = os.open(self._root / "unlocked", os.O_CREAT | os.O_WRONLY)
        fcntl.flock(lock, fcntl.LOCK_EX)
        (self._root / "unlocked").rename(self._root / _LOCK)
        weakref.finalize(self, _close, self._root, lock)

    def make(self, adapter: Adapter) -> Path:
        """Blocks. Raises `AdapterRefused`, or `GenerationFailed` if the files are another version."""
        _remove_orphans(self._root.parent)
        source, _ = adapter_folder(adapter.path, adapter.commit)
        folder = Path(tempfile.mkdtemp(dir=self._root))
        try:
            if copy_adapter(source, folder).digest() != adapter.digest:
                raise GenerationFailed("its files were overwritten after this request began. Send it again.")
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            raise
        return folder


def _outranks(need: Need, other: Need) -> bool:
    return not (need.preemptible or other.preemptible) and need.priority > other.priority


def _close(root: Path, lock: int) -> None:
    shutil.rmtree(root, ignore_errors=True)
    os.close(lock)


def _remove_orphans(parent: Path) -> None:
    """A replica that is killed leaves its copies, but not its lock."""
    for root in parent.glob(f"{_PREFIX}*"):
        with suppress(OSError), (root / _LOCK).open() as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(root)


def _remove_later(folder: Path) -> None:
    loop = asyncio.get_running_loop()

    def remove() -> None:
        with suppress(RuntimeError):  # the process is ending, and removes all its copies then
            loop.run_in_executor(None, shutil.rmtree, folder, True)

    loop.call_later(_LINGER_S, remove)


def _naming(adapter: Adapter, error: Exception) -> Exception:
    """Under the request's own name for it: two names may have the same files."""
    if isinstance(error, AdapterRefused):
        return AdapterRefused(f"The adapter '{adapter.name}' is refused: {error}", "model")
    if isinstance(error, Unavailable):
        return Unavailable(f"The adapter '{adapter.name}' cannot be read now: {error}")
    if isinstance(error, GenerationFailed):
        return TransientFailure(f"The adapter '{adapter.name}' cannot be loaded: {error}")
    return error
