"""The OpenAPI document. Routes read their own bodies, so they name their types here."""

from functools import cache
from typing import Any

import msgspec
from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi
from pydantic import TypeAdapter

from serve_app.gateway.api.http.errors import PlainError
from serve_app.gateway.api.http.gate import is_public


@cache
def describe(
    body: Any = None,
    reply: Any = None,
    *,
    stream: tuple[str, str] | None = None,
    error: Any = PlainError,
) -> dict[str, Any]:
    """A route's `openapi_extra`.

    `body` is a `Body` or a union of them, and `reply` a msgspec type or a tuple of them. `stream` is a media
    type and what its frames hold. `error` is the failures' JSON type, or None if they come as a frame.
    """
    frames = {stream[0]: {"schema": {"description": stream[1]}}} if stream else {}
    failure = {
        "description": "A refusal or a failure. Statuses 429 and 503 carry Retry-After.",
        "content": _reply(error) if error else frames,
    }
    success = {"content": (_reply(reply) if reply else {}) | frames}
    operation: dict[str, Any] = {"responses": {"200": success, "default": failure}}
    if body is not None:
        schema = TypeAdapter(body).json_schema()
        for part in (schema, *schema.get("$defs", {}).values()):
            _allow_nulls(part)
        operation["requestBody"] = {"required": True, "content": _json(schema)}
    return operation


def build_document(app: FastAPI) -> dict[str, Any]:
    document = get_openapi(title=app.title, version=app.version, summary=app.summary, routes=app.routes)
    schemes = {"key": {"type": "http", "scheme": "bearer", "description": "Needed while API keys are on."}}
    document.setdefault("components", {})["securitySchemes"] = schemes
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            operation["security"] = [] if is_public(method.upper(), path) else [{"key": []}, {}]
    return document


def _allow_nulls(schema: dict[str, Any]) -> None:
    for name, field in schema.get("properties", {}).items():
        field.pop("title", None)
        if name not in schema.get("required", ()) and {"type": "null"} not in field.get("anyOf", ()):
            notes = {key: field.pop(key) for key in ("description", "default") if key in field}
            schema["properties"][name] = {"anyOf": [*field.get("anyOf", [field]), {"type": "null"}], **notes}


def _reply(kinds: Any) -> dict[str, Any]:
    schemas, definitions = msgspec.json.schema_components(kinds if isinstance(kinds, tuple) else [kinds])
    return _json({**(schemas[0] if len(schemas) == 1 else {"anyOf": list(schemas)}), "$defs": definitions})


def _json(schema: dict[str, Any]) -> dict[str, Any]:
    definitions = schema.pop("$defs", {})

    def inlined(node: Any) -> Any:
        if isinstance(node, list):
            return [inlined(item) for item in node]
        if not isinstance(node, dict):
            return node
        target = definitions[node["$ref"].rpartition("/")[2]] if "$ref" in node else {}
        return {key: inlined(value) for key, value in (target | node).items() if key != "$ref"}

    return {"application/json": {"schema": inlined(schema)}}
