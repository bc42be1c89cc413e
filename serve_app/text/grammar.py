"""Constraints as llguidance grammars."""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any

from llguidance import LLMatcher, regex_to_lark

from serve_app.core.errors import InvalidRequest
from serve_app.core.prompt import Choice, Constraint, JsonSchema, Regex, ToolCall
from serve_app.text.schema import prepare_schema
from serve_app.text.tools import ToolFormat, function_of

MAX_PARALLEL_CALLS = 16

# Where Rust's meaning of an escape would allow text that Python's `re` rejects.
_ESCAPES = {
    r"\d": "[0-9]",
    r"\w": r"[\p{L}\p{N}_]",
    r"\W": r"[^\p{L}\p{N}_]",
    r"\S": r"[^\s\x1c-\x1f]",
    r"\Z": r"\z",
    r"\<": "<",
    r"\>": ">",
}


def kind_of(constraint: Constraint) -> str:
    """The constraint's name in messages."""
    return {JsonSchema: "schema", Regex: "regex", Choice: "choice", ToolCall: "tools"}[type(constraint)]


def write_grammar(constraint: Constraint, form: ToolFormat, special_id: Callable[[str], int | None]) -> str:
    """`special_id` gives the id of a tag that is one special token, which no text in a grammar matches."""
    match constraint:
        case JsonSchema(schema):
            return json.dumps({"grammars": [{"json_schema": prepare_schema(schema)}]}, ensure_ascii=False)
        case Regex(pattern):
            pattern = re.sub(r"\\.", lambda escape: _ESCAPES.get(escape[0], escape[0]), pattern)
            return LLMatcher.grammar_from_lark(f"start: /{regex_to_lark(pattern, '')}/")
        case Choice(options):
            if isinstance(options, str) or not options or not all(isinstance(one, str) for one in options):
                raise InvalidRequest("'choice' must be a list of at least one string.", "choice")
            return LLMatcher.grammar_from_lark(f"start: OPTION\nOPTION: {' | '.join(map(_literal, options))}")
        case ToolCall():
            return LLMatcher.grammar_from_lark(_tool_calls(constraint, form, special_id))


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def _tool_calls(constraint: ToolCall, form: ToolFormat, special_id: Callable[[str], int | None]) -> str:
    if not constraint.tools:
        raise InvalidRequest("A tool call is required, but 'tools' is empty.", "tools")

    def tag(text: str) -> str:
        token_id = special_id(text)
        return _literal(text) if token_id is None else f"<[{token_id}]>"

    bodies = " | ".join(f"body_{index}" for index in range(len(constraint.tools)))
    rules = [
        f'start: call ("\\n" call){{0,{MAX_PARALLEL_CALLS - 1}}}' if constraint.parallel else "start: call",
        f'call: {tag(form.open_tag)} "\\n" ({bodies}) "\\n" {tag(form.close_tag)}'
        if form.open_tag
        else f"call: {bodies}",
    ]
    for index, function in enumerate(map(function_of, constraint.tools)):
        head = f'{{"name": {_literal(function["name"])}, "{form.arguments_key}": '
        rules.append(f'body_{index}: {_literal(head)} arguments_{index} "}}"')
        rules.append(f"arguments_{index}: %json {json.dumps(_arguments(function), ensure_ascii=False)}")
    return "\n".join(rules)


def _arguments(function: Mapping[str, Any]) -> dict[str, Any]:
    schema = {"type": "object", **(function.get("parameters") or {})}
    if schema["type"] != "object":
        raise InvalidRequest("The 'parameters' of a tool must have the type 'object'.", "tools")
    if not any(value for key, value in schema.items() if key not in ("type", "title", "description")):
        schema["additionalProperties"] = False  # a function that takes no arguments
    return prepare_schema(schema)
