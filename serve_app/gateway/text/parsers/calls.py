"""Reading a run of tool calls, once its opening has been seen."""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any

from serve_app.gateway.text.parsers.arguments import ObjectEnd, loads, read_json, read_tags
from serve_app.gateway.text.parsers.literals import Literals
from serve_app.gateway.text.parsers.parts import Call, Part
from serve_app.gateway.text.parsers.patterns import SPACE, CallSyntax, marker
from serve_app.gateway.text.parsers.scanner import Found, Scanner, Step

_STRING = r'"(?:[^"\\]|\\.){1,512}"'
_NAME_FIRST = re.compile(
    rf'\{{\s*(?:"(?:type|id|tool_call_id)"\s*:\s*{_STRING}\s*,\s*)?"(?:tool_)?name"\s*:\s*({_STRING})\s*,\s*'
    r'"(?:arguments|parameters|args)"\s*:\s*(?=\{)'
)
_LONGEST_HEAD = 2048
_MORE_KEYS, _BRACE = (marker(f"{SPACE},"),), (marker(rf"{SPACE}\}}"),)


class CallReader:
    """While `hold` is set, a call that begins is passed on only once it is whole."""

    def __init__(self, scanner: Scanner, tools: Mapping[str, Mapping[str, Any]], add: Callable[[Part], None]):
        self._scanner, self._tools, self._add = scanner, tools, add
        self._held: list[Call] | None = None
        self.hold = False
        self.count = 0

    def read(self, opening: Found) -> Step[str]:
        """Returns the text that it took and that proved to be no call."""
        scanner = self._scanner
        syntax: CallSyntax = opening[0].meaning
        found: Found | None = opening
        while found and found[0].meaning != "close":
            if not syntax.wrapped:
                self._begin(found[1]["name"])
                whole = yield from self._arguments(syntax, self._tools[found[1]["name"]])
            elif (rejected := (yield from self._name_in_json(syntax))) is None:
                whole = yield from self._rest_of_json(syntax)
            elif rejected:
                return "" if scanner.cut and not syntax.bare and not scanner.text else found[1][0] + rejected
            else:
                whole = True
            # Small models forget the tags that close a call, and it counts without them.
            for word in syntax.tail_words:
                if not (yield from scanner.take(word)) and scanner.cut:
                    whole, scanner.text = False, ""
            self._end(dropped=scanner.cut and not whole)
            found = yield from scanner.take(syntax.after_call, self._tools)
        return ""

    def _arguments(self, syntax: CallSyntax, parameters: Mapping[str, Any]) -> Step[bool]:
        scanner, declared = self._scanner, syntax.declared
        if declared.arguments == "json":
            return (yield from read_json(scanner, self._write, ObjectEnd(or_tag=True)))
        if declared.arguments == "tags":
            return (yield from read_tags(scanner, self._write, syntax, parameters))
        literals = Literals(scanner, self._write, declared.quote)
        return (yield from literals.value() if declared.quote else literals.keywords())

    def _name_in_json(self, syntax: CallSyntax) -> Step[str | None]:
        """None if a call has begun and its arguments come next, empty if it is whole, or else the text."""
        scanner, object_end, pieces, length = self._scanner, ObjectEnd(), [], 0
        while True:
            text, scanner.text = scanner.text, ""
            pieces.append(text)
            if length < _LONGEST_HEAD and (head := _NAME_FIRST.match(start := "".join(pieces))):  # noqa: SIM102
                if head.end() < _LONGEST_HEAD and (name := loads(head[1])) in self._tools:
                    self._begin(name)
                    scanner.text = start[head.end() :]
                    return None
            length += len(text)
            if (end := object_end.find(text)) is not None:
                pieces[-1], scanner.text = text[:end], text[end:]
                break
            if scanner.ended:
                break
            yield
        # Keys in another order, or no arguments: the call is known only once it is whole.
        candidate = "".join(pieces)
        return "" if self._whole_call(loads(candidate), syntax) else candidate

    def _whole_call(self, call: Any, syntax: CallSyntax) -> bool:
        if not isinstance(call, dict) or not isinstance(name := call.get(syntax.declared.name_key), str):
            return False
        keys = (syntax.declared.arguments_key, "arguments", "parameters")
        arguments = next((call[key] for key in keys if key in call), None) or {}
        if isinstance(arguments, str):
            arguments = loads(arguments)
        if name not in self._tools or not isinstance(arguments, dict):
            return False
        self._begin(name)
        self._write(json.dumps(arguments, default=lambda _: None))
        return True

    def _rest_of_json(self, syntax: CallSyntax) -> Step[bool]:
        scanner = self._scanner
        if not (yield from read_json(scanner, self._write, ObjectEnd(or_tag=not syntax.bare))):
            return False
        if (yield from scanner.take(_MORE_KEYS)):
            return (yield from read_json(scanner, lambda _: None, ObjectEnd(depth=1)))
        closed = yield from scanner.take(_BRACE)
        while syntax.tail_words and (yield from scanner.take(_BRACE)):
            pass
        return closed is not None

    def _begin(self, name: str) -> None:
        self._held = [] if self.hold else None
        self.count += 1
        (self._add if self._held is None else self._held.append)(Call(self.count - 1, name, ""))

    def _write(self, text: str) -> None:
        if text:
            (self._add if self._held is None else self._held.append)(Call(self.count - 1, None, text))

    def _end(self, *, dropped: bool) -> None:
        for part in () if dropped else self._held or ():
            self._add(part)
        self._held = None
        if dropped:
            self._scanner.text = ""
