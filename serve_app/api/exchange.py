"""The steps that every dialect takes between its decode and its encode."""

from collections.abc import Sequence
from typing import Literal

from msgspec.json import encode
from starlette.requests import Request
from starlette.responses import Response

from serve_app.api.connection import WhileConnected
from serve_app.config.model import ModelSettings
from serve_app.pipeline.service import Run, Service
from serve_app.pipeline.task import Delta, Embeddings, Task


def served_model(service: Service, hint: object) -> ModelSettings | None:
    """The model that `hint` names. The older dialects' clients send their old server's names too."""
    return next((model for model in service.settings.models if model.name == hint), None)


def served_name(service: Service, hint: object) -> str | None:
    return model.name if (model := served_model(service, hint)) else None


async def prepare(service: Service, request: Request, task: Task) -> Run:
    request.state.model = service.model(task.model).name
    return await service.prepare(task)


async def collect(request: Request, run: Run) -> list[Delta]:
    async with WhileConnected(request.receive):
        return await run.collect()


async def embed(
    service: Service,
    request: Request,
    inputs: Sequence[str | list[int]],
    model: ModelSettings,
) -> Embeddings:
    """An embedding model gives its own vectors, and a language model the mean of its input embeddings."""
    request.state.model = model.name
    method: Literal["pooled", "input_mean"] = "pooled" if model.task == "embed" else "input_mean"
    async with WhileConnected(request.receive):
        return await service.embed(inputs, model=model.name, key_name=request.state.key_name, method=method)


def json_reply(content: object) -> Response:
    return Response(encode(content), media_type="application/json")


def escaped(text: str) -> bytes:
    """Text as it stands inside a JSON string. Cumulative frames add to it, and never encode it again."""
    return encode(text)[1:-1]
