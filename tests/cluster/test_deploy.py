"""`serve deploy` on a cluster made with plain `ray start`."""

import openai
import pytest
from huggingface_hub import snapshot_download

from tests.support.server import gateway_of, load_config, wait_for
from tests.support.stock_ray import stock_ray
from tests.support.streams import finish, start_streams


@pytest.fixture(scope="module")
def cluster():
    with stock_ray("--num-gpus=1") as cluster:
        yield cluster


def two_simulated_replicas():
    config = load_config("sim.yaml")
    gateway_of(config)["user_config"]["scaling"]["sim"] |= {"min_replicas": 2, "max_replicas": 2}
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


def test_the_cpu_config_serves_a_real_model(cluster):
    config = load_config("cpu.yaml")
    name = config["applications"][0]["args"]["models"][0]["model"]
    snapshot_download(name, allow_patterns=["*.json", "*.safetensors"], ignore_patterns=["*/*"])
    cluster.deploy(config)
    client = openai.OpenAI(base_url=f"{cluster.url}/v1", api_key="none")
    wait_for(lambda: cluster.healthy() and client.models.list().data[0].id == name and cluster.healthy(), 300)
    question = [{"role": "user", "content": "What is the capital of France?"}]
    reply = client.chat.completions.create(model=name, messages=question, temperature=0, max_tokens=20)
    assert "Paris" in reply.choices[0].message.content
