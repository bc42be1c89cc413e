"""`response_format`, and vLLM's `structured_outputs`."""

import re
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, Json

from serve_app.core.errors import InvalidRequest
from serve_app.core.prompt import Choice, Constraint, Ebnf, JsonSchema, Regex, Tagged
from serve_app.gateway.api.http.fields import FIRST_ERROR, Body, Schema, Strings

_ANY_OBJECT = {"type": "object"}
_SPACE = r"(?: |\t|\n|\r|\\[ tnr]|\\x20)"
_WHITESPACE_PATTERN = re.compile(rf"(?:(?:{_SPACE}|\\s|\[(?:{_SPACE}|\\s)+\])(?:[?*+]|\{{\d+(?:,\d*)?\}})?)*")


class NamedSchema(Body):
    json_schema: Schema = Field(alias="schema")
    name: str = ""
    description: str = ""
    strict: bool = True
    """The schema is enforced either way."""


class Structure(Body):
    begin: str = Field(min_length=1)
    json_schema: Schema = Field(True, alias="schema")
    end: str


class StructuralTag(Body):
    """Free text, in which a trigger must go on as one of the structures."""

    unsupported: ClassVar[dict[str, str]] = {"format": "Give 'structures' and 'triggers'."}

    type: str = "structural_tag"
    structures: Annotated[list[Structure], FIRST_ERROR] = Field(default_factory=list)
    triggers: Strings = Field(default_factory=list)

    def tagged(self) -> Tagged:
        if not self.structures:
            raise InvalidRequest("A structural tag needs 'structures' and 'triggers'.", "structural_tag")
        return Tagged([each.model_dump(by_alias=True) for each in self.structures], self.triggers)


class ResponseFormat(StructuralTag):
    """`structures` and `triggers` go with the type `structural_tag`."""

    type: Literal["text", "json_object", "json_schema", "structural_tag"]
    json_schema: NamedSchema | None = None

    def constraint(self) -> Constraint | None:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise InvalidRequest(
                "'response_format.json_schema' must be given when the type is 'json_schema', and only then.",
                "response_format.json_schema",
            )
        if self.type == "structural_tag":
            return self.tagged()
        if self.structures or self.triggers:
            raise InvalidRequest(
                "'structures' and 'triggers' need the type 'structural_tag'.", "response_format"
            )
        if self.json_schema is not None:
            return JsonSchema(self.json_schema.json_schema)
        return JsonSchema(_ANY_OBJECT) if self.type == "json_object" else None


class StructuredOutputs(Body):
    """Give exactly one of the first six."""

    hints: ClassVar[frozenset[str]] = frozenset({"disable_fallback", "disable_additional_properties"})

    json_schema: Schema | None = Field(None, alias="json")
    regex: str | None = None
    choice: Strings | None = None
    json_object: bool = False
    grammar: str | None = None
    """In Lark or GBNF."""
    structural_tag: Json[StructuralTag] | None = None
    disable_any_whitespace: bool = False
    whitespace_pattern: str | None = Field(None, max_length=100)
    """A regex for the white space after each comma and colon of JSON."""

    def constraint(self) -> Constraint:
        space = "" if self.disable_any_whitespace else self.whitespace_pattern
        if space and not _WHITESPACE_PATTERN.fullmatch(space):
            raise InvalidRequest(
                "'whitespace_pattern' may hold only white space, classes of it and counts, "
                "such as '[ \\n]{0,2}'.",
                "structured_outputs",
            )
        space = space and space.replace("[\\s]", "\\s").replace("\\s", "[ \\t\\n\\r]")  # JSON allows no other
        kinds: list[tuple[Any, Any]] = [
            (self.json_schema, lambda schema: JsonSchema(schema, space)),
            (_ANY_OBJECT if self.json_object else None, lambda schema: JsonSchema(schema, space)),
            (self.regex, Regex),
            (self.choice, Choice),
            (self.grammar, Ebnf),
            (self.structural_tag, StructuralTag.tagged),
        ]
        given: list[Constraint] = [make(value) for value, make in kinds if value is not None]
        if len(given) != 1:
            raise InvalidRequest(
                "'structured_outputs' needs exactly one of 'json', 'regex', 'choice', 'json_object', "
                f"'grammar' and 'structural_tag', and has {len(given)}.",
                "structured_outputs",
            )
        return given[0]


def sole_constraint(
    by_format: Constraint | None, format_field: str, outputs: StructuredOutputs | None
) -> Constraint | None:
    if outputs is None:
        return by_format
    if by_format is not None:
        raise InvalidRequest(
            f"'{format_field}' and 'structured_outputs' both constrain the reply. Keep one.",
            "structured_outputs",
        )
    return outputs.constraint()
