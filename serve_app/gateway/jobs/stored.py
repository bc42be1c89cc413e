"""Opening the store that the settings name, and all that a gateway keeps in it, by kind."""

import asyncio
import os
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from typing import get_args

from serve_app.config.jobs import JobSettings
from serve_app.core.errors import StartFailed, SwitchedOff
from serve_app.gateway.accounts.tables import OwnTables
from serve_app.gateway.frontend.service import Service
from serve_app.gateway.jobs.attempt import Handler, Run
from serve_app.gateway.jobs.deployment import Deployment, Site
from serve_app.gateway.jobs.job import Kind
from serve_app.gateway.jobs.learnt import keeping_learnt
from serve_app.gateway.jobs.retention import Timing
from serve_app.gateway.jobs.runner import Jobs
from serve_app.gateway.jobs.sqlite_store import SqliteStore
from serve_app.gateway.jobs.store import Store


async def open_store(settings: JobSettings) -> Store:
    if settings.store == "off":
        raise StartFailed("jobs.store is 'off', so there is no job store to open.")
    if settings.store == "sqlite":
        folder = os.environ.get("FOREBAY_STATE_DIR") or "~/.local/state/forebay"
        return await SqliteStore.open(Path(settings.path or Path(folder, "jobs.db")).expanduser())
    if not (url := os.environ.get("FOREBAY_REDIS_URL", "").strip()):
        raise StartFailed("jobs.store is 'redis', but FOREBAY_REDIS_URL is not set. Set it on every gateway.")
    try:
        from serve_app.gateway.jobs.redis_store import RedisStore
    except ModuleNotFoundError as error:
        raise StartFailed(
            "jobs.store 'redis' needs an extra. In Forebay's folder: pip install '.[redis]'."
        ) from error
    return await RedisStore.open(url, may_forget=settings.redis_may_forget)


class Stored:
    """Until it runs on a store, asking for any kind raises `SwitchedOff` with `off_reason`."""

    def __init__(self, off_reason: str = "This server has no job store.") -> None:
        self._off_reason = off_reason
        self._kinds: dict[Kind, Jobs] = {}

    @property
    def on(self) -> bool:
        return bool(self._kinds)

    @property
    def keeps_responses(self) -> bool:
        return self.on and self._kinds["response"].retention.keep_s > 0

    @property
    def jobs(self) -> Jobs:
        return self._of("job", "The job API is off.")

    @property
    def responses(self) -> Jobs:
        if self.on and not self.keeps_responses:
            raise SwitchedOff("Responses are not stored here: jobs.response_ttl_s is 0.")
        return self._of("response", "Responses are not stored here.")

    @property
    def batches(self) -> Jobs:
        return self._of("batch", "The Batch API is off.")

    @property
    def files(self) -> Jobs:
        return self._of("file", "The Files API is off.")

    @property
    def working(self) -> list[Jobs]:
        """The kinds that are run."""
        return [self._of(kind, "No work is stored.") for kind in get_args(Kind) if kind != "file"]

    @asynccontextmanager
    async def running(
        self,
        store: Store,
        service: Service,
        handlers: Mapping[Kind, Handler],
        timing: Timing | None = None,
        site: Site | None = None,
    ) -> AsyncIterator[None]:
        deployment, suspects = Deployment(store, service, site or Site()), set[Run]()
        timing = timing or Timing()
        async with AsyncExitStack() as exits:
            exits.callback(deployment.close)
            tables = OwnTables(store.tables(), deployment.accounts_name)
            await exits.enter_async_context(_accounts(service, tables, timing))
            for kind in get_args(Kind):
                jobs = Jobs(kind, store.of(kind), service, deployment, handlers.get(kind), timing, suspects)
                await exits.enter_async_context(jobs.running())
                self._kinds[kind] = jobs
            exits.push_async_callback(self.hand_back)
            yield

    async def hand_back(self) -> None:
        """For a gateway that is closing. Its routes still read and accept, but it runs nothing more."""
        await asyncio.gather(*(jobs.hand_back() for jobs in self._kinds.values()))

    async def holds(self, key_name: str) -> bool:
        """Whether any deployment has an item under this name, which a key of that name might fetch."""
        holdings = await asyncio.gather(*(jobs.store.usage() for jobs in self._kinds.values()))
        return any(owner.rpartition("/")[2] == key_name for owners in holdings for owner in owners)

    def require(self, refusal: str) -> None:
        if not self.on:
            raise SwitchedOff(f"{refusal} {self._off_reason}")

    def _of(self, kind: Kind, refusal: str) -> Jobs:
        self.require(refusal)
        return self._kinds[kind]


@asynccontextmanager
async def _accounts(service: Service, tables: OwnTables, timing: Timing) -> AsyncIterator[None]:
    keys, backend = service.keys, service.backend
    applied = keys.stored_limits

    def apply_limits() -> None:
        nonlocal applied
        if keys.stored_limits is not applied:
            backend.set_key_limits(applied := keys.stored_limits)

    async with (
        keys.stored.running(tables, timing.clock, apply_limits),
        service.ledger.running(tables, timing.clock, lambda: backend.gateways),
        keeping_learnt(backend, tables),
    ):
        yield
