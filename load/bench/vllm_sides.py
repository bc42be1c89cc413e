"""Three servers for the same vLLM engine: Forebay, `vllm serve` and Ray Serve LLM."""

import json
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Any

from load.bench.child import ROOT, Child, child
from load.bench.forebay import Config, forebay_up
from load.bench.stock_ray import stock_environment
from serve_app.cluster.launch.connections import connection_limits
from serve_app.cluster.launch.ports import reserve_port
from serve_app.cluster.launch.private_ray import fast_mode_environment
from serve_app.core.hooks import SWITCH

OURS, VLLM_SERVE, SERVE_LLM = "Forebay", "vllm serve", "Ray Serve LLM"
_START_S = 1800
_BLOCK_TOKENS = 128


class Device(StrEnum):
    CPU = "cpu"
    CUDA = "cuda"


@dataclass(frozen=True)
class Server:
    url: str
    child: Child


def one_replica(**model: Any) -> Config:
    config = Config("cpu.yaml")
    config.models[:] = [model]
    config.scale(1)
    return config


class Sides:
    """Each method starts one server. An interpreter's path is not resolved, or it would leave its venv."""

    def __init__(self, model: str, device: Device, slots: int, context_tokens: int = 1024) -> None:
        self._model, self._device = model, device
        self._engine: dict[str, Any] = {"max_model_len": context_tokens, "max_num_seqs": slots}
        self.env = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
        if device is Device.CPU:
            self._engine |= {"dtype": "float32", "enforce_eager": True}
            # Ray sets OMP_NUM_THREADS for its workers, so every side is held to the same single thread.
            self.env |= {"VLLM_TARGET_DEVICE": "cpu", "VLLM_CPU_KVCACHE_SPACE": "1"}
            self.env |= {"OMP_NUM_THREADS": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
        else:
            self._engine["gpu_memory_utilization"] = 0.28  # three sides share the GPU

    def limit_cache(self, kv_tokens: int) -> None:
        self._engine |= {
            "block_size": _BLOCK_TOKENS,
            "num_gpu_blocks_override": kv_tokens // _BLOCK_TOKENS + 2,
        }

    @asynccontextmanager
    async def forebay(
        self, python: Path, checkout: Path = ROOT, *, hooks: bool = True
    ) -> AsyncIterator[Server]:
        gpus = int(self._device is Device.CUDA)
        model = {"model": self._model, "name": self._model, "gpus_per_replica": gpus}
        config = one_replica(**model, engine="vllm", vllm=self._engine)
        env = self.env if hooks else self.env | {SWITCH: "all"}
        async with forebay_up(
            config, python=python.absolute(), env=env, idle=False, checkout=checkout
        ) as server:
            yield Server(server.url, server.child)

    @asynccontextmanager
    async def vllm_serve(self, python: Path) -> AsyncIterator[Server]:
        port = reserve_port()
        arguments = {"model": self._model, "host": "127.0.0.1", "port": port, **self._engine}
        arguments |= {"enable_prompt_tokens_details": True}
        flags = [
            "--" + name.replace("_", "-") + ("" if value is True else f"={value}")
            for name, value in (arguments | {"disable_uvicorn_access_log": True}).items()
        ]
        # This module is the server that the `vllm serve` command starts.
        command = [python.absolute(), "-m", "vllm.entrypoints.openai.api_server", *flags]
        async with child(VLLM_SERVE, command, self.env) as process:
            await process.until_serving(url := f"http://127.0.0.1:{port}", _START_S)
            yield Server(url, process)

    @asynccontextmanager
    async def serve_llm(self, python: Path) -> AsyncIterator[Server]:
        """In its fastest documented mode: HAProxy, throughput mode and direct streaming."""
        port = reserve_port()
        arguments = [self._model, port, self._device, json.dumps(self._engine)]
        command = [python.absolute(), "-m", "load.bench.baselines.serve_llm", *arguments]
        with tempfile.TemporaryDirectory(prefix="fb-", ignore_cleanup_errors=True) as name:
            env = fast_mode_environment(Path(name), connection_limits(), haproxy=True)
            del env["RAY_SERVE_HAPROXY_BALANCE_ALGORITHM"]  # Forebay's own additions to HAProxy's config
            env |= {"RAY_SERVE_LLM_ENABLE_DIRECT_STREAMING": "1", **stock_environment(Path(name)), **self.env}
            async with child(SERVE_LLM, command, env) as process:
                await process.until_serving(url := f"http://127.0.0.1:{port}", _START_S)
                yield Server(url, process)
