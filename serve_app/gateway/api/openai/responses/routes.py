"""`/v1/responses` and the routes under it."""

from functools import partial
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query, Request
from starlette.responses import Response

from serve_app.core.errors import ForebayError, InvalidRequest, NotFound
from serve_app.gateway.api.http.body import name_ignored, read_body
from serve_app.gateway.api.http.connection import WhileConnected
from serve_app.gateway.api.http.errors import OpenAIError, openai_body
from serve_app.gateway.api.http.exchange import fields_named, json_reply, model_for, name_unread, prepare
from serve_app.gateway.api.http.openapi import describe
from serve_app.gateway.api.http.streaming import EVENT_STREAM, Framing, FramingOf, StreamedReply, named_event
from serve_app.gateway.api.openai.responses.answer import OWN_NAMES, Answer, prepare_answer
from serve_app.gateway.api.openai.responses.background import Follower
from serve_app.gateway.api.openai.responses.history import whole_conversation
from serve_app.gateway.api.openai.responses.records import current_response, frame_of, stored_input
from serve_app.gateway.api.openai.responses.request import ResponsesCountRequest, ResponsesRequest
from serve_app.gateway.api.openai.responses.writer import Json
from serve_app.gateway.frontend.prompts import off_loop_if_large
from serve_app.gateway.frontend.service import Service
from serve_app.gateway.frontend.task import Delta
from serve_app.gateway.frontend.tokenizing import count_tokens
from serve_app.gateway.jobs.job import Job
from serve_app.gateway.jobs.stored import Stored

_EVENTS = (EVENT_STREAM, "With `stream`: numbered events, up to response.completed, .incomplete or .failed.")
_OBJECT = dict[str, Any]


class _LiveFraming(Framing):
    media_type = EVENT_STREAM

    def __init__(self, answer: Answer) -> None:
        self._answer, self._last = answer, b""

    def frame(self, delta: Delta) -> bytes:
        return b"".join(map(frame_of, self._answer.write(delta)))

    async def settle(self) -> None:
        self._last = frame_of(await self._answer.finish())

    def ending(self) -> bytes:
        return self._last

    def failure(self, error: ForebayError) -> bytes:
        return b"".join(map(frame_of, self._answer.failure(error)))


class _StoredFraming(FramingOf[bytes]):
    media_type = EVENT_STREAM

    def frame(self, delta: bytes) -> bytes:
        return delta

    def failure(self, error: ForebayError) -> bytes:
        """Only this connection has failed, so the event is no part of the response and has no number."""
        return named_event("error", b'{"type":"error",' + openai_body(error)[1:])


