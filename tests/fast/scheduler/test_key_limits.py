import asyncio

import pytest

from serve_app.controller.controller import Controller
from serve_app.core.errors import RateLimited
from serve_app.protocol.heartbeats import Summary
from tests.support.fleet import Bench, collect, make_request
from tests.support.local import until


async def limited(gateways=1, **share):
    bench = Bench({"shares": {"k": share}}, gateways=gateways, step_ms=0, controller=Controller(), slots=64)
    return await bench.add("a")


async def burst(bench, requests, gateways):
    """The requests that were served, of those sent at once."""
    tasks = [bench.start(request, gateways[n % len(gateways)])[0] for n, request in enumerate(requests)]
    replies = await asyncio.gather(*tasks, return_exceptions=True)
    assert all(isinstance(reply, list | RateLimited) for reply in replies)
    return [reply for reply in replies if isinstance(reply, list)]


@pytest.mark.parametrize("gateways", [[0], [0, 1, 2]])
@pytest.mark.parametrize(("max_tokens", "served"), [(90, 10), (690, 2), (790, 1), (2000, 1)])
async def test_a_burst_gets_half_as_much_again_at_most_or_one_request(gateways, max_tokens, served):
    bench = await limited(3, tokens_per_minute=1000)
    requests = [make_request([1] * 10, max_tokens, "k") for _ in range(30)]
    assert len(await burst(bench, requests, gateways)) == served
    assert await burst(bench, requests, gateways) == []


async def test_a_reply_that_ends_early_gives_back_what_it_reserved():
    bench = await limited(tokens_per_minute=1000)
    for _ in range(3):
        events = bench.gateway.generate(make_request([1] * 10, 50_000, "k"))
        await anext(events)
        assert bench.gateway.quota("k").tokens.remaining == 0
        await events.aclose()
    await until(lambda: 900 < bench.gateway.quota("k").tokens.remaining <= 967)


@pytest.mark.parametrize("gateways", [[0], [0, 1, 2]])
@pytest.mark.parametrize("limit", ["requests_per_minute", "max_concurrent_requests"])
async def test_a_key_gets_its_limit_and_no_more_however_its_traffic_is_spread(gateways, limit):
    bench = await limited(3, **{limit: 4})
    assert len(await burst(bench, [make_request(key="k") for _ in range(12)], gateways)) == 4


async def test_a_refusal_and_the_quota_say_when_to_return():
    bench = await limited(2, requests_per_minute=2)
    assert (bench.gateway.quota("other").requests, bench.gateway.quota("k").tokens) == (None, None)
    await burst(bench, [make_request(key="k") for _ in range(2)], [1])
    with pytest.raises(RateLimited, match="requests_per_minute") as refusal:
        await collect(bench.gateway.generate(make_request(key="k")))
    assert bench.gateway.quota("k").requests == (2, 0, 60)
    await bench.pass_time(refusal.value.retry_after_s)
    assert bench.gateway.quota("k").requests.remaining == 1
    assert await collect(bench.gateway.generate(make_request(key="k")))


async def test_the_requests_of_a_gateway_that_died_stop_counting():
    bench = await limited(2, max_concurrent_requests=1)
    bench.start(make_request(max_tokens=50_000, key="k"), 1)
    await until(lambda: bench.running("a"))
    assert await burst(bench, [make_request(key="k")], [0]) == []
    bench.gateways.pop()
    await bench.pass_time(4)
    assert await burst(bench, [make_request(key="k")], [0])


async def test_without_a_controller_each_gateway_allows_its_part_and_settles_later():
    bench = await limited(2, max_concurrent_requests=4)
    long = [bench.start(make_request(max_tokens=50_000, key="k"))[0] for _ in range(4)]
    await until(lambda: bench.running("a") == 4)
    controller, bench.controller = bench.controller, None
    bench.gateway.take_summary(Summary(gateway_pids=[1, 2]))
    for task in long:
        task.cancel()
    assert len(await burst(bench, [make_request(key="k") for _ in range(6)], [0])) == 2
    bench.controller = controller
    await bench.pass_time(6)
    assert len(await burst(bench, [make_request(key="k") for _ in range(6)], [1])) == 4
