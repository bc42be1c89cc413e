"""What the serving layer costs when real vLLM steps at a GPU's pace."""

import asyncio
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from enum import StrEnum
from functools import partial
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import Annotated, Any

from typer import Option

from load.bench.child import environment, progress
from load.bench.cpu_time import ENGINE_CORE, cpu_seconds
from load.bench.result import Count, Figure, Result, Rounds, paired_ratio
from load.bench.streams import finished, fresh_request
from load.bench.vllm_sides import OURS, SERVE_LLM, VLLM_SERVE, Device, Server, Sides
from load.client import Client, LoadError
from load.reply import Reply

_Start = Callable[[], AbstractAsyncContextManager[Server]]
_Runs = dict[str, dict[str, list[float]]]  # by side, then by measure

_SPEED, _TOKEN_CPU = "long streams, tokens/s", "long streams, CPU µs a token"
_RATE, _REQUEST_CPU = "short replies, requests/s", "short replies, CPU µs a request"
_FIRST, _READY = "one client, first token ms", "from the command to ready, s"
_FRAME = "long streams, tokens a frame"
_TARGETS = {_SPEED: 1.0, _TOKEN_CPU: 0.7, _RATE: 1.0, _REQUEST_CPU: None, _FIRST: 1.1, _READY: 1.1}
_SHORT_TOKENS = 8
_LONE_REQUESTS = 40
_Request = Callable[[int], dict[str, Any]]  # from the tokens of its reply


class Ask(StrEnum):
    PLAIN = "plain"
    STOP = "stop"
    SCHEMA = "schema"


