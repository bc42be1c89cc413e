"""One gateway's hold on stored jobs: claim them, keep the lease, and take over from the dead."""

import asyncio
import logging
import math
import sys
import time
import uuid
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial

from serve_app.core.errors import TryLater
from serve_app.core.request import ANONYMOUS
from serve_app.gateway.frontend.names import base_name
from serve_app.gateway.frontend.service import Service
from serve_app.gateway.jobs.attempt import Handler, Run, unattended
from serve_app.gateway.jobs.deployment import Index
from serve_app.gateway.jobs.job import MAX_CRASHES, Job, parts_of
from serve_app.gateway.jobs.retention import Timing
from serve_app.gateway.jobs.room import Room
from serve_app.gateway.jobs.store import StoreUnavailable, change, change_all

logger = logging.getLogger("forebay")

_CLAIMS_AT_ONCE = 32
_EXPIRIES_AT_ONCE = 1000
_REVOCATIONS_AT_ONCE = 256
_REVOKED = "Its API key was revoked."


class Claims:
    """A lane is one key's waiting jobs for one model. Lanes are served apart, so none blocks another."""

    def __init__(
        self,
        index: Index,
        room: Room,
        service: Service,
        handler: Handler | None,
        timing: Timing,
        suspects: set[Run],
        on_change: Callable[[str], None],
    ) -> None:
        self._store, self._index = index.store, index
        self._room, self._retention = room, room.retention
        self._service, self._handler, self._timing = service, handler, timing
        self._suspects = suspects  # the runs that are on their last try, shared by all kinds
        self._on_change = on_change
        self.runs: dict[str, Run] = {}
        self._id = uuid.uuid4().hex
        self._attempts: dict[str, asyncio.Task[None]] = {}
        self._jobs: Counter[str] = Counter()  # held, by lane
        self._generations: Counter[str] = Counter()
        self._paused_until: dict[str, float] = {}  # by lane, or for a batch by id
        self._doubted_since: dict[str, float] = {}  # by id: since when its key has not been valid
        self._renewed_at = self._tended_at = -math.inf
        self._wanted = asyncio.Event()
        self._stopping = False

    def look(self) -> None:
        """Claim now, not at the next poll."""
        self._wanted.set()

    def drop(self, job_id: str) -> None:
        if (attempt := self._attempts.get(job_id)) and not attempt.cancelling():
            attempt.cancel()

    def stop(self) -> None:
        self._stopping = True
        self.look()

    async def run(self) -> None:
        """Work until `stop`, then hand the jobs back."""
        failing = False
        try:
            while not self._stopping:
                self._wanted.clear()
                try:
                    await self._tend()
                    if self._handler is not None:
                        await self._claim(self._handler)
                    failing = False
                except Exception as error:
                    if not failing:
                        logger.error(
                            "Every %s is on hold until the store works again: %s",
                            self._retention.kind,
                            error,
                            exc_info=not isinstance(error, StoreUnavailable),
                        )
                    failing = True
                await wait_for_event(self._wanted, self._timing.poll_s)
        finally:
            await self._hand_back()

    async def _tend(self) -> None:
        """Remove what has expired, keep the lease, and free the work of gateways that have died."""
        due = time.monotonic() - self._tended_at >= self._timing.poll_s
        if due:
            # First, since a full store takes no lease until something has left it.
            self._tended_at, now = time.monotonic(), self._timing.clock()
            expired = await self._store.expired(now, _EXPIRIES_AT_ONCE)
            await change_all(self._store, expired, lambda job: None if job.expires_at <= now else job)
        if self._attempts:
            await self._renew()
        if not due:
            return
        await self._stop_without_key()
        ours: set[str] = set()
        for holder in await self._index.labels("held"):
            _, runner = parts_of(holder)
            if runner == self._id:
                ours.update(await self._store.ids(holder))
            elif not await self._store.leased(runner):
                await change_all(self._store, await self._store.ids(holder), partial(self._crashed, runner))
        for job_id in self._attempts.keys() - ours:
            self.drop(job_id)
        # These were dropped, or lost their attempt to a failure of the store.
        await self._release(ours - self._attempts.keys())

    def _crashed(self, runner: str, job: Job) -> Job:
        return job.crashed(self._timing.clock(), self._retention.keep_s) if job.runner == runner else job

    async def _stop_without_key(self) -> None:
        """Work whose key is only in doubt runs on for a lease's time, and then waits in the store."""
        now, doubted, revoked = time.monotonic(), {}, []
        for job in (run.job for run in self.runs.values() if not run.job.winding_up):
            if (standing := self._standing(job.key_name, bool(job.deployment))) == "revoked":
                revoked.append(job.id)
            elif standing == "paused":
                doubted[job.id] = self._doubted_since.get(job.id, now)
                if now - doubted[job.id] > self._timing.lease_s:
                    self.drop(job.id)
        self._doubted_since = doubted
        await change_all(self._store, revoked, self._revoked)

    def _standing(self, key_name: str, has_deployment: bool) -> str:
        standing = self._service.keys.standing(key_name) if key_name else "valid"
        # Switching keys on revokes no one, and work with no deployment may be that of another server's key.
        if standing == "revoked" and (key_name == ANONYMOUS or not has_deployment):
            return "paused"
        return standing

    def _revoked(self, job: Job) -> Job:
        return job.cancelled(self._timing.clock(), self._retention.keep_s, _REVOKED)

    async def _claim(self, handler: Handler) -> None:
        now = self._timing.clock()
        self._paused_until = {name: until for name, until in self._paused_until.items() if until > now}
        waiting = await self._index.labels("waiting")
        lanes_of = Counter(base_name(parts_of(lane)[1]) for lane in {*waiting, *self._generations})
        for lane in waiting:
            _, model, key_name = parts_of(lane)
            if (standing := self._standing(key_name, lane.startswith("@"))) == "revoked":
                job_ids = await self._store.ids(lane, _REVOCATIONS_AT_ONCE)
                await change_all(self._store, job_ids, self._revoked)
            # The next version of this deployment may have the model.
            if standing != "valid" or not self._serves(model):
                continue
            if (share := self._retention.queue_share) is None:
                await self._fill(handler, lane, await self._store.ids(lane), sys.maxsize, sys.maxsize)
                continue
            # The autoscaler sees only the gateway's queue, so fill a share of that with the backlog.
            live = self._service.live()
            generations = max(1, int(live.limits.queue_requests * share) // lanes_of[base_name(model)])
            jobs = generations
            if allowed := live.share_of(key_name).max_concurrent_requests:
                jobs = math.ceil(allowed / self._service.backend.gateways)
            if self._has_capacity(lane, jobs, generations) and await self._room.may_grow(key_name):
                job_ids = await self._store.ids(lane, _CLAIMS_AT_ONCE)
                await self._fill(handler, lane, job_ids, jobs, generations)

    def _serves(self, stored_name: str) -> bool:
        """A renamed model that keeps its old name as an alias goes on with its own work, but no adapter's."""
        return not stored_name or any(
            stored_name in model.names or base_name(stored_name) == model.name
            for model in self._service.settings.models
        )

    def _has_capacity(self, lane: str, jobs: int, generations: int) -> bool:
        below = self._jobs[lane] < jobs and self._generations[lane] < generations
        return below and lane not in self._paused_until

    async def _fill(
        self, handler: Handler, lane: str, job_ids: list[str], jobs: int, generations: int
    ) -> None:
        def claimed(job: Job) -> Job:
            free = job.runner is None and not job.finished and job.expires_at > self._timing.clock()
            return job.held_by(self._id) if free and not self._awaits_turn(job) else job

        for job_id in job_ids:
            if not self._has_capacity(lane, jobs, generations):
                return
            if job_id in self._attempts or job_id in self._paused_until:
                continue
            await self._renew()
            old, new = await change(self._store, job_id, claimed) or (None, None)
            # If work of another kind has begun its last try meanwhile, `_tend` releases this job.
            if new is not None and new is not old and not self._awaits_turn(new):
                self._start(handler, new, lane)

    def _awaits_turn(self, job: Job) -> bool:
        """A crash counts against all that a gateway ran. So only one at a time has its last try."""
        return _on_last_try(job) and any(_on_last_try(run.job) for run in self._suspects)

    def _start(self, handler: Handler, job: Job, lane: str) -> None:
        def ended(_: object) -> None:
            del self._attempts[job.id], self.runs[job.id]
            self._suspects.discard(run)
            self._jobs -= Counter({lane: 1})
            self._generations -= Counter({lane: job.generations})
            self._on_change(job.id)
            self.look()

        self._jobs[lane] += 1
        self._generations[lane] += job.generations
        self.runs[job.id] = run = Run(
            job, self._store, self._retention.keep_s, self._timing, self._on_change, self._service.ledger
        )
        if _on_last_try(job):
            self._suspects.add(run)
        self._attempts[job.id] = asyncio.create_task(self._attempt(handler, run, lane))
        self._attempts[job.id].add_done_callback(ended)
        self.look()

    async def _attempt(self, handler: Handler, run: Run, lane: str) -> None:
        async def patiently(run: Run) -> None:
            await unattended(partial(handler, run), self._service.keys, run.job.key_name)

        try:
            await run.attempt(handler if run.job.winding_up else patiently)
        except TryLater as refusal:
            paused = lane if self._retention.queue_share else run.job.id
            self._paused_until[paused] = self._timing.clock() + refusal.retry_after_s
            with suppress(StoreUnavailable):
                await self._release([run.job.id])

    async def _renew(self) -> None:
        if (now := time.monotonic()) - self._renewed_at >= self._timing.lease_s / 5:
            await self._store.renew(self._id, self._timing.lease_s)
            self._renewed_at = now

    async def _release(self, job_ids: Iterable[str]) -> None:
        await change_all(
            self._store, job_ids, lambda job: job.held_by(None) if job.runner == self._id else job
        )

    async def _hand_back(self) -> None:
        for job_id in self._attempts:
            self.drop(job_id)
        await asyncio.gather(*self._attempts.values(), return_exceptions=True)
        if self._renewed_at == -math.inf:
            return
        # The lease ends last, or a stop would look like a crash. If the store is down, it runs out.
        with suppress(StoreUnavailable):
            await self._release(await self._index.ids("held", self._id))
            await self._store.renew(self._id, 0)


async def wait_for_event(event: asyncio.Event, poll_s: float) -> None:
    """No longer than `poll_s`, since nothing sets the event when another gateway changes the store."""
    with suppress(TimeoutError):
        async with asyncio.timeout(poll_s):
            await event.wait()


def _on_last_try(job: Job) -> bool:
    return job.crashes >= MAX_CRASHES - 1
