"""A replica's adapters: each is loaded by its first request, and kept while there is a place for it."""

import asyncio
import logging
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from cachetools import LRUCache

from serve_app.config.model import ModelSettings
from serve_app.core.adapters import Adapter, AdapterCapacity
from serve_app.core.engine import Cancel, Engine, Listener
from serve_app.core.errors import AdapterRefused, GenerationFailed, TransientFailure, Unavailable
from serve_app.core.request import Work
from serve_app.core.status import ReplicaStatus
from serve_app.protocol.messages import Assignment
from serve_app.worker.adapter_copies import AdapterCopies
from serve_app.worker.adapter_slots import AdapterSlots
from serve_app.worker.occupancy import Reservation

logger = logging.getLogger("forebay")

_RETRY_S = 10  # before a refused adapter is tried again
_REFUSALS = 256
_LINGER_S = 10  # vLLM reads a copy again if a cancelled request takes one more step


class ReplicaAdapters:
    def __init__(self, model: ModelSettings, engine: Engine) -> None:
        self._engine, self._places = engine, model.kept_adapters
        self._slots, self._copies = AdapterSlots(model.max_loras), AdapterCopies()
        self._loaded: dict[str, Path] = {}  # by digest, the least recently used first
        self._loading: dict[str, dict[Listener, Callable[[Exception | None], None]]] = {}
        self._refused: LRUCache[str, tuple[str, float]] = LRUCache(_REFUSALS)  # why, and until when
        self._tasks: set[asyncio.Task[None]] = set()
        self._one_at_a_time = asyncio.Lock()
        self._capacity: AdapterCapacity | None = None
        self._loads = 0

    @property
    def waiting(self) -> int:
        """Requests whose adapter is on its way. An engine that has no others has no step to make."""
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
            for reservation in self._slots.claim(assignment.gateway_id, adapter.digest):
                if (
                    reservation.need.preemptible
                    and not assignment.need.preemptible
                    and not reservation.yielding
                ):
                    reservation.yielding = True
                    reservation.give_way()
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
            self._tasks.add(task := asyncio.create_task(self._load_for_waiting(adapter)))
            task.add_done_callback(self._tasks.discard)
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
                # This one has a slot, so fewer than there are places are in use.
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
