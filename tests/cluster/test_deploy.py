"""`serve deploy` on a cluster made with plain `ray start`."""

import os
import signal
from copy import deepcopy

import openai
import pytest
from huggingface_hub import snapshot_download

from tests.support.rollouts import environments, pids, roll_out, traffic
from tests.support.server import gateway_of, gone, load_config, wait_for
from tests.support.stock_ray import stock_ray
from tests.support.streams import finish, start_streams


@pytest.fixture(scope="module")
def cluster():
    with stock_ray("--num-gpus=1") as cluster:
        yield cluster


def two_simulated_replicas():
    config = load_config("sim.yaml")
    gateway_of(config)["user_config"]["scaling"]["sim"] |= {"min_replicas": 2, "max_replicas": 2}
    gateway_of(config)["ray_actor_options"] = {"num_cpus": 0, "resources": {"node:__internal_head__": 0.001}}
    config["applications"][0]["runtime_env"] = {"env_vars": {"HF_HUB_OFFLINE": "1", "OF_THE_CONFIG": "yes"}}
    return config


def test_losing_the_worker_node_loses_no_stream(cluster):
    node = cluster.start_node("--num-gpus=1")
    cluster.deploy(two_simulated_replicas())
    wait_for(lambda: cluster.healthy() and len(cluster.replicas()) == 2, 180)
    assert len({replica["node"] for replica in cluster.replicas()}) == 2
    undisturbed = finish(start_streams(cluster, 24, max_tokens=200))

    streams = start_streams(cluster, 24, max_tokens=200)
    cluster.lose(node)

    assert finish(streams) == undisturbed
    assert wait_for(lambda: cluster.metric("forebay_resumes_total")) >= 8


def test_the_applications_variables_reach_gateways_and_replicas(cluster):
    assert [each["OF_THE_CONFIG"] for each in environments(cluster)] == ["yes", "yes"]


def test_live_settings_change_in_place_and_invalid_ones_are_reported(cluster):
    def processes():
        return [replica["pid"] for replica in cluster.replicas()], cluster.status()["gateway_pids"]

    before, config = processes(), two_simulated_replicas()
    gateway_of(config)["user_config"]["scaling"]["sim"]["max_replicas"] = 8
    cluster.deploy(config)
    wait_for(lambda: cluster.status()["models"][0]["max_replicas"] == 8)
    gateway_of(config)["user_config"]["limit"] = {}
    cluster.deploy(config)
    assert "Did you mean 'limits'" in wait_for(lambda: cluster.status()["rejected_settings"])
    assert processes() == before


def test_a_gateway_that_restarts_keeps_the_last_good_live_settings(cluster):
    (before,) = cluster.status()["gateway_pids"]
    os.kill(before, signal.SIGKILL)
    wait_for(lambda: gone(before) and cluster.healthy(), 180)
    status = cluster.status()
    assert status["models"][0]["max_replicas"] == 8
    assert "Did you mean 'limits'" in status["rejected_settings"]


@pytest.fixture(scope="module")
def one_replica(cluster):
    """The one that has the head's GPU. The other has waited for a place since its node was lost."""
    config = two_simulated_replicas()
    gateway_of(config)["user_config"]["scaling"]["sim"] |= {"min_replicas": 1, "max_replicas": 1}
    cluster.deploy(config)
    wait_for(lambda: cluster.healthy() and cluster.status()["models"][0]["target_replicas"] == 1)
    return config


def test_a_mistyped_model_leaves_the_same_replica_serving(cluster, one_replica):
    before, config = pids(cluster), deepcopy(one_replica)
    config["applications"][0]["args"]["models"][0] |= {"name": "sim", "model": "Qwen/Qwn3", "engine": "vllm"}
    with traffic(cluster, "sim", max_tokens=5):
        assert "Qwen/Qwn3" in roll_out(cluster, cluster.deploy, config)["message"]
        cluster.until_status_says("StoppedRollout", "Qwn3")
    assert "Qwen/Qwn3" in cluster.status()["stopped_rollout"]
    assert pids(cluster) == before


