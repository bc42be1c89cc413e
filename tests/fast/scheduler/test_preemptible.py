import asyncio

import pytest

from serve_app.controller.controller import Controller
from serve_app.core.errors import QueueFull, RateLimited
from tests.support.fleet import Bench, collect, make_request
from tests.support.local import until

LONG = 50_000


def preemptible(*args, due=False, **more):
    return make_request(*args, urgency="due" if due else "preemptible", **more)


@pytest.mark.parametrize("gateway", [0, 1])
async def test_preemptible_work_fills_the_slots_makes_way_and_comes_out_whole(gateway):
    bench = await Bench(gateways=2, slots=4).add("a")
    requests = [preemptible([n], 60) for n in range(6)]
    batch = [bench.start(request) for request in requests]
    await until(lambda: all(ids for _, ids in batch[:4]))
    live = [bench.start(make_request([9], 10), gateway)[0] for _ in range(3)]
    for task in live:
        await task
    assert not any(task.done() for task, _ in batch)
    assert bench.resumes("yielded") == 3
    for request, (task, _) in zip(requests, batch, strict=True):
        assert await task == await bench.undisturbed(request)


async def test_preemptible_work_gives_up_as_much_kv_cache_as_a_live_request_needs():
    bench = await Bench(kv_tokens=8000, step_ms=5).add("a")
    batch = [bench.start(preemptible([n] * 1500, LONG))[1] for n in range(4)]
    await until(lambda: all(batch))
    assert await collect(bench.gateway.generate(make_request([9] * 3500, 2)))
    assert bench.resumes("yielded") == 2


@pytest.mark.parametrize(("prefix_cache", "yields"), [(True, 4), (False, 3)])
async def test_a_preemptible_prompt_is_not_computed_ahead_of_a_live_one_but_gets_its_turn(
    prefix_cache, yields
):
    simulated = {"step_ms": 0, "prefix_cache": prefix_cache}
    bench = await Bench(spare_prefill_tokens=16, simulated=simulated).add("a")
    await collect(bench.gateway.generate(make_request(max_tokens=1)))
    engine, (task, _) = bench.engines["a"], bench.start(preemptible([5] * 3200, 1))
    for _ in range(4):
        before = engine.stats().steps
        while engine.stats().steps < before + 10:
            await asyncio.sleep(0)
        assert not task.done()
        await collect(bench.gateway.generate(make_request(max_tokens=1)))
    assert len(await task) == 1
    assert bench.resumes("yielded") == yields
    assert (engine.stats().prefix_hit_tokens > 0) == prefix_cache


async def test_a_short_preemptible_prompt_keeps_its_slot_when_a_live_one_comes():
    bench = await Bench(spare_prefill_tokens=16, step_ms=50).add("a")
    task, _ = bench.start(preemptible([5] * 8, 1))
    while not bench.engines["a"].stats().kv_used_tokens and not task.done():
        await asyncio.sleep(0)
    await collect(bench.gateway.generate(make_request(max_tokens=1)))
    assert (len(await task), bench.resumes("yielded")) == (1, 0)


async def test_preemptible_work_waits_for_ever_and_takes_no_place_in_the_live_queue():
    bench = Bench({"limits": {"queue_requests": 2, "startup_wait_s": 1}})
    batch = [bench.start(preemptible())[0] for _ in range(2)]
    await bench.pass_time(3)
    with pytest.raises(QueueFull):
        await collect(bench.gateway.generate(preemptible()))
    live = [bench.start(make_request())[0] for _ in range(2)]
    await until(lambda: bench.demand().queued == 2)
    await bench.add("a")
    assert [len(await task) for task in batch + live] == [20] * 4


@pytest.mark.parametrize("due", [False, True])
async def test_preemptible_work_asks_for_one_replica_and_for_more_only_when_it_is_due(due):
    scaling = {"sim": {"min_replicas": 0, "max_replicas": 8, "idle_s": 0}}
    bench = Bench({"scaling": scaling}, controller=Controller(), slots=4, step_ms=100)
    for n in range(20):
        bench.start(preemptible([n], LONG, due=due))
    await bench.pass_time(2)
    await bench.add("a")
    await bench.pass_time(10)
    target = bench.gateway.status().models[0].target_replicas
    assert target > 1 if due else target == 1


async def test_a_keys_limits_count_preemptible_work_only_when_it_is_due():
    bench = await Bench({"shares": {"k": {"requests_per_minute": 1}}}).add("a")
    for due in (False, False, True, False):
        assert await collect(bench.gateway.generate(preemptible([1], 2, "k", due=due)))
    with pytest.raises(RateLimited):
        await collect(bench.gateway.generate(preemptible([1], 2, "k", due=True)))
