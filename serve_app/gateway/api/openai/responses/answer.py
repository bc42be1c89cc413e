"""One request on its way to a response, with or without HTTP."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import count
from secrets import token_hex

from msgspec.json import encode

from serve_app.core.errors import ContextExceeded, ForebayError, InvalidRequest, TooManyImages
from serve_app.gateway.api.http.exchange import fields_named
from serve_app.gateway.api.openai.responses.history import whole_conversation
from serve_app.gateway.api.openai.responses.items import Item
from serve_app.gateway.api.openai.responses.records import StoredInput, record_of
from serve_app.gateway.api.openai.responses.request import LOGPROBS, ResponsesRequest
from serve_app.gateway.api.openai.responses.tools import Toolbox
from serve_app.gateway.api.openai.responses.writer import Json, ResponseWriter, item_id, opening_events
from serve_app.gateway.frontend.generation import Generation
from serve_app.gateway.frontend.prompts import off_loop_if_large
from serve_app.gateway.frontend.service import Service
from serve_app.gateway.frontend.task import Delta, Task
from serve_app.gateway.jobs.stored import Stored

logger = logging.getLogger("forebay")

OWN_NAMES = {"messages": "input", "max_tokens": "max_output_tokens", "logprobs": "top_logprobs"}
_KEEP_WAIT_S = 3  # a store that hangs must not hold a finished reply for long
_MOST_INCLUDES = 16  # their names go in a header
_REPLY_SHARE = 4  # truncation leaves a quarter of the context free for the reply

Prepare = Callable[[Task], Awaitable[Generation]]


@dataclass
class Answer:
    body: ResponsesRequest
    items: list[Item]
    toolbox: Toolbox
    run: Generation
    stored: Stored

    def __post_init__(self) -> None:
        self.response = self.body.unfinished_response(
            f"resp_{token_hex(12)}", int(time.time()), self.run.model, self.run.task.sampling
        )
        self.response["store"] = self.body.store and self.stored.keeps_responses
        self._opening = opening_events(self.response)
        self._last: Json = {}
        self._writer = ResponseWriter(
            self.response,
            self.run.reply_reader(),
            self.toolbox.callees,
            shows_reasoning=self.body.include_reasoning,
        )
        self._owner = {
            "id": self.response["id"],
            "key_name": self.run.task.key_name,
            "model": self.run.served.settings.name,
        }

    def write(self, delta: Delta) -> list[Json]:
        """The delta's events, but for the response's last, which `finish` gives."""
        events = self._writer.write(delta)
        if delta.finish:
            self._last = events.pop()
        return self._opened(events) if self._opening else events

    async def finish(self) -> Json:
        """The response is stored before its last event, which lets the client go on from it at once."""
        if self.response["store"]:
            self._last["response"]["store"] = await self._kept(self._last)
        return self._last

    @property
    def ignored(self) -> list[str]:
        """The tools and the includes that have no effect."""
        includes = [f"include.{name}" for name in self.body.include[:_MOST_INCLUDES] if name != LOGPROBS]
        return [*self.toolbox.ignored, *includes]

    async def whole(self) -> Json:
        await self.run.run(self.write)
        response: Json = (await self.finish())["response"]
        return response

    def failure(self, error: ForebayError) -> list[Json]:
        return self._opened([self._writer.failed(error)])

    async def submit(self) -> None:
        """Leave it to the store, from which any gateway runs it."""
        request = self.body.model_dump(by_alias=True, exclude_unset=True, round_trip=True, exclude={"input"})
        stored_input = await self._stored_input(request | {"model": self.run.named.stored_name})
        await self.stored.responses.submit(stored_input, list(map(record_of, self._opening)), **self._owner)

    def _opened(self, events: list[Json]) -> list[Json]:
        opening, self._opening = self._opening, []
        return opening + events

    async def _stored_input(self, request: Json) -> bytes:
        def work() -> bytes:
            ids = (item_id("item", self.response["id"], f"in{at}") for at in count())
            return encode(StoredInput(list(map(Item.listed, self.items, ids)), request))

        return await off_loop_if_large(work, self.items)

    async def _kept(self, last: Json) -> bool:
        try:
            async with asyncio.timeout(_KEEP_WAIT_S):
                await self.stored.responses.keep(
                    await self._stored_input({}), [record_of(last)], **self._owner
                )
        except (ForebayError, TimeoutError) as error:
            logger.warning(
                "A response was sent but not stored. %s", str(error) or "The store did not answer."
            )
            return False
        return True


async def prepare_answer(body: ResponsesRequest, stored: Stored, key_name: str, prepare: Prepare) -> Answer:
    if body.background and not stored.keeps_responses:
        raise InvalidRequest(
            "'background' needs stored responses, and this server stores none.", "background"
        )
    items = await whole_conversation(body, stored, key_name)
    toolbox = body.toolbox(items)

    async def answer_from(start: int) -> Answer:
        kept = [item for at, item in enumerate(items) if at >= start or item.lasts]
        task = await off_loop_if_large(partial(body.generation_task, kept, toolbox, key_name), kept)
        return Answer(body, kept, toolbox, await prepare(task), stored)

    with fields_named(OWN_NAMES):
        try:
            return await answer_from(0)
        except (ContextExceeded, TooManyImages):
            turns = [at for at, item in enumerate(items) if item.role == "user"]
            if body.truncation != "auto" or len(turns) < 2:
                raise
        return await _truncated(answer_from, turns[1:])


async def _truncated(answer_from: Callable[[int], Awaitable[Answer]], starts: list[int]) -> Answer:
    """From the earliest of the user's turns that leaves space for a reply."""
    best, low, high = await answer_from(starts[-1]), 0, len(starts) - 1
    context = best.run.served.context_tokens
    most_tokens = context if best.body.max_output_tokens else context - context // _REPLY_SHARE
    while low < high:
        middle, answer = (low + high) // 2, None
        with suppress(ContextExceeded, TooManyImages):
            answer = await answer_from(starts[middle])
        if answer and answer.run.prompt_tokens <= most_tokens:
            best, high = answer, middle
        else:
            low = middle + 1
    return best


async def run_body(
    stored: Stored, service: Service, document: Json, key_name: str
) -> tuple[bytes, list[str]]:
    """The response to one line of a batch, and the names of the line's parts that had no effect."""
    body = ResponsesRequest.parse(document)
    for field in ("stream", "background"):
        if getattr(body, field):
            raise InvalidRequest(f"'{field}' cannot be used in a batch.", field)
    # Stored only on request: the batch's output has it, and 50,000 would push out the key's other responses.
    body.store = body.store and "store" in body.model_fields_set
    answer = await prepare_answer(body, stored, key_name, service.prepare)
    unread = getattr(answer.run.task.prompts[0], "ignored", ())
    return encode(await answer.whole()), [*body.ignored, *answer.ignored, *unread]
