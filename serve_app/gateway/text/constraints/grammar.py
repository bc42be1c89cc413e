"""Constraints as llguidance grammars."""

import json
import re

from llguidance import LLMatcher, regex_to_lark

from serve_app.core.errors import InvalidRequest
from serve_app.core.prompt import Choice, Constraint, Ebnf, JsonSchema, Regex, Tagged
from serve_app.gateway.text.constraints.lark import literal
from serve_app.gateway.text.constraints.notations import lark_of, spaced_schema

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


def kind_of(constraint: Constraint) -> str:
    """The constraint's name in messages."""
    return {
        JsonSchema: "schema",
        Regex: "regex",
        Choice: "choice",
        Ebnf: "grammar",
        Tagged: "structural_tag",
    }[type(constraint)]


def write_grammar(constraint: Constraint) -> str:
    match constraint:
        case JsonSchema():
            return json.dumps({"grammars": [{"json_schema": spaced_schema(constraint)}]}, ensure_ascii=False)
        case Regex(pattern):
            return LLMatcher.grammar_from_lark(f"start: /{rust_regex(pattern)}/")
        case Choice(options):
            if isinstance(options, str) or not options or not all(isinstance(one, str) for one in options):
                raise InvalidRequest("'choice' must be a list of at least one string.", "choice")
            return LLMatcher.grammar_from_lark(f"start: OPTION\nOPTION: {' | '.join(map(literal, options))}")
        case Ebnf() | Tagged():
            return LLMatcher.grammar_from_lark(lark_of(constraint))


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
