import asyncio

import pytest

from load.bench.adapter_files import write_adapter
from serve_app.core.adapters import Adapter
from serve_app.core.backend import Ticket
from serve_app.core.request import Sampling
from serve_app.engines.simulated import SimulatedEngine
from serve_app.models.adapter_files import read_adapter
from serve_app.policy.capacity import MOST_PREEMPTIONS
from tests.support.fleet import Bench, collect, make_request
from tests.support.local import until

SHARES = {"shares": {"low": {"priority": -1}, "urgent": {"priority": 1}}}
LONG = 50_000


async def first_token_s(bench, gateway=0, prompt=(7, 7), max_tokens=5):
    clock = asyncio.get_running_loop().time
    sent_s, (task, ids) = clock(), bench.start(make_request(prompt, max_tokens, "urgent"), gateway)
    await until(lambda: ids)
    waited_s = clock() - sent_s
    await task
    return waited_s


@pytest.mark.parametrize("gateway", [0, 1])
async def test_a_higher_priority_takes_a_slot_at_once_and_the_displaced_reply_is_unchanged(gateway):
    bench = await Bench(SHARES, gateways=2, slots=2).add("a", "b")
    requests = [make_request([n], 60, "plain", sampling=Sampling(seed=n)) for n in range(6)]
    replies = [bench.start(request) for request in requests]
    await until(lambda: sum(len(ids) > 5 for _, ids in replies) == 4)
    await bench.pass_time(0.25)
    assert await first_token_s(bench, gateway) < 0.015  # a slot would come free after 0.05 s
    assert bench.resumes("preempted") == 1
    for request, (task, _) in zip(requests, replies, strict=True):
        assert await task == await bench.undisturbed(request)


async def test_the_choices_of_one_request_with_an_adapter_continue_unchanged(tmp_path):
    folder = write_adapter(tmp_path / "tuned", "tuned")
    adapter = Adapter("tuned", read_adapter(folder).digest(), str(folder))
    bench, ticket = await Bench(SHARES, slots=2, lora=True, max_loras=1).add("a"), Ticket("plain", 3)
    choices = [make_request(max_tokens=40, adapter=adapter, sampling=Sampling(seed=n)) for n in range(2)]
    undisturbed, events = [await bench.start(each)[0] for each in choices], ([], [])
    runs = [bench.gateway.run(each, ticket, into.append) for each, into in zip(choices, events, strict=True)]
    running = asyncio.gather(*runs)
    await until(lambda: all(events))
    await asyncio.gather(first_token_s(bench), first_token_s(bench), running)
    assert [[token for event in each for token in event.token_ids] for each in events] == undisturbed
    assert bench.resumes("preempted") == 2


@pytest.fixture
def adapter(tmp_path):
    def named(name):
        folder = write_adapter(tmp_path / name, name)
        return Adapter(name, read_adapter(folder).digest(), str(folder))

    return named


@pytest.mark.parametrize(("gateway", "slots"), [(0, 8), (1, 8), (1, 3)])
async def test_it_takes_the_slot_of_an_adapter_that_only_lower_priorities_use(gateway, slots, adapter):
    bench = await Bench(SHARES, gateways=2, slots=slots, lora=True, max_loras=2).add("a")
    peers, lower = adapter("peers"), adapter("lower")
    running = [("urgent", peers), ("plain", lower), ("low", lower)]
    streams = [bench.start(make_request([1], LONG, key, adapter=its))[1] for key, its in running]
    await until(lambda: all(streams))
    await bench.pass_time(0.25)
    _, ids = urgent = bench.start(make_request([2], 5, "urgent", adapter=adapter("own")), gateway)
    await until(lambda: ids)  # with no tick
    await urgent[0]
    assert bench.resumes("preempted") == 2
    before = [len(ids) for ids in streams]
    await until(lambda: all(len(ids) > had for ids, had in zip(streams, before, strict=True)))


