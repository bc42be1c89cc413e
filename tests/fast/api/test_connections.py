"""Clients that leave, wait or stop reading, and generations that fail."""

import asyncio
import gc
import json
import weakref
from contextlib import asynccontextmanager, contextmanager

import pytest

from serve_app.core.errors import GenerationFailed
from serve_app.gateway.frontend.service import Service
from tests.support.api import (
    CHAT_STREAM,
    COMPLETIONS,
    COMPLETIONS_STREAM,
    ROUTES,
    SSE,
    STREAMS,
    counted,
    events,
    open_api,
    script,
)
from tests.support.local import until


@asynccontextmanager
async def stuck_api(live=None, **options):
    """One slot, whose first token never comes."""

    async def generate(request):
        yield await asyncio.Future()

    async with open_api({"slots": 1}, live, **options) as api:
        [engine] = api.service.backend.engines.values()
        engine.generate = generate
        yield api


def load(api):
    demand = api.service.backend.heartbeat().models["sim"].demand
    return demand.running, demand.queued


async def occupy(api, route=COMPLETIONS, expected=(1, 0), **fields):
    request = asyncio.create_task(route.post(api, **fields))
    await until(lambda: load(api) == expected)
    return request


async def call_app(api, route, inbox, send):
    inbox.put_nowait({"type": "http.request", "body": json.dumps(route.body()).encode()})
    scope = {"type": "http", "method": "POST", "path": route.path, "headers": [], "query_string": b""}
    await api.app(scope, inbox.get, send)


@contextmanager
def no_collections():
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


async def test_a_client_that_leaves_before_its_first_token_frees_its_place(monkeypatch):
    monkeypatch.setenv("FOREBAY_API_KEYS", "alice:secret")
    async with stuck_api(sockets=True) as api:
        api.headers["authorization"] = "Bearer secret"
        for route in ROUTES:
            running = await occupy(api, route)
            queued = await occupy(api, route, expected=(1, 1))
            queued.cancel()
            await until(lambda: load(api) == (1, 0))
            running.cancel()
            await until(lambda: load(api) == (0, 0))
        await until(lambda: counted(api) == 2 * len(ROUTES))
        assert counted(api, model="sim", outcome="cancelled") == 2 * len(ROUTES)


async def test_a_client_that_leaves_mid_stream_ends_its_generation():
    live = {"dialects": {"predict_max_tokens": 4000}}
    async with open_api({"simulated": {"step_ms": 10}}, live, sockets=True) as api:
        for route in STREAMS:
            async with api.stream("POST", route.path, json=route.body(tokens=4000)) as response:
                assert response.headers["x-accel-buffering"] == "no"
                assert await anext(response.aiter_bytes())
            await until(lambda: load(api) == (0, 0))


@pytest.mark.parametrize("route", [COMPLETIONS, COMPLETIONS_STREAM], ids=repr)
@pytest.mark.parametrize("server_cancels", [False, True])
async def test_an_abandoned_request_is_freed_without_a_collection(route, server_cancels):
    async def send(message):
        pass

    async with stuck_api() as api:
        inbox = asyncio.Queue()
        with no_collections():
            request = asyncio.create_task(call_app(api, route, inbox, send))
            await until(lambda: load(api) == (1, 0))
            if server_cancels:
                request.cancel()
            else:
                inbox.put_nowait({"type": "http.disconnect"})
            await asyncio.wait([request])
            held = weakref.ref(send)  # every layer of the app refers to it
            del request, send
            await until(lambda: held() is None)


@pytest.mark.parametrize("route", [COMPLETIONS, COMPLETIONS_STREAM], ids=repr)
async def test_a_failed_request_is_freed_without_a_collection(route):
    sent = []

    async def send(message):
        sent.append(message.get("body", b""))

    async with stuck_api({"http": {"keepalive_s": 0.01}, "limits": {"queue_wait_s": 0.05}}) as api:
        running = await occupy(api)
        with no_collections():
            await call_app(api, route, asyncio.Queue(), send)
            assert b"queue_timeout" in b"".join(sent)
            held = weakref.ref(send)
            del send
            await until(lambda: held() is None)
        running.cancel()


