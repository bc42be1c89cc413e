"""The SSE format: events that each hold the completion so far."""

from fastapi import APIRouter, Request
from starlette.responses import RedirectResponse, Response

from serve_app.core.errors import ForebayError, InvalidRequest
from serve_app.core.request import Sampling
from serve_app.gateway.api.http.body import read_body
from serve_app.gateway.api.http.errors import error_response, plain_body, plain_form
from serve_app.gateway.api.http.exchange import json_reply
from serve_app.gateway.api.http.fields import Integer, Number
from serve_app.gateway.api.http.openapi import describe
from serve_app.gateway.api.http.streaming import DONE, EVENT_STREAM, StreamedReply, event
from serve_app.gateway.api.legacy.shared import CumulativeFraming, PromptRequest
from serve_app.gateway.frontend.service import Service

_EVENTS = (EVENT_STREAM, 'Events of {"text": completion so far} or {"error": message}, then [DONE].')


class SseRequest(PromptRequest):
    max_tokens: Integer = 100
    temperature: Number = 0.7


class SseFraming(CumulativeFraming):
    media_type = EVENT_STREAM
    form = b'data: {"text": "%b"}\n\n'

    def failure(self, error: ForebayError) -> bytes:
        return event(plain_body(error)) + DONE

    def ending(self) -> bytes:
        return DONE


def error_form(error: ForebayError) -> Response:
    # This API format's clients read a mistake from the event. Other refusals keep their status for proxies.
    status = 200 if isinstance(error, InvalidRequest) else None
    return error_response(error, SseFraming().failure(error), EVENT_STREAM, status)


ERROR_FORMS = {"/generate-stream": error_form, "/": plain_form}


def router(service: Service) -> APIRouter:
    routes = APIRouter(tags=["SSE"], default_response_class=Response)

    @routes.get("/", openapi_extra=describe(reply=dict[str, str]))
    async def greet(request: Request) -> Response:
        """A greeting. A browser that asks for HTML is sent to the status page."""
        if "text/html" in request.headers.get("accept", ""):
            return RedirectResponse(request.scope.get("root_path", "").rstrip("/") + "/ui")
        return json_reply({"Hello": "World!"})

    @routes.post("/generate-stream", openapi_extra=describe(SseRequest, stream=_EVENTS, error=None))
    async def generate_events(request: Request) -> Response:
        """Stream a completion. A bad request gets status 200 and one error event."""
        live = service.live()
        body = await read_body(request, live.limits, SseRequest.parse)
        sampling = Sampling(temperature=body.temperature)
        run = await body.prepare(
            service, request, max_tokens=body.max_tokens, sampling=sampling, given=body.model_fields_set
        )
        return StreamedReply(run, SseFraming(), live)

    return routes
