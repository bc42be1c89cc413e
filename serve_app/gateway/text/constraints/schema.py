"""JSON Schemas, made ready for llguidance."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from serve_app.core.errors import InvalidRequest
from serve_app.gateway.text.constraints.checker import Rule
from serve_app.gateway.text.constraints.rewrites import Schema, fit_to_grammar, unflag_bounds
from serve_app.gateway.text.parsers.tools import referred

Given = Mapping[str, Any] | bool | str

# llguidance repeats its white-space pattern without limit, and a small model can fill its context
# with it. So the only white space is one optional space after each separator.
_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
# The keywords whose value is a schema or a list of them, and those whose value has one under each name.
_HOLD_SCHEMAS = (
    *("items", "prefixItems", "additionalItems", "contains", "unevaluatedItems"),
    *("additionalProperties", "propertyNames", "unevaluatedProperties"),
    *("allOf", "anyOf", "oneOf", "not", "if", "then", "else"),
)
_HOLD_SCHEMAS_BY_NAME = (
    *("properties", "patternProperties", "dependencies", "dependentSchemas"),
    *("$defs", "definitions"),
)
_OPENS_OBJECT = {"additionalProperties", "patternProperties", "minProperties", "unevaluatedProperties"}
_MERGES = {"allOf", "oneOf", "if", "dependencies", "dependentRequired", "dependentSchemas"}


def prepare_schema(given: Given, *, strict: bool = False) -> Schema:
    """The schema for the grammar. What it allows beyond the given one, `final_check` catches.

    With `strict`, it must allow nothing more, or it is refused.
    """
    schema, deferred = _fitted(given)
    if strict and (beyond := next((each for each in deferred if not each.endswith("/oneOf")), None)):
        raise InvalidRequest(
            f"'{beyond[:300]}' cannot be enforced while the model writes. Remove it, or turn 'strict' off.",
            "schema",
        )
    # A client's own options could switch off the refusal of keywords that cannot be enforced.
    # Without `coerce_one_of`, llguidance takes a `oneOf` only if its options cannot overlap.
    return {**schema, "x-guidance": {**_OPTIONS, "coerce_one_of": not strict}}


def final_check(given: Given) -> Rule:
    """What a finished value is held against."""
    _, deferred = _fitted(given)
    return "whole_schema" if deferred else "schema", json.dumps(_read(given))


def _read(given: Given) -> Schema:
    try:
        schema = json.loads(given if isinstance(given, str) else json.dumps(given))
    except (ValueError, RecursionError) as error:
        raise InvalidRequest(f"The schema is not valid JSON: {error}.", "schema") from None
    if schema is False:
        raise InvalidRequest("Nothing satisfies the schema 'false'.", "schema")
    if not isinstance(schema := {} if schema is True else schema, dict):
        raise InvalidRequest("A schema must be a JSON object.", "schema")
    for _, node in _subschemas(schema):
        if isinstance(ref := node.get("$ref"), str) and not ref.startswith("#") and "$id" not in schema:
            raise InvalidRequest(
                "A '$ref' points outside the schema, and nothing is fetched. Put its target in '$defs'.",
                "schema",
            )
        unflag_bounds(node)
    return schema


def _fitted(given: Given) -> tuple[Schema, list[str]]:
    """The schema in llguidance's keywords, and the path of each keyword that it no longer holds."""
    schema = _read(given)
    deferred: list[str] = []
    if not any(_combines(node) for _, node in _subschemas(schema)):
        for node in [node for _, node in _subschemas(schema) if _lists_its_properties(node)]:
            # Left open, a model goes on inventing keys after those that were asked for.
            node["additionalProperties"] = False
    for path, node in _subschemas(schema):
        deferred += (f"{path}/{key}" for key in (*fit_to_grammar(node), *node.keys() & {"oneOf"}))
    if not _can_end(schema, [node for _, node in _subschemas(schema)]):
        raise InvalidRequest("Nothing satisfies the schema: a '$ref' requires itself without end.", "schema")
    return schema, deferred


def _subschemas(root: Schema) -> Iterator[tuple[str, Schema]]:
    """Each with its path. A node may be changed when it is given: its children are read afterwards."""
    pending: list[tuple[str, Any]] = [("#", root)]
    seen: dict[int, Schema] = {}  # a rewrite may use one node twice
    while pending:
        path, node = pending.pop()
        if isinstance(node, list):
            pending += ((f"{path}/{position}", child) for position, child in enumerate(node))
        elif isinstance(node, dict) and id(node) not in seen:
            seen[id(node)] = node
            yield path[-300:], node
            pending += ((f"{path[-300:]}/{key}", node[key]) for key in _HOLD_SCHEMAS if key in node)
            for key in _HOLD_SCHEMAS_BY_NAME:
                if isinstance(node.get(key), dict):
                    pending += ((f"{path[-300:]}/{key}/{name}", child) for name, child in node[key].items())


def _can_end(root: Schema, nodes: list[Schema]) -> bool:
    """Whether some finite value gets past every `$ref`. llguidance would nest until `max_tokens`."""
    # A node ends once enough of the nodes that it needs do: all of them, or one of its alternatives.
    waiting: dict[int, list[list[Any]]] = {}
    unmet = dict.fromkeys(map(id, nodes), 0)
    for node in nodes:
        for options in _needs(node, root):
            if all(id(option) in unmet for option in options):
                unmet[id(node)] += 1
                need = [id(node)]
                for option in options:
                    waiting.setdefault(id(option), []).append(need)
    ended = [node_id for node_id, count in unmet.items() if count == 0]
    for node_id in ended:
        for need in filter(None, waiting.get(node_id, ())):
            unmet[parent := need.pop()] -= 1
            if unmet[parent] == 0:
                ended.append(parent)
    return unmet[id(root)] == 0


def _needs(node: Schema, root: Schema) -> Iterator[list[Any]]:
    """Lists of subschemas. A value of `node` holds a value of one from each list."""
    if "$ref" in node:
        yield [referred(node, root)]
    for key in ("anyOf", "oneOf", "allOf"):
        if isinstance(options := node.get(key), list) and options:
            yield from ([option] for option in options) if key == "allOf" else [options]
    properties, required = node.get("properties"), node.get("required")
    if node.get("type") == "object" and isinstance(properties, dict) and isinstance(required, list):
        yield from ([properties.get(name)] for name in required if isinstance(name, str))
    if node.get("type") == "array" and node.get("minItems") and "prefixItems" not in node:
        yield [node.get("items")]


def _combines(node: Schema) -> bool:
    """Whether an object's keys may be listed in several places, so that closing one would be wrong."""
    describes_object = not node.keys().isdisjoint({"properties", "required", *_OPENS_OBJECT})
    return not _MERGES.isdisjoint(node) or (describes_object and ("anyOf" in node or "$ref" in node))


def _lists_its_properties(node: Schema) -> bool:
    properties, required = node.get("properties"), node.get("required", [])
    return (
        isinstance(properties, dict)
        and bool(properties)
        and _OPENS_OBJECT.isdisjoint(node)
        and isinstance(required, list)
        and all(isinstance(name, str) and name in properties for name in required)
    )
