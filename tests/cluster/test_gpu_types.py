"""Each GPU type's RayService, acted out on this machine: its groups become Ray nodes with logical GPUs."""

import os
from contextlib import ExitStack, suppress
from tempfile import TemporaryDirectory

import httpx
import pytest
import yaml

from deploy.manifests import GPU_TYPES
from serve_app.cli.plan.kuberay import ray_service
from tests.support.pods import BIN, Cluster
from tests.support.processes import running
from tests.support.programs import need
from tests.support.server import Client, gateway_of, gone, load_config, wait_for

GPUS = 2  # of each type


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    specs = {
        gpu_type: ray_service(load_config(f"{gpu_type}.yaml"))["spec"]["rayClusterConfig"]
        for gpu_type in GPU_TYPES
    }
    # Ray's sockets need a short path.
    with TemporaryDirectory(dir="/tmp") as sockets, ExitStack() as stack:
        cluster = Cluster(tmp_path_factory.mktemp("gpus"), stack)
        port = cluster.address.split(":")[1]
        head = f"--head --port={port} --dashboard-port={cluster.dashboard_port} --temp-dir={sockets}"
        cluster.start("head", specs["t4"]["headGroupSpec"]["rayStartParams"], head)
        join = f"--address={cluster.address}"
        cluster.start("gateway", {"num-cpus": 0, "resources": """'{"gateway": 1}'"""}, join)
        for gpu_type, spec in specs.items():
            cluster.start(gpu_type, spec["workerGroupSpecs"][1]["rayStartParams"] | {"num-gpus": GPUS}, join)
        yield cluster


def one_config():
    """The RayServices' configs differ only in their models, so one application can hold them all."""
    models, rests = [], []
    for gpu_type in GPU_TYPES:
        config = yaml.safe_load(ray_service(load_config(f"{gpu_type}.yaml"))["spec"]["serveConfigV2"])
        (model,) = config["applications"][0]["args"].pop("models")
        models.append(model | {"name": gpu_type, "engine": "simulated"})
        gateway_of(config).update(num_replicas=1, user_config={})
        del gateway_of(config)["autoscaling_config"]
        rests.append(config)
    assert rests == [config] * len(rests)
    config["applications"][0]["args"]["models"] = models
    return config


def serve(cluster, gpu_type):
    """Ask for one replica more than the type can hold, while every other type has a free GPU."""
    config, wanted = one_config(), dict.fromkeys(GPU_TYPES, 1) | {gpu_type: GPUS + 1}
    config.update(proxy_location="HeadOnly", http_options={"host": "127.0.0.1", "port": cluster.http_port})
    gateway_of(config)["user_config"]["scaling"] = {name: {"min_replicas": n} for name, n in wanted.items()}
    client = Client(f"http://127.0.0.1:{cluster.http_port}")

    def settled(model):
        states, count = [each["state"] for each in model["replicas"]], wanted[model["name"]]
        return states.count("running") >= min(count, GPUS) and len(states) == count

    def all_settled():
        with suppress(httpx.HTTPError):
            return all(map(settled, client.status()["models"]))
        return False

    cluster.deploy(config)
    wait_for(all_settled, 480)
    return client, list(GPU_TYPES).index(gpu_type)


@pytest.mark.parametrize("gpu_type", GPU_TYPES)
def test_one_replica_lands_on_each_gpu_of_its_type_and_none_elsewhere(cluster, gpu_type):
    client, model = serve(cluster, gpu_type)
    reply = client.http.post("/v1/completions", json={"model": gpu_type, "prompt": "Hi", "max_tokens": 200})

    assert reply.status_code == 200
    landed = [(cluster.node_of(each["pid"]), each["gpu_ids"]) for each in client.replicas(model=model)]
    assert sorted(landed) == [(gpu_type, [str(gpu)]) for gpu in range(GPUS)]
    assert [each["node"] for each in client.replicas("starting", model)] == [None]


def test_a_pods_stop_hook_returns_once_its_replicas_have_moved_to_a_new_node(cluster):
    """It comes last, as the node does not come back."""
    need("wget")
    client, model = serve(cluster, "h100")
    replica = client.replicas(model=model)[0]
    group = ray_service(load_config("h100.yaml"))["spec"]["rayClusterConfig"]["workerGroupSpecs"][1]
    *shell, script = group["template"]["spec"]["containers"][0]["lifecycle"]["preStop"]["exec"]["command"]
    # Here the nodes share an address, so the hook has to be told which is its own.
    script = script.replace("drain-node", f"drain-node --node-id {replica['node']}")
    script = script.replace("52365", str(cluster.agent_ports["h100"]))
    env = cluster.env | {"RAY_ADDRESS": cluster.address, "PATH": f"{BIN}:{os.environ['PATH']}"}

    with running([*shell, script], cluster.folder / "hook.log", env=env) as hook:
        cluster.start(
            "spare", group["rayStartParams"] | {"num-gpus": GPUS + 1}, f"--address={cluster.address}"
        )
        assert hook.wait(180) == 0

    assert {cluster.node_of(each["pid"]) for each in client.replicas(model=model)} == {"spare"}
    assert gone(replica["pid"])
