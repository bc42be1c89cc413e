"""`POST /v1/completions`."""

import codecs
from typing import Literal

from fastapi import APIRouter, Request
from msgspec import UNSET, Struct, UnsetType
from msgspec.json import encode
from starlette.responses import Response

from serve_app.config.live import Limits
from serve_app.core.errors import InvalidRequest
from serve_app.core.events import Finish
from serve_app.gateway.api.http.errors import OpenAIError
from serve_app.gateway.api.http.fields import Integer, Texts, each_text
from serve_app.gateway.api.http.openapi import describe
from serve_app.gateway.api.http.sampling import DEFAULT_MAX_TOKENS, likeliest, with_best_of
from serve_app.gateway.api.openai.options import GenerationOptions
from serve_app.gateway.api.openai.replies import (
    EVENTS,
    ChunkFraming,
    Endpoint,
    PromptLogprobs,
    Reply,
    finite,
    prompt_logprobs,
    token_name,
    whole_reply,
)
from serve_app.gateway.frontend.generation import Generation
from serve_app.gateway.frontend.service import Service
from serve_app.gateway.frontend.task import NO_LIMIT, Delta, Task, TokenText

_MORE_TEXT = b'{"index":%d,"text":%b,"logprobs":null,"finish_reason":null}'  # nearly every chunk's choice


class CompletionRequest(GenerationOptions):
    prompt: Texts
    max_tokens: Integer | None = None
    """By default 16, or with a constraint, until the value is complete."""
    echo: bool = False
    """Put the prompt, and with `logprobs` its tokens, before the completion."""
    logprobs: Integer | None = None
    """Give each token's log-probability, and this many alternatives."""
    best_of: Integer | None = None
    """Sample this many, and return the `n` with the highest log-probability per token."""
    add_special_tokens: bool = True
    suffix: Literal[""] = ""
    """Inserting text is not supported."""

    def task(self, key_name: str, limits: Limits) -> Task:
        constraint = self.constraint()
        defaulted = self.max_tokens is None and constraint is None
        scored = {self.checked_prompt_logprobs(), self.logprobs if self.echo else None}
        most = max((count for count in scored if count is not None), default=None)
        task = self.generation_task(
            each_text(self.prompt),
            key_name=key_name,
            max_tokens=DEFAULT_MAX_TOKENS if defaulted else self.max_tokens,
            constraint=constraint,
            add_special_tokens=self.add_special_tokens,
            logprobs=self.logprobs,
            prompt_logprobs=NO_LIMIT if NO_LIMIT in scored else most,
        )
        if self.use_beam_search and self.best_of not in (None, self.n):
            raise InvalidRequest("'best_of' cannot go with beam search, whose width is 'n'.", "best_of")
        return with_best_of(task, self.best_of, limits, stream=self.stream)


class CompletionLogprobs(Struct):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class CompletionChoice(Struct, gc=False):
    index: int
    text: str
    logprobs: CompletionLogprobs | None
    finish_reason: Finish | None
    # As in vLLM, a whole reply has these even when they are null.
    prompt_token_ids: list[int] | UnsetType | None = UNSET
    token_ids: list[int] | UnsetType | None = UNSET
    prompt_logprobs: PromptLogprobs | UnsetType | None = UNSET


class _ChoiceWriter:
    """Turns one choice's deltas, or its one merged delta, into OpenAI's form."""

    def __init__(self, body: CompletionRequest, run: Generation, index: int) -> None:
        self._index = index
        self._echo = run.prompt_text(index // body.n) if body.echo else ""
        self._body = body
        self._prompt_ids = run.prompt_ids[index // body.n] if body.return_token_ids else UNSET
        self._offset = 0
        # A character can span tokens.
        self._characters = codecs.getincrementaldecoder("utf-8")("replace")

    def write(self, delta: Delta) -> CompletionChoice:
        text, self._echo = self._echo + delta.text, ""
        logprobs = self._logprobs(delta) if self._body.logprobs is not None else None
        choice = CompletionChoice(self._index, text, logprobs, delta.finish)
        if not self._body.stream:
            choice.token_ids = choice.prompt_token_ids = None
            choice.prompt_logprobs = prompt_logprobs(delta, self._body.prompt_logprobs)
        if self._body.return_token_ids:
            choice.token_ids, choice.prompt_token_ids = delta.token_ids, self._prompt_ids
            self._prompt_ids = UNSET  # only the first chunk has them
        return choice

    def _logprobs(self, delta: Delta) -> CompletionLogprobs:
        table = CompletionLogprobs([], [], [], [])
        as_ids, echoed = self._body.return_tokens_as_token_ids, self._body.echo and delta.prompt_logprobs
        # The prompt's tokens have more alternatives if `prompt_logprobs` asked for more.
        tokens = [(token, self._body.logprobs) for token in echoed or ()]
        for token, count in (*tokens, *((token, None) for token in delta.logprobs or ())):
            table.tokens.append(token_name(token, as_ids))
            table.token_logprobs.append(None if token.logprob is None else finite(token.logprob))
            table.top_logprobs.append(None if token.logprob is None else _alternatives(token, count, as_ids))
            table.text_offset.append(self._offset)
            self._offset += len(self._characters.decode(token.raw))
        return table


def _alternatives(token: TokenText, count: int | None, as_ids: bool) -> dict[str, float]:
    """The likeliest tokens and the chosen one. Of two that read alike, the likelier is kept."""
    alternatives: dict[str, float] = {}
    for candidate in (*token.likeliest(count), token):
        alternatives.setdefault(token_name(candidate, as_ids), finite(candidate.logprob or 0.0))
    return alternatives


class CompletionFraming(ChunkFraming):
    def __init__(self, body: CompletionRequest, run: Generation) -> None:
        super().__init__("cmpl-", "text_completion", run, body.stream_options)
        self._writers = [_ChoiceWriter(body, run, index) for index in range(run.choices)]
        self._plain = not (body.echo or body.return_token_ids) and body.logprobs is None

    def chunks(self, delta: Delta) -> bytes:
        if self._plain and delta.text and not delta.finish:
            return self.chunk(_MORE_TEXT % (delta.index, encode(delta.text)))
        choice = self._writers[delta.index].write(delta)
        has_news = choice.text or delta.finish or delta.logprobs or choice.token_ids
        return self.chunk(encode(choice)) if has_news else b""


def _whole(body: CompletionRequest, run: Generation, generated: list[Delta]) -> Reply[CompletionChoice]:
    sampled = body.best_of or body.n
    kept = [
        choice
        for start in range(0, len(generated), sampled)
        for choice in likeliest(generated[start : start + sampled], body.n, per_token=True)
    ]
    choices = [_ChoiceWriter(body, run, index).write(choice) for index, choice in enumerate(kept)]
    return whole_reply("cmpl-", "text_completion", run, choices, generated)


COMPLETIONS = Endpoint(CompletionRequest, CompletionFraming, _whole)


def router(service: Service) -> APIRouter:
    routes = APIRouter(tags=["OpenAI"], default_response_class=Response)
    operation = describe(CompletionRequest, Reply[CompletionChoice], stream=EVENTS, error=OpenAIError)

    @routes.post("/v1/completions", openapi_extra=operation)
    async def create_completion(request: Request) -> Response:
        """Continue one prompt or several."""
        return await COMPLETIONS.answer(service, request)

    return routes
