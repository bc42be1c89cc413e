"""RunPod's format: from a job's `input` to its yields. The job API and the worker both run this."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Annotated, Any, ClassVar, Self

import msgspec
from pydantic import Field

from serve_app.core.errors import InvalidRequest
from serve_app.core.prompt import Chat, Choice, Constraint, Ebnf, JsonSchema, Prompt, Regex
from serve_app.gateway.api.http.constraints import ResponseFormat, StructuredOutputs
from serve_app.gateway.api.http.fields import (
    FIRST_ERROR,
    Body,
    Integer,
    ModelHint,
    Schema,
    Strings,
    described_as,
)
from serve_app.gateway.api.http.sampling import OutlinesSampling, likeliest
from serve_app.gateway.api.runpod.steps import Step
from serve_app.gateway.frontend.generation import Generation
from serve_app.gateway.frontend.merging import Deltas, collect
from serve_app.gateway.frontend.service import Service
from serve_app.gateway.frontend.task import Delta
from serve_app.gateway.jobs.attempt import Run
from serve_app.gateway.jobs.checkpoint import Checkpoint

DEFAULT_BATCH_SIZE = 10
_INLINE_BYTES = 64 * 2**10

Messages = Annotated[list[dict[str, Any]], FIRST_ERROR]


_OF_OPENAI = "A job's output is text alone. For OpenAI's API, serve the model with 'forebay serve'."
_CONSTRAINTS: dict[str, Callable[[Any], Constraint | None]] = {
    "json_schema": JsonSchema,
    "regex": Regex,
    "guided_json": JsonSchema,
    "guided_regex": Regex,
    "guided_choice": Choice,
    "guided_grammar": Ebnf,
    "guided_decoding": StructuredOutputs.constraint,
    "structured_outputs": StructuredOutputs.constraint,
    "response_format": ResponseFormat.constraint,
}


class SamplingParams(OutlinesSampling):
    """Outlines' sampling fields, and at most one constraint. Each may also stand beside the prompt."""

    tolerant: ClassVar[bool] = True
    hints: ClassVar[frozenset[str]] = frozenset(
        {"logprobs", "prompt_logprobs", "length_penalty", "early_stopping", "guided_decoding_backend"}
    )
    # To ignore one of these would give another reply than the client asked for.
    unsupported: ClassVar[dict[str, str]] = {
        **dict.fromkeys(
            ("max_new_tokens", "max_completion_tokens", "max_output_tokens", "max_length"),
            "Did you mean 'max_tokens'?",
        ),
        **dict.fromkeys(
            ("json_schema", "json_object", "choice", "grammar", "ebnf", "format", "structural_tag"),
            "Use 'structured_outputs'.",
        ),
        **dict.fromkeys(
            ("guided_whitespace_pattern", "guided_json_object"), "Give it in 'structured_outputs'."
        ),
        **dict.fromkeys(
            "tools tool_choice functions function_call documents reasoning_effort thinking_token_budget "  # noqa: SIM905
            "echo suffix add_special_tokens add_generation_prompt continue_final_message openai_input "
            "openai_route route use_openai_format".split(),
            _OF_OPENAI,
        ),
        **dict.fromkeys(
            ("model", "prompt", "messages", "apply_chat_template"), "Put it directly in 'input'."
        ),
        **dict.fromkeys(
            ("logits_processors", "extra_args", "vllm_xargs", "repetition_detection", "prompt_embeds"),
            "Leave it out.",
        ),
        **dict.fromkeys(("parameters", "extra_body"), "Put its fields in 'sampling_params'."),
        **dict.fromkeys(("system", "system_prompt"), "Send it as a message with the role 'system'."),
        "images": "Send each as an 'image_url' part of a message.",
        "stop_sequences": "Did you mean 'stop'?",
        "do_sample": "Use 'temperature', where 0 is greedy.",
        "chat_template": "Set it in the server's config.",
    }

    json_schema: Schema | None = Field(None, alias="schema")
    regex: str | None = None
    guided_json: Schema | None = None
    guided_regex: str | None = None
    guided_choice: Strings | None = None
    guided_grammar: str | None = None
    guided_decoding: StructuredOutputs | None = None
    """An older name of `structured_outputs`."""
    structured_outputs: StructuredOutputs | None = None
    response_format: ResponseFormat | None = None
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    """Variables for the chat template, such as `enable_thinking`."""

    def constraint(self) -> Constraint | None:
        given = {
            name.removeprefix("json_"): constraint
            for name, make in _CONSTRAINTS.items()
            if (value := getattr(self, name)) is not None and (constraint := make(value)) is not None
        }
        if len(given) > 1:
            first, second, *_ = given
            raise InvalidRequest(f"'{first}' and '{second}' both constrain the reply. Keep one.", second)
        return next(iter(given.values()), None)


