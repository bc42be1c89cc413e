"""How completions and chat are answered: the steps, the envelope, the usage and the event stream."""

import time
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from secrets import token_hex
from typing import Any, Generic, TypeVar

from msgspec import UNSET, Struct, UnsetType
from msgspec.json import encode
from starlette.requests import Request
from starlette.responses import Response

from serve_app.core.errors import ForebayError
from serve_app.gateway.api.http.body import read_body
from serve_app.gateway.api.http.errors import openai_body
from serve_app.gateway.api.http.exchange import built_reply, collect, fields_named, prepare
from serve_app.gateway.api.http.streaming import DONE, EVENT_STREAM, Framing, StreamedReply, event
from serve_app.gateway.api.openai.options import GenerationOptions, StreamOptions, check_model_named
from serve_app.gateway.frontend.generation import Generation
from serve_app.gateway.frontend.service import Service
from serve_app.gateway.frontend.task import Delta, TokenText

ChoiceT = TypeVar("ChoiceT")
BodyT = TypeVar("BodyT", bound=GenerationOptions)

EVENTS = (EVENT_STREAM, 'With `stream`: events that each hold a chunk or {"error": ...}, then [DONE].')


class PromptDetails(Struct):
    cached_tokens: int


class CompletionDetails(Struct):
    reasoning_tokens: int


class CompletionUsage(Struct):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptDetails
    completion_tokens_details: CompletionDetails


class PromptLogprob(Struct):
    logprob: float
    rank: int | None
    decoded_token: str


PromptLogprobs = list[dict[int, PromptLogprob] | None]


class Reply(Struct, Generic[ChoiceT]):
    id: str
    object: str
    created: int
    model: str
    choices: list[ChoiceT]
    usage: CompletionUsage
    prompt_token_ids: list[int] | UnsetType = UNSET
    prompt_logprobs: PromptLogprobs | UnsetType | None = UNSET


def new_id(prefix: str) -> str:
    """Never the client's X-Request-Id, which two requests may share."""
    return prefix + token_hex(12)


def finite(logprob: float) -> float:
    """JSON has no minus infinity. OpenAI writes -9999 for an impossible token."""
    return logprob if logprob > -9999.0 else -9999.0


def token_name(token: TokenText, as_id: bool) -> str:
    return f"token_id:{token.token_id}" if as_id else token.text


def prompt_logprobs(choice: Delta, alternatives: int | None) -> PromptLogprobs | None:
    """In vLLM's form: for each token but the first, it and its alternatives by their ids."""

    def entry(token: TokenText) -> dict[int, PromptLogprob]:
        ranked = [
            (token, token.rank),
            *((other, rank) for rank, other in enumerate(token.likeliest(alternatives), 1)),
        ]
        return {
            one.token_id: PromptLogprob(finite(one.logprob or 0.0), rank, one.text) for one, rank in ranked
        }

    if alternatives is None:
        return None
    return [None if token.logprob is None else entry(token) for token in choice.prompt_logprobs or ()]


def whole_reply(
    id_prefix: str,
    kind: str,
    run: Generation,
    choices: list[ChoiceT],
    generated: Sequence[Delta],
    reasoning_tokens: int = 0,
) -> Reply[ChoiceT]:
    usage = _usage(run, sum(len(choice.token_ids) for choice in generated), reasoning_tokens)
    return Reply(new_id(id_prefix), kind, int(time.time()), run.model, choices, usage)


def total_usage(parts: Sequence[CompletionUsage]) -> CompletionUsage:
    prompt, completion = sum(one.prompt_tokens for one in parts), sum(one.completion_tokens for one in parts)
    cached = PromptDetails(sum(one.prompt_tokens_details.cached_tokens for one in parts))
    reasoning = CompletionDetails(sum(one.completion_tokens_details.reasoning_tokens for one in parts))
    return CompletionUsage(prompt, completion, prompt + completion, cached, reasoning)


def _usage(run: Generation, completion_tokens: int, reasoning_tokens: int) -> CompletionUsage:
    details = PromptDetails(run.cached_tokens), CompletionDetails(reasoning_tokens)
    return CompletionUsage(
        run.prompt_tokens, completion_tokens, run.prompt_tokens + completion_tokens, *details
    )


class ChunkFraming(Framing):
    """All of a chunk but its choice is the same for a whole reply, so it is rendered once."""

    media_type = EVENT_STREAM

    def __init__(self, id_prefix: str, kind: str, run: Generation, options: StreamOptions) -> None:
        self._run = run
        self._include_usage = options.include_usage
        self._running_usage = options.include_usage and options.continuous_usage_stats
        self._completion_tokens = self.reasoning_tokens = 0
        envelope = {"id": new_id(id_prefix), "object": kind, "created": int(time.time()), "model": run.model}
        self._head = b'data: %b,"choices":[' % encode(envelope)[:-1]
        self._tail = b'],"usage":null}\n\n' if options.include_usage else b"]}\n\n"

    @abstractmethod
    def chunks(self, delta: Delta) -> bytes:
        """The events for a delta, each made by `chunk`."""

    def chunk(self, choice: bytes) -> bytes:
        return self._head + choice + self._tail

    def frame(self, delta: Delta) -> bytes:
        self._completion_tokens += len(delta.token_ids)
        if self._running_usage:
            self._tail = self._usage_tail()
        return self.chunks(delta)

    def failure(self, error: ForebayError) -> bytes:
        return event(openai_body(error)) + DONE

    def ending(self) -> bytes:
        return self._head + self._usage_tail() + DONE if self._include_usage else DONE

    def _usage_tail(self) -> bytes:
        usage = _usage(self._run, self._completion_tokens, self.reasoning_tokens)
        return b'],"usage":%b}\n\n' % encode(usage)


async def read_options(service: Service, request: Request, kind: type[BodyT]) -> BodyT:
    live = service.live()
    body = await read_body(request, live.limits, kind.parse)
    check_model_named(body.model, live.http)
    body.take_defaults(live.http)
    return body


@dataclass(frozen=True)
class Endpoint(Generic[BodyT]):
    """Chat or completions. They differ only in their body and in how they write a choice."""

    body: type[BodyT]
    framing: Callable[[BodyT, Generation], Framing]
    whole: Callable[[BodyT, Generation, list[Delta]], object]

    async def answer(self, service: Service, request: Request) -> Response:
        body, live = await read_options(service, request, self.body), service.live()
        task = body.task(request.state.key_name, live.limits)
        with fields_named(body.own_names()):
            run = await prepare(service, request, task)
        if body.stream:
            return StreamedReply(run, self.framing(body, run), live)
        generated = await collect(request, run)
        return await built_reply(lambda: self.whole(body, run, generated), generated)

    async def run_body(
        self, service: Service, document: dict[str, Any], key_name: str
    ) -> tuple[bytes, list[str]]:
        """The whole reply to a body that came in a batch, and the names of its parts that had no effect."""
        body, live = self.body.parse(document), service.live()
        body.take_defaults(live.http)
        with fields_named(body.own_names()):
            run = await service.prepare(body.task(key_name, live.limits))
        generated = await run.collect()
        reply = await built_reply(lambda: self.whole(body, run, generated), generated)
        return bytes(reply.body), [*body.ignored, *getattr(run.task.prompts[0], "ignored", ())]
