"""A store of its own for a benchmark, and what writing events to one costs."""

import asyncio
import os
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace
from enum import StrEnum
from statistics import median
from time import perf_counter, process_time

from load.bench.child import child
from load.bench.result import Count, Figure, Result, Seconds
from serve_app.cluster.launch.ports import reserve_port
from serve_app.config.jobs import JobSettings
from serve_app.config.live import LiveSettings
from serve_app.gateway.accounts.keys import StoredKeys
from serve_app.gateway.accounts.ledger import Ledger
from serve_app.gateway.jobs.attempt import Run
from serve_app.gateway.jobs.job import Job, new_id
from serve_app.gateway.jobs.retention import Timing
from serve_app.gateway.jobs.store import Store
from serve_app.gateway.jobs.stored import open_store

_STEP_S = 0.02
_EVENT = bytes(220)  # the size of a stored text delta


class StoreKind(StrEnum):
    SQLITE = "sqlite"
    REDIS = "redis"


@asynccontextmanager
async def new_store(kind: StoreKind) -> AsyncIterator[dict[str, str]]:
    """The environment variables that lead to an empty store."""
    with tempfile.TemporaryDirectory(prefix="forebay-bench-") as folder:
        if kind is StoreKind.SQLITE:
            yield {"FOREBAY_STATE_DIR": folder}
            return
        port = reserve_port()
        options = ["--bind", "127.0.0.1", "--port", port, "--dir", folder, "--appendonly", "yes"]
        async with child("redis-server", ["redis-server", *options]) as redis:

            async def ready() -> bool:
                return "Ready to accept connections" in redis.output

            await redis.until("listen", ready)
            yield {"FOREBAY_REDIS_URL": f"redis://127.0.0.1:{port}/0"}


async def store_writes(streams: Count = 200, duration_s: Seconds = 4) -> Result:
    """The gateway's CPU time and the delay for each stored event, at 50 events a second a stream."""
    figures = []
    for kind in StoreKind:
        async with new_store(kind) as env:
            os.environ.update(env)
            store = (await open_store(JobSettings(store=kind.value))).of("response")
            for name, timing in (("", Timing()), (", no waiting", replace(Timing(), write_events=1))):
                cpu_us, delay_ms = await _write(store, timing, streams, round(duration_s / _STEP_S))
                figures += [
                    Figure(f"{kind}{name}: CPU for an event, us", cpu_us),
                    Figure(f"{kind}{name}: median delay, ms", delay_ms),
                ]
            await store.close()
    return Result(figures)


async def _write(store: Store, timing: Timing, streams: int, steps: int) -> tuple[float, float]:
    appended: dict[str, list[float]] = {}
    delays_s: list[float] = []

    async def work(run: Run) -> None:
        for _ in range(steps):
            await asyncio.sleep(_STEP_S)
            appended[run.job.id].append(perf_counter())
            await run.append(_EVENT)

    def written(job_id: str) -> None:
        count, now = len(runs[job_id].latest), perf_counter()
        delays_s.extend(now - at for at in appended[job_id][:count])
        del appended[job_id][:count]

    runs, ledger = {}, Ledger(LiveSettings, StoredKeys())
    for _ in range(streams):
        job = Job(
            id=new_id("resp_"),
            key_name="bench",
            kind="response",
            input_bytes=0,
            runner="bench",
            ttl_s=60,
            queued_at=0,
            expires_at=60,
        )
        await store.add(job, b"", max_jobs=2**40, max_bytes=2**40)
        runs[job.id], appended[job.id] = Run(job, store, 60, timing, written, ledger), []
    start_s = process_time()
    await asyncio.gather(*(run.attempt(work) for run in runs.values()))
    return 1e6 * (process_time() - start_s) / (streams * steps), 1000 * median(delays_s)
