"""A model of any family, whose replies a test writes, behind the real chat route."""

import json
import re
from contextlib import asynccontextmanager

import httpx
import tokenizers
from fastapi import FastAPI

from serve_app.core.events import Event
from serve_app.core.status import Quota
from serve_app.gateway.api.http.gate import Gate
from serve_app.gateway.api.http.records import Records
from serve_app.gateway.api.openai import chat
from serve_app.gateway.text.tokenizer.tokenizer import BYTE_ALPHABET
from tests.support.api import events
from tests.support.text import scripted_service

END, END_OF_TURN = "<|end_of_test|>", "<|end_of_test_turn|>"
TEMPLATE = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}{{ prompt_end }}"
# What real tokenizers make one token of. XML-like arguments, such as `<parameter=a>`, stay text.
_TAG = re.compile(
    r"｜DSML｜|<[|｜][^<>｜\s]+[|｜]?>|<\w+\|>|\[/?[A-Z_]{4,}\]|</?(?:think|tool_call|arg_\w+|escape)>"
)


def tags_in(text):
    return sorted(set(_TAG.findall(text)))


def write_model(folder, special=(), base=None, **tokenizer_config):
    """A token for each byte, or the tokens of `base`, and the special ones."""
    if base:
        backend = tokenizers.Tokenizer.from_file(str(base))
    else:
        backend = tokenizers.Tokenizer(
            tokenizers.models.BPE({char: at for at, char in enumerate(BYTE_ALPHABET)}, [])
        )
        backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens([END, END_OF_TURN, *special])
    folder.mkdir(exist_ok=True)
    backend.save(str(folder / "tokenizer.json"))
    options = {"eos_token": END, "bos_token": "", "chat_template": TEMPLATE, **tokenizer_config}
    (folder / "tokenizer_config.json").write_text(json.dumps(options))
    config = {"max_position_embeddings": 32768, "eos_token_id": [backend.token_to_id(END_OF_TURN)]}
    (folder / "config.json").write_text(json.dumps(config))
    return {"model": str(folder), "engine": "transformers"}


class Model:
    """`say` has it write a text whatever the grammar, and gives the message that a client then has."""

    def __init__(self, service, http):
        self.service, self.http, self.backend = service, http, service.backend
        self.served = service.served(None, "anonymous")
        self.tokenizer = self.served.text.tokenizer

    def encode(self, text):
        return self.tokenizer.backend.encode(text, add_special_tokens=False).ids

    async def say(self, text, *, cut=False, step=1, prompt_end="", **body):
        ids = self.encode(text)
        self.backend.ids = ids if cut else [*ids, self.tokenizer.eos_ids[0]]
        self.backend.step, self.backend.finish = step, "length" if cut else "stop"
        variables = {"prompt_end": prompt_end, **body.pop("chat_template_kwargs", {})}
        return await self.ask(max_tokens=len(ids) if cut else None, chat_template_kwargs=variables, **body)

    async def post(self, **body):
        body = {"messages": [{"role": "user", "content": "Hi"}], **body}
        return await self.http.post("/v1/chat/completions", json=body)

    async def ask(self, stream=False, **body):
        options = {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
        response = await self.post(**options, **body)
        assert response.status_code == 200, response.text
        chunks = events(response) if stream else [response.json()]
        reply = {"content": "", "reasoning": "", "calls": [], "ids": [], "argument_pieces": 0}
        for choice in (choice for chunk in chunks for choice in chunk["choices"]):
            message = choice.get("delta") or choice.get("message") or {}
            reply["content"] += message.get("content") or ""
            reply["reasoning"] += message.get("reasoning_content", "")
            reply["finish"] = choice["finish_reason"]
            for call in message.get("tool_calls", ()):
                if "id" in call:
                    reply["ids"].append(call["id"])
                    reply["calls"].append([call["function"]["name"], ""])
                reply["calls"][-1][1] += call["function"]["arguments"]
                reply["argument_pieces"] += 1
        usage = chunks[-1]["usage"]
        reply["reasoning_tokens"] = usage.get("completion_tokens_details", {}).get("reasoning_tokens", 0)
        return reply | {"tokens": usage["completion_tokens"]}

    def follow(self, *texts):
        """Have each attempt write the next of these texts, after whatever it was told is delivered."""
        remaining = list(texts)

        async def generate(request):
            self.backend.requests.append(request)
            for token_id in self.encode(remaining.pop(0)):
                yield Event([token_id])
            yield Event([self.tokenizer.eos_ids[0]], "stop")

        self.backend.generate = generate


@asynccontextmanager
async def open_model(settings):
    service = await scripted_service(settings)
    service.backend.quota = lambda key_name: Quota(None, None)
    app = FastAPI(routes=chat.router(service).routes)
    app.add_middleware(Gate, service=service, records=Records(service.live, service.recorder), error_forms={})
    async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://test") as http:
        yield Model(service, http)


def tool(name, properties=None, required=(), **function):
    parameters = {"type": "object", "properties": properties or {}, "required": list(required)}
    return {
        "type": "function",
        "function": {"name": name, "description": "A tool", "parameters": parameters, **function},
    }


def parsed_calls(reply):
    return [(name, json.loads(arguments)) for name, arguments in reply["calls"]]
