"""Grammars that a client writes itself, and JSON with the client's own white space."""

import json
from typing import Any

from llguidance import StructTag
from llguidance.gbnf_to_lark import any_to_lark

from serve_app.core.errors import InvalidRequest
from serve_app.core.prompt import Ebnf, JsonSchema, Tagged
from serve_app.gateway.text.constraints.schema import prepare_schema


def spaced_schema(constraint: JsonSchema) -> dict[str, Any]:
    schema = prepare_schema(constraint.schema)
    if (space := constraint.whitespace) is not None:
        # llguidance's own pattern would repeat without limit, whatever bound the client gave it.
        separators = {"item_separator": f",({space})", "key_separator": f":({space})"}
        schema["x-guidance"] |= separators if space else {"item_separator": ",", "key_separator": ":"}
    return schema


def lark_of(constraint: Ebnf | Tagged) -> str:
    if isinstance(constraint, Tagged):
        return StructTag.to_grammar(
            [_tag(each, constraint) for each in constraint.structures], assume_special=False
        )
    try:
        return any_to_lark(constraint.text)
    except Exception as error:  # the converter raises nothing narrower
        raise InvalidRequest(
            f"The grammar is neither Lark with a 'start' nor GBNF with a 'root': {str(error)[:200]}",
            "grammar",
        ) from None


def _tag(structure: dict[str, Any], constraint: Tagged) -> StructTag:
    begin = structure["begin"]
    if (
        trigger := next((each for each in constraint.triggers if each and begin.startswith(each)), None)
    ) is None:
        raise InvalidRequest(
            "Each 'begin' of a structural tag must start with one of its 'triggers'.", "structural_tag"
        )
    schema = json.dumps(prepare_schema(structure["schema"], strict=True))
    return StructTag(trigger=trigger, begin=begin, grammar=schema, end=structure["end"])
