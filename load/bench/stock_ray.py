"""A cluster from plain `ray start`, and `serve deploy` on it."""

import asyncio
import os
import subprocess
import sys
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import yaml

from load.bench.child import ROOT, Child, child, environment
from load.client import LoadError
from serve_app.cluster.launch.ports import reserve_port
from serve_app.cluster.launch.private_ray import ray_environment

_PROGRAMS = Path(sys.executable).parent


def stock_environment(folder: Path) -> dict[str, str]:
    """Ray's defaults, but on loopback, with its own token and no look-ups."""
    # Ray's processes get a private home, where they would find no downloaded model.
    models = os.environ.get("HF_HOME", str(Path.home() / ".cache" / "huggingface"))
    return {**ray_environment(folder), "RAY_TMPDIR": str(folder), "HF_HOME": models}


@dataclass(frozen=True)
class StockRay:
    head: Child
    url: str
    address: str  # for nodes to join
    dashboard_url: str
    folder: Path
    env: dict[str, str]

    async def run(self, program: str, *arguments: object) -> None:
        """One of Ray's commands."""
        command = list(map(str, (_PROGRAMS / program, *arguments)))
        done = await asyncio.to_thread(
            lambda: subprocess.run(
                command, cwd=ROOT, env=environment(self.env), capture_output=True, text=True
            )
        )
        if done.returncode:
            raise LoadError(f"{program} {arguments[0]} failed: {done.stderr[-1000:]}")

    async def deploy(self, applications: list[dict[str, Any]]) -> None:
        http = {"host": "127.0.0.1", "port": urlsplit(self.url).port}
        document = {"proxy_location": "HeadOnly", "http_options": http, "applications": applications}
        (path := self.folder / "config.yaml").write_text(yaml.safe_dump(document))
        await self.run("serve", "deploy", path, f"--address={self.dashboard_url}")


@asynccontextmanager
async def stock_ray(applications: list[dict[str, Any]]) -> AsyncIterator[StockRay]:
    """Deploy `applications`, and yield the cluster. They may still be starting."""
    http_port, port, dashboard_port = reserve_port(), reserve_port(), reserve_port()
    # The path is short because Ray puts Unix sockets under it.
    with tempfile.TemporaryDirectory(prefix="fb-", ignore_cleanup_errors=True) as name:
        env = {**stock_environment(Path(name)), "FOREBAY_STATE_DIR": name}
        start = [
            *(_PROGRAMS / "ray", "start", "--head", "--block", "--num-cpus=8", "--disable-usage-stats"),
            *(f"--port={port}", f"--dashboard-port={dashboard_port}"),
            *(
                f"--dashboard-agent-listen-port={reserve_port()}",
                "--min-worker-port=0",
                "--max-worker-port=0",
            ),
        ]
        async with child("ray start", start, env) as head:
            url, dashboard_url = f"http://127.0.0.1:{http_port}", f"http://127.0.0.1:{dashboard_port}"
            ray = StockRay(head, url, f"127.0.0.1:{port}", dashboard_url, Path(name), env)

            async def deploy() -> bool:
                if is_up := "Ray runtime started" in head.output:
                    await ray.deploy(applications)
                return is_up

            await head.until("take the config", deploy)
            yield ray
