"""The textbook Ray Serve app: an ingress, and a streaming handle that carries each token."""

from collections.abc import AsyncIterator
from typing import Any

from fastapi import FastAPI, Request
from fastapi.responses import StreamingResponse
from ray import serve

from load.bench.baselines.fake_engine import FakeEngine, frames

api = FastAPI()


class Worker:
    def __init__(self) -> None:
        self._engine = FakeEngine()

    async def generate(self, max_tokens: int) -> AsyncIterator[str]:
        async for word in self._engine.generate(max_tokens):
            yield word


@serve.ingress(api)
class Ingress:
    def __init__(self, worker: Any) -> None:
        self._worker = worker.options(stream=True)

    @api.get("/v1/models")
    async def models(self) -> dict[str, object]:
        return {"object": "list", "data": [{"id": "sim", "object": "model"}]}

    @api.post("/v1/completions")
    async def complete(self, request: Request) -> StreamingResponse:
        body = await request.json()
        words = self._worker.generate.remote(body["max_tokens"])
        return StreamingResponse(frames(body, words), media_type="text/event-stream")


def _deployment(code: type, **options: Any) -> Any:
    # Serve's default of 5 requests a replica would measure a limit and not a cost.
    return serve.deployment(max_ongoing_requests=4096, ray_actor_options={"num_cpus": 0}, **options)(code)


app = _deployment(Ingress).bind(_deployment(Worker, num_replicas=2).bind())
