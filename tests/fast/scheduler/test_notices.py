"""Streams on a node that has been given notice, and in a fleet of several precisions."""

import asyncio
import time

import pytest
from msgspec.structs import replace

from serve_app.config.model import ModelSettings
from serve_app.controller.release import Build
from serve_app.core.errors import TransientFailure
from serve_app.core.status import ReplicaStatus
from serve_app.protocol.heartbeats import ModelSummary, Summary
from tests.support.controller import release
from tests.support.fleet import Bench, make_request, ticket_for

LONG = 50_000


def give_notice(bench, name, seconds):
    status = ReplicaStatus(id=name, state="running", deadline=time.time() + seconds)
    bench.gateway.take_summary(Summary({"sim": ModelSummary(replicas=[status])}))


async def until(condition):
    async with asyncio.timeout(10):
        while not condition():
            await asyncio.sleep(0.001)


async def running_on(bench, name, count=1, max_tokens=LONG):
    await bench.add(name)
    streams = [bench.start(make_request(max_tokens=max_tokens)) for _ in range(count)]
    await until(lambda: all(ids for _, ids in streams))
    return [task for task, _ in streams]


def counts(bench):
    return {name: len(each.attempts) for name, each in bench.pool().dispatcher.placements.items()}


async def cancel(*tasks):
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


async def test_a_leaving_replica_takes_only_what_it_can_finish():
    bench = Bench(slots=1)
    tasks = await running_on(bench, "staying")
    await bench.add("leaving")
    give_notice(bench, "leaving", 30)
    await bench.pass_time(0.25)

    await bench.start(make_request(max_tokens=5))[0]
    tasks.append(bench.start(make_request(max_tokens=LONG))[0])
    await until(lambda: bench.demand().queued)
    await bench.pass_time(0.5)

    assert counts(bench) == {"staying": 1, "leaving": 0}
    assert bench.gateway.heartbeat().models["sim"].ready == ["staying"]
    await cancel(*tasks)


async def test_streams_leave_as_there_is_room_and_the_rest_at_the_deadline():
    bench = Bench({"recovery": {"drain_grace_s": 600}}, slots=3)
    tasks = await running_on(bench, "leaving", 3) + await running_on(bench, "staying", 2)

    give_notice(bench, "leaving", 5)
    await bench.pass_time(0.25)
    assert (counts(bench), bench.demand().queued) == ({"leaving": 2, "staying": 3}, 0)

    tasks.append(bench.start(make_request(max_tokens=LONG))[0])
    await cancel(tasks[3])
    await until(lambda: counts(bench)["leaving"] == 1)
    assert (bench.demand().queued, bench.demand().paused) == (1, 0)

    give_notice(bench, "leaving", 0.5)
    await bench.pass_time(0.25)
    assert (counts(bench)["leaving"], bench.demand().paused) == (0, 1)
    await cancel(*tasks)


async def test_the_last_replica_serves_to_its_end():
    bench = Bench()
    tasks = await running_on(bench, "only")
    give_notice(bench, "only", 0.5)
    await bench.pass_time(0.25)

    assert len(await bench.start(make_request(max_tokens=5))[0]) == 5
    assert counts(bench) == {"only": 1}
    await cancel(*tasks)


async def add_quantized(bench, name):
    plain, bench.model = bench.model, bench.model.model_copy(update={"vllm": {"quantization": "fp8"}})
    await bench.add(name)
    bench.model = plain


async def test_a_stream_waits_for_its_own_precision_and_holds_up_nobody():
    bench = Bench()
    (stream,) = await running_on(bench, "lost")
    await add_quantized(bench, "other")

    bench.kill("lost")
    assert len(await bench.start(make_request(max_tokens=5))[0]) == 5
    assert counts(bench) == {"lost": 0, "other": 0}
    assert (len(bench.pool().dispatcher.backlog), bench.demand().queued) == (1, 0)

    await bench.add("same")
    assert counts(bench)["same"] == 1
    await cancel(stream)


async def test_a_stream_stays_on_a_draining_replica_that_has_no_like_and_fails_clearly_if_it_is_lost():
    bench = Bench({"limits": {"queue_wait_s": 1}, "recovery": {"drain_grace_s": 0.25}})
    (stream,) = await running_on(bench, "old")
    await add_quantized(bench, "new")

    bench.list(["new"])
    await bench.pass_time(1)
    assert counts(bench) == {"old": 1, "new": 0}

    bench.kill("old")
    await bench.pass_time(1.5)
    with pytest.raises(TransientFailure, match="no other has its precision"):
        await stream


@pytest.mark.parametrize(("offered", "goes_to"), [(["first", "other"], "first"), (["other"], "other")])
async def test_the_next_stage_of_a_reply_keeps_its_precision_while_a_replica_has_it(offered, goes_to):
    bench, request = Bench(), make_request(max_tokens=LONG)
    tasks, ticket = await running_on(bench, "first"), ticket_for(request)
    await bench.gateway.run(request, ticket, lambda _: True)
    await add_quantized(bench, "other")
    bench.list(offered)
    await bench.pass_time(0.25)
    before, during = counts(bench), []

    await bench.gateway.run(
        replace(request, delivered_ids=[7]), ticket, lambda _: during.append(counts(bench)) or True
    )

    assert during == [before | {goes_to: before[goes_to] + 1}]
    await cancel(*tasks)


def test_other_weights_or_another_way_to_quantize_them_are_another_precision():
    blocks = [{}, {"model_weights": "s3://a/b"}, {"model_weights": "s3://a/c"}]
    blocks += [{"quantization_config": {"linear": "fp8_per_block"}}, {"enforce_eager": True}]

    assert len({ModelSettings(model="m", vllm=each).precision() for each in blocks}) == 4


def test_a_model_that_takes_any_gpu_has_the_precisions_of_those_that_it_is_on():
    config = release({"model": "m", "engine": "vllm"})
    model = Build.of(config, config.settings.models, {}, None, 0).models["m"]

    assert (model.precisions({"T4"}), model.precisions({"L4"})) == (("float16",), ("auto",))


async def test_the_autoscaler_hears_of_each_type():
    bench = Bench(gpu=["L4", {"type": "T4", "slots": 2}], slots=8)
    l4, t4 = bench.model.variants
    bench.model = l4
    tasks = await running_on(bench, "a")
    bench.model = t4
    await bench.add("b")
    await bench.start(make_request((9, 9, 9), max_tokens=2))[0]

    types = bench.gateway.heartbeat().models["sim"].types

    found = [(it.name, it.capacity.slots, it.ready, it.running, it.finished) for it in types]
    assert found == [("L4", 8, 1, 1, 0), ("T4", 2, 1, 0, 1)]
    await cancel(*tasks)
