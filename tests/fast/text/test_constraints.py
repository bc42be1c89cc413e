import asyncio
import json
import socket
import subprocess
import sys
from dataclasses import replace

import pytest

from serve_app.core.errors import InvalidRequest
from serve_app.core.prompt import Choice, JsonSchema, Regex
from serve_app.gateway.text.constraints import checker
from serve_app.gateway.text.constraints.compiler import Constraints
from serve_app.gateway.text.model import simulated_model_text

TOKENIZER = simulated_model_text().tokenizer
LIMITS = {"max_bytes": 256 * 1024, "timeout_s": 2}
PERSON = {"type": "object", "properties": {"age": {"type": "integer"}}, "required": ["age"]}
ITSELF = {"$ref": "#"}


def linked(next_schema):
    return JsonSchema({"type": "object", "properties": {"next": next_schema}, "required": ["next"]})


@pytest.mark.parametrize(
    ("constraint", "allowed", "forbidden"),
    [
        (JsonSchema({"type": "integer", "maximum": 20000000000}), ["20000000000"], ["20000000001", ""]),
        (JsonSchema(json.dumps(PERSON)), ['{"age": 1}', '{"age":1}'], ['{"age":  1}', '{\n"age":1}', "{}"]),
        (JsonSchema(PERSON), [], ['{"age": 1, "invented": 2}']),
        (JsonSchema({**PERSON, "additionalProperties": True}), ['{"age": 1, "more": 2}'], []),
        (JsonSchema({"allOf": [PERSON, {"required": ["b"]}]}), ['{"age": 1, "b": 2}'], ['{"age": 1}']),
        (JsonSchema({"type": "object"}), ['{"a": [1, {}]}'], ["[]"]),
        (JsonSchema({"type": "array", "uniqueItems": False}), ["[1, 1]"], []),
        (JsonSchema(True), ["null", '"é"'], ["nul"]),
        (linked({"anyOf": [ITSELF, {"type": "null"}]}), ['{"next": {"next": null}}'], ['{"next": {}}']),
        (JsonSchema({"minProperties": 2, "type": "object"}), ['{"a":1,"b":2}'], ['{"a":1,"a":2}']),
        (JsonSchema({"type": "number", "multipleOf": 0.1}), ["0.3"], ["0.35"]),
        (JsonSchema({"type": "string", "pattern": r"^\p{L}$"}), ['"é"'], ['"1"']),
        (Regex("(a|aa)*b|a*"), ["a" * 90], []),
        (Regex("a++a|b"), ["b"], ["aa"]),
        (Regex("[a-z]+"), ["abc"], ["", "aB"]),
        (Regex(r"^(\|.*)$"), ["|a"], ["a"]),
        (Regex("^(|.*)$"), ["", "a"], ["\n"]),
        (Regex(r"\d/[\w-]+\S\Z"), ["1/é-!"], ["٣/a!", "1/a\u0301!", "1/a\x1c"]),
        (Regex(r"[^\d\s]\d"), ["a1"], ["٣1", "\x1c1", "a٣"]),
        (Regex("a/ | /b\n\\\\"), ["a/ ", " /b\n\\"], ["a"]),
        (Choice(["a", "ab", 'x"\\\n\x7f.🦩', ""]), ["a", "ab", 'x"\\\n\x7f.🦩', ""], ["b"]),
    ],
)
async def test_a_grammar_allows_only_what_its_constraint_does(constraint, allowed, forbidden):
    constraints = Constraints(TOKENIZER)
    grammar = await constraints.compile(constraint, **LIMITS)

    passed = [text for text in allowed + forbidden if await constraints.satisfied(grammar, text.encode())]
    assert passed == allowed


@pytest.mark.parametrize(
    ("constraint", "cause"),
    [
        (JsonSchema(""), "not valid JSON"),
        (JsonSchema("[]"), "must be a JSON object"),
        (JsonSchema({"maximum": float("nan")}), "not valid JSON"),
        (JsonSchema('{"const": "\\ud83d"}'), "not valid Unicode"),
        (JsonSchema(False), "Nothing satisfies"),
        (JsonSchema(ITSELF), "Nothing satisfies"),
        (linked(ITSELF), "Nothing satisfies"),
        (linked({"type": "array", "items": ITSELF, "minItems": 1}), "Nothing satisfies"),
        (linked({"$ref": "#/properties/next"}), "Nothing satisfies"),
        (
            JsonSchema(
                {"$ref": "#/$defs/a~1b", "$defs": {"a/b": {"allOf": [{"$ref": "#/$defs/a~1b/allOf/0"}]}}}
            ),
            "Nothing satisfies",
        ),
        (JsonSchema({"enum": [1, {"id": 1234567890123456789}]}), "'enum' holds an integer beyond"),
        (JsonSchema({"type": "integer", "minimum": 3, "maximum": 1}), "Unsatisfiable"),
        (JsonSchema({"$dynamicRef": "#a", "x-guidance": {"lenient": True}}), "dynamicRef"),
        (JsonSchema({"$ref": "#/$defs/missing"}), "missing"),
        (Regex("[[:alpha:]]+"), "dialects differ"),
        (Regex("a{1, 2}"), "dialects differ"),
        (Regex("(a"), "unclosed group"),
        (Regex("a\\"), "backslash"),
        (Regex(r"(a)\1"), "backreferences"),
        (Regex(r"[^\s\S]"), "Nothing satisfies"),
        (Regex("a\ud83d"), "not valid Unicode"),
        (Regex("a" * 300_000), "300000 bytes.*262144"),
        (Choice([]), "at least one"),
    ],
)
async def test_what_cannot_be_enforced_is_refused_with_the_cause(constraint, cause):
    with pytest.raises(InvalidRequest, match=cause):
        await Constraints(TOKENIZER).compile(constraint, **LIMITS)


