"""A burst at a model that rests with no replica."""

import asyncio
from statistics import median

from load import fleet
from load.arrivals import in_background
from load.bench.forebay import Config, Forebay, forebay_up
from load.bench.result import Count, Figure, Result, Rounds, Seconds
from load.bench.streams import all_at_once, finished, fresh_request
from load.client import Client


async def burst(
    rounds: Rounds = 1, streams: Count = 64, tokens: Count = 400, startup_s: Seconds = 5
) -> Result:
    """Whether a burst at zero replicas of sim.yaml pays one cold start or two in a row."""
    config = Config("sim.yaml")
    config.model["simulated"]["startup_s"] = startup_s
    config.scale(0, 4, idle_s=1)
    async with forebay_up(config) as server:
        runs = [await _one_burst(server, streams, tokens) for _ in range(rounds)]
    figures = [Figure(name, median(run[name] for run in runs)) for name in runs[0]]
    # Replicas ordered only once the first is up are the second cold start.
    late = max(run["most replicas"] - run["replicas ordered before the first was up"] for run in runs)
    return Result([*figures, Figure("cold starts in a row", 2 if late else 1, at_most=1)], {"bursts": runs})


async def _one_burst(server: Forebay, streams: int, tokens: int) -> dict[str, float]:
    await server.until_at_rest(0)
    samples: list[fleet.Sample] = []
    with Client(server.url, patience_s=600) as client:
        async with in_background(fleet.watch(client, "sim", samples, every_s=0.2)):
            await asyncio.sleep(0.5)
            replies = finished(await all_at_once(client, [fresh_request(tokens) for _ in range(streams)]))
    first_up = min(reply.frame_times[0] for reply in replies)
    return {
        "replicas ordered before the first was up": max(
            (sample.replicas for sample in samples if sample.at < first_up), default=0
        ),
        "most replicas": max(sample.replicas for sample in samples),
        "earliest first token, s": min(reply.first_token_s for reply in replies),
        "latest first token, s": max(reply.first_token_s for reply in replies),
    }