class JobInput(Body):
    tolerant: ClassVar[bool] = True
    hints: ClassVar[frozenset[str]] = frozenset(
        {"max_batch_size", "min_batch_size", "batch_size_growth_factor", "stream_options"}
    )

    messages: Messages | None = None
    """Always templated. It wins over `prompt`."""
    prompt: Annotated[str | Messages, described_as("a string or a list of messages")] | None = None
    apply_chat_template: bool = False
    """Take `prompt` as one user message, or a list as the messages."""
    streaming: bool = False
    stream: bool = False
    """The same as `streaming`."""
    batch_size: Integer | None = Field(None, ge=1)
    """Items in each yield when streaming."""
    sampling_params: SamplingParams = Field(default_factory=SamplingParams)
    model: ModelHint = None

    @classmethod
    def read(cls, document: object) -> Self:
        if not isinstance(document, dict):
            raise InvalidRequest("""'input' must be an object, such as {"prompt": "Hello"}.""", "input")
        params = {} if document.get("sampling_params") is None else document["sampling_params"]
        if not isinstance(params, dict):
            return cls.parse(document)  # which refuses it
        beside = {name: document[name] for name in SamplingParams.wire_names() & document.keys()}
        for name, value in beside.items():
            if value is not None and params.get(name) not in (None, value):
                raise InvalidRequest(f"'{name}' and 'sampling_params.{name}' differ. Keep one.", name)
        params = beside | {
            key: value for key, value in params.items() if value is not None or key not in beside
        }
        rest = {key: value for key, value in document.items() if key not in beside}
        return cls.parse(rest | {"sampling_params": params})

    @classmethod
    def _objection(cls, key: str, ignored: int) -> str | None:
        return super()._objection(key, ignored) or SamplingParams._objection(key, ignored)

    def as_prompt(self) -> Prompt:
        chat = partial(Chat, template_kwargs=self.sampling_params.chat_template_kwargs)
        if self.messages:
            return chat(self.messages)
        if not self.prompt:
            raise InvalidRequest("Must specify prompt or messages", "input")
        if isinstance(self.prompt, str):
            return (
                chat([{"role": "user", "content": self.prompt}]) if self.apply_chat_template else self.prompt
            )
        if not self.apply_chat_template:
            raise InvalidRequest("A list in 'prompt' needs 'apply_chat_template': true.", "prompt")
        return chat(self.prompt)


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
    deltas = _announced(run.stream(), began)
    if stream:
        async with aclosing(
            _in_batches(run, deltas, choices, body.batch_size or default_batch_size)
        ) as steps:
            async for step in steps:
                yield step
    else:
        best, many = likeliest(await collect(deltas, run.choices), params.n), params.n > 1
        yield Step([_item(run, c.text, len(c.token_ids), n if many else None) for n, c in enumerate(best)])


async def _announced(deltas: Deltas, began: Callable[[], None]) -> Deltas:
    async with aclosing(deltas):
        async for delta in deltas:
            began()
            yield delta


@dataclass
class _Choice:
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


def _choices_after(steps: Sequence[Step], n: int) -> dict[int, _Choice]:
    choices = {index: _Choice() for index in range(n)}
    for step in steps:
        for index, token_ids in step.token_ids.items():
            choices[index].sent_ids += token_ids
        for item in step.output:
            choice = choices[item.get("index", 0)]
            choice.sent_chars += len(item["text"])
            choice.reported_tokens = item["usage"]["output"]
    return choices


async def _in_batches(
    run: Generation, deltas: Deltas, choices: dict[int, _Choice], batch_size: int
) -> AsyncGenerator[Step, None]:
    checkpoint = Checkpoint.of(run)
    step = Step([], {}, checkpoint.fingerprint)
    if not choices:
        step = Step([], {}, checkpoint.fingerprint, checkpoint.prompt_ids, checkpoint.image_digests)
    for index in range(run.choices):
        choices.setdefault(index, _Choice())
    async with aclosing(deltas):
        async for delta in deltas:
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
