"""What must hold when there are many replicas, gateways and keys."""

from collections import Counter
from random import Random

import pytest

from serve_app.core.errors import QueueFull
from serve_app.policy.capacity import HEADROOM_TOKENS, LEAST_HEADROOM_TOKENS
from serve_app.policy.fair_queue import FairQueue
from tests.support.fleet import Bench, collect, make_request, ticket_for
from tests.support.local import until

LONG = 3000


async def test_a_conversation_finds_its_replica_through_another_gateway():
    bench = await Bench(gateways=2).add(*"abcdef")
    for number in range(4):
        await collect(bench.gateways[0].generate(make_request([number] * 300, 1)))
    await bench.pass_time(0.25)
    for number in range(4):
        await collect(bench.gateways[1].generate(make_request([number] * 300 + [9], 1)))
    assert sum(engine.stats().prefix_hit_tokens for engine in bench.engines.values()) >= 4 * 256


@pytest.mark.parametrize(("max_tokens", "kept"), [(LONG, LEAST_HEADROOM_TOKENS), (200, 0)])
async def test_a_reply_uses_up_its_headroom(max_tokens, kept):
    bench = await Bench().add("a")
    _, ids = bench.start(make_request(max_tokens=max_tokens))
    await until(lambda: len(ids) > (HEADROOM_TOKENS if kept else 140))
    bench.runners["a"].beat(0)
    stats = bench.engines["a"].stats()
    headroom_tokens = bench.demand().kv_tokens - stats.kv_used_tokens
    assert headroom_tokens == pytest.approx(kept or max_tokens - stats.steps, abs=2)


async def test_freed_capacity_is_not_told_to_every_gateway_before_the_heartbeat():
    bench, heard = await Bench().add("a"), Counter()
    for number in range(1, 41):
        bench.runners["a"].connect(str(number), lambda _, number=number: heard.update([number]))
    heard.clear()
    await collect(bench.gateway.generate(make_request()))
    assert 0 < heard.total() <= 6
    await bench.pass_time(0.25)
    assert len(heard) == 40


async def test_a_replica_that_is_forgotten_leaves_nothing_in_the_index():
    bench = await Bench().add("a")
    await collect(bench.gateway.generate(make_request([1] * 300, 1)))
    directory = bench.pool().dispatcher.directory
    assert directory.prefixes.holders
    bench.kill("a")
    await bench.pass_time(80)
    assert not directory.prefixes.holders and not directory.placements


@pytest.mark.parametrize("seed", range(3))
def test_the_fair_queue_gives_what_a_scan_of_every_key_would(seed):
    random, queue, lane_of = Random(seed), FairQueue(), {}

    def urgency(lane):
        return -lane.priority, lane.served + lane.promised_tokens / lane.weight, len(lane.waiting)

    for item in range(500):
        key = random.randrange(20)
        lane = queue.lane(str(key), 1 + key % 3, key % 2 + (item > 250 and key < 4))
        busy, step = set(lane_of.values()), random.random()
        if step < 0.4:
            rivals = [each.served for each in busy if each.priority == lane.priority]
            is_new = not lane.waiting and not lane.promised_tokens
            queue.push(item, lane)
            lane_of[item] = lane
            assert not (is_new and rivals) or lane.served == min(rivals)
        elif step < 0.7 and lane_of:
            queue.remove(head := queue.head())
            lane_of.pop(head).promised_tokens += 50
        elif step < 0.9:
            lane.charge(random.randrange(100))
        else:
            queue.release(lane, lane.promised_tokens)
        if busy := set(lane_of.values()):
            assert urgency(lane_of[queue.head()]) == min(map(urgency, busy))
            most = max((len(each.waiting) for each in busy if each.priority <= lane.priority), default=0)
            displaced = queue.displaced_by(lane)
            assert (displaced is not None) == (most > len(lane.waiting) + 1)
            assert displaced is None or len(lane_of[displaced].waiting) == most


@pytest.mark.parametrize(("holders", "waits_on_replica"), [("a", True), ("ab", False)])
async def test_a_prompt_joins_pending_prefill_only_for_a_prefix_that_is_rare(holders, waits_on_replica):
    bench, prefix = await Bench(prefill_tokens=64).add("a", "b"), [9] * 512
    for name in holders:
        bench.list({name})
        await collect(bench.gateway.generate(make_request(prefix, 1)))
    bench.list({"a", "b"})
    bench.pause()
    dispatcher, share = bench.pool().dispatcher, bench.gateway.live().share_of("")

    def submit(request):
        return dispatcher.submit(request, ticket_for(request), share)

    cold = [submit(make_request([number] * 300)) for number in range(3)]
    assert [request.state for request in cold] == ["sent", "sent", "queued"]
    dispatcher.withdraw(cold[2])
    warm = submit(make_request([*prefix, 1]))
    assert (warm.state, warm.replica_id) == (("sent", "a") if waits_on_replica else ("queued", ""))


async def test_a_full_queue_is_known_before_there_is_a_prompt():
    bench = Bench({"limits": {"queue_requests": 3}})
    bench.gateway.check_queue("sim", "flood")
    for _ in range(3):
        bench.start(make_request(key="flood"))
    await until(lambda: bench.demand().queued == 3)
    with pytest.raises(QueueFull, match="limit is 3"):
        bench.gateway.check_queue("sim", "flood")
    bench.gateway.check_queue("sim", "polite")
    assert bench.demand().queued == 3


async def test_a_stream_does_not_wait_out_a_second_frozen_replica():
    bench = await Bench().add("a")
    _, ids = bench.start(make_request(max_tokens=LONG))
    await until(lambda: ids)
    await bench.add("b", "c")
    bench.muted.add("a")
    await bench.pass_time(3.5)
    bench.list({"a", "b"})
    bench.muted.add("b")
    await bench.pass_time(0.5)
    assert bench.pool().dispatcher.placements["b"].unanswered == 1
    bench.list({"a", "b", "c"})
    await bench.pass_time(1)
    before = len(ids)
    await until(lambda: len(ids) > before)
