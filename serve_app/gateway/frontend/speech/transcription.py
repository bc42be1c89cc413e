"""One recording's generations: its pieces run at once, on any replicas, and their words come in order."""

import asyncio
import math
import secrets
from collections.abc import AsyncGenerator, Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice, pairwise
from time import monotonic
from typing import Any

from serve_app.config.live import Limits
from serve_app.core.backend import Backend, Ticket
from serve_app.core.events import Event
from serve_app.core.request import AUDIO_TOKENS_PER_S, Request, Sampling
from serve_app.gateway.accounts.counts import NOTHING, Counts
from serve_app.gateway.accounts.tab import current_tab, on_tab
from serve_app.gateway.frontend.merging import Unread
from serve_app.gateway.frontend.served_model import ServedModel
from serve_app.gateway.frontend.speech.pieces import Piece, pieces_of
from serve_app.gateway.frontend.speech.recording import Recording
from serve_app.gateway.frontend.usage import Series
from serve_app.gateway.text.whisper import Heard, Span

# A piece takes up to 0.9 MB. More are read only as replicas start on those that wait.
_WAITING_PIECES, _OPEN_PIECES = 8, 64
_LANGUAGE_PIECES, _SURE_LOGPROB = 3, -0.9  # a recording may open with music
_ALTERNATIVES = 5
_USUAL_PIECE_S, _USUAL_TOKENS_PER_S, _MOST_TOKENS_PER_S = 24, 5, 40
_RETRY_TEMPERATURES = (0.2, 0.5, 0.8)
# The thresholds of Whisper's paper.
_LOOP_RATIO, _NO_SPEECH_PROB, _UNSURE_LOGPROB = 2.4, 0.6, -1.0
_FASTEST_BYTES_PER_S = 30  # a speaker may repeat a phrase too, but not at such a pace
_SKIPPED_S = 2  # of sound after the last timestamp, which is then heard again by itself
_UNSPLIT_S = 8  # no speech this short fills the context


@dataclass(frozen=True, kw_only=True)
class SpeechTask:
    key_name: str
    translates: bool = False
    languages: Sequence[str] = ()  # those that it may be in, as codes; by default, any
    hint: str = ""
    temperature: float = 0


@dataclass(kw_only=True)
class Segment:
    start_s: float
    end_s: float
    piece_start_s: float
    text: str
    span: Span
    heard: Heard


