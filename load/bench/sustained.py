"""One gateway under as many tokens as a fast engine can make."""

import asyncio
from statistics import median, quantiles
from time import perf_counter
from typing import Annotated

from typer import Option

from load.bench.forebay import Config, forebay_up
from load.bench.result import Count, Figure, Result, Rounds
from load.bench.streams import finished, fresh_request, simulated_tokens
from load.client import Client
from load.reply import Reply


async def sustained(
    rounds: Rounds = 3,
    clients: Count = 256,
    tokens: Count = 500,
    step_ms: Annotated[float, Option(min=0.1, help="The simulated engine's step.")] = 3,
    duration_s: Annotated[float, Option(min=1, help="Of each round.")] = 15,
) -> Result:
    """Clients that each open a new connection for one stream after another, on a fast simulated engine."""
    config = Config("sim-fixed.yaml")
    config.model["slots"], config.model["simulated"]["step_ms"] = clients, step_ms
    config.scale(1)
    limit = clients * 1000 / step_ms
    shares, waits_s = [], []
    async with forebay_up(config) as server:
        await _round(server.url, clients, tokens, 1)
        for _ in range(rounds):
            speed, wait_s = await _round(server.url, clients, tokens, duration_s)
            shares.append(speed / limit)
            waits_s.append(wait_s)
    return Result(
        [
            Figure("tokens/s", median(shares) * limit),
            Figure("share of the engine's limit", median(shares), at_least=0.95),
            Figure("first token, p99, s", median(waits_s), at_most=0.25),
        ],
        {"share_of_limit": shares, "first_token_p99_s": waits_s},
    )


async def _round(url: str, clients: int, tokens: int, duration_s: float) -> tuple[float, float]:
    """Tokens a second and the p99 first token. All clients start at once, and those requests count too."""
    start_s = perf_counter()
    end_s = start_s + duration_s
    replies: list[Reply] = []

    async def one_after_another() -> None:
        while perf_counter() < end_s:
            with Client(url) as client:
                replies.append(await client.stream(fresh_request(tokens)))

    await asyncio.gather(*(one_after_another() for _ in range(clients)))
    waits_s = [reply.first_token_s for reply in finished(replies)]
    return simulated_tokens(replies, start_s, end_s) / duration_s, quantiles(waits_s, n=100)[-1]