async def test_the_servers_own_objects_for_a_request_are_freed_without_a_collection():
    def exchanges():
        return sum(type(each).__name__ == "RequestResponseCycle" for each in gc.get_objects(0))

    async with open_api(sockets=True) as api:
        with no_collections():
            before = exchanges()
            for _ in range(5):
                (await COMPLETIONS_STREAM.post(api)).raise_for_status()
            await until(lambda: exchanges() <= before + 1)  # the connection keeps its last


async def test_a_full_queue_keeps_its_status_on_every_dialect(monkeypatch):
    async with stuck_api({"limits": {"queue_requests": 1}}) as api:
        held = [await occupy(api), await occupy(api, expected=(1, 1))]
        monkeypatch.delattr(Service, "prepare")  # no prompt is tokenized for a queue that is full
        for route in ROUTES:
            response = await route.post(api)
            assert response.status_code == 429 and int(response.headers["retry-after"]) >= 1
            assert "queue" in route.error(response)
        assert counted(api, model="sim", outcome="queue_full") == len(ROUTES)
        for request in held:
            request.cancel()


async def test_a_long_wait_is_kept_open_by_comments_and_then_ends_with_its_error():
    async with stuck_api({"http": {"keepalive_s": 0.01}, "limits": {"queue_wait_s": 0.05}}) as api:
        held = await occupy(api)
        chat, sse, whole = await asyncio.gather(*(each.post(api) for each in (CHAT_STREAM, SSE, COMPLETIONS)))
        held.cancel()
    assert chat.status_code == 200 and chat.text.startswith(": keep-alive\n\n")
    assert events(chat)[0]["error"]["code"] == "queue_timeout"
    assert sse.text.startswith(": keep-alive\n\n") and SSE.error(sse) == COMPLETIONS.error(whole)
    assert whole.status_code == 503 and "retry-after" in whole.headers


async def test_comments_between_slow_tokens_leave_the_text_whole():
    async with open_api({"simulated": {"step_ms": 20}}, {"http": {"keepalive_s": 0.002}}) as api:
        streamed, whole = await asyncio.gather(COMPLETIONS_STREAM.post(api), COMPLETIONS.post(api))
    assert ": keep-alive" in streamed.text
    assert COMPLETIONS_STREAM.text(streamed, "") == COMPLETIONS.text(whole, "")


async def test_a_generation_that_fails_midway_ends_with_the_dialects_error():
    async with open_api() as api:
        script(api, "so far", then=GenerationFailed("It broke."))
        for route in ROUTES:
            response = await route.post(api, tokens=100)
            assert route.error(response) == "It broke."
            assert response.status_code == (200 if route.streams else 500), route
        assert counted(api, outcome="generation_failed") == len(ROUTES)


async def test_a_bug_is_a_500_that_shows_no_internals(monkeypatch, caplog):
    async def broken(task):
        raise ValueError("internals")

    async with open_api() as api:
        monkeypatch.setattr(api.service, "prepare", broken)
        response = await COMPLETIONS.post(api)
    assert (response.status_code, response.json()["error"]["type"]) == (500, "server_error")
    assert "internals" not in response.text and "internals" in caplog.text


@pytest.mark.parametrize("reads_again", [True, False])
async def test_a_client_that_stops_reading_loses_its_generation(reads_again):
    body = json.dumps(COMPLETIONS_STREAM.body(tokens=4000)).encode()
    inbox, sent = asyncio.Queue(), []
    inbox.put_nowait({"type": "http.request", "body": body})
    scope = {"type": "http", "method": "POST", "path": COMPLETIONS.path, "query_string": b"", "headers": []}

    async def send(message):
        # As uvicorn does once the socket's buffers are full.
        if len(sent) >= 3 and (message.get("more_body") or not reads_again):
            await asyncio.Event().wait()
        sent.append(message)

    async with open_api({"simulated": {"step_ms": 5}}, {"limits": {"slow_reader_s": 0.02}}) as api:
        await api.app(scope, inbox.get, send)
        await until(lambda: load(api) == (0, 0))
    assert counted(api, outcome="slow_reader") == 1
    assert (b"limits.slow_reader_s" in sent[-1]["body"]) == reads_again