class Transcription:
    """A `Source` of segments. Run it once, after the recording has been decoded."""

    def __init__(
        self,
        task: SpeechTask,
        served: ServedModel,
        recording: Recording,
        *,
        backend: Backend,
        series: Series,
        limits: Limits,
    ) -> None:
        assert served.whisper is not None
        self._task, self._served, self._whisper, self._recording = task, served, served.whisper, recording
        self._backend, self._series, self._id = backend, series, secrets.token_hex(12)
        if task.translates:
            self._whisper.require_translation()
        room = max(served.context_tokens // 2 - 1, 1)
        hint_ids = self._whisper.hint_ids(task.hint, room)
        self._hint_ids, self.hint_is_cut = hint_ids[-room:], len(hint_ids) > room
        self._languages = list(task.languages or self._whisper.language_ids)
        self.language = self._languages[0]
        self._waiting = asyncio.Semaphore(min(_WAITING_PIECES, limits.queue_requests))
        self._open = asyncio.Semaphore(_OPEN_PIECES)
        self._arrived = monotonic()
        self.used = NOTHING

    async def stream(self) -> AsyncGenerator[Segment, None]:
        unread: Any = Unread()
        segments = unread.during(partial(self.run, unread.put))
        try:
            async for segment in segments:
                yield segment
        finally:
            await segments.aclose()

    async def run(self, put: Callable[[Segment], None]) -> None:
        duration_s = self._recording.duration_s
        self._ticket = ticket = Ticket(
            self._task.key_name,
            math.ceil(duration_s * AUDIO_TOKENS_PER_S),
            math.ceil(duration_s * _USUAL_TOKENS_PER_S),
            stepwise=True,
            fingerprint=self._served.settings.fingerprint,
            audio_s=math.ceil(duration_s),
        )
        if tab := current_tab.get():
            tab.meters.append(lambda: self.used)
        async with on_tab(ticket, math.ceil(duration_s / _USUAL_PIECE_S)), self._backend.admit(ticket):
            if len(self._languages) > 1:
                await self._detect_language()
            await self._run_pieces(put)
            self._count(duration_s, 0)
            ticket.used_tokens = self.used.input_tokens + self.used.output_tokens

    async def _detect_language(self) -> None:
        codes = {self._whisper.language_ids[code]: code for code in self._languages}
        sampling = Sampling(temperature=0, allowed_token_ids=tuple(codes), logprobs=0)
        pieces, best = islice(pieces_of(self._recording.read), _LANGUAGE_PIECES), -math.inf
        while best < _SURE_LOGPROB and (piece := await asyncio.to_thread(next, pieces, None)):
            (event,) = await self._generate(piece, [self._whisper.start_id], 1, sampling)
            if event.logprobs and (logprob := event.logprobs[0].logprob) > best:
                best, self.language = logprob, codes[event.token_ids[0]]

    async def _run_pieces(self, put: Callable[[Segment], None]) -> None:
        async def in_turn(piece: Piece, before: asyncio.Task[None] | None) -> None:
            segments = await self._segments_of(piece)
            if before:
                await before
            self._count(piece.start_s + piece.duration_s, sum(len(it.span.token_ids) for it in segments))
            for segment in segments:
                put(segment)
            self._open.release()

        pieces, last = pieces_of(self._recording.read), None
        try:
            async with asyncio.TaskGroup() as group:
                while await self._open.acquire():
                    async with self._waiting:
                        if (piece := await asyncio.to_thread(next, pieces, None)) is None:
                            break
                    last = group.create_task(in_turn(piece, last))
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None

    async def _segments_of(self, whole: Piece) -> list[Segment]:
        """Where Whisper stops before the sound does, the rest of the piece is heard again."""
        segments: list[Segment] = []
        piece: Piece | None = whole
        while piece and not _is_noise(heard := await self._hear(piece), piece) and (spans := heard.spans):
            if not heard.finished and spans[-1].end_s is None:
                if len(spans) == 1 and piece.duration_s > _UNSPLIT_S:  # no time says how far it came
                    for half in piece.halves():
                        segments += await self._segments_of(half)
                    break
                spans = spans[:-1] or spans
            segments += (self._segment(span, heard, piece) for span in spans)
            piece = piece.after(end_s) if (end_s := spans[-1].end_s) else None
            is_whole = heard.finished and not heard.leaves_more
            if piece and piece.duration_s < (_SKIPPED_S if is_whole else _SKIPPED_S / 2):
                break
            if piece and piece.is_steady and not whole.is_steady:  # under loud noise, speech is steady too
                break
        for before, after in pairwise(segments):  # what is heard again may begin a little earlier
            before.end_s = max(min(before.end_s, after.start_s), before.start_s)
        return [segment for segment in segments if any(map(str.isalnum, segment.text))]

    async def _hear(self, piece: Piece) -> Heard:
        """Greedy decoding can fall into a loop, which a little randomness breaks."""
        whisper, task, most = self._whisper, self._task, self._served.settings.max_logprobs
        prompt_ids = whisper.prompt_ids(self._hint_ids, self.language, translates=task.translates)
        room = self._served.context_tokens - len(prompt_ids)
        max_tokens, tries = min(room, math.ceil(_MOST_TOKENS_PER_S * (piece.duration_s + 1))), []
        for temperature in (task.temperature, *(it for it in _RETRY_TEMPERATURES if it > task.temperature)):
            sampling = Sampling(
                temperature=temperature,
                logit_bias=whisper.logit_bias,
                logprobs=0,
                prompt_logprobs=_ALTERNATIVES if most < 0 else min(most, _ALTERNATIVES),
            )
            events = await self._generate(piece, prompt_ids, max_tokens, sampling)
            tries.append(heard := whisper.read(prompt_ids, events, temperature))
            hurried = not heard.finished or heard.text_bytes > _FASTEST_BYTES_PER_S * piece.duration_s
            if not (hurried and heard.compression_ratio > _LOOP_RATIO) or _is_noise(heard, piece):
                return heard
        return min(tries, key=lambda heard: heard.compression_ratio)

    async def _generate(
        self, piece: Piece, prompt_ids: list[int], max_tokens: int, sampling: Sampling
    ) -> list[Event]:
        request = Request(
            model=self._served.settings.name,
            id=self._id,
            prompt_ids=prompt_ids,
            audio=piece.samples,
            max_tokens=max_tokens,
            sampling=sampling,
        )
        events: list[Event] = []

        def take(event: Event) -> None:
            if not events:
                self._waiting.release()
            events.append(event)

        await self._waiting.acquire()  # a failure ends all pieces, so it need not be released then
        await self._backend.run(request, self._ticket, take)
        return events

    def _segment(self, span: Span, heard: Heard, piece: Piece) -> Segment:
        end_s = piece.duration_s if span.end_s is None else min(span.end_s, piece.duration_s)
        return Segment(
            start_s=round(piece.start_s + min(span.start_s, end_s), 2),
            end_s=round(piece.start_s + end_s, 2),
            piece_start_s=piece.start_s,
            text=self._served.text.tokenizer.decode(span.token_ids),
            span=span,
            heard=heard,
        )

    def _count(self, until_s: float, new_tokens: int) -> None:
        """The recording has been transcribed up to that time."""
        before, series, ticket = self.used, self._series, self._ticket
        input_tokens = min(math.ceil(until_s * AUDIO_TOKENS_PER_S), ticket.prompt_tokens)
        seconds = min(math.ceil(until_s), ticket.audio_s)
        self.used = Counts(1, input_tokens, 0, before.output_tokens + new_tokens, seconds)
        series.count_prompt(input_tokens - before.input_tokens, ticket)
        if new_tokens and not before.output_tokens:
            series.time_to_first_token.observe(monotonic() - self._arrived)
        for counter in series.generated:
            counter.inc(new_tokens)
        if ticket.trail is not None:
            ticket.trail.generated_tokens += new_tokens


def _is_noise(heard: Heard, piece: Piece) -> bool:
    """No one of these signs is enough."""
    signs = piece.is_steady, heard.avg_logprob < _UNSURE_LOGPROB, heard.no_speech_prob > _NO_SPEECH_PROB
    return sum(signs) >= 2
