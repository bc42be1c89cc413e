"""One attempt at stored work: go on from its last stored event, and store the new ones in batches."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from typing import Any, TypeVar

from msgspec.structs import replace

from serve_app.core.errors import FetchInterrupted, Forbidden, ForebayError, TryLater, Unavailable
from serve_app.gateway.accounts.ledger import Ledger
from serve_app.gateway.accounts.tab import current_tab
from serve_app.gateway.frontend.keys import Keyring
from serve_app.gateway.jobs.charges import Charges
from serve_app.gateway.jobs.job import Job, JobStatus
from serve_app.gateway.jobs.retention import Timing
from serve_app.gateway.jobs.store import Store, StoreUnavailable, change, read_events

logger = logging.getLogger("forebay")

T = TypeVar("T")

_WRITE_BYTES = 2**20
_LAST_WRITE_S = 1
_REFETCH_AFTER_S = (1, 4, 16)

Handler = Callable[["Run"], Awaitable[None]]
"""Returning completes the job, `TryLater` puts it back, and any other error fails it.

A gateway can die at any point, so it may be called again even after its last event.
"""
_Outcome = tuple[JobStatus, str | None]


async def unattended(work: Callable[[], Awaitable[T]], keys: Keyring, key_name: str) -> T:
    """No client is there to send stored work again, so a cause that may pass must not fail it."""

    def check_key() -> None:
        if keys.standing(key_name) != "valid":
            raise Unavailable(f"The key '{key_name}' is not valid at the moment.")

    pauses_s = iter(_REFETCH_AFTER_S)
    while True:
        check_key()
        try:
            return await work()
        except Forbidden:
            check_key()
            raise
        except FetchInterrupted:
            if (pause_s := next(pauses_s, None)) is None:
                raise
            await asyncio.sleep(pause_s)


class _Taken(Exception):
    """The job was cancelled, removed or given to another runner."""


class Run:
    """What a handler works with: the job, its input, and a way to add events."""

    def __init__(
        self,
        job: Job,
        store: Store,
        keep_s: float,
        timing: Timing,
        on_write: Callable[[str], None],
        ledger: Ledger,
    ) -> None:
        self.charges = Charges(ledger, job)
        self.job = job  # as last written
        self.input = b""
        self.latest: list[bytes] = []  # the events of the last write, which end at `job.steps`
        self._claimed = job
        self._store = store
        self._keep_s = keep_s
        self._timing = timing
        self._on_write = on_write
        self._claimed_at = time.monotonic()
        self._began: float | None = None
        self._limit = asyncio.timeout(None)
        self._events: list[bytes] = []
        self._event_bytes = 0
        self._details: dict[str, Any] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._due, self._written = asyncio.Event(), asyncio.Event()
        self._unanswered: tuple[Job, Callable[[], None]] | None = None  # a write, and how to charge for it

    def stored(self) -> AsyncIterator[bytes]:
        """The events written so far."""
        return read_events(self._store, self.job)

    def began(self) -> None:
        """A replica has taken the work. The wait for one is not execution time."""
        if self._began is None:
            self._began = time.monotonic()
            if (timeout_s := self.job.execution_timeout_s) is not None:
                self._limit.reschedule(asyncio.get_running_loop().time() + timeout_s - self.job.execution_s)
            self._due.set()

    async def append(self, *events: bytes, **details: Any) -> None:
        """What one call gives is stored whole or not at all. It waits only when the store lags."""
        self._events += events
        self._event_bytes += sum(map(len, events))
        self._details |= details
        if len(self._events) >= self._timing.write_events or self._event_bytes >= _WRITE_BYTES:
            await self.flush()
        elif self._timer is None:
            # Every run picks the same instants, so their writes share one transaction.
            loop, every_s = asyncio.get_running_loop(), self._timing.write_s
            self._timer = loop.call_at((loop.time() // every_s + 1) * every_s, self._due.set)

    async def flush(self) -> None:
        """Wait until all that was appended is stored."""
        self._due.set()
        await self._written.wait()

    async def attempt(self, handler: Handler) -> None:
        """Leaves the job unfinished, and still held, if it raises `TryLater` or is cancelled."""
        if (job_input := await self._store.input(self.job.id)) is None:
            return
        self.input = job_input
        # Only this task writes, so nothing that stops the work can leave a gap between two writes.
        working = asyncio.create_task(self._outcome(handler))
        working.add_done_callback(lambda _: self._due.set())
        try:
            while not self.job.finished:
                await self._due.wait()
                outcome = working.result() if working.done() else None
                if isinstance(outcome, TryLater):
                    await self._write(None)
                    raise outcome
                await self._write(outcome)
        except _Taken:
            pass
        finally:
            working.cancel()
            try:
                await asyncio.wait([working])
                if self._unanswered:
                    await self._charge_if_written(*self._unanswered)
            finally:
                self.charges.close(failed=self.job.status in ("FAILED", "TIMED_OUT"))

    async def _charge_if_written(self, sent: Job, charge: Callable[[], None]) -> None:
        """The next attempt goes on from what is stored, so it would never charge for this write."""
        while True:
            with suppress(StoreUnavailable):
                job = await self._store.get(sent.id)
                break
            await asyncio.sleep(self._timing.poll_s)
        # Another runner may have written as many events since, but not in the very same time.
        if job and (job.steps, job.execution_s) == (sent.steps, sent.execution_s):
            charge()

    async def _outcome(self, handler: Handler) -> _Outcome | TryLater:
        current_tab.set(self.charges.tab)
        try:
            async with self._limit:
                await handler(self)
        except ForebayError as error:
            return error if isinstance(error, TryLater) and error.should_retry else ("FAILED", str(error))
        except Exception:
            if self._limit.expired():
                limit_ms = (self.job.execution_timeout_s or 0) * 1000
                return "TIMED_OUT", f"The job ran past its policy.executionTimeout of {limit_ms:.0f} ms."
            logger.exception("The %s %s failed.", self.job.kind, self.job.id)
            return "FAILED", f"The {self.job.kind} failed inside the server. Its log has the cause."
        return "COMPLETED", None

    async def _write(self, outcome: _Outcome | None) -> None:
        events, details, written = self._events, self._details, self._written
        self._events, self._event_bytes, self._details, self._written = [], 0, {}, asyncio.Event()
        used, charge = self.charges.take() if events else (None, None)
        self._due.clear()
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None

        sent = self.job

        def advanced(job: Job) -> Job:
            nonlocal sent
            # A gateway that was frozen past its lease must not write beside its successor.
            if job.runner != self._claimed.runner:
                raise _Taken
            now, job = self._timing.clock(), job.advanced(events).detailed(**details)
            if used and used.requests:
                job = replace(job, charged=tuple(used))
            if job.crashes and events and time.monotonic() - self._claimed_at > self._timing.proven_s:
                job = replace(job, crashes=0)
            if self._began is not None:
                execution_s = self._claimed.execution_s + time.monotonic() - self._began
                job = replace(job.started(now), execution_s=execution_s)
            sent = job.ended(outcome[0], now, self._keep_s, outcome[1]) if outcome else job
            return sent

        async def write() -> Job | None:
            _, job = await change(self._store, self.job.id, advanced, events, self.job) or (None, None)
            if job and charge:
                charge()
            return job

        # A write that is on its way happens even if the attempt is stopped, and must then be charged.
        writing = asyncio.ensure_future(write())
        try:
            job = await asyncio.shield(writing)
        except StoreUnavailable:
            self._unanswered = (sent, charge) if charge else None
            raise
        except asyncio.CancelledError:
            try:
                await asyncio.wait([writing], timeout=_LAST_WRITE_S)
            finally:
                writing.cancel()
            raise
        if job is None:
            raise _Taken
        self.job, self.latest = job, events
        written.set()
        self._on_write(job.id)
