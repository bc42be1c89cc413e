import asyncio
from collections import Counter
from typing import get_args

import pytest

from serve_app.config.live import LiveSettings
from serve_app.core.errors import InvalidRequest, QueueFull, QueueTimeout, RateLimited
from tests.support.fleet import Bench, collect, make_request
from tests.support.local import until

LONG = 3000


async def test_the_backlog_waits_in_the_gateway_and_a_new_replica_takes_it():
    bench = await Bench(slots=4).add("a")
    for n in range(10):
        bench.start(make_request([n], LONG))
    await until(lambda: bench.running("a") == 4)
    assert bench.demand().queued == 6
    await bench.add("b")
    await until(lambda: bench.running("b") == 4)
    assert bench.demand().queued == 2


async def test_long_prompts_fill_the_kv_cache_and_short_chats_do_not():
    bench = await Bench(kv_tokens=14_000, prefill_tokens=8192).add("a")
    long = [bench.start(make_request([n] * 3500, 500)) for n in range(6)]
    await until(lambda: all(ids for _, ids in long[:3]))
    assert (bench.running("a"), bench.demand().queued) == (3, 3)
    for task, _ in long:
        task.cancel()
    chats = [bench.start(make_request([n] * 40, 4056)) for n in range(16)]
    await until(lambda: all(ids for _, ids in chats))
    assert bench.running("a") == 16


async def test_a_prompt_as_large_as_the_cache_still_runs():
    bench = await Bench(kv_tokens=1000).add("a")
    assert len(await collect(bench.gateway.generate(make_request([1] * 990, 10)))) == 10


async def test_a_client_that_leaves_frees_its_place_and_its_slot():
    bench = await Bench(slots=1).add("a")
    (running, ids), (queued, _) = bench.start(make_request(max_tokens=LONG)), bench.start(make_request())
    await until(lambda: ids)
    queued.cancel()
    running.cancel()
    await until(lambda: bench.running("a") == 0)
    demand = bench.demand()
    assert (demand.queued, demand.running, demand.kv_tokens) == (0, 0, 0)


async def test_a_slow_reader_holds_up_nobody_and_loses_nothing():
    bench, request = await Bench(slots=1).add("a"), make_request(max_tokens=30)
    slow = bench.gateway.generate(request)
    first = await anext(slow)
    assert len(await collect(bench.gateway.generate(make_request()))) == 20
    assert first.token_ids + await collect(slow) == await bench.undisturbed(request)


async def test_a_full_queue_refuses_the_flooder_and_not_the_newcomer():
    bench = Bench({"limits": {"queue_requests": 5}})
    flood = [bench.start(make_request(key="flood"))[0] for _ in range(5)]
    await until(lambda: bench.demand().queued == 5)
    with pytest.raises(QueueFull, match="limit is 5"):
        await collect(bench.gateway.generate(make_request(key="flood")))
    polite, _ = bench.start(make_request(key="polite"))
    with pytest.raises(QueueFull):
        await flood[-1]
    await bench.add("a")
    assert len(await polite) == 20


async def test_waiting_is_bounded_but_a_start_up_is_waited_for():
    bench = Bench({"limits": {"queue_wait_s": 5}}, slots=1)
    (_, ids), (second, _) = bench.start(make_request(max_tokens=LONG)), bench.start(make_request())
    await bench.pass_time(30)
    await bench.add("a")
    await bench.pass_time(4)
    await until(lambda: ids)
    assert not second.done()
    await bench.pass_time(2)
    with pytest.raises(QueueTimeout, match="queue_wait_s"):
        await second


async def test_another_key_takes_the_next_free_slot_from_a_flood():
    bench = await Bench(slots=2).add("a")
    flood = [bench.start(make_request([n % 200], LONG, "flood")) for n in range(500)]
    await until(lambda: flood[1][1])
    _, polite = bench.start(make_request(max_tokens=LONG, key="polite"))
    await until(lambda: bench.demand().queued == 499)
    flood[0][0].cancel()
    await until(lambda: polite)
    assert not any(ids for _, ids in flood[2:])


async def served(bench, clients, total):
    """Tokens by key when `total` have been served, from clients that keep the queue full."""
    replies = [(key, bench.start(make_request([1], size, key), gateway)[1]) for key, size, gateway in clients]
    await until(lambda: sum(len(ids) for _, ids in replies) >= total)
    tokens = Counter()
    for key, ids in replies:
        tokens[key] += len(ids) + bool(ids)
    return tokens


async def test_busy_keys_get_tokens_in_proportion_to_their_weights():
    bench = await Bench({"shares": {"gold": {"weight": 3}}}, step_ms=0.2, slots=8).add("a")
    tokens = await served(bench, [("gold", 10, 0)] * 400 + [("plain", 25, 0)] * 200, 4000)
    assert tokens["gold"] / tokens["plain"] == pytest.approx(3, rel=0.1)


async def test_a_higher_priority_goes_first():
    bench = Bench({"shares": {"urgent": {"priority": 1}}}, slots=1)
    _, plain = bench.start(make_request(key="plain"))
    urgent = [bench.start(make_request(key="urgent"))[1] for _ in range(3)]
    await until(lambda: bench.demand().queued == 4)
    await bench.add("a")
    await until(lambda: urgent[-1])
    assert not plain


async def test_neither_of_two_gateways_starves():
    bench = await Bench(gateways=2, step_ms=0.2, slots=3).add("a")
    tokens = await served(bench, [("near", 10, 0)] * 150 + [("far", 10, 1)] * 150, 1000)
    assert min(tokens.values()) > 0.25 * tokens.total()


