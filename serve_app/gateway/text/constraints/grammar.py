"""Constraints as llguidance grammars."""

import json
import re
from collections.abc import Sequence
from typing import Any

from llguidance import LLMatcher, StructTag, regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark

from serve_app.core.errors import InvalidRequest
from serve_app.core.prompt import Choice, Constraint, Ebnf, JsonSchema, Regex, Tagged
from serve_app.gateway.text.constraints.lark import literal
from serve_app.gateway.text.constraints.schema import prepare_schema

KINDS = {JsonSchema: "schema", Regex: "regex", Choice: "choice", Ebnf: "grammar", Tagged: "structural_tag"}
"""What error messages call each constraint."""

# Python's meaning of the escapes that Rust reads otherwise.
_ESCAPES = {
    r"\s": r"[\s\x1c-\x1f]",
    r"\w": r"[\p{L}\p{N}_]",
    r"\W": r"[^\p{L}\p{N}_]",
    r"\S": r"[^\s\x1c-\x1f]",
    r"\Z": r"\z",
    r"\<": "<",
    r"\>": ">",
}
# Python reads these as plain characters, and Rust does not.
_TWO_READINGS = re.compile(r"\[:\^?[a-z]{4,6}:\]|\{(?=[^{}\d]{0,9}\d)[\d,]{0,20} [\d, ]{0,20}\}")


def write_grammar(constraint: Constraint) -> str:
    match constraint:
        case JsonSchema():
            return json.dumps({"grammars": [{"json_schema": _spaced_schema(constraint)}]}, ensure_ascii=False)
        case Regex(pattern):
            return LLMatcher.grammar_from_lark(f"start: /{rust_regex(pattern)}/")
        case Choice(options):
            if isinstance(options, str) or not options or not all(isinstance(one, str) for one in options):
                raise InvalidRequest("'choice' must be a list of at least one string.", "choice")
            return LLMatcher.grammar_from_lark(f"start: OPTION\nOPTION: {' | '.join(map(literal, options))}")
        case Ebnf():
            return LLMatcher.grammar_from_lark(_converted(constraint.text))
        case Tagged():
            tags = [_tag(each, constraint.triggers) for each in constraint.structures]
            return LLMatcher.grammar_from_lark(StructTag.to_grammar(tags, assume_special=False))


def rust_regex(pattern: str) -> str:
    if (len(pattern) - len(pattern.rstrip("\\"))) % 2:
        raise InvalidRequest("The regex ends with a backslash that escapes nothing.", "regex")
    if found := _TWO_READINGS.search(re.sub(r"\\.", "_", pattern)):
        raise InvalidRequest(
            f"Regex dialects differ on '{found[0]}'. Write a class as [a-z] and a count as {{1,2}}.",
            "regex",
        )
    pieces, negated = re.split(r"(\\.|\[\^\]?|\])", pattern), False
    for index, piece in enumerate(pieces):
        negated = piece.startswith("[^") or (negated and piece != "]")
        # Whoever writes \d wants 0 to 9. Narrowing it in a negated class would widen the class.
        pieces[index] = "[0-9]" if piece == r"\d" and not negated else _ESCAPES.get(piece, piece)
    return regex_to_lark("".join(pieces), "")


def _spaced_schema(constraint: JsonSchema) -> dict[str, Any]:
    """With the white space that the client asked for."""
    schema = prepare_schema(constraint.schema)
    if (space := constraint.whitespace) is not None:
        # llguidance's own pattern would repeat without limit, whatever bound the client gave it.
        separators = {"item_separator": f",({space})", "key_separator": f":({space})"}
        schema["x-guidance"] |= separators if space else {"item_separator": ",", "key_separator": ":"}
    return schema


def _converted(text: str) -> str:
    try:
        return any_to_lark(text)
    except Exception as error:  # the converter raises nothing narrower
        raise InvalidRequest(
            f"The grammar is neither Lark with a 'start' nor GBNF with a 'root': {str(error)[:200]}",
            "grammar",
        ) from None


def _tag(structure: dict[str, Any], triggers: Sequence[str]) -> StructTag:
    begin = structure["begin"]
    if not (trigger := next((each for each in triggers if each and begin.startswith(each)), None)):
        raise InvalidRequest(
            "Each 'begin' of a structural tag must start with one of its 'triggers'.", "structural_tag"
        )
    schema = json.dumps(prepare_schema(structure["schema"], strict=True))
    return StructTag(trigger=trigger, begin=begin, grammar=schema, end=structure["end"])
