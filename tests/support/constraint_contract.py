"""Varied constraints, through the gateway's own grammars, on a real engine."""

import asyncio
import json
import re

import jsonschema
import pytest
from llguidance import LLMatcher
from msgspec.structs import replace

from serve_app.config.live import LiveSettings
from serve_app.config.settings import Settings
from serve_app.core.prompt import Chat, JsonSchema, Regex
from serve_app.core.request import Sampling
from serve_app.gateway.frontend.task import Task
from serve_app.local import local_service
from tests.support.engine_contract import STORY
from tests.support.fleet import Bench, make_request
from tests.support.local import until


def record(**properties):
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


WORD = {"type": "string", "maxLength": 12}
DIGIT = {"type": "integer", "minimum": 0, "maximum": 9}
FLAG = {"type": "boolean"}

SCHEMAS = {
    "whether water is wet": FLAG,
    "nothing": {"type": "null"},
    "a number of days": {"type": "integer"},
    "the world's population": record(people={"type": "integer", "minimum": 0, "maximum": 20_000_000_000}),
    "a frost": record(celsius={"type": "integer", "minimum": -40, "exclusiveMaximum": 0}),
    "a price": record(price={"type": "number", "minimum": 0.5, "maximum": 99.5}),
    "a multiple of five": record(n={"type": "integer", "multipleOf": 5, "minimum": 5, "maximum": 500}),
    "a colour": {"enum": ["red", "green", "blue"]},
    "a mixed value": {"enum": [1, "two", None, [3], {"four": 4}]},
    "a greeting": {"const": {"text": 'he said "naïve 鱻"\n'}},
    "a city": record(city={"type": "string"}),
    "a short word": {"type": "string", "minLength": 3, "maxLength": 8},
    "a product code": record(code={"type": "string", "pattern": "^[A-Z]{3}-[0-9]{2}$"}),
    "a date": record(date={"type": "string", "format": "date"}),
    "a server address": record(ip={"type": "string", "format": "ipv4"}),
    "a person": record(name=WORD, age={"type": "integer"}, married=FLAG),
    "a pet": {**record(name=WORD, legs=DIGIT), "required": ["name"]},
    "a nickname or none": record(nickname={"type": ["string", "null"], "maxLength": 10}),
    "an address": record(address=record(street=WORD, place=record(zip=DIGIT))),
    "an empty object": record(),
    "three digits": {"type": "array", "items": DIGIT, "minItems": 3, "maxItems": 3},
    "fruits": {"type": "array", "items": WORD, "minItems": 1, "maxItems": 3},
    "two switches": {"type": "array", "items": record(on=FLAG), "minItems": 2, "maxItems": 2},
    "a matrix": {"type": "array", "items": {"type": "array", "items": DIGIT, "maxItems": 2}, "maxItems": 2},
    "a pair": {"type": "array", "prefixItems": [WORD, DIGIT], "items": False, "minItems": 2},
    "a word or a digit": {"anyOf": [WORD, DIGIT]},
    "a shape": {"oneOf": [record(kind={"const": "circle"}, r=DIGIT), record(kind={"const": "dot"})]},
    "a teenager's age": record(age={"allOf": [{"type": "integer", "minimum": 13}, {"maximum": 19}]}),
    "a line": {
        **record(start={"$ref": "#/$defs/point"}, end={"$ref": "#/$defs/point"}),
        "$defs": {"point": record(x=DIGIT)},
    },
    "a linked list": record(value=DIGIT, next={"anyOf": [{"type": "null"}, {"$ref": "#"}]}),
    "scores by name": {"type": "object", "additionalProperties": DIGIT, "maxProperties": 2},
    "odd keys": record(**{"first name": WORD, "größe": DIGIT}),
}

