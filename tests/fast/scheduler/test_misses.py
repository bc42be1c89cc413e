"""Which requests that get no first token count against the target."""

import asyncio
from contextlib import suppress

import pytest

from serve_app.core.errors import InvalidRequest, QueueFull, QueueTimeout, RateLimited
from serve_app.gateway.scheduler.stats import MOST_REFUSALS
from tests.support.fleet import Bench, make_request


def timed_and_missed(bench):
    return bench.demand().timed, bench.demand().missed


async def waiting(bench, count, **more):
    tasks = [bench.start(make_request(**more))[0] for _ in range(count)]
    await bench.pass_time(1)
    return tasks


async def test_each_way_that_a_full_queue_refuses_is_one_miss():
    bench = Bench({"limits": {"queue_requests": 3}})
    *_, newest = await waiting(bench, 3, key="flood")

    with pytest.raises(QueueFull):
        bench.gateway.check_queue("sim", "flood")
    assert timed_and_missed(bench) == (1, 1)
    with pytest.raises(QueueFull):
        await bench.start(make_request(key="flood"))[0]
    assert timed_and_missed(bench) == (2, 2)
    await bench.pass_time(4)  # it is late by now too, and must not count twice
    bench.start(make_request(key="polite"))
    with pytest.raises(QueueFull):
        await newest
    assert timed_and_missed(bench) == (3, 3)


async def test_one_key_that_retries_without_a_pause_cannot_spend_days_of_the_budget():
    bench = Bench({"limits": {"queue_requests": 1}})

    async def retry(times):
        (task,) = await waiting(bench, 1, key="flood")
        for _ in range(times):
            with suppress(QueueFull):
                bench.gateway.check_queue("sim", "flood")
        task.cancel()
        await asyncio.wait([task])
        return bench.demand().missed

    assert await retry(MOST_REFUSALS + 10) == MOST_REFUSALS
    assert await retry(10) == MOST_REFUSALS + 1


@pytest.mark.parametrize("limit_s", [1, 5])
async def test_a_time_out_is_one_miss_even_if_it_comes_before_the_target(limit_s):
    bench = Bench({"limits": {"startup_wait_s": limit_s}})
    (task,) = await waiting(bench, 1)
    await bench.pass_time(limit_s)

    with pytest.raises(QueueTimeout):
        await task
    assert timed_and_missed(bench) == (1, 1)


async def test_a_request_that_gives_up_is_a_miss_only_if_it_was_late():
    bench = Bench()
    for waits_s in (1, 4):
        task, _ = bench.start(make_request())
        await bench.pass_time(waits_s)
        task.cancel()
        await asyncio.wait([task])

    assert timed_and_missed(bench) == (1, 1)


async def test_refused_batches_a_keys_own_limit_and_bad_input_are_no_misses():
    bench = Bench({"limits": {"queue_requests": 1}, "shares": {"default": {"max_concurrent_requests": 1}}})
    await waiting(bench, 1, urgency="preemptible")
    (too_long,) = await waiting(bench, 1, prompt=range(200_000))

    with pytest.raises(QueueFull):
        await bench.start(make_request(urgency="preemptible"))[0]
    with pytest.raises(RateLimited):
        await bench.start(make_request())[0]
    await bench.pass_time(4)
    await bench.add("a")
    with pytest.raises(InvalidRequest):
        await too_long
    assert timed_and_missed(bench) == (0, 0)