async def test_a_gateway_saves_up_capacity_on_one_replica_for_a_long_prompt():
    bench = await Bench(gateways=2, kv_tokens=4000, prefill_tokens=4096).add(*"abcd")
    bench.share_fleet()
    others = [bench.start(make_request([n] * 2000, 2000), 1)[1] for n in range(4)]
    await until(lambda: all(others))
    bench.start(make_request([9] * 3000, 10))
    for _ in range(12):
        await bench.pass_time(1)
        await until(lambda: bench.demand().queued == 1)
    await bench.pass_time(0.25)
    frees = [each.free for each in bench.pool(1).dispatcher.offered.values()]
    assert sorted(free.running for free in frees) == [1, 1, 1, 2]


async def test_a_refused_request_keeps_its_place_and_gains_none():
    bench = await Bench({"shares": {"urgent": {"priority": 1}}}, gateways=2, slots=1).add("a")
    bench.share_fleet()
    flood = [bench.start(make_request([n], LONG, "flood")) for n in range(4)]
    await until(lambda: flood[0][1])
    await bench.pass_time(2)
    await until(lambda: bench.demand().queued == 3)
    urgent = bench.start(make_request([9], LONG, "urgent"))
    await until(lambda: bench.demand().queued == 4)
    order = [flood[0], urgent, *flood[1:]]
    for place, (task, _) in enumerate(order[:-1], 1):
        task.cancel()
        await until(lambda place=place: any(ids for _, ids in order[place:]))
        assert order[place][1]


async def test_a_key_over_its_tokens_a_minute_is_told_when_to_return():
    bench = await Bench({"shares": {"k": {"tokens_per_minute": 60}}}).add("a")
    await collect(bench.gateway.generate(make_request([1] * 60, 10, "k")))
    with pytest.raises(RateLimited, match="tokens_per_minute") as refusal:
        await collect(bench.gateway.generate(make_request(key="k")))
    await bench.pass_time(refusal.value.retry_after_s)
    assert await collect(bench.gateway.generate(make_request(key="k")))


async def test_a_conversation_returns_to_the_replica_that_holds_it():
    bench = await Bench().add("a", "b", "c")
    histories = [[n] * 300 for n in range(6)]
    for _ in range(3):
        replies = await asyncio.gather(*(bench.start(make_request(history))[0] for history in histories))
        histories = [[*history, *reply, 7] for history, reply in zip(histories, replies, strict=True)][::-1]
    hits = [engine.stats().prefix_hit_tokens for engine in bench.engines.values()]
    assert min(hits) >= 2 * 2 * 300


async def test_one_hot_prompt_does_not_overload_a_replica():
    bench = await Bench().add("a", "b")
    await collect(bench.gateway.generate(make_request([9] * 300)))
    replies = [bench.start(make_request([9] * 300 + [n], LONG))[1] for n in range(16)]
    await until(lambda: all(replies))
    assert abs(bench.running("a") - bench.running("b")) <= 5


async def test_a_shared_prefix_counts_once_whether_cached_running_or_queued():
    bench, prefix = await Bench(kv_tokens=16_000, slots=4, step_ms=5).add("a"), [9] * 12_032
    await collect(bench.gateway.generate(make_request(prefix, 1)))
    replies = [bench.start(make_request([*prefix, n], LONG))[1] for n in range(4)]
    await until(lambda: all(replies))
    assert 12_032 < bench.demand().kv_tokens < 14_000
    for n in range(3):
        bench.start(make_request([8] * 6400 + [n], LONG))
    await until(lambda: bench.demand().queued == 3)
    assert 12_032 + 6400 < bench.demand().kv_tokens < 22_000


async def test_a_cached_prompt_that_does_not_fit_waits_in_the_gateway():
    bench = await Bench(kv_tokens=10_000, step_ms=5).add("a")
    await collect(bench.gateway.generate(make_request([9] * 4900, 1)))
    _, ids = bench.start(make_request([8] * 4900, LONG))
    await until(lambda: ids)
    bench.start(make_request([9] * 4900, LONG))
    await bench.pass_time(1)
    assert (bench.demand().queued, bench.running("a")) == (1, 1)


async def test_the_queue_is_bounded_in_tokens_and_the_largest_share_gives_way():
    bench = Bench({"limits": {"queue_tokens": 1000}})
    flood = [bench.start(make_request([1] * 240, key="flood"))[0] for _ in range(4)]
    await until(lambda: bench.demand().queued == 4)
    with pytest.raises(QueueFull, match=r"960 prompt tokens.*240 more.*1000 \(queue_tokens\)"):
        await collect(bench.gateway.generate(make_request([1] * 240, key="flood")))
    polite, _ = bench.start(make_request([2] * 300, key="polite"))
    for task in flood[2:]:
        with pytest.raises(QueueFull):
            await task
    await bench.add("a")
    await asyncio.gather(polite, *flood[:2])
    assert await collect(bench.gateway.generate(make_request([3] * 2000)))


@pytest.mark.parametrize("rule", get_args(LiveSettings.model_fields["routing"].annotation))
async def test_every_routing_rule_uses_the_whole_fleet(rule):
    bench = await Bench({"routing": rule}).add("a", "b")
    replies = [bench.start(make_request([n], LONG))[1] for n in range(8)]
    await until(lambda: all(replies))
    assert bench.running("a") == bench.running("b") == 4


@pytest.mark.parametrize(("prompt", "complaint"), [([9999], "vocabulary"), ([1] * 200, "context")])
async def test_the_simulated_engine_refuses_what_a_real_one_would(prompt, complaint):
    bench = await Bench(context_tokens=100).add("a")
    with pytest.raises(InvalidRequest, match=complaint):
        await collect(bench.gateway.generate(make_request(prompt)))
