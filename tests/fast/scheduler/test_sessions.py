import asyncio
import inspect
import json
import math
from itertools import count
from random import Random

import pytest

from load.bench.adapter_files import write_adapter
from load.bench.session_trace import Agents, session_trace
from load.bench.trace_engine import Gpu
from load.bench.virtual_cluster import VirtualCluster, now_s
from load.bench.virtual_time import VirtualLoop
from load.client import LoadError
from load.sessions import Session, Turn
from serve_app.config.live import LiveSettings
from serve_app.core.adapters import Adapter
from serve_app.core.engine import Capacity
from serve_app.core.request import Request
from serve_app.core.status import ReplicaStatus
from serve_app.models.adapter_files import read_adapter
from serve_app.policy import session_traffic as policy
from serve_app.policy.sessions import Sessions, tip_of
from tests.support.fleet import Bench, make_request
from tests.support.local import until

TOKENS = 4096


def on_a_virtual_clock(test):
    def run(**arguments):
        with asyncio.Runner(loop_factory=VirtualLoop) as runner:
            runner.run(test(**arguments))

    run.__signature__ = inspect.signature(test)
    return run


def fleet(held=4, replicas=1, gateways=1, tokens=TOKENS, **live):
    """A miss takes 1 s, a reply half of that, and a cache holds so many sessions."""
    gpu = Gpu(Capacity(64, int((held + 0.5) * tokens), tokens // 4, prefix_cache=True), tokens)
    live = LiveSettings(**{"limits": {"queue_wait_s": 40}, **live})
    cluster = VirtualCluster(live, gpu, replicas, gateways)
    return cluster, Agents(cluster, replicas * gpu.capacity.kv_tokens)


async def play(agents, keys, duration_s=30, tokens=TOKENS, pause_s=0):
    endless = Session([Turn(pause_s, tokens + 1, 25, [(0, tokens // 64)])] * 1000)
    await agents.play([endless], keys, pause_s, 20, duration_s)
    return agents.outcome(duration_s)


def turns_of(agents, key):
    return sum(each.key_name == key for each in agents.served)


@pytest.mark.parametrize(("gateways", "tokens"), [(1, 1024), (2, TOKENS)])
@on_a_virtual_clock
async def test_sessions_that_outgrow_the_cache_take_bounded_turns(gateways, tokens, monkeypatch):
    keys, (_, agents) = [f"user-{n}" for n in range(8)], fleet(gateways=gateways, tokens=tokens)
    ours = await play(agents, keys, 40, tokens)
    monkeypatch.setattr(policy, "FOLLOW_UP_SHARE", 2)
    theirs = await play(fleet(gateways=gateways, tokens=tokens)[1], keys, 15, tokens)
    assert ours.turns_per_s > 3 * theirs.turns_per_s
    assert ours.longest_wait_s < 40 and not ours.refused
    assert all(turns_of(agents, key) for key in keys)


@on_a_virtual_clock
async def test_sessions_that_fit_stay_on_their_replicas():
    outcome = await play(fleet(held=3, replicas=2, gateways=2)[1], ["a"] * 6, 5)
    assert outcome.hit_percent > 99.9 and outcome.longest_wait_s < 0.2


@pytest.mark.parametrize("shares", [{}, {"few": {"priority": 1}, "default": {}}])
@on_a_virtual_clock
async def test_a_key_with_many_sessions_does_not_keep_out_one_with_few(shares):
    _, agents = fleet(shares=shares)
    await play(agents, ["many"] * 9 + ["few"])
    assert turns_of(agents, "few") > 0.15 * len(agents.served)
    assert turns_of(agents, "many") > 0.5 * len(agents.served)


@on_a_virtual_clock
async def test_short_requests_pass_parked_sessions_and_the_autoscaler_sees_those():
    cluster, agents = fleet()
    playing = asyncio.create_task(play(agents, ["a"] * 8, 10))
    await asyncio.sleep(20)
    demand = cluster.gateways[0].heartbeat().models["sim"].demand
    assert demand.queued >= 3 and demand.kv_tokens >= 7 * TOKENS and demand.oldest_wait_s > 3
    for number in range(10):
        wait_s, _ = await cluster.ask(Request(model="sim", prompt_ids=[number] * 200, max_tokens=10), "a")
        assert wait_s < 2  # the miss that may be under way
    assert await ask(cluster, 77, key="with no room") < 3
    await playing


@on_a_virtual_clock
async def test_parking_does_not_fill_the_queue():
    outcome = await play(fleet(limits={"queue_requests": 8})[1], ["a"] * 8, 10)
    assert not outcome.refused


async def ask(cluster, text, tokens=TOKENS + 1, reply_tokens=25, key="a"):
    """The time to its first token."""
    ids = list(range(text * 10**6, text * 10**6 + tokens))  # the engine knows a block by its last id
    return (await cluster.ask(Request(model="sim", prompt_ids=ids, max_tokens=reply_tokens), key))[0]


@pytest.mark.parametrize("shares", [{}, {"few": {"priority": 1}, "default": {}}])
@on_a_virtual_clock
async def test_a_key_with_no_room_takes_it_at_once_though_sessions_rotate_at_every_tick(shares):
    gpu = Gpu(Capacity(64, 12 * 1024, 4096, prefix_cache=True), 50_000)
    cluster = VirtualCluster(LiveSettings(shares=shares), gpu, 1, 1)

    async def agent(text):
        while now_s() < end_s:
            await ask(cluster, text, 1025, key="many")

    end_s = now_s() + 8
    playing = asyncio.gather(*map(agent, range(30)))
    await asyncio.sleep(6)
    assert len(cluster.gateways[0]._pools["sim"].dispatcher.backlog.live.parked[""]) > 10
    assert max(await asyncio.gather(*(ask(cluster, text, 1025, key="few") for text in range(70, 74)))) < 0.7
    await playing


@on_a_virtual_clock
async def test_a_first_turn_passes_a_slow_line_unless_it_is_one_of_many_or_has_a_lower_priority():
    cluster, agents = fleet(held=8, tokens=1024, shares={"a": {"priority": 1}, "default": {}})
    playing = asyncio.create_task(play(agents, ["a"] * 20, 125, 1024, pause_s=1.5))
    await asyncio.sleep(120)
    line = cluster.gateways[0]._pools["sim"].dispatcher.backlog.live.parked
    lower = asyncio.create_task(ask(cluster, 70, 1025, key="lower"))
    assert line[""] and await ask(cluster, 71, 1025) < 2.2  # its own miss, and one that may be under way
    assert not lower.done()
    flood = asyncio.gather(*(ask(cluster, text, 1025) for text in range(80, 104)))
    await asyncio.sleep(16)
    assert sum(each.work.prompt_ids[0] // 10**6 in range(80, 104) for each in line[""]) >= 6
    await asyncio.gather(playing, lower, flood)


async def longest_wait_of_chats(cache_tokens, per_s, duration_s, pause_s, reply_tokens):
    """They start at random, whatever the load, and end after two or three turns."""
    gpu = Gpu(Capacity(256, cache_tokens, 2048, prefix_cache=True), 40_000)
    cluster, chance, waits = VirtualCluster(LiveSettings(), gpu, 1, 1), Random(0), []

    async def chat(text, pauses):
        for turn, pause in enumerate(pauses):
            waits.append(await ask(cluster, text, 2000 + 300 * turn, reply_tokens))
            await asyncio.sleep(pause)

    end_s, texts = now_s() + duration_s, count()
    async with asyncio.TaskGroup() as chats:
        while now_s() < end_s:
            pauses = [chance.expovariate(1 / pause_s) for _ in range(chance.randint(2, 3))]
            chats.create_task(chat(next(texts), pauses))
            await asyncio.sleep(chance.expovariate(per_s))
    return max(waits)


@pytest.mark.parametrize(
    ("chats", "crowded"),
    [((10**7, 7, 15, 2, 20), False), ((10**7, 7, 15, 2, 20), True), ((30_000, 2, 40, 8, 150), False)],
    ids=["ample cache", "ample cache after a crowded time", "misses that there is time for"],
)
@on_a_virtual_clock
async def test_chats_do_not_wait_where_that_gains_nothing(chats, crowded, monkeypatch):
    if crowded:
        for name in ("CROWDED_FROM", "CROWDED_UNTIL", "GAIN_FROM", "GAIN_UNTIL"):
            monkeypatch.setattr(policy, name, 0)
    ours = await longest_wait_of_chats(*chats)
    monkeypatch.setattr(policy, "FOLLOW_UP_SHARE", 2)
    assert ours < await longest_wait_of_chats(*chats) + 0.3


@on_a_virtual_clock
async def test_nothing_waits_for_room_once_the_sessions_are_over():
    cluster, agents = fleet()
    await play(agents, ["a"] * 8, 1)
    await asyncio.sleep(61)
    documents = asyncio.gather(*(ask(cluster, text, reply_tokens=300) for text in range(6)))
    for _ in range(40):
        await asyncio.sleep(0.25)
        assert not cluster.gateways[0]._pools["sim"].dispatcher.backlog.live.parked
    await documents


@on_a_virtual_clock
async def test_the_choices_of_one_request_get_their_turn_together():
    cluster, agents = fleet(held=3.6)  # a fourth session leaves no room, even for what adds nothing
    playing = asyncio.create_task(play(agents, ["a"] * 6, 40))
    await asyncio.sleep(20)
    waits = await asyncio.gather(*(ask(cluster, 7) for _ in range(3)))
    assert max(waits) - min(waits) < 1
    await playing


@on_a_virtual_clock
async def test_a_turn_waits_no_longer_than_a_miss_takes_while_a_replica_is_idle():
    gpu = Gpu(Capacity(1, 10 * TOKENS, 1024, prefix_cache=True), TOKENS)
    cluster = VirtualCluster(LiveSettings(), gpu, 2, 1)
    await asyncio.sleep(0.1)
    for _ in range(3):
        await ask(cluster, 7)
    # Its first blocks draw this to the session's replica, whose only slot it then holds.
    rival = asyncio.create_task(ask(cluster, 7, 1024, 500))
    await asyncio.sleep(0.1)
    assert 1.5 < await ask(cluster, 7) < 2.6
    await rival


def traffic_after(turns, pause_s, cached_tokens):
    """A miss takes 1 s, and a fill 10 s."""
    traffic = policy.SessionTraffic()
    traffic.cache_tokens = 10 * TOKENS
    traffic.computed(TOKENS, 1)
    for number in range(300):
        if traffic.arrived(TOKENS, pause_s if number % turns else math.inf, 0):
            traffic.followed_up(TOKENS, cached_tokens(number))
        traffic.tick(0, some_wait=False)
    return traffic


@pytest.mark.parametrize(
    ("turns", "pause_s", "crowded"), [(30, 3, True), (3, 0, True), (3, 3, False), (30, 9.5, False)]
)
def test_sessions_wait_only_if_keeping_their_room_saves_more_than_it_costs(turns, pause_s, crowded):
    assert traffic_after(turns, pause_s, lambda _: 0).is_crowded == crowded


def test_a_few_losses_make_long_sessions_wait_and_that_lasts_until_none_does():
    traffic = traffic_after(30, 0, lambda number: TOKENS * bool(number % 8))
    for _ in range(1000):
        traffic.followed_up(TOKENS, TOKENS)
    traffic.tick(0, some_wait=True)
    assert traffic.is_crowded
    traffic.tick(0, some_wait=False)
    assert not traffic.is_crowded


@on_a_virtual_clock
async def test_a_new_session_is_tried_on_only_a_few_replicas(monkeypatch):
    cluster, _ = fleet(replicas=8)
    await asyncio.sleep(0.1)
    for _ in range(3):
        await ask(cluster, 7, reply_tokens=1)
    tried, room_after = set(), Sessions.room_after
    monkeypatch.setattr(Sessions, "room_after", lambda *call: tried.add(call[1]) or room_after(*call))
    await ask(cluster, 8, reply_tokens=1)
    assert 0 < len(tried) <= 6


def table(replica_ids="a", cache_tokens=20_000, window_tokens=0):
    sessions = Sessions(Random(0))
    for replica_id in replica_ids:
        sessions.add_replica(replica_id, Capacity(8, cache_tokens, 1024, True, window_tokens))
    return sessions


def resident(sessions, first_key, blocks=39, key_name="key", *, idle=False):
    """39 blocks are about 7,000 tokens."""
    sessions.started("a", keys := list(range(first_key, first_key + blocks)), key_name, keep_room=True)
    if idle:
        sessions.ended("a", tip_of(keys), 0)
    return keys


def test_a_stream_that_left_a_lost_replica_gives_up_its_room_when_it_ends():
    keys = resident(sessions := table("ab"), 1)
    sessions.started("b", keys, "key", keep_room=True)
    sessions.remove_replica("a")
    sessions.ended("b", tip_of(keys), 0)
    assert sessions.home(keys) == "b"
    sessions.expire(100)
    assert not sessions.held_tokens


def test_a_key_with_no_room_gets_one_of_two_sessions_rooms():
    sessions = table()
    for first in (1, 101):
        resident(sessions, first, key_name="many")
    assert [sessions.take_from_rival("few", 7000, lambda _: (0, 1)) for _ in range(2)] == [True, False]


def test_keys_share_the_room_by_tokens_and_not_by_sessions():
    sessions = table(cache_tokens=100_000)
    for first in range(1, 500, 100):
        resident(sessions, first, 20, "small")
    for first in (1000, 2000):
        resident(sessions, first, 150, "large")
    assert not sessions.take_from_rival("large", 36_000, lambda _: (0, 1))
    assert sessions.take_from_rival("small", 2000, lambda _: (0, 1))
    assert sessions.held_tokens["large"] < 40_000


def test_a_session_takes_no_more_room_than_a_sliding_window():
    sessions = table(window_tokens=2000)
    prompts = [resident(sessions, first, idle=True) for first in range(1, 800, 100)]
    assert all(map(sessions.home, prompts)) and sessions.room_after("a", range(1000, 1039)) > 0


async def test_a_link_that_breaks_after_a_silence_leaves_no_room_kept():
    bench = await Bench(gateways=2, kv_tokens=10_000, context_tokens=9000).add("a")
    for _ in range(3):
        await bench.start(make_request(range(200), 1))[0]
    task, ids = bench.start(make_request(range(200), 8000), gateway=1)
    await until(lambda: ids)
    await bench.pass_time(0.25)
    sessions = bench.pool().dispatcher.directory.sessions
    assert sessions.held_tokens
    bench.pool().lose("a", "frozen")
    bench.gateway.lose("a")  # and the news of that turn's end is lost with the link
    assert not sessions.held_tokens
    task.cancel()


async def test_new_sessions_go_where_their_adapter_is_loaded(tmp_path):
    adapter = Adapter(
        "own", read_adapter(folder := write_adapter(tmp_path / "own", "own")).digest(), str(folder)
    )
    bench = await Bench(lora=True, kv_tokens=10_000, context_tokens=9000).add("a", "b")
    for text in (1, 1, 1, 2):
        await bench.start(make_request([text] * 200, 1, adapter=adapter))[0]
    assert sum(bool(each.adapters.loaded) for each in bench.pool().dispatcher.placements.values()) == 1


async def test_a_cache_is_worth_what_it_has_lately_saved():
    bench, status = await Bench(prefill_tokens=64).add("a"), ReplicaStatus(id="a", state="running")
    worths = []
    for requests, pause_s in ((1, 0.25), (2, 0.25), (0, 300)):
        for _ in range(requests):
            await bench.start(make_request([1] * 200, 1))[0]
        await bench.pass_time(pause_s)
        bench.runners["a"].describe(status)
        worths.append(status.cache_worth)
    assert worths == [0, 6, 0]


def test_a_prefix_that_sessions_share_takes_room_once_and_leaves_with_the_last():
    sessions, common = table(), list(range(1, 40))
    first, second = [*common, 101, 102, 103], [*common, 201, 202, 203]
    empty = sessions.room_after("a", first)
    for keys in (first, second, first, second):
        sessions.started("a", keys, "key", keep_room=True)
        sessions.ended("a", tip_of(keys), 0)
    sessions.started("a", first, "key", keep_room=True)
    assert sessions.room_after("a", first) == empty - 4 * 256  # with half a block for the end of each
    assert sessions.home([*second, 204]) == "a"
    sessions.ended("a", tip_of(first), 0)
    sessions.expire(100)
    assert sessions.room_after("a", first) == empty and not sessions.held_tokens


async def test_the_simulator_takes_a_file_of_sessions(tmp_path):
    turn = {"think_s": 50, "input_tokens": 2049, "output_tokens": 2, "blocks": [[0, 32]]}
    (path := tmp_path / "sessions.jsonl").write_text(json.dumps({"turns": [turn] * 9}))
    result = await session_trace(path, clients=1, held=2, duration_s=60, replicas=1, gateways=1)
    assert result.figures[-1].value == 1 and result.figures[-1].met
    ceiling = next(each.value for each in result.figures if each.name == "ceiling, turns/s")
    assert ceiling == pytest.approx(1 / 50, rel=0.01)
    with pytest.raises(LoadError, match="no session after"):
        await session_trace(path, skip=1)
