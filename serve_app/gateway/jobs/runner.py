"""One kind of stored work, as its owners see it. A key sees only what it made."""

import asyncio
import uuid
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from typing import Any
from weakref import WeakValueDictionary

from serve_app.core.errors import NotFound, Unavailable
from serve_app.gateway.frontend.service import Service
from serve_app.gateway.jobs.attempt import Handler, Run
from serve_app.gateway.jobs.claims import Claims, wait_for_event
from serve_app.gateway.jobs.deployment import Deployment, Index
from serve_app.gateway.jobs.job import Job, Kind, parts_of
from serve_app.gateway.jobs.retention import Timing, retention_of
from serve_app.gateway.jobs.room import Room
from serve_app.gateway.jobs.store import Store, change, read_events

_UNFINISHED_S = 24 * 3600


class Jobs:
    def __init__(
        self,
        kind: Kind,
        store: Store,
        service: Service,
        deployment: Deployment,
        handler: Handler | None,
        timing: Timing,
        suspects: set[Run],
    ) -> None:
        self.store, self.timing, self.now = store, timing, timing.clock
        self.retention = retention_of(kind, service.settings.jobs)
        self.index = Index(store, deployment)
        self.room = Room(self.index, self.retention, service.keys)
        self.claims = Claims(self.index, self.room, service, handler, timing, suspects, self._tell_waiters)
        self._waiters: WeakValueDictionary[str, asyncio.Event] = WeakValueDictionary()
        self._claiming: asyncio.Task[None] | None = None
        self._closing = False
        self._ledger = service.ledger

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Run what is stored, and remove what expires."""
        self._claiming = asyncio.create_task(self.claims.run())
        try:
            yield
        finally:
            await self.hand_back()

    async def hand_back(self) -> None:
        """Leave unfinished work to any other gateway, or to the next start, and let its followers go."""
        self._closing = True
        self.claims.stop()
        for job_id in list(self._waiters):
            self._tell_waiters(job_id)
        if self._claiming is not None:
            await asyncio.shield(self._claiming)

    async def submit(
        self, job_input: bytes, events: Sequence[bytes] = (), *, ttl_s: float = _UNFINISHED_S, **fields: Any
    ) -> Job:
        """Store work, for any gateway to run. `fields` are `Job`'s, and `ttl_s` is its time to finish."""
        await self._ledger.check_budget(fields["key_name"])
        job = await self._add(job_input, events, ttl_s, fields)
        self.claims.look()
        return job

    async def keep(self, job_input: bytes, events: Sequence[bytes] = (), **fields: Any) -> Job:
        """Store what has already finished."""
        return await self._add(job_input, events, self.retention.keep_s, {**fields, "status": "COMPLETED"})

    async def get(self, job_id: str, key_name: str) -> Job:
        """A key's own item. One that has finished may be from before the server was changed."""
        job = self._visible(await self.store.get(job_id), key_name)
        if await self.index.has(job):
            return job
        if not await self.index.deployment.may_read(job.deployment):
            raise self.not_found()
        if not job.finished:
            raise NotFound(
                f"This {job.kind} waits for the deployment that took it, '{job.deployment}'. "
                "Ask that server, or start one with its models, or with jobs.deployment set to that name."
            )
        return job

    async def find(self, job_id: str) -> Job | None:
        """Any key's item, if it is this deployment's."""
        job = await self.store.get(job_id)
        return job if job and job.expires_at > self.now() and await self.index.has(job) else None

    async def unfinished(self, key_name: str | None, limit: int) -> set[str]:
        """The ids of all running work, and of the oldest that waits, of one key or of each."""
        lanes = [lane for lane in await self.index.labels("waiting") if key_name in (None, parts_of(lane)[2])]
        lists = [self.store.ids(name) for name in await self.index.labels("held")]
        lists += [self.store.ids(lane, limit) for lane in lanes]
        return {job_id for ids in await asyncio.gather(*lists) for job_id in ids}

    async def input(self, job: Job) -> bytes:
        if (job_input := await self.store.input(job.id)) is None:
            raise self.not_found()
        return job_input

    async def events(self, job: Job, start: int = 0) -> list[bytes]:
        return [event async for event in read_events(self.store, job, start)]

    async def follow(
        self, job_id: str, key_name: str, start: int = 0
    ) -> AsyncGenerator[tuple[Job, list[bytes]], None]:
        """The stored events from number `start`, as they come. Only the last pair has a finished job."""
        while True:
            changed = self._waiters.setdefault(job_id, asyncio.Event())
            run = self.claims.runs.get(job_id)
            if run and (first := run.job.steps - len(run.latest)) <= start:
                job, events = self._visible(run.job, key_name), run.latest[start - first :]
            else:
                job = await self.get(job_id, key_name)
                events = await self.events(job, start)
            if events or job.finished:
                yield job, events
            if job.finished:
                return
            if self._closing:
                raise Unavailable(
                    f"This gateway is closing. The {job.kind} is stored: ask for the rest again."
                )
            start += len(events)
            runs_elsewhere = job.runner and not run
            await wait_for_event(changed, self.timing.follow_s if runs_elsewhere else self.timing.poll_s)

    async def wait(self, job_id: str, key_name: str, timeout_s: float) -> Job:
        """The job once it has finished, or as it is after `timeout_s` or when the gateway closes."""
        loop = asyncio.get_running_loop()
        deadline = loop.time() + timeout_s
        while True:
            changed = self._waiters.setdefault(job_id, asyncio.Event())
            run = self.claims.runs.get(job_id)
            job = self._visible(run.job, key_name) if run else await self.get(job_id, key_name)
            if job.finished or self._closing or loop.time() >= deadline:
                return job
            await wait_for_event(changed, min(deadline - loop.time(), self.timing.poll_s))

    async def cancel(self, job_id: str, key_name: str) -> Job:
        """What has already finished stays as it is."""
        _, job = await self.change(
            job_id, key_name, lambda job: job.cancelled(self.now(), self.retention.keep_s)
        )
        if job.finished:
            self.claims.drop(job_id)
        return job

    async def delete(self, job_id: str, key_name: str) -> None:
        await self.get(job_id, key_name)
        await change(self.store, job_id, lambda _: None)
        self.claims.drop(job_id)

    async def change(self, job_id: str, key_name: str, rule: Callable[[Job], Job]) -> tuple[Job, Job]:
        """The job before and after."""
        known = await self.get(job_id, key_name)
        changed = await change(self.store, job_id, rule, known=known)
        if changed is None or changed[1] is None:
            raise self.not_found()
        return changed[0], changed[1]

    def not_found(self) -> NotFound:
        return NotFound(f"This key has no {self.retention.kind} with that id. {self.retention.lifetime}")

    async def _add(
        self, job_input: bytes, events: Sequence[bytes], ttl_s: float, fields: dict[str, Any]
    ) -> Job:
        now, deployment = self.now(), await self.index.deployment.name()
        fields = {"id": str(uuid.uuid4()), "queued_at": now, "expires_at": now + ttl_s, **fields}
        fields.setdefault("input_bytes", len(job_input))
        job = Job(kind=self.retention.kind, deployment=deployment, ttl_s=ttl_s, **fields).advanced(events)
        await self.room.add(job, job_input, events)
        return job

    def _visible(self, job: Job | None, key_name: str) -> Job:
        if job is None or job.key_name != key_name or job.expires_at <= self.now():
            raise self.not_found()
        return job

    def _tell_waiters(self, job_id: str) -> None:
        if changed := self._waiters.pop(job_id, None):
            changed.set()
