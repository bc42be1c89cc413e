"""What the next turn of a long conversation costs a gateway, and the streams beside it."""

import asyncio
import json
import random
import sys
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import Annotated, Any

import aiohttp
from msgspec.json import encode
from typer import Option

from load import prompts
from load.arrivals import in_background
from load.bench.agent_bodies import FORMATS, Json, step
from load.bench.child import ROOT, child, progress
from load.bench.cpu_time import cpu_seconds
from load.bench.gateway import longest_gap_s
from load.bench.result import Count, Figure, Result, Rounds, paired_ratio
from load.bench.streams import all_at_once
from load.client import Client, LoadError
from serve_app.cluster.launch.ports import reserve_port

_SCRIPT = Path(__file__).with_name("follow_up_main.py")
_TOKENIZER = "ibm-granite/granite-4.0-350m"
_STEPS = {"few messages": 5, "many messages": 300}  # each is a call and its result
_NEW_TOKENS, _STEP_MS, _STREAMS, _SHORT_CHATS, _AT_ONCE = 1000, 10, 16, 100, 8
_OURS, _OTHER, _SHORT = "this release", "the other", "a short chat"


@dataclass(frozen=True)
class _Gateway:
    url: str
    pid: int
    http: aiohttp.ClientSession

    async def post(self, path: str, payload: bytes) -> Json:
        async with self.http.post(self.url + path, data=payload) as response:
            if response.status != 200:
                raise LoadError(f"{path} answered {response.status}: {(await response.text())[:300]}")
            reply: Json = await response.json()
        return reply

    async def measure(self, path: str, body: Json, times: int = 1) -> tuple[Json, float]:
        """The reply, and the CPU ms that one took."""
        payload, before_s = _payload(body), cpu_seconds(self.pid).total()
        for _ in range(times):
            reply = await self.post(path, payload)
        return reply, 1000 * (cpu_seconds(self.pid).total() - before_s) / times


def _payload(body: Json) -> bytes:
    return encode({"model": "sim", **body})


async def follow_up(
    rounds: Rounds = 5,
    prompt_tokens: Count = 100_000,
    tokenizer: str = _TOKENIZER,
    chat_template: Annotated[Path | None, Option(help="By default, the tokenizer's own.")] = None,
    against: Annotated[Path | None, Option(help="A checkout of another release, to measure in turn.")] = None,
) -> Result:
    """The gateway's CPU for the next turn of a long conversation, and how long other streams stall."""
    model = {
        "model": "sim",
        "engine": "simulated",
        "tokenizer": tokenizer,
        "context_tokens": 4 * prompt_tokens + 20_000,
    }
    model |= {"chat_template": chat_template and str(chat_template.absolute()), "prefill_tokens": 10**6}
    model |= {"slots": 2 * _STREAMS, "simulated": {"step_ms": _STEP_MS, "kv_tokens": 10**7}}
    cpu_ms: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    chance, sizes = random.Random(0), {}
    async with AsyncExitStack() as stack:
        trees = {_OURS: ROOT} | ({_OTHER: against.absolute()} if against else {})
        sides = {
            name: await stack.enter_async_context(_gateway(name, model, tree)) for name, tree in trees.items()
        }
        for (name, (path, body_of)), (shape, count) in product(FORMATS.items(), _STEPS.items()):
            progress(case := f"{name}, {shape}")
            steps, last_ids = [step(chance, prompt_tokens // count) for _ in range(count)], dict[str, str]()
            for turn in range(rounds + 1):
                steps.append(step(chance, _NEW_TOKENS))
                for side, gateway in sides.items():
                    reply, spent_ms = await gateway.measure(path, body_of(steps, last_ids.get(side)))
                    last_ids[side], sizes[case] = reply["id"], reply["usage"]
                    cpu_ms[case][side] += [spent_ms] if turn else []
        short = {"messages": [{"role": "user", "content": prompts.prose(chance, 50)}], "max_tokens": 1}
        for _, (side, gateway) in product(range(3 * rounds), sides.items()):
            cpu_ms[_SHORT][side].append(
                (await gateway.measure("/v1/chat/completions", short, _SHORT_CHATS))[1]
            )
        gaps_ms = await _gaps_ms(sides[_OURS], chance, prompt_tokens)
    figures = []
    for case, runs in cpu_ms.items():
        figures += [Figure(f"{case}: {side}, CPU ms", median(values)) for side, values in runs.items()]
        if against:
            ratio = paired_ratio(runs[_OURS], runs[_OTHER])
            figures.append(Figure(f"{case}: {_OURS} / {_OTHER}", ratio, at_most=1 if case == _SHORT else 0.2))
    figures += [Figure(f"longest gap, {when}, ms", max(gaps), at_most=50) for when, gaps in gaps_ms.items()]
    return Result(figures, {"cpu_ms": cpu_ms, "gaps_ms": gaps_ms, "usage": sizes})


@asynccontextmanager
async def _gateway(name: str, model: dict[str, Any], checkout: Path) -> AsyncIterator[_Gateway]:
    command = [sys.executable, "-P", _SCRIPT, port := reserve_port(), json.dumps(model)]
    async with child(name, command, checkout=checkout) as process, aiohttp.ClientSession() as http:
        await process.until_serving(url := f"http://127.0.0.1:{port}")
        yield _Gateway(url, process.process.pid, http)


async def _gaps_ms(gateway: _Gateway, chance: random.Random, prompt_tokens: int) -> dict[str, list[float]]:
    """The longest silence in any other stream during each turn. It includes the engine's step."""
    # Made first, since this process also reads the streams.
    batches: list[tuple[str, str, list[bytes]]] = []
    for (path, body_of), count in product(FORMATS.values(), _STEPS.values()):
        steps = [step(chance, prompt_tokens // count) for _ in range(count)]
        later = [_payload(body_of([*steps, step(chance, _NEW_TOKENS)], None)) for _ in range(1 + _AT_ONCE)]
        batches += (
            ("a cold prompt", path, [_payload(body_of(steps, None))]),
            ("a follow-up", path, later[:1]),
            (f"{_AT_ONCE} follow-ups at once", path, later[1:]),
        )
    windows = defaultdict(list)
    with Client(gateway.url) as client:
        streams = [prompts.completion("sim", "Hi", 15_000)] * _STREAMS
        async with in_background(all_at_once(client, streams)):
            await asyncio.sleep(0.5)
            for when, path, payloads in batches:
                start = perf_counter()
                await asyncio.gather(*(gateway.post(path, payload) for payload in payloads))
                windows[when].append((start, perf_counter()))
            await asyncio.sleep(0.1)
    if any(each.outcome != "left" or not each.frame_times for each in client.replies):
        raise LoadError(f"A stream beside the turns failed. {client.replies[0].error}")
    return {
        when: [1000 * longest_gap_s(client.replies, *span) for span in spans]
        for when, spans in windows.items()
    }
