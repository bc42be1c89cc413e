"""Small tokenizers of the kinds that real models have, and a backend that says what a test tells it to."""

import asyncio
import json
from contextlib import aclosing, nullcontext

import tokenizers
from tokenizers import decoders, normalizers, processors

from serve_app.config.live import LiveSettings
from serve_app.config.settings import Settings
from serve_app.core.events import Event, Vector
from serve_app.core.request import Request
from serve_app.gateway.frontend.service import Service
from serve_app.metrics.recorder import Recorder

WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "description": "The weather in a city <today>",
        "parameters": {
            "type": "object",
            "properties": {"city": {"type": "string", "maxLength": 12}},
            "required": ["city"],
        },
    },
}
CLOCK = {"type": "function", "function": {"name": "clock"}}
BOS_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}]{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)


def write_llama_style_model(folder, *, added=(), **tokenizer_config):
    """A folder with Llama 2's kind of tokenizer: `▁` for a space, byte fallback, and BOS."""
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    merges = [("▁", "h"), ("▁h", "i")]
    tokens += ["▁", *"abcdefghijklmnopqrstuvwxyz", *map("".join, merges)]
    vocabulary = {token: token_id for token_id, token in enumerate(tokens)}
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True)
    )
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    backend.add_special_tokens(tokens[:3])
    backend.add_tokens([tokenizers.AddedToken(token, normalized=False) for token in added])
    folder.mkdir(exist_ok=True)
    backend.save(str(folder / "tokenizer.json"))
    options = {"bos_token": "<s>", "eos_token": {"content": "</s>"}, "chat_template": BOS_TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(options | tokenizer_config))
    config = {"vocab_size": backend.get_vocab_size(), "max_position_embeddings": 1024, "eos_token_id": 2}
    (folder / "config.json").write_text(json.dumps(config))
    return backend


class ScriptedBackend:
    """Replies with `ids`, `step` at a time, for text that no engine can be made to write."""

    def __init__(self):
        self.ids, self.step, self.finish = [], 1, "length"
        self.refuse = lambda request: None
        self.requests, self.tickets = [], []
        self.open = 0

    def check_queue(self, model, key_name):
        pass

    def admit(self, ticket):
        self.tickets.append(ticket)
        return nullcontext()

    async def run(self, work, ticket, take):
        if not isinstance(work, Request):
            take(Vector(await self.embed(work)))
            return
        async with aclosing(self.generate(work)) as events:
            async for event in events:
                await asyncio.sleep(0)  # as from a replica, none comes in the turn after the request
                if take(event):
                    return

    async def generate(self, request):
        self.requests.append(request)
        self.refuse(request)
        self.open += 1
        try:
            for start in range(len(request.delivered_ids), len(self.ids), self.step):
                await asyncio.sleep(0)
                end = start + self.step
                yield Event(self.ids[start:end], self.finish if end >= len(self.ids) else None)
        finally:
            self.open -= 1

    async def embed(self, request):
        self.requests.append(request)
        return [float(token_id) for token_id in request.prompt_ids]


async def scripted_service(*models, **limits):
    """A service for the models, or for `sim`. Its script is `service.backend`."""
    settings = Settings(models=list(models) or [{"model": "sim", "engine": "simulated"}])
    live = LiveSettings(limits=limits)
    return await Service.create(settings, lambda: live, ScriptedBackend(), Recorder())
