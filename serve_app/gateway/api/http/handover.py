"""Handing a request over, when an update has replaced its model while it waited.

Its token ids may mean something else to the new model, so it starts again from the body: in this gateway,
or in a newer one if Forebay itself is being upgraded.
"""

import asyncio
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing, suppress
from typing import Any

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from serve_app.core.errors import ModelReplaced
from serve_app.gateway.api.http.connection import WhileConnected
from serve_app.gateway.api.http.errors import openai_body

BODY = "forebay.body"
"""In a scope: the request's body, until its client has been sent part of an answer."""
_PASSED_ON = ("type", "http_version", "method", "scheme", "server", "root_path", "path", "query_string")
_ASK_EVERY_S = 0.5
_MESSAGES_AHEAD = 256

Successor = Callable[[str, dict[str, Any], bytes], AsyncGenerator[list[Message], None]]
"""Calls `answer` on some gateway, given a model's name, a scope and a body. An old one yields nothing."""


async def hand_over(
    successor: Successor | None,
    error: ModelReplaced,
    scope: Scope,
    receive: Receive,
    send: Send,
    *,
    started: bool,
) -> bool:
    """Returns whether a gateway took it.

    `started` says that the client has the headers of an event stream, which has held only comments.
    """
    request = {key: scope[key] for key in _PASSED_ON if key in scope} | {"headers": list(scope["headers"])}
    answered, refusal = False, None

    def ask() -> AsyncGenerator[list[Message], None]:
        if successor is None or error.patience_s is None:
            return answer(scope["app"], request.copy(), scope[BODY])
        return successor(error.model, request, scope[BODY])

    async with WhileConnected(receive):
        with suppress(TimeoutError):
            async with asyncio.timeout(error.patience_s) as patience:
                while not answered:
                    async with aclosing(ask()) as batches:
                        async for messages in batches:
                            answered = True
                            patience.reschedule(None)
                            for message in messages:
                                if started and "status" in message:
                                    refusal = None if message["status"] == 200 else b""
                                elif refusal is None:
                                    await send(message)
                                else:
                                    refusal += message.get("body", b"")
                    if not answered:
                        await asyncio.sleep(_ASK_EVERY_S)
    if started and (not answered or refusal is not None):
        frame = b"event: error\ndata: %b\n\n" % (refusal or openai_body(error))
        await send({"type": "http.response.body", "body": frame})
    return answered


async def answer(app: ASGIApp, scope: Scope, body: bytes) -> AsyncGenerator[list[Message], None]:
    """The app's reply to a request that was handed over, in as few batches as its pace allows."""
    unread = [{"type": "http.request", "body": body}]
    sent: asyncio.Queue[Message | None] = asyncio.Queue(_MESSAGES_AHEAD)

    async def receive() -> Message:
        return unread.pop() if unread else await asyncio.Future()  # a client that leaves cancels the call

    async def run() -> None:
        with suppress(Exception):  # the app has logged it, and the reply stays unfinished
            await app(scope, receive, sent.put)
        await sent.put(None)

    task = asyncio.create_task(run())
    try:
        while True:
            batch = [await sent.get(), *(sent.get_nowait() for _ in range(sent.qsize()))]
            yield [message for message in batch if message is not None]
            if batch[-1] is None:
                return
    finally:
        task.cancel()
