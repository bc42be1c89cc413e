"""One choice of a reply, from the engine's events to the client's deltas. Every token takes this path."""

import asyncio
from collections.abc import Awaitable, Callable

from msgspec.structs import replace

from serve_app.core.backend import Generate
from serve_app.core.errors import GenerationFailed
from serve_app.core.events import Event, Finish, Logprob
from serve_app.core.request import Request
from serve_app.gateway.frontend.decoding import (
    INLINE_LOGPROBS,
    OutputProcessor,
    ParsingProcessor,
    token_texts,
)
from serve_app.gateway.frontend.task import Delta, TokenText
from serve_app.gateway.frontend.usage import UsageMeter
from serve_app.gateway.text.tokenizer.tokenizer import Tokenizer

Decoder = OutputProcessor | ParsingProcessor
Put = Callable[[Delta], object]
"""Is given each delta, in its choice's order. It never waits."""
Judge = Callable[[list[Delta]], Awaitable[Finish]]


class ChoiceRun:
    """Decodes, meters and passes on each event as it comes.

    A delta is kept back in three cases. Replayed ones wait until the queue has accepted the request, the
    first waits for the prompt's log-probabilities, and the last for `judge` to check the constraint.
    """

    def __init__(
        self,
        index: int,
        request: Request,
        decoder: Decoder,
        tokenizer: Tokenizer,
        meter: UsageMeter,
        put: Put,
        judge: Judge | None,
    ) -> None:
        self._index, self._request, self._tokenizer = index, request, tokenizer
        self._decoder, self._meter, self._put, self._judge = decoder, meter, put, judge
        self._reply: list[Delta] = []  # kept only for a judge
        self._held: list[Delta] = []
        self._scoring: asyncio.Task[None] | None = None
        self.is_over = False

    async def replay(self) -> None:
        """Decode the tokens that an earlier run made, which may have been all."""
        request, sampling = self._request, self._request.sampling
        enders = (*sampling.stop_token_ids, *(() if sampling.ignore_eos else self._tokenizer.eos_ids))
        for count, token_id in enumerate(request.delivered_ids, 1):
            finish: Finish | None = "length" if count == request.max_tokens else None
            if count == len(request.delivered_ids) and token_id in enders:
                finish = "stop"
            self._held.append(delta := self._decoder.decode(Event([token_id], finish)))
            if delta.finish is not None:
                self.is_over = True
                break
            if count % 1024 == 0:
                await asyncio.sleep(0)
        self._reply += self._held

    async def run(self, generate: Generate) -> None:
        request = self._request
        try:
            if request.max_tokens == 0:
                self._held.append(
                    Delta(self._index, "", [], "length", None if request.sampling.logprobs is None else [])
                )
                if request.sampling.prompt_logprobs is not None:
                    await generate(replace(request, max_tokens=1), self._take_only_scores)
            elif not self.is_over:
                await generate(request, self.take)
                if not self.is_over:
                    raise GenerationFailed("The generation ended without saying why.")
            if self._scoring is not None:
                await self._scoring
        finally:
            if self._scoring is not None:
                self._scoring.cancel()
        if self._judge is not None and self._held[-1].finish == "stop":
            self._held[-1].finish = await self._judge(self._reply)
        self._release(len(self._held))

    def take(self, event: Event) -> bool:
        delta = self._decoder.decode(event)
        if self._judge is not None:
            self._reply.append(delta)
        delta.cached_tokens = event.cached_tokens
        if delta.finish is None and not self._held and event.prompt_logprobs is None:
            self._meter.record(delta)
            self._put(delta)
            return False
        self._held.append(delta)
        self.is_over = delta.finish is not None
        if event.prompt_logprobs is not None:
            self._scoring = asyncio.create_task(self._score(delta, event.prompt_logprobs))
        elif self._scoring is None or (self._scoring.done() and not self._scoring.exception()):
            self._release_all_but_the_end()
        return self.is_over

    def _take_only_scores(self, event: Event) -> bool:
        self._scoring = asyncio.create_task(self._score(self._held[0], event.prompt_logprobs or []))
        return True

    async def _score(self, delta: Delta, logprobs: list[Logprob]) -> None:
        def texts() -> list[TokenText]:
            return token_texts(self._tokenizer, self._request.prompt_ids, [None, *logprobs])

        entries = len(logprobs) * (1 + (self._request.sampling.prompt_logprobs or 0))
        delta.prompt_logprobs = texts() if entries <= INLINE_LOGPROBS else await asyncio.to_thread(texts)
        self._release_all_but_the_end()

    def _release_all_but_the_end(self) -> None:
        self._release(len(self._held) - (self._held[-1].finish is not None))

    def _release(self, count: int) -> None:
        deltas, self._held = self._held[:count], self._held[count:]
        for delta in deltas:
            self._meter.record(delta)
            self._put(delta)
