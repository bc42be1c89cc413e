"""A `forebay up` for a benchmark to drive."""

import copy
import signal
import sys
import tempfile
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import yaml

from load.bench.child import ROOT, Child, child
from load.client import Client
from load.fleet import model_status
from serve_app.cluster.launch.ports import reserve_port

Status = dict[str, Any]


class Config:
    """One of the files in `configs/`, to be changed in memory."""

    def __init__(self, name: str) -> None:
        self.document: dict[str, Any] = yaml.safe_load((ROOT / "configs" / name).read_bytes())
        application = self.document["applications"][0]
        self.models: list[dict[str, Any]] = application["args"]["models"]
        self.live: dict[str, Any] = application["deployments"][0]["user_config"]
        self.at_zero: list[str] = []  # models that `scale` leaves with no replica until they are asked

    @property
    def model(self) -> dict[str, Any]:
        return self.models[0]

    def scale(self, least: int, most: int | None = None, **more: Any) -> None:
        """Set the bounds of every model."""
        bounds = {"min_replicas": least, "max_replicas": most or least, "reserve": False, **more}
        self.live["scaling"] = {model.get("name", model["model"]): copy.copy(bounds) for model in self.models}
        self.live["scaling"] |= {name: {"min_replicas": 0} for name in self.at_zero}

    def write(self, path: Path) -> None:
        path.write_text(yaml.safe_dump(self.document))


@dataclass(frozen=True)
class Forebay:
    url: str
    child: Child
    config: Config
    config_path: Path
    api_key: str | None

    def apply_config(self) -> None:
        """Have the server read its changed `config`. This does not wait for the effect."""
        self.config.write(self.config_path)
        self.child.process.send_signal(signal.SIGHUP)

    async def status(self, model: str = "sim") -> Status:
        return await model_status(Client(self.url, api_key=self.api_key), model)

    async def until(
        self, what: str, holds: Callable[[Status], object], model: str = "sim", timeout_s: float = 180
    ) -> None:
        async def check() -> object:
            return holds(await self.status(model))

        await self.child.until(what, check, timeout_s)

    async def until_at_rest(self, replicas: int, model: str = "sim", timeout_s: float = 180) -> None:
        what = f"rest with {replicas} replicas"
        await self.until(what, lambda status: at_rest(status, replicas), model, timeout_s)

    async def until_dropped(self, replica_id: str) -> None:
        def dropped(status: Status) -> bool:
            return all(r["id"] != replica_id or r["state"] != "running" for r in status["replicas"])

        await self.until("drop a lost replica", dropped)

    async def gateway(self) -> psutil.Process:
        status = await Client(self.url, api_key=self.api_key).get("/status")
        return psutil.Process(status["gateway_pids"][0])


def at_rest(status: Status, replicas: int) -> bool:
    states = [(replica["state"], replica["running"]) for replica in status["replicas"]]
    return (
        [each for each in states if each[0] != "asleep"] == [("running", 0)] * replicas
        and not status["queued"]
        and not status["running"]
    )


@asynccontextmanager
async def forebay_up(
    config: Config,
    *,
    keys: Mapping[str, str] | None = None,
    python: Path | str = sys.executable,
    env: Mapping[str, str] | None = None,
    idle: bool = True,
    gpus: int | None = None,
    checkout: Path = ROOT,
) -> AsyncIterator[Forebay]:
    """Enter once it serves, and with `idle` once every model rests at its `min_replicas`.

    `keys` are secrets by name.
    """
    port = reserve_port()
    with tempfile.TemporaryDirectory(prefix="forebay-bench-") as folder:
        config.write(path := Path(folder) / "config.yaml")
        env = {"FOREBAY_STATE_DIR": folder, **(env or {})}
        if keys:
            env["FOREBAY_API_KEYS"] = ",".join(f"{name}:{secret}" for name, secret in keys.items())
        command = [python, "-m", "serve_app", "up", path, "--port", port, *(("--gpus", gpus) if gpus else ())]
        async with child("forebay up", command, env, checkout) as process:
            any_key = next(iter(keys.values())) if keys else None
            server = Forebay(f"http://127.0.0.1:{port}", process, config, path, any_key)

            async def announced() -> bool:
                return server.url in process.output

            await process.until("start", announced, timeout_s=1800)
            for model, bounds in config.live["scaling"].items() if idle else ():
                if model not in config.at_zero:
                    await server.until_at_rest(bounds["min_replicas"], model)
            yield server
