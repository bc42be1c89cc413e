"""The child of `bench parsing`. For each case named on its input, it prints the CPU µs of a token.

It runs as a script, so that `serve_app` can be another release's.
"""

import asyncio
import json
import sys
from collections.abc import AsyncIterator
from importlib import import_module
from importlib.util import find_spec
from time import thread_time
from typing import Any

from serve_app.api.app import create_app
from serve_app.config.live import LiveSettings
from serve_app.config.settings import Settings
from serve_app.core.events import Event
from serve_app.core.simulated import EOS_ID
from serve_app.engines import create_engine

_TEXT = "The gate opens when the level is < 4 m, and closes at dusk.\n" * 50
_PARAMETERS = {"type": "object", "properties": {"text": {"type": "string"}}}
_TOOLS = {"tools": [{"type": "function", "function": {"name": "note", "parameters": _PARAMETERS}}]}
_XML = f"<function=note>\n<parameter=text>\n{_TEXT}\n</parameter>\n</function>"
_JSON = json.dumps({"name": "note", "arguments": {"text": _TEXT}})
# The model's settings, what the body adds, what the model writes, and what the stream must then hold.
_CASES: dict[str, tuple[dict[str, Any], dict[str, Any], str, bytes]] = {
    "no tools": ({}, {}, _TEXT, b'"content"'),
    "text beside tools": ({}, _TOOLS, _TEXT, b'"content"'),
    "reasoning": ({"split_reasoning": True}, {}, f"<think>{_TEXT}</think>Yes.", b'"reasoning_content"'),
    "a JSON call": ({}, _TOOLS, f"<tool_call>\n{_JSON}\n</tool_call>", b'"tool_calls"'),
    "an XML call": (
        {"tool_format": "qwen3_coder"},
        _TOOLS,
        f"<tool_call>\n{_XML}\n</tool_call>",
        b'"tool_calls"',
    ),
    "a Pythonic call": ({"tool_format": "pythonic"}, _TOOLS, f"[note(text={_TEXT!r})]", b'"tool_calls"'),
    "a Harmony answer": (
        {"tool_format": "harmony"},
        _TOOLS,
        f"<|channel|>final<|message|>{_TEXT}",
        b'"content"',
    ),
}


async def _measure(app: Any, backend: Any, fields: dict[str, Any], text: str, expected: bytes) -> float:
    """A byte is a token, and each is an event of its own."""
    times: list[float] = []
    frames: list[bytes] = []
    body = json.dumps({"messages": [{"role": "user", "content": "Hi"}], "stream": True, **fields}).encode()
    incoming: asyncio.Queue[dict[str, Any]] = asyncio.Queue()
    incoming.put_nowait({"type": "http.request", "body": body})

    async def generate(_: Any) -> AsyncIterator[Event]:
        times.append(thread_time())
        for byte in text.encode():
            yield Event([byte])
        times.append(thread_time())
        yield Event([EOS_ID], "stop")

    async def run(request: Any, ticket: Any, take: Any) -> None:
        async for event in generate(request):
            take(event)
            await asyncio.sleep(0)

    async def send(message: dict[str, Any]) -> None:
        frames.append(message.get("body", b""))

    backend.run, backend.generate = run, generate  # releases differ in which one they call
    scope = {"type": "http", "method": "POST", "path": "/v1/chat/completions", "query_string": b""}
    await app({**scope, "headers": [(b"host", b"localhost")]}, incoming.get, send)
    if expected not in (stream := b"".join(frames)) or not stream.endswith(b"[DONE]\n\n"):
        raise RuntimeError(f"The reply is wrong: {stream[:300]!r}")
    return (times[1] - times[0]) * 1e6 / len(text.encode())


async def _serve() -> None:
    local = import_module("serve_app.local" if find_spec("serve_app.local") else "serve_app.pipeline.local")
    apps: dict[str, tuple[Any, Any]] = {}
    while case := (await asyncio.to_thread(sys.stdin.readline)).strip():
        model, *reply = _CASES[case]
        if case not in apps:
            settings = Settings.model_validate({"models": [{"model": "sim", "engine": "simulated", **model}]})
            # Its replica is never asked, so the service can outlive it.
            async with local.local_service(settings, LiveSettings(), create_engine) as service:
                apps[case] = create_app(service), service.backend
        print(await _measure(*apps[case], *reply), flush=True)  # type: ignore[arg-type]


if __name__ == "__main__":
    asyncio.run(_serve())
