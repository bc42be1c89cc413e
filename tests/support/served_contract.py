"""A real model behind `forebay up`, on two replicas, as the `openai` client sees it."""

import json

import jsonschema
import psutil
from openai import OpenAI

from tests.support.constraint_contract import DIGIT, FLAG, record
from tests.support.real_models import SMOL, greedy_ids, reference, tokenizer
from tests.support.server import gone, wait_for

STORY = [{"role": "user", "content": "Write a long story about a river."}]
GATES = {"type": "array", "items": record(gate=DIGIT, open=FLAG), "minItems": 5, "maxItems": 5}
TEXT = {"messages": STORY, "max_tokens": 64, "frequency_penalty": 0.5, "extra_body": {"min_tokens": 64}}
SCHEMA = {
    "messages": [{"role": "user", "content": "List five sluice gates."}],
    "max_tokens": 256,
    "response_format": {"type": "json_schema", "json_schema": {"name": "gates", "schema": GATES}},
}


def two_replicas(model):
    # Without prefix routing a request goes to the lighter replica, so the test knows where each one is.
    live = {"scaling": {SMOL: {"min_replicas": 2}}, "routing": "lighter_of_two"}
    application = {
        "name": "forebay",
        "import_path": "serve_app:build",
        "args": {"models": [model]},
        "deployments": [{"name": "Gateway", "num_replicas": 1, "user_config": live}],
    }
    return {"applications": [application]}


def chat(server, **options):
    client = OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0)
    return client.chat.completions.create(model=SMOL, temperature=0, **options)


class Stream:
    """A streamed reply that has begun."""

    def __init__(self, server, options):
        self._chunks = chat(server, stream=True, stream_options={"include_usage": True}, **options)
        self._text = ""
        while len(self._text) < 4:
            self._text += next(self._chunks).choices[0].delta.content or ""

    def finish(self):
        *rest, usage = self._chunks
        text = self._text + "".join(chunk.choices[0].delta.content or "" for chunk in rest)
        return text, rest[-1].choices[0].finish_reason, usage.usage.completion_tokens


class ServedContract:
    """Needs the fixture `server`, started with `two_replicas`."""

    def test_greedy_text_equals_generate(self, server):
        prompt_ids = tokenizer(SMOL).apply_chat_template(STORY, add_generation_prompt=True)["input_ids"]
        expected = tokenizer(SMOL).decode(
            greedy_ids(reference(SMOL), prompt_ids, 16), skip_special_tokens=True
        )

        reply = chat(server, messages=STORY, max_tokens=16)

        assert reply.choices[0].message.content == expected
        assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (len(prompt_ids), 16)

    def test_beam_search_equals_generate(self, server):
        import torch

        ids = torch.tensor([tokenizer(SMOL).encode("The river runs")])
        beams = {"num_beams": 3, "num_return_sequences": 3, "do_sample": False, "max_new_tokens": 6}
        expected = reference(SMOL).generate(ids, attention_mask=torch.ones_like(ids), **beams)
        client = OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0)

        reply = client.completions.create(
            model=SMOL, prompt=ids[0].tolist(), n=3, max_tokens=6, extra_body={"use_beam_search": True}
        )

        texts = tokenizer(SMOL).batch_decode(expected[:, ids.shape[1] :])
        assert [choice.text for choice in reply.choices] == texts

    def test_a_kill_changes_neither_greedy_text_nor_schema_output(self, server):
        wait_for(lambda: len(server.replicas()) == 2, 900)
        victim = psutil.Process(server.replicas()[0]["pid"])
        its_children = victim.children(recursive=True)
        text, gates = (stream.finish() for stream in [Stream(server, TEXT), Stream(server, SCHEMA)])
        streams = [
            Stream(server, options) for options in (TEXT, TEXT, SCHEMA, SCHEMA)
        ]  # one of each a replica

        victim.kill()

        assert [stream.finish() for stream in streams] == [text, text, gates, gates]
        jsonschema.validate(json.loads(gates[0]), GATES)
        wait_for(lambda: server.metric("forebay_resumes_total") == 2)
        wait_for(lambda: all(map(gone, its_children)))
