"""Changing a running `forebay up` with SIGHUP and `forebay apply`. The tests follow one another."""

import json
import subprocess
import sys
from copy import deepcopy

import psutil
import pytest
import yaml

from tests.support.adapters import blank_adapter
from tests.support.hub import running_hub
from tests.support.rollouts import environments, pids, roll_out, traffic
from tests.support.server import forebay_up, gateway_of, load_config, named, wait_for
from tests.support.text import write_llama_style_model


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
def hub():
    with running_hub() as hub:
        yield hub


@pytest.fixture(scope="module")
def started(config, hub, tmp_path_factory):
    cache = str(tmp_path_factory.mktemp("hub"))
    with forebay_up(
        config, env={"HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": "0", "HF_HUB_CACHE": cache}
    ) as server:
        yield server


@pytest.fixture(scope="module")
def server(started):
    wait_for(lambda: len(started.replicas()) == 2)
    return started


@pytest.fixture
def apply(server, tmp_path):
    def run(config, *flags):
        (path := tmp_path / "new.yaml").write_text(yaml.safe_dump(config))
        command = [sys.executable, "-m", "serve_app", "apply", path, "--url", server.url, *flags]
        return subprocess.run(command, capture_output=True, text=True, timeout=240)

    return run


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


def test_a_replica_that_cannot_start_stops_the_rollout_before_an_old_one_stops(server, config, apply):
    before, broken = (pids(server), server.status()["gateway_pids"]), deepcopy(config)
    models_of(broken)[0]["simulated"]["start_error"] = "CUDA out of memory."
    with traffic(server, "kept", "changed"):
        failed = apply(broken)
        wait_for(lambda: "Rollout stopped: A new replica of 'kept' did not start. CUDA" in server.output())
    assert failed.returncode == 1 and "CUDA out of memory." in failed.stderr
    events = {each["kind"]: each["message"] for each in server.status()["events"]}
    assert "start_failed" in events and "CUDA out of memory." in events["rollout_stopped"]
    assert (pids(server), server.status()["gateway_pids"]) == before


def test_a_mended_config_then_serves(server, config, apply):
    gateway_of(config)["user_config"]["scaling"]["kept"]["max_replicas"] = 3
    with traffic(server, "kept"):
        done = apply(config)
    assert done.returncode == 0 and "scaling.kept.max_replicas" in done.stdout, done.stderr
    assert server.status()["models"][0]["max_replicas"] == 3 and not server.status()["stopped_rollout"]


def test_apply_restarts_only_what_it_said_and_returns_once_that_serves(server, config, apply):
    before, gateways = pids(server), server.status()["gateway_pids"]
    models_of(config)[1]["context_tokens"] = 1024  # a request with no max_tokens asks for all the context
    models_of(config).append(simulated("added"))
    assert json.loads(apply(config, "--dry-run", "--json").stdout)["changes"] == [
        {"what": "model changed", "effect": "restarts", "settings": ["context_tokens"]},
        {"what": "model added", "effect": "added", "settings": []},
    ]
    assert pids(server) == before

    with traffic(server, "kept", "changed"):
        done = apply(config)
        after = pids(server)

    assert done.returncode == 0 and done.stdout.endswith("The config serves.\n"), done.stderr
    assert after["kept"] == before["kept"] and after["added"]
    assert after["changed"] and after["changed"].isdisjoint(before["changed"])
    assert (server.status()["stopped_rollout"], server.status()["gateway_pids"]) == (None, gateways)


def test_apply_fails_for_replicas_that_cannot_fit_and_for_code(config, apply):
    crowded, with_code = deepcopy(config), deepcopy(config)
    gateway_of(crowded)["user_config"] = {"scaling": {"kept": {"min_replicas": 99}}}
    with_code["applications"][0]["runtime_env"]["env_vars"]["PYTHONPATH"] = "/elsewhere"

    for refused, cause in ((apply(crowded), "101"), (apply(with_code), "runtime_env.env_vars.PYTHONPATH")):
        assert refused.returncode == 1 and cause in refused.stderr, refused


def test_other_weights_take_over_a_name_and_a_new_template_restarts_nothing(server, config):
    before, gateways = pids(server), server.status()["gateway_pids"]
    models_of(config)[0]["chat_template"] = "{% for each in messages %}{{ each.content }}{% endfor %}"
    models_of(config)[1:] = [simulated("its successor") | {"name": "changed"}]
    with traffic(server, "kept", "changed"):
        assert roll_out(server, server.apply, config)["kind"] == "rollout_finished"
        wait_for(lambda: not any(map(psutil.pid_exists, before["changed"] | before["added"])))
    assert (pids(server)["kept"], server.status()["gateway_pids"]) == (before["kept"], gateways)


def test_a_push_to_the_hub_moves_nothing_until_a_config_names_it(server, config, hub, tmp_path):
    def push(seed):
        write_llama_style_model(tmp_path / "words", added=["<new>"] * seed)
        adapter = blank_adapter(tmp_path / "tuned", seed)["path"]
        return hub.push("acme/words", tmp_path / "words"), hub.push("acme/tuned", adapter)

    def served():
        """The commits, once the adapter has answered, and whether the gateway knows the new token."""
        ask = {"model": "tuned", "prompt": "<new>", "max_tokens": 1}
        usage = server.http.post("/v1/completions", json=ask).raise_for_status().json()["usage"]
        status = server.status()
        return (
            status["models"][1]["tokenizer_commit"],
            status["adapters"][0]["commit"],
            usage["prompt_tokens"] < 4,
        )

    first = push(0)
    models_of(config)[1] |= {"tokenizer": "acme/words", "lora": True}
    gateway_of(config)["user_config"]["adapters"] = {"tuned": {"model": "changed", "path": "acme/tuned"}}
    assert roll_out(server, server.apply, config)["kind"] == "rollout_finished"
    wait_for(lambda: server.status()["adapters"] and len(server.status()["gateway_pids"]) == 1)
    assert served() == (*first, False)

    second, before, [gateway] = push(1), pids(server), server.status()["gateway_pids"]
    models_of(config)[1]["aliases"] = ["another name"]
    config["applications"][0]["args"]["jobs"] = {"store": "off"}  # this restarts only the gateway
    assert roll_out(server, server.apply, config)["kind"] == "rollout_finished"
    wait_for(lambda: gateway not in server.status()["gateway_pids"])
    assert served() == (*first, False) and pids(server) == before

    broken = deepcopy(config)
    models_of(broken)[1] |= {"tokenizer_revision": "main", "simulated": {"start_error": "A mistake."}}
    assert roll_out(server, server.apply, broken)["kind"] == "rollout_stopped"
    hub.failing = {"": 503}
    psutil.Process(*before["changed"]).kill()
    assert served() == (*first, False)

    hub.failing = {}
    models_of(config)[1]["tokenizer_revision"] = second[0]
    assert roll_out(server, server.apply, config)["kind"] == "rollout_finished"
    wait_for(lambda: server.status()["models"][1]["tokenizer_commit"] == second[0])
    assert served() == (second[0], first[1], True)
