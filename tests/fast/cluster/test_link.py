"""A real gateway and worker on a real link."""

import asyncio
import pickle
from contextlib import asynccontextmanager, suppress

import pytest
from msgspec.structs import replace

from serve_app.config.live import LiveSettings
from serve_app.config.settings import Settings
from serve_app.engines.simulated import SimulatedEngine
from serve_app.protocol import link
from serve_app.protocol.version import VERSION
from serve_app.worker.engine_runner import EngineRunner
from tests.support.fleet import Gateway, collect, make_request
from tests.support.local import until

MODEL = {"model": "sim", "engine": "simulated", "context_tokens": 10**6, "prefill_tokens": 10**6, "slots": 64}
SETTINGS = Settings(models=[MODEL | {"simulated": {"step_ms": 1, "kv_tokens": 10**7}}])


class Linked:
    async def open(self):
        model, self.links = SETTINGS.models[0], link.GatewayLinks()
        self.contact, self.engine = await self.links.open("g", "127.0.0.1"), SimulatedEngine(model)
        self.gateway = Gateway(SETTINGS, LiveSettings(), self.contact, self.links.send)
        self.links.listen(self.gateway.hear, self.gateway.lose)
        self.runner = EngineRunner("a", model, self.engine, await self.engine.start())
        self.worker, self.pool = link.WorkerLinks(self.runner), self.gateway._pools["sim"]

    async def stream(self, max_tokens):
        self.worker.follow([self.contact])
        task = asyncio.create_task(collect(self.gateway.generate(make_request([1], max_tokens)), ids := []))
        await until(lambda: ids)
        return task

    @property
    def running(self):
        return self.runner._occupancy.running


@asynccontextmanager
async def linked():
    await (both := Linked()).open()
    try:
        yield both
    finally:
        both.links.close()
        await both.worker.close()
        await both.engine.close()


async def test_large_and_many_assignments_get_the_tokens_that_the_engine_gives():
    requests = [make_request([7] * 300_000, 2), *(make_request([n], 5) for n in range(100))]
    async with linked() as both:
        both.worker.follow([both.contact])
        linked_ids = await asyncio.gather(*(collect(both.gateway.generate(each)) for each in requests))
        assert linked_ids == await asyncio.gather(*(collect(both.engine.generate(each)) for each in requests))


@pytest.mark.parametrize("who", ["the client", "the gateway"])
async def test_a_slot_is_freed_when_its_client_or_its_gateway_goes(who):
    async with linked() as both:
        task = await both.stream(100_000)
        task.cancel() if who == "the client" else both.links.close()
        await until(lambda: not both.running)
        task.cancel()
        assert both.gateway.heartbeat().events == []


async def test_a_worker_that_drains_delivers_its_last_token_and_is_no_loss():
    async with linked() as both:
        task = await both.stream(30)
        both.runner.set_state("draining")
        await until(lambda: not both.running)
        both.runner.set_state("asleep")
        await both.worker.close()
        assert len(await task) == 30
        await until(lambda: not both.pool.usable)
        assert both.gateway.heartbeat().events == []


async def test_a_gateway_that_stops_reading_loses_its_link_and_no_token(monkeypatch):
    async with linked() as both:
        task = await both.stream(40)
        with monkeypatch.context() as patch:
            patch.setattr(link, "_MAX_UNSENT_BYTES", -1)
            await until(lambda: not both.running and not both.pool.usable)
        assert [event.kind for event in both.gateway.heartbeat().events] == [
            "replica_lost",
            "requests_migrated",
        ]
        while not task.done():
            both.worker.follow([both.contact])
            both.gateway.tick()
            both.runner.beat(0)
            await asyncio.sleep(0.005)
        assert await task == await collect(both.engine.generate(make_request([1], 40)))


@pytest.mark.parametrize("secret", ["worker_secret", "gateway_secret"])
async def test_each_end_needs_the_others_secret(secret):
    async with linked() as both:
        both.worker.follow([replace(both.contact, **{secret: b"x" * 32})])
        await until(lambda: not both.worker._tasks)
        assert not both.pool.replicas


@pytest.mark.parametrize(
    "after_secret",
    [
        b"0" * len(VERSION),
        VERSION.encode() + b"\xff\xff\xff\xff",
        VERSION.encode() + len(pickled := pickle.dumps({})).to_bytes(4) + pickled,
    ],
    ids=["another version", "a message that is too long", "a pickle"],
)
async def test_a_link_ends_at(after_secret):
    async with linked() as both:
        reader, writer = await asyncio.open_connection(both.contact.host, both.contact.port)
        writer.write(both.contact.worker_secret + after_secret)
        with suppress(ConnectionResetError):
            await asyncio.wait_for(reader.read(), 10)
        writer.close()
        assert not both.pool.replicas
