"""One choice's events as deltas of text."""

import math
from collections.abc import Sequence

from serve_app.core.errors import NotANumber
from serve_app.core.events import Event, Logprob
from serve_app.frontend.task import Delta, Task, TokenText
from serve_app.text.tokenizer.detokenizer import Detokenizer
from serve_app.text.tokenizer.stops import StopMatcher
from serve_app.text.tokenizer.tokenizer import Tokenizer

INLINE_LOGPROBS = 2000  # more are worth a thread, so that other streams get their turns


class OutputProcessor:
    """Tokens after the one that completes a stop string are dropped, so usage does not depend on timing."""

    __slots__ = ("_detokenizer", "_hides_end", "_index", "_stops", "_tokenizer", "_unarmed")

    def __init__(
        self, index: int, task: Task, tokenizer: Tokenizer, *, opens_text: bool, constrained: bool = False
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
        self._unarmed = task.sampling.min_tokens  # no stop string ends in so many more tokens
        # With a constraint the text must be the value alone.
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
