"""`POST /invocations`, the one route through which SageMaker sends every kind of request."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from fastapi import APIRouter, Request
from starlette.responses import Response

from serve_app.core.errors import InvalidRequest
from serve_app.gateway.api.http.body import peek_json
from serve_app.gateway.api.http.errors import OpenAIError
from serve_app.gateway.api.http.openapi import describe
from serve_app.gateway.frontend.keys import check_access
from serve_app.gateway.frontend.service import Service

PATH = "/invocations"
_ADAPTER_HEADER = "X-Amzn-SageMaker-Adapter-Identifier"
_EMBEDDINGS = "/v1/embeddings"
# A field that only one route's bodies have.
_ROUTES = {
    "messages": "/v1/chat/completions",
    "prompt": "/v1/completions",
    "input": _EMBEDDINGS,
    "query": "/rerank",
    **dict.fromkeys(("queries", "text_1", "data_1"), "/score"),
}


def _path_for(document: Mapping[str, Any], service: Service, key_name: str) -> str:
    fields = [name for name in _ROUTES if document.get(name) is not None]
    if len(fields) != 1:
        raise InvalidRequest(f"Give exactly one of: {', '.join(_ROUTES)}. It tells the kind of request.")
    if fields == ["messages"]:
        name = document.get("model")
        named = service.names.find(name) if name and isinstance(name, str) else None
        if name:
            check_access(service.live(), key_name, named)
        tasks = {model.task for model in ([named.model] if named else service.settings.models)}
        if "embed" in tasks and "generate" not in tasks:
            return _EMBEDDINGS
    return _ROUTES[fields[0]]


def router(service: Service, endpoints: Mapping[str, Callable[[Request], Awaitable[Response]]]) -> APIRouter:
    """`endpoints` are the other routes' functions, by path."""
    routes = APIRouter(tags=["vLLM"], default_response_class=Response)
    events = ("text/event-stream", "With `stream`: that route's events.")

    @routes.post(
        PATH, openapi_extra=describe(dict[str, Any], dict[str, Any], stream=events, error=OpenAIError)
    )
    async def invoke(request: Request) -> Response:
        """A body for chat, completions, embeddings, reranking or scoring, answered as that route would."""
        if _ADAPTER_HEADER in request.headers:
            raise InvalidRequest(f"{_ADAPTER_HEADER} is not supported. Name the adapter in 'model'.")
        document = await peek_json(request, service.live().limits)
        return await endpoints[_path_for(document, service, request.state.key_name)](request)

    return routes
