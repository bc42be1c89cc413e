"""What the tests of the Responses and Messages APIs share."""

import json
from contextlib import asynccontextmanager, nullcontext

import httpx
from fastapi import FastAPI

from serve_app.core.simulated import TOKEN_BYTES
from serve_app.gateway.api.anthropic import routes as messages
from serve_app.gateway.api.http.gate import Gate
from serve_app.gateway.api.http.records import Records
from serve_app.gateway.api.openai.responses import routes as responses
from serve_app.gateway.api.stored import handlers
from serve_app.gateway.jobs.stored import Stored
from tests.support.jobs import QUICK
from tests.support.local import simulated_service

WEATHER = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}


@asynccontextmanager
async def agents_api(store=None, **model):
    """One gateway. It has only these two APIs, which spares each test the building of the rest."""
    model = {"context_tokens": 4096, "aliases": ["claude-*"], "simulated": {"step_ms": 0}, **model}
    async with simulated_service(model) as service:
        stored = Stored()
        app = FastAPI(routes=[*responses.router(service, stored).routes, *messages.router(service).routes])
        records = Records(service.live, service.recorder)
        app.add_middleware(Gate, service=service, records=records, error_forms=messages.ERROR_FORMS)
        http = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://test")
        http.service, http.stored = service, stored
        async with (
            stored.running(store, service, handlers(service, stored), QUICK) if store else nullcontext(),
            http,
        ):
            yield http


def call_text(name, **arguments):
    """A call as the simulated model's template wants it written."""
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def named_events(response):
    """Each event's data, once its name is seen to be its type."""
    found = []
    for frame in response.text.split("\n\n"):
        if frame and not frame.startswith(":"):
            name, data = frame.split("\n")
            found.append(json.loads(data.removeprefix("data: ")))
            assert name == f"event: {found[-1]['type']}"
    return found


def kinds(events):
    """The types in order, with a run of deltas as one."""
    types = [event["type"].removeprefix("response.") for event in events]
    return [kind for at, kind in enumerate(types) if at == 0 or kind != types[at - 1]]


def prompt_of(request):
    return b"".join(TOKEN_BYTES[token_id] for token_id in request.prompt_ids).decode()
