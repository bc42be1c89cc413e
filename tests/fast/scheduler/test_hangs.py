import asyncio

import pytest

from serve_app.controller.controller import Controller
from serve_app.core.request import EmbedRequest
from serve_app.worker import stall_detector
from tests.support.fleet import Bench, make_request
from tests.support.local import until
from tests.support.scriptable import Scriptable

SOON = {"recovery": {"stall_timeout_s": 1.5}}


class Stuck(Scriptable):
    async def generate(self, request):
        if request.id != "warm-up":
            await asyncio.Event().wait()
        async for event in super().generate(request):
            yield event


@pytest.mark.parametrize("compiling", [False, True])
async def test_an_engine_that_makes_no_step_is_hung_unless_it_compiles(monkeypatch, compiling):
    monkeypatch.setattr(stall_detector, "_compiler_running", lambda: compiling)

    bench = await Bench().add("a", engine_class=Stuck)
    task, _ = bench.start(make_request())
    await until(lambda: bench.running("a"))
    await bench.pass_time(59)
    assert bench.gateway.heartbeat().models["sim"].stalled == []
    await bench.pass_time(2)
    assert bench.gateway.heartbeat().models["sim"].stalled == ([] if compiling else ["a"])
    task.cancel()


async def test_a_long_prefill_is_not_a_hang():
    bench = await Bench({"recovery": {"stall_timeout_s": 1}}, prefill_tokens=10).add("a")
    task, ids = bench.start(make_request(range(200), max_tokens=1))
    while not ids:
        steps = bench.engines["a"].stats().steps
        await until(lambda steps=steps: ids or bench.engines["a"].stats().steps > steps)
        await bench.pass_time(0.5)
    assert bench.now_s > 1
    assert len(await task) == 1
    assert bench.resumes("stalled") == 0


async def test_clients_that_give_up_early_do_not_hide_a_hang():
    bench = await Bench(SOON).add("a", engine_class=Stuck)
    await bench.pass_time(0.25)
    for _ in range(2):
        task, _ = bench.start(make_request())
        await until(lambda: bench.running("a"))
        await bench.pass_time(1)
        task.cancel()
        await until(lambda: not bench.running("a"))
        await bench.pass_time(1)
    assert bench.gateway.heartbeat().models["sim"].stalled == ["a"]


@pytest.mark.parametrize("stuck_generation", [False, True])
async def test_embeddings_that_take_no_step_are_progress_only_for_themselves(stuck_generation):
    turns = asyncio.Semaphore(0)

    class Stepless(Stuck):
        async def embed(self, request):
            if request.id != "warm-up":
                await turns.acquire()
            return [0.0]

    bench = await Bench(SOON).add("a", engine_class=Stepless)
    request = EmbedRequest(model="sim", prompt_ids=[5], method="input_mean")
    tasks = [asyncio.create_task(bench.gateway.embed(request)) for _ in range(5)]
    tasks += [bench.start(make_request())[0] for _ in range(stuck_generation)]
    await until(lambda: bench.running("a") == len(tasks))
    for task in tasks[:2]:
        await bench.pass_time(0.5)
        turns.release()
        await task
    await bench.pass_time(1)
    assert bench.gateway.heartbeat().models["sim"].stalled == ["a"] * stuck_generation
    for task in tasks:
        task.cancel()


def condemned(bench):
    return bench.controller.gateways.condemned((), bench.now_s)


async def test_streams_wait_out_a_pause_of_the_whole_fleet_and_nothing_is_killed():
    bench, request = await Bench(controller=Controller()).add(*"abc"), make_request(max_tokens=60)
    streams = [bench.start(request) for _ in range(6)]
    await until(lambda: all(ids for _, ids in streams))
    bench.pause()
    for _ in range(8):
        await bench.pass_time(1)
        assert not condemned(bench)
    bench.resume()
    assert [await task for task, _ in streams] == [await bench.undisturbed(request)] * 6
    assert bench.resumes("frozen") == bench.resumes("dropped") == 0
    assert sorted(bench.pool().usable) == ["a", "b", "c"]


async def test_a_fleet_that_stays_silent_is_killed_late_and_half_at_a_time():
    bench, killed = await Bench(controller=Controller()).add(*"abcdef"), []
    bench.pause()
    for seconds in (14, 2, 13, 2, 15, 15):
        await bench.pass_time(seconds)
        killed.append(len(condemned(bench)))
    assert killed == [0, 3, 3, 4, 5, 6]
