"""One attempt at one job: run it from its last stored step, and store each new one."""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing

import msgspec
from msgspec.structs import replace

from serve_app.core.errors import ForebayError, TryLater
from serve_app.jobs.job import Job, JobStatus, Step
from serve_app.jobs.store import Store, change

logger = logging.getLogger("forebay")

Work = Callable[[Job, bytes, Sequence[Step]], AsyncGenerator[Step | None, None]]
"""From a job, its input and its stored steps, to the steps that follow.

It yields None once a replica has taken the job: waiting for one is not execution time.
"""


class _Taken(Exception):
    """The job was cancelled, removed or given to another runner."""


class Attempt:
    def __init__(self, job: Job, store: Store, keep_s: float, clock: Callable[[], float]) -> None:
        self._job = job
        self._store = store
        self._keep_s = keep_s
        self._clock = clock
        self._began: float | None = None

    async def run(self, work: Work) -> None:
        """Leaves the job unfinished, and still held, if it raises `TryLater` or is cancelled."""
        try:
            status, error = await self._outcome(work)
            await self._write(
                lambda job: replace(job, execution_s=self._execution_s()).ended(
                    status, self._clock(), self._keep_s, error
                )
            )
        except _Taken:
            pass

    async def _outcome(self, work: Work) -> tuple[JobStatus, str | None]:
        limit = asyncio.timeout(None)
        try:
            async with limit:
                await self._follow(work, limit)
        except (TryLater, _Taken):
            raise
        except ForebayError as error:
            return "FAILED", str(error)
        except Exception:
            if limit.expired():
                limit_ms = self._job.execution_timeout_s * 1000
                return "TIMED_OUT", f"The job ran past its policy.executionTimeout of {limit_ms:.0f} ms."
            logger.exception("Job %s failed.", self._job.id)
            return "FAILED", "The job failed inside the server. Its log has the cause."
        return "COMPLETED", None

    async def _follow(self, work: Work, limit: asyncio.Timeout) -> None:
        job = self._job
        if (job_input := await self._store.input(job.id)) is None:
            raise _Taken
        stored = await self._store.steps(job.id, 0, job.steps) if job.steps else []
        earlier = [msgspec.json.decode(step, type=Step) for step in stored]
        async with aclosing(work(job, job_input, earlier)) as steps:
            async for step in steps:
                if self._began is None:
                    self._began = time.monotonic()
                    remaining_s = job.execution_timeout_s - job.execution_s
                    limit.reschedule(asyncio.get_running_loop().time() + remaining_s)
                    await self._write(lambda job: job.started(self._clock()))
                if step is not None:
                    await self._append(msgspec.json.encode(step))

    async def _append(self, step: bytes) -> None:
        await self._write(lambda job: job.advanced(len(step), self._execution_s()), step)

    async def _write(self, rule: Callable[[Job], Job], step: bytes | None = None) -> None:
        def if_still_ours(job: Job) -> Job:
            # A gateway that was frozen past its lease must not write beside its successor.
            if job.runner != self._job.runner:
                raise _Taken
            return rule(job)

        if await change(self._store, self._job.id, if_still_ours, step) is None:
            raise _Taken

    def _execution_s(self) -> float:
        return self._job.execution_s + (0 if self._began is None else time.monotonic() - self._began)
