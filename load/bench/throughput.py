"""What the serving layer costs, beside bare FastAPI and the textbook Ray Serve app."""

import asyncio
import sys
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from functools import partial
from statistics import median
from typing import Annotated

from typer import Option

from load.bench.child import child
from load.bench.forebay import Config, at_rest, forebay_up
from load.bench.result import Count, Figure, Result, Rounds, in_turn, medians, paired_ratio
from load.bench.stock_ray import stock_ray
from load.bench.streams import batch_speed, finished, fresh_request
from load.client import Client
from load.fleet import model_status
from serve_app.cluster.launch.ports import reserve_port

UP, BARE, DEPLOYED, TEXTBOOK = "forebay up", "bare FastAPI", "serve deploy", "textbook app"


async def throughput(
    rounds: Rounds = 5,
    stock_rounds: Annotated[int, Option(min=0, help="Rounds on stock Ray, a minute each; 0 skips it.")] = 2,
    streams: Count = 256,
    tokens: Count = 200,
    first_token_requests: Count = 20,
) -> Result:
    """Tokens/s and first token on sim-fixed.yaml, against bare FastAPI and the textbook Ray Serve app."""
    async with _bare_fastapi() as bare, forebay_up(Config("sim-fixed.yaml")) as server:
        sides = {UP: server.url, BARE: bare}
        speeds = await _speeds(sides, rounds, streams, tokens)
        timers = {name: partial(_first_token_ms, url, first_token_requests) for name, url in sides.items()}
        waits = await in_turn(timers, rounds)
    added_ms = median(ours - theirs for ours, theirs in zip(waits[UP], waits[BARE], strict=True))
    ratios = [Figure(f"{UP} / {BARE}", paired_ratio(speeds[UP], speeds[BARE]), at_least=0.9)]
    if stock_rounds:
        # The two clusters are never up together, because an idle one would take CPU from the other.
        async with _on_stock_ray() as sides:
            speeds |= await _speeds(sides, stock_rounds, streams, tokens)
        ratios += [
            Figure(f"{UP} / {TEXTBOOK}", median(speeds[UP]) / median(speeds[TEXTBOOK]), at_least=10),
            Figure(f"{DEPLOYED} / {TEXTBOOK}", paired_ratio(speeds[DEPLOYED], speeds[TEXTBOOK]), at_least=6),
        ]
    return Result(
        [
            *medians(speeds, "tokens/s"),
            *ratios,
            *medians(waits, "first token, ms"),
            Figure(f"first token over {BARE}, ms", added_ms, at_most=5),
        ],
        {"tokens_per_second": speeds, "first_token_ms": waits},
    )


async def _speeds(urls: Mapping[str, str], rounds: int, streams: int, tokens: int) -> dict[str, list[float]]:
    async def speed(url: str, length: int) -> float:
        return await batch_speed(url, [fresh_request(length) for _ in range(streams)])

    for url in [*urls.values()] * 2:
        await speed(url, min(tokens, 5))
    return await in_turn({name: partial(speed, url, tokens) for name, url in urls.items()}, rounds)


async def _first_token_ms(url: str, requests: int) -> float:
    with Client(url) as client:
        for _ in range(requests + 1):
            await client.stream(fresh_request(1))
            # Both engines go idle, so that every request waits for exactly one step.
            await asyncio.sleep(0.03)
    # The first request also opened the connection.
    return 1000 * median(reply.first_token_s for reply in finished(client.replies)[1:])


@asynccontextmanager
async def _bare_fastapi() -> AsyncIterator[str]:
    port = reserve_port()
    app = "load.bench.baselines.bare_fastapi:app"
    command = [sys.executable, "-m", "uvicorn", app, "--host=127.0.0.1", f"--port={port}", "--no-access-log"]
    async with child(BARE, command) as process:
        await process.until_serving(url := f"http://127.0.0.1:{port}")
        yield url


@asynccontextmanager
async def _on_stock_ray() -> AsyncIterator[dict[str, str]]:
    config = Config("sim-fixed.yaml")
    textbook = {
        "name": "textbook",
        "route_prefix": "/textbook",
        "import_path": "load.bench.baselines.textbook_serve:app",
    }
    async with stock_ray([*config.document["applications"], textbook]) as cluster:
        ray, url = cluster.head, cluster.url

        async def ready() -> bool:
            status = await model_status(Client(url), "sim")
            return at_rest(status, config.live["scaling"]["sim"]["min_replicas"])

        await ray.until("serve Forebay", ready)
        await ray.until_serving(f"{url}/textbook")
        yield {DEPLOYED: url, TEXTBOOK: f"{url}/textbook"}
