"""A RayService's pods, acted out as Ray nodes on this machine."""

import shlex
import subprocess
import sys
from pathlib import Path

import psutil
import yaml

from serve_app.cluster.launch.ports import reserve_port
from tests.support.processes import running
from tests.support.ray_node import RAY_START
from tests.support.server import wait_for
from tests.support.stock_ray import node_environment

BIN = Path(sys.executable).parent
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
        program = shlex.join(RAY_START)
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
