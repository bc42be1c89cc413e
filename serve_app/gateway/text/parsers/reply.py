"""Splitting a chat reply into reasoning, content and tool calls, as it streams.

The parts are the same however the text is cut into pieces.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any, Literal

from serve_app.config.formats import ReasoningFormat, ToolFormat
from serve_app.gateway.text.parsers.calls import CallReader
from serve_app.gateway.text.parsers.parts import Content, Part, Reasoning
from serve_app.gateway.text.parsers.patterns import SPACE, call_syntax, expression, marker, tag
from serve_app.gateway.text.parsers.patterns import with_and_without as headed
from serve_app.gateway.text.parsers.scanner import Found, Marker, Markers, Scanner, Step

Place = Literal["start", "reasoning", "answer"]

_NOTHING = Markers(())
_GAP = (marker(r"\n{0,2}+(?=.)"),)


@dataclass(frozen=True, kw_only=True)
class Reading:
    """How one request's replies are read."""

    tool_format: ToolFormat
    reasoning_format: ReasoningFormat | None = None
    tools: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # their parameters, by name
    place: Place = "start"  # where the prompt ends
    split: bool = False  # if not, reasoning stays in the content, tags and all
    constrained: bool = False  # then the answer is one value, whatever it looks like
    shipped: Any = None  # the model's own response template, to be used in place of the formats
    prompt: str = ""  # needed only with `shipped`


class _Syntax:
    """The markers to look for at each point of a reply, for one pair of formats."""

    def __init__(self, tools: ToolFormat | None, reasoning: ReasoningFormat | None) -> None:
        header = self.header = reasoning.header if reasoning else ""
        patterns = [call_syntax(pattern) for pattern in (tools, *tools.also)] if tools else []
        calls = [found for one in patterns if not one.bare for found in one.openers(header)]
        bare = [found for one in patterns if one.bare for found in one.openers(header)]
        marks: list[Marker] = []
        self.opening: list[Marker] = []
        self.closing = _NOTHING
        if reasoning:
            ends = filter(None, (reasoning.close, "" if header else reasoning.answer_open))
            self.closing = Markers(marker(expression(end), end.lstrip()[0]) for end in ends)
            if reasoning.answer_open:
                marks += [tag(one, "reasoning") for one in headed(header, header + reasoning.open)]
                openings = (reasoning.answer_open, *reasoning.skip)
                marks += [tag(one) for text in openings for one in headed(header, header + text)]
                marks += [tag(text) for text in (reasoning.answer_close, reasoning.close, header) if text]
            else:
                marks += map(tag, reasoning.skip)
                self.opening = [marker(SPACE + expression(reasoning.open))]
        spaced = [marker(SPACE + one.pattern.pattern, "", one.meaning) for one in calls]
        self.first = [*spaced, *bare]  # what a call can begin with where it opens the reply
        self.bare = bare
        self.marks, self.calls_and_marks = Markers(marks), Markers([*calls, *marks])


_syntax = cache(_Syntax)


class ReplyParser:
    """Reasoning counts only at the start of a reply, except in a family that marks every block."""

    def __init__(self, reading: Reading) -> None:
        self._reading = reading
        self._syntax = _syntax(reading.tool_format if reading.tools else None, reading.reasoning_format)
        self._scanner = Scanner(self._syntax.header if reading.place == "start" else "")
        self._parts: list[Part] = []
        self._calls = CallReader(self._scanner, reading.tools, self._parts.append)
        self._hidden: set[str] = set()
        self._space = ""  # held, since it is dropped before a call and at the end of reasoning
        self._fresh = False  # whether leading white space is dropped, as it is around reasoning
        self._holds_space = bool(reading.tools) and not reading.constrained
        self.reasoning = reading.place == "reasoning"  # whether the reply is inside its reasoning
        self.calling = False  # or inside its calls
        self._steps = self._read()

    def hold_calls(self) -> None:
        """From now on, a call that begins is given only once it is whole."""
        self._calls.hold = True

    def feed(self, text: str, *, special: bool = False) -> list[Part]:
        """A `special` token is a mark of the format, and is left out if it proves to be content."""
        if special:
            self._hidden.add(text)
        self._scanner.text += text
        next(self._steps, None)
        parts = self._parts.copy()
        self._parts.clear()
        return parts

    def finish(self, *, cut: bool = False) -> list[Part]:
        """`cut` says that the token limit ended the reply."""
        self._scanner.ended, self._scanner.cut = True, cut
        return self.feed("")

    def _read(self) -> Step[None]:
        scanner, syntax, reading = self._scanner, self._syntax, self._reading
        opening = None if reading.place == "answer" else (yield from scanner.take(syntax.opening))
        if opening or self.reasoning:
            yield from self._reason(opening[1][0] if opening else "")
        found = yield from scanner.take(syntax.first if reading.constrained else syntax.bare, reading.tools)
        framed = reading.reasoning_format and reading.reasoning_format.answer_open
        markers = syntax.marks if reading.constrained and not framed else syntax.calls_and_marks
        while found := found or (yield from scanner.until(markers, self._content, reading.tools)):
            found = yield from self._follow(found)
        if self._space and not self._calls.count:
            self._parts.append(Content(self._space))

    def _follow(self, found: Found) -> Step[Found | None]:
        if found[0].meaning == "reasoning":
            yield from self._reason(found[1][0])
        elif found[0].meaning is not None:
            count, self.calling = self._calls.count, True
            rejected = yield from self._calls.read(found)
            self.calling = False
            if self._calls.count > count:
                self._space = ""
            if not rejected:
                return (yield from self._scanner.take(self._syntax.bare, self._reading.tools))
            self._content(rejected)
        return None

    def _reason(self, opening: str) -> Step[None]:
        self.reasoning = True
        if not self._reading.split:
            self._content(opening)
            if closed := (yield from self._scanner.until(self._syntax.closing, self._content)):
                self._content(closed[1][0])
        else:
            self._space, self._fresh = "", True
            closed = yield from self._scanner.until(self._syntax.closing, self._thought)
            self._space, self._fresh = "", not self._reading.constrained
        self.reasoning = False
        if closed and self._reading.constrained:
            yield from self._scanner.take(_GAP)

    def _thought(self, text: str) -> None:
        if text := self._trimmed(text):
            self._parts.append(Reasoning(text))

    def _content(self, text: str) -> None:
        for hidden in self._hidden:
            text = text.replace(hidden, "")
        if self._holds_space:
            text = self._trimmed(text)
        elif self._fresh:
            self._fresh = not (text := text.lstrip())
        if text:
            self._parts.append(Content(text))

    def _trimmed(self, text: str) -> str:
        if self._fresh:
            self._fresh = not (text := text.lstrip())
        if not (sure := text.rstrip()):
            self._space += text
            return ""
        held, self._space = self._space, text[len(sure) :]
        return held + sure
