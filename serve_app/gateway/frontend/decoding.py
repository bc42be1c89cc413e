"""One choice's events as deltas: their text, and the parts of a chat reply."""

import math
from collections.abc import Sequence

from serve_app.core.errors import NotANumber
from serve_app.core.events import Event, Logprob, one_by_one
from serve_app.gateway.frontend.served_model import ServedModel
from serve_app.gateway.frontend.task import CheckedTask, Delta, TokenText
from serve_app.gateway.text.parsers.reply import Reading, ReplyParser
from serve_app.gateway.text.parsers.shipped import ShippedParser
from serve_app.gateway.text.tokenizer.detokenizer import Detokenizer
from serve_app.gateway.text.tokenizer.stops import StopMatcher
from serve_app.gateway.text.tokenizer.tokenizer import Tokenizer

INLINE_LOGPROBS = 2000  # more are worth a thread, so that other streams get their turns


class OutputProcessor:
    """Tokens after the one that completes a stop string are dropped, so usage does not depend on timing."""

    __slots__ = ("_detokenizer", "_hides_end", "_index", "_stops", "_tokenizer", "_unarmed")

    def __init__(
        self,
        index: int,
        task: CheckedTask,
        tokenizer: Tokenizer,
        *,
        opens_text: bool,
        constrained: bool = False,
    ) -> None:
        self._index = index
        self._tokenizer = tokenizer
        self._detokenizer = Detokenizer(
            tokenizer,
            skip_special_tokens=task.skip_special_tokens,
            spaces_between_special_tokens=task.spaces_between_special_tokens,
            opens_text=opens_text,
        )
        stops = [stop for stop in task.stop if stop]
        self._stops = StopMatcher(stops, include=task.include_stop_str_in_output) if stops else None
        self._unarmed = task.sampling.min_tokens  # the tokens left before a stop string may end the reply
        # The end token is never shown under a constraint, whose text must be the value alone.
        self._hides_end = constrained or not task.include_stop_str_in_output

    def decode(self, event: Event) -> Delta:
        ids, finish, stops = event.token_ids, event.finish, self._stops
        if finish is None and event.logprobs is None:  # nearly every event, which then needs no loop
            if len(ids) == 1:
                text = self._detokenizer.push(ids[0])
                if stops is not None:
                    self._unarmed -= 1
                    text = stops.push(text, armed=self._unarmed < 0)
                    if stops.matched:
                        return Delta(self._index, text, ids, "stop", stop_string=stops.matched)
                return Delta(self._index, text, ids)
            if stops is None:
                return Delta(self._index, self._detokenizer.push_all(ids), ids)
        hide_last = finish == "stop" and self._hides_end
        text, matched = "", None
        for position, token_id in enumerate(ids[:-1] if hide_last else ids):
            piece = self._detokenizer.push(token_id)
            if stops is None:
                text += piece
                continue
            self._unarmed -= 1
            text += stops.push(piece, armed=self._unarmed < 0)
            if stops.matched:
                ids, finish, matched = ids[: position + 1], "stop", stops.matched
                break
        if finish is not None and matched is None:
            text += (stops.flush() if stops else "") + self._detokenizer.flush()
        logprobs = None if event.logprobs is None else token_texts(self._tokenizer, ids, event.logprobs)
        return Delta(self._index, text, ids, finish, logprobs, None, matched)

    def release(self) -> str:
        """The text held back as the possible start of a stop string, which a format's mark has ruled out."""
        return self._stops.flush() if self._stops else ""

    def inside_character(self) -> bool:
        return self._detokenizer.holds_bytes()


def token_texts(
    tokenizer: Tokenizer, token_ids: Sequence[int], logprobs: Sequence[Logprob | None]
) -> list[TokenText]:
    def describe(
        token_id: int, logprob: float | None, top: Sequence[TokenText] = (), rank: int | None = None
    ) -> TokenText:
        raw = tokenizer.token_bytes[token_id]
        if logprob is not None and not logprob < math.inf:
            raise NotANumber
        # JSON cannot carry minus infinity. OpenAI writes this number for it.
        finite = logprob if logprob is None or logprob > -9999 else -9999.0
        return TokenText(raw.decode(errors="replace"), raw, finite, top, token_id, rank)

    return [
        describe(token_id, entry.logprob, [describe(*other) for other in entry.top], entry.rank)
        if entry is not None
        else describe(token_id, None)
        for token_id, entry in zip(token_ids, logprobs, strict=False)
    ]


class ParsingProcessor:
    """The parser is fed token by token, so it sees the special tokens that the text leaves out, and
    nothing depends on how an engine's steps fell."""

    def __init__(
        self,
        processor: OutputProcessor,
        reading: Reading,
        task: CheckedTask,
        model: ServedModel,
        max_tokens: int,
    ) -> None:
        self._processor = processor
        self._parser = ShippedParser(reading) if reading.shipped else ReplyParser(reading)
        self._tokenizer = tokenizer = model.text.tokenizer
        self._skipped = tokenizer.special_ids if task.skip_special_tokens else frozenset()
        self._marks = model.marks
        self._until_hold = max_tokens - model.settings.hold_call_tokens
        self._cap = max_tokens if task.thinking.max_tokens is None else task.thinking.max_tokens
        self._reasoning_tokens = 0

    def decode(self, event: Event) -> Delta:
        if len(event.token_ids) <= 1:
            return self._decode_token(event)
        first, *others = one_by_one(event)
        whole = self._decode_token(first)
        whole.token_ids = whole.token_ids.copy()
        for single in others:
            if whole.finish:  # a stop string
                break
            delta = self._decode_token(single)
            whole.text += delta.text
            whole.token_ids += delta.token_ids
            whole.parts = [*(whole.parts or ()), *(delta.parts or ())]
            whole.logprobs = whole.logprobs and whole.logprobs + (delta.logprobs or [])
            whole.finish, whole.stop_string = delta.finish, delta.stop_string
            whole.reasoning_tokens = delta.reasoning_tokens
        return whole

    def is_at_cap(self) -> bool:
        reached = self._parser.reasoning and self._reasoning_tokens >= self._cap
        return reached and not self._processor.inside_character()

    def _decode_token(self, event: Event) -> Delta:
        parser, delta = self._parser, self._processor.decode(event)
        self._until_hold -= 1
        if self._until_hold < 0:
            parser.hold_calls()
        was_reasoning = parser.reasoning
        token_id = event.token_ids[0] if event.token_ids and event.finish != "stop" else -1
        # An argument keeps any special token's text, as a file about chat templates must.
        if token_id in self._skipped and (token_id in self._marks or parser.calling):
            delta.text += self._processor.release()
            mark = self._tokenizer.token_text(token_id)
            delta.parts = parser.feed(delta.text) + parser.feed(mark, special=True)
        else:
            delta.parts = parser.feed(delta.text)
        if was_reasoning and parser.reasoning and self._reasoning_tokens < self._cap:
            self._reasoning_tokens += len(event.token_ids)
        if delta.finish:
            delta.parts += parser.finish(cut=delta.finish == "length")
            delta.reasoning_tokens = self._reasoning_tokens
        return delta