def router(service: Service, stored: Stored) -> APIRouter:
    routes = APIRouter(tags=["OpenAI"], default_response_class=Response)
    plain = describe(None, _OBJECT, error=OpenAIError)

    async def owned(request: Request, response_id: str) -> Job:
        if not stored.keeps_responses:
            raise NotFound("This server stores no responses.")
        job = await stored.responses.get(response_id, request.state.key_name)
        request.state.model = job.model
        return job

    def follow(request: Request, response_id: str, start: int) -> Response:
        follower = Follower(stored.responses, response_id, request.state.key_name, start)
        return StreamedReply(follower, _StoredFraming(), service.live())

    @routes.post(
        "/v1/responses", openapi_extra=describe(ResponsesRequest, _OBJECT, stream=_EVENTS, error=OpenAIError)
    )
    async def create_response(request: Request) -> Response:
        """Answer a conversation, now or in the background."""
        live = service.live()
        body = await read_body(request, live.limits, ResponsesRequest.parse)
        answer = await prepare_answer(
            body,
            stored,
            request.state.key_name,
            partial(prepare, service, request, runs_now=not body.background),
        )
        name_ignored(request, answer.ignored)
        if body.background:
            await answer.submit()
            return follow(request, answer.response["id"], 0) if body.stream else json_reply(answer.response)
        if body.stream:
            reply: Response = StreamedReply(answer.run, _LiveFraming(answer), live)
            response = answer.response
        else:
            async with WhileConnected(request.receive):
                reply = json_reply(response := await answer.whole())
        if "store" in body.model_fields_set and body.store and not response["store"]:
            name_ignored(request, ["store"])
        return reply

    @routes.post(
        "/v1/responses/input_tokens",
        openapi_extra=describe(ResponsesCountRequest, _OBJECT, error=OpenAIError),
    )
    async def count_response_tokens(request: Request) -> Response:
        """Count a prompt's tokens, even beyond the context. It needs no replica."""
        body = await read_body(request, service.live().limits, ResponsesCountRequest.parse)
        key_name = request.state.key_name
        model_for(service, request, body.model)
        items = await whole_conversation(body, stored, key_name)
        name_ignored(request, (toolbox := body.toolbox(items)).ignored)
        with fields_named(OWN_NAMES):
            task = await off_loop_if_large(partial(body.task, items, toolbox, key_name), items)
            tokens, chat = await count_tokens(service, task)
        name_unread(request, chat)
        return json_reply({"object": "response.input_tokens", "input_tokens": tokens})

    @routes.get(
        "/v1/responses/{response_id}",
        openapi_extra=describe(None, _OBJECT, stream=_EVENTS, error=OpenAIError),
    )
    async def retrieve_response(
        request: Request,
        response_id: str,
        stream: bool = False,
        starting_after: Annotated[int, Query(ge=-1, lt=2**31)] = -1,
    ) -> Response:
        """A stored response, or with `stream` a background response's events after that number."""
        job = await owned(request, response_id)
        response = await current_response(stored.responses, job)
        if not stream:
            return json_reply(response)
        if not response["background"]:
            raise InvalidRequest(
                "Only a response made with 'background': true can be streamed again.", "stream"
            )
        return follow(request, response_id, starting_after + 1)

    @routes.post("/v1/responses/compact", include_in_schema=False)
    async def compact_response() -> Response:
        """Without this route the path would pass for a response's id, and be refused for its method."""
        raise NotFound("Compaction is not supported. Summarise in the client, or set 'truncation' to 'auto'.")

    @routes.delete("/v1/responses/{response_id}", openapi_extra=plain)
    async def delete_response(request: Request, response_id: str) -> Response:
        """Remove a stored response and its input. If it is running, it stops."""
        job = await owned(request, response_id)
        await stored.responses.delete(job.id, job.key_name)
        return json_reply({"id": job.id, "object": "response", "deleted": True})

    @routes.post("/v1/responses/{response_id}/cancel", openapi_extra=plain)
    async def cancel_response(request: Request, response_id: str) -> Response:
        """Stop a background response. One that has ended stays as it is."""
        job = await owned(request, response_id)
        if not (await current_response(stored.responses, job))["background"]:
            raise InvalidRequest("Only a response made with 'background': true can be cancelled.")
        job = await stored.responses.cancel(job.id, job.key_name)
        return json_reply(await current_response(stored.responses, job))

    @routes.get("/v1/responses/{response_id}/input_items", openapi_extra=plain)
    async def list_input_items(
        request: Request,
        response_id: str,
        after: str | None = None,
        limit: Annotated[int, Query(ge=1, le=100)] = 20,
        order: Literal["asc", "desc"] = "desc",
    ) -> Response:
        """The conversation that a stored response answered, a page at a time."""
        job = await owned(request, response_id)
        items = (await stored_input(stored.responses, job)).items[:: 1 if order == "asc" else -1]
        return json_reply(_page(items, after, limit))

    return routes


def _page(items: list[Json], after: str | None, limit: int) -> Json:
    # A client may give two items one id. Going on from the last of them always comes to an end.
    starts = {None: 0} | {item["id"]: position for position, item in enumerate(items, 1)}
    if after not in starts:
        raise InvalidRequest("'after' names no input item of this response.", "after")
    page = items[starts[after] :][:limit]
    ends = {"first_id": page[0]["id"] if page else None, "last_id": page[-1]["id"] if page else None}
    return {"object": "list", "data": page, **ends, "has_more": starts[after] + limit < len(items)}
