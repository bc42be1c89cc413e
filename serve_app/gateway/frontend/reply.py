"""A chat reply as typed events. An API format only writes them.

Blocks never overlap: each starts, grows and ends before the next. `ReplyEnd` comes last.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from secrets import token_hex
from typing import Literal

from serve_app.gateway.frontend.task import Delta
from serve_app.gateway.text.parsers.parts import Call, Content

BlockKind = Literal["text", "reasoning", "call"]
Cause = Literal["end", "stop_string", "length", "calls"]


@dataclass(slots=True, frozen=True)
class Block:
    index: int  # among the reply's blocks
    kind: BlockKind
    name: str = ""  # these three are a call's
    call_id: str = ""
    call_index: int = 0


@dataclass(slots=True)
class BlockStart:
    block: Block


@dataclass(slots=True)
class BlockDelta:
    block: Block
    text: str  # of a call, a piece of its arguments as JSON


@dataclass(slots=True)
class BlockEnd:
    block: Block


@dataclass(slots=True)
class ReplyEnd:
    cause: Cause
    stop_string: str | None
    prompt_tokens: int
    output_tokens: int
    cached_tokens: int = 0  # of the prompt's
    reasoning_tokens: int = 0  # of the output's


ReplyEvent = BlockStart | BlockDelta | BlockEnd | ReplyEnd


class ReplyReader:
    """Reads one choice, from its deltas or from their merger."""

    def __init__(self, prompt_tokens: int, *, parallel_calls: bool, short_ids: bool = False) -> None:
        self._prompt_tokens, self._parallel_calls, self._short_ids = prompt_tokens, parallel_calls, short_ids
        self._open: Block | None = None
        self._calls = self._output_tokens = self._cached_tokens = 0

    def takes_as_more_text(self, delta: Delta) -> bool:
        """A shortcut for most tokens. If true, the delta only grows the open text, and has been read."""
        if delta.parts is not None or delta.finish or not delta.text or self._open is None:
            return False
        self._output_tokens += len(delta.token_ids)
        self._cached_tokens += delta.cached_tokens
        return True

    def read(self, delta: Delta) -> list[ReplyEvent]:
        self._output_tokens += len(delta.token_ids)
        self._cached_tokens += delta.cached_tokens
        if (parts := delta.parts) is None:
            parts = [Content(delta.text)] if delta.text else []
        events: list[ReplyEvent] = []
        for part in parts:
            if not isinstance(part, Call):
                kind: BlockKind = "text" if type(part) is Content else "reasoning"
                if (block := self._open) is None or block.kind != kind:
                    block = self._start(events, kind)
                events.append(BlockDelta(block, part.text))
            elif self._parallel_calls or part.index == 0:
                if (block := self._open) is None or part.name is not None:
                    call_id = token_hex(5)[:9] if self._short_ids else f"call_{token_hex(12)}"
                    block = self._start(events, "call", part.name or "", call_id)
                    self._calls += 1
                if part.arguments:
                    events.append(BlockDelta(block, part.arguments))
        if delta.finish:
            events += [BlockEnd(self._open)] if self._open else []
            counts = self._prompt_tokens, self._output_tokens, self._cached_tokens, delta.reasoning_tokens
            events.append(ReplyEnd(self._cause(delta), delta.stop_string, *counts))
        return events

    def _start(self, events: list[ReplyEvent], kind: BlockKind, name: str = "", call_id: str = "") -> Block:
        if (last := self._open) is not None:
            events.append(BlockEnd(last))
        self._open = Block(last.index + 1 if last else 0, kind, name, call_id, self._calls)
        events.append(BlockStart(self._open))
        return self._open

    def _cause(self, delta: Delta) -> Cause:
        if delta.finish == "length":
            return "length"
        return "calls" if self._calls else "end" if delta.stop_string is None else "stop_string"


def whole_blocks(events: Iterable[ReplyEvent]) -> tuple[list[tuple[Block, str]], ReplyEnd]:
    """Each block of a finished reply with all its text, and the reply's end."""
    pieces: dict[Block, list[str]] = {}
    for event in events:
        if isinstance(event, BlockStart):
            pieces[event.block] = []
        elif isinstance(event, BlockDelta):
            pieces[event.block].append(event.text)
        elif isinstance(event, ReplyEnd):
            return [(block, "".join(texts)) for block, texts in pieces.items()], event
    raise ValueError("The reply has not ended.")
