"""The child of `bench heartbeats`. It measures one case, and prints the figures.

It runs as a script, so that `serve_app` can be another release's. Two gateways and the controller share its
process, and their messages are pickled, as Ray does. Busy models run real requests on the simulated engine.
The controller has a mock host for every two models, if the release has hosts.
"""

import asyncio
import gc
import json
import pickle
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from random import Random
from time import thread_time
from typing import Any

import msgspec
import psutil

from serve_app.config.live import LiveSettings
from serve_app.config.settings import Settings
from serve_app.controller.controller import Controller
from serve_app.core.backend import Ticket
from serve_app.engines.simulated import SimulatedEngine
from serve_app.gateway.frontend.service import Service
from serve_app.gateway.frontend.task import Task
from serve_app.gateway.frontend.usage import Series
from serve_app.gateway.scheduler.scheduler import Scheduler
from serve_app.protocol.heartbeats import POST_EVERY_S, Contact
from serve_app.worker.engine_runner import EngineRunner

_REQUESTS_A_BEAT = 100  # in each gateway
_WARM_UP_BEATS = 20
_HOSTS = "load.bench.mock_hosts"


def _settings(models: int, tokenizer: str | None = None) -> Settings:
    model = {
        "engine": "simulated",
        "tokenizer": tokenizer,
        "gpus_per_replica": 1,
        "simulated": {"step_ms": 0},
    }
    return Settings.model_validate({"models": [{"model": f"m{n}", **model} for n in range(models)]})


class _Cluster:
    def __init__(self, models: int, busy: int, keys: int) -> None:
        self.longest_ms: dict[str, float] = {}
        self.settings, self.keys = _settings(models), [f"key-{n}" for n in range(keys)]
        scaling = {model.name: {"min_replicas": 0, "max_replicas": 4} for model in self.settings.models}
        self.live = LiveSettings.model_validate({"scaling": scaling, "shares": dict.fromkeys(self.keys)})
        self.gateways = [
            Scheduler(self.settings, self.live, Contact(id), partial(self._send, id)) for id in "01"
        ]
        self.runners: dict[str, EngineRunner] = {}
        self.now_s = 0.0
        self.controller, self.hosts = Controller(), None
        if find_spec(_HOSTS):
            gateway = {"name": "Gateway", "user_config": {"scaling": scaling}}
            config = {"args": self.settings.model_dump(exclude_unset=True), "deployments": [gateway]}
            self.hosts = import_module(_HOSTS).MockHosts(config, 4 * max(models // 8, busy // 4 + 1))
            self.controller = self.hosts.controller

    def restart_controller(self) -> None:
        self.controller = self.hosts.restart_controller() if self.hosts else Controller()

    async def add_replica(self, number: int) -> None:
        engine = SimulatedEngine(model := self.settings.models[number])
        self.runners[model.name] = runner = EngineRunner(model.name, model, engine, await engine.start())
        for id, gateway in enumerate(self.gateways):
            runner.connect(str(id), gateway.hear)
            if hasattr(gateway, "list_replicas"):
                gateway.list_replicas(model.name, {model.name})
            for key in self.keys:  # every key has used it before
                Series(gateway.recorder, model.name, key).count_prompt(1, Ticket(key, 1))

    def beat(self) -> None:
        self.now_s += POST_EVERY_S
        for runner in self.runners.values():
            runner.beat(self.now_s)
        for gateway in self.gateways:
            with self.timed("gateway"):
                gateway.tick()
            more = True
            while more:
                with self.timed("gateway"):
                    message = pickle.dumps(gateway.heartbeat())
                with self.timed("controller"):
                    message = pickle.dumps(self.controller.post_gateway(pickle.loads(message)))
                with self.timed("gateway"):
                    more = gateway.take_summary(pickle.loads(message))
        if self.hosts:
            self.hosts.beat(self.runners, partial(self.timed, "controller"))
        if self.hosts:
            self.each_timed("controller", lambda: self.controller.tick_in_parts(self.now_s))
        else:
            self.each_timed("controller", lambda: self.controller.tick(self.now_s))

    def take(self, phase: str) -> dict[str, float]:
        longest_ms, self.longest_ms = self.longest_ms, {}
        return {f"{name}{phase}, ms": ms for name, ms in longest_ms.items()}

    def scrape(self) -> None:
        self.each_timed("/status", lambda: msgspec.json.encode(self.gateways[0].status()))
        self.each_timed("/metrics", self.gateways[0].exposition)

    def each_timed(self, name: str, work: Callable[[], object]) -> None:
        """If the work is an iterator, the event loop has a turn after each of its parts."""
        with self.timed(name):
            parts = work()
        while isinstance(parts, Iterator):
            with self.timed(name):
                if next(parts, self) is self:
                    return

    @contextmanager
    def timed(self, name: str) -> Iterator[None]:
        start = thread_time()
        yield
        self.longest_ms[name] = max(self.longest_ms.get(name, 0), 1000 * (thread_time() - start))

    def _send(self, gateway_id: str, replica_id: str, message: Any) -> None:
        asyncio.get_running_loop().call_soon(self.runners[replica_id].receive, gateway_id, message)


async def blocks(models: int, busy: int, keys: int, beats: int) -> dict[str, float]:
    cluster, random = _Cluster(models, busy, keys), Random(0)
    services = [await Service.create(cluster.settings, it.live, it, it.recorder) for it in cluster.gateways]
    for number in range(busy):
        await cluster.add_replica(number)
    # A collection would scan three processes' objects here, and may as well fall in any other code.
    gc.disable()
    for gateway, service in zip(cluster.gateways, services, strict=True) if cluster.hosts else ():
        gateway.follow_catalog(service.set_models)
    for _ in range(_WARM_UP_BEATS if cluster.hosts else 3):  # every model is started once
        cluster.beat()
        await asyncio.sleep(0)
    figures = cluster.take(" at the start")

    async def ask(service: Service) -> None:
        model, key = f"m{random.randrange(busy)}", random.choice(cluster.keys)
        await (await service.prepare(Task(prompts=["Hi"], model=model, key_name=key, max_tokens=8))).collect()

    async def run(count: int) -> None:
        for _ in range(count):
            asked = asyncio.gather(*map(ask, services * _REQUESTS_A_BEAT * bool(busy)))
            for _ in range(random.randrange(4, 12)):  # the beat finds some of them open
                await asyncio.sleep(0)
            cluster.beat()
            await asked

    await run(beats)
    cluster.scrape()
    figures |= cluster.take("")
    cluster.restart_controller()
    await run(min(beats, 6))
    return figures | cluster.take(" after a restart")


async def memory(models: int, tokenizer: str | None) -> dict[str, float]:
    kept = []

    async def added_kib(settings: Settings) -> float:
        gc.collect()
        before = psutil.Process().memory_info().rss
        gateway = Scheduler(settings, LiveSettings(), Contact(""), lambda *_: None)
        kept.append(await Service.create(settings, gateway.live, gateway, gateway.recorder))
        gc.collect()
        return float(psutil.Process().memory_info().rss - before) / 1024 / len(settings.models)

    await added_kib(_settings(1))  # for what is imported at first use
    first = {"the first, KiB": await added_kib(_settings(1, tokenizer))} if tokenizer else {}
    return first | {"each further one, KiB": await added_kib(_settings(models, tokenizer))}


if __name__ == "__main__":
    name, *arguments = json.loads(sys.argv[1])
    print(json.dumps(asyncio.run(blocks(*arguments) if name == "blocks" else memory(*arguments))))
