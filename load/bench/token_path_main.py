"""The child of `bench token-path`. For each case named on its input, it prints the CPU µs of a token.

It runs as a script, so that `serve_app` can be another release's.
"""

import asyncio
import json
import socket
import sys
import tempfile
from collections.abc import Callable
from contextlib import AsyncExitStack, ExitStack, suppress
from importlib import import_module
from time import thread_time
from typing import Any, NamedTuple

import uvicorn
import uvloop

from serve_app.config.live import LiveSettings
from serve_app.config.settings import Settings
from serve_app.core.events import Event
from serve_app.core.simulated import EOS_ID
from serve_app.engines import create_engine
from serve_app.local import local_service

_STREAMS = 64
_TURNS = 6  # of the event loop, which is more than a token takes from a report to its socket
_TEXT = "The gate opens when the level is < 4 m, and closes at dusk.\n" * 3
_PARAMETERS = {"type": "object", "properties": {"text": {"type": "string"}}}
_TOOLS = {"tools": [{"type": "function", "function": {"name": "note", "parameters": _PARAMETERS}}]}
_XML = f"<function=note>\n<parameter=text>\n{_TEXT}\n</parameter>\n</function>"
_JSON = json.dumps({"name": "note", "arguments": {"text": _TEXT}})
_SCHEMA = {"type": "json_schema", "json_schema": {"name": "note", "schema": _PARAMETERS}}
_HI = [{"role": "user", "content": "Hi"}]


class _Case(NamedTuple):
    fields: dict[str, Any] = {}
    text: str = _TEXT  # what the model writes
    expected: bytes = b'"content"'  # what the stream must then hold
    model: dict[str, Any] = {}
    path: str = "/v1/chat/completions"


_CASES = {
    "plain": _Case(),
    "a stop string": _Case({"stop": ["\nObservation:", "</answer>"]}),
    "a schema": _Case({"response_format": _SCHEMA}, json.dumps({"text": _TEXT})),
    "a completion": _Case({"prompt": "Hi", "max_tokens": 999}, expected=b'"text"', path="/v1/completions"),
    "Responses": _Case({"input": "Hi", "store": False}, expected=b"response.completed", path="/v1/responses"),
    "Messages": _Case({"max_tokens": 999}, expected=b"message_stop", path="/v1/messages"),
    "text beside tools": _Case(_TOOLS),
    "reasoning": _Case({}, f"<think>{_TEXT}</think>Yes.", b'"reasoning_content"', {"split_reasoning": True}),
    "a JSON call": _Case(_TOOLS, f"<tool_call>\n{_JSON}\n</tool_call>", b'"tool_calls"'),
    "an XML call": _Case(
        _TOOLS, f"<tool_call>\n{_XML}\n</tool_call>", b'"tool_calls"', {"tool_format": "qwen3_coder"}
    ),
    "a Pythonic call": _Case(_TOOLS, f"[note(text={_TEXT!r})]", b'"tool_calls"', {"tool_format": "pythonic"}),
    "a Harmony answer": _Case(
        _TOOLS, f"<|channel|>final<|message|>{_TEXT}", model={"tool_format": "harmony"}
    ),
}


class _Gateway:
    """The app on uvicorn and a Unix socket, as under `forebay up`, with an engine that we step."""

    def __init__(self, case: _Case) -> None:
        self._case, self._listeners = case, list[Any]()

    async def start(self, stack: AsyncExitStack) -> None:
        model = {"model": "sim", "engine": "simulated", "slots": _STREAMS, "prefill_tokens": 2**20}
        settings = Settings.model_validate(
            {"models": [{**model, "simulated": {"kv_tokens": 2**24}, **self._case.model}]}
        )
        live = LiveSettings.model_validate({"http": {"frames_per_second": 10**9}})
        service: Any = await stack.enter_async_context(local_service(settings, live, create_engine))
        for engine in service.backend.engines.values():
            engine.submit = self._submit
        self._address = stack.enter_context(tempfile.TemporaryDirectory()) + "/gateway"
        app = _from_release("create_app", "gateway.api.app", "api.app")(service)
        chunk_writer = _from_release("chunk_writer", "cluster.hooks.chunks", "api.http.chunks")

        async def ingress(scope: Any, receive: Any, send: Any) -> None:
            # As a gateway's ingress does.
            scope["forebay.send"], scope["forebay.open_writer"] = send, lambda: chunk_writer(send)
            await app(scope, receive, send)

        config = uvicorn.Config(ingress, uds=self._address, log_level="warning", lifespan="off")
        config.load()
        server = uvicorn.Server(config)
        server.lifespan = config.lifespan_class(config)
        await server.startup()
        stack.push_async_callback(server.shutdown)

    async def measure(self) -> float:
        """A byte is a token, and each step gives one to every stream."""
        case, spent_s = self._case, 0.0
        asked = {} if {"prompt", "input"} & case.fields.keys() else {"messages": _HI}
        body = json.dumps({"model": "sim", "stream": True, **asked, **case.fields}).encode()
        head = b"POST %b HTTP/1.1\r\nhost: localhost\r\ncontent-length: %d\r\n\r\n"
        with ExitStack() as stack:
            streams = {
                stack.enter_context(socket.socket(socket.AF_UNIX)): bytearray() for _ in range(_STREAMS)
            }
            for client in streams:
                client.connect(self._address)
                client.sendall(head % (case.path.encode(), len(body)) + body)
                client.setblocking(False)
            await _until(lambda: len(self._listeners) == _STREAMS)
            first, *others = case.text.encode()
            await self._step(first)
            for token_id in others:
                spent_s += await self._step(token_id)
                _read(streams)
            await self._step(EOS_ID)
            await _until(lambda: _read(streams))
        self._listeners.clear()
        if wrong := [stream for stream in streams.values() if case.expected not in stream]:
            raise RuntimeError(f"A reply is wrong: {wrong[0][:600]!r}")
        if min(stream.count(b"data:") for stream in streams.values()) < len(others) / 4:
            raise RuntimeError("Tokens shared frames, so their cost was not measured.")
        return spent_s * 1e6 / len(others) / _STREAMS

    def _submit(self, work: Any, listener: Any) -> Callable[[], None]:
        self._listeners.append(listener)
        return lambda: None

    async def _step(self, token_id: int) -> float:
        for listener in self._listeners:
            listener.take(Event([token_id], "stop" if token_id == EOS_ID else None))
        start_s = thread_time()
        for _ in range(_TURNS):
            await asyncio.sleep(0)
        return thread_time() - start_s


def _from_release(name: str, *modules: str) -> Any:
    """Releases differ in the module that has it."""
    for module in modules:
        with suppress(ModuleNotFoundError):
            return getattr(import_module(f"serve_app.{module}"), name)
    raise RuntimeError(f"This release has no {name}.")


def _read(streams: dict[socket.socket, bytearray]) -> bool:
    """Whether every reply has ended."""
    for client, stream in streams.items():
        with suppress(BlockingIOError):
            stream += client.recv(2**16)
    return all(stream.endswith(b"\r\n0\r\n\r\n") for stream in streams.values())


async def _until(condition: Callable[[], bool]) -> None:
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.002)


async def _serve() -> None:
    gateways: dict[str, _Gateway] = {}
    async with AsyncExitStack() as stack:
        while case := (await asyncio.to_thread(sys.stdin.readline)).strip():
            if case not in gateways:
                gateways[case] = _Gateway(_CASES[case])
                await gateways[case].start(stack)
            print(await gateways[case].measure(), flush=True)


if __name__ == "__main__":
    uvloop.run(_serve())
