"""A printed config, as the new cluster of an upgrade, with the chart's variables."""

import asyncio
import subprocess
import sys
from contextlib import ExitStack, suppress
from tempfile import TemporaryDirectory

import httpx
import psutil
import yaml

from tests.support.api import open_api
from tests.support.pods import Cluster
from tests.support.server import Client, wait_for


def start_new_cluster(folder, old_url):
    """The status when a gateway first answers, and each gateway's node and niceness."""
    with TemporaryDirectory(dir="/tmp") as sockets, ExitStack() as stack:
        cluster = Cluster(folder, stack)
        cluster.env |= {"FOREBAY_GATEWAY_PODS": "1", "FOREBAY_SERVICE_URL": old_url}
        port = cluster.address.split(":")[1]
        head = f"--head --port={port} --dashboard-port={cluster.dashboard_port} --temp-dir={sockets}"
        cluster.start("head", {"num-cpus": 0}, head)
        del cluster.env["RAY_worker_niceness"]
        cluster.start(
            "gateway", {"num-cpus": 0, "resources": """'{"gateway": 2}'"""}, f"--address={cluster.address}"
        )
        line = f"serve sim --engine simulated --max-replicas 4 --host 127.0.0.1 --port {cluster.http_port}"
        printed = subprocess.check_output(
            [sys.executable, "-m", "serve_app", *line.split(), "--print-config"]
        )
        cluster.deploy(yaml.safe_load(printed) | {"proxy_location": "HeadOnly"})  # the nodes share one port
        client = Client(f"http://127.0.0.1:{cluster.http_port}")

        def status():
            with suppress(httpx.HTTPError):
                reply = client.http.get("/status")
                return reply.is_success and reply.json()

        first = wait_for(status, 240)
        wait_for(lambda: len(client.status()["gateway_pids"]) == 2)
        pids = client.status()["gateway_pids"]
        return first, [(cluster.node_of(pid), psutil.Process(pid).nice()) for pid in pids]


async def test_a_new_cluster_answers_only_at_the_old_ones_size_and_from_its_gateway_pods(tmp_path):
    async with open_api(live={"scaling": {"sim": {"min_replicas": 2}}}, sockets=True) as old:
        status, gateways = await asyncio.to_thread(start_new_cluster, tmp_path, str(old.base_url))

    assert [replica["state"] for replica in status["models"][0]["replicas"]] == ["running"] * 2
    assert [(node, niceness < 15) for node, niceness in gateways] == [("gateway", True)] * 2
