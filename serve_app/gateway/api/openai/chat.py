"""`POST /v1/chat/completions`, and vLLM's `/batch` under it, which takes several conversations."""

from typing import Annotated, Literal

from fastapi import APIRouter, Request
from msgspec import UNSET, Struct, UnsetType
from msgspec.json import encode
from starlette.responses import Response

from serve_app.config.live import Limits
from serve_app.core.errors import InvalidRequest
from serve_app.gateway.api.http.connection import WhileConnected
from serve_app.gateway.api.http.errors import OpenAIError
from serve_app.gateway.api.http.exchange import built_reply, fields_named, prepare
from serve_app.gateway.api.http.fields import FIRST_ERROR
from serve_app.gateway.api.http.openapi import describe
from serve_app.gateway.api.openai.chat_request import ChatRequest, Messages
from serve_app.gateway.api.openai.replies import (
    EVENTS,
    ChunkFraming,
    Endpoint,
    Reply,
    finite,
    prompt_logprobs,
    read_options,
    token_name,
    total_usage,
    whole_reply,
)
from serve_app.gateway.frontend.checks import check_prompt_count, check_reply_size
from serve_app.gateway.frontend.generation import Generation, collect_together
from serve_app.gateway.frontend.reply import BlockDelta, BlockStart, Cause, ReplyEnd, ReplyEvent
from serve_app.gateway.frontend.service import Service
from serve_app.gateway.frontend.task import Delta, TokenText

FinishReason = Literal["stop", "length", "tool_calls", "function_call"]
_FINISH_REASONS: dict[Cause, FinishReason] = {"length": "length", "calls": "tool_calls"}
# Nearly every chunk is this one, and building it field by field would cost a third more CPU a token.
_MORE_TEXT = b'{"index":%d,"delta":{"content":%b},"logprobs":null,"finish_reason":null}'


class FunctionCall(Struct):
    name: str | UnsetType
    arguments: str


class ToolCall(Struct):
    """In a stream, only a call's first piece has its id, type and name."""

    index: int | UnsetType
    id: str | UnsetType
    type: Literal["function"] | UnsetType
    function: FunctionCall


class ReplyMessage(Struct):
    role: Literal["assistant"] | UnsetType = UNSET
    content: str | UnsetType | None = UNSET
    refusal: UnsetType | None = UNSET
    reasoning_content: str | UnsetType = UNSET
    reasoning: str | UnsetType = UNSET  # clients read one name or the other
    function_call: FunctionCall | UnsetType = UNSET
    tool_calls: list[ToolCall] | UnsetType = UNSET


class Alternative(Struct):
    token: str
    logprob: float
    bytes: list[int]


class TokenLogprob(Alternative):
    top_logprobs: list[Alternative]


class ChatLogprobs(Struct):
    content: list[TokenLogprob]
    refusal: None = None


class ChatChoice(Struct):
    index: int
    message: ReplyMessage
    logprobs: ChatLogprobs | None
    finish_reason: FinishReason | None
    token_ids: list[int] | UnsetType
    prompt_token_ids: list[int] | UnsetType = UNSET  # only where each choice has its own conversation


class _ChunkChoice(Struct):
    index: int
    delta: ReplyMessage
    logprobs: ChatLogprobs | None
    finish_reason: FinishReason | None
    token_ids: list[int] | UnsetType


def _written(events: list[ReplyEvent], body: ChatRequest) -> tuple[ReplyMessage, FinishReason | None, int]:
    """What the events add to a choice's message. If they end it: why, and its reasoning tokens."""
    message, finish_reason, reasoning_tokens = ReplyMessage(), None, 0
    calls: list[ToolCall] = []
    for event in events:
        if isinstance(event, BlockDelta):
            if (block := event.block).kind == "text":
                message.content = (message.content or "") + event.text
            elif block.kind == "reasoning":
                if body.shows_reasoning():
                    message.reasoning_content = message.reasoning = (message.reasoning or "") + event.text
            elif calls:
                calls[-1].function.arguments += event.text
            else:
                calls.append(ToolCall(block.call_index, UNSET, UNSET, FunctionCall(UNSET, event.text)))
        elif isinstance(event, BlockStart) and (block := event.block).kind == "call":
            calls.append(ToolCall(block.call_index, block.call_id, "function", FunctionCall(block.name, "")))
        elif isinstance(event, ReplyEnd):
            finish_reason = _FINISH_REASONS.get(event.cause, "stop")
            reasoning_tokens = event.reasoning_tokens
    if body.functions:
        message.function_call = calls[0].function if calls else UNSET
        finish_reason = "function_call" if finish_reason == "tool_calls" else finish_reason
    elif calls:
        message.tool_calls = calls
    return message, finish_reason, reasoning_tokens


def _logprobs(tokens: list[TokenText] | None, as_ids: bool) -> ChatLogprobs | None:
    def fields(token: TokenText) -> tuple[str, float, list[int]]:
        return token_name(token, as_ids), finite(token.logprob or 0.0), list(token.raw)

    if tokens is None:
        return None
    return ChatLogprobs(
        [TokenLogprob(*fields(token), [Alternative(*fields(top)) for top in token.top]) for token in tokens]
    )


