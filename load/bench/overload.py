"""More work than the fleet can do: from one key, and from two that must share."""

import asyncio
import secrets
from functools import partial
from itertools import count
from statistics import median
from time import perf_counter

from load.arrivals import closed_loop, in_background, open_loop, poisson
from load.bench.forebay import Config, Forebay, forebay_up
from load.bench.result import Figure, Result, Rounds, Seconds, in_turn, medians
from load.bench.streams import chance, finished, fresh_request, simulated_tokens
from load.client import Client
from load.reply import Reply
from load.trace import Arrival

_RAMP_S = 2
_MEAN_TOKENS = 60
_WEIGHTS = {"heavy": 3, "light": 1}


async def overload(rounds: Rounds = 2, window_s: Seconds = 3) -> Result:
    """Tokens/s at 1, 2 and 10 times the capacity of one replica of sim.yaml."""
    config = Config("sim.yaml")
    config.scale(1)
    # A short queue fills within the ramp, so the window includes the cost of refusing.
    config.live["limits"] = {"queue_requests": 64}
    capacity_per_s = config.model["slots"] * 1000 / config.model["simulated"]["step_ms"] / _MEAN_TOKENS
    refused: list[Reply] = []

    async def offer(server: Forebay, times: int) -> float:
        await server.until_at_rest(1)
        with Client(server.url) as client:

            async def send(_: Arrival) -> None:
                await _send(client)

            plan = poisson(times * capacity_per_s, 0, 0, seed=chance.getrandbits(32))
            async with in_background(open_loop(send, plan)):
                start, end = await _window(window_s)
        refused.extend(r for r in finished(client.replies, "left", "refused") if r.outcome == "refused")
        return simulated_tokens(client.replies, start, end) / (end - start)

    async with forebay_up(config) as server:
        runs = await in_turn({f"{n} x capacity": partial(offer, server, n) for n in (1, 2, 10)}, rounds)
    share_of_peak = median(speeds[-1] / max(speeds) for speeds in zip(*runs.values(), strict=True))
    refusals_ms = [1000 * (reply.ended_at - reply.sent_at) for reply in refused]
    return Result(
        [
            *medians(runs, "tokens/s"),
            Figure("10 x capacity / peak", share_of_peak, at_least=0.9),
            Figure("refusals", len(refused)),
            Figure("median refusal, ms", median(refusals_ms or [0.0])),
            Figure(
                "refusals with no Retry-After", sum(not r.retry_after for r in refused), 0, 0, promise=True
            ),
        ],
        runs,
    )


async def fair_shares(rounds: Rounds = 3, window_s: Seconds = 8) -> Result:
    """The tokens of two busy keys weighted 3:1, on one replica of sim.yaml."""
    config = Config("sim.yaml")
    config.scale(1)
    config.live["shares"] = {
        name: {"weight": weight, "role": "operator"} for name, weight in _WEIGHTS.items()
    }
    keys = {name: secrets.token_urlsafe() for name in _WEIGHTS}
    # Both keys always have a backlog, so that only the weights decide.
    clients = 2 * config.model["slots"]
    async with forebay_up(config, keys=keys) as server:
        with (
            Client(server.url, api_key=keys["heavy"]) as heavy,
            Client(server.url, api_key=keys["light"]) as light,
        ):
            async with (
                in_background(closed_loop(lambda _: _send(heavy), count(), clients)),
                in_background(closed_loop(lambda _: _send(light), count(), clients)),
            ):
                start, end = await _window(rounds * window_s)
    edges = [
        (start + (end - start) * n / rounds, start + (end - start) * (n + 1) / rounds) for n in range(rounds)
    ]
    runs = {
        f"weight {weight}": [
            simulated_tokens(finished(client.replies, "left"), a, b) / (b - a) for a, b in edges
        ]
        for client, weight in zip((heavy, light), _WEIGHTS.values(), strict=True)
    }
    ratio = median(more / max(less, 1) for more, less in zip(*runs.values(), strict=True))
    return Result([*medians(runs, "tokens/s"), Figure("ratio", ratio, at_least=2.7, at_most=3.3)], runs)


async def _send(client: Client) -> None:
    # Lengths vary, or slots would free in waves.
    await client.stream(fresh_request(chance.randint(_MEAN_TOKENS // 2, _MEAN_TOKENS * 3 // 2)))


async def _window(window_s: float) -> tuple[float, float]:
    await asyncio.sleep(_RAMP_S)
    start = perf_counter()
    await asyncio.sleep(window_s)
    return start, perf_counter()
