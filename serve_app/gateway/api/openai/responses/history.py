"""The items that a request names but does not hold: an earlier response's, and those it refers to."""

import re

from serve_app.core.errors import InvalidRequest, NotFound
from serve_app.gateway.api.openai.responses.items import Item
from serve_app.gateway.api.openai.responses.records import current_response, stored_input
from serve_app.gateway.api.openai.responses.request import ResponsesCountRequest
from serve_app.gateway.api.openai.responses.writer import Json
from serve_app.gateway.frontend.prompts import off_loop_if_large
from serve_app.gateway.jobs.stored import Stored

_OUTPUT_ID = re.compile(r"[a-z]+_([0-9a-f]{24})_\d+")


class PreviousNotFound(NotFound):
    code = "previous_response_not_found"


async def whole_conversation(body: ResponsesCountRequest, stored: Stored, key_name: str) -> list[Item]:
    items = await _resolved(body.input, stored, key_name)
    if not body.previous_response_id:
        return items
    _need_store(stored, "previous_response_id")
    try:
        job = await stored.responses.get(body.previous_response_id, key_name)
    except NotFound as error:
        raise PreviousNotFound(f"'previous_response_id' was not found. {error}") from None
    if not job.finished:
        raise InvalidRequest(
            "'previous_response_id' names a response that is still running. Wait for it, or cancel it.",
            "previous_response_id",
        )
    earlier = (await stored_input(stored.responses, job)).items
    output = (await current_response(stored.responses, job))["output"]
    return await off_loop_if_large(
        lambda: [*map(Item.from_store, earlier), *map(Item.parse, output), *items], [earlier, output]
    )


async def _resolved(given: list[Item], stored: Stored, key_name: str) -> list[Item]:
    items, read = list(given), set()
    unused: dict[str, Json] = {}
    for index, item in enumerate(given):
        if item.kind != "item_reference":
            continue
        _need_store(stored, where := f"input[{index}]")
        if (found := _OUTPUT_ID.fullmatch(item.id or "")) and found[1] not in read:
            read.add(found[1])
            job = await stored.responses.get(f"resp_{found[1]}", key_name)
            unused |= {made["id"]: made for made in (await current_response(stored.responses, job))["output"]}
        # Each serves once, or a small body could ask for a prompt of any size.
        if item.id not in unused:
            raise NotFound(
                f"'{where}' refers to no output item of a stored response, or to one a second time."
            )
        items[index] = Item.parse(unused.pop(item.id))
    return items


def _need_store(stored: Stored, field: str) -> None:
    if not stored.keeps_responses:
        raise InvalidRequest(
            f"'{field}' needs stored responses, and this server stores none. "
            "Send the whole conversation in 'input'.",
            field,
        )