@pytest.mark.parametrize("gateway", [0, 1])
async def test_it_joins_an_adapter_that_is_giving_its_slot_to_a_lower_priority(gateway, adapter):
    bench, running = await Bench(SHARES, gateways=2, lora=True, max_loras=1).add("a"), adapter("running")
    _, ids = bench.start(make_request([1], LONG, "plain", adapter=running))
    await until(lambda: ids)
    bench.start(make_request([2], 5, "plain", adapter=adapter("waiting")))
    for _ in range(3):
        await bench.pass_time(0.25)
        await asyncio.sleep(0.002)
    _, ids = bench.start(make_request([3], 5, "urgent", adapter=running), gateway)
    await asyncio.wait_for(until(lambda: ids), 5)  # with no tick, and long before the other reply ends


async def test_a_burst_displaces_one_stream_each_and_the_lowest_priority_first():
    bench = await Bench(SHARES, slots=4).add("a")
    streams = [bench.start(make_request([1], LONG, key))[1] for key in ("low", "low", "plain", "plain")]
    await until(lambda: all(streams))
    urgent = [bench.start(make_request([2], LONG, "urgent"))[1] for _ in range(2)]
    await until(lambda: all(urgent))
    before = [len(ids) for ids in streams]
    await until(lambda: len(urgent[0]) > 20)
    assert [len(ids) > had for ids, had in zip(streams, before, strict=True)] == [False, False, True, True]
    assert bench.resumes("preempted") == 2


async def test_it_takes_kv_cache_that_a_reply_has_grown_into():
    bench = await Bench(SHARES, kv_tokens=1000, slots=8).add("a")
    streams = [bench.start(make_request([n], 480, "plain"))[1] for n in range(2)]
    await until(lambda: len(streams[1]) > 300)
    await bench.pass_time(0.25)
    await first_token_s(bench, prompt=[5] * 500)
    assert bench.resumes("preempted") == 1 and len(streams[0]) < 480


async def test_nothing_is_displaced_in_vain_or_by_its_equal():
    bench = await Bench(SHARES, kv_tokens=2000, slots=2).add("a")
    streams = [
        bench.start(make_request([1] * size, 400, key))[1] for size, key in ((1200, "urgent"), (5, "low"))
    ]
    await until(lambda: all(streams))
    _, large = bench.start(make_request([2] * 1200, 5, "urgent"))
    await until(lambda: len(streams[1]) > 50)
    assert not large and not bench.resumes("preempted")


async def test_a_stream_is_displaced_a_bounded_number_of_times():
    bench = await Bench(SHARES, slots=1).add("a")
    task, ids = bench.start(make_request([1], 300, "plain"))
    for _ in range(MOST_PREEMPTIONS + 1):
        had = len(ids)
        await until(lambda had=had: len(ids) > had + 1)
        await collect(bench.gateway.generate(make_request(max_tokens=2, key="urgent")))
    assert bench.resumes("preempted") == MOST_PREEMPTIONS and len(await task) == 300


async def test_a_displaced_stream_outlasts_the_queues_time_out():
    bench = await Bench({**SHARES, "limits": {"queue_wait_s": 1}}, slots=1).add("a")
    task, ids = bench.start(make_request([1], 50, "plain"))
    await until(lambda: ids)
    urgent, urgent_ids = bench.start(make_request([2], LONG, "urgent"))
    await until(lambda: urgent_ids)
    await bench.pass_time(4)
    urgent.cancel()
    assert len(await task) == 50


async def test_a_reply_that_the_engine_could_not_continue_is_left_alone():
    class Unresumable(SimulatedEngine):
        def can_resume(self, work):
            return False

    bench = await Bench(SHARES, slots=1).add("a", engine_class=Unresumable)
    _, ids = bench.start(make_request([1], 50, "plain"))
    await until(lambda: ids)
    await first_token_s(bench)
    assert len(ids) == 50 and not bench.resumes("preempted")
