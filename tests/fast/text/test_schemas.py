"""Keywords that a grammar lacks are rewritten, or left to the final check. None is dropped."""

import datetime
import json
import pathlib
import uuid
from decimal import Decimal
from typing import Annotated, Literal

import pydantic
import pytest

from serve_app.core.errors import InvalidRequest
from serve_app.gateway.text.constraints.schema import prepare_schema
from tests.support.schemas import ends_in_stop, grammar_allows, grammar_problem

TEXT = {"type": "string"}
MAP = {"type": "object", "additionalProperties": TEXT}
PAIR = {"type": "object", "properties": {"a": TEXT, "b": TEXT}}
DRAFT_4 = {"$schema": "http://json-schema.org/draft-04/schema#"}


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        ({**MAP, "propertyNames": TEXT}, {"a": "x"}, {"a": 1}),
        ({**MAP, "propertyNames": {"enum": ["a", "b"]}}, {"b": "x"}, {"c": "x"}),
        ({**MAP, "propertyNames": {"type": "string", "pattern": "^k"}}, {"key": "x"}, {"a": "x"}),
        ({"anyOf": [{"not": {}}, TEXT]}, "x", 1),
        ({"not": {"type": "null"}}, 1, None),
        ({**PAIR, "not": {"required": ["a"]}}, {"b": "x"}, {"a": "x"}),
        ({**PAIR, "unevaluatedProperties": False}, {"a": "x"}, {"c": "x"}),
        ({**TEXT, "pattern": r"^(?!\.)[a-z.]+@[a-z]+$"}, "a.b@c", ".a@c"),
        ({**TEXT, "pattern": r"^(?=.*\d)(?=.*[a-z]).{3,}$"}, "a1b", "abc"),
        ({**TEXT, "format": "byte"}, "aGk=", "aGk"),
        ({**TEXT, "format": "uri-reference"}, "../a#b", "a b"),
        ({**TEXT, "format": "json-pointer"}, "/a~1b", "a"),
        ({**TEXT, "format": "relative-json-pointer"}, "1/a", "/a"),
        ({**TEXT, "format": "uri-template"}, "/a/{b}", "/a/{"),
        ({**TEXT, "format": "colour"}, "anything", 1),
    ],
    ids=str,
)
def test_a_keyword_with_an_equivalent_is_held_by_the_grammar(schema, valid, invalid):
    assert grammar_allows(schema, valid, strict=True)
    assert not grammar_allows(schema, invalid, strict=True)
    assert ends_in_stop(schema, valid)


@pytest.mark.parametrize(
    ("schema", "valid", "invalid", "keyword"),
    [
        ({"type": "array", "uniqueItems": True}, [1, 2], [1, 1], "uniqueItems"),
        ({"type": "array", "contains": TEXT}, [1, "a"], [1], "contains"),
        ({**TEXT, "not": {"const": "a"}}, "b", "a", "not"),
        ({**PAIR, "dependencies": {"a": ["b"]}}, {"a": "", "b": ""}, {"a": ""}, "dependencies"),
        ({**PAIR, "dependentRequired": {"a": ["c"]}}, {"a": "", "c": 1}, {"a": ""}, "dependentRequired"),
        ({**PAIR, "if": {"required": ["a"]}, "then": {"required": ["b"]}}, {}, {"a": ""}, "if"),
        ({**MAP, "propertyNames": {"maxLength": 1}}, {"a": ""}, {"ab": ""}, "propertyNames"),
        ({**TEXT, "pattern": r"^(?!.*\.\.)[a-z.]+$"}, "a.b", "a..b", "pattern"),
        ({**TEXT, "pattern": r"^(?!a)[ab]$|^ac$"}, "ac", "a", "pattern"),
        ({**TEXT, "pattern": r"\bcat"}, "a cat", "scat", "pattern"),
        ({**TEXT, "format": "regex"}, "a+", "(", "format"),
    ],
    ids=str,
)
def test_the_final_check_holds_the_rest_and_strict_refuses_it_by_path(schema, valid, invalid, keyword):
    for draft in ({}, DRAFT_4):
        outer = {**draft, "type": "object", "properties": {"v": schema}}
        assert ends_in_stop(outer, {"v": valid})
        assert not ends_in_stop(outer, {"v": invalid})
    with pytest.raises(InvalidRequest, match=f"#/properties/v/{keyword}"):
        prepare_schema(outer, strict=True)


def test_a_value_that_matches_two_options_of_a_one_of_never_ends_in_stop():
    schema = {"oneOf": [{"type": "integer"}, {"type": "number"}, {**TEXT, "pattern": r"^\p{L}$"}]}

    assert ends_in_stop(schema, 1.5) and not ends_in_stop(schema, 1)
    assert "oneOf" in grammar_problem(schema, strict=True)


def test_a_check_that_cannot_judge_does_not_pass_what_the_grammar_left_to_it():
    assert not ends_in_stop({**TEXT, "not": {"$ref": "#/$defs/missing"}}, "a")


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]
    kittens: list["Cat"] = pydantic.Field([], description="Its young.")


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]


class Order(pydantic.BaseModel):
    pet: Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]
    tags: set[str]
    size: tuple[int, str]
    counts: dict[Literal["a", "b"], int]
    price: Decimal
    day: datetime.date
    id: pydantic.UUID4
    file: pathlib.Path
    secret: pydantic.SecretStr
    blob: bytes
    site: pydantic.AnyUrl | None = None


def test_a_schema_as_pydantic_writes_it_is_accepted():
    value = {"pet": {"kind": "cat", "kittens": []}, "tags": ["a"], "size": [1, "m"], "counts": {"b": 2}}
    value |= {"price": "1.50", "day": "2026-01-31", "id": str(uuid.UUID(int=7, version=4)), "file": "a/b"}
    value |= {"secret": "s", "blob": "b", "site": "https://example.com/a"}

    assert Order.model_validate_json(json.dumps(value))
    assert ends_in_stop(Order.model_json_schema(), value)
    assert not ends_in_stop(Order.model_json_schema(), value | {"tags": ["a", "a"]})
