"""Eight models on two logical GPUs, with `configs/many-models.yaml`. The tests share one server."""

import psutil
import pytest

from tests.support.server import forebay_up, gone, load_config, named, wait_for
from tests.support.streams import finish, start_streams

PLAIN = {"chat", "coder", "writer", "translator", "summariser"}


@pytest.fixture(scope="module")
def server():
    config = load_config("many-models.yaml")
    for model in config["applications"][0]["args"]["models"]:
        model["simulated"] |= {"startup_s": 0, "sleep_s": 0.2, "wake_s": 0.2}
        if model["model"] == "tutor":
            model["simulated"]["wake_error"] = "The driver has gone."
    with forebay_up(config, "--gpus", "2") as server:
        wait_for(
            lambda: all(replicas(server, model["name"], "asleep") for model in server.status()["models"])
        )
        yield server


def replicas(server, name, state):
    model = next(each for each in server.status()["models"] if each["name"] == name)
    return [each for each in model["replicas"] if each["state"] == state]


def ask(server, name):
    body = {"model": name, "prompt": "Hello", "max_tokens": 5}
    return server.http.post("/v1/completions", json=body).raise_for_status().json()


def events(server, kind, model):
    return [each for each in server.status()["events"] if (each["kind"], each["model"]) == (kind, model)]


@pytest.fixture(scope="module")
def busy(server):
    """One model on each GPU."""
    return [min(PLAIN & {it["model"] for it in host["workers"]}) for host in server.status()["hosts"]]


def long_streams(server, names):
    return [stream for name in names for stream in start_streams(server, 2, model=name, max_tokens=400)]


@pytest.fixture(scope="module")
def undisturbed(server, busy):
    return finish(long_streams(server, busy))


def test_a_sleeper_takes_a_busy_gpu_and_the_streams_there_go_on_unchanged(server, busy, undisturbed):
    guest = min(PLAIN.difference(busy))
    sleepers, streams = replicas(server, guest, "asleep"), long_streams(server, busy)
    ask(server, guest)

    assert finish(streams) == undisturbed
    assert wait_for(lambda: server.metric("forebay_resumes_total", cause="swapped"))
    assert events(server, "replica_woke", guest)[-1]["replica"] in [each["id"] for each in sleepers]
    assert any(guest in it["message"] for name in busy for it in events(server, "replica_slept", name))
    assert not [each for each in server.status()["events"] if each["kind"] == "replica_lost"]
    assert sorted(host["gpu_ids"] for host in server.status()["hosts"]) == [["0"], ["1"]]


def test_small_models_answer_too_and_a_failed_wake_fails_no_request(server):
    assert server.http.post("/v1/embeddings", json={"input": "a"}).status_code == 200
    assert server.http.post("/v1/rerank", json={"query": "a", "documents": ["b"]}).status_code == 200
    assert ask(server, "tutor")["choices"]
    assert "The driver has gone." in wait_for(lambda: events(server, "replica_lost", "tutor"))[0]["message"]


def test_a_hosts_death_beside_the_controllers_loses_no_stream_and_leaves_no_process(
    server, busy, undisturbed
):
    streams = long_streams(server, busy)
    host = psutil.Process(wait_for(lambda: replicas(server, busy[0], "running"))[0]["pid"]).parent().parent()
    family = host.children(recursive=True)
    named("ray::Controller", server.processes()).kill()
    host.kill()

    assert ask(server, max(PLAIN.difference(busy)))["choices"]
    assert finish(streams) == undisturbed
    assert all(map(gone, family))
    assert "Out of memory" not in server.output()
