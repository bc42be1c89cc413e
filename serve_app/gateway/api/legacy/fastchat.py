"""The FastChat format, as early DB-GPT used it."""

from fastapi import APIRouter, Request
from msgspec import Struct
from msgspec.json import encode
from starlette.responses import Response

from serve_app.config.model import ModelSettings
from serve_app.core.errors import ForebayError, InvalidRequest
from serve_app.core.request import GREEDY_BELOW, Sampling
from serve_app.gateway.api.http.body import read_body
from serve_app.gateway.api.http.connection import WhileConnected
from serve_app.gateway.api.http.errors import error_response, plain_form
from serve_app.gateway.api.http.exchange import fields_named, json_reply, served_model
from serve_app.gateway.api.http.fields import Integer, Number, Stop, stop_strings
from serve_app.gateway.api.http.openapi import describe
from serve_app.gateway.api.http.streaming import StreamedReply
from serve_app.gateway.api.legacy.shared import CumulativeFraming, PromptRequest
from serve_app.gateway.frontend.embedding import EmbedOptions
from serve_app.gateway.frontend.generation import Generation
from serve_app.gateway.frontend.names import Named
from serve_app.gateway.frontend.service import Service
from serve_app.gateway.frontend.task import NO_LIMIT

_FRAMES = (
    "application/octet-stream",
    'Frames of {"text": echo and completion so far, "error_code": 0}, each ended by a zero byte. '
    "A failure has error_code 1 and its message in text. A prompt that was cut adds truncated: true.",
)


class FastChatRequest(PromptRequest):
    temperature: Number = 1.0
    max_new_tokens: Integer = 256
    stop: Stop | None = None


class FastChatReply(Struct, omit_defaults=True):
    response: str
    truncated: bool = False  # the prompt lost its oldest tokens


class EmbeddingReply(Struct, omit_defaults=True):
    response: list[float]
    truncated: bool = False  # the text lost its end


class FastChatFraming(CumulativeFraming):
    media_type = _FRAMES[0]
    form = b'{"text": "%b", "error_code": 0}\0'

    def failure(self, error: ForebayError) -> bytes:
        return _error_frame(error)


class TruncatedFraming(FastChatFraming):
    form = b'{"text": "%b", "error_code": 0, "truncated": true}\0'


def _error_frame(error: ForebayError) -> bytes:
    return encode({"text": str(error), "error_code": 1}) + b"\0"


def error_form(error: ForebayError) -> Response:
    return error_response(error, _error_frame(error), FastChatFraming.media_type)


ERROR_FORMS = {"/generate_stream": error_form, "/embedding": plain_form}


async def prepare_fastchat(service: Service, request: Request, body: FastChatRequest) -> Generation:
    with fields_named({"max_tokens": "max_new_tokens"}):
        return await body.prepare(
            service,
            request,
            max_tokens=body.max_new_tokens,
            sampling=Sampling(temperature=0.0 if body.temperature < GREEDY_BELOW else body.temperature),
            given=body.model_fields_set,
            stop=stop_strings(body.stop),
            truncate_prompt=True,
        )


def _embedder(service: Service, named: Named | None) -> ModelSettings:
    if named and named.adapter:
        raise InvalidRequest(f"The adapter '{named.name}' serves text generation, not embeddings.", "model")
    if named and named.model.task == "embed":
        return named.model
    if configured := service.live().dialects.embedding_model:
        return service.model(configured, "embed")
    models = service.settings.models
    return named.model if named else next((model for model in models if model.task == "generate"), models[0])


def router(service: Service) -> APIRouter:
    routes = APIRouter(tags=["FastChat"], default_response_class=Response)

    @routes.post("/generate_stream", openapi_extra=describe(FastChatRequest, stream=_FRAMES, error=None))
    async def generate_frames(request: Request) -> Response:
        """Stream a completion after an echo of the prompt. A long prompt loses its oldest tokens."""
        live = service.live()
        body = await read_body(request, live.limits, FastChatRequest.parse)
        run = await prepare_fastchat(service, request, body)
        framing = TruncatedFraming if run.prompts[0].truncated else FastChatFraming
        # Clients skip len(prompt) + 1 - 3 * prompt.count("</s>") characters, which fixes the echo's length.
        return StreamedReply(run, framing(body.prompt.replace("</s>", " "), spaced=True), live)

    @routes.post("/embedding", openapi_extra=describe(PromptRequest, EmbeddingReply))
    async def embedding(request: Request) -> Response:
        """The mean of the model's input embeddings, or the vector of `dialects.embedding_model`."""
        body = await read_body(request, service.live().limits, PromptRequest.parse)
        model = _embedder(service, served_model(service, body.model, request.state.key_name))
        request.state.model = model.name
        pooled = model.task == "embed"
        options = EmbedOptions(keep_tokens=NO_LIMIT if pooled else None)
        with fields_named({"input": "prompt"}):
            async with WhileConnected(request.receive):
                result = await service.embed(
                    [body.prompt],
                    options,
                    model=model.name,
                    key_name=request.state.key_name,
                    method="pooled" if pooled else "input_mean",
                )
        return json_reply(EmbeddingReply(result.vectors[0], result.truncated[0]))

    return routes
