"""A real model behind the chat route in the test's own process, and checks against its processor."""

import random
from contextlib import asynccontextmanager

import httpx
from PIL import Image

from serve_app.config.live import LiveSettings
from serve_app.config.model import ModelSettings
from serve_app.config.settings import Settings
from serve_app.engines import create_engine
from serve_app.gateway.api.app import create_app
from serve_app.local import local_service
from serve_app.media.vision import describe_vision
from serve_app.models.description import describe_model


@asynccontextmanager
async def serving(model):
    async with (
        local_service(Settings(models=[model]), LiveSettings(), create_engine) as service,
        httpx.AsyncClient(
            transport=httpx.ASGITransport(create_app(service)), base_url="http://forebay"
        ) as api,
    ):
        api.service = service
        yield api


async def ask(api, messages, max_tokens):
    """The ids of the prompt and of the greedy reply."""
    body = {"messages": messages, "max_tokens": max_tokens, "temperature": 0, "return_token_ids": True}
    reply = (await api.post("/v1/chat/completions", json=body)).json()
    assert reply.get("usage", {}).get("prompt_tokens") == len(reply.get("prompt_token_ids", ())), reply
    return reply["prompt_token_ids"], reply["choices"][0]["token_ids"]


def shapes(count):
    chance = random.Random(0)
    edges = [(1, 1), (27, 29), (28, 28), (42, 70), (224, 225), (1000, 9), (9, 1000), (513, 512), (1200, 900)]
    return edges + [(chance.randint(20, 900), chance.randint(20, 900)) for _ in range(count)]


def assert_expands_alike(model, processor, sizes, **settings):
    model = ModelSettings(**model, image_processor=settings)
    layout = describe_vision(model, describe_model(model).folder).layout
    for size in sizes:
        given = {"text": layout.marker, "add_special_tokens": False, **settings}
        theirs = processor(images=[[Image.new("RGB", size)]], **given)
        ours = processor.tokenizer.encode(layout.expansion(*size), add_special_tokens=False)
        assert ours == list(theirs["input_ids"][0]), size
