"""What Anthropic's API answers: a message, whole or as events, or an error."""

from secrets import token_hex
from typing import Any, Literal

import msgspec
from msgspec import Struct
from msgspec.json import encode
from starlette.responses import Response

from serve_app.core.errors import ContextExceeded, ForebayError
from serve_app.gateway.api.anthropic.content import signature_for
from serve_app.gateway.api.anthropic.request import MessagesRequest
from serve_app.gateway.api.http.errors import error_response, status_of
from serve_app.gateway.api.http.streaming import EVENT_STREAM, Framing, named_event
from serve_app.gateway.frontend.generation import Generation
from serve_app.gateway.frontend.reply import Block, BlockDelta, BlockStart, ReplyEnd, ReplyEvent, whole_blocks
from serve_app.gateway.frontend.task import Delta

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}
_STOP_REASONS = {
    "end": "end_turn",
    "stop_string": "stop_sequence",
    "calls": "tool_use",
    "length": "max_tokens",
}
# Nearly every event is this one, and building it field by field would cost half as much CPU again.
_MORE_TEXT = named_event(
    "content_block_delta",
    b'{"type":"content_block_delta","index":%d,"delta":{"type":"text_delta","text":%b}}',
)
_NO_TEXT = Block(0, "text")


class AnthropicErrorDetail(Struct):
    type: str
    message: str


class AnthropicError(Struct, kw_only=True):
    type: Literal["error"] = "error"
    error: AnthropicErrorDetail
    request_id: None = None


def anthropic_body(error: ForebayError) -> bytes:
    status = status_of(error)
    kind = _ERROR_TYPES.get(status, "invalid_request_error" if status < 500 else "api_error")
    # Agents match on Anthropic's words to know that they must shorten their history.
    message = f"prompt is too long. {error}" if isinstance(error, ContextExceeded) else str(error)
    return encode(AnthropicError(error=AnthropicErrorDetail(kind, message)))


def anthropic_form(error: ForebayError) -> Response:
    return error_response(error, anthropic_body(error))


class MessageUsage(Struct):
    input_tokens: int  # without those read from the cache
    output_tokens: int
    cache_read_input_tokens: int = 0
    output_tokens_details: dict[str, int] | None = None
    cache_creation_input_tokens: int = 0
    cache_creation: None = None
    inference_geo: None = None
    server_tool_use: None = None
    service_tier: None = None


class AnthropicMessage(Struct, kw_only=True):
    id: str
    type: Literal["message"] = "message"
    role: Literal["assistant"] = "assistant"
    model: str
    content: list[dict[str, Any]]
    stop_reason: str | None = None
    stop_sequence: str | None = None
    stop_details: None = None
    container: None = None
    usage: MessageUsage


class MessageWriter(Framing):
    media_type = EVENT_STREAM

    def __init__(self, body: MessagesRequest, run: Generation) -> None:
        self._reader = run.reply_reader()
        self._max_tokens, self._tokens_left = body.max_tokens, run.prompts[0].max_tokens
        self._hides_thinking = body.thinking is not None and body.thinking.display == "omitted"
        self._message = AnthropicMessage(
            id=f"msg_{token_hex(12)}", model=run.model, content=[], usage=MessageUsage(run.prompt_tokens, 0)
        )
        self._head = _event("message_start", message=self._message)
        self._hidden: list[str] = []
        self._blocks = 0

    def whole(self, deltas: list[Delta]) -> AnthropicMessage:
        blocks, end = whole_blocks(event for delta in deltas for event in self._reader.read(delta))
        self._message.content = [self._whole_block(*pair, end) for pair in blocks or [(_NO_TEXT, "")]]
        return self._ended(end)

    def frame(self, delta: Delta) -> bytes:
        if self._reader.takes_as_more_text(delta):
            return _MORE_TEXT % (self._blocks - 1, encode(delta.text))
        head, self._head = self._head, b""
        return head + b"".join(map(self._frames, self._reader.read(delta)))

    def failure(self, error: ForebayError) -> bytes:
        return named_event("error", anthropic_body(error))

    def _whole_block(self, block: Block, text: str, end: ReplyEnd) -> dict[str, Any]:
        if block.kind == "reasoning":
            shown, hidden = ("", text) if self._hides_thinking else (text, "")
            return _opened(block) | {"thinking": shown, "signature": signature_for(hidden)}
        if block.kind == "text":
            return _opened(block) | {"text": text}
        try:
            return _opened(block) | {"input": msgspec.json.decode(text or "{}", type=dict)}
        except (msgspec.DecodeError, RecursionError):
            # An empty input would pass for a call, unless the stop reason says that it was cut short.
            return _opened(block) if end.cause == "length" else _opened(_NO_TEXT) | {"text": text}

    def _frames(self, event: ReplyEvent) -> bytes:
        if isinstance(event, ReplyEnd):
            return self._last_frames(event)
        block = event.block
        if isinstance(event, BlockStart):
            self._blocks += 1
            return _event("content_block_start", index=block.index, content_block=_opened(block))
        if not isinstance(event, BlockDelta):
            signature, self._hidden = signature_for("".join(self._hidden)), []
            signed = (
                _delta(block, "signature_delta", signature=signature) if block.kind == "reasoning" else b""
            )
            return signed + _event("content_block_stop", index=block.index)
        if block.kind == "text":
            return _delta(block, "text_delta", text=event.text)
        if block.kind == "call":
            return _delta(block, "input_json_delta", partial_json=event.text)
        if self._hides_thinking:
            self._hidden.append(event.text)
            return b""
        return _delta(block, "thinking_delta", thinking=event.text)

    def _last_frames(self, end: ReplyEnd) -> bytes:
        frames = []
        if not self._blocks:  # clients read content[0] without looking
            frames = [self._frames(BlockStart(_NO_TEXT)), _event("content_block_stop", index=0)]
        message = self._ended(end)
        names = ("stop_reason", "stop_sequence", "stop_details", "container")
        changes = {name: getattr(message, name) for name in names}
        frames += [_event("message_delta", delta=changes, usage=message.usage), _event("message_stop")]
        return b"".join(frames)

    def _ended(self, end: ReplyEnd) -> AnthropicMessage:
        message = self._message
        out_of_context = end.cause == "length" and self._tokens_left <= end.output_tokens < self._max_tokens
        message.stop_reason = "model_context_window_exceeded" if out_of_context else _STOP_REASONS[end.cause]
        message.stop_sequence = end.stop_string if end.cause == "stop_string" else None
        message.usage = MessageUsage(
            end.prompt_tokens - end.cached_tokens,
            end.output_tokens,
            end.cached_tokens,
            {"thinking_tokens": end.reasoning_tokens},
        )
        return message


def _opened(block: Block) -> dict[str, Any]:
    if block.kind == "text":
        return {"type": "text", "text": "", "citations": None}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": "", "signature": ""}
    call_id = f"toolu_{block.call_id.removeprefix('call_')}"
    return {"type": "tool_use", "id": call_id, "name": block.name, "input": {}, "caller": {"type": "direct"}}


def _event(kind: str, **fields: Any) -> bytes:
    return named_event(kind, encode({"type": kind, **fields}))


def _delta(block: Block, kind: str, **fields: str) -> bytes:
    return _event("content_block_delta", index=block.index, delta={"type": kind, **fields})
