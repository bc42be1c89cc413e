"""Sending a run's deltas as they come, in any API format's framing."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from functools import partial
from time import monotonic
from typing import Any, ClassVar, Generic, Protocol, TypeVar

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from serve_app.config.live import LiveSettings
from serve_app.core.errors import ForebayError, ModelReplaced
from serve_app.gateway.api.http.connection import WhileConnected
from serve_app.gateway.api.http.errors import ClientLeft, SlowReader, presentable
from serve_app.gateway.api.http.handover import BODY
from serve_app.gateway.frontend.generation import Generation
from serve_app.gateway.frontend.merging import Unread
from serve_app.gateway.frontend.task import Delta

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)

EVENT_STREAM = "text/event-stream"
DONE = b"data: [DONE]\n\n"
SERVER_SEND = "forebay.send"
"""In a scope: the server's own `send`. It skips the middlewares, which need to see only the status."""
OPEN_WRITER = "forebay.open_writer"
"""In a scope, where the server allows it: a function that gives a `SocketWriter`, or None."""
_COMMENT = b": keep-alive\n\n"


def event(data: bytes) -> bytes:
    return b"data: %b\n\n" % data


def named_event(name: str, data: bytes) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (name.encode(), data)


class Source(Protocol[T_co]):
    """What a reply is read from."""

    def stream(self) -> AsyncGenerator[T_co, None]: ...


class SocketWriter(Protocol):
    """Sends part of a reply without an `await`."""

    def is_free(self) -> bool: ...

    def write(self, body: bytes) -> None: ...


class FramingOf(ABC, Generic[T]):
    """How an API format writes one streamed reply as bytes."""

    media_type: ClassVar[str]

    @abstractmethod
    def frame(self, delta: T) -> bytes:
        """What to send for a delta, which may be nothing."""

    @abstractmethod
    def failure(self, error: ForebayError) -> bytes:
        """How a reply ends that cannot go on."""

    async def settle(self) -> None:
        """Whatever must be done after the last delta, before the client hears that the reply is whole."""
        return

    def ending(self) -> bytes:
        return b""


Framing = FramingOf[Delta]


class StreamedReply(Response):
    """The status waits for the first delta, so that a refusal by the queue keeps its own.

    An event stream waits only `keepalive_s`, and then holds the connection open with comments.
    A token costs no task and no timer: one timer for the reply looks at when it last wrote.
    """

    def __init__(self, run: Source[T], framing: FramingOf[T], live: LiveSettings) -> None:
        self.status_code = 200
        self.background = None
        self.media_type = framing.media_type
        self.init_headers({"cache-control": "no-cache", "x-accel-buffering": "no"})
        self._run = run
        self._framing = framing
        self._slow_reader_s = live.limits.slow_reader_s
        self._keepalive_s = live.http.keepalive_s if framing.media_type == EVENT_STREAM else None
        self._started = False
        self._writing = False
        self._wrote_at = monotonic()
        self._comment: asyncio.Task[None] | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._scope, self._send, self._send_more = scope, send, scope.get(SERVER_SEND, send)
        try:
            try:
                async with WhileConnected(receive) as connection:
                    # In a task of its own, each token resumes only this coroutine, and no middleware's.
                    await asyncio.create_task(self._relay(connection))
                last = self._framing.ending()
            except Exception as error:
                handed_over = isinstance(error, ModelReplaced) and BODY in scope
                if not self._started or handed_over or isinstance(error, ClientLeft):
                    raise
                error = presentable(error)
                scope["state"]["outcome"] = error.code
                last = self._framing.failure(error)
            # The generation is over, so a client that does not read now holds only its connection.
            with suppress(TimeoutError):
                async with asyncio.timeout(self._slow_reader_s):
                    await self._send_pending()
                    await send({"type": "http.response.body", "body": last})
        finally:
            if self._comment is not None:
                self._comment.cancel()

    def _stream(self) -> AsyncGenerator[Any, None]:
        if not isinstance(run := self._run, Generation):
            return run.stream()
        unread, writer = Unread(), OPEN_WRITER in self._scope and self._scope[OPEN_WRITER]()
        put = partial(self._put, unread, writer) if writer else unread.put
        return unread.during(partial(run.run, put), merge=True)

    def _put(self, unread: Unread, writer: SocketWriter, delta: Any) -> None:
        """While the client keeps up, a frame goes to its socket at once. Otherwise `_relay` sends it."""
        if not (unread.caught_up and self._comment is None and writer.is_free()):
            unread.put(delta)
        elif body := self._framing.frame(delta):
            self._wrote_at = monotonic()
            writer.write(body)

    async def _relay(self, connection: WhileConnected) -> None:
        frame, send = self._framing.frame, self._send_more
        self._set_timer(connection, self._keepalive_s or self._slow_reader_s)
        try:
            async with aclosing(self._stream()) as deltas:
                async for delta in deltas:
                    if body := frame(delta):
                        self._writing, self._wrote_at = True, monotonic()
                        if self._comment is not None or not self._started:
                            self._scope.pop(BODY, None)
                            await self._send_pending()
                        await send({"type": "http.response.body", "body": body, "more_body": True})
                        self._writing = False
            await self._framing.settle()
        finally:
            self._timer.cancel()

    async def _send_pending(self) -> None:
        """Let the headers, and a comment that is on its way, go first."""
        if (comment := self._comment) is not None:
            self._comment = None
            await comment
        await self._start()

    async def _start(self) -> None:
        if not self._started:
            self._started = True
            await self._send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})

    async def _send_comment(self) -> None:
        await self._start()
        # The watcher reports a lost connection, on servers that also raise for it here.
        with suppress(OSError):
            await self._send({"type": "http.response.body", "body": _COMMENT, "more_body": True})

    def _set_timer(self, connection: WhileConnected, delay_s: float) -> None:
        delay_s = min(delay_s, self._slow_reader_s)
        self._timer = asyncio.get_running_loop().call_later(delay_s, self._on_timer, connection)

    def _on_timer(self, connection: WhileConnected) -> None:
        """Drop a client that has stopped reading, or send a comment to one that has heard nothing."""
        quiet_s = monotonic() - self._wrote_at
        if self._writing and quiet_s >= self._slow_reader_s:
            connection.interrupt(
                SlowReader(
                    f"The client read nothing for {self._slow_reader_s:g} s, so its generation was "
                    "cancelled. Read the reply as it comes, or raise limits.slow_reader_s."
                )
            )
            return
        due_s = self._slow_reader_s - quiet_s if self._writing else self._slow_reader_s
        if self._keepalive_s is not None:
            if not self._writing and quiet_s >= self._keepalive_s:
                if self._comment is None or self._comment.done():
                    self._comment = asyncio.create_task(self._send_comment())
                self._wrote_at, quiet_s = monotonic(), 0.0
            due_s = min(due_s, self._keepalive_s - (0.0 if self._writing else quiet_s))
        self._set_timer(connection, due_s)
