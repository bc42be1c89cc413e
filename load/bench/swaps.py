"""How soon a sleeping model answers, on idle GPUs and on busy ones."""

import asyncio
from itertools import cycle
from statistics import median
from typing import Annotated

from typer import Option

from load.bench.child import progress
from load.bench.forebay import Config, forebay_up
from load.bench.result import Count, Figure, Result, Seconds
from load.bench.streams import all_at_once, finished, fresh_request
from load.client import Client

_TARGET_S = 3
_STEP_S = 0.02

Swap = Annotated[float, Option(min=0)]


async def swaps(
    models: Annotated[int, Option(min=2)] = 8,
    gpus: Count = 2,
    start_s: Swap = 20,
    wake_s: Swap = 1,
    sleep_s: Swap = 1,
    stream_s: Seconds = 60,
    every_s: Annotated[float, Option(min=0, help="The pause between two requests to sleepers.")] = 5,
) -> Result:
    """First tokens of sleeping simulated models, also while every GPU is busy with a long stream."""
    names, config = [f"model-{number}" for number in range(max(models, gpus + 1))], Config("many-models.yaml")
    timing = {"startup_s": start_s, "wake_s": wake_s, "sleep_s": sleep_s, "step_ms": 1000 * _STEP_S}
    config.models[:] = [config.model | {"model": name, "simulated": dict(timing)} for name in names]
    config.scale(0, 1)
    bodies = [fresh_request(round(stream_s / _STEP_S), name) for name in names[:gpus]]
    waits_s: dict[str, list[float]] = {"idle": [], "busy": []}
    async with forebay_up(config, idle=False, gpus=gpus) as server:
        with Client(server.url, patience_s=300) as client:

            async def all_started() -> bool:
                found = (await client.get("/status"))["models"]
                return all({it["state"] for it in each["replicas"]} - {"starting"} for each in found)

            async def ask(name: str, side: str) -> None:
                was_asleep = all(
                    each["state"] == "asleep" for each in (await server.status(name))["replicas"]
                )
                (reply,) = finished([await client.stream(fresh_request(5, name))])
                if was_asleep:
                    waits_s[side].append(reply.first_token_s)
                    progress(f"{name} on {side} GPUs: {reply.first_token_s:.2f} s")

            await server.child.until("start every model", all_started, 120 + start_s * len(names))
            for name in names:
                await ask(name, "idle")
            expected = [reply.text for reply in finished(await all_at_once(client, bodies))]
            streams = asyncio.create_task(all_at_once(client, bodies))
            for name in cycle(names[gpus:]):
                await asyncio.wait([streams], timeout=every_s)
                running = [(await server.status(each))["running"] for each in names[:gpus]]
                if streams.done():
                    break
                if all(running):
                    await ask(name, "busy")
            replies = streams.result()
    same = sum(
        (reply.outcome, reply.text) == ("ok", text) for reply, text in zip(replies, expected, strict=True)
    )
    figures = []
    for side, found in waits_s.items():
        figures += [
            Figure(f"{side} GPUs: wakes", len(found), at_least=1),
            Figure(f"{side} GPUs: median first token, s", median(found or [0])),
            Figure(f"{side} GPUs: slowest first token, s", max(found, default=0), at_most=_TARGET_S),
        ]
    return Result(
        [
            *figures,
            Figure("long streams with the same text", same, gpus, gpus, promise=True),
            Figure("their longest pause, s", max(gap for reply in replies for gap in reply.gaps_s)),
        ],
        {"first_token_s": waits_s},
    )
