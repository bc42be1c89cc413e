"""The loads that several benchmarks share."""

import asyncio
import random
from bisect import bisect_left
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from load import prompts
from load.client import Client, LoadError
from load.reply import Reply
from load.report import tokens_per_second

# One source for a whole command, so that no prompt comes twice and finds itself in a prefix cache.
chance = random.Random(0)


def fresh_request(max_tokens: int, model: str = "sim") -> dict[str, Any]:
    return prompts.completion(model, prompts.characters(chance, 32), max_tokens)


async def all_at_once(client: Client, bodies: Iterable[Mapping[str, Any]]) -> list[Reply]:
    return await asyncio.gather(*map(client.stream, bodies))


async def batch_speed(url: str, bodies: Sequence[Mapping[str, Any]]) -> float:
    """Tokens a second for requests sent together, from the first send to the last end."""
    with Client(url, keep_text=False) as client:
        replies = finished(await all_at_once(client, bodies))
    if (got := sum(reply.tokens for reply in replies)) != (asked := sum(b["max_tokens"] for b in bodies)):
        raise LoadError(f"{url} gave {got} tokens of {asked}, so the sides did not do the same work.")
    return tokens_per_second(replies)


def finished(replies: list[Reply], *also: str) -> list[Reply]:
    """Refuse to make a figure from requests that failed. `also` names other outcomes that are expected."""
    if bad := [reply for reply in replies if reply.outcome not in ("ok", *also)]:
        first = f"{bad[0].outcome}, status {bad[0].status} {bad[0].error}"
        raise LoadError(f"{len(bad)} of {len(replies)} requests did not finish. The first: {first}")
    return replies


def simulated_tokens(replies: Iterable[Reply], start: float, end: float) -> int:
    """Count the tokens that arrived in a window. Each of the simulated engine's starts with a space."""
    total = 0
    for reply in replies:
        first, last = bisect_left(reply.frame_times, start), bisect_left(reply.frame_times, end)
        total += "".join(reply.frame_texts[first:last]).count(" ")
    return total
