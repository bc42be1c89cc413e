"""`POST /generate`, which two formats claim. FastChat requires `max_new_tokens` and Outlines rejects it."""

from typing import Any

from fastapi import APIRouter, Request
from starlette.responses import Response

from serve_app.core.errors import InvalidRequest
from serve_app.gateway.api.http.body import read_body
from serve_app.gateway.api.http.errors import plain_form
from serve_app.gateway.api.http.fields import LenientBody
from serve_app.gateway.api.http.openapi import describe
from serve_app.gateway.api.legacy import fastchat, outlines
from serve_app.gateway.api.legacy.fastchat import FastChatReply, FastChatRequest
from serve_app.gateway.api.legacy.outlines import OutlinesReply, OutlinesRequest
from serve_app.gateway.frontend.service import Service

ERROR_FORMS = {"/generate": plain_form}


class _StreamFlag(LenientBody):
    stream: bool = False


def _decode(document: dict[str, Any]) -> FastChatRequest | OutlinesRequest:
    if "max_new_tokens" not in document:
        return OutlinesRequest.parse(document)
    clashes = [key for key in ("schema", "regex", "max_tokens") if document.get(key) is not None]
    if _StreamFlag.parse(document).stream:
        clashes.append("stream")
    if clashes:
        raise InvalidRequest(
            f"'max_new_tokens' (FastChat) clashes with '{clashes[0]}' (Outlines). Use 'max_tokens' in its "
            f"place, or leave '{clashes[0]}' out. FastChat streams at /generate_stream.",
            clashes[0],
        )
    return FastChatRequest.parse(document)


def router(service: Service) -> APIRouter:
    routes = APIRouter(tags=["Outlines", "FastChat"], default_response_class=Response)
    operation = describe(
        OutlinesRequest | FastChatRequest, (OutlinesReply, FastChatReply), stream=outlines.FRAMES
    )

    @routes.post("/generate", openapi_extra=operation)
    async def generate(request: Request) -> Response:
        """Complete a prompt: as FastChat does if the body has `max_new_tokens`, else as Outlines does."""
        body = await read_body(request, service.live().limits, _decode)
        if isinstance(body, FastChatRequest):
            return await fastchat.generate(service, request, body)
        return await outlines.generate(service, request, body)

    return routes
