"""The handler that RunPod's own worker loop calls."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import Any
from urllib.parse import quote

import msgspec

from serve_app.core.errors import InvalidRequest
from serve_app.core.request import ANONYMOUS
from serve_app.gateway.api.http.errors import presentable
from serve_app.gateway.api.http.exchange import served_name
from serve_app.gateway.api.runpod.job_input import JobInput
from serve_app.gateway.api.runpod.steps import Output, job_steps
from serve_app.gateway.frontend.service import Service

_log = logging.getLogger("forebay")

Yield = Output | dict[str, str]
Handler = Callable[[dict[str, Any]], AsyncGenerator[Yield, None]]


def create_handler(service: Service, service_loop: asyncio.AbstractEventLoop, batch_size: int) -> Handler:
    """The SDK makes its own event loop, after the model has loaded on `service_loop`."""

    async def work(document: object, send: Callable[[Yield], object]) -> None:
        try:
            body = JobInput.read(_valid_unicode(document))
            if body.ignored:  # the platform has no place in a reply for this
                _log.warning(
                    "Ignoring in a job's input: %s", ", ".join(quote(name)[:40] for name in body.ignored)
                )
            model = served_name(service, body.model, ANONYMOUS)
            async with aclosing(job_steps(service, body, model, ANONYMOUS, (), batch_size)) as steps:
                async for step in steps:
                    send(step.output)
        except Exception as error:
            # Raising would send the caller a traceback.
            send({"error": str(presentable(error))})

    async def handler(job: dict[str, Any]) -> AsyncGenerator[Yield, None]:
        # It holds no more than one job's output, which the SDK keeps anyway.
        yields: asyncio.Queue[Yield | None] = asyncio.Queue()
        loop = asyncio.get_running_loop()

        def send(item: Yield | None) -> None:
            loop.call_soon_threadsafe(yields.put_nowait, item)

        working = asyncio.run_coroutine_threadsafe(work(job.get("input"), send), service_loop)
        working.add_done_callback(lambda _: send(None))
        try:
            while (item := await yields.get()) is not None:
                yield item
        finally:
            working.cancel()

    return handler


def _valid_unicode(document: object) -> object:
    """The SDK's JSON parser lets half a surrogate pair through, and could not send it back."""
    try:
        msgspec.json.encode(document)
    except UnicodeEncodeError:
        raise InvalidRequest("'input' holds text that is not valid Unicode.", "input") from None
    return document