# Neither ends a reply early, so all sides do the same work: the model writes words and no closing quote.
_NOTE = {"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]}
_FIELDS: dict[Ask, dict[str, Any]] = {
    Ask.PLAIN: {},
    Ask.STOP: {"stop": ["\nObservation:"]},
    Ask.SCHEMA: {
        "response_format": {"type": "json_schema", "json_schema": {"name": "note", "schema": _NOTE}},
        "ignore_eos": False,
    },
}


async def fast_steps(
    python: Annotated[Path, Option(help="An interpreter with vLLM and Forebay's dependencies.")] = Path(
        sys.executable
    ),
    serve_llm_python: Annotated[Path | None, Option(help="One with Ray Serve LLM, to add that side.")] = None,
    vllm_serve: Annotated[bool, Option(help="Whether `vllm serve` is a side.")] = True,
    alone: Annotated[bool, Option(help="Start each side anew in each round, with no other up.")] = False,
    time_starts: Annotated[bool, Option(help="Without it, the sides start at the same time.")] = True,
    device: Device = Device.CPU,
    rounds: Rounds = 3,
    streams: Count = 128,
    tokens: Count = 300,
    clients: Count = 64,
    requests: Count = 1280,
    ask: Annotated[Ask, Option(help="What every request adds, as an agent's does.")] = Ask.PLAIN,
    against: Annotated[Path | None, Option(help="A checkout of another release, to add that side.")] = None,
    without_hooks: Annotated[bool, Option(help="Add Forebay with its speed hooks off as a side.")] = False,
) -> Result:
    """Real vLLM on a one-layer model behind Forebay, against `vllm serve` and Ray Serve LLM."""
    try:
        from load.bench.one_layer import write_model
    except ImportError:
        raise LoadError("This benchmark needs the 'transformers' extra. Run `make setup`.") from None
    with tempfile.TemporaryDirectory(prefix="one-layer-") as model:
        write_model(Path(model))
        sides = Sides(model, device, slots=max(streams, clients))
        starts: dict[str, _Start] = {OURS: partial(sides.forebay, python)}
        if vllm_serve:
            starts[VLLM_SERVE] = partial(sides.vllm_serve, python)
        if serve_llm_python:
            starts[SERVE_LLM] = partial(sides.serve_llm, serve_llm_python)
        if against:
            starts["the other release"] = partial(sides.forebay, python, against.absolute())
        if without_hooks:
            starts["without hooks"] = partial(sides.forebay, python, hooks=False)
        for each in filter(None, {python, serve_llm_python}) if time_starts else ():
            await asyncio.to_thread(_read_into_cache, each, sides.env)
        request = partial(_request, model, ask)
        measure = partial(_measure, request, streams, tokens, clients, requests)
        warm_up = partial(_measure, request, streams, _SHORT_TOKENS, clients, clients)
        runs = await _take_rounds(starts, warm_up, measure, rounds, alone=alone, time_starts=time_starts)
    return Result(_figures(runs), runs)


async def _take_rounds(
    starts: dict[str, _Start],
    warm_up: Callable[[Server], Awaitable[object]],
    measure: Callable[[Server], Awaitable[dict[str, float]]],
    rounds: int,
    *,
    alone: bool,
    time_starts: bool,
) -> _Runs:
    runs: _Runs = {name: defaultdict(list) for name in starts}
    servers: dict[str, Server] = {}
    async with AsyncExitStack() as stack:

        async def start(name: str) -> None:
            began_s = perf_counter()
            servers[name] = await stack.enter_async_context(starts[name]())
            if time_starts:
                runs[name][_READY].append(perf_counter() - began_s)
            await warm_up(servers[name])

        if time_starts and not alone:
            # `vllm serve` is first: it costs nothing while it idles, and would be slowed by a Ray that does.
            for name in sorted(starts, key=lambda name: name != VLLM_SERVE):
                await start(name)
        elif not alone:
            for outcome in await asyncio.gather(*map(start, starts), return_exceptions=True):
                if outcome:
                    raise outcome
        for number in range(rounds):
            for name in reversed(starts) if number % 2 else starts:
                if alone:
                    await start(name)
                measured = await measure(servers[name])
                for what, value in measured.items():
                    runs[name][what].append(value)
                told = "; ".join(f"{what} {measured[what]:,.1f}" for what in _TARGETS if what in measured)
                progress(f"round {number + 1} of {rounds}, {name}: {told}")
                if alone:
                    await stack.aclose()
    return runs


def _read_into_cache(python: Path, env: dict[str, str]) -> None:
    """Or the first side to start would pay for the disk and for compiling vLLM's modules."""
    progress(f"importing vLLM once with {python}")
    command = [str(python.absolute()), "-c", "import vllm.entrypoints.openai.api_server"]
    try:
        subprocess.run(command, env=environment(env), capture_output=True, text=True, check=True)
    except OSError as error:
        raise LoadError(f"Cannot run {python}: {error.strerror}.") from None
    except subprocess.CalledProcessError as error:
        raise LoadError(f"{python} cannot import vLLM: {error.stderr.strip()[-300:]}") from None


def _request(model: str, ask: Ask, tokens: int) -> dict[str, Any]:
    return fresh_request(tokens, model) | _FIELDS[ask]


async def _measure(
    request: _Request, streams: int, tokens: int, clients: int, requests: int, server: Server
) -> dict[str, float]:
    long, long_s, long_cpu = await _load(server, request, streams, streams, tokens)
    _, short_s, short_cpu = await _load(server, request, clients, requests, _SHORT_TOKENS)
    lone, _, _ = await _load(server, request, 1, _LONE_REQUESTS, _SHORT_TOKENS)
    return {
        _SPEED: streams * tokens / long_s,
        **_cpu_figures(_TOKEN_CPU, long_cpu, streams * tokens),
        _FRAME: streams * tokens / sum(len(reply.frame_times) for reply in long),
        _RATE: requests / short_s,
        **_cpu_figures(_REQUEST_CPU, short_cpu, requests),
        _FIRST: 1000 * median(reply.first_token_s for reply in lone),
    }


async def _load(
    server: Server, request: _Request, clients: int, requests: int, tokens: int
) -> tuple[list[Reply], float, dict[str, float]]:
    """Each client sends its next request when its last has ended. Gives the replies, seconds and CPU."""
    bodies = iter([request(tokens) for _ in range(requests)])
    with Client(server.url, keep_text=False) as client:

        async def send_in_turn() -> None:
            for body in bodies:
                await client.stream(body)

        before, began_s = cpu_seconds(server.child.process.pid), perf_counter()
        await asyncio.gather(*(send_in_turn() for _ in range(clients)))
        took_s, after = perf_counter() - began_s, cpu_seconds(server.child.process.pid)
    if (got := sum(reply.tokens for reply in finished(client.replies))) != requests * tokens:
        raise LoadError(f"{server.child.name} gave {got} tokens of {requests * tokens}.")
    if ENGINE_CORE not in after:
        raise LoadError(f"Cannot tell vLLM's engine core among the processes of {server.child.name}.")
    return client.replies, took_s, {kind: after[kind] - before[kind] for kind in after}


def _cpu_figures(name: str, seconds: dict[str, float], count: int) -> dict[str, float]:
    parts = {f"{name}: {kind}": 1e6 * value / count for kind, value in seconds.items()}
    return {name: sum(parts.values()) - parts[f"{name}: {ENGINE_CORE}"], **parts}


def _figures(runs: _Runs) -> list[Figure]:
    figures = []
    for what in (each for each in (*_TARGETS, _FRAME) if each in runs[OURS]):
        figures += [Figure(f"{what}, {name}", median(side[what])) for name, side in runs.items()]
        for name in (each for each in runs if each != OURS and what != _FRAME):
            target = _TARGETS[what] if name == VLLM_SERVE else 1.0
            bounds = (target, None) if what in (_SPEED, _RATE) else (None, target)
            ratio = paired_ratio(runs[OURS][what], runs[name][what])
            figures.append(Figure(f"  {OURS} / {name}", ratio, *bounds))
    return figures