@pytest.mark.parametrize(
    ("bounds", "allowed", "forbidden"),
    [
        ({"exclusiveMinimum": 0, "maximum": 0.5}, ["0.001", "0.5"], ["0", "0.0"]),
        ({"minimum": 1, "exclusiveMinimum": True, "maximum": 1.5}, ["1.25"], ["1"]),
        ({"minimum": -0.25, "exclusiveMaximum": 0}, ["-0.1"], ["0", "-0"]),
        ({"type": "integer", "maximum": 2**63 - 1}, [str(2**62)], [str(2**63)]),
        ({"type": "integer", "minimum": 2**54 + 1}, [str(2**55)], [str(2**54)]),
    ],
    ids=str,
)
async def test_the_engine_is_held_within_a_numbers_bounds(bounds, allowed, forbidden):
    constraints = Constraints(TOKENIZER)
    grammar = await constraints.compile(JsonSchema({"type": "number", **bounds}), **LIMITS)
    alone = replace(grammar, original=None)

    assert [
        text for text in allowed + forbidden if await constraints.satisfied(alone, text.encode())
    ] == allowed


async def test_no_depth_of_nesting_is_an_unexpected_error():
    constraints = Constraints(TOKENIZER)
    for depth in range(sys.getrecursionlimit() - 30, sys.getrecursionlimit()):
        with pytest.raises(InvalidRequest):
            await constraints.compile(JsonSchema(f'{{"default": {"[" * depth}{"]" * depth}}}'), **LIMITS)


@pytest.mark.parametrize("extra", [{}, {"$id": "urn:mine"}])
async def test_a_remote_reference_is_not_fetched(extra):
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        schema = {"$ref": f"http://127.0.0.1:{server.getsockname()[1]}/schema.json", **extra}
        with pytest.raises(InvalidRequest, match=r"outside the schema|external resources"):
            await Constraints(TOKENIZER).compile(JsonSchema(schema), **LIMITS)
        with pytest.raises(BlockingIOError):
            server.accept()


@pytest.mark.parametrize(
    "constraint",
    [
        JsonSchema({"type": "array", "minItems": 10**9}),
        JsonSchema(
            {
                "$ref": "#/$defs/0",
                "$defs": {f"{n}": {"$ref": f"#/$defs/{n + 1}"} for n in range(5000)} | {"5000": {}},
            }
        ),
    ],
    ids=["gigabytes", "stack overflow"],
)
async def test_a_constraint_that_would_kill_its_process_harms_no_other(constraint):
    constraints = Constraints(TOKENIZER)
    refusal, beside = await asyncio.gather(
        constraints.compile(constraint, max_bytes=2**18, timeout_s=0.1),
        constraints.compile(Regex("a"), **LIMITS),
        return_exceptions=True,
    )

    assert isinstance(refusal, InvalidRequest)
    assert "too complex" in str(refusal)
    assert await constraints.satisfied(beside, b"a")


async def test_a_grammar_is_compiled_once():
    constraints = Constraints(TOKENIZER)
    first = await constraints.compile(JsonSchema(PERSON), **LIMITS)

    assert await constraints.compile(JsonSchema(dict(PERSON)), **LIMITS) is first
    assert await constraints.compile(JsonSchema(PERSON, whitespace=""), **LIMITS) != first


async def test_only_requests_with_one_salt_share_a_schemas_validator(monkeypatch, tmp_path):
    """The real child runs, and notes each validator that it builds."""
    notes, script = tmp_path / "built", checker.__file__.replace("checker.py", "checker_main.py")
    watched = (
        "import jsonschema.validators as v, runpy\n"
        f"def create(*a, real=v.create, **k):\n"
        f"    open({str(notes)!r}, 'ab', 0).write(b'.'); return real(*a, **k)\n"
        f"v.create = create; runpy.run_path({script!r}, run_name='__main__')"
    )
    start = subprocess.Popen
    checker._end_idle()
    monkeypatch.setattr(
        subprocess, "Popen", lambda _, **pipes: start([sys.executable, "-c", watched], **pipes)
    )
    monkeypatch.setattr(checker, "_RETIRE_AFTER_S", 60)
    constraints = Constraints(TOKENIZER)
    for salt in "aaba":
        grammar = await constraints.compile(JsonSchema(PERSON), **LIMITS, salt=salt)
        assert await constraints.satisfied(grammar, b'{"age": 1}')
    checker._end_idle()

    assert notes.read_text() == ".."