REGEXES = {
    "yes or no": "(yes|no)",
    "a year": r"(19|20)\d\d",
    "a phone number": r"\(\d{3}\) \d{3}-\d{4}",
    "a date": r"\d{4}-(0[1-9]|1[0-2])-(0[1-9]|[12]\d|3[01])",
    "a time": r"([01]\d|2[0-3]):[0-5]\d",
    "an IP address": r"((25[0-5]|2[0-4]\d|1?\d?\d)\.){3}(25[0-5]|2[0-4]\d|1?\d?\d)",
    "a colour code": "#[0-9a-f]{6}",
    "an email address": r"[a-z]{1,8}@[a-z]{1,8}\.(com|org)",
    "a price": r"\$\d{1,3}\.\d{2}",
    "a signed number": r"[+-]?\d{1,4}(\.\d{1,2})?",
    "one word": "[a-z]+",
    "a name": "^[A-Z][a-z]{2,8} [A-Z][a-z]{2,8}$",
    "a list": r"(- [a-z]{2,6}\n){2}",
    "Greek letters": "[α-ω]{3}",
    "an animal": "(🦩|鱻|𠮷){2}",
    "a sentence": r"The [^.\n]{3,20}\.",
    "a version": r"v\d\.\d{1,2}(?:-rc\d)?",
}


class _Borrowed:
    """An engine that is running already, and that outlives the service."""

    def __init__(self, subject, **capacity):
        self._capacity, self.can_resume = replace(subject.capacity, **capacity), subject.engine.can_resume
        self.submit, self.stats, self.grant = (
            subject.engine.submit,
            subject.engine.stats,
            subject.engine.grant,
        )

    async def start(self):
        return self._capacity

    async def close(self):
        pass


async def _finished_replies(subject, model, constraints):
    """The text of each reply that stopped by itself, by its topic."""

    async def reply(service, topic, constraint):
        # An empty system message keeps the template from adding its own, longer one.
        chat = Chat([{"role": "system", "content": ""}, {"role": "user", "content": f"Give {topic}."}])
        task = Task(
            prompts=[chat], max_tokens=64, sampling=Sampling(temperature=0.7, seed=1), constraint=constraint
        )
        (delta,) = await (await service.prepare(task)).collect()
        return topic, delta

    async with local_service(
        Settings(models=[model]),
        LiveSettings(recovery={"stall_timeout_s": 300}),
        lambda _: _Borrowed(subject),
    ) as service:
        replies = await asyncio.gather(*(reply(service, *item) for item in constraints.items()))
    finished = {topic: delta.text for topic, delta in replies if delta.finish == "stop"}
    print(f"{len(finished)} of {len(constraints)} finished; not: {constraints.keys() - finished.keys()}")
    return finished


@pytest.mark.asyncio(loop_scope="module")
class ConstraintContract:
    """Needs the fixtures `subject` and `model`, the settings that it was started with."""

    async def test_schemas_finish_and_validate(self, subject, model):
        finished = await _finished_replies(subject, model, {k: JsonSchema(v) for k, v in SCHEMAS.items()})

        for topic, text in finished.items():
            jsonschema.validate(json.loads(text), SCHEMAS[topic], format_checker=jsonschema.FormatChecker())
        assert len(finished) >= 0.9 * len(SCHEMAS)

    async def test_replies_that_a_higher_priority_displaces_come_out_unchanged(self, subject):
        bench = Bench({"shares": {"urgent": {"priority": 1}}})
        await bench.add("a", engine_class=lambda _: _Borrowed(subject, slots=2))
        seeded = Sampling(seed=5, frequency_penalty=1.0, repetition_penalty=1.2, ignore_eos=True)
        prompt, digits = subject.encode(STORY), LLMatcher.grammar_from_regex(r"(\d[a-f] ){40}")
        requests = [
            make_request(prompt, 20, sampling=seeded),
            make_request(prompt, 20, sampling=Sampling(temperature=0), grammar=digits),
        ]
        undisturbed = await subject.all_ids(*requests)

        replies = [bench.start(request) for request in requests]
        await until(lambda: all(len(ids) > 1 for _, ids in replies))
        await asyncio.gather(*(bench.start(make_request(prompt, 2, "urgent"))[0] for _ in range(2)))

        assert [await task for task, _ in replies] == undisturbed
        assert bench.resumes("preempted") == 2

    async def test_regexes_finish_and_match(self, subject, model):
        finished = await _finished_replies(subject, model, {k: Regex(v) for k, v in REGEXES.items()})

        assert {
            topic: text for topic, text in finished.items() if not re.fullmatch(REGEXES[topic], text)
        } == {}
        assert len(finished) >= 0.9 * len(REGEXES)
