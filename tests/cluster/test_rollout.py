"""Changing a running `forebay up` with SIGHUP. The tests follow one another on one server."""

from copy import deepcopy

import psutil
import pytest

from tests.support.rollouts import environments, pids, roll_out, traffic
from tests.support.server import forebay_up, gateway_of, load_config, named, wait_for


def simulated(name, **settings):
    engine = {"step_ms": 5, "reply_tokens": 40} | settings.pop("simulated", {})
    return {"model": name, "engine": "simulated", "gpus_per_replica": 1, "simulated": engine, **settings}


def models_of(config):
    return config["applications"][0]["args"]["models"]


@pytest.fixture(scope="module")
def config():
    config = load_config("sim.yaml")
    models_of(config)[:] = [simulated("kept"), simulated("changed", context_tokens=2048)]
    gateway_of(config)["user_config"] = {"scaling": {"kept": {"min_replicas": 2}}}
    config["applications"][0]["runtime_env"] = {"env_vars": {"VLLM_SOMETHING": "set by the config"}}
    return config


@pytest.fixture(scope="module")
def started(config):
    with forebay_up(config, env={"HF_HUB_OFFLINE": "1"}) as server:
        yield server


@pytest.fixture(scope="module")
def server(started):
    wait_for(lambda: len(started.replicas()) == 2, 300)
    return started


def test_a_bad_config_that_follows_ready_at_once_is_taken_back(started, config):
    broken = deepcopy(config)
    for model in models_of(broken):
        model["simulated"]["start_error"] = "A mistake."
    started.apply(broken)
    with traffic(started, "kept", "changed"):
        assert "A mistake." in wait_for(lambda: started.status()["stopped_rollout"], 120)
    started.apply(config)
    wait_for(lambda: started.status()["stopped_rollout"] is None)


def test_gateways_and_replicas_get_the_configs_variables_and_the_users_home(server):
    home = server.processes()[0].environ()["HOME"]
    assert {(each["VLLM_SOMETHING"], each["HOME"]) for each in environments(server)} == {
        ("set by the config", home)
    }
    assert named("raylet", server.processes()).environ()["HOME"] != home


def test_a_mistyped_model_changes_nothing(server, config):
    before, mistyped = pids(server), deepcopy(config)
    models_of(mistyped)[1] = {"model": "openai-community/gtp2", "engine": "transformers"}
    with traffic(server, "kept", "changed"):
        assert roll_out(server, server.apply, mistyped)["kind"] == "rollout_stopped"
    assert "gtp2" in server.status()["stopped_rollout"]
    wait_for(lambda: server.status()["stopped_rollout"] in server.output())
    assert pids(server) == before


def test_a_replica_that_cannot_start_stops_the_rollout_before_an_old_one_stops(server, config):
    before, broken = (pids(server), server.status()["gateway_pids"]), deepcopy(config)
    models_of(broken)[0]["simulated"]["start_error"] = "CUDA out of memory."
    with traffic(server, "kept", "changed"):
        assert "CUDA out of memory." in roll_out(server, server.apply, broken)["message"]
        wait_for(lambda: "Rollout stopped: A new replica of 'kept' did not start. CUDA" in server.output())
    assert "start_failed" in [each["kind"] for each in server.status()["events"]]
    assert (pids(server), server.status()["gateway_pids"]) == before


def test_a_change_restarts_only_the_model_whose_replicas_it_touches(server, config):
    before = pids(server)
    models_of(config)[0]["chat_template"] = "{% for each in messages %}{{ each.content }}{% endfor %}"
    models_of(config)[1]["context_tokens"] = 1024  # a request with no max_tokens asks for all the context
    models_of(config).append(simulated("added"))
    with traffic(server, "kept", "changed"):
        assert roll_out(server, server.apply, config)["kind"] == "rollout_finished"
        after = wait_for(lambda: pids(server).get("added") and pids(server))
    assert after["kept"] == before["kept"]
    assert after["changed"].isdisjoint(before["changed"])
    assert server.status()["stopped_rollout"] is None


def test_other_weights_take_over_a_name_and_no_request_fails(server, config):
    before = pids(server)
    models_of(config)[1:] = [simulated("its successor") | {"name": "changed"}]
    with traffic(server, "kept", "changed"):
        assert roll_out(server, server.apply, config)["kind"] == "rollout_finished"
        wait_for(lambda: not any(map(psutil.pid_exists, before["changed"] | before["added"])))
    assert pids(server)["kept"] == before["kept"]