def test_with_no_spare_gpu_requests_wait_while_the_old_version_comes_back(cluster, one_replica):
    config, gateways = deepcopy(one_replica), cluster.status()["gateway_pids"]
    model = config["applications"][0]["args"]["models"][0]
    model["slots"], model["simulated"]["start_error"] = 99, "CUDA out of memory."
    with traffic(cluster, "sim", max_tokens=5):
        assert "CUDA out of memory." in roll_out(cluster, cluster.deploy, config)["message"]
        assert [replica["slots"] for replica in wait_for(cluster.replicas, 180)] == [16]
    assert cluster.status()["gateway_pids"] == gateways
    # Until Serve has the working config back, it would take the next test's config for the one that it has.
    cluster.until_status_says("serves again. A new replica of")


def test_the_failed_config_costs_nothing_when_an_operator_submits_it_again(cluster, one_replica):
    before, config = pids(cluster), deepcopy(one_replica)
    model = config["applications"][0]["args"]["models"][0]
    model["slots"], model["simulated"]["start_error"] = 99, "CUDA out of memory."
    with traffic(cluster, "sim", max_tokens=5):
        assert "CUDA out of memory." in roll_out(cluster, cluster.deploy, config)["message"]
        cluster.until_status_says("StoppedRollout")
    assert pids(cluster) == before


def test_a_mistyped_import_path_is_taken_back_too(cluster, one_replica):
    before, config = pids(cluster), deepcopy(one_replica)
    config["applications"][0]["import_path"] = "serve_app:biuld"
    assert "biuld" in roll_out(cluster, cluster.deploy, config)["message"]
    cluster.until_status_says("StoppedRollout")
    assert pids(cluster) == before


OVERTAKEN_UNDO = """
import asyncio
from serve_app.cluster.hooks.rollouts import redeploy, serve_state

seen = serve_state().deployed("forebay", "")
newer_s = asyncio.run(redeploy("forebay", seen.release))
undo = redeploy("forebay", seen.release.restored("Too late."), in_place_of_s=seen.applied_s)
assert asyncio.run(undo) is None
now = serve_state().deployed("forebay", "")
assert (now.release, now.applied_s) == (seen.release, newer_s)
"""


def test_taking_a_config_back_does_not_overwrite_a_newer_one(cluster, one_replica):
    cluster.python(OVERTAKEN_UNDO)


def test_with_no_spare_gpu_requests_at_the_old_gateway_wait_for_another_revision(cluster, one_replica):
    before, config = pids(cluster)["sim"], deepcopy(one_replica)
    config["applications"][0]["args"]["models"][0]["revision"] = "second"
    with traffic(cluster, "sim", "sim", max_tokens=5), traffic(cluster, "sim", max_tokens=5, stream=True):
        assert roll_out(cluster, cluster.deploy, config)["kind"] == "rollout_finished"
    assert pids(cluster)["sim"].isdisjoint(before)


def test_the_cpu_config_serves_a_real_model(cluster):
    config = load_config("cpu.yaml")
    name = config["applications"][0]["args"]["models"][0]["model"]
    snapshot_download(name, allow_patterns=["*.json", "*.safetensors"], ignore_patterns=["*/*"])
    cluster.deploy(config)
    client = openai.OpenAI(base_url=f"{cluster.url}/v1", api_key="none")
    try:
        wait_for(
            lambda: cluster.healthy() and client.models.list().data[0].id == name and cluster.healthy(), 400
        )
    except AssertionError:
        print(cluster.serve("status"), cluster.http.get("/status").text)
        raise
    question = [{"role": "user", "content": "What is the capital of France?"}]
    reply = client.chat.completions.create(model=name, messages=question, temperature=0, max_tokens=20)
    assert "Paris" in reply.choices[0].message.content
