"""What the gateway makes of a JSON Schema, with no engine."""

import json

from serve_app.gateway.text.constraints.checker import find_problem, violates
from serve_app.gateway.text.constraints.schema import final_check, prepare_schema


def grammar_problem(schema, reply=None, strict=False):
    grammar = json.dumps({"grammars": [{"json_schema": prepare_schema(schema, strict=strict)}]})
    return find_problem(("grammar", grammar), reply, 2)


def _written(value):
    return json.dumps(value, ensure_ascii=False).encode()


def grammar_allows(schema, value, strict=False):
    return grammar_problem(schema, _written(value), strict) == ""


def ends_in_stop(schema, value):
    return grammar_allows(schema, value) and not violates([(final_check(schema), _written(value))])
