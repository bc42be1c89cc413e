"""A replica gives up its GPU in the middle of its replies."""

import asyncio

import pytest

from serve_app.core.errors import QueueTimeout
from serve_app.protocol.heartbeats import POST_EVERY_S, ModelSummary, Summary
from tests.support.fleet import Bench, make_request
from tests.support.local import until

IMPATIENT = {"limits": {"queue_wait_s": 2, "startup_wait_s": 2}}


async def test_a_stream_outlasts_any_number_of_swaps_and_continues_unchanged():
    bench, request = await Bench(IMPATIENT, slots=1).add("a"), make_request(max_tokens=40)
    stream, ids = bench.start(request)
    for _ in range(12):  # more than `max_losses`, and too short each time to clear a suspect
        made = len(ids)
        await until(lambda made=made: len(ids) > made)
        bench.runners["a"].set_state("asleep")
        await bench.pass_time(20)
        said = bench.pool().heartbeat(bench.gateway.live())
        assert (said.ready, said.silent, said.demand.queued, said.demand.paused) == ([], [], 1, 1)
        bench.runners["a"].set_state("running")
    assert await stream == await bench.undisturbed(request)
    assert (bench.resumes("swapped"), bench.gateway.heartbeat().events) == (12, [])


async def test_a_paused_stream_goes_before_the_requests_that_waited():
    bench = await Bench(slots=1).add("a")
    stream, ids = bench.start(make_request(max_tokens=40))
    later, later_ids = bench.start(make_request(max_tokens=40))
    await until(lambda: ids)
    bench.runners["a"].set_state("asleep")
    await bench.pass_time(3)
    assert (bench.demand().paused, bench.demand().oldest_wait_s) == (1, 3)
    bench.runners["a"].set_state("running")
    await until(lambda: later_ids)
    assert len(ids) == 40
    await asyncio.gather(stream, later)


@pytest.mark.parametrize("state", ["asleep", "draining"])
async def test_a_stream_moves_to_another_replica(state):
    bench, request = await Bench().add("a"), make_request(max_tokens=40)
    stream, ids = bench.start(request)
    await until(lambda: ids)
    await bench.add("b")
    bench.runners["a"].set_state(state)
    await bench.pass_time(4)
    assert await stream == await bench.undisturbed(request)
    assert bench.resumes("swapped") + bench.resumes("drained") == 1


async def test_a_paused_stream_does_not_wait_for_ever_for_a_model_that_cannot_start():
    bench = await Bench(IMPATIENT).add("a")
    stream, ids = bench.start(make_request(max_tokens=400))
    await until(lambda: ids)
    bench.runners["a"].set_state("asleep")
    bench.gateway.take_summary(Summary({"sim": ModelSummary(failure="It is gated.")}))
    await bench.pass_time(3)
    with pytest.raises(QueueTimeout):
        await stream


async def test_a_woken_replica_is_not_expected_to_cache_anything():
    bench = await Bench().add("a")
    await bench.start(make_request([1] * 600, max_tokens=1))[0]
    assert bench.pool().dispatcher.placements["a"].cached.keys
    for state in ("asleep", "running"):
        bench.runners["a"].set_state(state)
    assert not bench.pool().dispatcher.placements["a"].cached.keys


async def test_a_request_for_a_sleeping_model_is_told_at_once():
    bench, told, loop = await Bench().add("a"), [], asyncio.get_running_loop()
    bench.runners["a"].set_state("asleep")

    async def post():
        told.append((loop.time(), bench.gateway.heartbeat()))
        bench.gateway.take_summary(Summary())

    posting = asyncio.create_task(bench.gateway.keep_posting(post))
    await until(lambda: told)
    stream, _ = bench.start(make_request())
    await until(lambda: len(told) == 2)
    (first_s, _), (second_s, heartbeat) = told
    assert second_s - first_s < POST_EVERY_S  # on the simulated clock
    assert heartbeat.urgent and heartbeat.models["sim"].demand.queued == 1
    for task in (posting, stream):
        task.cancel()


async def test_the_pool_hears_of_a_prompt_that_swaps_keep_cutting_short():
    bench = await Bench(simulated={"prefill_ms_per_token": 1000}).add("a")
    stream, _ = bench.start(make_request([1] * 600))
    for cuts in range(3):
        await until(lambda: bench.runners["a"]._occupancy.running)
        await asyncio.sleep(0.01)
        assert bench.demand().cut_short == cuts
        bench.runners["a"].set_state("asleep")
        bench.runners["a"].set_state("running")
    stream.cancel()
