"""Running a RunPod job: a step for each yield, from which a later attempt can go on."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field, replace
from typing import Any

import msgspec
from msgspec import Struct

from serve_app.gateway.api.http.sampling import likeliest
from serve_app.gateway.api.runpod.job_input import JobInput
from serve_app.gateway.frontend.generation import Generation
from serve_app.gateway.frontend.merging import WholeChoices
from serve_app.gateway.frontend.service import Service
from serve_app.gateway.frontend.task import Delta
from serve_app.gateway.jobs.attempt import Run
from serve_app.gateway.jobs.checkpoint import Checkpoint

DEFAULT_BATCH_SIZE = 10
_INLINE_BYTES = 64 * 2**10  # a larger input is parsed in a thread

Output = list[dict[str, Any]]


class Step(Struct, frozen=True, omit_defaults=True):
    """One yield, stored with what a later attempt needs in order to continue after it."""

    output: Output
    token_ids: dict[int, list[int]] = {}  # by choice: the ids made since the step before
    fingerprint: str = ""  # of the model whose ids these are
    prompt_ids: list[list[int]] = []  # in the first step, unless an earlier release wrote it
    image_digests: list[str] = []  # in the first step


async def run_job(service: Service, run: Run) -> None:
    def decode() -> JobInput:
        return JobInput.read(msgspec.json.decode(run.input))

    body = decode() if len(run.input) <= _INLINE_BYTES else await asyncio.to_thread(decode)
    job, earlier = run.job, [msgspec.json.decode(step, type=Step) async for step in run.stored()]
    async with aclosing(job_steps(service, body, job.model, job.key_name, earlier, began=run.began)) as steps:
        async for step in steps:
            await run.append(msgspec.json.encode(step))


async def job_steps(
    service: Service,
    body: JobInput,
    model: str | None,
    key_name: str,
    earlier: Sequence[Step] = (),
    default_batch_size: int = DEFAULT_BATCH_SIZE,
    began: Callable[[], None] = lambda: None,
) -> AsyncGenerator[Step, None]:
    """The steps that follow `earlier`. `began` is called with every token."""
    stream, params = body.streaming or body.stream, body.sampling_params
    task = params.task(
        [body.as_prompt()],
        service.live().limits,
        stream=stream,
        model=model,
        key_name=key_name,
        constraint=params.constraint(),
    )
    if earlier and not stream:
        return
    checkpoint = None
    if earlier:
        first = earlier[0]
        checkpoint = Checkpoint(first.fingerprint, first.prompt_ids, first.image_digests)
        task = checkpoint.applied(task, service)
    choices = _choices_after(earlier, task.n) if earlier else {}
    run = await service.prepare(replace(task, delivered_ids=[choice.sent_ids for choice in choices.values()]))
    if checkpoint:
        checkpoint.check(run)
    if stream:
        async with aclosing(_in_batches(run, choices, body.batch_size or default_batch_size, began)) as steps:
            async for step in steps:
                yield step
    else:
        yield await _whole(run, params.n, began)


async def _whole(run: Generation, n: int, began: Callable[[], None]) -> Step:
    wholes = WholeChoices(range(run.choices))

    def put(delta: Delta) -> None:
        began()
        wholes.add(delta)

    await run.run(put)
    best = enumerate(likeliest(wholes.deltas(), n))
    return Step([_item(run, one.text, len(one.token_ids), at if n > 1 else None) for at, one in best])


@dataclass
class _SentChoice:
    """A resumed run makes the earlier text again, in deltas of any size. This cuts off what was sent."""

    sent_ids: list[int] = field(default_factory=list)
    sent_chars: int = 0
    reported_tokens: int = -1  # the count in the latest item
    tokens: int = 0
    chars: int = 0

    def unsent(self, delta: Delta) -> tuple[str, list[int]]:
        text = delta.text[max(0, self.sent_chars - self.chars) :]
        token_ids = delta.token_ids[max(0, len(self.sent_ids) - self.tokens) :]
        self.chars += len(delta.text)
        self.tokens += len(delta.token_ids)
        return text, token_ids


def _choices_after(steps: Sequence[Step], n: int) -> dict[int, _SentChoice]:
    choices = {index: _SentChoice() for index in range(n)}
    for step in steps:
        for index, token_ids in step.token_ids.items():
            choices[index].sent_ids += token_ids
        for item in step.output:
            choice = choices[item.get("index", 0)]
            choice.sent_chars += len(item["text"])
            choice.reported_tokens = item["usage"]["output"]
    return choices


async def _in_batches(
    run: Generation, choices: dict[int, _SentChoice], batch_size: int, began: Callable[[], None]
) -> AsyncGenerator[Step, None]:
    checkpoint = Checkpoint.of(run)
    step = Step([], {}, checkpoint.fingerprint)
    if not choices:
        step = Step([], {}, checkpoint.fingerprint, checkpoint.prompt_ids, checkpoint.image_digests)
    for index in range(run.choices):
        choices.setdefault(index, _SentChoice())
    async with aclosing(run.stream()) as deltas:
        async for delta in deltas:
            began()
            choice = choices[delta.index]
            text, token_ids = choice.unsent(delta)
            if token_ids:
                step.token_ids.setdefault(delta.index, []).extend(token_ids)
            # A last token with no text still gets an item, so that the count ends right.
            if text or (delta.finish and choice.tokens > choice.reported_tokens):
                choice.reported_tokens = choice.tokens
                step.output.append(_item(run, text, choice.tokens, delta.index if run.choices > 1 else None))
            if len(step.output) == batch_size:
                yield step
                step = Step([], {})
    if step.output:
        yield step


def _item(run: Generation, text: str, tokens: int, index: int | None) -> dict[str, Any]:
    item = {"text": text, "usage": {"input": run.prompt_tokens, "output": tokens}}
    return item if index is None else {**item, "index": index}
