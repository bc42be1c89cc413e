"""One HTTP connection that reads OpenAI-style event streams.

It is a bare protocol, with no task switch for a token, because the load generator often shares its
cores with the server that it measures.
"""

import asyncio
from time import perf_counter
from typing import Any, cast

import httptools
import msgspec

from load.reply import Outcome, Reply

_ERROR_CHARS = 400


class _Delta(msgspec.Struct, gc=False):
    content: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None


class _Choice(msgspec.Struct, gc=False):
    text: str | None = None
    delta: _Delta | None = None


class _PromptDetails(msgspec.Struct, gc=False):
    cached_tokens: int | None = None


class _Usage(msgspec.Struct, gc=False):
    completion_tokens: int | None = None
    prompt_tokens: int | None = None
    prompt_tokens_details: _PromptDetails | None = None


class _Frame(msgspec.Struct, gc=False):
    choices: tuple[_Choice, ...] | None = None
    usage: _Usage | None = None
    error: Any = None


_decode = msgspec.json.Decoder(_Frame).decode


class Connection(asyncio.Protocol):
    """Carries one request at a time, and fills in its `Reply` as bytes arrive."""

    def __init__(self, *, keep_text: bool) -> None:
        self.reusable = True
        self._keep_text = keep_text
        self._parser = httptools.HttpResponseParser(self)  # type: ignore[arg-type, unused-ignore]
        self._reply = Reply(0.0, outcome="ok")

    def request(self, message: bytes, reply: Reply) -> asyncio.Future[None]:
        """Send `message`. The future resolves when the reply has its outcome."""
        self._reply, self._unread, self._saw_done = reply, b"", False
        self._ended: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._transport.write(message)
        return self._ended

    def close(self, outcome: Outcome = "left") -> None:
        self.reusable = False
        self._end(outcome)
        self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self.reusable = False
        self._conclude()

    def data_received(self, data: bytes) -> None:
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserError as error:
            self._reply.error = f"The answer is not HTTP: {error}"
            self.close("failed")

    def on_header(self, name: bytes, value: bytes) -> None:
        if name.lower() == b"retry-after":
            self._reply.retry_after = value.decode("latin-1")

    def on_headers_complete(self) -> None:
        self._reply.status = self._parser.get_status_code()

    def on_body(self, body: bytes) -> None:
        reply = self._reply
        if reply.status != 200:
            reply.error = (reply.error + body.decode(errors="replace"))[:_ERROR_CHARS]
            return
        *lines, self._unread = (self._unread + body).split(b"\n")
        for line in lines:
            if not line.startswith(b"data:"):
                continue
            try:
                frame = _decode(line[5:])
            except ValueError:
                if line[5:].strip() == b"[DONE]":
                    self._saw_done = True
                else:
                    reply.error = f"Unreadable frame: {line[:_ERROR_CHARS]!r}"
                continue
            for choice in frame.choices or ():
                delta = choice.delta
                text = (delta.content or delta.reasoning_content or delta.reasoning) if delta else choice.text
                if text:
                    reply.frame_times.append(perf_counter())
                    if self._keep_text:
                        reply.frame_texts.append(text)
            if usage := frame.usage:
                reply.usage_tokens, reply.prompt_tokens = usage.completion_tokens, usage.prompt_tokens
                if usage.prompt_tokens_details:
                    reply.cached_tokens = usage.prompt_tokens_details.cached_tokens
            if frame.error:
                reply.error = str(frame.error)[:_ERROR_CHARS]

    def on_message_complete(self) -> None:
        self.reusable = self._parser.should_keep_alive()
        self._conclude()

    def _conclude(self) -> None:
        if self._reply.status in (429, 503):
            self._end("refused")
        elif self._reply.error or self._reply.status not in (0, 200):
            self._end("failed")
        else:
            self._end("ok" if self._saw_done else "cut")

    def _end(self, outcome: Outcome) -> None:
        if self._reply.outcome == "open":
            self._reply.outcome, self._reply.ended_at = outcome, perf_counter()
            if not self._ended.done():
                self._ended.set_result(None)
