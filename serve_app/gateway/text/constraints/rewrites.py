"""Keywords that llguidance lacks or gets wrong: rewritten where possible, else left to the final check."""

import math
import re
from collections.abc import Iterator
from copy import deepcopy
from typing import Any

from serve_app.core.errors import InvalidRequest

Schema = dict[str, Any]

_BEYOND_GRAMMARS = (
    *("not", "if", "then", "else", "dependencies", "dependentRequired", "dependentSchemas", "propertyNames"),
    *("uniqueItems", "contains", "minContains", "maxContains", "unevaluatedProperties", "unevaluatedItems"),
)
_ANNOTATIONS = {"title", "description", "$comment", "default", "examples"}
_APPLICATORS = {"allOf", "anyOf", "oneOf", "$ref", "if", "dependencies", "dependentSchemas"}
_TYPES = ("null", "boolean", "object", "array", "number", "string")

_OWN_FORMATS = {"date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"}
_BASE64 = {"pattern": "^([A-Za-z0-9+/]{4})*([A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?$"}
_POINTER = "(/([^/~]|~[01])*)*"
_URI_CHARS = "A-Za-z0-9._~!$&'()*+,;=@/?-"
_REFERENCE = {"anyOf": [{"format": "uri"}, {"pattern": f"^[{_URI_CHARS}]*(#[{_URI_CHARS}]*)?$"}]}
# Each allows only values of its format, though not always all of them.
_OTHER_FORMATS: dict[str, Schema] = {
    "url": {"format": "uri"},
    "iri": {"format": "uri"},
    **dict.fromkeys(("uri-reference", "iri-reference"), _REFERENCE),
    **dict.fromkeys(("byte", "base64"), _BASE64),
    "idn-email": {"format": "email"},
    "idn-hostname": {"format": "hostname"},
    "uuid4": {"format": "uuid", "pattern": "^.{14}4.{4}[89abAB]"},
    "json-pointer": {"pattern": f"^{_POINTER}$"},
    "relative-json-pointer": {"pattern": f"^(0|[1-9][0-9]*)(#|{_POINTER})$"},
    "uri-template": {"pattern": f"^([:#{_URI_CHARS}]|\\{{[A-Za-z0-9_]+\\}})*$"},
}

_EXACT_UP_TO = 2**53
_SIDES = (("minimum", "exclusiveMinimum", 1), ("maximum", "exclusiveMaximum", -1))
_NUDGE = 1e-6  # of the range

_REGEX_PIECE = re.compile(r"\\.|\[(?:\\.|[^\]\\])*\]|\(\?<?[=!]|.", re.DOTALL)


def fit_to_grammar(node: Schema) -> list[str]:
    """Rewrite one subschema in place. Returns the keywords that the grammar will not hold in full."""
    _drop_idle(node)
    _rewrite_not(node)
    _rewrite_property_names(node)
    if "unevaluatedProperties" in node and _APPLICATORS.isdisjoint(node):
        node.setdefault("additionalProperties", node.pop("unevaluatedProperties"))
    deferred = [key for key in _BEYOND_GRAMMARS if key in node]
    for key in deferred:
        del node[key]
    _tighten_numbers(node)
    return [*deferred, *_rewrite_pattern(node), *_rewrite_format(node)]


def _keywords(schema: Any) -> Schema | None:
    """What a schema restricts. None for `false`, and for what is no schema."""
    if not isinstance(schema, dict):
        return {} if schema is True else None
    return {key: value for key, value in schema.items() if key not in _ANNOTATIONS}


def _also(node: Schema, restriction: Any) -> None:
    if isinstance(parts := node.setdefault("allOf", []), list):
        parts.append(restriction)


def _drop_idle(node: Schema) -> None:
    """Remove the keywords that restrict nothing."""
    idle = {
        "uniqueItems": not node.get("uniqueItems") or node.get("maxItems") in (0, 1),
        "not": node.get("not") is False,
        "propertyNames": _keywords(node.get("propertyNames")) in ({}, {"type": "string"}),
        "if": "then" not in node and "else" not in node,
        **dict.fromkeys(("then", "else"), "if" not in node),
        **dict.fromkeys(("minContains", "maxContains"), "contains" not in node),
        **{key: _keywords(node.get(key)) == {} for key in ("unevaluatedProperties", "unevaluatedItems")},
        **{key: node.get(key) == {} for key in ("dependencies", "dependentRequired", "dependentSchemas")},
    }
    for key in filter(idle.__getitem__, idle):
        node.pop(key, None)


def _rewrite_not(node: Schema) -> None:
    match _keywords(node.get("not")):
        case {**rest} if not rest:
            _also(node, False)
        case {"type": str(kind), **rest} if not rest and kind in _TYPES:
            _also(node, {"type": [other for other in _TYPES if other != kind]})
        case {"required": [str(name)], **rest} if not rest:
            _also(node, {"type": "object", "properties": {name: False}})
        case _:
            return
    del node["not"]


