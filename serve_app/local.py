"""A whole Forebay in one process, with no Ray: `min_replicas` engines a model, and at least one."""

import asyncio
import itertools
import os
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager

from serve_app.config.live import LiveSettings
from serve_app.config.model import ModelSettings
from serve_app.config.settings import Settings
from serve_app.controller.controller import Controller
from serve_app.core.background import every
from serve_app.core.engine import Engine
from serve_app.core.status import ReplicaStatus, Status
from serve_app.gateway.frontend.service import Service
from serve_app.gateway.scheduler.scheduler import Scheduler
from serve_app.models.hub import with_local_files
from serve_app.models.versions import pinned
from serve_app.protocol.heartbeats import POST_EVERY_S, Contact
from serve_app.protocol.hosts import Group, HostHeartbeat, Place, WorkerRecord
from serve_app.protocol.messages import HEARTBEAT_S, Assignment, Cancellation
from serve_app.worker.engine_runner import EngineRunner

_GATEWAY = "local"
_PLACE = Place(id="local", group=Group(0), node="local")


class LocalBackend(Scheduler):
    def __init__(self, settings: Settings, live: LiveSettings) -> None:
        super().__init__(settings, live, Contact(_GATEWAY), self._send)
        self.engines: dict[str, Engine] = {}
        self._runners: dict[str, tuple[str, EngineRunner]] = {}
        self._controller = Controller()
        self._numbers = itertools.count(1)
        self._tasks = [
            asyncio.create_task(every(HEARTBEAT_S, self.tick)),
            asyncio.create_task(every(POST_EVERY_S, self._keep_controller)),
        ]

    async def add_replica(self, model: ModelSettings, engine: Engine) -> str:
        replica_id = f"local-{next(self._numbers)}"
        self.engines[replica_id] = engine
        runner = EngineRunner(replica_id, model, engine, await engine.start())
        self._runners[replica_id] = (model.name, runner)
        runner.connect(_GATEWAY, self.hear)
        self._tasks.append(asyncio.create_task(runner.beat_until_dead()))
        return replica_id

    def status(self) -> Status:
        self._post()
        return super().status()

    def exposition(self) -> Iterator[bytes]:
        self._post()
        return super().exposition()

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        for engine in self.engines.values():
            await engine.close()

    def _send(self, replica_id: str, message: Assignment | Cancellation) -> None:
        self._runners[replica_id][1].receive(_GATEWAY, message)

    def _post(self) -> None:
        workers = []
        for id, (model, runner) in self._runners.items():
            status = ReplicaStatus(id=id, state="running", host=_PLACE.id, node=_PLACE.node, pid=os.getpid())
            runner.describe(status)
            workers.append(WorkerRecord(id=id, model=model, status=status, state="awake"))
        self._controller.post_host(
            HostHeartbeat(place=_PLACE, worker_ids=list(self._runners), changed=workers)
        )
        self._controller.gateways.publish_hosts(self._controller.fleet.statuses())
        while self.take_summary(self._controller.post_gateway(self.heartbeat())):
            pass

    def _keep_controller(self) -> None:
        self._post()
        self._controller.tick(time.monotonic())


@asynccontextmanager
async def local_service(
    settings: Settings, live: LiveSettings, create_engine: Callable[[ModelSettings], Engine]
) -> AsyncIterator[Service]:
    models = [await asyncio.to_thread(pinned, model, {}) for model in settings.models]
    settings = settings.model_copy(update={"models": models})
    backend = LocalBackend(settings, live)
    try:
        service = await Service.create(settings, backend.live, backend, backend.recorder)
        backend.follow_catalog(service.set_models)
        for model in settings.models:
            for _ in range(live.scaling_of(model.name).min_replicas or 1):
                await backend.add_replica(
                    model, create_engine(await asyncio.to_thread(with_local_files, model))
                )
        yield service
    finally:
        await backend.close()
