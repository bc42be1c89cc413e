"""A cluster made with plain `ray start`, on loopback."""

import os
import re
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path
from uuid import uuid4

import psutil
import yaml
from huggingface_hub.constants import HF_HOME

from serve_app.cluster.launch.ports import reserve_port
from serve_app.cluster.launch.private_ray import ray_environment
from tests.support.programs import ROOT
from tests.support.ray_node import RAY_START
from tests.support.server import Client, kill_tree, wait_for

BIN = Path(sys.executable).parent


def node_environment(folder):
    """At Ray's own niceness of 15, a replica gets a few percent of a core while other suites run."""
    return os.environ | ray_environment(folder) | {"RAY_worker_niceness": "0"}


class StockRay(Client):
    def __init__(self, folder):
        self._folder, self._port, self._nodes = folder, reserve_port(), []
        super().__init__(f"http://127.0.0.1:{self._port}")
        self._env = node_environment(folder) | {"HF_HOME": HF_HOME, "PYTHONUNBUFFERED": "1"}
        self._logs = {}
        self._gcs_port, self._dashboard_port = reserve_port(), reserve_port()

    def start_head(self, *flags):
        ports = [f"--port={self._gcs_port}", f"--dashboard-port={self._dashboard_port}"]
        return self._start("--head", *ports, f"--ray-client-server-port={reserve_port()}", *flags)

    def start_node(self, *flags):
        return self._start(f"--address=127.0.0.1:{self._gcs_port}", *flags)

    def id_of(self, node):
        return re.search(r"started on node (\w+)", self._logs[node].read_text())[1]

    def deploy(self, config):
        path = self._folder / "config.yaml"
        path.write_text(yaml.safe_dump(config | {"http_options": {"host": "127.0.0.1", "port": self._port}}))
        self.serve("deploy", path)

    def serve(self, *arguments):
        command = [BIN / "serve", *arguments, "--address", f"http://127.0.0.1:{self._dashboard_port}"]
        return subprocess.check_output(command, env=self._env, cwd=ROOT, text=True, timeout=180)

    def python(self, source):
        """Run a program that has joined the cluster."""
        join = f"import ray; ray.init('127.0.0.1:{self._gcs_port}', log_to_driver=False)\n"
        subprocess.run(
            [sys.executable, "-c", join + source], env=self._env, cwd=ROOT, check=True, timeout=180
        )

    def until_status_says(self, *texts):
        """Each `serve status` takes a second of CPU, so the wait asks the dashboard, as that command does."""
        url = f"http://127.0.0.1:{self._dashboard_port}/api/serve/applications/"
        headers = {"authorization": f"Bearer {self._env['RAY_AUTH_TOKEN']}"}

        def has_all(text):
            return all(each in " ".join(text.replace("\\", " ").split()) for each in texts)

        wait_for(lambda: has_all(self.http.get(url, headers=headers).text) and has_all(self.serve("status")))

    def lose(self, node):
        self._nodes.remove(node)
        with suppress(psutil.NoSuchProcess):  # one that failed to start must not keep the others alive
            kill_tree([node, *node.children(recursive=True)])

    def stop(self):
        for node in self._nodes[::-1]:
            self.lose(node)

    def _start(self, *flags):
        log_path = self._folder / f"node-{uuid4().hex}.log"
        common = ["--block", "--object-store-memory=100000000", "--dashboard-agent-listen-port=0"]
        common += ["--min-worker-port=0", "--max-worker-port=0"]
        with log_path.open("w") as log:
            node = psutil.Popen([*RAY_START, *common, *flags], env=self._env, stdout=log, stderr=log)
        self._nodes.append(node)
        self._logs[node] = log_path
        wait_for(lambda: "Ray runtime started" in log_path.read_text() or node.poll() is not None, 180)
        assert node.poll() is None, log_path.read_text()
        return node


@contextmanager
def stock_ray(*head_flags):
    with tempfile.TemporaryDirectory() as name:
        cluster = StockRay(Path(name))
        try:
            cluster.start_head(*head_flags)
            yield cluster
        finally:
            cluster.stop()
