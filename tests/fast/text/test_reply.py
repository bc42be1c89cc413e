import json
import random

import pytest

from serve_app.config.formats import families
from serve_app.gateway.text.parsers.parts import Call, Content, Reasoning, joined
from serve_app.gateway.text.parsers.reply import Reading, ReplyParser
from serve_app.gateway.text.parsers.tools import write_calls

PARIS = '{"city": "Pa}ris \\" {", "at": {"path": "c:\\\\"}}'
HERMES = f'<tool_call>\n{{"name": "weather", "arguments": {PARIS}}}\n</tool_call>'
LLAMA = f'{{"name": "weather", "parameters": {PARIS}}}'
TOOLS = {"weather": {}, "clock": {}}
CALL = Call(0, "weather", PARIS)


def new_parser(form="hermes", reasoning="think", tools=TOOLS, **options):
    formats = {"tool_format": families().tools[form], "reasoning_format": families().reasoning[reasoning]}
    return ReplyParser(Reading(tools=tools, **formats, **options))


def parse(text, form="hermes", *, cut=False, hold=False, **options):
    """The merged parts, which must be the same for every size of piece."""
    results = []
    for size in (1, 2, 3, 7, len(text) + 1):
        parser = new_parser(form, **options)
        if hold:
            parser.hold_calls()
        parts = [part for at in range(0, len(text), size) for part in parser.feed(text[at : at + size])]
        results.append(joined(parts + parser.finish(cut=cut)))
    assert all(result == results[0] for result in results)
    return results[0]


@pytest.mark.parametrize(
    ("form", "text", "parts"),
    [
        ("hermes", HERMES, [CALL]),
        ("hermes", f"Let me see.\n{HERMES}\n", [Content("Let me see."), CALL]),
        ("hermes", f"{HERMES}\n{HERMES}", [CALL, Call(1, "weather", PARIS)]),
        ("hermes", f"{HERMES} Done;", [CALL, Content(" Done;")]),
        ("hermes", HERMES.removesuffix("</tool_call>"), [CALL]),
        ("hermes", '<tool_call>{"name": "clock"}</tool_call>', [Call(0, "clock", "{}")]),
        (
            "hermes",
            '<tool_call>{"arguments": {"a": "é"}, "name": "clock"}',
            [Call(0, "clock", '{"a": "\\u00e9"}')],
        ),
        (
            "hermes",
            '<tool_call>{"name": "clock", "arguments": "{\\"a\\": 1}"}',
            [Call(0, "clock", '{"a": 1}')],
        ),
        ("hermes", '<tool_call>{"name": "clock", "arguments": {"a": ', [Call(0, "clock", '{"a": ')]),
        (
            "hermes",
            '<tool_call>{"name": "clock", "arguments": {}, "id": "}"}</tool_call>',
            [Call(0, "clock", "{}")],
        ),
        (
            "hermes",
            '<tool_call>{"name": "clock", "arguments": {}\n</tool_call>.',
            [Call(0, "clock", "{}"), Content(".")],
        ),
        (
            "hermes",
            '<tool_call>{"name": "clock", "arguments": {"a": "<"</tool_call>Bye',
            [Call(0, "clock", '{"a": "<"'), Content("Bye")],
        ),
        ("llama3", LLAMA, [CALL]),
        ("llama3", f"<|python_tag|>{LLAMA}; {LLAMA}\n", [CALL, Call(1, "weather", PARIS)]),
    ],
)
def test_calls_are_found(form, text, parts):
    assert parse(text, form) == parts


@pytest.mark.parametrize("form", ["hermes", "llama3"])
@pytest.mark.parametrize(
    "text",
    [
        " a < b, <tool and \n",
        "Write <tool_call> before a call.",
        "It ends in <tool_ca",
        HERMES.replace("weather", "unknown"),
        LLAMA.replace("weather", "unknown"),
        '<tool_call>\n{"name": "wea',
        '{"answer": 42} and more',
        '{"name": ["weather"]}',
        f"For example {LLAMA}",
        "<think>not split unless asked</think>",
    ],
)
def test_what_is_no_call_stays_content(form, text):
    assert parse(text, form) == [Content(text)]


