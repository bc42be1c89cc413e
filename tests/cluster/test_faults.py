"""Kills, freezes, updates and floods on real Ray, with `configs/sim-fixed.yaml`."""

import asyncio
import os
import signal
import time

import aiohttp
import psutil
import pytest

from tests.support.server import forebay_up, gateway_of, gone, load_config, wait_for
from tests.support.streams import finish, leave, start_streams


def config_with(gateways=1, replicas=2, **model):
    config = load_config("sim-fixed.yaml")
    config["applications"][0]["args"]["models"][0] |= model
    gateway_of(config)["num_replicas"] = gateways
    gateway_of(config)["user_config"]["scaling"]["sim"] = {"min_replicas": replicas, "max_replicas": replicas}
    return config


def pids(server):
    return {replica["pid"] for replica in server.replicas()}


@pytest.fixture(scope="module")
def running():
    with forebay_up(config_with()) as server:
        yield server


@pytest.fixture
def server(running):
    wait_for(lambda: len(pids(running)) == 2)
    return running


@pytest.fixture(scope="module")
def undisturbed(running):
    return finish(start_streams(running, 24, max_tokens=300))


@pytest.mark.parametrize(("fault", "cause"), [(signal.SIGKILL, "died"), (signal.SIGSTOP, "frozen")])
def test_streams_outlive_their_replica_and_it_is_replaced(server, undisturbed, fault, cause):
    streams = start_streams(server, 24, max_tokens=300)
    victim = max(server.replicas(), key=lambda replica: replica["running"])
    os.kill(victim["pid"], fault)

    assert finish(streams) == undisturbed
    wait_for(lambda: gone(victim["pid"]) and len(pids(server)) == 2)
    assert server.metric("forebay_resumes_total", cause=cause) == victim["running"] > 0
    assert server.metric("forebay_replica_tokens_per_second", replica=victim["id"]) == 0


def test_a_fleet_that_pauses_goes_on_with_the_same_processes(server, undisturbed):
    before, streams = pids(server), start_streams(server, 24, max_tokens=300)
    for pid in before:
        os.kill(pid, signal.SIGSTOP)
    time.sleep(8)
    for pid in before:
        os.kill(pid, signal.SIGCONT)

    assert finish(streams) == undisturbed
    assert wait_for(lambda: len(pids(server)) == 2) and pids(server) == before


def test_a_stalled_gateway_evicts_no_replica(server, undisturbed):
    before, streams = pids(server), start_streams(server, 24, max_tokens=300)
    gateway = psutil.Process(server.status()["gateway_pids"][0])
    gateway.suspend()
    with pytest.raises(psutil.TimeoutExpired):
        gateway.wait(7)
    gateway.resume()

    assert finish(streams) == undisturbed
    assert wait_for(server.healthy) and pids(server) == before


def test_clients_that_leave_free_their_slots(server):
    leave(start_streams(server, 8, max_tokens=100_000))
    assert wait_for(lambda: not any(replica["running"] for replica in server.replicas()), 10)


async def test_1280_requests_at_once_restart_nothing(server):
    before = pids(server), server.status()["gateway_pids"]

    async def ask(session, number):
        body = {"prompt": f"stream {number % 2}", "max_tokens": 20}
        async with session.post("/v1/completions", json=body, headers={"X-Request-Id": "same"}) as reply:
            return (await reply.json())["choices"][0]["text"]

    async with aiohttp.ClientSession(server.url, connector=aiohttp.TCPConnector(limit=0)) as session:
        flood = asyncio.gather(*(ask(session, number) for number in range(1280)))
        while not flood.done():
            assert await asyncio.to_thread(server.healthy)
            await asyncio.sleep(0.2)
    texts = flood.result()
    assert texts == texts[:2] * 640 and texts[0] != texts[1]
    assert (pids(server), server.status()["gateway_pids"]) == before


def test_invalid_live_settings_are_reported_and_stop_nothing(server):
    config = config_with()
    gateway_of(config)["user_config"]["limit"] = {}
    server.apply(config)
    wait_for(lambda: "Did you mean 'limits'" in server.output())
    assert server.healthy()


async def test_a_token_limit_holds_for_a_burst_over_two_gateways(server):
    config = config_with(gateways=2)
    gateway_of(config)["user_config"]["shares"] = {"anonymous": {"tokens_per_minute": 1000}}
    server.apply(config)
    wait_for(lambda: server.status()["gateways"] == 2)

    def limited():
        reply = server.http.post("/v1/completions", json={"prompt": "a", "max_tokens": 1})
        return "x-ratelimit-limit-tokens" in reply.headers

    async def tokens(session):
        async with session.post("/v1/completions", json={"prompt": "a", "max_tokens": 199}) as reply:
            assert reply.status in (200, 429)
            return (await reply.json())["usage"]["total_tokens"] if reply.ok else 0

    wait_for(lambda: all(limited() for _ in range(8)))
    async with aiohttp.ClientSession(server.url) as session:
        assert 800 <= sum(await asyncio.gather(*(tokens(session) for _ in range(100)))) <= 1500
    server.apply(config_with(gateways=2))
    wait_for(lambda: not any(limited() for _ in range(8)))


def test_a_150_second_stream_outlasts_rescaling_and_a_rolling_update(server, undisturbed):
    server.apply(config_with(gateways=2))
    wait_for(lambda: server.status()["gateways"] == 2)
    first_gateways, first_replicas = set(server.status()["gateway_pids"]), pids(server)
    streams = start_streams(server, 4, max_tokens=7500)

    server.apply(config_with(gateways=2, replicas=1))
    wait_for(lambda: sum(not gone(pid) for pid in first_replicas) == 1)
    server.apply(config_with(gateways=1, replicas=1, slots=200))
    wait_for(lambda: all(map(gone, first_replicas)))
    assert not any(stream.done for stream in streams), "the old replicas went while their streams ran"

    for (text, usage), (start, _) in zip(finish(streams), undisturbed, strict=False):
        assert text.startswith(start) and len(text.split()) == usage["completion_tokens"] == 7500
    wait_for(lambda: sum(map(gone, first_gateways)) == 1)  # a change to a model restarts no gateway
    wait_for(server.healthy)
    assert {replica["slots"] for replica in server.replicas()} == {200}


def test_ctrl_c_drains_and_leaves_no_process(running, undisturbed):
    server = running
    streams, processes = start_streams(server, 24, max_tokens=300), server.processes()
    server.process.send_signal(signal.SIGINT)

    assert finish(streams) == undisturbed
    assert server.process.wait(60) == 0
    assert [each for each in processes if not gone(each)] == []
    assert "stream 1" not in server.output()
