"""`POST /v1/chat/completions/batch`: several conversations in one request, in vLLM's shape."""

from typing import Annotated, Literal

from fastapi import APIRouter, Request
from msgspec import UNSET
from starlette.responses import Response

from serve_app.config.live import Limits
from serve_app.core.errors import InvalidRequest
from serve_app.gateway.api.http.body import read_body
from serve_app.gateway.api.http.connection import WhileConnected
from serve_app.gateway.api.http.errors import OpenAIError
from serve_app.gateway.api.http.exchange import built_reply, fields_named, prepare
from serve_app.gateway.api.http.fields import FIRST_ERROR
from serve_app.gateway.api.http.openapi import describe
from serve_app.gateway.api.openai.chat import ChatChoice, whole_chat
from serve_app.gateway.api.openai.chat_request import ChatRequest, Message
from serve_app.gateway.api.openai.options import check_model_named
from serve_app.gateway.api.openai.replies import Reply, total_usage
from serve_app.gateway.frontend.checks import check_prompt_count, check_reply_size
from serve_app.gateway.frontend.generation import Generation, collect_together
from serve_app.gateway.frontend.service import Service
from serve_app.gateway.frontend.task import Delta


class ChatBatchRequest(ChatRequest):
    messages: Annotated[list[Annotated[list[Message], FIRST_ERROR]], FIRST_ERROR]  # type: ignore[assignment]
    """A list of conversations. The reply has one choice for each."""
    n: Literal[1] = 1
    stream: Literal[False] = False
    use_beam_search: Literal[False] = False
    prompt_logprobs: None = None

    def conversations(self) -> list[ChatRequest]:
        return [self.model_copy(update={"messages": messages}) for messages in self.messages]


def _check_totals(runs: list[Generation], limits: Limits) -> None:
    """The limits on what one request holds apply to its conversations together."""
    prompts = [run.prompts[0] for run in runs]
    check_reply_size(runs[0].task, 0, sum(prompt.max_tokens for prompt in prompts), limits)
    if sum(len(image.data) for prompt in prompts for image in prompt.images) > limits.image_bytes:
        raise InvalidRequest(
            f"The images of the first {len(runs)} conversations have more than {limits.image_bytes} bytes "
            "(limits.image_bytes). Send fewer in one request.",
            "messages",
        )


def _whole(
    bodies: list[ChatRequest], runs: list[Generation], generated: list[list[Delta]]
) -> Reply[ChatChoice]:
    whole, *_ = replies = list(map(whole_chat, bodies, runs, generated))
    for index, reply in enumerate(replies):
        reply.choices[0].index = index
        reply.choices[0].prompt_token_ids, reply.prompt_token_ids = reply.prompt_token_ids, UNSET
    whole.usage = total_usage([reply.usage for reply in replies])
    whole.choices = [reply.choices[0] for reply in replies]
    return whole


def router(service: Service) -> APIRouter:
    routes = APIRouter(tags=["vLLM"], default_response_class=Response)
    operation = describe(ChatBatchRequest, Reply[ChatChoice], error=OpenAIError)

    @routes.post("/v1/chat/completions/batch", openapi_extra=operation)
    async def create_chat_completions(request: Request) -> Response:
        """Answer several conversations with the same settings."""
        live = service.live()
        batch = await read_body(request, live.limits, ChatBatchRequest.parse)
        check_model_named(batch.model, live.http)
        batch.take_defaults(live.http)
        check_prompt_count(len(batch.messages), 1, live.limits, "messages")
        bodies, runs = batch.conversations(), list[Generation]()
        for body in bodies:
            try:
                with fields_named(body.own_names()):
                    runs.append(await prepare(service, request, body.task(request.state.key_name)))
            except InvalidRequest as error:
                error.args = (f"Conversation {len(runs)}: {error}",)
                raise
            _check_totals(runs, live.limits)
        async with WhileConnected(request.receive):
            generated = await collect_together(runs)
        return await built_reply(lambda: _whole(bodies, runs, generated), [each for [each] in generated])

    return routes
