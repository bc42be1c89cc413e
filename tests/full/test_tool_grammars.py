"""What a family's grammar allows, its parser reads back as a valid call."""

import json
import random

import jsonschema
import pytest
import tokenizers
from llguidance import LLMatcher, LLTokenizer

from serve_app.config.formats import families
from serve_app.core.prompt import JsonSchema
from serve_app.gateway.text.constraints.shape import ReplyShape, write_shape
from serve_app.gateway.text.parsers.parts import Call, Content, Reasoning, joined
from serve_app.gateway.text.parsers.reply import Reading, ReplyParser
from serve_app.gateway.text.parsers.tools import write_calls
from tests.support.families import END, tags_in, write_model

TOOLS, REASONING = families().tools, families().reasoning
FRAMES = {"harmony": "harmony", "muse_glimmer": "muse_glimmer", "inkling": "inkling", "kimi_k3": "kimi_k3"}
TRIP = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "maxLength": 8},
        "code": {"type": "string", "pattern": "^[0-9]{2}$"},
        "day": {"anyOf": [{"type": "string", "format": "date"}, {"type": "null"}]},
        "nights": {"type": "integer", "minimum": 1, "maximum": 9},
        "party": {"type": "array", "items": {"$ref": "#/$defs/person"}, "maxItems": 2},
        "unit": {"enum": ["c", "f", 0]},
    },
    "required": ["code", "nights"],
    "$defs": {"person": {"type": "object", "properties": {"vip": {"type": "boolean"}}, "required": ["vip"]}},
}
NOTE = {"type": "object", "properties": {"text": {"type": "string"}}}
FUNCTIONS = [{"name": "trip", "parameters": TRIP}, {"name": "trip_note", "parameters": NOTE}, {"name": "now"}]
GOOD = {"city": "Zürich", "code": "07", "day": None, "nights": 2, "party": [{"vip": True}], "unit": "c"}
BAD = [{"nights": 2}, {**GOOD, "nights": 10}, {**GOOD, "code": "7"}, {**GOOD, "party": [{}]}]
ANSWER = JsonSchema({"type": "object", "properties": {"name": {"type": "integer"}}, "required": ["name"]})


class Subject:
    def __init__(self, folder, name, *, special):
        self.form, self.reasoning = TOOLS[name], REASONING[FRAMES.get(name, "think")]
        texts = [*self.form.model_dump(exclude={"sign"}).values(), *self.reasoning.model_dump().values()]
        tags = tags_in(" ".join(text for text in texts if isinstance(text, str))) if special else []
        write_model(folder, tags)
        backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        self.vocabulary = LLTokenizer(backend.to_str(), eos_token=backend.token_to_id(END))
        self.backend, self.special_ids = backend, {tag: backend.token_to_id(tag) for tag in tags}

    def matcher(self, **shape):
        held = [function["name"] for function in FUNCTIONS]
        formats = {"tool_format": self.form, "reasoning_format": self.reasoning}
        grammar = write_shape(
            ReplyShape(**formats, functions=FUNCTIONS, held=held, **shape), self.special_ids, ()
        )
        matcher = LLMatcher(self.vocabulary, grammar, log_level=0)
        assert not matcher.is_error(), matcher.get_error()
        return matcher

    def allows(self, matcher, text):
        matcher = matcher.deep_copy()
        return matcher.consume_tokens(self.backend.encode(text).ids) and matcher.is_accepting()

    def reply(self, *calls, thought=None, text=None):
        form, header = self.reasoning, self.reasoning.header
        blocks = [f"{header}{form.open}{thought}{form.close}"] if thought else []
        if text:
            blocks.append(header + form.answer_open + text + (form.answer_close if calls else ""))
        return "".join([*blocks, write_calls(self.form, calls) if calls else ""]).removeprefix(header)

    def read(self, text):
        tools = {function["name"]: function.get("parameters", {}) for function in FUNCTIONS}
        formats = {"tool_format": self.form, "reasoning_format": self.reasoning}
        parser = ReplyParser(Reading(**formats, tools=tools, split=True))
        return joined(parser.feed(text) + parser.finish())


@pytest.fixture(
    scope="module", params=[(name, special) for name in TOOLS for special in (True, False)], ids=str
)
def subject(request, tmp_path_factory):
    return Subject(tmp_path_factory.mktemp("model"), request.param[0], special=request.param[1])


def test_a_forced_call_follows_the_reasoning_and_its_schema(subject):
    matcher = subject.matcher(required=True)
    calls = [("trip", GOOD), ("trip_note", {"text": "a < b\n"}), ("now", {})][
        : 3 if subject.form.parallel else 1
    ]
    text = subject.reply(*calls, thought="Hm")
    thought, *read = subject.read(text)

    assert subject.allows(matcher, text)
    assert (thought, [(call.name, json.loads(call.arguments)) for call in read]) == (Reasoning("Hm"), calls)
    assert not subject.allows(matcher, subject.reply(text="No."))
    assert not any(subject.allows(matcher, subject.reply(("trip", arguments))) for arguments in BAD)


def test_a_strict_tool_leaves_the_model_free_until_it_begins_a_call(subject):
    matcher = subject.matcher()

    assert subject.allows(matcher, subject.reply(thought="Hm", text='{"a": [1]} or <b>'))
    assert subject.allows(matcher, subject.reply(("trip", GOOD)))
    assert not any(subject.allows(matcher, subject.reply(("trip", arguments))) for arguments in BAD)


def test_with_a_response_format_a_reply_is_a_call_or_such_an_answer(subject):
    matcher = subject.matcher(answer=ANSWER)
    answer = subject.reply(thought="Hm", text='{"name": 1}')

    assert subject.allows(matcher, answer) and subject.allows(matcher, subject.reply(("now", {})))
    assert subject.read(answer) == [Reasoning("Hm"), Content('{"name": 1}')]
    assert not subject.allows(matcher, subject.reply(text="Hello"))


@pytest.mark.parametrize(
    "name", ["hermes", "qwen3_coder", "glm47", "deepseek_v4", "kimi_k3", "gemma4", "pythonic"]
)
def test_whatever_a_forced_call_lets_a_model_write_is_a_valid_call(tmp_path, name):
    subject, chance = Subject(tmp_path, name, special=True), random.Random(0)
    start, end = subject.matcher(required=True, parallel=False), subject.backend.token_to_id(END)
    closers = {*subject.special_ids.values(), *subject.backend.encode('"}])<\n').ids}
    schemas = {function["name"]: function.get("parameters", {}) for function in FUNCTIONS}
    finished = 0
    for _ in range(12):
        matcher, ids = start.deep_copy(), []
        while not matcher.is_accepting() and len(ids) < 400:
            allowed = [at for at, bias in enumerate(matcher.compute_logit_bias()) if bias and at != end]
            ids.append(chance.choice((chance.random() < 0.3 and sorted(closers & set(allowed))) or allowed))
            matcher.consume_token(ids[-1])
        if matcher.is_accepting():
            finished += 1
            (call,) = [
                part for part in subject.read(subject.backend.decode(ids, False)) if isinstance(part, Call)
            ]
            jsonschema.validate(json.loads(call.arguments), schemas[call.name])

    assert finished >= 3
