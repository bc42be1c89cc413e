"""The routes for probes, scrapers and operators. None of them wakes a model."""

import asyncio
from contextlib import suppress

from fastapi import APIRouter, Request
from msgspec import Struct
from starlette.responses import Response

from serve_app.core.errors import Forbidden, Unauthorized, Unavailable
from serve_app.core.status import Status
from serve_app.gateway.api.http.exchange import json_reply
from serve_app.gateway.api.http.openapi import describe
from serve_app.gateway.frontend.service import Service

_METRICS = ("text/plain", "Prometheus's text format.")


class Version(Struct):
    version: str


class Load(Struct):
    server_load: int


def router(service: Service, version: str) -> APIRouter:
    backend = service.backend
    routes = APIRouter(tags=["Monitoring"], default_response_class=Response)

    @routes.head("/health", include_in_schema=False)
    @routes.get("/ping", openapi_extra=describe(), name="ping")  # SageMaker's name for it
    @routes.get("/health", openapi_extra=describe())
    async def health(request: Request) -> Response:
        """An empty 200 while requests can be served, else 503. Only an operator is told the cause."""
        problems = [f"{model.name}: {model.problem}" for model in backend.status().models if model.problem]
        if not problems:
            return Response()
        headers = dict(request.scope["headers"])
        with suppress(Unauthorized, Forbidden):
            name = service.keys.identify(headers.get(b"authorization"), headers.get(b"x-api-key"))
            if service.keys.is_operator(name):
                raise Unavailable("\n".join(problems))
        raise Unavailable("The server is not ready. /status tells an operator why.")

    @routes.get("/status", openapi_extra=describe(reply=Status))
    async def status() -> Response:
        """Each model's queue, replicas and latest scaling decisions, each GPU and each adapter."""
        status = backend.status()
        status.adapters = await service.adapters.describe(status)
        return json_reply(status)

    @routes.get("/load", openapi_extra=describe(reply=Load))
    async def load() -> Response:
        """The generations that are queued or running, for all models, in vLLM's shape."""
        return json_reply(Load(sum(model.queued + model.running for model in backend.status().models)))

    @routes.get("/version", openapi_extra=describe(reply=Version))
    async def own_version() -> Response:
        """Forebay's version."""
        return json_reply(Version(version))

    @routes.get("/metrics", openapi_extra=describe(stream=_METRICS))
    async def metrics() -> Response:
        """The whole cluster's metrics."""
        pieces = []
        for piece in backend.exposition():
            pieces.append(piece)
            await asyncio.sleep(0)
        return Response(b"".join(pieces), media_type="text/plain; version=0.0.4")

    return routes
