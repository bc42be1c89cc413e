from serve_app.core.trail import Trail
from tests.support.fleet import Bench, make_request
from tests.support.local import until


async def test_the_trail_has_the_wait_and_every_attempt():
    bench, trail = Bench(), Trail()
    task, ids = bench.start(make_request(max_tokens=40, trail=trail))
    await until(lambda: bench.demand().queued)
    await bench.pass_time(2)
    await bench.add("a")
    await until(lambda: ids)
    bench.kill("a")
    await bench.add("b")
    await task

    assert (trail.queue_s, trail.migrations) == (2, 1)
    assert [(each.replica_id, each.outcome) for each in trail.attempts] == [("a", "died"), ("b", "finished")]
    assert all(0 < each.start_s <= each.end_s for each in trail.attempts)


async def test_only_the_same_salt_finds_a_prompt_in_the_cache():
    bench, cached = await Bench().add("a"), []
    for salt in (None, None, "one", "one", "two"):
        request = make_request([7] * 100, 3, cache_salt=salt)
        cached.append(sum([event.cached_tokens async for event in bench.gateway.generate(request)]))
    assert cached == [0, 96, 0, 96, 0]