class ChatFraming(ChunkFraming):
    def __init__(self, body: ChatRequest, run: Generation) -> None:
        super().__init__("chatcmpl-", "chat.completion.chunk", run, body.stream_options)
        self._body = body
        self._readers = [run.reply_reader() for _ in range(run.choices)]
        self._plain = not (body.logprobs or body.return_token_ids)
        self._unopened = set(range(run.choices))

    def chunks(self, delta: Delta) -> bytes:
        reader = self._readers[delta.index]
        if self._plain and reader.takes_as_more_text(delta):
            return self.chunk(_MORE_TEXT % (delta.index, encode(delta.text)))
        body = self._body
        message, finish_reason, reasoning_tokens = _written(reader.read(delta), body)
        self.reasoning_tokens += reasoning_tokens
        token_ids = delta.token_ids if body.return_token_ids else UNSET
        said = message.content or message.reasoning or message.tool_calls or message.function_call
        if not (said or delta.finish or delta.logprobs or token_ids):
            return b""
        logprobs = _logprobs(delta.logprobs, body.return_tokens_as_token_ids) if delta.logprobs else None
        choice = _ChunkChoice(delta.index, message, logprobs, finish_reason, token_ids)
        if delta.index not in self._unopened:
            return self.chunk(encode(choice))
        self._unopened.remove(delta.index)
        message.role = "assistant"
        if body.echo:
            message.content = body.echoed() + (message.content or "")
        chunk = self.chunk(encode(choice))
        if body.return_token_ids:
            prompt_ids = encode(self._run.prompt_ids[0])
            return b'data: {"prompt_token_ids":%b,%b' % (prompt_ids, chunk.removeprefix(b"data: {"))
        return chunk


def _whole(body: ChatRequest, run: Generation, generated: list[Delta]) -> Reply[ChatChoice]:
    choices, reasoning_tokens = [], 0
    for choice in generated:
        message, finish_reason, tokens = _written(run.reply_reader().read(choice), body)
        reasoning_tokens += tokens
        message.role, message.refusal = "assistant", None
        calls = message.tool_calls or message.function_call
        message.content = body.echoed() + (message.content or "") or (None if calls else "")
        for call in message.tool_calls or ():
            call.index = UNSET
        logprobs = _logprobs(choice.logprobs, body.return_tokens_as_token_ids)
        token_ids = choice.token_ids if body.return_token_ids else UNSET
        choices.append(ChatChoice(choice.index, message, logprobs, finish_reason, token_ids))
    reply = whole_reply("chatcmpl-", "chat.completion", run, choices, generated, reasoning_tokens)
    reply.prompt_token_ids = run.prompt_ids[0] if body.return_token_ids else UNSET
    reply.prompt_logprobs = prompt_logprobs(generated[0], body.prompt_logprobs)
    return reply


CHAT = Endpoint(ChatRequest, ChatFraming, _whole)


class ChatBatchRequest(ChatRequest):
    messages: Annotated[list[Messages], FIRST_ERROR]  # type: ignore[assignment]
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


def _combined(replies: list[Reply[ChatChoice]]) -> Reply[ChatChoice]:
    whole = replies[0]
    for index, reply in enumerate(replies):
        reply.choices[0].index = index
        reply.choices[0].prompt_token_ids, reply.prompt_token_ids = reply.prompt_token_ids, UNSET
    whole.usage = total_usage([reply.usage for reply in replies])
    whole.choices = [reply.choices[0] for reply in replies]
    return whole


def router(service: Service) -> APIRouter:
    routes = APIRouter(default_response_class=Response)
    operation = describe(ChatRequest, Reply[ChatChoice], stream=EVENTS, error=OpenAIError)

    @routes.post("/v1/chat/completions", openapi_extra=operation, tags=["OpenAI"])
    async def create_chat_completion(request: Request) -> Response:
        """Answer a conversation, through the model's chat template."""
        return await CHAT.answer(service, request)

    operation = describe(ChatBatchRequest, Reply[ChatChoice], error=OpenAIError)

    @routes.post("/v1/chat/completions/batch", openapi_extra=operation, tags=["vLLM"])
    async def create_chat_completions(request: Request) -> Response:
        """Answer several conversations with the same settings."""
        batch, limits = await read_options(service, request, ChatBatchRequest), service.live().limits
        check_prompt_count(len(batch.messages), 1, limits, "messages")
        bodies, runs = batch.conversations(), list[Generation]()
        for body in bodies:
            try:
                with fields_named(body.own_names()):
                    runs.append(await prepare(service, request, body.task(request.state.key_name, limits)))
            except InvalidRequest as error:
                error.args = (f"Conversation {len(runs)}: {error}",)
                raise
            _check_totals(runs, limits)
        async with WhileConnected(request.receive):
            generated = await collect_together(runs)
        choices = [choice for [choice] in generated]
        return await built_reply(lambda: _combined(list(map(_whole, bodies, runs, generated))), choices)

    return routes
