"""The autoscaler on real Ray, with `configs/sim.yaml`."""

import time

import pytest

from tests.support.server import forebay_up, gateway_of, load_config, wait_for
from tests.support.streams import Stream, finish, leave


def config_with(gateways=1, **scaling):
    config = load_config("sim.yaml")
    gateway_of(config)["num_replicas"] = gateways
    gateway_of(config)["user_config"]["scaling"]["sim"] |= scaling
    return config


def at_rest(server, replicas=1):
    (model,) = server.status()["models"]
    return (model["queued"], model["running"], len(model["replicas"])) == (0, 0, replicas)


def load_until_busy(server, replicas, count, new_stream):
    """Start `count` streams, and wait until that many replicas run some.

    On a crowded machine a start-up outlasts the backlog, so a stream that ends meanwhile is replaced.
    """
    streams = []

    def busy():
        for _ in range(count - sum(stream.is_alive() for stream in streams)):
            streams.append(new_stream(len(streams)))
        found = [replica for replica in server.replicas() if replica["running"]]
        return len(found) >= replicas and found

    return streams, wait_for(busy)


@pytest.fixture(scope="module")
def server():
    with forebay_up(config_with()) as server:
        yield server


def test_sixteen_short_chats_run_together_on_one_replica(server):
    chats = [Stream(server, f"Hello {number}", "/v1/chat/completions") for number in range(16)]
    wait_for(lambda: all(len(chat.text) > 600 for chat in chats))
    assert [replica["running"] for replica in server.status()["models"][0]["replicas"]] == [16]
    leave(chats)
    wait_for(lambda: at_rest(server))


def test_a_few_long_prompts_fill_the_kv_cache_and_scale_it(server):
    streams, _ = load_until_busy(server, 2, 8, lambda n: Stream(server, [n] * 3000, max_tokens=1000))
    leave(streams)
    wait_for(lambda: at_rest(server))


@pytest.mark.parametrize("gateways", [1, 2])
def test_a_backlog_takes_it_to_four_replicas_and_back(server, gateways):
    server.apply(config_with(gateways))
    wait_for(lambda: server.status()["gateways"] == gateways)
    time.sleep(2)  # the figures may be this old
    names = {
        "completion_tokens": "forebay_generated_tokens_total",
        "prompt_tokens": "forebay_prompt_tokens_total",
    }
    before = {name: server.metric(name) for name in names.values()}

    streams, busy = load_until_busy(server, 4, 64, lambda n: Stream(server, f"stream {n}", max_tokens=700))
    assert len({tuple(replica["gpu_ids"]) for replica in busy}) == 4
    assert {len(replica["gpu_ids"]) for replica in busy} == {1}
    usages = [usage for _, usage in finish(streams)]

    wait_for(lambda: at_rest(server))
    for field, name in names.items():
        assert server.metric(name) - before[name] == sum(usage[field] for usage in usages)


def test_it_rests_at_zero_and_a_burst_orders_its_replicas_at_once(server):
    server.apply(config_with(min_replicas=0, idle_s=2))
    wait_for(lambda: at_rest(server, replicas=0) and server.status()["gateways"] == 1)
    for _ in range(10):
        assert all(server.http.get(route).is_success for route in ("/health", "/metrics", "/v1/models"))
        time.sleep(0.3)
    assert at_rest(server, replicas=0)

    streams = [Stream(server, f"stream {number}", max_tokens=200) for number in range(64)]
    model = wait_for(lambda: (found := server.status()["models"][0])["running"] and found)
    assert len(model["replicas"]) == 4
    finish(streams)
    wait_for(lambda: at_rest(server, replicas=0))
