"""`POST /tokenize` and `/detokenize`, and `GET /tokenizer_info`, in vLLM's shapes. They wake no model."""

from typing import Annotated, ClassVar

from fastapi import APIRouter, Request
from msgspec import Struct
from pydantic import Field
from starlette.responses import Response

from serve_app.core.errors import InvalidRequest, NotFound
from serve_app.core.prompt import Chat
from serve_app.gateway.api.http.body import read_body
from serve_app.gateway.api.http.errors import OpenAIError
from serve_app.gateway.api.http.exchange import json_reply, model_for, name_unread
from serve_app.gateway.api.http.fields import FIRST_ERROR, Body, TokenIds
from serve_app.gateway.api.http.openapi import describe
from serve_app.gateway.api.openai.chat_request import ChatTool, Messages, TemplateFields
from serve_app.gateway.frontend.keys import cache_salt
from serve_app.gateway.frontend.service import Service
from serve_app.gateway.frontend.tokenizing import detokenize, tokenize


class TokenizeRequest(TemplateFields):
    """Give `prompt` or `messages`."""

    tolerant: ClassVar[bool] = True
    unsupported: ClassVar[dict[str, str]] = {"chat_template": "Set it in the server's config."}

    model: str | None = None
    prompt: str | None = None
    messages: Messages | None = None
    add_special_tokens: bool | None = None
    """By default true for a prompt, and false for messages, whose template writes its own."""
    return_token_strs: bool = False
    tools: Annotated[list[ChatTool], FIRST_ERROR] = Field(default_factory=list)

    def given(self) -> str | Chat:
        if self.messages is None and self.prompt is not None:
            return self.prompt
        if self.messages is None or self.prompt is not None:
            raise InvalidRequest("Give either 'prompt' or 'messages'.", "prompt")
        return self.chat(self.messages, self.tools)


class TokenizeReply(Struct):
    count: int
    max_model_len: int
    tokens: list[int]
    token_strs: list[str] | None


class DetokenizeRequest(Body):
    tolerant: ClassVar[bool] = True

    model: str | None = None
    tokens: TokenIds


class DetokenizeReply(Struct):
    prompt: str


def router(service: Service) -> APIRouter:
    routes = APIRouter(tags=["vLLM"], default_response_class=Response)

    @routes.post("/tokenize", openapi_extra=describe(TokenizeRequest, TokenizeReply, error=OpenAIError))
    async def create_tokens(request: Request) -> Response:
        """The token ids of a prompt or a conversation, also of one that exceeds the context."""
        limits = service.live().limits
        body = await read_body(request, limits, TokenizeRequest.parse)
        model = model_for(service, request, body.model, None)
        special = body.messages is None if body.add_special_tokens is None else body.add_special_tokens
        salt = cache_salt(service.live(), request.state.key_name, None)
        given = await service.illustrated(body.given(), model, request.state.key_name, salt)
        name_unread(request, given)
        ids, names = await tokenize(given, model, limits, special=special, names=body.return_token_strs)
        return json_reply(TokenizeReply(len(ids), model.context_tokens, ids, names))

    @routes.post("/detokenize", openapi_extra=describe(DetokenizeRequest, DetokenizeReply, error=OpenAIError))
    async def create_text(request: Request) -> Response:
        """The text of token ids, special tokens included."""
        limits = service.live().limits
        body = await read_body(request, limits, DetokenizeRequest.parse)
        model = model_for(service, request, body.model, None)
        return json_reply(DetokenizeReply(await detokenize(body.tokens, model, limits)))

    @routes.get("/tokenizer_info", openapi_extra=describe(reply=dict[str, str | int], error=OpenAIError))
    async def describe_tokenizer(request: Request, model: str | None = None) -> Response:
        """The tokenizer's class and named tokens, and the chat template in use."""
        if not service.live().http.tokenizer_info:
            raise NotFound("/tokenizer_info is off, as it shows the chat template. Set http.tokenizer_info.")
        served = model_for(service, request, model, None)
        info = {"tokenizer_class": served.text.tokenizer_class, "model_max_length": served.context_tokens}
        if template := served.family.templates.get("default"):
            info["chat_template"] = template.source
        return json_reply(info | served.text.named_tokens)

    return routes
