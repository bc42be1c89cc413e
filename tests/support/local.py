"""Forebay in the test's own process."""

import asyncio
import socket
from contextlib import asynccontextmanager

import uvicorn
from fastapi import FastAPI

from serve_app.cluster.hooks.chunks import chunk_writer
from serve_app.cluster.hooks.plain_routes import shorten_plain_routes
from serve_app.config.live import LiveSettings
from serve_app.config.settings import Settings
from serve_app.gateway.api.http.streaming import OPEN_WRITER, SERVER_SEND
from serve_app.local import local_service
from tests.support.scriptable import create_scriptable


def simulated_service(model=None, live=None, more_models=(), **settings):
    """A service whose first model is `sim`. Its steps take 1 ms unless `model` says otherwise."""
    models = [{"model": "sim", **(model or {})}, *more_models]
    models = [
        {"engine": "simulated", **each, "simulated": {"step_ms": 1, **each.get("simulated", {})}}
        for each in models
    ]
    return local_service(Settings(models=models, **settings), LiveSettings(**(live or {})), create_scriptable)


@asynccontextmanager
async def serve_http(app):
    if isinstance(app, FastAPI):
        shorten_plain_routes(app)
    listener = socket.create_server(("127.0.0.1", 0))
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    async def ingress(scope, receive, send):
        scope[SERVER_SEND], scope[OPEN_WRITER] = send, lambda: chunk_writer(send)  # as a gateway's does
        await app(scope, receive, send)

    config = uvicorn.Config(ingress, log_level="warning", lifespan="off", timeout_graceful_shutdown=1)
    config.load()
    server = uvicorn.Server(config)
    server.lifespan = config.lifespan_class(config)
    await server.startup([listener])
    try:
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"
    finally:
        server.force_exit = True
        await server.shutdown([listener])


async def until(condition, timeout_s=60):
    """Wait for a condition. The time-out only keeps a broken test from hanging."""
    async with asyncio.timeout(timeout_s):
        while not (value := condition()):
            await asyncio.sleep(0.002)
    return value
