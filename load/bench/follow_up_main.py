"""The child of `bench follow-up`: a gateway and a worker in one process, on the port and model given as JSON.

It runs as a script, so that `serve_app` can be another release's. A request for one token is answered at
once, so that the simulated engine's own work on a long prompt is not counted.
"""

import asyncio
import gc
import json
import sys
import tempfile
from typing import Any

import uvicorn
import uvloop
from msgspec import msgpack

from serve_app.config.live import LiveSettings
from serve_app.config.model import ModelSettings
from serve_app.config.settings import Settings
from serve_app.core.events import Event
from serve_app.engines import create_engine
from serve_app.gateway.api.app import create_app
from serve_app.gateway.api.stored import open_stored
from serve_app.local import local_service
from serve_app.protocol.messages import Assignment, Cancellation
from serve_app.worker.engine_runner import EngineRunner

_TOKEN_ID = 100


def _engine(model: ModelSettings) -> Any:
    engine: Any = create_engine(model)
    simulate = engine.submit

    def submit(work: Any, listener: Any) -> Any:
        if getattr(work, "max_tokens", 0) != 1:
            return simulate(work, listener)
        return asyncio.get_running_loop().call_soon(listener.take, Event([_TOKEN_ID], "length")).cancel

    engine.submit = submit
    return engine


def _pay_for_the_link() -> None:
    receive, decode = EngineRunner.receive, msgpack.Decoder(Assignment | Cancellation).decode

    def through_msgpack(runner: EngineRunner, gateway_id: str, message: Any) -> None:
        receive(runner, gateway_id, decode(msgpack.encode(message)))

    EngineRunner.receive = through_msgpack  # type: ignore[assignment, method-assign]


async def _serve(port: int, model: dict[str, Any], folder: str) -> None:
    settings = Settings.model_validate({"models": [model], "jobs": {"path": f"{folder}/jobs.db"}})
    async with local_service(settings, LiveSettings(), _engine) as service, open_stored(service) as stored:
        app = create_app(service, stored)
        # As a gateway does once it has started.
        gc.freeze()
        gc.set_threshold(100_000, 2, 2)
        config = uvicorn.Config(app, port=port, log_level="warning", lifespan="off", timeout_keep_alive=600)
        await uvicorn.Server(config).serve()


if __name__ == "__main__":
    _pay_for_the_link()
    with tempfile.TemporaryDirectory() as name:
        uvloop.run(_serve(int(sys.argv[1]), json.loads(sys.argv[2]), name))
