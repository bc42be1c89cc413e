"""Tools as clients describe them, and calls as a format writes them."""

import json
from collections.abc import Mapping, Sequence
from typing import Any
from urllib.parse import unquote

from serve_app.config.formats import CallPattern
from serve_app.core.errors import InvalidRequest
from serve_app.gateway.text.parsers.patterns import PLACEHOLDER

_JSON_TYPES = {str: "string", bool: "boolean", int: "number", float: "number", list: "array", dict: "object"}
_MOST_SUBSCHEMAS = 256  # a '$ref' may lead back to itself


def function_of(tool: Any) -> Mapping[str, Any]:
    """The checked `function` of a tool in OpenAI's form."""
    function = tool.get("function") if isinstance(tool, Mapping) else None
    if (
        not isinstance(function, Mapping)
        or tool.get("type", "function") != "function"
        or not isinstance(function.get("name"), str)
        or not function["name"]
        or not isinstance(function.get("parameters") or {}, Mapping)
    ):
        raise InvalidRequest(
            'A tool must look like {"type": "function", "function": {"name": "...", "parameters": {...}}}.',
            "tools",
        )
    return function


def referred(schema: Mapping[str, Any], root: Mapping[str, Any]) -> Any:
    """What a schema's `$ref` points to within the root, or None."""
    start, *steps = unquote(str(schema.get("$ref"))).split("/")
    node: Any = root if start == "#" else None
    for step in steps:
        if isinstance(node, list):
            node = {str(at): child for at, child in enumerate(node)}
        node = node.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(node, Mapping) else None
    return node


def alternatives(schema: Any, root: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """The schema, and those that it refers to or combines."""
    found = [schema] if isinstance(schema, Mapping) else []
    for node in found:
        lists = (node[key] for key in ("anyOf", "oneOf", "allOf") if isinstance(node.get(key), list))
        children = (referred(node, root), *(child for listed in lists for child in listed))
        if len(found) < _MOST_SUBSCHEMAS:
            found += (child for child in children if isinstance(child, Mapping))
    return found


def properties_of(schema: Mapping[str, Any], root: Mapping[str, Any]) -> dict[str, Any]:
    listed = (node.get("properties") for node in reversed(alternatives(schema, root)))
    return {key: value for one in listed if isinstance(one, Mapping) for key, value in one.items()}


def types_of(schema: Any, root: Mapping[str, Any]) -> set[str]:
    """The JSON types that a schema names. Empty if it names none."""
    types: set[str] = set()
    for node in alternatives(schema, root):
        stated = node.get("type")
        types.update(
            one for one in (stated if isinstance(stated, list) else [stated]) if isinstance(one, str)
        )
        values = [node["const"]] if "const" in node else node.get("enum")
        types.update(map(json_type, values if isinstance(values, list) and stated is None else ()))
    return types


def json_type(value: Any) -> str:
    return _JSON_TYPES.get(type(value), "null")


def fill(pattern: str, **values: Any) -> str:
    return PLACEHOLDER.sub(lambda found: str(values.get(found[0][1:-1], "")), pattern)


def write_calls(form: CallPattern, calls: Sequence[tuple[str, Any]]) -> str:
    """Calls, each a name and its arguments, as the model would write them."""
    written = (
        fill(
            form.call,
            name=name,
            index=index,
            number=index + 1,
            json=_json({form.name_key: name, form.arguments_key: arguments}),
            arguments=_arguments(form, arguments),
        )
        for index, (name, arguments) in enumerate(calls)
    )
    return form.open + form.separator.join(written) + form.close


def describe(form: CallPattern, tools: Sequence[Mapping[str, Any]]) -> str:
    """What a model is told whose template has no place for tools."""
    listing = "\n".join(_json(function_of(tool)) for tool in tools)
    example = write_calls(form, [("FUNCTION", {"PARAMETER": "VALUE"})])
    return f"You can call these functions:\n{listing}\n\nTo call one, reply in this form:\n{example}"


def quoted(value: Any, quote: str) -> str:
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{key}:{quoted(item, quote)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(quoted(item, quote) for item in value) + "]"
    return quote + value + quote if isinstance(value, str) else _json(value)


def _arguments(form: CallPattern, arguments: Any) -> str:
    if form.arguments == "json" or not isinstance(arguments, Mapping):
        return _json(arguments)
    if form.arguments == "quoted":
        return quoted(arguments, form.quote)
    if form.arguments == "python":
        return ", ".join(f"{key}={_json(value)}" for key, value in arguments.items())
    return "".join(
        fill(
            form.argument,
            key=key,
            value=value if isinstance(value, str) else _json(value),
            type=json_type(value),
            is_string=_json(isinstance(value, str)),
        )
        for key, value in arguments.items()
    )


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
