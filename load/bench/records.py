"""What the access log and traces cost a gateway."""

import asyncio
import gc
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from http.server import BaseHTTPRequestHandler, HTTPServer
from statistics import median
from threading import Thread
from time import process_time
from typing import Any
from unittest.mock import patch

from msgspec.json import encode

from load.bench.result import Count, Figure, Result, Rounds, in_turn, medians
from load.bench.streams import fresh_request
from load.client import LoadError
from serve_app.config.live import LiveSettings
from serve_app.config.settings import Settings
from serve_app.engines import create_engine
from serve_app.gateway.api.app import create_app
from serve_app.local import local_service

_CLIENTS = 16
SETTINGS = Settings.model_validate(
    {"models": [{"model": "sim", "engine": "simulated", "simulated": {"step_ms": 0}}]}
)


async def records(rounds: Rounds = 7, requests: Count = 1600, tokens: Count = 8) -> Result:
    """CPU time for a request with the access log on, and with traces on, in one process with no Ray."""
    with tempfile.TemporaryDirectory() as folder, _collector() as endpoint:
        tracing = {"OTEL_EXPORTER_OTLP_ENDPOINT": endpoint, "OTEL_EXPORTER_OTLP_PROTOCOL": "http/protobuf"}
        measure = partial(_cpu_us, requests, tokens)
        sides = {
            "neither": partial(measure, {}, {}),
            "access log": partial(measure, {"access_log": f"{folder}/log"}, {}),
            "traces": partial(measure, {}, tracing),
        }
        await in_turn(sides, 1)
        runs = await in_turn(sides, rounds)
    added = [
        Figure(
            f"{name} adds, µs", median(on - off for on, off in zip(runs[name], runs["neither"], strict=True))
        )
        for name in ("access log", "traces")
    ]
    return Result([*medians(runs, "µs a request"), *added], runs)


async def _cpu_us(requests: int, tokens: int, http: dict[str, str], variables: dict[str, str]) -> float:
    async with local_service(SETTINGS, LiveSettings.model_validate({"http": http}), create_engine) as service:
        with patch.dict(os.environ, variables):
            app = create_app(service)
        return await cpu_us_each(app, requests, tokens)


async def cpu_us_each(app: Any, requests: int, tokens: int) -> float:
    """Of every thread, so the writing and the exporting count."""
    body, each = encode(fresh_request(tokens)), max(requests // _CLIENTS, 1)

    async def client() -> None:
        for _ in range(each):
            await _post(app, body)

    await _post(app, body)
    gc.collect()  # or the garbage of building the app is charged to whichever side meets a collection
    start = process_time()
    await asyncio.gather(*(client() for _ in range(_CLIENTS)))
    await app.state.records.close()
    return (process_time() - start) / (each * _CLIENTS) * 1e6


async def _post(app: Any, body: bytes) -> None:
    incoming: asyncio.Queue[dict[str, Any]] = asyncio.Queue()
    incoming.put_nowait({"type": "http.request", "body": body})

    async def send(message: dict[str, Any]) -> None:
        if message.get("status", 200) != 200:
            raise LoadError(f"A request got status {message['status']}.")

    scope = {"type": "http", "method": "POST", "path": "/v1/completions", "headers": [], "query_string": b""}
    await app(scope, incoming.get, send)


@contextmanager
def _collector() -> Iterator[str]:
    class Discard(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            self.rfile.read(int(self.headers["content-length"]))
            self.send_response_only(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Discard) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
