"""Prefix-aware routing beside power-of-two routing."""

import asyncio
import random
from statistics import median

from load import prompts
from load.bench.child import progress
from load.bench.forebay import Config, Forebay, forebay_up
from load.bench.result import Count, Figure, Result, Rounds, paired_ratio
from load.bench.streams import chance, finished
from load.client import Client

_REPLICAS = 4
_OPENING_CHARS, _QUESTION_CHARS, _ANSWER_TOKENS = 2000, 60, 12
_SIDES = {"prefix routing": "warmest", "power of two": "lighter_of_two"}


async def prefix(rounds: Rounds = 3, conversations: Count = 16, turns: Count = 6) -> Result:
    """Median first token of multi-turn chat on 4 replicas of sim.yaml, with prefix routing and without."""
    config = Config("sim.yaml")
    config.scale(_REPLICAS)
    chat_ms: dict[str, list[float]] = {side: [] for side in _SIDES}
    unshared_ms: dict[str, list[float]] = {side: [] for side in _SIDES}
    hits: dict[str, list[float]] = {side: [] for side in _SIDES}
    async with forebay_up(config) as server:
        await _talk(server, conversations, 1, remember=False, seed=0)
        for number in range(rounds):
            for side in reversed(_SIDES) if number % 2 else _SIDES:
                if config.live.get("routing", "warmest") != _SIDES[side]:
                    config.live["routing"] = _SIDES[side]
                    server.apply_config()
                    # Nothing shows when a live setting has landed. The cache hits below show that it did.
                    await asyncio.sleep(3)
                hit, queried = await _cache_counts(server)
                chat_ms[side].append(await _talk(server, conversations, turns, remember=True, seed=number))
                hit_after, queried_after = await _cache_counts(server)
                hits[side].append(100 * (hit_after - hit) / max(queried_after - queried, 1))
                unshared_ms[side].append(await _talk(server, conversations, 4, remember=False, seed=number))
                progress(f"{side}: chat {chat_ms[side][-1]:.0f} ms, unshared {unshared_ms[side][-1]:.0f} ms")
    figures = []
    # "No loss" leaves 10% for the noise of a median of some 64 requests.
    for name, runs, target in (("chat", chat_ms, 0.5), ("unshared prompts", unshared_ms, 1.1)):
        figures += [Figure(f"{name}, {side}, ms", median(values)) for side, values in runs.items()]
        figures.append(Figure(f"{name}, ratio", paired_ratio(*runs.values()), at_most=target))
    figures += [Figure(f"chat, {side}, % of tokens cached", median(values)) for side, values in hits.items()]
    return Result(figures, {"chat_ms": chat_ms, "unshared_ms": unshared_ms, "cached_percent": hits})


async def _talk(server: Forebay, conversations: int, turns: int, *, remember: bool, seed: int) -> float:
    """Return the median first token in ms. A seed gives the same pauses, and never the same text."""

    async def converse(client: Client, pauses: random.Random) -> None:
        messages: list[dict[str, str]] = []
        await asyncio.sleep(pauses.uniform(0, 0.5))
        for _ in range(turns):
            await asyncio.sleep(pauses.uniform(0, 0.4))
            if not (remember and messages):
                messages = [{"role": "system", "content": prompts.characters(chance, _OPENING_CHARS)}]
            messages.append({"role": "user", "content": prompts.characters(chance, _QUESTION_CHARS)})
            reply = await client.stream({"model": "sim", "messages": messages, "max_tokens": _ANSWER_TOKENS})
            messages.append({"role": "assistant", "content": reply.text})

    with Client(server.url) as client:
        await asyncio.gather(*(converse(client, random.Random(f"{seed} {n}")) for n in range(conversations)))
    return 1000 * median(reply.first_token_s for reply in finished(client.replies))


async def _cache_counts(server: Forebay) -> tuple[int, int]:
    await server.until_at_rest(_REPLICAS)
    replicas = (await server.status())["replicas"]
    return sum(r["prefix_hit_tokens"] for r in replicas), sum(r["prefix_queried_tokens"] for r in replicas)
