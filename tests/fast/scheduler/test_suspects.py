import asyncio

import pytest

from serve_app.core.errors import GenerationFailed
from tests.support.fleet import Bench, make_request
from tests.support.local import until
from tests.support.scriptable import Scriptable

POISON = [66, 6]


class Fragile(Scriptable):
    async def generate(self, request):
        if request.prompt_ids == POISON:
            await asyncio.sleep(0.002)
            await self.close()
        async for event in super().generate(request):
            yield event


@pytest.mark.parametrize("gateways", [1, 2])
async def test_a_request_that_kills_engines_is_failed_and_the_bystanders_finish(gateways):
    bench = await Bench(gateways=gateways).add("a", engine_class=Fragile)
    innocents = [make_request([n], max_tokens=200) for n in range(4)]
    tasks = [bench.start(request)[0] for request in innocents]
    poison, _ = bench.start(make_request(POISON), gateways - 1)
    for name in "bcdef":
        await until(lambda: not any(each.heartbeat().models["sim"].ready for each in bench.gateways))
        await bench.add(name, engine_class=Fragile)
        if poison.done():
            break

    with pytest.raises(GenerationFailed, match="3 engine failures"):
        await poison
    assert await asyncio.gather(*tasks) == await asyncio.gather(*map(bench.undisturbed, innocents))
    assert sum(not engine.stats().alive for engine in bench.engines.values()) == 3


async def test_a_request_that_kills_its_process_at_once_is_failed_too():
    bench = Bench()

    class Crashing(Scriptable):
        async def generate(self, request):
            if request.prompt_ids == POISON:
                bench.kill(next(name for name, engine in bench.engines.items() if engine is self))
            async for event in super().generate(request):
                yield event

    await bench.add(*"abcde", engine_class=Crashing)
    with pytest.raises(GenerationFailed, match="3 engine failures"):
        await bench.start(make_request(POISON))[0]
    assert len(bench.listed) == 2


async def test_streams_that_lose_replica_after_replica_are_never_held_back():
    bench = await Bench(slots=160, step_ms=0, prefill_tokens=100_000).add(*"ab")
    streams = [bench.start(make_request([n], 5000)) for n in range(30)]
    for name in "cdefghijkl":
        counts = [len(ids) for _, ids in streams]
        await until(
            lambda counts=counts: all(len(s[1]) >= n + 8 for s, n in zip(streams, counts, strict=True))
        )
        bench.kill(max(bench.listed, key=bench.running))
        await asyncio.sleep(0)
        assert bench.demand().queued == 0
        await bench.add(name)
    assert not any(task.done() for task, _ in streams)


@pytest.mark.parametrize(("poisons", "replicas", "most_lost"), [(1, 4, 8), (2, 1, 16)])
async def test_a_request_that_kills_slowly_is_caught_too(poisons, replicas, most_lost):
    class Wearing(Scriptable):
        async def generate(self, request):
            made = 0
            async for event in super().generate(request):
                yield event
                if request.prompt_ids == POISON and (made := made + 1) == 12:
                    await self.close()

    bench = await Bench(step_ms=0).add(*"abcd"[:replicas], engine_class=Wearing)
    tasks = [bench.start(make_request(POISON, 5000))[0] for _ in range(poisons)]
    innocent, _ = bench.start(make_request([7], 150))
    for number in range(most_lost):
        await until(lambda: len(bench.pool().usable) < replicas)
        await bench.add(str(number), engine_class=Wearing)
    for task in tasks:
        with pytest.raises(GenerationFailed, match=f"{most_lost} engine failures in a row"):
            await task
    assert len(await innocent) == 150
    kinds = [event.kind for event in bench.gateway.heartbeat().events]
    assert (kinds.count("replica_lost"), kinds.count("request_quarantined")) == (most_lost, poisons)
