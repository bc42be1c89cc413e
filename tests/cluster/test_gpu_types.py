"""Each GPU type's RayService, acted out on this machine: its groups become Ray nodes with logical GPUs."""

import os
import shlex
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx
import psutil
import pytest
import yaml

from deploy.generate import GPU_TYPES
from serve_app.cli.plan.kuberay import ray_service
from serve_app.cluster.launch.ports import reserve_port
from tests.support.processes import running
from tests.support.programs import need
from tests.support.ray_node import JOIN
from tests.support.server import Client, gateway_of, gone, load_config, wait_for
from tests.support.stock_ray import node_environment

BIN = Path(sys.executable).parent
GPUS = 2  # of each type
# Nodes that share a machine must not share ports.
ANY_PORTS = "--min-worker-port=0 --max-worker-port=0"


class Cluster:
    def __init__(self, folder, stack):
        self.folder, self._stack = folder, stack
        self.agent_ports, self.names_by_pid = {}, {}
        self.address, self.dashboard_port, self.http_port = (
            f"127.0.0.1:{reserve_port()}",
            reserve_port(),
            reserve_port(),
        )
        self.env = node_environment(folder) | {"RAY_enable_worker_prestart": "0", "no_proxy": "127.0.0.1"}

    def start(self, name, parameters, flags):
        """As KubeRay does it, through a shell, so that the quoting of `resources` is tested too."""
        self.agent_ports[name] = reserve_port()
        parameters = parameters | {"dashboard-agent-listen-port": self.agent_ports[name]}
        own = " ".join(f"--{key}={value}" for key, value in parameters.items())
        log = self.folder / f"{name}.log"
        program = shlex.join([f"{BIN}/ray", "start"] if name == "head" else JOIN)
        command = [
            "bash",
            "-c",
            f"exec {program} --block --object-store-memory=80000000 {ANY_PORTS} {own} {flags}",
        ]
        process = self._stack.enter_context(running(command, log, env=self.env | {"PYTHONUNBUFFERED": "1"}))
        self.names_by_pid[process.pid] = name
        wait_for(lambda: "Ray runtime started" in log.read_text() or process.poll() is not None, 300)
        assert process.poll() is None, log.read_text()

    def node_of(self, pid):
        parents = (each.pid for each in psutil.Process(pid).parents())
        return next(filter(None, map(self.names_by_pid.get, parents)))

    def deploy(self, config):
        (self.folder / "config.yaml").write_text(yaml.safe_dump(config))
        address = f"http://127.0.0.1:{self.dashboard_port}"
        subprocess.run(
            [BIN / "serve", "deploy", self.folder / "config.yaml", "-a", address], env=self.env, check=True
        )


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


def test_a_pods_stop_hook_drains_its_node_and_then_returns(cluster):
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

    subprocess.run([*shell, script], env=env, check=True, timeout=180)

    assert gone(replica["pid"])