def test_arguments_stream_before_the_call_ends():
    parser = new_parser()

    assert parser.feed('<tool_call>\n{"name": "weather", "arguments": {"ci') == [
        Call(0, "weather", ""),
        Call(0, None, '{"ci'),
    ]


def test_without_tools_nothing_is_held_back():
    assert new_parser(tools={}).feed(" <tool_") == [Content(" <tool_")]


@pytest.mark.parametrize(
    ("text", "thinking", "parts"),
    [
        ("<think>\nHm, a < b.\n</think>\n\nYes. ", False, [Reasoning("Hm, a < b."), Content("Yes. ")]),
        ("<think>\n\n</think>\n\nYes.", False, [Content("Yes.")]),
        ("Hm.</think>Yes.", True, [Reasoning("Hm."), Content("Yes.")]),
        ("<think>Cut short </thi", False, [Reasoning("Cut short </thi")]),
        (" Use <think> tags.", False, [Content(" Use <think> tags.")]),
        ("<thi", False, [Content("<thi")]),
        (f"<think>{HERMES}</think>{HERMES}", False, [Reasoning(HERMES), CALL]),
    ],
)
def test_reasoning_is_split_from_the_answer(text, thinking, parts):
    assert parse(text, split=True, place="reasoning" if thinking else "start") == parts


def arguments_of(text, form, properties=None):
    (call,) = parse(text, form, tools={"f": {"properties": properties or {}}})
    return json.loads(call.arguments)


@pytest.mark.parametrize(
    ("written", "schema", "value"),
    [
        ("0042", {"type": "string"}, "0042"),
        ("42", {"type": ["integer", "string"]}, 42),
        ("42", {"anyOf": [{"type": "string"}, {"type": "null"}]}, "42"),
        ("null", {"anyOf": [{"type": "string"}, {"type": "null"}]}, None),
        ("True", {"type": "boolean"}, True),
        ("{'a': None}", {"type": "object"}, {"a": None}),
        ("[NaN]", {"type": "array"}, "[NaN]"),
        ("many", {"type": "integer"}, "many"),
        ('\n say "</parameter>" \n', {"type": "string"}, '\n say "</parameter>" \n'),
        ("[1]", {"$ref": "#"}, [1]),
    ],
)
def test_a_value_between_tags_gets_its_type_from_the_schema(written, schema, value):
    text = f"<tool_call>\n<function=f>\n<parameter=a>\n{written}\n</parameter>\n</function>\n</tool_call>"

    assert arguments_of(text, "qwen3_coder", {"a": schema}) == {"a": value}


def test_pythons_literals_become_json():
    text = r"""[f(a='it\'s \u00e9\x21\d', b=(1., -2e3, None,), c={'k': [True], 1: ""}, d='''x'y''')]"""

    assert arguments_of(text, "pythonic") == {
        "a": "it's é!\\d",
        "b": [1.0, -2000.0, None],
        "c": {"k": [True], "1": ""},
        "d": "x'y",
    }


@pytest.mark.parametrize("name", families().tools)
def test_no_damage_to_a_reply_makes_it_depend_on_its_pieces(name):
    chance = random.Random(name)
    text = write_calls(
        families().tools[name], [("weather", {"a": "x y", "b": [1, {"c": None}]}), ("clock", {})]
    )
    for _ in range(4):
        start, end = sorted(chance.sample(range(len(text)), 2))
        parse(text[:start] + text[end:], name, cut=chance.random() < 0.5, hold=chance.random() < 0.5)


@pytest.mark.parametrize("ref", ["#/$defs/post%20code/anyOf/0", "#/$defs/post%20code"])
def test_an_argument_has_the_type_that_any_json_pointer_leads_to(ref):
    schema = {"properties": {"code": {"$ref": ref}}, "$defs": {"post code": {"anyOf": [{"type": "string"}]}}}
    text = write_calls(families().tools["qwen3_coder"], [("weather", {"code": "75001"})])

    assert parse(text, "qwen3_coder", tools={"weather": schema}) == [Call(0, "weather", '{"code": "75001"}')]
