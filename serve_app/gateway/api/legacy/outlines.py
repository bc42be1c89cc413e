"""The API format of Outlines' server, and of vLLM's old demo server."""

from fastapi import Request
from msgspec import Struct
from pydantic import Field
from starlette.responses import Response

from serve_app.core.errors import ForebayError
from serve_app.core.prompt import Constraint, JsonSchema, Regex
from serve_app.gateway.api.http.errors import plain_body
from serve_app.gateway.api.http.exchange import collect, json_reply, prepare, served_name
from serve_app.gateway.api.http.fields import ModelHint, Schema
from serve_app.gateway.api.http.sampling import OutlinesSampling, likeliest
from serve_app.gateway.api.http.streaming import StreamedReply
from serve_app.gateway.api.legacy.cumulative import CumulativeFraming
from serve_app.gateway.frontend.service import Service

FRAMES = (
    "application/octet-stream",
    'Frames of {"text": [prompt and completion so far, ...]} or {"error": message}, '
    "each ended by a zero byte.",
)


class OutlinesRequest(OutlinesSampling):
    prompt: str
    stream: bool = False
    json_schema: Schema | None = Field(None, alias="schema")
    """It wins over `regex`."""
    regex: str | None = None
    model: ModelHint = None

    def constraint(self) -> Constraint | None:
        if self.json_schema is not None:
            return JsonSchema(self.json_schema)
        return None if self.regex is None else Regex(self.regex)


class OutlinesReply(Struct):
    text: list[str]


class OutlinesFraming(CumulativeFraming):
    media_type = FRAMES[0]
    form = b'{"text": ["%b"]}\0'

    def failure(self, error: ForebayError) -> bytes:
        return plain_body(error) + b"\0"


async def generate(service: Service, request: Request, body: OutlinesRequest) -> Response:
    """This API format's side of `/generate`."""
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
