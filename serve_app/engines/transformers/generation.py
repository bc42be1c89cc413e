"""Continuous batching: which tokens each step computes, and what comes of them."""

from collections import deque
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

from serve_app.core.engine import Capacity
from serve_app.core.errors import ForebayError, GenerationFailed
from serve_app.core.events import Event, Logprob
from serve_app.core.request import Request
from serve_app.engines.transformers.loop import EngineSubmission, Results
from serve_app.engines.transformers.sampler import Logits, Sampler, logprob_of


@dataclass
class StepChunk:
    """One sequence's part of a step."""

    token_ids: list[int]
    start: int  # the position of the first token
    cache: dict[Any, Any]  # the sequence's keys and values, in whatever form `Forward` likes
    logit_rows: int = 1  # how many of the last tokens need logits
    # The model's other arguments, for a request with images. Such a chunk takes a pass of its own.
    image_arguments: dict[str, Any] | None = None
    audio: bytes = b""


Forward = Callable[[list[StepChunk]], list[Logits]]
"""Extends each chunk's cache, and returns its rows of logits."""


@dataclass(eq=False)
class _Sequence:
    submission: EngineSubmission
    request: Request
    sampler: Sampler
    token_ids: list[int]
    prompt_logprobs: list[Logprob] | None  # None once they are sent, or if nobody asked
    computed: int = 0
    cache: dict[Any, Any] = field(default_factory=dict)

    @property
    def pending(self) -> int:
        return len(self.token_ids) - self.computed


class GenerationBatcher:
    """Each step gives every decoding request a token, and spends a fixed budget on prompts."""

    def __init__(self, forward: Forward, capacity: Capacity, eos_ids: frozenset[int]) -> None:
        self.kv_used_tokens = 0
        self._forward = forward
        self._capacity = capacity
        self._eos_ids = eos_ids
        self._waiting: deque[_Sequence] = deque()
        self._running: list[_Sequence] = []
        self._refused: Results = []

    @property
    def idle(self) -> bool:
        return not (self._waiting or self._running or self._refused)

    def add(self, submission: EngineSubmission) -> None:
        request = submission.request
        assert isinstance(request, Request)
        try:
            sampler = Sampler(request, self._eos_ids, submission.matcher)
        except ForebayError as error:
            self._refused.append((submission, error))
            return
        scored = request.sampling.prompt_logprobs is not None and not request.delivered_ids
        token_ids = request.prompt_ids + request.delivered_ids
        self._waiting.append(_Sequence(submission, request, sampler, token_ids, [] if scored else None))

    def step(self) -> Results:
        results, self._refused = self._refused, []
        self._schedule()
        passes: dict[Any, list[tuple[_Sequence, StepChunk]]] = {}  # one for each adapter, and one for none
        for sequence, chunk in self._plan():
            passes.setdefault(sequence.submission.adapter, []).append((sequence, chunk))
        for adapter, plan in passes.items():
            with adapter.applied() if adapter else nullcontext():
                all_logits = self._forward([chunk for _, chunk in plan])
            for (sequence, chunk), logits in zip(plan, all_logits, strict=True):
                if (result := self._advance(sequence, chunk, logits)) is None:
                    continue
                results.append((sequence.submission, result))
                if isinstance(result, GenerationFailed) or result.finish:
                    self._running.remove(sequence)
        self.kv_used_tokens = sum(sequence.computed for sequence in self._running)
        return results

    def _schedule(self) -> None:
        """Drop the cancelled, evict the newest while the cache is over its size, then admit in order."""
        self._waiting = deque(sequence for sequence in self._waiting if not sequence.submission.cancelled)
        self._running = [sequence for sequence in self._running if not sequence.submission.cancelled]
        free_tokens = self._capacity.kv_tokens - sum(len(sequence.token_ids) for sequence in self._running)
        while free_tokens < 0 and len(self._running) > 1:
            evicted = self._running.pop()
            free_tokens += len(evicted.token_ids)
            evicted.computed, evicted.cache = 0, {}
            if evicted.prompt_logprobs:
                evicted.prompt_logprobs = []
            self._waiting.appendleft(evicted)
        while self._waiting and len(self._running) < self._capacity.slots:
            free_tokens -= len(self._waiting[0].token_ids)
            if free_tokens < 0 and self._running:
                break
            self._running.append(self._waiting.popleft())

    def _plan(self) -> list[tuple[_Sequence, StepChunk]]:
        plan = []
        budget = self._capacity.prefill_tokens
        wanted = (each.request.prefill_step_tokens or budget for each in self._running if each.pending > 1)
        budget = min(max(wanted, default=budget), budget)
        for sequence in self._running:
            count = sequence.pending
            if count > 1:
                count = min(count, budget)
            start, images = sequence.computed, sequence.submission.images
            if images:
                count = images.chunk_tokens(start, count)
            if sequence.pending > 1:
                budget = max(0, budget - count)
            if count:
                rows = 1 if sequence.prompt_logprobs is None else count
                chunk = StepChunk(sequence.token_ids[start : start + count], start, sequence.cache, rows)
                chunk.audio = sequence.request.audio
                if chunk.audio and not start:  # the encoder's pass is a step's worth of prefill
                    budget = 0
                chunk.image_arguments = images.arguments(start, start + count) if images else None
                plan.append((sequence, chunk))
        return plan

    def _advance(
        self, sequence: _Sequence, chunk: StepChunk, logits: Logits
    ) -> Event | GenerationFailed | None:
        sequence.computed += len(chunk.token_ids)
        if sequence.prompt_logprobs is not None:
            alternatives = sequence.request.sampling.prompt_logprobs or 0
            following = sequence.token_ids[chunk.start + 1 : sequence.computed + 1]
            for token_id, row in zip(following, logits, strict=False):
                sequence.prompt_logprobs.append(logprob_of(token_id, row, alternatives))
        if sequence.pending:
            return None
        try:
            event = sequence.sampler.next(logits[-1])
        except GenerationFailed as error:
            return error
        sequence.token_ids += event.token_ids
        event.prompt_logprobs, sequence.prompt_logprobs = sequence.prompt_logprobs, None
        return event
