"""The Predict format: a prompt in, bare text out."""

from fastapi import APIRouter, Request
from starlette.responses import Response

from serve_app.core.errors import ForebayError, InvalidRequest
from serve_app.core.request import Sampling
from serve_app.gateway.api.http.body import read_body
from serve_app.gateway.api.http.errors import PlainError, error_response, plain_body
from serve_app.gateway.api.http.openapi import describe
from serve_app.gateway.api.http.streaming import Framing, StreamedReply
from serve_app.gateway.api.legacy.shared import PromptRequest
from serve_app.gateway.frontend.service import Service
from serve_app.gateway.frontend.task import Delta

_TEXT = ("text/plain", 'The completion, in chunks. A failure adds a last line of {"error": message}.')


class NoPrompt(InvalidRequest):
    pass


class PredictRequest(PromptRequest):
    prompt: str = ""


class PredictFraming(Framing):
    media_type = "text/plain"

    def frame(self, delta: Delta) -> bytes:
        return delta.text.encode()

    def failure(self, error: ForebayError) -> bytes:
        return b"\n" + plain_body(error)


def error_form(error: ForebayError) -> Response:
    return error_response(error, plain_body(error), status=200 if isinstance(error, NoPrompt) else None)


ERROR_FORMS = {"/predict": error_form}


def router(service: Service) -> APIRouter:
    routes = APIRouter(tags=["Predict"], default_response_class=Response)

    @routes.post("/predict", openapi_extra=describe(PredictRequest, PlainError, stream=_TEXT))
    async def predict(request: Request) -> Response:
        """Stream a short completion. A missing or empty prompt gets status 200 and a JSON error."""
        live = service.live()
        body = await read_body(request, live.limits, PredictRequest.parse)
        if not body.prompt:
            raise NoPrompt("Prompt is required", "prompt")
        settings = live.dialects
        run = await body.prepare(
            service,
            request,
            max_tokens=settings.predict_max_tokens,
            sampling=Sampling(temperature=settings.predict_temperature, top_p=settings.predict_top_p),
            given=("temperature", "top_p"),
        )
        return StreamedReply(run, PredictFraming(), live)

    return routes
