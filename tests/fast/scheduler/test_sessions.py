import asyncio
import inspect
import json

import pytest

from load.bench.session_trace import Agents, session_trace
from load.bench.trace_engine import Gpu
from load.bench.virtual_cluster import VirtualCluster
from load.bench.virtual_time import VirtualLoop
from load.client import LoadError
from load.sessions import Session, Turn
from serve_app.config.live import LiveSettings
from serve_app.core.engine import Capacity
from serve_app.core.request import Request
from serve_app.core.status import ReplicaStatus
from serve_app.policy import sessions as policy
from tests.support.fleet import Bench, make_request

TOKENS = 4096
ENDLESS = Session([Turn(0, TOKENS + 1, 25, [(0, TOKENS // 64)])] * 1000)


def on_a_virtual_clock(test):
    def run(**arguments):
        with asyncio.Runner(loop_factory=VirtualLoop) as runner:
            runner.run(test(**arguments))

    run.__signature__ = inspect.signature(test)
    return run


def fleet(held=4, replicas=1, gateways=1, **live):
    """A miss takes 1 s, a reply half of that, and a cache holds so many sessions."""
    gpu = Gpu(Capacity(64, int((held + 0.5) * TOKENS), 1024, prefix_cache=True), TOKENS)
    live = LiveSettings(**{"limits": {"queue_wait_s": 40}, **live})
    cluster = VirtualCluster(live, gpu, replicas, gateways)
    return cluster, Agents(cluster, replicas * gpu.capacity.kv_tokens)


async def play(agents, keys, duration_s=30):
    await agents.play([ENDLESS], keys, 0, 20, duration_s)
    return agents.outcome(duration_s)


def turns_of(agents, key):
    return sum(each.key_name == key for each in agents.served)


@pytest.mark.parametrize("gateways", [1, 2])
@on_a_virtual_clock
async def test_sessions_that_outgrow_the_cache_take_bounded_turns(gateways, monkeypatch):
    keys, (_, agents) = [f"user-{n}" for n in range(8)], fleet(gateways=gateways)
    ours = await play(agents, keys, 40)
    monkeypatch.setattr(policy, "FOLLOW_UP_SHARE", 2)
    theirs = await play(fleet(gateways=gateways)[1], keys)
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
    await playing


@on_a_virtual_clock
async def test_parking_does_not_fill_the_queue():
    outcome = await play(fleet(limits={"queue_requests": 8})[1], ["a"] * 8, 10)
    assert not outcome.refused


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
    sessions, common = policy.Sessions(), list(range(1, 40))
    sessions.add_replica("a", 20_000)
    first, second = [*common, 101, 102, 103], [*common, 201, 202, 203]
    empty = sessions.room_after("a", first)
    for keys in (first, second, first, second):
        sessions.arrived(keys, 0)
        sessions.started("a", keys, "key", own=True)
        sessions.ended(policy.tip_of(keys), 0)
    sessions.started("a", first, "key", own=True)
    assert sessions.room_after("a", first) == empty - 3 * 256
    assert sessions.home([*second, 204]) == "a"
    sessions.ended(policy.tip_of(first), 0)
    sessions.expire(100)
    assert sessions.room_after("a", first) == empty and not sessions.residents


async def test_the_simulator_takes_a_file_of_sessions(tmp_path):
    turn = {"think_s": 50, "input_tokens": 2049, "output_tokens": 2, "blocks": [[0, 32]]}
    (path := tmp_path / "sessions.jsonl").write_text(json.dumps({"turns": [turn] * 9}))
    result = await session_trace(path, clients=1, held=2, duration_s=60, replicas=1, gateways=1)
    assert result.figures[-1].value == 1 and result.figures[-1].met
    with pytest.raises(LoadError, match="no session after"):
        await session_trace(path, skip=1)
