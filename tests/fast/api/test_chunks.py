"""On a real socket, most tokens are written without waking their request's task."""

import asyncio
import json
import socket

import pytest

from serve_app.cluster.hooks.chunks import ChunkWriter
from serve_app.core.errors import GenerationFailed
from serve_app.gateway.api.openai.completions import CompletionFraming
from tests.support.api import (
    CHAT_STREAM,
    COMPLETIONS_STREAM,
    STREAMS,
    counted,
    events,
    open_api,
    script,
)
from tests.support.local import until

PACED = {"simulated": {"step_ms": 1}}
TEXT = "Grüße, 世界! <think>hm</think> and more"


@pytest.fixture
def written(monkeypatch):
    bodies, write = [], ChunkWriter.write

    def note(writer, body):
        bodies.append(body)
        write(writer, body)

    monkeypatch.setattr(ChunkWriter, "write", note)
    return bodies


def slow_script(api, text, before_space_s=0.001):
    script(api, text)
    [engine] = api.service.backend.engines.values()
    at_once = engine.generate

    async def generate(request):
        async for event in at_once(request):
            await asyncio.sleep(before_space_s if event.token_ids == [ord(" ")] else 0.001)
            yield event

    engine.generate = generate


async def test_every_format_gives_the_text_that_it_gives_through_its_task(written):
    async with open_api(sockets=True) as api, open_api() as plain:
        slow_script(api, TEXT)
        script(plain, TEXT)
        for route in STREAMS:
            expected = route.text(await route.post(plain, tokens=100), "Hi")
            assert not written
            assert route.text(await route.post(api, tokens=100), "Hi") == expected, route
            assert written, route
            written.clear()


async def test_usage_and_logprobs_count_every_token(written):
    async with open_api(PACED, sockets=True) as api:
        options = {"logprobs": True, "ignore_eos": True, "stream_options": {"include_usage": True}}
        *chunks, last = events(await CHAT_STREAM.post(api, tokens=40, **options))
        metrics = (await api.get("/metrics")).text
    assert written and last["usage"]["completion_tokens"] == 40
    assert sum(len(chunk["choices"][0]["logprobs"]["content"]) for chunk in chunks) == 40
    assert 'forebay_generated_tokens_total{model="sim"} 40.0' in metrics


async def test_a_stop_string_ends_the_reply_on_the_same_path(written):
    async with open_api(sockets=True) as api:
        slow_script(api, TEXT)
        response = await COMPLETIONS_STREAM.post(api, tokens=100, stop="!")
    assert written and COMPLETIONS_STREAM.text(response, "") == "Grüße, 世界"


@pytest.mark.parametrize(
    "fields",
    [{"response_format": {"type": "json_object"}}, {"n": 2}, {"thinking_token_budget": 100}],
    ids=lambda fields: next(iter(fields)),
)
async def test_what_an_agent_asks_for_takes_the_same_path(written, fields):
    async with open_api(sockets=True) as api:
        slow_script(api, '{"note": "hello"}')
        chunks = events(await CHAT_STREAM.post(api, tokens=100, **fields))
    choices = [choice for chunk in chunks for choice in chunk["choices"] if choice["index"] == 0]
    assert "".join(choice["delta"].get("content", "") for choice in choices) == '{"note": "hello"}'
    assert written and choices[-1]["finish_reason"] == "stop"


async def test_a_response_takes_the_same_path(written):
    async with open_api(sockets=True) as api:
        slow_script(api, "Hello there")
        response = await api.post("/v1/responses", json={"model": "sim", "input": "Hi", "stream": True})
    sent = [json.loads(line[6:]) for line in response.text.splitlines() if line.startswith("data: ")]
    assert [event["sequence_number"] for event in sent] == list(range(len(sent)))
    assert written and sent[-1]["response"]["output"][0]["content"][0]["text"] == "Hello there"


async def test_comments_and_tokens_keep_their_order(written):
    async with open_api(live={"http": {"keepalive_s": 0.02}}, sockets=True) as api:
        slow_script(api, TEXT, before_space_s=0.06)
        response = await COMPLETIONS_STREAM.post(api, tokens=100)
    assert written and "}\n\n: keep-alive" in response.text
    assert COMPLETIONS_STREAM.text(response, "") == TEXT


async def test_a_frame_that_cannot_be_made_fails_only_its_own_stream(monkeypatch, written):
    chunks = CompletionFraming.chunks

    def fail_later(framing, delta):
        if len(written) > 6:
            raise GenerationFailed("It broke.")
        return chunks(framing, delta)

    monkeypatch.setattr(CompletionFraming, "chunks", fail_later)
    async with open_api(PACED, sockets=True) as api:
        broken, sound = await asyncio.gather(
            *(route.post(api, tokens=100, ignore_eos=True) for route in (COMPLETIONS_STREAM, CHAT_STREAM))
        )
    assert COMPLETIONS_STREAM.error(broken) == "It broke."
    assert events(sound)[-1]["choices"][0]["finish_reason"] == "length"


async def test_a_client_that_stops_reading_is_not_buffered_for(monkeypatch, written):
    start = ChunkWriter.__init__

    def with_small_buffers(writer, exchange):
        exchange.transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1024)
        exchange.transport.set_write_buffer_limits(1024)
        start(writer, exchange)

    monkeypatch.setattr(ChunkWriter, "__init__", with_small_buffers)
    body = json.dumps(COMPLETIONS_STREAM.body(tokens=4000, ignore_eos=True)).encode()
    async with open_api(PACED, {"limits": {"slow_reader_s": 0.05}}, sockets=True) as api:
        with socket.socket() as client:
            client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
            client.connect(("127.0.0.1", api.base_url.port))
            head = b"POST /v1/completions HTTP/1.1\r\nhost: localhost\r\ncontent-length: %d\r\n\r\n" % len(
                body
            )
            client.sendall(head + body)
            await until(lambda: counted(api))
    assert counted(api, outcome="slow_reader") == 1
    assert 0 < sum(map(len, written)) < 20_000
