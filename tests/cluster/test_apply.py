"""`forebay apply` against `forebay up`. The tests follow one another on one server."""

import json
import subprocess
import sys
from copy import deepcopy

import pytest
import yaml

from serve_app.config.file import document_of
from tests.support.rollouts import traffic
from tests.support.server import forebay_up, gateway_of, wait_for


def simulated(name, **timing):
    return {"model": name, "engine": "simulated", "simulated": {"step_ms": 5, "reply_tokens": 40, **timing}}


def config_of(*models):
    config = document_of({}, {})
    config["applications"][0]["args"]["models"] = list(models)
    return config


@pytest.fixture(scope="module")
def server():
    with forebay_up(config_of(simulated("kept"), simulated("changed")), "--gpus", "4") as server:
        wait_for(lambda: all(pids(server).values()))
        yield server


@pytest.fixture
def apply(server, tmp_path):
    def run(config, *flags):
        (path := tmp_path / "new.yaml").write_text(yaml.safe_dump(config))
        command = [sys.executable, "-m", "serve_app", "apply", path, "--url", server.url, *flags]
        return subprocess.run(command, capture_output=True, text=True, timeout=240)

    return run


def pids(server):
    status = server.status()
    running = {
        model["name"]: [each["pid"] for each in model["replicas"] if each["state"] == "running"]
        for model in status["models"]
    }
    return running | {"gateways": status["gateway_pids"]}


NEW = config_of(simulated("kept"), simulated("changed", step_ms=6), simulated("added"))


def test_it_restarts_what_it_said_and_returns_once_that_serves(server, apply):
    before, said = pids(server), json.loads(apply(NEW, "--dry-run", "--json").stdout)["changes"]
    assert pids(server) == before
    assert said == [
        {"what": "model changed", "effect": "restarts", "settings": ["simulated.step_ms"]},
        {"what": "model added", "effect": "added", "settings": []},
    ]

    with traffic(server, "kept", "changed"):
        done = apply(NEW)
        after = pids(server)

    assert done.returncode == 0 and done.stdout.endswith("The config serves.\n"), done.stderr
    assert {name for name in after if after[name] != before.get(name)} == {"changed", "added"}
    assert after["added"] and not set(after["changed"]) & set(before["changed"])


def test_it_fails_when_the_rollout_does_and_a_mended_config_then_serves(server, apply):
    broken = config_of(
        simulated("kept", start_error="A mistake."), *NEW["applications"][0]["args"]["models"][1:]
    )
    gateway_of(mended := deepcopy(NEW))["user_config"] = {"scaling": {"kept": {"max_replicas": 2}}}

    with traffic(server, "kept"):
        failed, done = apply(broken), apply(mended)

    assert failed.returncode == 1 and "A mistake." in failed.stderr
    assert done.returncode == 0 and "scaling.kept.max_replicas" in done.stdout, done.stderr
    assert server.status()["models"][0]["max_replicas"] == 2 and not server.status()["stopped_rollout"]


def test_it_fails_for_replicas_that_cannot_fit_and_for_code(server, apply):
    gateway_of(crowded := deepcopy(NEW))["user_config"] = {"scaling": {"kept": {"min_replicas": 9}}}
    (with_code := deepcopy(NEW))["applications"][0]["runtime_env"] = {
        "env_vars": {"PYTHONPATH": "/elsewhere"}
    }

    for config, cause in ((crowded, "11"), (with_code, "runtime_env.env_vars.PYTHONPATH")):
        refused = apply(config)
        assert refused.returncode == 1 and cause in refused.stderr, refused
