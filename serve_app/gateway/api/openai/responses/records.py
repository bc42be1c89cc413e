"""A response in the store: its input, and a record for each event. These are part of the stored format."""

from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec import Struct, field
from msgspec.json import encode

from serve_app.gateway.api.http.streaming import named_event
from serve_app.gateway.api.openai.responses.writer import Json, filled
from serve_app.gateway.jobs.checkpoint import Checkpoint
from serve_app.gateway.jobs.job import Job
from serve_app.gateway.jobs.runner import Jobs

_ENDINGS = (b"event: response.completed\n", b"event: response.incomplete\n")


class StoredInput(Struct):
    items: list[Json]  # the whole conversation, so that it outlasts the responses before it
    request: dict[str, Any] = {}  # of a background response: the body, less its input


class RunProgress(Struct, omit_defaults=True):
    """What a later run needs in order to write the same events again."""

    token_ids: list[int] = []  # made since the last record that had any
    checkpoint: Checkpoint | None = field(default=None, name="pin")  # the name that stores already have
    cached_tokens: int = 0


_progress_decoder = msgspec.json.Decoder(RunProgress)


def frame_of(event: Json) -> bytes:
    return named_event(event["type"], encode(event))


def record_of(event: Json, progress: RunProgress | None = None) -> bytes:
    """A line of progress, then the event as it is sent, so that a follower parses nothing."""
    return b"%b\n%b" % (encode(progress) if progress else b"{}", frame_of(event))


def frame_in(record: bytes) -> bytes:
    return record.partition(b"\n")[2]


def progress_in(record: bytes) -> RunProgress:
    return _progress_decoder.decode(record.partition(b"\n")[0])


def event_in(record: bytes) -> Json:
    return msgspec.json.decode(record.partition(b"\ndata: ")[2], type=dict[str, Any])


def is_last(record: bytes) -> bool:
    return frame_in(record).startswith(_ENDINGS)


async def stored_input(responses: Jobs, job: Job) -> StoredInput:
    return msgspec.json.decode(await responses.input(job), type=StoredInput)


async def current_response(responses: Jobs, job: Job) -> Json:
    if job.finished:
        response: Json = (await last_event(responses, job))["response"]
        return response
    [first] = await responses.store.steps(job.id, 0, 1) or _gone(responses)
    status = "queued" if job.status == "IN_QUEUE" else "in_progress"
    return {**event_in(first)["response"], "status": status}


async def last_event(responses: Jobs, job: Job) -> Json:
    """A run that failed or was cancelled could not write its own, so it is made from what was stored."""
    [last] = await responses.events(job, job.steps - 1) or _gone(responses)
    if is_last(last):
        return event_in(last)
    events = [event_in(record) for record in await responses.events(job) or _gone(responses)]
    cancelled = job.status == "CANCELLED"
    ending = {
        "status": "cancelled" if cancelled else "failed",
        "error": None
        if cancelled
        else {"code": "server_error", "message": job.error or "It did not finish."},
        "output": _output_so_far(events),
    }
    kind = "response.incomplete" if cancelled else "response.failed"
    return {"type": kind, "sequence_number": job.steps, "response": events[0]["response"] | ending}


def _gone(responses: Jobs) -> list[bytes]:
    raise responses.not_found()


def _output_so_far(events: Sequence[Json]) -> list[Json]:
    output: list[Json] = []
    item: Json = {}
    pieces: list[str] = []
    for event in events:
        if event["type"] == "response.output_item.added":
            item, pieces = event["item"], []
        elif event["type"] == "response.output_item.done":
            output.append(event["item"])
            item = {}
        elif "delta" in event:
            pieces.append(event["delta"])
    return [*output, filled(item, "".join(pieces), "incomplete")] if item else output
