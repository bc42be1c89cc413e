"""The grammar of a call's arguments, in each way that a format can write them.

JSON is llguidance's own. The other ways take from a schema its keys, types, choices and strings, and give
every other value to llguidance as JSON. What is left, the final check of the call sees to.
"""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from serve_app.config.formats import CallPattern
from serve_app.core.errors import InvalidRequest
from serve_app.gateway.text.constraints.grammar import rust_regex
from serve_app.gateway.text.constraints.lark import ANY_TEXT, Lark, literal
from serve_app.gateway.text.parsers.tools import (
    alternatives,
    fill,
    json_type,
    properties_of,
    quoted,
    referred,
    types_of,
)

Schema = Mapping[str, Any]

_ALL_TYPES = ("string", "number", "boolean", "null", "array", "object")
_KEY = "/[A-Za-z0-9_][A-Za-z0-9_.-]{0,127}/"
_PYTHON_WORDS = {"boolean": ['"True"', '"False"'], "null": ['"None"']}
_DATE = r"[0-9]{4}-((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-9])|(0[13-9]|1[0-2])-30|(0[13578]|1[02])-31)"
_TIME = r"([01][0-9]|2[0-3]):[0-5][0-9]:[0-5][0-9](\.[0-9]{1,9})?(Z|[+-]([01][0-9]|2[0-3]):[0-5][0-9])"
_HOST = r"[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?(\.[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?)*"
_BYTE = r"(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": r"P([0-9]+[YMWD])+(T([0-9]+[HMS])+)?|PT([0-9]+[HMS])+",
    "email": rf"[A-Za-z0-9_%+-]+(\.[A-Za-z0-9_%+-]+)*@{_HOST}",
    "hostname": _HOST,
    "ipv4": rf"{_BYTE}(\.{_BYTE}){{3}}",
    "ipv6": r"H(:H){7}|(H(:H){0,3})?::(H(:H){0,2})?".replace("H", "[0-9a-fA-F]{1,4}"),
    "uuid": "H{8}-H{4}-H{4}-H{4}-H{12}".replace("H", "[0-9a-fA-F]"),
    "uri": r"[A-Za-z][A-Za-z0-9+.-]*:([A-Za-z0-9._~:\/?#@!$&'()*+,;=-]|%[0-9a-fA-F]{2})*",
}