def _rewrite_property_names(node: Schema) -> None:
    names = _keywords(node.get("propertyNames"))
    if (
        not names
        or names.pop("type", "string") != "string"
        or node.keys() & {"properties", "patternProperties"}
    ):
        return
    values = node.get("additionalProperties", True)
    match names:
        case {"enum": list(keys), **rest} if not rest:
            node["properties"] = {key: values for key in keys if isinstance(key, str)}
        case {"pattern": str(pattern), **rest} if not rest and "(?" not in pattern:
            node["patternProperties"] = {pattern: values}
        case _:
            return
    node["additionalProperties"] = False
    del node["propertyNames"]


def _rewrite_format(node: Schema) -> Iterator[str]:
    """As JSON Schema defines, a format that nobody knows is an annotation."""
    if isinstance(name := node.get("format"), str) and name not in _OWN_FORMATS:
        del node["format"]
        if name in _OTHER_FORMATS:
            _also(node, deepcopy(_OTHER_FORMATS[name]))
        elif name == "regex":
            yield "format"


def _rewrite_pattern(node: Schema) -> Iterator[str]:
    """Without its look-arounds and word boundaries, a pattern allows all that it did, and more."""
    if not isinstance(pattern := node.get("pattern"), str):
        return
    pieces = iter(_REGEX_PIECE.findall(pattern))
    kept: list[str] = []
    leading: list[str] = []  # what the look-aheads right after ^ demand, as patterns
    exact = True
    for piece in pieces:
        if piece in ("(?=", "(?!", "(?<=", "(?<!"):
            body = list(_group(pieces))
            demand = _as_pattern(piece, body) if kept == ["^"] else None
            leading += [demand] if demand else []
            exact &= demand is not None
        elif piece in (r"\b", r"\B"):
            exact = False
        else:
            kept.append(piece)
    if (rest := "".join(kept)) == pattern:
        return
    try:
        re.compile(pattern)
    except (re.error, OverflowError) as error:
        raise InvalidRequest(f"A 'pattern' with look-around cannot be checked: {error}.", "schema") from None
    node["pattern"] = rest
    if _has_top_level_choice(kept):  # the look-aheads belong to its first branch alone
        leading, exact = [], False
    for demand in leading:
        _also(node, {"pattern": demand})
    if not exact:
        yield "pattern"


def _group(pieces: Iterator[str]) -> Iterator[str]:
    """Take the pieces up to the bracket that closes the open group."""
    depth = 0
    for piece in pieces:
        if (depth := depth + (piece[0] == "(") - (piece == ")")) < 0:
            return
        yield piece


def _has_top_level_choice(pieces: list[str]) -> bool:
    outer = iter(pieces)
    for piece in outer:
        if piece == "(":
            list(_group(outer))
        elif piece == "|":
            return True
    return False


def _as_pattern(kind: str, body: list[str]) -> str | None:
    if any(piece[:2] == "(?" or piece in (r"\b", r"\B") for piece in body):
        return None
    if kind == "(?=":
        return f"^({''.join(body)})"
    one_character = len(body) == 1 and re.fullmatch(r"\\[^A-Za-z0-9]|\w", body[0])
    return rf"^([^{body[0]}][\s\S]*)?$" if kind == "(?!" and one_character else None


def unflag_bounds(node: Schema) -> None:
    """Draft 4 writes an exclusive bound as a flag beside the inclusive one."""
    for inclusive, exclusive, _ in _SIDES:
        if isinstance(node.get(exclusive), bool) and node.pop(exclusive) and inclusive in node:
            node[exclusive] = node.pop(inclusive)


def _tighten_numbers(node: Schema) -> None:
    """Move bounds inwards where llguidance, which reads numbers as 64-bit floats, would overstep them."""
    for key in ("const", "enum"):
        _refuse_inexact(node.get(key), key)
    for inclusive, exclusive, inwards in _SIDES:
        for key in (inclusive, exclusive):
            if type(bound := node.get(key)) is int and _EXACT_UP_TO < abs(bound) < 2**1000:
                # Two steps: the first undoes the rounding to a float, the second that to its digits.
                far = inwards * math.inf
                node[key] = int(math.nextafter(math.nextafter(bound, far), far))
    low, high = (_tightest(node, *side) for side in _SIDES)
    if low is None or high is None or not 0 < high - low < 1:
        return
    # In a range narrower than 1, llguidance allows an exclusive bound that is a whole number.
    for (inclusive, exclusive, inwards), bound in zip(_SIDES, (low, high), strict=True):
        if node.get(exclusive) == bound == int(bound):
            node[inclusive] = bound + inwards * 10.0 ** math.floor(math.log10((high - low) * _NUDGE))


def _tightest(node: Schema, inclusive: str, exclusive: str, inwards: int) -> float | None:
    given = (node.get(key) for key in (inclusive, exclusive))
    bounds = [bound for bound in given if isinstance(bound, int | float) and abs(bound) <= _EXACT_UP_TO]
    return max(bounds, key=lambda bound: inwards * bound, default=None)


def _refuse_inexact(given: Any, key: str) -> None:
    pending = [given]
    while pending:
        if isinstance(value := pending.pop(), dict | list):
            pending += value.values() if isinstance(value, dict) else value
        elif isinstance(value, int) and abs(value) > _EXACT_UP_TO:
            raise InvalidRequest(
                f"'{key}' holds an integer beyond {_EXACT_UP_TO}, which cannot be enforced exactly. "
                "Make it a string.",
                "schema",
            )
