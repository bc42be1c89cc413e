"""`POST /v1/messages` and `POST /v1/messages/count_tokens`."""

from collections.abc import Callable
from functools import partial

from fastapi import APIRouter, Request
from msgspec import Struct
from starlette.responses import Response

from serve_app.gateway.api.anthropic.reply import (
    AnthropicError,
    AnthropicMessage,
    MessageWriter,
    anthropic_form,
)
from serve_app.gateway.api.anthropic.request import MessagesCountRequest, MessagesRequest
from serve_app.gateway.api.http.body import read_body
from serve_app.gateway.api.http.exchange import (
    collect,
    fields_named,
    json_reply,
    model_for,
    name_unread,
    prepare,
)
from serve_app.gateway.api.http.openapi import describe
from serve_app.gateway.api.http.streaming import EVENT_STREAM, StreamedReply
from serve_app.gateway.frontend.prompts import off_loop_if_large
from serve_app.gateway.frontend.service import Service
from serve_app.gateway.frontend.task import Task
from serve_app.gateway.frontend.tokenizing import count_tokens

ERROR_FORMS = dict.fromkeys(("/v1/messages", "/v1/messages/count_tokens"), anthropic_form)
_EVENTS = (EVENT_STREAM, "With `stream`: named events from message_start to message_stop, or to error.")


class TokenCount(Struct):
    input_tokens: int


async def _task(request: Request, body: MessagesCountRequest, build: Callable[[str], Task]) -> Task:
    blocks = [body.system, body.tools, [turn.content for turn in body.messages]]
    return await off_loop_if_large(partial(build, request.state.key_name), blocks)


def router(service: Service) -> APIRouter:
    routes = APIRouter(tags=["Anthropic"], default_response_class=Response)
    creation = describe(MessagesRequest, AnthropicMessage, stream=_EVENTS, error=AnthropicError)
    counting = describe(MessagesCountRequest, TokenCount, error=AnthropicError)

    @routes.post("/v1/messages", openapi_extra=creation)
    async def create_message(request: Request) -> Response:
        """Answer a conversation, or continue the answer that ends it."""
        live = service.live()
        body = await read_body(request, live.limits, MessagesRequest.parse)
        with fields_named({"stop": "stop_sequences"}):
            run = await prepare(service, request, await _task(request, body, body.generation_task))
        writer = MessageWriter(body, run)
        if body.stream:
            return StreamedReply(run, writer, live)
        return json_reply(writer.whole(await collect(request, run)))

    @routes.post("/v1/messages/count_tokens", openapi_extra=counting)
    async def count_message_tokens(request: Request) -> Response:
        """Count a prompt's tokens, even beyond the context. It needs no replica."""
        body = await read_body(request, service.live().limits, MessagesCountRequest.parse)
        model_for(service, request, body.model)
        tokens, chat = await count_tokens(service, await _task(request, body, body.task))
        name_unread(request, chat)
        return json_reply(TokenCount(tokens))

    return routes