class ArgumentRules:
    """The rules for one tool, whose schema has been through `prepare_schema`."""

    def __init__(self, lark: Lark, form: CallPattern, root: Schema) -> None:
        self._lark, self._form, self._root = lark, form, root
        self._quoted: dict[str, str] = {}

    def write(self) -> str:
        if self._form.arguments == "json":
            return self._lark.rule(f"%json {json.dumps(self._root, ensure_ascii=False)}")
        if self._form.arguments == "quoted":
            return self._object(self._root)
        if self._form.arguments == "python":
            return self._members(self._root, '", "', self._keyword)
        return self._members(self._root, "", self._tagged)

    def _members(self, schema: Schema, separator: str, member: Any) -> str:
        nodes = alternatives(schema, self._root)
        properties = properties_of(schema, self._root)
        chooses = any("anyOf" in node or "oneOf" in node for node in nodes)
        required = [key for node in (nodes[:1] if chooses else nodes) for key in node.get("required", ())]
        more = next((node["additionalProperties"] for node in nodes if "additionalProperties" in node), None)
        keys = [key for key in dict.fromkeys((*properties, *required)) if properties.get(key) is not False]
        if self._form.arguments == "quoted":
            keys.sort(key=str.lower)  # as Gemma's template writes them
        items = [(member(literal(key), properties.get(key, more)), key in required) for key in keys]
        is_open = not properties if more is None else more is not False
        return self._lark.listed(items, separator, member(_KEY, more) if is_open else None)

    def _keyword(self, key: str, schema: Any) -> str:
        free = not any("enum" in node or "const" in node for node in alternatives(schema, self._root))
        words = [
            word for kind in sorted(types_of(schema, self._root)) for word in _PYTHON_WORDS.get(kind, ())
        ]
        return f'{key} "=" {self._lark.either([self._json(schema), *(words if free else ())])}'

    def _tagged(self, key: str, schema: Any) -> str:
        lark = self._lark
        before_key, _, rest = self._form.argument.partition("{key}")
        before_value, _, after = rest.partition("{value}")
        closer, options = after.rstrip(), []
        for kind, leaf in self._leaves(schema):
            stated = fill(
                before_value, type=kind.replace("integer", "number"), is_string=json.dumps(kind == "string")
            )
            if kind != "string":
                value = f"{self._json(leaf)} {lark.text(closer)}"
            elif (body := _string(leaf)) == ANY_TEXT:
                value = lark.until(closer.lstrip())
            else:
                value = lark.until(closer, body)
            options.append(f"{lark.text(stated)} {value}")
        return f"{lark.text(before_key)} {key} {lark.either(options)} {lark.text(after[len(closer) :])}"

    def _object(self, schema: Schema) -> str:
        members = self._members(schema, '","', lambda key, value: f'{key} ":" {self._quoted_value(value)}')
        return f'"{{" {members} "}}"'

    def _quoted_value(self, schema: Any) -> str:
        lark, quote = self._lark, self._form.quote
        if (seen := json.dumps(schema)) in self._quoted:
            return self._quoted[seen]
        name = self._quoted[seen] = lark.reserve()
        options = []
        for kind, leaf in self._leaves(schema):
            if kind == "string":
                options.append(f"{lark.text(quote)} {lark.until(quote, _string(leaf))}")
            elif kind not in ("array", "object"):
                options.append(self._json(leaf))
            elif "enum" in leaf:
                options += (lark.text(quoted(value, quote)) for value in leaf["enum"])
            else:
                options.append(self._object(leaf) if kind == "object" else self._array(leaf))
        return lark.define(name, " | ".join(options))

    def _array(self, schema: Schema) -> str:
        least, most = schema.get("minItems", 0), schema.get("maxItems")
        if first := schema.get("prefixItems"):
            return '"[" ' + ' "," '.join(map(self._quoted_value, first[:most])) + ' "]"'
        if most == 0:
            return '"[" "]"'
        item = self._quoted_value(schema.get("items"))
        more = "" if most == 1 else f'("," {item}){{{max(least - 1, 0)},{"" if most is None else most - 1}}}'
        return f'"[" ({item} {more}){"" if least else "?"} "]"'

    def _leaves(self, schema: Any, depth: int = 0) -> list[tuple[str, Schema]]:
        """The schema as a choice among schemas of one type each."""
        node = dict(schema) if isinstance(schema, Mapping) and depth < 16 else {}
        if isinstance(target := referred(node, self._root), Mapping):
            del node["$ref"]
            return self._leaves({**target, **node}, depth + 1)
        if parts := node.pop("allOf", None):
            merged = {
                key: value for part in parts if isinstance(part, Mapping) for key, value in part.items()
            }
            return self._leaves({**merged, **node}, depth + 1)
        if options := node.pop("anyOf", None) or node.pop("oneOf", None):
            each = (
                {**node, **option} if option is not True else node
                for option in options
                if option is not False
            )
            return [leaf for option in each for leaf in self._leaves(option, depth + 1)]
        if values := [node.pop("const")] if "const" in node else node.get("enum"):
            kinds = dict.fromkeys(map(json_type, values))
            return [
                (kind, {**node, "enum": [one for one in values if json_type(one) == kind]}) for kind in kinds
            ]
        stated = node.get("type", _ALL_TYPES)
        return [(kind, {**node, "type": kind}) for kind in ([stated] if isinstance(stated, str) else stated)]

    def _json(self, schema: Any) -> str:
        whole = {**(schema if isinstance(schema, Mapping) else {}), "x-guidance": self._root["x-guidance"]}
        if '"$ref": "#' in json.dumps(whole):
            root = {key: value for key, value in self._root.items() if key not in ("$id", "$schema")}
            whole["$defs"] = {"root": root}
        text = json.dumps(whole, ensure_ascii=False).replace('"$ref": "#', '"$ref": "#/$defs/root')
        return self._lark.rule(f"%json {text}")


def _string(schema: Schema) -> str:
    """A terminal for the string's own characters, with no quotes or escapes."""
    if "enum" in schema:
        return f"({' | '.join(map(literal, schema['enum']))})"
    limits = [f"/{_FORMATS[name]}/"] if (name := schema.get("format")) in _FORMATS else []
    if "minLength" in schema or "maxLength" in schema:
        limits.append(f"/(?s:.){{{int(schema.get('minLength', 0))},{schema.get('maxLength', '')}}}/")
    if found := re.fullmatch(
        r"(\^?)((?:\\.|\[(?:\\.|[^\]\\])*\]|[^\\\[^$])+)(\$?)", schema.get("pattern", "")
    ):
        before, after = ("" if anchor else "(?s:.)*" for anchor in (found[1], found[3]))
        with suppress(InvalidRequest):
            limits.append(f"/{before}({rust_regex(found[2])}){after}/")
    return " & ".join(limits) or ANY_TEXT
