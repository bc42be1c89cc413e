"""One choice's events as deltas that also hold the parts of a chat reply."""

from serve_app.core.events import Event, one_by_one
from serve_app.frontend.output_processor import OutputProcessor
from serve_app.frontend.served_model import ServedModel
from serve_app.frontend.task import Delta, Task
from serve_app.text.parsers.reply import Reading, ReplyParser
from serve_app.text.parsers.shipped import ShippedParser


class ParsingProcessor:
    """The parser is fed token by token, so it sees the special tokens that the text leaves out, and
    nothing depends on how an engine's steps fell."""

    def __init__(
        self, processor: OutputProcessor, reading: Reading, task: Task, model: ServedModel, max_tokens: int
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
