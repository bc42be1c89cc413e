"""`POST /generate`, as Outlines' server and vLLM's old demo server have it.

FastChat has the same path. It requires `max_new_tokens`, which Outlines rejects, so that tells them apart.
"""

from typing import Any, ClassVar

from fastapi import APIRouter, Request
from msgspec import Struct
from pydantic import Field
from starlette.responses import Response

from serve_app.core.errors import ForebayError, InvalidRequest
from serve_app.core.prompt import Constraint, JsonSchema, Regex
from serve_app.gateway.api.http.body import read_body
from serve_app.gateway.api.http.errors import plain_body, plain_form
from serve_app.gateway.api.http.exchange import collect, json_reply, prepare, served_name
from serve_app.gateway.api.http.fields import LenientBody, ModelHint, Schema
from serve_app.gateway.api.http.openapi import describe
from serve_app.gateway.api.http.sampling import OutlinesSampling, likeliest
from serve_app.gateway.api.http.streaming import StreamedReply
from serve_app.gateway.api.legacy.fastchat import FastChatReply, FastChatRequest, prepare_fastchat
from serve_app.gateway.api.legacy.shared import CumulativeFraming
from serve_app.gateway.frontend.service import Service

ERROR_FORMS = {"/generate": plain_form}
_FRAMES = (
    "application/octet-stream",
    'Frames of {"text": [prompt and completion so far, ...]} or {"error": message}, '
    "each ended by a zero byte.",
)


class OutlinesRequest(OutlinesSampling):
    hints: ClassVar[frozenset[str]] = frozenset(
        {"logprobs", "prompt_logprobs", "length_penalty", "early_stopping"}
    )

    prompt: str
    stream: bool = False
    json_schema: Schema | None = Field(None, alias="schema")
    """It wins over `regex`."""
    regex: str | None = None
    model: ModelHint = None

    @property
    def ignored(self) -> list[str]:
        has_both = self.json_schema is not None and self.regex is not None
        return [*super().ignored, "regex"] if has_both else super().ignored

    def constraint(self) -> Constraint | None:
        if self.json_schema is not None:
            return JsonSchema(self.json_schema)
        return None if self.regex is None else Regex(self.regex)


class OutlinesReply(Struct):
    text: list[str]


class OutlinesFraming(CumulativeFraming):
    media_type = _FRAMES[0]
    form = b'{"text": ["%b"]}\0'

    def failure(self, error: ForebayError) -> bytes:
        return plain_body(error) + b"\0"


async def _generate(service: Service, request: Request, body: OutlinesRequest) -> Response:
    live = service.live()
    task = body.task(
        [body.prompt],
        live.limits,
        stream=body.stream,
        model=served_name(service, body.model, request.state.key_name),
        key_name=request.state.key_name,
        constraint=body.constraint(),
    )
    run = await prepare(service, request, task)
    if body.stream:
        return StreamedReply(run, OutlinesFraming(body.prompt, body.n), live)
    choices = likeliest(await collect(request, run), body.n)
    return json_reply(OutlinesReply([body.prompt + choice.text for choice in choices]))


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
    operation = describe(OutlinesRequest | FastChatRequest, (OutlinesReply, FastChatReply), stream=_FRAMES)

    @routes.post("/generate", openapi_extra=operation)
    async def generate(request: Request) -> Response:
        """Complete a prompt: as FastChat does if the body has `max_new_tokens`, else as Outlines does."""
        body = await read_body(request, service.live().limits, _decode)
        if isinstance(body, FastChatRequest):
            [choice] = await collect(request, run := await prepare_fastchat(service, request, body))
            return json_reply(FastChatReply(choice.text, run.prompts[0].truncated))
        return await _generate(service, request, body)

    return routes
