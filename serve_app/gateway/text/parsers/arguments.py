"""A call's arguments, passed on as JSON while they arrive. Each reader says whether they were whole."""

import ast
import html
import json
import re
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from json.encoder import encode_basestring
from typing import Any

from serve_app.gateway.text.parsers.patterns import CallSyntax
from serve_app.gateway.text.parsers.scanner import Scanner, Step
from serve_app.gateway.text.parsers.tools import properties_of, types_of

Emit = Callable[[str], None]

_STRUCTURE = re.compile(r'[{}<"\\]')
_TYPES = {dict: "object", list: "array", bool: "boolean", int: "integer", float: "number", type(None): "null"}
_LONGEST_PYTHON_LITERAL = 20_000  # Python's parser holds the event loop, and can overflow its stack


class ObjectEnd:
    """Finds where a JSON object ends, reading each piece once. With `or_tag`, a tag ends it too."""

    def __init__(self, *, or_tag: bool = False, depth: int = 0) -> None:
        self._or_tag = or_tag
        self._depth = depth
        self._in_string = False
        self._escaped_at = -1

    def find(self, text: str) -> int | None:
        for found in _STRUCTURE.finditer(text):
            char = found[0]
            if found.start() == self._escaped_at:
                continue
            if char == '"':
                self._in_string = not self._in_string
            elif self._in_string:
                if char == "\\":
                    self._escaped_at = found.end()
            elif char == "<":
                if self._or_tag:
                    return found.start()
            elif char != "\\":
                self._depth += 1 if char == "{" else -1
                if self._depth == 0:
                    return found.end()
        self._escaped_at -= len(text)
        return None


def read_json(scanner: Scanner, emit: Emit, object_end: ObjectEnd) -> Step[bool]:
    while True:
        text = scanner.text
        end = object_end.find(text)
        scanner.text = "" if end is None else text[end:]
        emit(text[:end])
        if end is not None or scanner.ended:
            return end is not None
        yield


def read_tags(scanner: Scanner, emit: Emit, syntax: CallSyntax, parameters: Mapping[str, Any]) -> Step[bool]:
    properties = properties_of(parameters, parameters)
    unseen, before = set(properties), "{"
    while (found := (yield from scanner.take(syntax.next_argument))) and found[0].meaning == "argument":
        key, stated = found[1]["key"].strip(), found[1].groupdict().get("type")
        if key not in properties and html.unescape(key) in properties:
            key = html.unescape(key)
        unseen.discard(key)
        emit(f"{before}{encode_basestring(key)}: ")
        before = ", "
        if stated is None:
            types = types_of(properties.get(key, parameters.get("additionalProperties")), parameters)
        else:
            types = {"string"} if stated in ("string", "true") else set()
        yield from scanner.take(syntax.padding)
        value = _Value(emit, types)
        if not (yield from scanner.until(syntax.value_ends, value.add, unseen)):
            return False
        value.close()
    if found or (scanner.ended and not scanner.cut and not scanner.text.strip()):
        emit("{}" if before == "{" else "}")
        return True
    return False


def escaped(text: str) -> str:
    return encode_basestring(text)[1:-1]


def loads(text: str) -> Any:
    """The value of strict JSON, or `...` if it is none."""
    try:
        return json.loads(text, parse_constant=lambda _: ...)
    except (ValueError, RecursionError):
        return ...


class _Value:
    """Text between tags, whose type only the schema tells. A string streams, and the rest wait."""

    def __init__(self, emit: Emit, types: set[str]) -> None:
        self._emit, self._types = emit, types
        self._held: list[str] | None = []

    def add(self, text: str) -> None:
        if self._held is None:
            self._emit(escaped(text))
            return
        self._held.append(text)
        if self._types in ({"string"}, {"string", "null"}) and len(text := "".join(self._held)) > len("null"):
            self._held = None
            self._emit(f'"{escaped(text)}')

    def close(self) -> None:
        self._emit('"' if self._held is None else self._typed("".join(self._held)))

    def _typed(self, text: str) -> str:
        types = self._types | ({"integer"} if "number" in self._types else set())
        if (value := loads(text)) is ... and "string" not in types:
            value = _python_value(text)
        kind = _TYPES.get(type(value))
        padded_string = types == {"string", "null"} and text != "null"
        if kind and not padded_string and (kind in types or "string" not in types):
            with suppress(TypeError, ValueError, RecursionError):
                written = json.dumps(value, ensure_ascii=False, allow_nan=False)
                return written.encode(errors="backslashreplace").decode()
        return "null" if text == "None" and "null" in types else encode_basestring(text)


def _python_value(text: str) -> Any:
    """Some chat templates, and so their models, write values as Python prints them."""
    if len(text) > _LONGEST_PYTHON_LITERAL or not text.lstrip().startswith(
        ("{", "[", "True", "False", "None")
    ):
        return ...
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return ast.literal_eval(text.strip())
    return ...
