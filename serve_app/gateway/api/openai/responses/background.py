"""A background response: the run that stores its events, and the stream that follows them."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass

import msgspec

from serve_app.core.errors import GenerationFailed
from serve_app.gateway.api.openai.responses import records
from serve_app.gateway.api.openai.responses.items import Item
from serve_app.gateway.api.openai.responses.records import RunProgress, StoredInput
from serve_app.gateway.api.openai.responses.request import ResponsesRequest
from serve_app.gateway.api.openai.responses.writer import ResponseWriter
from serve_app.gateway.frontend.service import Service
from serve_app.gateway.jobs.attempt import Run
from serve_app.gateway.jobs.checkpoint import Checkpoint
from serve_app.gateway.jobs.runner import Jobs


async def run_response(service: Service, run: Run) -> None:
    """A later run feeds the stored tokens to a new writer, and stores only the events that are new."""
    earlier, first, last, stored_count = RunProgress(), b"", b"", 0
    async for last in run.stored():
        progress, first, stored_count = records.progress_in(last), first or last, stored_count + 1
        earlier.token_ids += progress.token_ids
        if progress.checkpoint:
            earlier.checkpoint, earlier.cached_tokens = progress.checkpoint, progress.cached_tokens
    if records.is_last(last):
        return

    given = msgspec.json.decode(run.input, type=StoredInput)
    run.charges.tab.name_user(given.request)
    given.request.pop("metadata", None)  # the first event has it, and it may be from before it had a bound
    body, items = ResponsesRequest.parse(given.request), [Item.parse(item) for item in given.items]
    toolbox = body.toolbox(items)
    task = body.generation_task(items, toolbox, run.job.key_name, delivered_ids=[earlier.token_ids])
    generation = await service.prepare(
        earlier.checkpoint.applied(task, service) if earlier.checkpoint else task
    )
    if earlier.checkpoint:
        earlier.checkpoint.check(generation)
    writer = ResponseWriter(
        records.event_in(first)["response"],
        generation.reply_reader(),
        toolbox.callees,
        shows_reasoning=body.include_reasoning,
    )

    progress, tokens = RunProgress(checkpoint=None if earlier.checkpoint else Checkpoint.of(generation)), 0
    async with aclosing(generation.stream(token_by_token=True)) as deltas:
        async for delta in deltas:
            run.began()
            if not tokens:
                delta.cached_tokens = progress.cached_tokens = earlier.cached_tokens or delta.cached_tokens
            if (tokens := tokens + len(delta.token_ids)) > len(earlier.token_ids):
                progress.token_ids += delta.token_ids
            new = []
            for event in writer.write(delta):
                if event["sequence_number"] >= stored_count:
                    new.append(event)
                elif event["sequence_number"] == stored_count - 1 and event != records.event_in(last):
                    raise GenerationFailed("The model's settings changed while this response was under way.")
            if new:
                await run.append(records.record_of(new[0], progress), *map(records.record_of, new[1:]))
                progress = RunProgress()


@dataclass
class Follower:
    responses: Jobs
    response_id: str
    key_name: str
    start: int

    async def stream(self) -> AsyncGenerator[bytes, None]:
        async with aclosing(self.responses.follow(self.response_id, self.key_name, self.start)) as batches:
            async for job, batch in batches:
                yield b"".join(map(records.frame_in, batch))
                if job.finished and job.status != "COMPLETED" and self.start <= job.steps:
                    last = await records.last_event(self.responses, job)
                    if last["sequence_number"] == job.steps:
                        yield records.frame_of(last)
