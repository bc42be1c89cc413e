"""The HTTP app over a simulated model, and each API format as its clients read it."""

import asyncio
import json
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import asynccontextmanager, contextmanager, nullcontext
from dataclasses import dataclass

import httpx

from serve_app.core.events import Event
from serve_app.core.simulated import EOS_ID
from serve_app.gateway.api.app import create_app
from serve_app.gateway.api.stored import open_stored
from tests.support.local import serve_http, simulated_service

HI = [{"role": "user", "content": "Hi"}]


@asynccontextmanager
async def open_api(model=None, live=None, more_models=(), *, sockets=False):
    """A client with `.service` and `.app`. Without `sockets`, replies arrive whole."""
    model = {**(model or {}), "simulated": {"step_ms": 0, **(model or {}).get("simulated", {})}}
    async with simulated_service(model, live, more_models) as service:
        app = create_app(service)
        async with _connect(app, sockets) as client:
            client.service, client.app = service, app
            yield client


@asynccontextmanager
async def _connect(app, sockets):
    if sockets:
        async with serve_http(app) as url, httpx.AsyncClient(base_url=url, verify=False) as client:
            yield client
    else:
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://forebay") as client:
            yield client


@contextmanager
def in_background(open_service, *, jobs=False):
    """Serve from another thread, for clients that block. Gives the address."""
    started, stop = Future(), Future()

    async def serve():
        async with (
            open_service() as service,
            open_stored(service) if jobs else nullcontext() as stored,
            serve_http(create_app(service, stored)) as url,
        ):
            started.set_result(url)
            await asyncio.wrap_future(stop)

    with ThreadPoolExecutor(1) as pool:
        serving = pool.submit(asyncio.run, serve())
        try:
            wait([started, serving], return_when=FIRST_COMPLETED)
            yield (started if started.done() else serving).result()
        finally:
            stop.set_result(None)
    serving.result()


def script(api, *texts, then=None):
    """Make the model write these texts in turn, a byte a token, and then stop or raise `then`."""
    [engine] = api.service.backend.engines.values()
    requests = []

    async def generate(request):
        text = texts[len(requests) % len(texts)]
        requests.append(request)
        for byte in text.encode():
            yield Event([byte])
        if then:
            raise then
        yield Event([EOS_ID], "stop")

    engine.generate = generate
    return requests


def counted(api, **labels):
    """`forebay_requests_total`, summed over the series that have these labels."""
    family = api.service.recorder.requests
    named = ((dict(zip(family.label_names, key[1:], strict=True)), it) for key, it in family.members.items())
    return sum(counter.numbers[0] for own, counter in named if labels.items() <= own.items())


def events(response):
    data = [line[6:] for line in response.text.split("\n\n") if line.startswith("data: ")]
    assert data.pop() == "[DONE]"
    return [json.loads(item) for item in data]


def frames(response):
    *whole, rest = response.content.split(b"\0")
    assert rest == b""
    return [json.loads(frame) for frame in whole]


def _openai_error(response):
    streamed = response.headers["content-type"].startswith("text/event-stream")
    return (events(response)[-1] if streamed else response.json())["error"]["message"]


def _fastchat_error(response):
    last = frames(response)[-1]
    assert last["error_code"] == 1
    return last["text"]


def _last_error(response):
    return json.loads(response.content.rstrip(b"\0").replace(b"\0", b"\n").splitlines()[-1])["error"]


@dataclass(frozen=True)
class Route:
    name: str
    path: str
    fixed: dict
    length_field: str | None
    text: Callable  # (response, prompt) -> the completion
    error: Callable  # response -> the message
    streams: bool = True
    mistake_status: int = 400

    def body(self, prompt="Hi", tokens=4, **fields):
        chat = "chat" in self.path
        asked = {"messages": [{"role": "user", "content": prompt}]} if chat else {"prompt": prompt}
        return asked | self.fixed | ({self.length_field: tokens} if self.length_field else {}) | fields

    async def post(self, api, prompt="Hi", tokens=4, headers=None, **fields):
        # The standard encoder, because it writes NaN and half a surrogate pair.
        body = json.dumps(self.body(prompt, tokens, **fields))
        return await api.post(self.path, content=body, headers=headers)

    def __repr__(self):
        return self.name


_STREAM = {"stream": True}
COMPLETIONS = Route(
    "completions", "/v1/completions", {}, "max_tokens",
    lambda reply, _: reply.json()["choices"][0]["text"], _openai_error, streams=False,
)  # fmt: skip
COMPLETIONS_STREAM = Route(
    "completions-stream", "/v1/completions", _STREAM, "max_tokens",
    lambda reply, _: "".join(chunk["choices"][0]["text"] for chunk in events(reply)), _openai_error,
)  # fmt: skip
CHAT = Route(
    "chat", "/v1/chat/completions", {}, "max_tokens",
    lambda reply, _: reply.json()["choices"][0]["message"]["content"], _openai_error, streams=False,
)  # fmt: skip
CHAT_STREAM = Route(
    "chat-stream", "/v1/chat/completions", _STREAM, "max_tokens",
    lambda reply, _: "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in events(reply)),
    _openai_error,
)  # fmt: skip
SSE = Route(
    "sse", "/generate-stream", {}, "max_tokens",
    lambda reply, _: events(reply)[-1]["text"], lambda reply: events(reply)[-1]["error"], mistake_status=200,
)  # fmt: skip
FASTCHAT = Route(
    "fastchat", "/generate", {}, "max_new_tokens",
    lambda reply, _: reply.json()["response"], _last_error, streams=False,
)  # fmt: skip
FASTCHAT_STREAM = Route(
    "fastchat-stream", "/generate_stream", {}, "max_new_tokens",
    lambda reply, prompt: frames(reply)[-1]["text"][len(prompt) :], _fastchat_error,
)  # fmt: skip
PREDICT = Route("predict", "/predict", {}, None, lambda reply, _: reply.text, _last_error)
OUTLINES = Route(
    "outlines", "/generate", {}, "max_tokens",
    lambda reply, prompt: reply.json()["text"][0][len(prompt) :], _last_error, streams=False,
)  # fmt: skip
OUTLINES_STREAM = Route(
    "outlines-stream", "/generate", _STREAM, "max_tokens",
    lambda reply, prompt: frames(reply)[-1]["text"][0][len(prompt) :], _last_error,
)  # fmt: skip

OPENAI = [COMPLETIONS, COMPLETIONS_STREAM, CHAT, CHAT_STREAM]
SAMPLING = [*OPENAI, OUTLINES, OUTLINES_STREAM]
ROUTES = [*SAMPLING, SSE, FASTCHAT, FASTCHAT_STREAM, PREDICT]
STREAMS = [route for route in ROUTES if route.streams]
